// SPDX-License-Identifier: GPL-2.0

//! An owned value on the heap.

use super::PinInit;
use crate::bindings as c;
use core::marker::PhantomData;
use core::mem::{ManuallyDrop, MaybeUninit};
use core::ops::{Deref, DerefMut};
use core::pin::Pin;
use core::ptr::NonNull;

/// # Invariants
///
/// The pointer owns a valid `T`, at the start of a block from `kmalloc`.
#[repr(transparent)]
pub(crate) struct KBox<T: ?Sized>(NonNull<T>, PhantomData<T>);

// SAFETY: It owns the `T`, and any thread may free the block.
unsafe impl<T: ?Sized + Send> Send for KBox<T> {}
// SAFETY: A shared box gives only a shared `T`.
unsafe impl<T: ?Sized + Sync> Sync for KBox<T> {}

impl<T: ?Sized> KBox<T> {
    /// # Safety
    ///
    /// `raw` owns a valid `T` at the start of a block from `kmalloc`, as the result of `into_raw`
    /// does.
    pub(crate) unsafe fn from_raw(raw: *mut T) -> Self {
        // SAFETY: The caller guarantees that `raw` points to a `T`, so it is not null.
        Self(unsafe { NonNull::new_unchecked(raw) }, PhantomData)
    }

    pub(crate) fn into_raw(this: Self) -> *mut T {
        ManuallyDrop::new(this).0.as_ptr()
    }

    pub(crate) fn leak<'a>(this: Self) -> &'a mut T {
        // SAFETY: The box owned a valid `T`, and after `into_raw` nothing else will use or free it.
        unsafe { &mut *Self::into_raw(this) }
    }
}

impl<T> KBox<T> {
    pub(crate) fn into_inner(this: Self) -> T {
        // SAFETY: A `MaybeUninit` has the layout of its content.
        let room = unsafe { KBox::from_raw(Self::into_raw(this).cast::<MaybeUninit<T>>()) };
        // SAFETY: It holds a `T`, which dropping `room` will not drop again.
        unsafe { room.assume_init_read() }
    }
}

impl<T> KBox<MaybeUninit<T>> {
    pub(crate) fn write(mut self, value: T) -> KBox<T> {
        (*self).write(value);
        // SAFETY: The block now holds a `T`.
        unsafe { KBox::from_raw(Self::into_raw(self).cast()) }
    }

    pub(super) fn pin(this: Self, init: impl PinInit<T>) -> Pin<KBox<T>> {
        let slot = Self::into_raw(this).cast();
        // SAFETY: The slot is ours to write, and is pinned below.
        let Ok(()) = unsafe { init.__pinned_init(slot) };
        // SAFETY: The block now holds a `T`.
        let filled = unsafe { KBox::from_raw(slot) };
        // SAFETY: A box moves its value only through `&mut T` or `into_inner`, which `Pin` hides.
        unsafe { Pin::new_unchecked(filled) }
    }
}

impl<T: ?Sized> Deref for KBox<T> {
    type Target = T;

    fn deref(&self) -> &T {
        // SAFETY: The box owns a valid `T`, and the result borrows the box.
        unsafe { self.0.as_ref() }
    }
}

impl<T: ?Sized> DerefMut for KBox<T> {
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: The box owns a valid `T`, and the result borrows the box exclusively.
        unsafe { self.0.as_mut() }
    }
}

impl<T: ?Sized> Drop for KBox<T> {
    fn drop(&mut self) {
        // SAFETY: The box owns a valid `T`, which is not used again.
        unsafe { self.0.as_ptr().drop_in_place() };
        // SAFETY: The pointer is the start of a block from `kmalloc` that the box owns, and is not
        // used again.
        unsafe { c::kfree(self.0.as_ptr().cast()) };
    }
}
