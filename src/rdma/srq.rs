// SPDX-License-Identifier: GPL-2.0

//! A receive queue that many queue pairs draw on, kept as full as its load asks for.

use super::buffer::MAX_CHAIN;
use super::quarantine::Object;
use super::recv::RecvQueue;
use super::{Buffer, FromDevice, Pd, Plain};
use crate::base::level::Level;
use crate::bindings::{self as c, ffi::c_void};
use crate::os::alloc::{self, NumaNode};
use crate::os::{
    check_ptr, fault, new_spinlock, pin_data, pin_init, reclaim, Arc, Result, SpinLock,
};
use core::ptr::{self, NonNull};
use core::sync::atomic::{AtomicBool, Ordering::Relaxed};

/// # Safety
///
/// `event` is valid, and `context` points to a live flag.
unsafe extern "C" fn event(event: *mut c::ib_event, context: *mut c_void) {
    // SAFETY: By the contract.
    let (failed, event) = unsafe { (&*context.cast::<AtomicBool>(), (*event).event) };
    failed.fetch_or(event == c::IB_EVENT_SRQ_ERR, Relaxed);
}

/// # Invariants
///
/// We own `raw`, which is in `pd`, and whose context is `failed`.
struct RawSrq {
    raw: NonNull<c::ib_srq>,
    failed: Arc<AtomicBool>,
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
            _context: self.failed.clone(),
        };
        // SAFETY: By the invariant. Its destruction waits for the callback.
        unsafe { self.pd.destroy(object) };
    }
}

struct State<N> {
    queue: RecvQueue<N>,
    level: Level,
    floor: u32,
}

impl<N> State<N> {
    fn wanted(&self) -> u32 {
        self.level.get(self.floor)
    }

    fn waiting(&self) -> u32 {
        self.queue.posted.waiting()
    }
}

/// Dropping it sleeps.
#[pin_data]
pub(crate) struct Srq<N> {
    /// Every queue pair that draws on it holds a reference until it has stopped, or is lost.
    raw: RawSrq,
    #[pin]
    state: SpinLock<State<N>>,
    ran_low: AtomicBool,
    node: NumaNode,
    capacity: u32,
    /// The buffers in each request.
    chain: u32,
}

impl<N: Default + Send> Srq<N> {
    /// Makes an empty one, as large as the adapter allows up to `capacity`. May sleep.
    pub(crate) fn new(
        pd: &Arc<Pd>,
        capacity: u32,
        chain: u32,
        node: NumaNode,
    ) -> Result<Arc<Self>> {
        let capacity = capacity.min(pd.device().attrs.max_srq_wr);
        let chain = chain.clamp(1, MAX_CHAIN as u32);
        let state = State {
            queue: RecvQueue::new(capacity)?,
            // The rest is for those that are stranded.
            level: Level::new(capacity.saturating_sub(capacity / 4)),
            floor: 0,
        };
        let mut attr = c::ib_srq_init_attr::zero();
        attr.attr.max_wr = capacity;
        attr.attr.max_sge = chain;
        let failed = alloc::arc(AtomicBool::new(false))?;
        attr.event_handler = Some(event);
        attr.srq_context = ptr::from_ref::<AtomicBool>(&failed).cast_mut().cast();
        fault::point()?;
        // SAFETY: The domain is live, and the flag outlives the queue.
        let raw = check_ptr(unsafe { c::o2ib_ib_create_srq(pd.raw(), &mut attr) })?;
        pd.device().resources.shared_receive_queues.add(1);
        let pd = pd.clone();
        let raw = RawSrq { raw, failed, pd };
        alloc::shared(pin_init!(Self {
            raw,
            state <- new_spinlock!(state, "ko2iblnd::srq"),
            ran_low: AtomicBool::new(false),
            node,
            capacity,
            chain,
        }))
    }

    pub(super) fn raw(&self) -> *mut c::ib_srq {
        self.raw.raw.as_ptr()
    }

