// SPDX-License-Identifier: GPL-2.0

//! A completion queue (CQ) that many queue pairs share. Polling it only moves each completion to
//! its queue pair's [`QpCompletions`], so no connection waits for another to process its own.
//!
//! The CQ cannot overflow: it has room for every buffer of its shared receive queue, and a queue
//! pair reserves room for all of its own work requests before it is created.

use super::completions::{self, QpCompletions};
use super::deferred::Object;
use super::recv::RECEIVE;
use super::{Owner, Pd, Plain, Srq};
use crate::base::errno::Errno;
use crate::base::queues::Fault;
use crate::base::table::{Bucket, Table};
use crate::bindings::{self as c, ffi::c_void};
use crate::os::alloc::{self, BoxedSlice};
use crate::os::{check_ptr, fault, new_spinlock, pin_data, pin_init, Arc, Result, SpinLock};
use core::ptr::{self, NonNull};
use core::sync::atomic::{AtomicU32, Ordering::SeqCst};

/// Completions taken from the adapter at a time.
pub(crate) const BATCH: usize = 32;
/// The most queue pairs on one CQ. This limits how many connections a CQ error can close.
const MAX_MEMBERS: usize = 128;

/// Is told, in any context, that an armed CQ has raised an event and needs a [`Cq::dispatch`].
pub(crate) trait Notify: Send + Sync + 'static {
    fn completion(&self);
}

/// The `cq_context` that the CQ's completion and event handlers are given.
struct CqContext {
    notify: Arc<dyn Notify>,
    /// One more than the `enum ib_event_type` with which the CQ failed, or 0.
    event: AtomicU32,
}

/// # Safety
///
/// `context` points to a live [`CqContext`].
unsafe extern "C" fn completion(_: *mut c::ib_cq, context: *mut c_void) {
    // SAFETY: `context` is the `CqContext` that the CQ was created with, which is kept until the CQ
    // has been destroyed.
    unsafe { &*context.cast::<CqContext>() }.notify.completion();
}

/// # Safety
///
/// `event` is valid, and `context` points to a live [`CqContext`].
unsafe extern "C" fn event(event: *mut c::ib_event, context: *mut c_void) {
    // SAFETY: The core passes a valid event, and the `CqContext` that the CQ was created with,
    // which is kept until the CQ has been destroyed.
    let (cq_context, event) = unsafe { (&*context.cast::<CqContext>(), (*event).event) };
    if event == c::IB_EVENT_CQ_ERR {
        cq_context.event.store(event.saturating_add(1), SeqCst);
        cq_context.notify.completion();
    }
}

/// # Invariants
///
/// We own `raw`, which is on the adapter of `pd`, and whose context is `cq_context`.
struct RawCq {
    raw: NonNull<c::ib_cq>,
    cq_context: Arc<CqContext>,
    pd: Arc<Pd>,
}

// SAFETY: Verbs may be called from any thread.
unsafe impl Send for RawCq {}
// SAFETY: Adapters lock their completion queues.
unsafe impl Sync for RawCq {}

impl Drop for RawCq {
    fn drop(&mut self) {
        let object = Object::Cq {
            raw: self.raw,
            _context: self.cq_context.clone(),
        };
        // SAFETY: We own the queue. Its destruction waits for the callbacks.
        unsafe { self.pd.destroy(object) };
    }
}

/// Stopped queue pairs whose completions may still be in the CQ, where polling would follow
/// pointers to them. They are destroyed along with the CQ, once nothing can poll it.
///
/// # Invariants
///
/// We own each of `pairs`, which is in `pd`.
struct Undrained {
    pairs: BoxedSlice<Option<Object>>,
    pd: Arc<Pd>,
}

impl Drop for Undrained {
    fn drop(&mut self) {
        for pair in self.pairs.iter_mut().filter_map(Option::take) {
            // SAFETY: We own the queue pair, which was made for this domain.
            unsafe { self.pd.destroy(pair) };
        }
    }
}

struct State<H: Owner> {
    batch: BoxedSlice<c::ib_wc>,
    /// Where each queue pair's completions go, by its address, which is never followed.
    members: Table<BoxedSlice<Bucket<Arc<QpCompletions<H>>>>>,
    /// What has yet to be reserved: entries of `members`, and CQ entries (`room`).
    free_members: usize,
    room: u32,
    fault: Option<Fault>,
    undrained: Undrained,
}

// SAFETY: The pointers in the batch are never followed, and any thread may destroy a queue pair.
unsafe impl<H: Owner> Send for State<H> {}

/// A completion queue. Dropping it sleeps.
#[pin_data]
pub(crate) struct Cq<H: Owner> {
    /// The first field, so that its undrained queue pairs are destroyed before the CQ and the SRQ.
    #[pin]
    state: SpinLock<State<H>>,
    raw: RawCq,
    /// The receive queue of all its queue pairs, if they share one.
    srq: Option<Arc<Srq<H::RxContext>>>,
    entries: u32,
}

