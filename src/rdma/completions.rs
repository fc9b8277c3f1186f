// SPDX-License-Identifier: GPL-2.0

//! The completions that have been polled for one queue pair, kept until its owner processes them.
//!
//! Keeping them needs no allocation: a send completion also completes all earlier sends, so only
//! the latest is kept, and received messages are linked through their own buffers.

use super::buffer::RecvStack;
use super::recv::{RecvQueue, RECEIVE};
use super::{send, Owner, Pd, Srq};
use crate::base::queues::Fault;
use crate::bindings as c;
use crate::os::{alloc, new_spinlock, pin_data, pin_init, Arc, Result, SpinLock};

pub(super) struct PendingCompletions<N> {
    /// The queue pair's own receive queue, unless it uses a shared one.
    pub(super) private: Option<RecvQueue<N>>,
    /// The received messages, newest first, and their number.
    messages: RecvStack<N>,
    count: u32,
    /// The latest send operation to have completed successfully, since the owner last polled.
    pub(super) sent: Option<u64>,
    /// The latest send operation to have completed, with any status. Polling does not clear it.
    pub(super) ended: Option<u64>,
    /// A work request has completed with an error, whether or not that is what `fault` holds.
    pub(super) failed: bool,
    /// The first error. It is reported after the completions that preceded it.
    pub(super) fault: Option<Fault>,
}

impl<N> PendingCompletions<N> {
    pub(super) fn has_messages(&self) -> bool {
        self.count > 0
    }

    pub(super) fn take_messages(&mut self) -> RecvStack<N> {
        self.count = 0;
        core::mem::replace(&mut self.messages, RecvStack::EMPTY)
    }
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
    /// May sleep.
    pub(super) fn new(
        owner: &Arc<H>,
        private: Option<RecvQueue<H::RxContext>>,
        limit: u32,
    ) -> Result<Arc<Self>> {
        let pending = PendingCompletions {
            private,
            messages: RecvStack::EMPTY,
            count: 0,
            sent: None,
            ended: None,
            failed: false,
            fault: None,
        };
        alloc::shared(pin_init!(Self {
            pending <- new_spinlock!(pending, "ko2iblnd::mail"),
            limit,
            owner: owner.clone(),
        }))
    }

    /// Records one of the queue pair's completions. Returns `true` if it is an urgent message.
    pub(super) fn record(&self, wc: &c::ib_wc, pd: &Pd, srq: Option<&Srq<H::RxContext>>) -> bool {
        let (id, failed) = (id_of(wc), wc.status != c::IB_WC_SUCCESS);
        let mut pending = self.pending.lock();
        if failed {
            pending.failed = true;
            Fault::Completion(wc.status).note(&mut pending.fault);
        }
        if id & RECEIVE == 0 {
            pending.sent = send::operation(id).filter(|_| !failed).or(pending.sent);
            pending.ended = send::operation(id).or(pending.ended);
            return false;
        }
        // An RDMA write with immediate data consumes a receive without filling its buffer.
        let is_message = !failed && wc.opcode == c::IB_WC_RECV;
        let len = if is_message { wc.byte_len as usize } else { 0 };
        let buffer = match (&mut pending.private, srq) {
            (Some(private), _) => private.take(pd, id, len),
            (None, srq) => srq.and_then(|srq| srq.take(id, len)),
        };
        let Some(buffer) = buffer else {
            return false;
        };
        if pending.count >= self.limit {
            Fault::Overrun.note(&mut pending.fault);
        }
        if failed || pending.fault == Some(Fault::Overrun) {
            if let Some(srq) = srq {
                srq.recycle(buffer);
            }
            return false;
        }
        let urgent = H::is_urgent(buffer.bytes());
        // SAFETY: The union holds plain data.
        let key = unsafe { *wc.ex.invalidate_rkey };
        let invalidated = wc.wc_flags as u32 & c::IB_WC_WITH_INVALIDATE != 0;
        pending.messages.push(buffer, invalidated.then_some(key));
        pending.count = pending.count.saturating_add(1);
        urgent
    }
}

pub(super) fn id_of(wc: &c::ib_wc) -> u64 {
    // SAFETY: The union holds plain data, and every request of ours sets `wr_id`.
    unsafe { *wc.__bindgen_anon_1.wr_id }
}
