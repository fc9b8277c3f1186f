// SPDX-License-Identifier: GPL-2.0

//! Monotonic time in nanoseconds. `core::time` needs 128-bit arithmetic, which kernels lack.

use core::fmt;

/// A point on the monotonic clock.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Instant(pub u64);

/// A length of time.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Duration(pub u64);

impl Instant {
    /// A time that is always in the past.
    pub const PAST: Self = Self(0);

    pub const fn after(self, duration: Duration) -> Self {
        Self(self.0.saturating_add(duration.0))
    }

    /// The time since `earlier`, or zero if that is later.
    pub fn since(self, earlier: Self) -> Duration {
        Duration(self.0.saturating_sub(earlier.0))
    }
}

impl Duration {
    pub const fn micros(n: u64) -> Self {
        Self(n.saturating_mul(1_000))
    }

    pub const fn millis(n: u64) -> Self {
        Self(n.saturating_mul(1_000_000))
    }

    pub const fn secs(n: u64) -> Self {
        Self(n.saturating_mul(1_000_000_000))
    }

    pub const fn as_secs(self) -> u64 {
        self.0 / 1_000_000_000
    }

    pub const fn plus(self, other: Self) -> Self {
        Self(self.0.saturating_add(other.0))
    }
}

/// Seconds, to the millisecond; with `{:#}`, to the microsecond.
impl fmt::Display for Duration {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let micros = self.0 / 1_000 % 1_000_000;
        if f.alternate() {
            write!(f, "{}.{micros:06}", self.as_secs())
        } else {
            write!(f, "{}.{:03}", self.as_secs(), micros / 1_000)
        }
    }
}

/// Adds up the time between each start and the following stop.
#[derive(Clone, Copy, Debug, Default)]
pub struct Stopwatch {
    total: Duration,
    started: Option<Instant>,
}

impl Stopwatch {
    /// Starts the watch, and says whether it was stopped.
    pub fn start(&mut self, now: Instant) -> bool {
        let stopped = self.started.is_none();
        self.started.get_or_insert(now);
        stopped
    }

    /// Stops the watch. If it was running, returns the time since it was started.
    pub fn stop(&mut self, now: Instant) -> Option<Duration> {
        let lap = now.since(self.started.take()?);
        self.total = self.total.plus(lap);
        Some(lap)
    }

    pub fn read(&self, now: Instant) -> Duration {
        self.total.plus(now.since(self.started.unwrap_or(now)))
    }
}