impl<H: Owner> Cq<H> {
    /// Creates a CQ that is not armed. `cpu` chooses the completion vector. May sleep.
    pub(crate) fn new(
        pd: &Arc<Pd>,
        srq: Option<Arc<Srq<H::RxContext>>>,
        entries: u32,
        cpu: u32,
        notify: Arc<dyn Notify>,
    ) -> Result<Arc<Self>> {
        let shared = srq.as_ref().map_or(0, |srq| srq.capacity());
        let one_domain = srq.as_ref().map_or(true, |srq| Arc::ptr_eq(srq.pd(), pd));
        let room = entries.checked_sub(shared).filter(|_| one_domain);
        let keeps_pairs = pd.device().attrs.driver.leaves_stale_completions();
        let state = State {
            batch: BoxedSlice::try_new(BATCH, || Ok(c::ib_wc::zero()))?,
            members: Table::new(BoxedSlice::new(2 * MAX_MEMBERS)?, 0),
            free_members: MAX_MEMBERS,
            room: room.ok_or(Errno::EINVAL)?,
            fault: None,
            undrained: Undrained {
                pairs: BoxedSlice::new(if keeps_pairs { MAX_MEMBERS } else { 0 })?,
                pd: pd.clone(),
            },
        };
        let cq_context = alloc::arc(CqContext {
            notify,
            event: AtomicU32::new(0),
        })?;
        let mut attr = c::ib_cq_init_attr::zero();
        attr.cqe = entries;
        attr.comp_vector = cpu
            .checked_rem(pd.device().attrs.vectors)
            .unwrap_or_default();
        let context = ptr::from_ref::<CqContext>(&cq_context).cast_mut().cast();
        fault::point()?;
        // SAFETY: The adapter is open, and the context is kept until the CQ has been destroyed.
        let raw = check_ptr(unsafe {
            c::o2ib_ib_create_cq(pd.open.raw(), Some(completion), Some(event), context, &attr)
        })?;
        pd.device().resources.completion_queues.add(1);
        let pd = pd.clone();
        let raw = RawCq {
            raw,
            cq_context,
            pd,
        };
        alloc::shared(pin_init!(Self {
            state <- new_spinlock!(state, "ko2iblnd::cq"),
            raw,
            srq,
            entries,
        }))
    }

    pub(super) fn raw(&self) -> *mut c::ib_cq {
        self.raw.raw.as_ptr()
    }

    pub(crate) fn pd(&self) -> &Arc<Pd> {
        &self.raw.pd
    }

    pub(crate) fn srq(&self) -> Option<&Arc<Srq<H::RxContext>>> {
        self.srq.as_ref()
    }

    /// Reserves `entries` of the CQ for one queue pair. Returns `None` if the CQ lacks the room or
    /// has failed.
    pub(crate) fn reserve(this: &Arc<Self>, entries: u32) -> Option<CqReservation<H>> {
        let mut state = this.state.lock();
        let free_members = state
            .free_members
            .checked_sub(1)
            .filter(|_| state.fault.is_none())?;
        (state.free_members, state.room) = (free_members, state.room.checked_sub(entries)?);
        Some(CqReservation {
            cq: this.clone(),
            entries,
            kept: false,
        })
    }

    /// Polls up to [`BATCH`] completions, records each in its queue pair's [`QpCompletions`], and
    /// returns their number. `notify` is called, under a spinlock, with the owner after each run of
    /// one queue pair's completions, and with `true` after an urgent message.
    #[inline(always)]
    pub(crate) fn dispatch(&self, mut notify: impl FnMut(&Arc<H>, bool)) -> usize {
        let mut guard = self.state.lock();
        let state = &mut *guard;
        if let Some(event) = self.raw.cq_context.event.load(SeqCst).checked_sub(1) {
            Self::fail(state, Fault::Event(event));
        }
        // SAFETY: We own the queue, and the batch has that many entries.
        let count =
            unsafe { c::o2ib_ib_poll_cq(self.raw(), BATCH as i32, state.batch.as_mut_ptr()) };
        let count = Errno::check(count)
            .inspect_err(|errno| Self::fail(state, Fault::Verb("poll", *errno)))
            .unwrap_or(0) as usize;

        let (pd, srq) = (&*self.raw.pd, self.srq.as_deref());
        let batch = state.batch.get(..count).unwrap_or_default();
        let mut rest = batch;
        while let [wc, later @ ..] = rest {
            rest = later;
            let Some(completions) = state.members.get(wc.qp as u64) else {
                self.discard(wc);
                continue;
            };
            let urgent = completions.record(wc, pd, srq);
            // Test builds can repeat a completion, as a faulty adapter might.
            if fault::point().is_err() {
                completions.record(wc, pd, srq);
            }
            if urgent || later.first().map_or(true, |next| next.qp != wc.qp) {
                notify(&completions.owner, urgent);
            }
        }
        count
    }

    /// Drops a completion whose queue pair has been detached, and returns any receive buffer to the
    /// SRQ.
    #[cold]
    fn discard(&self, wc: &c::ib_wc) {
        let id = completions::id_of(wc);
        if let Some(srq) = self.srq.as_ref().filter(|_| id & RECEIVE != 0) {
            srq.take(id, 0)
                .into_iter()
                .for_each(|buffer| srq.recycle(buffer));
        }
    }

