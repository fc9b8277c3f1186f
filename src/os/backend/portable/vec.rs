// SPDX-License-Identifier: GPL-2.0

//! A vector that never grows beyond its first capacity.

use crate::bindings as c;
use core::marker::PhantomData;
use core::ops::{Deref, DerefMut};
use core::ptr::{self, NonNull};
use core::slice;

/// Dropping it may sleep.
///
/// # Invariants
///
/// `room` owns a block from `kvmalloc` that fits `capacity` items, or dangles if `capacity` is 0.
/// The first `len` of them are valid.
pub(crate) struct KVVec<T> {
    room: NonNull<T>,
    len: usize,
    capacity: usize,
    _owns: PhantomData<T>,
}

// SAFETY: It owns its items, and any thread may free the block.
unsafe impl<T: Send> Send for KVVec<T> {}
// SAFETY: A shared vector gives only shared items.
unsafe impl<T: Sync> Sync for KVVec<T> {}

impl<T> KVVec<T> {
    pub(crate) const fn new() -> Self {
        Self {
            room: NonNull::dangling(),
            len: 0,
            capacity: 0,
            _owns: PhantomData,
        }
    }

    /// # Safety
    ///
    /// `room` owns a block from `kvmalloc` that is aligned for `T` and fits `capacity` items, which
    /// is not 0.
    pub(super) unsafe fn in_room(room: NonNull<T>, capacity: usize) -> Self {
        Self {
            room,
            len: 0,
            capacity,
            _owns: PhantomData,
        }
    }

    pub(super) fn push(&mut self, item: T) -> Option<()> {
        let longer = self.len.checked_add(1).filter(|n| *n <= self.capacity)?;
        // SAFETY: The slot is within the block, and holds no item yet.
        unsafe { self.start().add(self.len).write(item) };
        self.len = longer;
        Some(())
    }

    pub(crate) fn as_mut_ptr(&mut self) -> *mut T {
        self.start()
    }

    fn start(&self) -> *mut T {
        self.room.as_ptr()
    }
}

impl<T> Deref for KVVec<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // SAFETY: The first `len` items are valid, and `start` is aligned and not null even if
        // there are none.
        unsafe { slice::from_raw_parts(self.start(), self.len) }
    }
}

impl<T> DerefMut for KVVec<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: The first `len` items are valid, `start` is aligned and not null even if there
        // are none, and `self` is borrowed exclusively.
        unsafe { slice::from_raw_parts_mut(self.start(), self.len) }
    }
}

impl<T> Drop for KVVec<T> {
    fn drop(&mut self) {
        let Some(room) = (self.capacity > 0).then_some(self.room) else {
            return;
        };
        // SAFETY: The vector owns its first `len` items, which are valid and are not used again.
        unsafe { ptr::slice_from_raw_parts_mut(room.as_ptr(), self.len).drop_in_place() };
        // SAFETY: `room` is a block from `kvmalloc` that the vector owns, and is not used again.
        unsafe { c::kvfree(room.as_ptr().cast()) };
    }
}
