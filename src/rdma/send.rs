// SPDX-License-Identifier: GPL-2.0

//! A send queue: staging operations, posting them with one doorbell, and retiring them in order.
//!
//! An operation is a SEND, or some writes or reads, with a registration before it if need be; or an
//! invalidation. It owns whatever the device touches on its behalf. Its last request carries its
//! sequence number, and is signalled only if someone is waiting for it or nothing follows: one
//! successful completion retires every earlier operation too.

use super::recv::RECEIVE;
use super::target::Key;
use super::{Buffer, Direction, Initiator, Pd, Plain, Target, ToDevice, BUFFER_SIZE};
use crate::base::frags::RemoteKey;
use crate::base::queues::PostError::{self, Full, Invalid};
use crate::base::queues::Queues;
use crate::base::ring::{self, wrap, Ring};
use crate::bindings as c;
use crate::os::alloc::{BoxedSlice, NumaNode};
use crate::os::{check, fault, Arc, KBox, PageOwner, Result};
use core::mem::ManuallyDrop;
use core::ptr;

/// The room for a SEND, less its payload.
pub(crate) const HEAD_SIZE: usize = 160;
const CELLS_PER_BUFFER: usize = BUFFER_SIZE / HEAD_SIZE;
/// Set in every identifier. bnxt_re discards the completions of one small number, which it uses itself.
const SEND: u64 = RECEIVE >> 1;
/// Identifies a request that is not its operation's last, and so retires nothing.
const MIDWAY: u64 = SEND - 1;

/// The operation that a completion with this identifier retires, if it is one's last.
pub(super) fn operation(id: u64) -> Option<u64> {
    Some(id & !SEND).filter(|number| *number != MIDWAY)
}

/// After an error nothing has been staged.
pub(super) type Staged<T = ()> = core::result::Result<T, PostError>;

/// What an operation borrows from its caller, and its completion gives back.
#[derive(Default)]
pub(crate) enum TxData<O: PageOwner> {
    #[default]
    None,
    Payload(Buffer<ToDevice>),
    Initiator(KBox<Initiator<O>>),
    Target(KBox<Target<O>>),
}

#[derive(Clone, Copy, Default)]
pub(crate) struct SendOptions {
    /// Signal it even if more is posted behind it.
    pub(crate) urgent: bool,
    /// Have the peer's adapter invalidate this key of its own.
    pub(crate) invalidate: Option<RemoteKey>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    /// Its head is this long, in the oldest cell in use.
    Send(u16),
    Rdma,
    Invalidate,
}

struct Operation<T, O: PageOwner> {
    tag: T,
    kind: Kind,
    requests: u32,
    data: TxData<O>,
}

impl<T, O: PageOwner> ring::Operation for Operation<T, O> {
    fn requests(&self) -> u32 {
        self.requests
    }
}

/// A SEND's request. Its head has a cell of the same number in `heads`.
struct Cell {
    request: c::ib_send_wr,
    head: c::ib_sge,
}

/// Requests linked together and not yet posted.
///
/// # Invariants
///
/// Both pointers are null, or they are the ends of a list of requests in the queue's cells and in
/// the data of its operations.
struct Chain {
    first: *mut c::ib_send_wr,
    last: *mut c::ib_send_wr,
    requests: u32,
}

impl Chain {
    const EMPTY: Self = Self {
        first: ptr::null_mut(),
        last: ptr::null_mut(),
        requests: 0,
    };

    /// # Safety
    ///
    /// `request` is valid, and is the chain's to use until it is posted.
    unsafe fn link(&mut self, request: *mut c::ib_send_wr, id: u64) {
        // SAFETY: By the contract, and the invariant.
        unsafe {
            (*request).next = ptr::null_mut();
            (*request).send_flags = 0;
            (*request).__bindgen_anon_1.wr_id = ManuallyDrop::new(SEND | id);
            *(if self.last.is_null() {
                &mut self.first
            } else {
                &mut (*self.last).next
            }) = request;
        }
        self.last = request;
        self.requests = self.requests.saturating_add(1);
    }

    /// Only for an operation's last request or a [`MIDWAY`] one: a completion retires a whole one.
    fn signal_last(&mut self) {
        if !self.last.is_null() {
            // SAFETY: By the invariant.
            unsafe { (*self.last).send_flags = c::IB_SEND_SIGNALED };
        }
    }
}

