// SPDX-License-Identifier: GPL-2.0

//! The bookkeeping of a send queue: which operations are staged, posted, complete and retired.
//!
//! An operation is one or more work requests, and is identified by its sequence number. Operations
//! complete in order, so one completion also completes every earlier operation.

use super::queues::PostError;
use core::ops::DerefMut;

pub trait Operation {
    /// The number of work requests, and so of send-queue slots, that the operation takes.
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

/// The index of the item with sequence number `number` in a ring of `len` slots.
pub fn wrap(number: u64, len: usize) -> usize {
    (number as usize).checked_rem(len).unwrap_or_default()
}

impl<T: Operation, S: DerefMut<Target = [Option<T>]>> Ring<S> {
    /// `slots` must be all `None`, and as long as the device's send queue.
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

    /// The number of further work requests that the device's send queue has room for.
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
        // Every operation has at least one work request, so if the requests fit, the slot is free.
        match self.slots.get(wrap(self.staged, self.capacity())) {
            Some(None) => Ok(()),
            _ => Err(PostError::Invalid),
        }
    }

    /// Stages an operation. Returns it as the error if [`Ring::admits`] refuses it.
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

    /// Records that all staged operations have been posted to the device.
    pub fn mark_posted(&mut self) {
        self.posted = self.staged;
    }

    /// Records the successful completion of operation `id` and all before it. An `id` that is not
    /// in flight is ignored.
    pub fn completed(&mut self, id: u64) {
        if (self.done..self.posted).contains(&id) {
            self.done = id.wrapping_add(1);
        }
    }

    /// Whether every posted operation has completed.
    pub fn is_done(&self) -> bool {
        self.done == self.posted
    }

    /// The identifier of the latest operation that was posted.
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

    /// Removes and returns the oldest operation, if it has completed.
    pub fn retire(&mut self) -> Option<T> {
        if self.retired >= self.done {
            return None;
        }
        self.abandon()
    }

    /// Removes and returns the oldest operation, whether or not it has completed.
    pub fn abandon(&mut self) -> Option<T> {
        let index = wrap(self.retired, self.capacity());
        let operation = self.slots.get_mut(index)?.take()?;
        self.retired = self.retired.wrapping_add(1);
        self.room = self.room.saturating_add(operation.requests());
        Some(operation)
    }
}
