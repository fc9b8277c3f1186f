// SPDX-License-Identifier: GPL-2.0

//! The bookkeeping of a receive queue: which buffer belongs to each posted work request.
//!
//! A request's `wr_id` is its slot index and sequence number, never an address, so a stale or
//! repeated completion finds no buffer.

use super::errno::Errno;
use core::ops::DerefMut;

pub struct Slot<T> {
    buffer: Option<T>,
    /// In an occupied slot, the sequence number of its request. In a free slot, the index of the
    /// next free one.
    tag: u32,
}

impl<T> Default for Slot<T> {
    fn default() -> Self {
        Self {
            buffer: None,
            tag: 0,
        }
    }
}

/// The buffers posted to a receive queue. With fewer than 2^31 slots, no `wr_id` has its top bit
/// set.
pub struct Posted<S> {
    slots: S,
    free: u32,
    occupied: u32,
    /// The sequence numbers of the latest request posted, and of the latest that has completed.
    posts: u32,
    completed: u32,
}

impl<T, S: DerefMut<Target = [Slot<T>]>> Posted<S> {
    /// Every element of `slots` must have its default value.
    pub fn new(mut slots: S) -> Self {
        for (slot, next) in slots.iter_mut().zip(1..=u32::MAX) {
            slot.tag = next;
        }
        Self {
            slots,
            free: 0,
            occupied: 0,
            posts: 0,
            completed: 0,
        }
    }

    /// Calls `post` with `buffer` and a new `wr_id`. Keeps the buffer if that succeeds, and
    /// otherwise drops it.
    #[inline(always)]
    pub fn post(
        &mut self,
        mut buffer: T,
        post: impl FnOnce(&mut T, u64) -> Result<(), Errno>,
    ) -> Result<(), Errno> {
        let (index, number) = (self.free, self.posts.wrapping_add(1));
        let slot = self.slots.get_mut(index as usize).ok_or(Errno::ENOMEM)?;
        post(&mut buffer, (u64::from(index) << 32) | u64::from(number))?;
        slot.buffer = Some(buffer);
        self.free = core::mem::replace(&mut slot.tag, number);
        self.posts = number;
        self.occupied = self.occupied.wrapping_add(1);
        Ok(())
    }

    /// Removes and returns the buffer of the completed request `id`.
    pub fn take(&mut self, id: u64) -> Option<T> {
        let (index, number) = ((id >> 32) as u32, id as u32);
        let slot = self
            .slots
            .get_mut(index as usize)
            .filter(|slot| slot.tag == number)?;
        let buffer = slot.buffer.take()?;
        slot.tag = core::mem::replace(&mut self.free, index);
        self.occupied = self.occupied.wrapping_sub(1);
        if number.wrapping_sub(self.completed) as i32 > 0 {
            self.completed = number;
        }
        Some(buffer)
    }

    /// The number of posted buffers that are still waiting for a message. Adapters consume receives
    /// in order, so this leaves out those that a failing queue pair took and never completed.
    pub fn waiting(&self) -> u32 {
        self.posts.wrapping_sub(self.completed)
    }

    /// The number of buffers that the adapter has taken and we have not got back: they are being
    /// filled, their completions have yet to be polled, or a destroyed queue pair never completed
    /// them.
    pub fn taken(&self) -> u32 {
        self.occupied.saturating_sub(self.waiting())
    }

    /// The sequence number of the latest completed request, to pass to [`Posted::never_completed`].
    pub fn mark(&self) -> u32 {
        self.completed
    }

    /// The number of buffers that the adapter had already taken at the time of `mark`, and that
    /// have still not completed.
    pub fn never_completed(&self, mark: u32) -> usize {
        let posted = self.slots.iter().filter(|slot| slot.buffer.is_some());
        let is_older = |slot: &&Slot<T>| mark.wrapping_sub(slot.tag) as i32 > 0;
        posted.filter(is_older).count()
    }
}
