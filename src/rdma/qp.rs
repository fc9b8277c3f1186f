// SPDX-License-Identifier: GPL-2.0

//! A reliable queue pair.

use super::completions::{self, QpCompletions};
use super::deferred::Object;
use super::events::{self, QpContext};
use super::send::{SendQueue, Staged};
use super::{recv, Bulk, CmId, CqReservation, Locked, Owner, Pd, Plain, RecvBuffer, RecvPage};
use super::{RemoteInvalidation, SendOptions, Srq, TxMemory, CELL_SIZE};
use crate::base::errno::Errno;
use crate::base::queues::{Fault, Queues};
use crate::base::time::{Duration, Instant};
use crate::bindings as c;
use crate::os::alloc::NumaNode;
use crate::os::{self, check, fault, Arc, Fifo, KBox, Queue, Result};
use core::ptr::{self, NonNull};
use core::sync::atomic::Ordering::SeqCst;

/// How long to wait for a stopped queue pair's last completions, and how often to poll for them.
const DRAIN_TIMEOUT: Duration = Duration::millis(100);
const DRAIN_POLL: Duration = Duration::millis(1);

type BulkSlot<H> = Option<KBox<Bulk<<H as Owner>::Pages>>>;

#[derive(Clone, Copy, PartialEq, Eq)]
enum QpState {
    /// The queue pair belongs to its `cm_id`.
    Attached,
    /// It has been detached from the `cm_id`, but the adapter has refused to destroy it.
    Refused,
    /// It has been detached from the `cm_id` and stopped, and will be destroyed along with its CQ.
    Undrained,
    Destroyed,
}

