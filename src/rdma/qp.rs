// SPDX-License-Identifier: GPL-2.0

//! A reliable queue pair.

use super::buffer::Arrivals;
use super::events::{self, Hook};
use super::mailbox::Mailbox;
use super::quarantine::Object;
use super::recv::RecvQueue;
use super::send::{SendQueue, Staged};
use super::{
    Buffer, CmId, FromDevice, Locked, Owner, Pd, Plain, Revoked, Seat, SendOptions, Srq, TxData,
};
use crate::base::errno::Errno;
use crate::base::queues::{Fault, Queues};
use crate::base::time::{Instant, Span};
use crate::bindings as c;
use crate::os::alloc::NumaNode;
use crate::os::{self, check, fault, Arc, Result};
use core::ptr::{self, NonNull};
use core::sync::atomic::Ordering::SeqCst;

/// How long a dying queue pair gets to report its last requests, and how often it is looked at.
const QUIET_TIMEOUT: Span = Span::millis(100);
const QUIET_POLL: Span = Span::millis(1);

pub(crate) enum Completion<H: Owner> {
    Sent(H::Tag, TxData<H::Pages>),
    Received(Buffer<FromDevice<H::RxContext>>, Option<Revoked>),
    Failed(Fault),
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Life {
    /// It is the queue pair of its identifier.
    Attached,
    /// The identifier has let go of it, but the adapter has not.
    Refused,
    /// The identifier has let go of it, and it has stopped. Its completion queue will destroy it.
    Undrained,
    Destroyed,
}

/// Only its creation and destruction sleep. Neither may happen under a spinlock, and it must not
/// be destroyed from its own callbacks or its identifier's handler.
///
/// # Invariants
///
/// `raw` is ours until it is [`Life::Destroyed`], `id` is its identifier, and `hook` its context. While `running` it
/// holds a pass from its domain's `pairs`, and the adapter may reach all that its queues own.
pub(crate) struct Qp<H: Owner> {
    raw: NonNull<c::ib_qp>,
    life: Life,
    running: bool,
    /// A request has failed, so it is in the error state whatever the adapter now answers.
    failed: bool,
    /// When we moved it to the error state, which only a reset could take it out of.
    stopped: Option<Instant>,
    hook: Arc<Hook<H>>,
    sends: SendQueue<H::Tag, H::Pages>,
    /// What has been taken from the mailbox: messages, oldest first, and what follows them.
    inbox: Arrivals<H::RxContext>,
    fault: Option<Fault>,
    mailbox: Arc<Mailbox<H>>,
    seat: Seat<H>,
    id: Arc<CmId<H>>,
}

// SAFETY: Verbs may be called from any thread, and the pointers in the send queue point to memory
// that moves with it.
unsafe impl<H: Owner> Send for Qp<H> {}

impl<H: Owner> Qp<H> {
    /// Creates the queue pair of `id`, whose handler is running.
    pub(crate) fn new(
        locked: &Locked<'_>,
        id: &Arc<CmId<H>>,
        owner: &Arc<H>,
        seat: Seat<H>,
        sizes: Queues,
        node: NumaNode,
    ) -> Result<Self> {
        let (pd, srq) = (seat.cq.pd(), seat.cq.srq());
        // SAFETY: The handler's lock keeps the identifier's device, and excludes other creators.
        let vacant = unsafe { (*locked.raw()).qp.is_null() };
        let fits = seat.entries >= sizes.own_completions(srq.is_some());
        if locked.raw() != id.raw() || !vacant || !fits || !locked.is_on(&pd.open) {
            return Err(Errno::EINVAL);
        }
        let sends = SendQueue::new(pd, &sizes, node)?;
        let private = srq.is_none().then(|| RecvQueue::new(sizes.recv));
        // An honest peer can send more NOOPs than it was promised buffers for.
        let mailbox = Mailbox::new(owner, private.transpose()?, sizes.completions())?;
        // SAFETY: `drop` closes it, before the mailbox lets go of the owner.
        let hook = unsafe { Hook::new(&**owner) }?;

        let mut attr = c::ib_qp_init_attr::zero();
        attr.event_handler = Some(events::event::<H>);
        attr.qp_context = ptr::from_ref::<Hook<H>>(&hook).cast_mut().cast();
        (attr.send_cq, attr.recv_cq) = (seat.cq.raw(), seat.cq.raw());
        attr.cap.max_send_wr = sizes.send;
        attr.cap.max_send_sge = sizes.width;
        match srq {
            Some(srq) => attr.srq = srq.raw(),
            None => (attr.cap.max_recv_wr, attr.cap.max_recv_sge) = (sizes.recv, 1),
        }
        attr.sq_sig_type = c::IB_SIGNAL_REQ_WR;
        attr.qp_type = c::IB_QPT_RC;
        fault::point()?;
        if !pd.pairs.enter() {
            return Err(Errno::ENODEV);
        }
        // SAFETY: The identifier has no queue pair, and all that `attr` names outlives this one.
        check(unsafe { c::rdma_create_qp(id.raw(), pd.raw(), &mut attr) }).inspect_err(|_| {
            pd.pairs.leave();
            hook.close();
        })?;
        pd.device().resources.queue_pairs.add(1);
        // SAFETY: On success the core has stored it there.
        let raw = unsafe { NonNull::new_unchecked((*id.raw()).qp) };
        seat.occupy(raw.as_ptr(), &mailbox);
        Ok(Self {
            raw,
            life: Life::Attached,
            running: true,
            failed: false,
            stopped: None,
            hook,
            sends,
            inbox: Arrivals::EMPTY,
            fault: None,
            mailbox,
            seat,
            id: id.clone(),
        })
    }

