// SPDX-License-Identifier: GPL-2.0

//! A send queue: staging operations, posting them with one doorbell, and retiring them in order.
//!
//! An operation is a SEND, or some RDMA writes or reads, preceded by a registration if need be; or
//! it is a local invalidation. It owns all the memory that the device accesses for it. The `wr_id`
//! of its last work request holds its sequence number. That request is signalled only if something
//! waits for it or nothing follows it, since one successful completion retires every earlier
//! operation too.

use super::recv::RECEIVE;
use super::{Bulk, Direction, DmaBlock, Pd, Plain, SendBuffer};
use crate::base::frags::RemoteKey;
use crate::base::queues::PostError::{self, Full, Invalid};
use crate::base::queues::Queues;
use crate::base::ring::{self, Ring};
use crate::bindings as c;
use crate::os::alloc::{BoxedSlice, NumaNode};
use crate::os::{check, fault, Arc, KBox, PageOwner, Result};
use core::mem::ManuallyDrop;
use core::ptr;

/// The size of a cell: memory of the send queue's own, for a short message that must be sent
/// without an allocation.
pub(crate) const CELL_SIZE: usize = 96;
/// Cells lie in blocks of at most a page.
const CELLS_PER_BLOCK: usize = 4096 / CELL_SIZE;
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
pub(crate) struct TxMemory<O: PageOwner> {
    pub(crate) buffer: Option<KBox<SendBuffer>>,
    pub(crate) bulk: Option<KBox<Bulk<O>>>,
}

impl<O: PageOwner> TxMemory<O> {
    pub(crate) const NONE: Self = Self {
        buffer: None,
        bulk: None,
    };

    /// Takes back what an operation had.
    #[inline(always)]
    pub(crate) fn restore(&mut self, Self { buffer, bulk }: Self) {
        if buffer.is_some() {
            self.buffer = buffer;
        }
        if bulk.is_some() {
            self.bulk = bulk;
        }
    }
}

#[derive(Clone, Copy, Default)]
pub(crate) struct SendOptions {
    /// Signal the SEND even if more is posted behind it.
    pub(crate) signalled: bool,
    /// Use a SEND with invalidate for this rkey of the peer's.
    pub(crate) invalidate: Option<RemoteKey>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    Buffer,
    /// A SEND from a cell, which is the oldest in use when it is retired.
    Cell,
    Rdma,
    Invalidate,
}

struct Operation<T, O: PageOwner> {
    tag: T,
    kind: Kind,
    requests: u16,
    memory: TxMemory<O>,
}

impl<T, O: PageOwner> ring::Operation for Operation<T, O> {
    fn requests(&self) -> u32 {
        self.requests.into()
    }
}

/// The work request that sends from one cell.
struct Cell {
    request: c::ib_send_wr,
    gather: c::ib_sge,
}

/// Requests linked together and not yet posted.
///
/// # Invariants
///
/// Both pointers are null, or they are the ends of a list of requests in the queue's cells and in
/// the memory of its operations.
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
    #[inline(always)]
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
        self.requests = self.requests.wrapping_add(1);
    }

    /// Signals the last work request. It must be its operation's last or a [`MIDWAY`] one, since a
    /// completion retires a whole operation.
    fn signal_last(&mut self) {
        if !self.last.is_null() {
            // SAFETY: `last` is not null, so it points to an unposted request in a cell or in an
            // operation's memory, which the send queue owns.
            unsafe { (*self.last).send_flags = c::IB_SEND_SIGNALED };
        }
    }
}