/// # Invariants
///
/// `ring` owns every operation until it has completed, or the queue pair is gone. Their SENDs use
/// cells `cells_retired..cells_staged`, each at its number modulo the length.
pub(super) struct SendQueue<T, O: PageOwner> {
    ring: Ring<BoxedSlice<Option<Operation<T, O>>>>,
    cells: BoxedSlice<Cell>,
    heads: BoxedSlice<Buffer<ToDevice>>,
    chain: Chain,
    cells_retired: u64,
    cells_staged: u64,
    /// A post has failed, perhaps part-way, so nothing more may follow it.
    broken: bool,
    /// Soft-iWARP lends TCP the pages of an unsignalled write, for longer than any completion shows.
    signal_writes: bool,
    /// Soft-iWARP reports what follows a read as complete before the read is. So there nothing
    /// follows the latest operation, if that reads, until it has been retired.
    lone_read: bool,
    /// An invalidation is staged, and its pages wait for a completion. hfi1 holds the queue at a
    /// signalled one, so a SEND that follows at once is signalled instead.
    invalidating: bool,
    pd: Arc<Pd>,
}

/// The buffer and offset of a cell's head.
fn head_of(cell: usize) -> (usize, usize) {
    (
        cell / CELLS_PER_BUFFER,
        (cell % CELLS_PER_BUFFER).saturating_mul(HEAD_SIZE),
    )
}

impl<T, O: PageOwner> SendQueue<T, O> {
    pub(super) fn new(pd: &Arc<Pd>, sizes: &Queues, node: NumaNode) -> Result<Self> {
        let cells = sizes.messages as usize;
        let cell = || {
            Ok(Cell {
                request: Plain::zero(),
                head: Plain::zero(),
            })
        };
        Ok(Self {
            ring: Ring::new(BoxedSlice::new(sizes.send as usize)?),
            cells: BoxedSlice::try_new(cells, cell)?,
            heads: BoxedSlice::try_new(cells.div_ceil(CELLS_PER_BUFFER), || {
                Buffer::new(&pd.dma, node)
            })?,
            chain: Chain::EMPTY,
            cells_retired: 0,
            cells_staged: 0,
            invalidating: false,
            lone_read: false,
            broken: false,
            signal_writes: pd.device().attrs.soft_iwarp,
            pd: pd.clone(),
        })
    }

    fn admits(&self, requests: u32, pd: Option<&Arc<Pd>>) -> Staged {
        if !pd.is_some_and(|pd| Arc::ptr_eq(pd, &self.pd)) {
            return Err(Invalid);
        }
        // After a failed post its connection is closing for that reason, and needs no other.
        if self.broken || (self.lone_read && (self.ring.room() as usize) < self.ring.capacity()) {
            return Err(Full);
        }
        self.ring.admits(requests)
    }

    fn push(&mut self, operation: Operation<T, O>) {
        self.lone_read = false;
        // `admits` rules an error out. The chain points into the data, so it must not be freed.
        self.ring.push(operation).unwrap_or_else(core::mem::forget);
    }

