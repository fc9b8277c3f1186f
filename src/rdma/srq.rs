// SPDX-License-Identifier: GPL-2.0

//! A shared receive queue (SRQ), in which the number of posted receives follows the load.
//!
//! Each receive is a chain of pages that can hold the largest message. A received message keeps
//! only the pages that it filled, and the rest are reposted at once.
//!
//! Completions do not show how many receives are left: a queue pair takes one at a message's first
//! packet, and never completes it if the last packet does not come. The SRQ limit event does show
//! when few are left. After that event we post one more receive for each queue pair, which is the
//! most that they can be holding.

use super::buffer::{Spares, MAX_CHAIN};
use super::deferred::Object;
use super::recv::RecvQueue;
use super::{Buffer, FromDevice, Pd, Plain};
use crate::base::srq_target::SrqTarget;
use crate::bindings::{self as c, ffi::c_void};
use crate::os::alloc::{self, NumaNode};
use crate::os::{check, check_ptr, fault, new_spinlock, pin_data, pin_init, reclaim};
use crate::os::{Arc, Result, SpinLock, Wakeup};
use core::ptr::{self, NonNull};
use core::sync::atomic::{AtomicBool, Ordering::SeqCst};

/// The `srq_context` of the event handler: what events and completions have reported. Any context
/// may set the flags.
struct SrqContext {
    /// Whether the SRQ has ever reported an error, and whether it has since [`Srq::take_error`].
    failed: AtomicBool,
    new_error: AtomicBool,
    /// The limit event is armed, and has not come since.
    armed: AtomicBool,
    /// The limit event has come since the last refill that found it disarmed.
    limit_reached: AtomicBool,
    /// The limit event, or the count of completions, has shown that few receives are left.
    ran_low: AtomicBool,
    /// Wakes the thread that calls [`Srq::refill`].
    refiller: Arc<Wakeup>,
}

/// # Safety
///
/// `event` is valid, and `context` points to live [`SrqContext`].
unsafe extern "C" fn event(event: *mut c::ib_event, context: *mut c_void) {
    // SAFETY: The RDMA core passes a valid event, and the context that `Srq::new` gave it.
    let (srq_context, event) = unsafe { (&*context.cast::<SrqContext>(), (*event).event) };
    match event {
        c::IB_EVENT_SRQ_ERR => {
            srq_context.failed.store(true, SeqCst);
            srq_context.new_error.store(true, SeqCst);
        }
        c::IB_EVENT_SRQ_LIMIT_REACHED => {
            srq_context.limit_reached.store(true, SeqCst);
            srq_context.ran_low.store(true, SeqCst);
            srq_context.armed.store(false, SeqCst);
        }
        _ => return,
    }
    srq_context.refiller.wake();
}

/// # Invariants
///
/// We own `raw`, which is in `pd`, and whose context is `srq_context`.
struct RawSrq {
    raw: NonNull<c::ib_srq>,
    srq_context: Arc<SrqContext>,
    pd: Arc<Pd>,
}

// SAFETY: Verbs may be called from any thread.
unsafe impl Send for RawSrq {}
// SAFETY: Adapters lock their shared receive queues.
unsafe impl Sync for RawSrq {}

impl Drop for RawSrq {
    fn drop(&mut self) {
        let object = Object::Srq {
            raw: self.raw,
            _context: self.srq_context.clone(),
        };
        // SAFETY: We own the SRQ, which is in `pd`. Its destruction waits for a running event
        // handler.
        unsafe { self.pd.destroy(object) };
    }
}

struct State<N> {
    queue: RecvQueue<N>,
    /// Unused buffers, always fewer than make a whole chain.
    spares: Spares<N>,
    target: SrqTarget,
    /// The fewest receives to keep posted. 0 until the first [`Srq::refill`].
    floor: u32,
    /// Every refill since the last limit event has found fewer receives posted than the target.
    under_pressure: bool,
    /// Receives allocated from the kernel's reserves since a refill last found free memory.
    from_reserves: u32,
}

impl<N> State<N> {
    fn wanted(&self) -> u32 {
        self.target.get(self.floor)
    }

    fn waiting(&self) -> u32 {
        self.queue.posted.waiting()
    }
}

/// A shared receive queue. Dropping it sleeps.
#[pin_data]
pub(crate) struct Srq<N> {
    /// Every queue pair that uses the SRQ holds a reference until it has stopped, or has been
    /// leaked.
    raw: RawSrq,
    #[pin]
    state: SpinLock<State<N>>,
    node: NumaNode,
    capacity: u32,
    /// The number of buffers in each receive.
    chain: u32,
}

