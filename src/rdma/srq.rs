// SPDX-License-Identifier: GPL-2.0

//! A shared receive queue (SRQ), in which the number of posted receives follows the load.
//!
//! Each receive is a list of pages that can hold the largest message. A received message keeps
//! only the pages that it filled. The receive is posted again as soon as spare pages replace them.
//!
//! Completions do not show how many receives are left: a queue pair takes one at a message's first
//! packet, and never completes it if the last packet does not come. The SRQ limit event does show
//! when few are left. After that event we post one more receive for each queue pair, which is the
//! most that they can be holding.

use super::deferred::Object;
use super::recv::{self, Receive, RECEIVE};
use super::{Pd, Plain, RecvBuffer, RecvPage, MAX_CHAIN};
use crate::base::errno::Errno;
use crate::base::posted::{Posted, Slot};
use crate::base::srq_target::SrqTarget;
use crate::bindings::{self as c, ffi::c_void};
use crate::os::alloc::{self, BoxedSlice, NumaNode};
use crate::os::{check, check_ptr, fault, new_spinlock, pin_data, pin_init, reclaim};
use crate::os::{Arc, Fifo, Node, Queue, Result, SpinLock, Wakeup};
use core::ptr::{self, NonNull};
use core::sync::atomic::{AtomicBool, Ordering::SeqCst};

/// How many receives an SRQ may take from the kernel's reserves in one shortage, unless its floor is
/// higher. With the least floor, that outlasts 127 queue pairs that each die with one half filled.
const RESERVED_RECEIVES: u32 = 96;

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
    posted: Posted<BoxedSlice<Slot<Node<Receive<N>>>>>,
    /// Receives that wait for pages. Only the first has any, so that every page that no message
    /// holds can serve to post one.
    incomplete: Queue<Receive<N>>,
    spares: Queue<RecvPage<N>>,
    target: SrqTarget,
    /// Every refill since the last limit event has found fewer receives posted than the target.
    under_pressure: bool,
    /// Receives allocated from the kernel's reserves since a refill last found free memory.
    from_reserves: u32,
}

impl<N> State<N> {
    fn waiting(&self) -> u32 {
        self.posted.waiting()
    }

