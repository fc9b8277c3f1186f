// SPDX-License-Identifier: GPL-2.0

//! Sleeping until something happens.

use super::{alloc, pin_data, pin_init, Arc, Opaque, PinInit, Result};
use crate::base::closable_count::ClosableCount;
use crate::base::time::Duration;
use crate::bindings as c;
use core::mem::MaybeUninit;

/// A wait queue. Its sleepers add nothing to the load average.
#[pin_data]
pub(crate) struct WaitQueue {
    #[pin]
    queue: Opaque<c::wait_queue_head>,
}

// SAFETY: A wait queue belongs to no thread.
unsafe impl Send for WaitQueue {}
// SAFETY: A wait queue has its own lock.
unsafe impl Sync for WaitQueue {}

impl WaitQueue {
    pub(crate) fn new() -> impl PinInit<Self> {
        pin_init!(Self {
            // SAFETY: `slot` is pinned memory for a wait queue.
            queue <- Opaque::ffi_init(|slot| unsafe { c::o2ib_init_waitqueue_head(slot) }),
        })
    }

    /// Wakes one sleeper. Any context.
    pub(crate) fn wake(&self) {
        // SAFETY: The queue is initialised.
        unsafe { c::o2ib_wake_up(self.queue.get()) };
    }

    /// Any context.
    pub(crate) fn wake_all(&self) {
        // SAFETY: The queue is initialised.
        unsafe { c::o2ib_wake_up_all(self.queue.get()) };
    }

    /// Sleeps once, unless `ready`, which must not sleep. A wake-up after `ready` has begun is
    /// never lost; a spurious one is possible.
    #[inline(always)]
    pub(crate) fn wait(&self, limit: Option<Duration>, ready: impl FnOnce() -> bool) {
        let jiffies = limit.map_or(isize::MAX, |duration| {
            // SAFETY: It has no preconditions.
            let whole = unsafe { c::nsecs_to_jiffies(duration.0) };
            isize::try_from(whole)
                .unwrap_or(isize::MAX)
                .saturating_add(1)
        });
        let mut entry = MaybeUninit::<c::wait_queue_entry>::uninit();
        let entry = entry.as_mut_ptr();
        // SAFETY: The queue is initialised. The call initialises the entry, which stays put until
        // `finish_wait` below.
        unsafe { c::o2ib_prepare_to_idle(self.queue.get(), entry) };
        if !ready() {
            // SAFETY: The timeout is not negative.
            unsafe { c::schedule_timeout(jiffies) };
        }
        // SAFETY: The entry was prepared on this queue.
        unsafe { c::finish_wait(self.queue.get(), entry) };
    }
}

/// Counts the users of an object that C will free, so that its owner can wait until there are none.
#[pin_data]
pub(crate) struct UserCount {
    count: ClosableCount,
    #[pin]
    empty: WaitQueue,
}

/// One user in a [`UserCount`]. It keeps [`UserCount::drain`] from returning, and may be dropped in
/// any context.
pub(crate) struct UserRef(Arc<UserCount>);

impl UserCount {
    pub(crate) fn new() -> Result<Arc<Self>> {
        alloc::shared(
            pin_init!(Self { count: ClosableCount::default(), empty <- WaitQueue::new() }),
        )
    }

    /// Adds a user, unless the count has been closed. Any context.
    pub(crate) fn enter(this: &Arc<Self>) -> Option<UserRef> {
        this.count.enter().then(|| UserRef(this.clone()))
    }

    pub(crate) fn close(&self) {
        self.count.close();
    }

    pub(crate) fn is_closed(&self) -> bool {
        self.count.is_closed()
    }

    /// Closes the count, and sleeps until every [`UserRef`] has been dropped. Only one thread may
    /// call this.
    pub(crate) fn drain(&self) {
        self.close();
        let empty = || self.count.is_drained();
        while !empty() {
            self.empty.wait(None, empty);
        }
    }
}

impl Drop for UserRef {
    fn drop(&mut self) {
        if self.0.count.leave() {
            self.0.empty.wake();
        }
    }
}