    fn pd(&self) -> &Arc<Pd> {
        self.seat.cq.pd()
    }

    pub(crate) fn srq(&self) -> Option<&Arc<Srq<H::RxContext>>> {
        self.seat.cq.srq()
    }

    /// The queue pair, unless its destruction has begun.
    fn attached(&self) -> Result<*mut c::ib_qp> {
        (self.life == Life::Attached)
            .then_some(self.raw.as_ptr())
            .ok_or(Errno::EINVAL)
    }

    pub(super) fn belongs_to(&self, locked: &Locked<'_>) -> bool {
        self.life == Life::Attached && self.id.raw() == locked.raw()
    }

    /// Gives a buffer to its receive queue, or drops it. Only a private queue then fails.
    pub(crate) fn post_receive(&mut self, buffer: Buffer<FromDevice<H::RxContext>>) -> Result {
        if let Some(srq) = self.srq() {
            srq.recycle(buffer);
            return Ok(());
        }
        let (qp, mut mail) = (self.attached()?, self.mailbox.mail.lock());
        let private = mail.private.as_mut().ok_or(Errno::EINVAL)?;
        // SAFETY: The queue pair is live, and the mailbox is kept until it has stopped.
        private.post(self.pd(), buffer, |request, bad| unsafe {
            c::o2ib_ib_post_recv(qp, request, bad)
        })
    }

    /// Stages a SEND of what `encode` writes. It takes a payload from `data`, to follow that, or a
    /// target, to be registered first.
    pub(crate) fn send(
        &mut self,
        tag: H::Tag,
        data: &mut TxData<H::Pages>,
        options: SendOptions,
        encode: impl FnOnce(&mut [u8], &TxData<H::Pages>) -> Option<usize>,
    ) -> Staged {
        self.sends.send(tag, data, options, encode)
    }

    /// Takes an initiator, or a target that reads, and stages as many of its requests as fit. Says whether that was all of them.
    pub(crate) fn rdma(&mut self, tag: H::Tag, data: &mut TxData<H::Pages>) -> Staged<bool> {
        self.sends.rdma(tag, data)
    }

    /// Takes a target whose key is live, and stages the key's invalidation.
    pub(crate) fn invalidate(&mut self, tag: H::Tag, data: &mut TxData<H::Pages>) -> Staged {
        self.sends.invalidate(tag, data)
    }

    /// Posts all that is staged with one doorbell, and says how many requests that was.
    pub(crate) fn ring(&mut self) -> Result<u32> {
        let qp = self.attached()?;
        // SAFETY: It is our queue pair, and `drop` stops it first or else leaks the operations.
        unsafe { self.sends.post(qp) }
    }