    fn is_full(&self) -> bool {
        self.waiting() >= self.target.get()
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
        // With pages to spare, a receive is posted again as soon as it has completed.
        let mut spares = Queue::default();
        for _ in 0..chain {
            spares.push(RecvPage::new(pd, node)?);
        }
        let state = State {
            posted: Posted::new(BoxedSlice::new(capacity as usize)?),
            incomplete: Queue::default(),
            // Keep a quarter of the SRQ free for buffers that destroyed queue pairs took and never
            // completed.
            target: SrqTarget::new(capacity.saturating_sub(capacity / 4)),
            spares,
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
        let (taken, mark) = (state.posted.taken(), state.posted.mark());
        drop(state);
        let is_leaky = || {
            poll();
            self.state.lock().posted.never_completed(mark) >= limit as usize
        };
        self.raw.srq_context.failed.load(SeqCst) || (taken >= limit && is_leaky())
    }

    /// Completes `receive` from the spares, of which there must be enough, and posts it.
    #[inline(always)]
    fn post(&self, state: &mut State<N>, mut receive: Node<Receive<N>>) -> Result {
        receive
            .fill(self.pd().live_dma(), &mut state.spares)
            .ok_or(Errno::EINVAL)?;
        state.posted.post(receive, |receive, id| {
            // SAFETY: The SRQ is live, and `state` keeps the pages until their completion, or until
            // no queue pair that could fill them is running.
            recv::post(id, receive.scatter(), |request, bad| unsafe {
                c::o2ib_ib_post_srq_recv(self.raw(), request, bad)
            })
        })
    }

    /// Posts the incomplete receives that there are spares for, or frees them if the SRQ is at its
    /// target. Frees the spares beyond one for each receive of the target.
    #[inline(never)]
    fn use_spares(&self, state: &mut State<N>) {
        while let Some(receive) = state.incomplete.pop() {
            if state.is_full() {
                drop(receive);
            } else if receive.missing() <= state.spares.len() {
                let _ = self.post(state, receive);
            } else {
                state.incomplete.push_front(receive);
                break;
            }
        }
        while state.spares.len() > state.target.get() as usize && state.spares.pop().is_some() {}
    }

    /// Takes back a message's pages. [`Srq::refill`] makes up for any failure to post them. Does
    /// not sleep.
    #[inline(always)]
    pub(crate) fn recycle(&self, message: RecvBuffer<N>) {
        let (mut guard, mut rest) = (self.state.lock(), Some(message));
        let state = &mut *guard;
        while let Some(mut page) = rest {
            rest = page.next.take();
            state.spares.push_front(page);
        }
        if !state.incomplete.is_empty() || state.spares.len() > state.target.get() as usize {
            self.use_spares(state);
        }
    }

    /// Allocates and posts one receive. If the SRQ `may_be_empty`, [some](RESERVED_RECEIVES) may come
    /// from the kernel's reserves: a client whose memory is all dirty can free some only by
    /// receiving.
    fn add(&self, may_be_empty: bool) -> Result {
        reclaim::wait_for_memory().or_else(|errno| {
            let mut state = self.state.lock();
            let most = state.target.floor().max(RESERVED_RECEIVES);
            let may_use_reserves = may_be_empty && state.from_reserves < most;
            state.from_reserves = state.from_reserves.saturating_add(may_use_reserves.into());
            may_use_reserves.then_some(()).ok_or(errno)
        })?;
        let mut pages = Queue::default();
        let receive = reclaim::with_reserves(|| {
            for _ in 0..self.chain {
                pages.push(RecvPage::new(self.pd(), self.node)?);
            }
            Receive::new(self.chain as usize)
        })?;
        let mut state = self.state.lock();
        if state.is_full() {
            return Ok(());
        }
        pages.drain().for_each(|page| state.spares.push_front(page));
        self.post(&mut state, receive)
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
            (state.target.floor() > 0, state.under_pressure)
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
        state.target.set_floor(floor);
        if has_memory {
            state.from_reserves = 0;
        }
        if ran_low && has_memory {
            state.target.raise();
        }
        if may_be_empty {
            // After the limit event, every receive that we count as waiting may have been taken by
            // a queue pair that has since been destroyed.
            let doubtful = if ran_low { state.waiting() } else { 0 };
            state.target.cover_queue_pairs(users.max(doubtful));
        }
        let missing = state.waiting()..state.target.get();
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

    /// Lowers the target if few receives have been in use since the last call.
    pub(crate) fn shrink(&self) {
        let mut state = self.state.lock();
        state.target.shrink();
        self.use_spares(&mut state);
    }

    /// The number of posted receives beyond the target. No verb takes one back, so each is freed
    /// only when a message has consumed it.
    pub(crate) fn excess(&self) -> u32 {
        let state = self.state.lock();
        state.waiting().saturating_sub(state.target.get())
    }

    /// Removes and returns the pages that the completed receive `id` filled with `len` bytes. Posts
    /// the receive again if spares can replace them.
    #[inline(always)]
    pub(super) fn take(&self, id: u64, len: usize) -> Option<RecvBuffer<N>> {
        let mut guard = self.state.lock();
        let state = &mut *guard;
        let mut receive = state.posted.take(id & !RECEIVE)?;
        let message = receive.take_message(self.pd().live_dma(), len);
        if state.is_full() {
            return message;
        }
        if receive.missing() <= state.spares.len() {
            let _ = self.post(state, receive);
        } else {
            self.set_aside(state, receive);
        }
        let (waiting, srq_context) = (state.waiting(), &self.raw.srq_context);
        if state.target.observe(waiting) && !srq_context.ran_low.swap(true, SeqCst) {
            srq_context.refiller.wake();
        }
        message
    }

    /// Keeps a receive for which there are too few spares, or completes it with the pages of the
    /// one that was kept before.
    #[inline(never)]
    fn set_aside(&self, state: &mut State<N>, receive: Node<Receive<N>>) {
        if let Some(mut older) = state.incomplete.pop() {
            older.strip(&mut state.spares);
            state.incomplete.push_front(older);
        }
        if receive.missing() <= state.spares.len() {
            let _ = self.post(state, receive);
        } else {
            state.incomplete.push_front(receive);
        }
    }
}
