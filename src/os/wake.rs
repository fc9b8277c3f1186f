// SPDX-License-Identifier: GPL-2.0

//! Telling threads to check for work.

use super::netdev::Watcher;
use super::{alloc, pin_data, pin_init, Arc, Result, Running, WaitQueue};
use crate::base::time::Duration;
use core::mem::replace;
use core::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};

/// A flag that wakes one thread to check for work.
#[pin_data]
pub(crate) struct Wakeup {
    pending: AtomicBool,
    #[pin]
    sleepers: WaitQueue,
}

impl Wakeup {
    pub(crate) fn new() -> Result<Arc<Self>> {
        alloc::shared(
            pin_init!(Self { pending: AtomicBool::new(false), sleepers <- WaitQueue::new() }),
        )
    }

    /// Any context.
    pub(crate) fn wake(&self) {
        if !self.pending.swap(true, SeqCst) {
            self.sleepers.wake();
        }
    }

    /// Sleeps until it is woken, `limit` has passed or the thread should stop.
    pub(crate) fn wait(&self, running: &Running, limit: Duration) {
        self.sleepers.wait(Some(limit), || {
            self.pending.load(SeqCst) || running.should_stop()
        });
        self.pending.swap(false, SeqCst);
    }
}

/// A counter that wakes any number of threads to check for work.
#[pin_data]
pub(crate) struct Broadcast {
    count: AtomicU64,
    #[pin]
    sleepers: WaitQueue,
}

impl Broadcast {
    pub(crate) fn new() -> Result<Arc<Self>> {
        alloc::shared(pin_init!(Self { count: AtomicU64::new(0), sleepers <- WaitQueue::new() }))
    }

    /// Any context.
    pub(crate) fn wake(&self) {
        self.count.fetch_add(1, SeqCst);
        self.sleepers.wake_all();
    }

    /// As [`Wakeup::wait`]. Each thread keeps in `seen` the count that it saw last. Returns whether
    /// there has been a wake-up since.
    pub(crate) fn wait(&self, running: &Running, limit: Duration, seen: &mut u64) -> bool {
        self.sleepers.wait(Some(limit), || {
            self.count.load(SeqCst) != *seen || running.should_stop()
        });
        let count = self.count.load(SeqCst);
        replace(seen, count) != count
    }
}

impl Watcher for Broadcast {
    fn changed(&self) {
        self.wake();
    }
}
