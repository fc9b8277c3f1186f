// SPDX-License-Identifier: GPL-2.0

//! An atomic count of an object's users, which can be closed to refuse new ones. Any context.

use core::sync::atomic::{AtomicUsize, Ordering};

const CLOSED: usize = 1;
const USER: usize = 2;

/// The value is twice the number of users, plus one once the count is closed.
#[derive(Default)]
pub struct ClosableCount(AtomicUsize);

impl ClosableCount {
    /// Adds a user. Returns `false`, and adds none, if the count is closed.
    pub fn enter(&self) -> bool {
        let admit = |state: usize| state.checked_add(USER).filter(|_| state & CLOSED == 0);
        self.0
            .fetch_update(Ordering::Acquire, Ordering::Relaxed, admit)
            .is_ok()
    }

    /// Removes a user. Returns `true` if the count is closed and that was the last one.
    pub fn leave(&self) -> bool {
        self.0.fetch_sub(USER, Ordering::SeqCst) == USER | CLOSED
    }

    pub fn close(&self) {
        self.0.fetch_or(CLOSED, Ordering::SeqCst);
    }

    pub fn is_closed(&self) -> bool {
        self.0.load(Ordering::SeqCst) & CLOSED != 0
    }

    /// Whether the count is closed and has no users. Once true, this stays true.
    pub fn is_drained(&self) -> bool {
        self.0.load(Ordering::SeqCst) == CLOSED
    }
}
