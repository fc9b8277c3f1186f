// SPDX-License-Identifier: GPL-2.0

//! What all threads know of a shortage of memory: whether there is one, how long to wait for its end,
//! and how much of the kernel's reserves LNet may still use.

use super::time::{Duration, Instant};
use core::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};

/// How long reclaim is given to end a shortage.
const MAX_WAIT: Duration = Duration::secs(1);
/// After this a shortage counts as a new one, since nobody may have looked while there was none.
const LIFETIME: Duration = Duration::secs(10);
/// How long memory that was found free is taken to stay so.
const FREE_CHECK_PERIOD: Duration = Duration::millis(1);
/// The pause after direct reclaim has found nothing, so that writeback is not held up by it.
const RECLAIM_PAUSE: Duration = Duration::millis(100);
/// The arrivals that LNet may take from the reserves in one shortage. Each needs about a KiB.
pub const RESERVED_ARRIVALS: u32 = 4096;

/// The times are 0 for never.
#[derive(Default)]
pub struct Shortage {
    /// When a thread first waited for the present shortage to end.
    began: AtomicU64,
    found_free: AtomicU64,
    reclaim_failed: AtomicU64,
    /// Arrivals that have used the reserves since memory was last found free.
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

    /// No memory is free. Says whether to wait and look again.
    pub fn is_worth_waiting(&self, now: Instant) -> bool {
        let age = |since| now.since(Instant(since));
        let begin = |since| (since == 0 || age(since) >= LIFETIME).then_some(now.0);
        match self.began.fetch_update(Relaxed, Relaxed, begin) {
            Ok(_) => true,
            Err(since) => age(since) < MAX_WAIT,
        }
    }

    /// Memory is free.
    pub fn end(&self, now: Instant) {
        self.began.store(0, Relaxed);
        self.arrivals.store(0, Relaxed);
        self.found_free.store(now.0, Relaxed);
    }

    /// Whether memory was free so lately that there is no need to look again.
    pub fn was_just_free(&self, now: Instant) -> bool {
        is_within(&self.found_free, FREE_CHECK_PERIOD, now)
    }

    pub fn is_worth_reclaiming(&self, now: Instant) -> bool {
        !is_within(&self.reclaim_failed, RECLAIM_PAUSE, now)
    }

    /// Direct reclaim has found nothing.
    pub fn reclaim_failed(&self, now: Instant) {
        self.reclaim_failed.store(now.0, Relaxed);
    }

    /// Whether an allocation might wait for ever. A page or two can be free even when all the rest is
    /// dirty, so this stays true for a second after reclaim has failed.
    pub fn is_acute(&self, now: Instant) -> bool {
        is_within(&self.reclaim_failed, MAX_WAIT, now)
    }

    /// Says whether one more arrival may use the reserves, and counts it.
    pub fn admit_arrival(&self) -> bool {
        let next = |count: u32| (count < RESERVED_ARRIVALS).then(|| count.saturating_add(1));
        self.arrivals.fetch_update(Relaxed, Relaxed, next).is_ok()
    }
}