    /// Dispatches one batch outside the CQ's usual polling, and notifies the owners. Returns
    /// whether that emptied the CQ.
    #[inline(never)]
    pub(super) fn catch_up(&self) -> bool {
        self.dispatch(|owner, _| owner.completion()) < BATCH
    }

    pub(super) fn has_failed(&self) -> bool {
        self.state.lock().fault.is_some()
    }

    /// Dispatches every completion that is in the CQ now.
    pub(crate) fn flush(&self) {
        let _ = (0..=self.entries as usize / BATCH).any(|_| self.catch_up());
    }

    /// Passes `visit` the owner of each of its queue pairs, with no lock held, until it returns
    /// `true`.
    pub(crate) fn any_owner(&self, mut visit: impl FnMut(&H) -> bool) -> bool {
        let after = |key: u64| {
            let state = self.state.lock();
            let later = state.members.iter().filter(|it| it.0 > key);
            let (key, completions) = later.min_by_key(|it| it.0)?;
            Some((*key, completions.owner.clone()))
        };
        core::iter::successors(after(0), |(key, _)| after(*key)).any(|it| visit(&it.1))
    }

    /// Arms the CQ, so that its next completion calls [`Notify::completion`]. Returns `true` if
    /// completions may have been missed, so that the caller must dispatch again. Returns `false`
    /// for a failed CQ, which may never become empty.
    #[inline(always)]
    pub(crate) fn arm(&self) -> bool {
        let flags = c::IB_CQ_NEXT_COMP | c::IB_CQ_REPORT_MISSED_EVENTS;
        // SAFETY: We own the queue.
        let status = unsafe { c::o2ib_ib_req_notify_cq(self.raw(), flags) };
        status != 0 && self.has_missed(status)
    }

    /// Handles a `status` from arming that is not 0.
    #[inline(never)]
    fn has_missed(&self, status: i32) -> bool {
        if let Err(errno) = Errno::check(status) {
            Self::fail(
                &mut self.state.lock(),
                Fault::Verb("arm a completion queue", errno),
            );
        }
        !self.has_failed()
    }

    #[cold]
    fn fail(state: &mut State<H>, fault: Fault) {
        if state.fault.replace(fault).is_none() {
            for (_, completions) in state.members.iter() {
                fault.note(&mut completions.pending.lock().fault);
                completions.owner.completion();
            }
        }
    }
}

/// The CQ entries reserved for one queue pair. Dropping it releases them, and may sleep.
pub(crate) struct CqReservation<H: Owner> {
    pub(super) cq: Arc<Cq<H>>,
    pub(super) entries: u32,
    /// The queue pair could not be destroyed, so the reservation is never released.
    pub(super) kept: bool,
}

impl<H: Owner> CqReservation<H> {
    /// Directs the completions of a new queue pair, which has posted nothing, to `completions`.
    /// Call it only once.
    pub(super) fn attach_qp(&self, qp: *mut c::ib_qp, completions: &Arc<QpCompletions<H>>) {
        // Software adapters leave a destroyed queue pair's completions in the CQ, and the new one
        // may have the same address. Poll those out first.
        self.cq.flush();
        let (mut state, key) = (self.cq.state.lock(), qp as u64);
        completions.pending.lock().fault = state.fault;
        let gone = state.members.remove(key);
        // `members` has room for every reservation.
        let _ = state.members.insert(key, completions.clone());
        drop(state);
        drop(gone);
    }

    /// Leaves the stopped queue pair `pair` to be destroyed along with the CQ. Only for an adapter
    /// that leaves stale completions, and only once.
    ///
    /// # Safety
    ///
    /// The caller gives up `pair`, which was made for the completion queue's domain.
    pub(super) unsafe fn destroy_with_queue(&mut self, pair: Object) {
        self.kept = true;
        let mut state = self.cq.state.lock();
        // There is an entry for every possible reservation, and this reservation is never released.
        if let Some(place) = state.undrained.pairs.iter_mut().find(|it| it.is_none()) {
            *place = Some(pair);
        }
    }

    /// Dispatches the queue pair's remaining completions, and then removes it from the CQ's
    /// members.
    pub(super) fn detach_qp(&self, qp: *mut c::ib_qp, completions: &Arc<QpCompletions<H>>) {
        self.cq.flush();
        let mut state = self.cq.state.lock();
        // A new queue pair may have the address by now.
        let is_it = |member| Arc::ptr_eq(member, completions);
        if state.members.get(qp as u64).is_some_and(is_it) {
            // The caller has a reference, so this is not the last.
            state.members.remove(qp as u64);
        }
    }
}

impl<H: Owner> Drop for CqReservation<H> {
    fn drop(&mut self) {
        if !self.kept {
            let mut state = self.cq.state.lock();
            state.free_members = state.free_members.saturating_add(1);
            state.room = state.room.saturating_add(self.entries);
        }
    }
}
