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
    capacity: u32,
    room: u32,
}

/// The length of the storage for a send queue of `capacity` work requests.
pub fn slots_for(capacity: u32) -> usize {
    capacity.checked_next_power_of_two().unwrap_or(0) as usize
}

impl<T: Operation, S: DerefMut<Target = [Option<T>]>> Ring<S> {
    /// `slots` must be [`slots_for`] `capacity` times `None`.
    pub fn new(slots: S, capacity: u32) -> Self {
        Self {
            slots,
            retired: 0,
            done: 0,
            posted: 0,
            staged: 0,
            capacity,
            room: capacity,
        }
    }

    /// The number of work requests that the device's send queue holds.
    pub fn capacity(&self) -> u32 {
        self.capacity
    }

    fn slot(&mut self, id: u64) -> Option<&mut Option<T>> {
        let index = id as usize & self.slots.len().wrapping_sub(1);
        self.slots.get_mut(index)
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
        match requests {
            1.. if requests <= self.room => Ok(()),
            1.. if requests <= self.capacity => Err(PostError::Full),
            _ => Err(PostError::Invalid),
        }
    }

    /// Stages an operation. Returns it as the error if [`Ring::admits`] refuses it.
    #[inline(always)]
    pub fn push(&mut self, operation: T) -> Result<(), T> {
        let requests = operation.requests();
        // Every operation has at least one work request, so if the requests fit, the slot is free.
        let (Ok(()), Some(slot @ None)) = (self.admits(requests), self.slot(self.staged)) else {
            return Err(operation);
        };
        slot.get_or_insert(operation);
        self.room = self.room.wrapping_sub(requests);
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
    #[inline(always)]
    pub fn retire(&mut self) -> Option<T> {
        if self.retired >= self.done {
            return None;
        }
        self.abandon()
    }

    /// Removes and returns the oldest operation, whether or not it has completed.
    #[inline(always)]
    pub fn abandon(&mut self) -> Option<T> {
        let operation = self.slot(self.retired)?.take()?;
        self.retired = self.retired.wrapping_add(1);
        self.room = self.room.wrapping_add(operation.requests());
        Some(operation)
    }
}
