// SPDX-License-Identifier: GPL-2.0

//! The bookkeeping of a send queue: which operations are staged, posted, complete and retired.
//!
//! An operation is one or more work requests, and its number is its identifier. Operations
//! complete in order, so one completion stands for every earlier one too.

use super::queues::PostError;
use core::ops::DerefMut;

pub trait Operation {
    /// The places that it takes in the device's queue.
    fn requests(&self) -> u32;
}

/// Operations `retired..staged` are in `slots`, each at its number modulo the length. Those before
/// `posted` have been given to the device, and those before `done` have completed.
pub struct Ring<S> {
    slots: S,
    retired: u64,
    done: u64,
    posted: u64,
    staged: u64,
    room: u32,
}

/// The place of the item with this `number` in a ring of `len`.
pub fn wrap(number: u64, len: usize) -> usize {
    (number as usize).checked_rem(len).unwrap_or_default()
}

impl<T: Operation, S: DerefMut<Target = [Option<T>]>> Ring<S> {
    /// `slots` is empty, and as long as the device's queue.
    pub fn new(slots: S) -> Self {
        let room = slots.len().try_into().unwrap_or(u32::MAX);
        Self {
            slots,
            retired: 0,
            done: 0,
            posted: 0,
            staged: 0,
            room,
        }
    }

    pub fn capacity(&self) -> usize {
        self.slots.len()
    }

    /// The requests that the device's queue has room for.
    pub fn room(&self) -> u32 {
        self.room
    }

    /// The identifier that the next operation will have.
    pub fn next_id(&self) -> u64 {
        self.staged
    }

    /// Whether [`Ring::push`] will take an operation of this many requests.
    pub fn admits(&self, requests: u32) -> Result<(), PostError> {
        if requests == 0 || requests as usize > self.capacity() {
            return Err(PostError::Invalid);
        }
        if requests > self.room {
            return Err(PostError::Full);
        }
        // Every operation has a request, so with room for those there is a slot for it.
        match self.slots.get(wrap(self.staged, self.capacity())) {
            Some(None) => Ok(()),
            _ => Err(PostError::Invalid),
        }
    }

    /// Stages an operation, or gives back one that is not admitted.
    pub fn push(&mut self, operation: T) -> Result<(), T> {
        let (requests, index) = (operation.requests(), wrap(self.staged, self.capacity()));
        let (Ok(()), Some(slot)) = (self.admits(requests), self.slots.get_mut(index)) else {
            return Err(operation);
        };
        *slot = Some(operation);
        self.room = self.room.saturating_sub(requests);
        self.staged = self.staged.wrapping_add(1);
        Ok(())
    }

    /// All that is staged has been given to the device.
    pub fn mark_posted(&mut self) {
        self.posted = self.staged;
    }

    /// Takes note of a successful completion. One that names nothing in flight is ignored.
    pub fn completed(&mut self, id: u64) {
        if (self.done..self.posted).contains(&id) {
            self.done = id.wrapping_add(1);
        }
    }

    /// Whether all that was given to the device has completed.
    pub fn is_done(&self) -> bool {
        self.done == self.posted
    }

    /// The identifier of the latest operation that the adapter was given.
    pub fn last_posted(&self) -> Option<u64> {
        self.posted.checked_sub(1)
    }

    /// The operations that have not been retired, in no order.
    pub fn iter<'a>(&'a self) -> impl Iterator<Item = &'a T>
    where
        T: 'a,
    {
        self.slots.iter().flatten()
    }

    /// The oldest operation, if it has completed.
    pub fn retire(&mut self) -> Option<T> {
        if self.retired >= self.done {
            return None;
        }
        self.abandon()
    }

    /// The oldest operation, completed or not.
    pub fn abandon(&mut self) -> Option<T> {
        let index = wrap(self.retired, self.capacity());
        let operation = self.slots.get_mut(index)?.take()?;
        self.retired = self.retired.wrapping_add(1);
        self.room = self.room.saturating_add(operation.requests());
        Some(operation)
    }
}