impl<N: Default + Send> Srq<N> {
    /// Creates an empty SRQ, as large as the adapter allows up to `capacity`. May sleep.
    pub(crate) fn new(
        pd: &Arc<Pd>,
        capacity: u32,
        chain: u32,
        node: NumaNode,
        refiller: &Arc<Wakeup>,
    ) -> Result<Arc<Self>> {
        let capacity = capacity.min(pd.device().attrs.max_srq_wr);
        let chain = chain.clamp(1, MAX_CHAIN as u32);
        let state = State {
            queue: RecvQueue::new(capacity)?,
            // Keep a quarter of the SRQ free for buffers that destroyed queue pairs took and never
            // completed.
            target: SrqTarget::new(capacity.saturating_sub(capacity / 4)),
            spares: Spares::EMPTY,
            floor: 0,
            under_pressure: false,
            from_reserves: 0,
        };
        let mut attr = c::ib_srq_init_attr::zero();
        attr.attr.max_wr = capacity;
        attr.attr.max_sge = chain;
        let srq_context = alloc::arc(SrqContext {
            failed: AtomicBool::new(false),
            new_error: AtomicBool::new(false),
            armed: AtomicBool::new(false),
            limit_reached: AtomicBool::new(false),
            ran_low: AtomicBool::new(false),
            refiller: refiller.clone(),
        })?;
        attr.event_handler = Some(event);
        attr.srq_context = ptr::from_ref::<SrqContext>(&srq_context).cast_mut().cast();
        fault::point()?;
        // SAFETY: The domain is live, and the context is kept until the SRQ has been destroyed.
        let raw = check_ptr(unsafe { c::o2ib_ib_create_srq(pd.raw(), &mut attr) })?;
        pd.device().resources.shared_receive_queues.add(1);
        let pd = pd.clone();
        let raw = RawSrq {
            raw,
            srq_context,
            pd,
        };
        alloc::shared(pin_init!(Self {
            raw,
            state <- new_spinlock!(state, "ko2iblnd::srq"),
            node,
            capacity,
            chain,
        }))
    }

    pub(super) fn raw(&self) -> *mut c::ib_srq {
        self.raw.raw.as_ptr()
    }

    pub(crate) fn pd(&self) -> &Arc<Pd> {
        &self.raw.pd
    }

    pub(crate) fn capacity(&self) -> u32 {
        self.capacity
    }

    pub(crate) fn chain(&self) -> u32 {
        self.chain
    }

    /// The number of posted receives that are waiting for a message.
    pub(crate) fn waiting(&self) -> u32 {
        self.state.lock().waiting()
    }

    /// The most queue pairs that may use the SRQ. It must have room for one receive for each,
    /// besides its floor and the receives that were never completed.
    pub(crate) fn max_users(&self) -> u32 {
        self.capacity / 2
    }

    /// Records an SRQ error that the adapter has reported to one of the SRQ's queue pairs.
    pub(super) fn fail(&self) {
        self.raw.srq_context.failed.store(true, SeqCst);
    }

    /// Whether the adapter has reported an error to the queue itself, since the last call. bnxt_re
    /// does so when one queue pair has failed, and does not say which.
    pub(crate) fn take_error(&self) -> bool {
        self.raw.srq_context.new_error.swap(false, SeqCst)
    }

    /// Whether new queue pairs should get another SRQ: this one has failed, or has lost many
    /// buffers to destroyed queue pairs, which only destroying it recovers. `poll` must empty its
    /// CQs, so that unpolled completions are not counted as lost buffers.
    pub(crate) fn needs_replacement(&self, poll: impl FnOnce()) -> bool {
        let (limit, state) = (self.capacity / 4, self.state.lock());
        let (taken, mark) = (state.queue.posted.taken(), state.queue.posted.mark());
        drop(state);
        let is_leaky = || {
            poll();
            self.state.lock().queue.posted.never_completed(mark) >= limit as usize
        };
        self.raw.srq_context.failed.load(SeqCst) || (taken >= limit && is_leaky())
    }

    /// Adds `buffers` to the spares. If those now make a whole chain, posts it, or frees it if the
    /// SRQ is at its target.
    fn repost(&self, state: &mut State<N>, buffers: Buffer<FromDevice<N>>) -> Result {
        state.spares.push(buffers);
        // There is at most one whole chain: the spares were fewer than one, and `buffers` is no
        // longer than one.
        let Some(chain) = state.spares.pop(self.chain as usize) else {
            return Ok(());
        };
        if state.waiting() >= state.wanted() {
            return Ok(());
        }
        // SAFETY: The queue is live, and `state` keeps the chain until its completion, or until the
        // queue has been destroyed.
        state.queue.post(self.pd(), chain, |request, bad| unsafe {
            c::o2ib_ib_post_srq_recv(self.raw(), request, bad)
        })
    }

