// SPDX-License-Identifier: GPL-2.0

//! How many buffers a shared receive queue should have waiting, given how low it has lately run.

/// What is wanted beyond a floor that the caller knows.
#[derive(Clone, Copy, Debug)]
pub struct SrqTarget {
    extra: u32,
    /// The most that were missing from the queue at once, since the last [`SrqTarget::shrink`].
    demand: u32,
    ceiling: u32,
}

impl SrqTarget {
    pub fn new(ceiling: u32) -> Self {
        Self {
            extra: 0,
            demand: 0,
            ceiling,
        }
    }

    pub fn get(&self, floor: u32) -> u32 {
        floor.saturating_add(self.extra).min(self.ceiling)
    }

    /// Notes that only so many are `waiting`, and says whether the queue has run low.
    pub fn observe(&mut self, floor: u32, waiting: u32) -> bool {
        let target = self.get(floor);
        self.demand = self.demand.max(target.saturating_sub(waiting));
        waiting < target / 2
    }

    /// The queue has run low with all of its buffers in use, so it doubles.
    pub fn raise(&mut self, floor: u32) {
        self.extra = self.extra.saturating_add(self.get(floor)).min(self.ceiling);
    }

    /// Wants a buffer beyond the floor for each of `users`. A queue pair takes a buffer at a
    /// message's first packet and reports it only at the last, so each can hide one.
    pub fn cover_queue_pairs(&mut self, users: u32) {
        self.extra = self.extra.max(users).min(self.ceiling);
    }

    /// Halves what is beyond the floor, unless a quarter of the level was in use since the last call.
    pub fn shrink(&mut self, floor: u32) {
        if core::mem::take(&mut self.demand) < self.get(floor) / 4 {
            self.extra /= 2;
        }
    }
}
