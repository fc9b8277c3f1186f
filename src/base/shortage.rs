// SPDX-License-Identifier: GPL-2.0

//! The state of a memory shortage, shared by all threads: whether there is one, how long to wait
//! for it to end, and how much of the kernel's reserves LNet may still use.

use super::time::{Duration, Instant};
use core::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};

/// How long threads wait for reclaim to end a shortage, before their allocations fail.
const MAX_WAIT: Duration = Duration::secs(1);
/// A shortage older than this counts as a new one, since it may have ended while nobody looked.
const LIFETIME: Duration = Duration::secs(10);
/// After memory was found free, it is assumed to stay free for this long.
const FREE_CHECK_PERIOD: Duration = Duration::millis(1);
/// How long to avoid direct reclaim after it has freed nothing, so that it does not delay
/// writeback.
const RECLAIM_PAUSE: Duration = Duration::millis(100);
/// How many received messages LNet may allocate for from the kernel's reserves in one shortage.
/// Each needs about a KiB.
pub const RESERVED_ARRIVALS: u32 = 4096;

/// Times are in nanoseconds on the monotonic clock, and 0 means never.
#[derive(Default)]
pub struct Shortage {
    /// When a thread first waited for the present shortage to end.
    began: AtomicU64,
    found_free: AtomicU64,
    reclaim_failed: AtomicU64,
    /// Received messages that have used the reserves since memory was last found free.
    arrivals: AtomicU32,
}

fn is_within(time: &AtomicU64, duration: Duration, now: Instant) -> bool {
    let time = time.load(Relaxed);
    time != 0 && now.since(Instant(time)) < duration
}

impl Shortage {
    pub const fn new() -> Self {
        Self {
            began: AtomicU64::new(0),
            found_free: AtomicU64::new(0),
            reclaim_failed: AtomicU64::new(0),
            arrivals: AtomicU32::new(0),
        }
    }

    /// Called when no memory is free. Returns `true` if the caller should wait and check again.
    pub fn is_worth_waiting(&self, now: Instant) -> bool {
        let age = |since| now.since(Instant(since));
        let begin = |since| (since == 0 || age(since) >= LIFETIME).then_some(now.0);
        match self.began.fetch_update(Relaxed, Relaxed, begin) {
            Ok(_) => true,
            Err(since) => age(since) < MAX_WAIT,
        }
    }

    /// Records that memory was found free, which ends any shortage.
    pub fn end(&self, now: Instant) {
        self.began.store(0, Relaxed);
        self.arrivals.store(0, Relaxed);
        self.found_free.store(now.0, Relaxed);
    }

    /// Whether memory was found free so recently that there is no need to check again.
    pub fn was_just_free(&self, now: Instant) -> bool {
        is_within(&self.found_free, FREE_CHECK_PERIOD, now)
    }

    pub fn is_worth_reclaiming(&self, now: Instant) -> bool {
        !is_within(&self.reclaim_failed, RECLAIM_PAUSE, now)
    }

    /// Records that direct reclaim has freed nothing.
    pub fn reclaim_failed(&self, now: Instant) {
        self.reclaim_failed.store(now.0, Relaxed);
    }

    /// Whether an allocation might wait for ever. A page or two can be free even when all the rest
    /// is dirty, so this stays true for a second after reclaim has failed.
    pub fn is_acute(&self, now: Instant) -> bool {
        is_within(&self.reclaim_failed, MAX_WAIT, now)
    }

    /// Whether one more received message may use the reserves. If so, it is counted.
    pub fn admit_arrival(&self) -> bool {
        let next = |count: u32| (count < RESERVED_ARRIVALS).then(|| count.saturating_add(1));
        self.arrivals.fetch_update(Relaxed, Relaxed, next).is_ok()
    }
}
