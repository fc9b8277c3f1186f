// SPDX-License-Identifier: GPL-2.0

//! A count of something's users that can be closed to new ones. Any context.

use core::sync::atomic::{AtomicUsize, Ordering};

const CLOSED: usize = 1;
const USER: usize = 2;

/// Twice the number of passes, plus one once it is closed.
#[derive(Default)]
pub struct ClosableCount(AtomicUsize);

impl ClosableCount {
    /// Takes a pass, unless it is closed.
    pub fn enter(&self) -> bool {
        let admit = |state: usize| state.checked_add(USER).filter(|_| state & CLOSED == 0);
        self.0
            .fetch_update(Ordering::Acquire, Ordering::Relaxed, admit)
            .is_ok()
    }

    /// Gives a pass back, and says whether that has drained it.
    pub fn leave(&self) -> bool {
        self.0.fetch_sub(USER, Ordering::SeqCst) == USER | CLOSED
    }

    pub fn close(&self) {
        self.0.fetch_or(CLOSED, Ordering::SeqCst);
    }

    pub fn is_closed(&self) -> bool {
        self.0.load(Ordering::SeqCst) & CLOSED != 0
    }

    /// Whether it is closed, and every pass is back. That is then so for good.
    pub fn is_drained(&self) -> bool {
        self.0.load(Ordering::SeqCst) == CLOSED
    }
}