    /// Fetches its mail for [`Qp::next`], and says whether there is anything to see.
    pub(crate) fn poll(&mut self) -> bool {
        let went_quiet = !self.failed && self.hook.is_quiet();
        if went_quiet {
            // For the completion that says why, if there is one.
            self.seat.cq.flush();
        }
        let mut mail = self.mailbox.mail.lock();
        let (sent, failed) = (mail.sent.take(), mail.failed);
        let fresh = self.inbox.is_empty().then(|| {
            self.fault = self.fault.or(mail.fault.take());
            mail.take_messages()
        });
        drop(mail);
        if let Some(fresh) = fresh {
            self.inbox = fresh.reversed();
            self.fault = self.fault.or(went_quiet.then_some(Fault::FLUSHED));
            self.failed |= went_quiet || failed;
        }
        sent.inspect(|id| self.sends.completed(*id));
        sent.is_some() || !self.inbox.is_empty() || self.fault.is_some()
    }

    /// Looks into the completion queue, and says whether [`Qp::next`] has given every message and
    /// fault that the adapter has reported.
    pub(crate) fn catch_up(&self) -> bool {
        let emptied = self.seat.cq.catch_up();
        let mail = self.mailbox.mail.lock();
        let fetched = !self.inbox.is_empty() || self.fault.is_some();
        emptied && !(fetched || mail.has_messages() || mail.fault.is_some())
    }

    /// Whether a message has come that [`Qp::poll`] has yet to fetch.
    pub(crate) fn has_messages(&self) -> bool {
        self.seat.cq.flush();
        self.mailbox.mail.lock().has_messages()
    }

    /// Whether the peer could have sent a message, and any that it did send has been seen.
    pub(crate) fn is_listening(&self) -> bool {
        self.catch_up() && self.srq().map_or(true, |srq| srq.waiting() > 0)
    }

    /// Fetches only the completions of sends, for [`Qp::next_sent`]. Says whether no more will come.
    pub(crate) fn poll_sends(&mut self) -> bool {
        let mut mail = self.mailbox.mail.lock();
        mail.sent.take().inspect(|id| self.sends.completed(*id));
        self.sends.is_done() || self.failed || mail.fault.is_some()
    }

    pub(crate) fn next_sent(&mut self) -> Option<(H::Tag, TxData<H::Pages>)> {
        self.sends.retire()
    }

    /// The next result of the last poll. One completion can finish several sends.
    pub(crate) fn next(&mut self) -> Option<Completion<H>> {
        if let Some((tag, data)) = self.next_sent() {
            return Some(Completion::Sent(tag, data));
        }
        let Some((buffer, invalidated)) = self.inbox.pop() else {
            return self.fault.take().map(Completion::Failed);
        };
        let pd = self.pd().raw() as usize;
        let revoked = invalidated.map(|key| Revoked { key, pd });
        Some(Completion::Received(buffer, revoked))
    }

    /// Moves it to the error state, in which it touches no memory, and says whether that worked.
    /// May sleep.
    pub(crate) fn stop(&mut self) -> bool {
        let mut attr = c::ib_qp_attr::zero();
        attr.qp_state = c::IB_QPS_ERR;
        if self.life != Life::Destroyed && self.stopped.is_none() {
            // bnxt_re reports as flushed whatever it has completed and we have yet to poll.
            self.seat.cq.flush();
            let mask = c::IB_QP_STATE as i32;
            // SAFETY: The queue pair is ours, and has not been destroyed.
            let status = unsafe { c::ib_modify_qp(self.raw.as_ptr(), &mut attr, mask) };
            self.stopped = (status == 0).then(os::now);
        }
        self.life == Life::Destroyed || self.stopped.is_some()
    }

    /// Whether the adapter has reported every request that was posted to the queue pair itself.
    fn is_drained(&self) -> bool {
        self.seat.cq.flush();
        let mail = self.mailbox.mail.lock();
        let receiving = mail.private.as_ref().map(|queue| queue.posted.waiting());
        self.sends.ends_with(mail.ended) && receiving.unwrap_or(0) == 0
    }