/// A reliable connected queue pair. Only its creation and teardown sleep. Neither may happen under
/// a spinlock, and it must not be destroyed from its own callbacks or its `cm_id`'s handler.
///
/// # Invariants
///
/// We own `raw` until it is [`QpState::Destroyed`], `id` is its `cm_id`, and `qp_context` is its
/// context. While `running` it is counted in its domain's `pairs`, and the adapter may access all
/// the memory that its queues own.
pub(crate) struct Qp<H: Owner> {
    raw: NonNull<c::ib_qp>,
    state: QpState,
    running: bool,
    /// A work request has failed, so the queue pair is in the error state even if `ib_modify_qp`
    /// fails.
    failed: bool,
    /// When we moved the queue pair to the error state, which only a reset could take it out of.
    stopped: Option<Instant>,
    qp_context: Arc<QpContext<H>>,
    sends: SendQueue<H::Tag, H::Pages>,
    /// What [`Qp::poll`] has taken from `completions`: the received messages, oldest first, and any
    /// fault that follows them.
    received: Queue<RecvPage<H::RxContext>>,
    fault: Option<Fault>,
    completions: Arc<QpCompletions<H>>,
    reservation: CqReservation<H>,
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
        reservation: CqReservation<H>,
        sizes: Queues,
        node: NumaNode,
    ) -> Result<Self> {
        let (pd, srq) = (reservation.cq.pd(), reservation.cq.srq());
        // SAFETY: The handler's lock keeps the identifier's device, and excludes other creators.
        let vacant = unsafe { (*locked.raw()).qp.is_null() };
        let fits = reservation.entries >= sizes.own_completions(srq.is_some());
        if locked.raw() != id.raw() || !vacant || !fits || !locked.is_on(&pd.open) {
            return Err(Errno::EINVAL);
        }
        let sends = SendQueue::new(pd, &sizes, node)?;
        let private = srq.is_none().then_some(sizes.recv);
        // The limit is above the promised receives, since a correct peer can send more NOOPs than
        // those allow.
        let completions = QpCompletions::new(owner, private, sizes.completions())?;
        // SAFETY: `drop` closes the context before `completions` drops its reference to the owner.
        let qp_context = unsafe { QpContext::new(&**owner, pd.device().attrs.driver) }?;

        let mut attr = c::ib_qp_init_attr::zero();
        attr.event_handler = Some(events::event::<H>);
        attr.qp_context = ptr::from_ref::<QpContext<H>>(&qp_context).cast_mut().cast();
        (attr.send_cq, attr.recv_cq) = (reservation.cq.raw(), reservation.cq.raw());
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
            qp_context.close();
        })?;
        pd.device().resources.queue_pairs.add(1);
        // SAFETY: On success the core has stored it there.
        let raw = unsafe { NonNull::new_unchecked((*id.raw()).qp) };
        reservation.attach_qp(raw.as_ptr(), &completions);
        Ok(Self {
            raw,
            state: QpState::Attached,
            running: true,
            failed: false,
            stopped: None,
            qp_context,
            sends,
            received: Queue::default(),
            fault: None,
            completions,
            reservation,
            id: id.clone(),
        })
    }

    fn pd(&self) -> &Arc<Pd> {
        self.reservation.cq.pd()
    }

    pub(crate) fn srq(&self) -> Option<&Arc<Srq<H::RxContext>>> {
        self.reservation.cq.srq()
    }

    /// The queue pair, unless its destruction has begun.
    fn attached(&self) -> Result<*mut c::ib_qp> {
        (self.state == QpState::Attached)
            .then_some(self.raw.as_ptr())
            .ok_or(Errno::EINVAL)
    }

    pub(super) fn belongs_to(&self, locked: &Locked<'_>) -> bool {
        self.state == QpState::Attached && self.id.raw() == locked.raw()
    }

    /// Posts a buffer to the private receive queue, or returns it to the SRQ. Only posting to a
    /// private queue can fail, and the buffer is then dropped.
    #[inline(always)]
    pub(crate) fn post_receive(&mut self, buffer: RecvBuffer<H::RxContext>) -> Result {
        match self.srq() {
            Some(srq) => srq.recycle(buffer),
            None => self.post_private(buffer)?,
        }
        Ok(())
    }

    #[inline(never)]
    fn post_private(&mut self, buffer: RecvBuffer<H::RxContext>) -> Result {
        let (qp, mut pending) = (self.attached()?, self.completions.pending.lock());
        let private = pending.private.as_mut().ok_or(Errno::EINVAL)?;
        private.post(buffer, |page, id| {
            let entry = page
                .scatter_entry(self.pd().live_dma())
                .ok_or(Errno::EINVAL)?;
            // SAFETY: The queue pair is live, and `completions` keeps the page until it has
            // completed or the queue pair has stopped. If that is leaked instead, so is the page.
            recv::post(id, &mut [entry], |request, bad| unsafe {
                c::o2ib_ib_post_recv(qp, request, bad)
            })
        })
    }

    /// Drops a message that [`Qp::next_received`] has returned, when nothing is posted any more.
    pub(crate) fn discard(&self, message: RecvBuffer<H::RxContext>) {
        completions::discard(self.srq().map(|srq| &**srq), message);
    }

    /// See [`SendQueue::send_buffer`].
    #[inline(always)]
    pub(crate) fn send_buffer(
        &mut self,
        tag: H::Tag,
        memory: &mut TxMemory<H::Pages>,
        len: usize,
        signalled: bool,
    ) -> Staged {
        self.sends.send_buffer(tag, memory, len, signalled)
    }

    /// See [`SendQueue::send_cell`].
    #[inline(always)]
    pub(crate) fn send_cell(
        &mut self,
        tag: H::Tag,
        bulk: &mut BulkSlot<H>,
        options: SendOptions,
        encode: impl FnOnce(&mut [u8; CELL_SIZE]) -> Option<usize>,
    ) -> Staged<usize> {
        self.sends.send_cell(tag, bulk, options, encode)
    }

    /// See [`SendQueue::rdma`].
    pub(crate) fn rdma(&mut self, tag: H::Tag, bulk: &mut BulkSlot<H>) -> Staged<bool> {
        self.sends.rdma(tag, bulk)
    }

    /// See [`SendQueue::invalidate`].
    pub(crate) fn invalidate(&mut self, tag: H::Tag, bulk: &mut BulkSlot<H>) -> Staged {
        self.sends.invalidate(tag, bulk)
    }

    /// Posts all staged work requests with one `ib_post_send`, and returns their number.
    #[inline(always)]
    pub(crate) fn post_send(&mut self) -> Result<u32> {
        let qp = self.attached()?;
        // SAFETY: It is our queue pair, and `drop` stops it first or else leaks the operations.
        unsafe { self.sends.post(qp) }
    }

    /// Fetches the queue pair's pending completions, for [`Qp::next_sent`], [`Qp::next_received`]
    /// and then [`Qp::take_fault`]. Returns whether there are any.
    #[inline(always)]
    pub(crate) fn poll(&mut self) -> bool {
        if self.qp_context.has_last_wqe() && !self.failed {
            self.explain_last_wqe();
        }
        let mut pending = self.completions.pending.lock();
        let sent = pending.sent.take().map(|id| self.sends.completed(id));
        if self.received.is_empty() {
            if !pending.messages.is_empty() {
                core::mem::swap(&mut self.received, &mut pending.messages);
            }
            if pending.fault.is_some() || pending.failed {
                self.fault = self.fault.or(pending.fault.take());
                self.failed |= pending.failed;
            }
        }
        sent.is_some() || !self.received.is_empty() || self.fault.is_some()
    }

    /// Polls the CQ for the error completion that explains the last-WQE event. If there is none,
    /// the queue pair counts as flushed.
    #[cold]
    fn explain_last_wqe(&self) {
        self.reservation.cq.flush();
        let mut pending = self.completions.pending.lock();
        pending.fault.get_or_insert(Fault::FLUSHED);
        pending.failed = true;
    }

    /// Polls one batch from the CQ. Returns `true` if the owner has already taken every message
    /// and fault that the adapter has reported.
    pub(crate) fn catch_up(&self) -> bool {
        let emptied = self.reservation.cq.catch_up();
        let pending = self.completions.pending.lock();
        let fetched = !self.received.is_empty() || self.fault.is_some();
        emptied && !(fetched || !pending.messages.is_empty() || pending.fault.is_some())
    }

    /// Whether a message has come that [`Qp::poll`] has yet to fetch.
    pub(crate) fn has_messages(&self) -> bool {
        self.reservation.cq.flush();
        !self.completions.pending.lock().messages.is_empty()
    }

    /// Whether the peer could have sent a message, because a receive is posted, and every message
    /// that it did send has been processed.
    pub(crate) fn is_listening(&self) -> bool {
        self.catch_up() && self.srq().map_or(true, |srq| srq.waiting() > 0)
    }

    /// Fetches only send completions, for [`Qp::next_sent`]. Returns `true` if no more will
    /// succeed, because all have completed or the queue pair has failed.
    pub(crate) fn poll_sends(&mut self) -> bool {
        let mut pending = self.completions.pending.lock();
        pending.sent.take().inspect(|id| self.sends.completed(*id));
        self.sends.is_done() || self.failed || pending.fault.is_some()
    }

    /// The oldest send operation that has completed, with the memory that it took. One CQ entry can
    /// complete several.
    #[inline(always)]
    pub(crate) fn next_sent(&mut self) -> Option<(H::Tag, TxMemory<H::Pages>)> {
        self.sends.retire()
    }

    #[inline(always)]
    pub(crate) fn next_received(&mut self) -> Option<RecvBuffer<H::RxContext>> {
        self.received.pop()
    }

    /// Proof of the key, if any, that a message from [`Qp::next_received`] has invalidated.
    pub(crate) fn invalidation(
        &self,
        message: &mut RecvPage<H::RxContext>,
    ) -> Option<RemoteInvalidation> {
        let key = message.take_invalidated(self.pd().live_dma())?;
        let pd = self.pd().raw() as usize;
        Some(RemoteInvalidation { key, pd })
    }

    /// The fault that follows the messages that [`Qp::poll`] has fetched.
    #[inline(always)]
    pub(crate) fn take_fault(&mut self) -> Option<Fault> {
        self.fault.as_ref()?;
        self.fault.take()
    }

    /// Moves the queue pair to the error state, in which it accesses no memory. Returns whether
    /// that worked. May sleep.
    pub(crate) fn stop(&mut self) -> bool {
        let mut attr = c::ib_qp_attr::zero();
        attr.qp_state = c::IB_QPS_ERR;
        if self.state != QpState::Destroyed && self.stopped.is_none() {
            // Poll first: after the move, bnxt_re reports as flushed whatever it had completed and
            // we had yet to poll.
            self.reservation.cq.flush();
            let mask = c::IB_QP_STATE as i32;
            // SAFETY: The queue pair is ours, and has not been destroyed.
            let status = unsafe { c::ib_modify_qp(self.raw.as_ptr(), &mut attr, mask) };
            self.stopped = (status == 0).then(os::now);
        }
        self.state == QpState::Destroyed || self.stopped.is_some()
    }

    /// Whether every work request on the send queue and any private receive queue has completed or
    /// been flushed.
    fn is_drained(&self) -> bool {
        self.reservation.cq.flush();
        let pending = self.completions.pending.lock();
        let receiving = pending.private.as_ref().map(|posted| posted.waiting());
        self.sends.ends_with(pending.ended) && receiving.unwrap_or(0) == 0
    }

    /// Stops the queue pair, and waits briefly for its last completions, which [`Qp::poll`] then
    /// fetches. Returns `false` if some are still outstanding. May sleep.
    pub(crate) fn drain(&mut self) -> bool {
        if let Some(srq) = self
            .srq()
            .filter(|_| self.qp_context.srq_failed.load(SeqCst))
        {
            srq.fail();
        }
        // The last-WQE event lets a half-filled SRQ buffer be recovered, but hfi1, bnxt_re and
        // iWARP may never raise it. Its timeout runs from an earlier call of `stop`, so that many
        // queue pairs can wait at the same time.
        let last_wqe_deadline = self.stopped.map(|at| at.after(DRAIN_TIMEOUT));
        let stopped = self.state == QpState::Attached && self.stop();
        let device = self.pd().device();
        if !stopped || device.has_failed() || self.reservation.cq.has_failed() {
            self.reservation.cq.flush();
            return true;
        }
        let last_wqe_deadline = last_wqe_deadline.filter(|_| self.srq().is_some());
        let has_last_wqe = || {
            self.qp_context.has_last_wqe() || last_wqe_deadline.map_or(true, |at| os::now() >= at)
        };
        let deadline = os::now().after(DRAIN_TIMEOUT);
        while !(has_last_wqe() && self.is_drained()) && os::now() < deadline {
            let had_last_wqe = has_last_wqe();
            let news = || has_last_wqe() != had_last_wqe;
            self.qp_context.changed.wait(Some(DRAIN_POLL), news);
        }
        self.is_drained() || self.sends.is_broken()
    }

    /// Destroys the queue pair, or failing that stops it. Returns `false` if the adapter does
    /// neither, and may then be called again. Sleeps.
    pub(crate) fn destroy(&mut self) -> bool {
        if !self.running {
            return true;
        }
        let is_unsafe_to_destroy = self.pd().device().attrs.driver.leaves_stale_completions()
            && !self.is_drained()
            && self.stop();
        if self.state == QpState::Attached {
            // `rdma_destroy_qp` would clear this pointer and destroy the queue pair, but does not
            // report whether that worked.
            self.id.locked(|id| {
                // SAFETY: The core uses the pointer only in handlers, and in calls that need
                // `Locked`.
                unsafe { (*id.raw()).qp = ptr::null_mut() }
            });
        }
        self.state = if is_unsafe_to_destroy {
            QpState::Undrained
        // SAFETY: The queue pair is ours, and one that is running has not been destroyed.
        } else if unsafe { c::o2ib_ib_destroy_qp(self.raw.as_ptr()) } == 0 {
            self.pd().device().resources.queue_pairs.sub(1);
            QpState::Destroyed
        } else {
            QpState::Refused
        };
        // The last-WQE event also proves that the queue pair is in the error state.
        if self.failed || self.qp_context.has_last_wqe() || self.stop() {
            self.running = false;
            self.pd().pairs.leave();
        }
        !self.running
    }

    /// Once [`Qp::destroy`] has succeeded, removes and returns the oldest send operation that never
    /// completed.
    pub(crate) fn abandon(&mut self) -> Option<(H::Tag, TxMemory<H::Pages>)> {
        if self.running {
            return None;
        }
        // SAFETY: `running` is cleared only once the queue pair has been destroyed or is in the
        // error state.
        unsafe { self.sends.abandon() }
    }

    /// Whether [`Qp::leak`] would leak an LNet message's own pages.
    pub(crate) fn holds_pages(&self) -> bool {
        self.sends.holds_pages()
    }

    /// Leaks a queue pair for which [`Qp::destroy`] keeps failing, with all the memory that it can
    /// access. Its protection domain is then sealed and marked as lost.
    pub(crate) fn leak(&mut self) {
        if self.running {
            self.pd().dma.lose();
            self.pd().seal();
            self.sends.leak();
        }
    }
}

impl<H: Owner> Drop for Qp<H> {
    fn drop(&mut self) {
        self.drain();
        self.destroy();
        self.leak();
        self.reservation
            .detach_qp(self.raw.as_ptr(), &self.completions);
        while self.poll() {
            while self.next_sent().is_some() {}
            while let Some(message) = self.next_received() {
                self.discard(message);
            }
            self.take_fault();
        }
        self.qp_context.close();
        let pair = Object::Qp {
            raw: self.raw,
            _context: self.qp_context.clone(),
        };
        match self.state {
            QpState::Refused => {
                self.reservation.kept = true;
                // SAFETY: The queue pair is still ours. The core will not destroy its queues first.
                unsafe { self.pd().destroy(pair) };
            }
            // SAFETY: The queue pair is still ours, and was made for its completion queue's domain.
            QpState::Undrained => unsafe { self.reservation.destroy_with_queue(pair) },
            QpState::Attached | QpState::Destroyed => {}
        }
    }
}
