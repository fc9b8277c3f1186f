// SPDX-License-Identifier: GPL-2.0

//! How many receives to keep posted on a shared receive queue (SRQ), adapted to its recent load.

/// The number of receives to keep posted, between a floor and a ceiling.
#[derive(Clone, Copy, Debug)]
pub struct SrqTarget {
    target: u32,
    floor: u32,
    ceiling: u32,
    /// The SRQ's largest shortfall from the target since the last [`SrqTarget::shrink`].
    demand: u32,
}

impl SrqTarget {
    /// The floor, and so the target, is 0 until it is set.
    pub fn new(ceiling: u32) -> Self {
        Self {
            target: 0,
            floor: 0,
            ceiling,
            demand: 0,
        }
    }

    pub fn get(&self) -> u32 {
        self.target
    }

    pub fn floor(&self) -> u32 {
        self.floor
    }

    pub fn set_floor(&mut self, floor: u32) {
        self.floor = floor;
        self.raise_to(floor);
    }

    /// Records that `waiting` receives are posted. Returns `true` if that is under half of the
    /// target.
    pub fn observe(&mut self, waiting: u32) -> bool {
        self.demand = self.demand.max(self.target.saturating_sub(waiting));
        waiting < self.target / 2
    }

    /// Doubles the target. For an SRQ that has run low with all of its buffers in use.
    pub fn raise(&mut self) {
        self.raise_to(self.target.saturating_mul(2));
    }

    /// Raises the target to at least the floor plus one receive for each of `users` queue pairs. A
    /// queue pair takes a receive at a message's first packet and completes it only at the last, so
    /// each can hold one that we still count as posted.
    pub fn cover_queue_pairs(&mut self, users: u32) {
        self.raise_to(self.floor.saturating_add(users));
    }

    /// Lowers the target to four times the most receives that were in use since the last call.
    pub fn shrink(&mut self) {
        let enough = core::mem::take(&mut self.demand).saturating_mul(4);
        self.target = self.target.min(enough.max(self.floor));
    }

    fn raise_to(&mut self, target: u32) {
        self.target = self.target.max(target).min(self.ceiling);
    }
}