    /// Stops it, and waits a little for its last completions, which [`Qp::poll`] then has. Says
    /// `false` if more are due. May sleep.
    pub(crate) fn quiesce(&mut self) -> bool {
        if let Some(srq) = self.srq().filter(|_| self.hook.srq_failed.load(SeqCst)) {
            srq.fail();
        }
        // The last-WQE event lets a half-filled shared buffer be recovered, but hfi1, bnxt_re and iWARP
        // may never raise it. Its time runs from an earlier stop, so many queue pairs wait at once.
        let quiet_by = self.stopped.map(|at| at.after(QUIET_TIMEOUT));
        let stopped = self.life == Life::Attached && self.stop();
        let device = self.pd().device();
        if !stopped || device.has_failed() || self.seat.cq.has_failed() {
            self.seat.cq.flush();
            return true;
        }
        let quiet_by = quiet_by.filter(|_| self.srq().is_some());
        let is_quiet = || self.hook.is_quiet() || quiet_by.map_or(true, |at| os::now() >= at);
        let deadline = os::now().after(QUIET_TIMEOUT);
        while !(is_quiet() && self.is_drained()) && os::now() < deadline {
            let was_quiet = is_quiet();
            let news = || is_quiet() != was_quiet;
            self.hook.changed.wait(Some(QUIET_POLL), news);
        }
        self.is_drained() || self.sends.is_broken()
    }

    /// Destroys the queue pair, or failing that stops it. If the adapter does neither, this says
    /// `false` and may be tried again. Sleeps.
    pub(crate) fn halt(&mut self) -> bool {
        if !self.running {
            return true;
        }
        let is_unsafe_to_destroy = self.pd().device().attrs.driver.leaves_stale_completions()
            && !self.is_drained()
            && self.stop();
        if self.life == Life::Attached {
            // `rdma_destroy_qp` would do the same, but hide whether the adapter agreed.
            self.id.locked(|id| {
                // SAFETY: The core uses the pointer only in handlers, and in calls that need `Locked`.
                unsafe { (*id.raw()).qp = ptr::null_mut() }
            });
        }
        self.life = if is_unsafe_to_destroy {
            Life::Undrained
        // SAFETY: The queue pair is ours, and one that is running has not been destroyed.
        } else if unsafe { c::o2ib_ib_destroy_qp(self.raw.as_ptr()) } == 0 {
            self.pd().device().resources.queue_pairs.sub(1);
            Life::Destroyed
        } else {
            Life::Refused
        };
        // Only a queue pair in the error state goes quiet.
        if self.failed || self.hook.is_quiet() || self.stop() {
            self.running = false;
            self.pd().pairs.leave();
        }
        !self.running
    }

    /// After [`Qp::halt`], an operation that it never finished.
    pub(crate) fn abandon(&mut self) -> Option<(H::Tag, TxData<H::Pages>)> {
        if self.running {
            return None;
        }
        // SAFETY: By the invariant.
        unsafe { self.sends.abandon() }
    }

    /// Whether [`Qp::give_up`] would cost a message its pages.
    pub(crate) fn holds_pages(&self) -> bool {
        self.sends.holds_pages()
    }

    /// Leaves one that will not [`Qp::halt`] to the adapter, with all that it can reach. Its domain
    /// is then sealed and lost.
    pub(crate) fn give_up(&mut self) {
        if self.running {
            self.pd().dma.lose();
            self.pd().seal();
            self.sends.leak();
        }
    }
}

impl<H: Owner> Drop for Qp<H> {
    fn drop(&mut self) {
        self.quiesce();
        self.halt();
        self.give_up();
        self.seat.vacate(&self.mailbox);
        while self.poll() {
            while let Some(completion) = self.next() {
                if let (Completion::Received(buffer, _), Some(srq)) = (completion, self.srq()) {
                    srq.recycle(buffer);
                }
            }
        }
        self.hook.close();
        let pair = Object::Qp {
            raw: self.raw,
            _context: self.hook.clone(),
        };
        match self.life {
            Life::Refused => {
                self.seat.kept = true;
                // SAFETY: The queue pair is still ours. The core will not destroy its queues first.
                unsafe { self.pd().destroy(pair) };
            }
            // SAFETY: The queue pair is still ours, and was made for its completion queue's domain.
            Life::Undrained => unsafe { self.seat.destroy_with_queue(pair) },
            Life::Attached | Life::Destroyed => {}
        }
    }
}
