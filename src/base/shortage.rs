// SPDX-License-Identifier: GPL-2.0

//! How long threads wait for free memory, all of them together.

use super::time::{Instant, Span};
use core::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// How long `kswapd` is given to end a shortage.
const PATIENCE: Span = Span::secs(1);
/// After this a shortage counts as a new one, since nobody may have looked while there was none.
const LIFETIME: Span = Span::secs(10);

/// When the present shortage was first met, or 0.
#[derive(Default)]
pub struct Shortage(AtomicU64);

impl Shortage {
    pub const fn new() -> Self {
        Self(AtomicU64::new(0))
    }

    /// No memory is free. Says whether to wait and look again.
    pub fn is_worth_waiting(&self, now: Instant) -> bool {
        let age = |since| now.since(Instant(since));
        let begin = |since| (since == 0 || age(since) >= LIFETIME).then_some(now.0);
        match self.0.fetch_update(Relaxed, Relaxed, begin) {
            Ok(_) => true,
            Err(since) => age(since) < PATIENCE,
        }
    }

    /// Memory is free.
    pub fn end(&self) {
        if self.0.load(Relaxed) != 0 {
            self.0.store(0, Relaxed);
        }
    }
}
