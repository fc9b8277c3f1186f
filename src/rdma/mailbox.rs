// SPDX-License-Identifier: GPL-2.0

//! What a completion queue has given one queue pair, kept until its owner's turn.
//!
//! It needs no memory: a send's completion stands for all before it, and messages wait in their
//! own buffers.

use super::buffer::Arrivals;
use super::recv::{RecvQueue, RECEIVE};
use super::{send, Owner, Pd, Srq};
use crate::base::queues::Fault;
use crate::bindings as c;
use crate::os::{alloc, new_spinlock, pin_data, pin_init, Arc, Result, SpinLock};

pub(super) struct Mail<N> {
    /// The queue pair's own receive queue, unless it draws on a shared one.
    pub(super) private: Option<RecvQueue<N>>,
    /// Newest first, and how many.
    arrivals: Arrivals<N>,
    count: u32,
    /// The latest operation to have completed.
    pub(super) sent: Option<u64>,
    /// The latest to have completed or failed. It is never taken.
    pub(super) ended: Option<u64>,
    /// A request has failed, whichever fault came first.
    pub(super) failed: bool,
    /// It comes after all the rest.
    pub(super) fault: Option<Fault>,
}

impl<N> Mail<N> {
    pub(super) fn has_messages(&self) -> bool {
        self.count > 0
    }

    pub(super) fn take_messages(&mut self) -> Arrivals<N> {
        self.count = 0;
        core::mem::replace(&mut self.arrivals, Arrivals::EMPTY)
    }
}

#[pin_data]
pub(super) struct Mailbox<H: Owner> {
    #[pin]
    pub(super) mail: SpinLock<Mail<H::RxContext>>,
    /// The most messages that may wait here, so that no peer can empty a shared receive queue.
    limit: u32,
    pub(super) owner: Arc<H>,
}

impl<H: Owner> Mailbox<H> {
    /// May sleep.
    pub(super) fn new(
        owner: &Arc<H>,
        private: Option<RecvQueue<H::RxContext>>,
        limit: u32,
    ) -> Result<Arc<Self>> {
        let mail = Mail {
            private,
            arrivals: Arrivals::EMPTY,
            count: 0,
            sent: None,
            ended: None,
            failed: false,
            fault: None,
        };
        alloc::shared(pin_init!(Self {
            mail <- new_spinlock!(mail, "ko2iblnd::mail"),
            limit,
            owner: owner.clone(),
        }))
    }

    /// Takes one of its queue pair's completions, and says whether that is an urgent message.
    pub(super) fn deliver(&self, wc: &c::ib_wc, pd: &Pd, srq: Option<&Srq<H::RxContext>>) -> bool {
        let (id, failed) = (id_of(wc), wc.status != c::IB_WC_SUCCESS);
        let mut mail = self.mail.lock();
        if failed {
            mail.failed = true;
            Fault::Completion(wc.status).note(&mut mail.fault);
        }
        if id & RECEIVE == 0 {
            mail.sent = send::operation(id).filter(|_| !failed).or(mail.sent);
            mail.ended = send::operation(id).or(mail.ended);
            return false;
        }
        // A write with immediate data uses up a buffer without filling it.
        let is_message = !failed && wc.opcode == c::IB_WC_RECV;
        let len = if is_message { wc.byte_len as usize } else { 0 };
        let buffer = match (&mut mail.private, srq) {
            (Some(private), _) => private.take(pd, id, len),
            (None, srq) => srq.and_then(|srq| srq.take(id, len)),
        };
        let Some(buffer) = buffer else {
            return false;
        };
        if mail.count >= self.limit {
            Fault::Overrun.note(&mut mail.fault);
        }
        if failed || mail.fault == Some(Fault::Overrun) {
            if let Some(srq) = srq {
                srq.recycle(buffer);
            }
            return false;
        }
        let urgent = H::is_urgent(buffer.bytes());
        // SAFETY: The union holds plain data.
        let key = unsafe { *wc.ex.invalidate_rkey };
        let invalidated = wc.wc_flags as u32 & c::IB_WC_WITH_INVALIDATE != 0;
        mail.arrivals.push(buffer, invalidated.then_some(key));
        mail.count = mail.count.saturating_add(1);
        urgent
    }
}

pub(super) fn id_of(wc: &c::ib_wc) -> u64 {
    // SAFETY: The union holds plain data, and every request of ours sets `wr_id`.
    unsafe { *wc.__bindgen_anon_1.wr_id }
}