/// # Invariants
///
/// `ring` owns every operation until it has completed, or the queue pair is gone. Those of kind
/// `Cell` use the `cells_used` cells from `oldest_cell` on, wrapping round.
pub(super) struct SendQueue<T, O: PageOwner> {
    ring: Ring<BoxedSlice<Option<Operation<T, O>>>>,
    chain: Chain,
    cells: BoxedSlice<Cell>,
    /// The cells' memory.
    blocks: BoxedSlice<DmaBlock<{ c::DMA_TO_DEVICE }>>,
    oldest_cell: usize,
    cells_used: usize,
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

/// The index in `blocks` of a cell's memory, and its offset there.
fn place_of(cell: usize) -> (usize, usize) {
    (
        cell / CELLS_PER_BLOCK,
        (cell % CELLS_PER_BLOCK).wrapping_mul(CELL_SIZE),
    )
}

impl<T, O: PageOwner> SendQueue<T, O> {
    pub(super) fn new(pd: &Arc<Pd>, sizes: &Queues, node: NumaNode) -> Result<Self> {
        let (cells, capacity) = (sizes.messages as usize, sizes.send.min(u16::MAX.into()));
        let cell = || {
            Ok(Cell {
                request: Plain::zero(),
                gather: Plain::zero(),
            })
        };
        let block_size = cells.min(CELLS_PER_BLOCK).saturating_mul(CELL_SIZE);
        let block = || DmaBlock::new(pd.live_dma(), block_size.next_power_of_two(), node);
        Ok(Self {
            ring: Ring::new(BoxedSlice::new(ring::slots_for(capacity))?, capacity),
            chain: Chain::EMPTY,
            cells: BoxedSlice::try_new(cells, cell)?,
            blocks: BoxedSlice::try_new(cells.div_ceil(CELLS_PER_BLOCK), block)?,
            oldest_cell: 0,
            cells_used: 0,
            invalidating: false,
            lone_read: false,
            broken: false,
            signal_writes: pd.device().attrs.soft_iwarp,
            pd: pd.clone(),
        })
    }

    /// Whether an operation of this many work requests can be staged.
    #[inline(always)]
    fn admits(&self, requests: u32) -> Staged {
        // After a failed post, report `Full` and not `Invalid`: the connection is already closing
        // for that failure.
        if self.broken || (self.lone_read && self.ring.room() < self.ring.capacity()) {
            return Err(Full);
        }
        self.ring.admits(requests)
    }

    /// The number of work requests that must be posted for `bulk` before anything that uses its key.
    #[inline(always)]
    fn preamble(&self, bulk: &Option<KBox<Bulk<O>>>) -> Staged<u32> {
        match bulk {
            Some(bulk) if !Arc::ptr_eq(bulk.pd(), &self.pd) => Err(Invalid),
            Some(bulk) => Ok(bulk.preamble()),
            None => Ok(0),
        }
    }

    /// Takes a bulk transfer for an operation, and links its preamble.
    ///
    /// # Safety
    ///
    /// The caller puts the result in the ring before anything is posted.
    #[inline(never)]
    unsafe fn link_preamble(&mut self, bulk: &mut Option<KBox<Bulk<O>>>) -> Option<KBox<Bulk<O>>> {
        let mut bulk = bulk.take()?;
        // SAFETY: The requests are in the box or its lists, which the caller puts in the ring.
        bulk.take_preamble(|request| unsafe { self.chain.link(request, MIDWAY) });
        Some(bulk)
    }

    /// Links the last work request of a SEND, and makes it an operation that [`Self::admits`] has
    /// allowed.
    ///
    /// # Safety
    ///
    /// `request`, and all that it names, is the operation's until that is retired.
    #[inline(always)]
    unsafe fn push_send(
        &mut self,
        request: *mut c::ib_send_wr,
        signalled: bool,
        operation: Operation<T, O>,
    ) {
        // SAFETY: The caller guarantees that `request` is valid, and is ours.
        unsafe { self.chain.link(request, self.ring.next_id()) };
        if core::mem::take(&mut self.invalidating) || signalled {
            self.chain.signal_last();
        }
        self.push(operation);
    }

    #[inline(always)]
    fn push(&mut self, operation: Operation<T, O>) {
        self.lone_read = false;
        // `admits` has ruled out an error. If there were one, the chain would still point into the
        // operation's memory, so leak it.
        self.ring.push(operation).unwrap_or_else(core::mem::forget);
    }

    /// Takes the buffer from `memory`, and stages a SEND of its first `len` bytes. If the bulk
    /// transfer there has a key to register, takes that too and registers it first.
    #[inline(always)]
    pub(super) fn send_buffer(
        &mut self,
        tag: T,
        memory: &mut TxMemory<O>,
        len: usize,
        signalled: bool,
    ) -> Staged {
        let preamble = self.preamble(&memory.bulk)?;
        let requests = preamble.saturating_add(1);
        self.admits(requests)?;
        let buffer = memory.buffer.as_mut().ok_or(Invalid)?;
        let request = buffer.request(self.pd.live_dma(), len).ok_or(Invalid)?;
        let memory = TxMemory {
            bulk: match preamble {
                0 => None,
                // SAFETY: `push_send` below puts the operation in the ring.
                _ => unsafe { self.link_preamble(&mut memory.bulk) },
            },
            buffer: memory.buffer.take(),
        };
        let (kind, requests) = (Kind::Buffer, requests as u16);
        // SAFETY: The request and its gather list are in the buffer's box, which the operation owns.
        unsafe {
            self.push_send(
                request,
                signalled,
                Operation {
                    tag,
                    kind,
                    requests,
                    memory,
                },
            )
        };
        Ok(())
    }