    /// Stages a SEND of the head that `encode` writes. It takes a payload, to follow the head, or
    /// a target, to be registered first.
    pub(super) fn send(
        &mut self,
        tag: T,
        data: &mut TxData<O>,
        options: SendOptions,
        encode: impl FnOnce(&mut [u8], &TxData<O>) -> Option<usize>,
    ) -> Staged {
        let (requests, pd) = match data {
            TxData::Target(target) if target.key == Key::Unposted => {
                (target.preamble().saturating_add(1), target.pd())
            }
            _ => (1, Some(&self.pd)),
        };
        self.admits(requests, pd)?;
        if self.cells_staged.wrapping_sub(self.cells_retired) >= self.cells.len() as u64 {
            return Err(Full);
        }
        let index = wrap(self.cells_staged, self.cells.len());
        let (buffer, offset) = head_of(index);
        let head = self.heads.get_mut(buffer).ok_or(Invalid)?;
        let len = encode(head.part_mut(offset, HEAD_SIZE).ok_or(Invalid)?, data)
            .filter(|len| *len <= HEAD_SIZE)
            .ok_or(Invalid)?;

        // Through the base pointer, so that the chain's pointers to other cells stay valid.
        // SAFETY: The index is in range, and the cell is free, so nothing points to it.
        let cell = unsafe { &mut *self.cells.as_mut_ptr().add(index) };
        let head = head.sync_for_device(&self.pd, offset, len).ok_or(Invalid)?;
        let gather = match data {
            TxData::Payload(payload) => payload.gather(&self.pd, head).ok_or(Invalid)?,
            _ => {
                cell.head = head;
                core::slice::from_mut(&mut cell.head)
            }
        };
        (cell.request.sg_list, cell.request.num_sge) = (gather.as_mut_ptr(), gather.len() as i32);
        cell.request.opcode = options
            .invalidate
            .map_or(c::IB_WR_SEND, |_| c::IB_WR_SEND_WITH_INV);
        cell.request.ex.invalidate_rkey =
            ManuallyDrop::new(options.invalidate.map_or(0, |key| key.0));

        let takes = requests > 1 || matches!(data, TxData::Payload(_));
        let mut data = if takes {
            core::mem::take(data)
        } else {
            TxData::None
        };
        if let TxData::Target(target) = &mut data {
            // SAFETY: The target is boxed, and the operation owns it from here on.
            target.take_preamble(|request| unsafe { self.chain.link(request, MIDWAY) });
        }
        // SAFETY: The cell is the operation's until it is retired.
        unsafe { self.chain.link(&mut cell.request, self.ring.next_id()) };
        if core::mem::take(&mut self.invalidating) || options.urgent {
            self.chain.signal_last();
        }
        self.cells_staged = self.cells_staged.wrapping_add(1);
        self.push(Operation {
            tag,
            kind: Kind::Send(len as u16),
            requests,
            data,
        });
        Ok(())
    }

    /// Takes an initiator, or a target that reads, and stages as many of its requests as fit. Says
    /// whether that was all of them.
    pub(super) fn rdma(&mut self, tag: T, data: &mut TxData<O>) -> Staged<bool> {
        let (remaining, preamble, pd) = match data {
            TxData::Initiator(it) => (it.requests().remaining(), it.preamble(), Some(it.pd())),
            TxData::Target(it) if it.key != Key::Dead => {
                (it.reads.remaining(), it.preamble(), it.pd())
            }
            _ => return Err(Invalid),
        };
        let remaining = remaining.try_into().unwrap_or(u32::MAX);
        let requests = remaining.min(self.ring.room().saturating_sub(preamble));
        if requests == 0 {
            return Err(if remaining == 0 { Invalid } else { Full });
        }
        let total = requests.saturating_add(preamble);
        self.admits(total, pd)?;
        // Wait rather than post a trickle.
        if requests < remaining && (total as usize) < self.ring.capacity() / 2 {
            return Err(Full);
        }
        if core::mem::take(&mut self.invalidating) {
            self.chain.signal_last();
        }
        // SAFETY: Either is boxed, and the operation owns it from here on.
        let link = |request| unsafe { self.chain.link(request, MIDWAY) };
        let list = match data {
            TxData::Initiator(initiator) => {
                initiator.take_preamble(link);
                initiator.requests()
            }
            TxData::Target(target) => {
                target.take_preamble(link);
                &mut target.reads
            }
            _ => return Err(Invalid),
        };
        let mut left = requests;
        list.take(requests as usize, |request| {
            left = left.saturating_sub(1);
            let id = if left == 0 {
                self.ring.next_id()
            } else {
                MIDWAY
            };
            // SAFETY: The requests are on the heap, and the operation owns them from here on.
            unsafe { self.chain.link(request, id) };
            if self.signal_writes {
                self.chain.signal_last();
            }
        });
        // A transfer does nothing more until its read has completed.
        let reads = list.direction == Direction::Read;
        if requests < remaining || reads {
            self.chain.signal_last();
        }
        self.push(Operation {
            tag,
            kind: Kind::Rdma,
            requests: total,
            data: core::mem::take(data),
        });
        self.lone_read = reads && self.pd.device().attrs.soft_iwarp;
        Ok(requests == remaining)
    }

