// SPDX-License-Identifier: GPL-2.0

//! A send queue: staging operations, posting them with one doorbell, and retiring them in order.
//!
//! An operation is a SEND, or some RDMA writes or reads, preceded by a registration if need be; or
//! it is a local invalidation. It owns all the memory that the device accesses for it. The `wr_id`
//! of its last work request holds its sequence number. That request is signalled only if something
//! waits for it or nothing follows it, since one successful completion retires every earlier
//! operation too.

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

/// The most bytes in the head of a SEND: the whole message but for its payload.
pub(crate) const HEAD_SIZE: usize = 160;
const CELLS_PER_BUFFER: usize = BUFFER_SIZE / HEAD_SIZE;
/// Set in the `wr_id` of every send. bnxt_re discards completions with one small `wr_id`, which it
/// uses itself.
const SEND: u64 = RECEIVE >> 1;
/// The sequence number of a work request that is not its operation's last, and so retires nothing.
const MIDWAY: u64 = SEND - 1;

/// The sequence number of the operation that a completion with this `wr_id` retires, if any.
pub(super) fn operation(id: u64) -> Option<u64> {
    Some(id & !SEND).filter(|number| *number != MIDWAY)
}

/// After an error nothing has been staged.
pub(super) type Staged<T = ()> = core::result::Result<T, PostError>;

/// The memory that an operation takes from its caller, and gives back when it completes.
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
    /// Signal the SEND even if more is posted behind it.
    pub(crate) urgent: bool,
    /// Use a SEND with invalidate for this rkey of the peer's.
    pub(crate) invalidate: Option<RemoteKey>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    /// A SEND whose head has this length. When it is retired, its cell is the oldest in use.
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

/// The work request of a SEND. The message's head is in `heads`, at [`head_of`] this cell's index.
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
    /// `request` is valid, and nothing but the chain accesses it until it is posted.
    unsafe fn link(&mut self, request: *mut c::ib_send_wr, id: u64) {
        // SAFETY: The caller guarantees that `request` is valid and ours to write. `last`, unless
        // it is null, was linked under the same guarantee and has not been posted.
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

    /// Signals the last work request. It must be its operation's last or a [`MIDWAY`] one, since a
    /// completion retires a whole operation.
    fn signal_last(&mut self) {
        if !self.last.is_null() {
            // SAFETY: `last` is not null, so it points to an unposted request in a cell or in an
            // operation's data, which the send queue owns.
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
    /// Signal every RDMA write. Soft-iWARP lets TCP keep the pages of an unsignalled write for
    /// longer than any completion shows.
    signal_writes: bool,
    /// The latest operation is an RDMA read on soft-iWARP, so nothing may be staged until it has
    /// been retired. Soft-iWARP would report a later request as complete before the read is.
    lone_read: bool,
    /// An invalidation is staged, and its pages cannot be released before a completion. hfi1 stalls
    /// the send queue at a signalled invalidation, so a SEND that directly follows is signalled
    /// instead.
    invalidating: bool,
    pd: Arc<Pd>,
}

/// The index in `heads` of the buffer that holds a cell's message head, and the offset in that
/// buffer.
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
        // After a failed post, report `Full` and not `Invalid`: the connection is already closing
        // for that failure.
        if self.broken || (self.lone_read && (self.ring.room() as usize) < self.ring.capacity()) {
            return Err(Full);
        }
        self.ring.admits(requests)
    }

    fn push(&mut self, operation: Operation<T, O>) {
        self.lone_read = false;
        // `admits` has ruled out an error. If there were one, the chain would still point into the
        // operation's data, so leak it.
        self.ring.push(operation).unwrap_or_else(core::mem::forget);
    }

    /// Stages a SEND of the message head that `encode` writes. If `data` is a payload, takes it and
    /// sends it after the head. If `data` is an unregistered target, takes it and registers it
    /// first.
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

        // Go through the base pointer, so that the chain's pointers to other cells stay valid.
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

    /// Takes an initiator, or a target that reads, from `data` and stages as many of its RDMA work
    /// requests as fit. Returns whether that was all of them.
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
        // If only part of the transfer fits, wait until it can fill at least half of the send
        // queue.
        if requests < remaining && (total as usize) < self.ring.capacity() / 2 {
            return Err(Full);
        }
        if core::mem::take(&mut self.invalidating) {
            self.chain.signal_last();
        }
        // SAFETY: The initiator or target is boxed, and the operation owns it from here on.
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
        // Signal if the transfer must wait for this completion: to post its remaining requests, or
        // for the data that it reads.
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

    /// Takes a target whose key is live from `data`, and stages a local invalidation of the key.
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

    /// Posts the staged work requests, and returns their number.
    ///
    /// # Safety
    ///
    /// `qp` is the queue pair of this send queue. It is stopped before this is dropped, or else
    /// [`Self::leak`] is called.
    pub(super) unsafe fn post(&mut self, qp: *mut c::ib_qp) -> Result<u32> {
        self.chain.signal_last();
        self.invalidating = false;
        let chain = core::mem::replace(&mut self.chain, Chain::EMPTY);
        if chain.requests == 0 {
            return Ok(0);
        }
        // After a failure the adapter has the requests before `bad`. All of them stay in the ring
        // until the queue pair has stopped, so `bad` is not needed.
        let mut bad = ptr::null();
        self.ring.mark_posted();
        let posted = fault::point()
            // SAFETY: The caller guarantees that `qp` is this queue's. The chain is a valid list of
            // requests, and the operations in the ring own them and all the memory that they name.
            .and_then(|()| check(unsafe { c::o2ib_ib_post_send(qp, chain.first, &mut bad) }));
        // Test builds can also report a failure after the requests have been posted.
        let posted = posted.and_then(|()| fault::point());
        self.broken = posted.is_err();
        posted.map(|()| chain.requests)
    }

    /// Records the successful completion of `operation` and all before it. One that is not in
    /// flight is ignored.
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

    /// Whether every posted operation has completed or been flushed, given that `latest` was the
    /// last to.
    pub(super) fn ends_with(&self, latest: Option<u64>) -> bool {
        latest >= self.ring.last_posted()
    }

    /// Whether a post has failed, after which it is unknown which requests the adapter has.
    pub(super) fn is_broken(&self) -> bool {
        self.broken
    }

    /// Removes and returns the oldest operation, if it has completed.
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

    /// Removes and returns the oldest operation, completed or not. Nothing can be staged
    /// afterwards.
    ///
    /// # Safety
    ///
    /// The queue pair has stopped.
    pub(super) unsafe fn abandon(&mut self) -> Option<(T, TxData<O>)> {
        (self.chain, self.broken) = (Chain::EMPTY, true);
        let operation = self.ring.abandon()?;
        Some((operation.tag, operation.data))
    }

    /// Leaks every operation's pages, which the adapter may still be using. Nothing can be staged
    /// afterwards. Message buffers are dropped, since their lost [`super::Dma`] leaks their memory.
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