    pub(super) fn pd(&self) -> &Arc<Pd> {
        &self.raw.pd
    }

    pub(crate) fn capacity(&self) -> u32 {
        self.capacity
    }

    pub(crate) fn chain(&self) -> u32 {
        self.chain
    }

    /// The buffers that are ready for a message.
    pub(crate) fn waiting(&self) -> u32 {
        self.state.lock().waiting()
    }

    /// Takes note of a failure that the adapter has reported to one of its queue pairs.
    pub(super) fn fail(&self) {
        self.raw.failed.store(true, Relaxed);
    }

    /// Whether it should get no new user: it has failed, or many buffers have gone down with queue
    /// pairs, which only its destruction gives back.
    pub(crate) fn is_worn(&self) -> bool {
        self.raw.failed.load(Relaxed)
            || self.state.lock().queue.posted.stranded() >= self.capacity / 4
    }

    /// Posts `buffer`, unless enough are waiting. Does not sleep.
    fn post(&self, buffer: Buffer<FromDevice<N>>) -> Result {
        let mut state = self.state.lock();
        if state.waiting() >= state.wanted() {
            return Ok(());
        }
        // SAFETY: The queue is live, and `state` keeps the buffer until its completion or ours.
        state.queue.post(self.pd(), buffer, |request, bad| unsafe {
            c::o2ib_ib_post_srq_recv(self.raw(), request, bad)
        })
    }

    /// Takes back a buffer of this queue. One that is not posted is made good later. Does not sleep.
    pub(crate) fn recycle(&self, buffer: Buffer<FromDevice<N>>) {
        // A short one has been replaced already.
        if buffer.count() == self.chain as usize {
            let _ = self.post(buffer);
        }
    }

    fn add(&self, spare: impl FnOnce() -> Option<Buffer<FromDevice<N>>>) -> Result {
        let count = self.chain as usize;
        let chain = || Buffer::chain(&self.pd().dma, self.node, count, spare());
        self.post(reclaim::unless_exhausted(chain)?)
    }

    /// Posts another in the place of one that will be away for long, made in part of what that
    /// does not need. May sleep.
    pub(crate) fn replace(&self, away: &mut Buffer<FromDevice<N>>) -> Result {
        self.add(|| away.trim())
    }

    /// Makes all that are missing, and from now on keeps at least `floor`. May sleep.
    pub(crate) fn fill(&self, floor: u32) -> Result {
        let mut state = self.state.lock();
        state.floor = floor;
        let missing = state.waiting()..state.wanted();
        drop(state);
        missing.into_iter().try_for_each(|_| self.add(|| None))
    }

    pub(crate) fn has_run_low(&self) -> bool {
        self.ran_low.load(Relaxed)
    }

    /// Deepens a queue that has run low. Those that are away will make up the rest. May sleep.
    pub(crate) fn follow_load(&self) -> Result {
        if !self.ran_low.swap(false, Relaxed) {
            return Ok(());
        }
        reclaim::wait_for_memory()?;
        let mut state = self.state.lock();
        let floor = state.floor;
        state.level.raise(floor);
        let missing = state.waiting()..state.wanted().saturating_sub(state.wanted() / 4);
        drop(state);
        let added = missing.into_iter().try_for_each(|_| self.add(|| None));
        self.ran_low.store(false, Relaxed);
        added
    }

    /// Wants fewer if few have been in use since the last call. They go as messages take them.
    pub(crate) fn relax(&self) {
        let mut state = self.state.lock();
        let floor = state.floor;
        state.level.relax(floor);
    }

    pub(super) fn take(&self, id: u64, len: usize) -> Option<Buffer<FromDevice<N>>> {
        let mut state = self.state.lock();
        let buffer = state.queue.take(self.pd(), id, len);
        let (floor, waiting) = (state.floor, state.waiting());
        if state.level.observe(floor, waiting) {
            self.ran_low.store(true, Relaxed);
        }
        buffer
    }
}
