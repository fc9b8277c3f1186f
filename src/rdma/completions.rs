// SPDX-License-Identifier: GPL-2.0

//! The completions that have been polled for one queue pair, kept until its owner processes them.
//!
//! Keeping them needs no allocation: a send completion also completes all earlier sends, so only
//! the latest is kept, and received messages are linked through their own buffers.

use super::recv::RECEIVE;
use super::{send, Owner, Pd, RecvBuffer, RecvPage, Srq};
use crate::base::posted::{Posted, Slot};
use crate::base::queues::Fault;
use crate::bindings as c;
use crate::os::alloc::{self, BoxedSlice};
use crate::os::{new_spinlock, pin_data, pin_init, Arc, Fifo, Queue, Result, SpinLock};

pub(super) struct PendingCompletions<N> {
    /// The queue pair's own receive queue, unless it uses a shared one.
    pub(super) private: Option<Posted<BoxedSlice<Slot<RecvBuffer<N>>>>>,
    /// The received messages, oldest first.
    pub(super) messages: Queue<RecvPage<N>>,
    /// The latest send operation to have completed successfully, since the owner last polled.
    pub(super) sent: Option<u64>,
    /// The latest send operation to have completed, with any status. Polling does not clear it.
    pub(super) ended: Option<u64>,
    /// A work request has completed with an error, whether or not that is what `fault` holds.
    pub(super) failed: bool,
    /// The first error. It is reported after the completions that preceded it.
    pub(super) fault: Option<Fault>,
}

#[pin_data]
pub(super) struct QpCompletions<H: Owner> {
    #[pin]
    pub(super) pending: SpinLock<PendingCompletions<H::RxContext>>,
    /// The most messages that may wait here, so that no peer can empty a shared receive queue.
    limit: u32,
    pub(super) owner: Arc<H>,
}

impl<H: Owner> QpCompletions<H> {
    /// `private` is the size of the queue pair's own receive queue, if it has one. May sleep.
    pub(super) fn new(owner: &Arc<H>, private: Option<u32>, limit: u32) -> Result<Arc<Self>> {
        let private = private.map(|size| BoxedSlice::new(size as usize).map(Posted::new));
        let pending = PendingCompletions {
            private: private.transpose()?,
            messages: Queue::default(),
            sent: None,
            ended: None,
            failed: false,
            fault: None,
        };
        alloc::shared(pin_init!(Self {
            pending <- new_spinlock!(pending, "ko2iblnd::completions"),
            limit,
            owner: owner.clone(),
        }))
    }

    /// Records one of the queue pair's completions. Returns `true` if it is an urgent message.
    #[inline(always)]
    pub(super) fn record(&self, wc: &c::ib_wc, pd: &Pd, srq: Option<&Srq<H::RxContext>>) -> bool {
        let (id, failed) = (id_of(wc), wc.status != c::IB_WC_SUCCESS);
        let mut pending = self.pending.lock();
        if failed {
            pending.failed = true;
            Fault::Completion(wc.status).note(&mut pending.fault);
        }
        if id & RECEIVE == 0 {
            if let Some(operation) = send::operation(id) {
                pending.ended = Some(operation);
                if !failed {
                    pending.sent = Some(operation);
                }
            }
            return false;
        }
        // An RDMA write with immediate data consumes a receive without filling its buffer.
        let is_message = !failed && wc.opcode == c::IB_WC_RECV;
        let len = if is_message { wc.byte_len as usize } else { 0 };
        let buffer = match (srq, &mut pending.private) {
            (Some(srq), _) => srq.take(id, len),
            (None, private) => private.as_mut().and_then(|posted| {
                let mut page = posted.take(id & !RECEIVE)?;
                page.received(pd.live_dma(), len);
                Some(page)
            }),
        };
        let Some(mut buffer) = buffer else {
            return false;
        };
        if pending.messages.len() >= self.limit as usize {
            Fault::Overrun.note(&mut pending.fault);
        }
        if failed || matches!(pending.fault, Some(Fault::Overrun)) {
            discard(srq, buffer);
            return false;
        }
        let urgent = H::is_urgent(buffer.bytes());
        // SAFETY: The union holds plain data.
        let key = unsafe { *wc.ex.invalidate_rkey };
        buffer.invalidated = (wc.wc_flags as u32 & c::IB_WC_WITH_INVALIDATE != 0).then_some(key);
        pending.messages.push(buffer);
        urgent
    }
}

/// Gives an unwanted message's pages back to their SRQ, or frees them if there is none.
#[cold]
pub(super) fn discard<N: Default + Send>(srq: Option<&Srq<N>>, message: RecvBuffer<N>) {
    if let Some(srq) = srq {
        srq.recycle(message);
    }
}

pub(super) fn id_of(wc: &c::ib_wc) -> u64 {
    // SAFETY: The union holds plain data, and every request of ours sets `wr_id`.
    unsafe { *wc.__bindgen_anon_1.wr_id }
}