    /// Stages a SEND of the message that `encode` writes to a cell, and returns its length. If
    /// `bulk` has a key to register, takes it and registers that first.
    #[inline(always)]
    pub(super) fn send_cell(
        &mut self,
        tag: T,
        bulk: &mut Option<KBox<Bulk<O>>>,
        options: SendOptions,
        encode: impl FnOnce(&mut [u8; CELL_SIZE]) -> Option<usize>,
    ) -> Staged<usize> {
        let preamble = self.preamble(bulk)?;
        let requests = preamble.saturating_add(1);
        self.admits(requests)?;
        if self.cells_used >= self.cells.len() {
            return Err(Full);
        }
        let index = self.cell_after(self.cells_used);
        let (block, offset) = place_of(index);
        let block = self.blocks.get_mut(block).ok_or(Invalid)?;
        let bytes = block
            .part_mut(offset, CELL_SIZE)
            .and_then(<[u8]>::first_chunk_mut);
        let len = bytes
            .and_then(encode)
            .filter(|len| *len <= CELL_SIZE)
            .ok_or(Invalid)?;

        // Go through the base pointer, so that the chain's pointers to other cells stay valid.
        // SAFETY: `oldest_cell` and `cells_used` are below `cells.len()`, so `cell_after` is too. The
        // cell is free, so nothing points to it.
        let Cell { request, gather } = unsafe { &mut *self.cells.as_mut_ptr().add(index) };
        *gather = block
            .sync_for_device(self.pd.live_dma(), offset, len)
            .ok_or(Invalid)?;
        (request.sg_list, request.num_sge) = (gather, 1);
        request.opcode = options
            .invalidate
            .map_or(c::IB_WR_SEND, |_| c::IB_WR_SEND_WITH_INV);
        request.ex.invalidate_rkey = ManuallyDrop::new(options.invalidate.map_or(0, |key| key.0));
        self.cells_used = self.cells_used.wrapping_add(1);
        let memory = TxMemory {
            bulk: match preamble {
                0 => None,
                // SAFETY: `push_send` below puts the operation in the ring.
                _ => unsafe { self.link_preamble(bulk) },
            },
            buffer: None,
        };
        let (kind, requests) = (Kind::Cell, requests as u16);
        // SAFETY: The cell is counted as used until the operation is retired.
        unsafe {
            self.push_send(
                request,
                options.signalled,
                Operation {
                    tag,
                    kind,
                    requests,
                    memory,
                },
            )
        };
        Ok(len)
    }

    /// The index of the cell that is `count` after the oldest, for a count up to their number.
    fn cell_after(&self, count: usize) -> usize {
        let index = self.oldest_cell.wrapping_add(count);
        index.checked_sub(self.cells.len()).unwrap_or(index)
    }