    /// Takes back a message's buffers and reposts them. [`Srq::refill`] makes up for any failure.
    /// Does not sleep.
    pub(crate) fn recycle(&self, buffers: Buffer<FromDevice<N>>) {
        let _ = self.repost(&mut self.state.lock(), buffers);
    }

    /// Allocates and posts one receive. If the SRQ `may_be_empty`, up to `floor` of them may come
    /// from the kernel's reserves: a client whose memory is all dirty can free some only by
    /// receiving.
    fn add(&self, may_be_empty: bool) -> Result {
        reclaim::wait_for_memory().or_else(|errno| {
            let mut state = self.state.lock();
            let may_use_reserves = may_be_empty && state.from_reserves < state.floor;
            state.from_reserves = state.from_reserves.saturating_add(may_use_reserves.into());
            may_use_reserves.then_some(()).ok_or(errno)
        })?;
        let chain = || Buffer::chain(&self.pd().dma, self.node, self.chain as usize);
        let chain = reclaim::with_reserves(chain)?;
        self.repost(&mut self.state.lock(), chain)
    }

    /// Arms the limit event, which comes when fewer than `limit` receives are posted. Sleeps.
    fn arm(&self, limit: u32) -> Result {
        let mut attr = c::ib_srq_attr::zero();
        attr.srq_limit = limit;
        let armed = &self.raw.srq_context.armed;
        // Set this first, because the event can come before the call returns.
        armed.store(true, SeqCst);
        // SAFETY: We own the queue, which lives as long as `self`.
        check(unsafe { c::ib_modify_srq(self.raw(), &mut attr, c::IB_SRQ_LIMIT) })
            .inspect_err(|_| armed.store(false, SeqCst))
    }

    /// Doubles the target if the SRQ has run low, and posts receives up to the target, which from
    /// now on is at least `floor`. The SRQ has `users` queue pairs, and `poll` must empty their
    /// CQs. An error means that it is still below the floor. Calls must not overlap. Sleeps.
    pub(crate) fn refill(&self, floor: u32, users: u32, poll: impl FnOnce()) -> Result {
        let srq_context = &self.raw.srq_context;
        let disarmed = !srq_context.armed.load(SeqCst);
        let (was_filled, under_pressure) = {
            let state = self.state.lock();
            (state.floor > 0, state.under_pressure)
        };
        // The SRQ may be empty if the limit event has come, or could not be armed.
        let may_be_empty = disarmed && was_filled;
        if may_be_empty || under_pressure {
            poll();
        }
        // An event that comes during this refill is left for the next, although `ran_low` is cleared.
        let limit_reached = disarmed && srq_context.limit_reached.swap(false, SeqCst);
        let ran_low = limit_reached || srq_context.ran_low.load(SeqCst);
        let has_memory = (ran_low || may_be_empty) && reclaim::wait_for_memory().is_ok();

        let mut state = self.state.lock();
        state.floor = floor;
        if has_memory {
            state.from_reserves = 0;
        }
        if ran_low && has_memory {
            state.target.raise(floor);
        }
        if may_be_empty {
            // After the limit event, every receive that we count as waiting may have been taken by
            // a queue pair that has since been destroyed.
            let doubtful = if ran_low { state.waiting() } else { 0 };
            state.target.cover_queue_pairs(users.max(doubtful));
        }
        let missing = state.waiting()..state.wanted();
        state.under_pressure = (may_be_empty || under_pressure) && !missing.is_empty();
        drop(state);
        let filled = missing.into_iter().try_for_each(|_| self.add(may_be_empty));
        srq_context.ran_low.store(false, SeqCst);

        // An SRQ that is already empty raises no limit event, so arm only one that could be filled.
        if filled.is_ok() && disarmed {
            let _ = self.arm(floor.min(self.capacity) / 2);
        }
        filled.or_else(|errno| (self.waiting() >= floor).then_some(()).ok_or(errno))
    }

    /// Lowers the target if few receives have been in use since the last call. The excess buffers
    /// are freed as messages consume them.
    pub(crate) fn shrink(&self) {
        let mut state = self.state.lock();
        let floor = state.floor;
        state.target.shrink(floor);
    }

    /// Removes and returns the buffers that the completed receive `id` filled with `len` bytes.
    /// Reposts the rest of its chain.
    pub(super) fn take(&self, id: u64, len: usize) -> Option<Buffer<FromDevice<N>>> {
        let mut state = self.state.lock();
        let mut message = state.queue.take(self.pd(), id, len)?;
        if let Some(unused) = message.trim() {
            let _ = self.repost(&mut state, unused);
        }
        let (floor, waiting, srq_context) = (state.floor, state.waiting(), &self.raw.srq_context);
        if state.target.observe(floor, waiting) && !srq_context.ran_low.swap(true, SeqCst) {
            srq_context.refiller.wake();
        }
        Some(message)
    }
}
