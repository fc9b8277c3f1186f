// SPDX-License-Identifier: GPL-2.0

//! How many receives to keep posted on a shared receive queue (SRQ), adapted to its recent load.

/// The number of receives to keep posted: a `floor` that the caller passes in, plus `extra`,
/// limited to `ceiling`.
#[derive(Clone, Copy, Debug)]
pub struct SrqTarget {
    extra: u32,
    /// The SRQ's largest shortfall from the target since the last [`SrqTarget::shrink`].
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

    /// Records that `waiting` receives are posted. Returns `true` if that is under half of the
    /// target.
    pub fn observe(&mut self, floor: u32, waiting: u32) -> bool {
        let target = self.get(floor);
        self.demand = self.demand.max(target.saturating_sub(waiting));
        waiting < target / 2
    }

    /// Doubles the target. For an SRQ that has run low with all of its buffers in use.
    pub fn raise(&mut self, floor: u32) {
        self.extra = self.extra.saturating_add(self.get(floor)).min(self.ceiling);
    }

    /// Raises the target to at least the floor plus one receive for each of `users` queue pairs. A
    /// queue pair takes a receive at a message's first packet and completes it only at the last, so
    /// each can hold one that we still count as posted.
    pub fn cover_queue_pairs(&mut self, users: u32) {
        self.extra = self.extra.max(users).min(self.ceiling);
    }

    /// Halves the part of the target above the floor, unless at least a quarter of the target was
    /// in use at some time since the last call.
    pub fn shrink(&mut self, floor: u32) {
        if core::mem::take(&mut self.demand) < self.get(floor) / 4 {
            self.extra /= 2;
        }
    }
}