    /// Takes `bulk`, and stages as many of its RDMA writes or reads as fit, after any registration.
    /// Returns whether that was all of them.
    pub(super) fn rdma(&mut self, tag: T, bulk: &mut Option<KBox<Bulk<O>>>) -> Staged<bool> {
        let preamble = self.preamble(bulk)?;
        let remaining = bulk.as_ref().map_or(0, |bulk| bulk.remaining());
        let count = remaining.min(self.ring.room().saturating_sub(preamble));
        if count == 0 {
            return Err(if remaining == 0 { Invalid } else { Full });
        }
        let requests = count.saturating_add(preamble);
        self.admits(requests)?;
        // If only part of the transfer fits, wait until it can fill at least half of the send
        // queue.
        if count < remaining && requests < self.ring.capacity() / 2 {
            return Err(Full);
        }
        if core::mem::take(&mut self.invalidating) {
            self.chain.signal_last();
        }
        // SAFETY: `push_bulk` below puts it in the ring.
        let mut bulk = unsafe { self.link_preamble(bulk) }.ok_or(Invalid)?;
        let mut left = count;
        let direction = bulk.take_requests(count, |request| {
            left = left.wrapping_sub(1);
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
        let reads = direction == Direction::Read;
        if count < remaining || reads {
            self.chain.signal_last();
        }
        self.push_bulk(tag, Kind::Rdma, requests, bulk);
        self.lone_read = reads && self.pd.device().attrs.soft_iwarp;
        Ok(count == remaining)
    }

    /// Takes `bulk`, whose key is live, and stages a local invalidation of the key.
    pub(super) fn invalidate(&mut self, tag: T, bulk: &mut Option<KBox<Bulk<O>>>) -> Staged {
        self.preamble(bulk)?;
        self.admits(1)?;
        let is_live = bulk.as_ref().is_some_and(|bulk| bulk.is_live());
        let mut bulk = is_live.then(|| bulk.take()).flatten().ok_or(Invalid)?;
        // SAFETY: The request is in the box, which the operation owns from here on.
        unsafe { self.chain.link(bulk.invalidation(), self.ring.next_id()) };
        self.invalidating = true;
        self.push_bulk(tag, Kind::Invalidate, 1, bulk);
        Ok(())
    }

    fn push_bulk(&mut self, tag: T, kind: Kind, requests: u32, bulk: KBox<Bulk<O>>) {
        let (buffer, bulk, requests) = (None, Some(bulk), requests as u16);
        let memory = TxMemory { buffer, bulk };
        self.push(Operation {
            tag,
            kind,
            requests,
            memory,
        });
    }

    /// Posts the staged work requests, and returns their number.
    ///
    /// # Safety
    ///
    /// `qp` is the queue pair of this send queue. It is stopped before this is dropped, or else
    /// [`Self::leak`] is called.
    #[inline(always)]
    pub(super) unsafe fn post(&mut self, qp: *mut c::ib_qp) -> Result<u32> {
        if self.chain.requests == 0 {
            return Ok(0);
        }
        self.chain.signal_last();
        self.invalidating = false;
        let chain = core::mem::replace(&mut self.chain, Chain::EMPTY);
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
        self.ring
            .iter()
            .any(|operation| operation.memory.bulk.is_some())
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
    #[inline(always)]
    pub(super) fn retire(&mut self) -> Option<(T, TxMemory<O>)> {
        let Operation {
            tag,
            kind,
            mut memory,
            ..
        } = self.ring.retire()?;
        if let Some(buffer) = &memory.buffer {
            buffer.sent(self.pd.live_dma());
        } else if kind == Kind::Cell {
            let (block, offset) = place_of(self.oldest_cell);
            // SAFETY: `oldest_cell` is always below `cells.len()`. Its request has been posted, so the
            // chain no longer points to it.
            let len = unsafe {
                (*self.cells.as_mut_ptr().add(self.oldest_cell))
                    .gather
                    .length
            };
            if let Some(block) = self.blocks.get(block) {
                block.sync_for_cpu(self.pd.live_dma(), offset, len as usize);
            }
            (self.oldest_cell, self.cells_used) =
                (self.cell_after(1), self.cells_used.wrapping_sub(1));
        }
        if let Some(bulk) = &mut memory.bulk {
            bulk.completed(kind == Kind::Invalidate);
        }
        Some((tag, memory))
    }

    /// Removes and returns the oldest operation, completed or not. Nothing can be staged
    /// afterwards.
    ///
    /// # Safety
    ///
    /// The queue pair has stopped.
    pub(super) unsafe fn abandon(&mut self) -> Option<(T, TxMemory<O>)> {
        (self.chain, self.broken) = (Chain::EMPTY, true);
        let operation = self.ring.abandon()?;
        if let Some(buffer) = &operation.memory.buffer {
            buffer.sent(self.pd.live_dma());
        }
        Some((operation.tag, operation.memory))
    }

    /// Leaks every operation's pages, which the adapter may still be using. Nothing can be staged
    /// afterwards. Message buffers are dropped, since their lost [`super::Dma`] leaks their memory.
    pub(super) fn leak(&mut self) {
        (self.chain, self.broken) = (Chain::EMPTY, true);
        while let Some(operation) = self.ring.abandon() {
            operation
                .memory
                .bulk
                .into_iter()
                .for_each(|mut bulk| bulk.leak());
        }
    }
}