    /// Takes a target whose key is live, and stages the key's invalidation.
    pub(super) fn invalidate(&mut self, tag: T, data: &mut TxData<O>) -> Staged {
        match data {
            TxData::Target(target) if target.is_live() => self.admits(1, target.pd())?,
            _ => return Err(Invalid),
        }
        let mut data = core::mem::take(data);
        if let TxData::Target(target) = &mut data {
            // SAFETY: The target is boxed, and the operation owns it from here on.
            unsafe {
                self.chain
                    .link(target.registration.invalidation(), self.ring.next_id())
            };
        }
        self.invalidating = true;
        self.push(Operation {
            tag,
            kind: Kind::Invalidate,
            requests: 1,
            data,
        });
        Ok(())
    }

    /// Posts what is staged, and says how many requests that was.
    ///
    /// # Safety
    ///
    /// `qp` is this queue's. It is stopped before this is dropped, or else [`Self::leak`] is called.
    pub(super) unsafe fn post(&mut self, qp: *mut c::ib_qp) -> Result<u32> {
        self.chain.signal_last();
        self.invalidating = false;
        let chain = core::mem::replace(&mut self.chain, Chain::EMPTY);
        if chain.requests == 0 {
            return Ok(0);
        }
        // After a failure the requests before `bad` are live. All stay where they are until the
        // queue pair is gone, so it does not matter which.
        let mut bad = ptr::null();
        self.ring.mark_posted();
        let posted = fault::point()
            // SAFETY: By the contract and the chain's invariant. The operations own all that it names.
            .and_then(|()| check(unsafe { c::o2ib_ib_post_send(qp, chain.first, &mut bad) }));
        // Test builds can also fail it with the requests live.
        let posted = posted.and_then(|()| fault::point());
        self.broken = posted.is_err();
        posted.map(|()| chain.requests)
    }

    /// Takes note of a successful completion. One that names nothing in flight is ignored.
    pub(super) fn completed(&mut self, operation: u64) {
        self.ring.completed(operation);
    }

    pub(super) fn is_done(&self) -> bool {
        self.ring.is_done()
    }

    /// Whether an operation has a message's own pages, and not just a copy.
    pub(super) fn holds_pages(&self) -> bool {
        let mut data = self.ring.iter().map(|operation| &operation.data);
        data.any(|data| matches!(data, TxData::Initiator(_) | TxData::Target(_)))
    }

    /// Whether nothing more will complete, well or badly, if `latest` was the last to.
    pub(super) fn ends_with(&self, latest: Option<u64>) -> bool {
        latest >= self.ring.last_posted()
    }

    /// Whether a post has failed, after which nobody knows what the adapter has.
    pub(super) fn is_broken(&self) -> bool {
        self.broken
    }

    /// The oldest operation, if it has completed.
    pub(super) fn retire(&mut self) -> Option<(T, TxData<O>)> {
        let Operation {
            tag,
            kind,
            mut data,
            ..
        } = self.ring.retire()?;
        if let Kind::Send(len) = kind {
            let (buffer, offset) = head_of(wrap(self.cells_retired, self.cells.len()));
            self.heads
                .get(buffer)
                .inspect(|head| head.sync_for_cpu(&self.pd, offset, len.into()));
            self.cells_retired = self.cells_retired.wrapping_add(1);
        }
        match &mut data {
            TxData::Payload(payload) => payload.sent(&self.pd),
            TxData::Target(target) if kind == Kind::Invalidate => target.key = Key::Dead,
            TxData::Initiator(initiator) => initiator.completed(),
            _ => {}
        }
        Some((tag, data))
    }

    /// Gives up the oldest operation, completed or not, and stages nothing more.
    ///
    /// # Safety
    ///
    /// The queue pair has stopped.
    pub(super) unsafe fn abandon(&mut self) -> Option<(T, TxData<O>)> {
        (self.chain, self.broken) = (Chain::EMPTY, true);
        let operation = self.ring.abandon()?;
        Some((operation.tag, operation.data))
    }

    /// Leaves every operation's pages to the adapter for good, and stages nothing more. Buffers are
    /// for their [`super::Dma`] to keep.
    pub(super) fn leak(&mut self) {
        (self.chain, self.broken) = (Chain::EMPTY, true);
        while let Some(operation) = self.ring.abandon() {
            match operation.data {
                TxData::Initiator(initiator) => Initiator::leak(initiator),
                TxData::Target(mut target) => target.leak(),
                TxData::None | TxData::Payload(_) => {}
            }
        }
    }
}
