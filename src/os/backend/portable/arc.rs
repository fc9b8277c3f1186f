// SPDX-License-Identifier: GPL-2.0

//! A shared value, counted by the kernel's saturating `refcount_t`. The value never moves.

use super::{KBox, Opaque, PinInit};
use crate::bindings as c;
use core::marker::{PhantomData, Unsize};
use core::mem::{offset_of, ManuallyDrop, MaybeUninit};
use core::ops::{CoerceUnsized, Deref};
use core::ptr::{self, NonNull};

#[repr(C)]
pub(super) struct Counted<T: ?Sized> {
    count: Opaque<c::refcount_t>,
    value: T,
}

/// # Invariants
///
/// The pointer comes from a `KBox`, which is owned jointly by the holders of the references that
/// `count` counts. This `Arc` holds one of them.
#[repr(transparent)]
pub(crate) struct Arc<T: ?Sized>(NonNull<Counted<T>>, PhantomData<T>);

// SAFETY: The other thread may share the value, or be the one to drop it.
unsafe impl<T: ?Sized + Send + Sync> Send for Arc<T> {}
// SAFETY: Another thread can clone a shared `Arc`, and so share the value or drop it. `T` is `Send`
// and `Sync`.
unsafe impl<T: ?Sized + Send + Sync> Sync for Arc<T> {}

impl<T: ?Sized + Unsize<U>, U: ?Sized> CoerceUnsized<Arc<U>> for Arc<T> {}

impl<T> Arc<T> {
    pub(crate) fn into_raw(self) -> *const T {
        let counted = ManuallyDrop::new(self).0.as_ptr();
        // SAFETY: The reference that we held was not released, so `counted` is a live allocation.
        unsafe { &raw const (*counted).value }
    }

    /// # Safety
    ///
    /// `value` came from `into_raw`, and its reference is taken over.
    pub(crate) unsafe fn from_raw(value: *const T) -> Self {
        // SAFETY: The caller got `value` from `into_raw`, so it points to that field of a
        // `Counted`.
        let counted = unsafe { value.byte_sub(offset_of!(Counted<T>, value)) };
        // SAFETY: `counted` is the start of an allocation, so it is not null.
        let counted = unsafe { NonNull::new_unchecked(counted.cast_mut().cast()) };
        Self(counted, PhantomData)
    }
}

impl<T: ?Sized> Arc<T> {
    pub(crate) fn ptr_eq(one: &Self, other: &Self) -> bool {
        ptr::addr_eq(one.0.as_ptr(), other.0.as_ptr())
    }

    /// A pointer to the count. This makes no Rust reference, which could dangle once we have
    /// decremented the count.
    fn count(&self) -> *mut c::refcount_t {
        self.0.as_ptr().cast()
    }
}

impl<T: ?Sized> Deref for Arc<T> {
    type Target = T;

    fn deref(&self) -> &T {
        // SAFETY: We hold a reference, so the allocation is live, and an `Arc` gives only shared
        // access to the value.
        unsafe { &self.0.as_ref().value }
    }
}

impl<T: ?Sized> Clone for Arc<T> {
    fn clone(&self) -> Self {
        // SAFETY: We hold a reference, so the count is live.
        unsafe { c::o2ib_refcount_inc(self.count()) };
        Self(self.0, PhantomData)
    }
}

impl<T: ?Sized> Drop for Arc<T> {
    fn drop(&mut self) {
        // SAFETY: We give up the reference that we hold.
        if unsafe { c::o2ib_refcount_dec_and_test(self.count()) } {
            // SAFETY: It was the last, so the box is ours alone.
            drop(unsafe { KBox::from_raw(self.0.as_ptr()) });
        }
    }
}

/// # Invariants
///
/// It holds the only reference.
pub(crate) struct UniqueArc<T>(Arc<T>);

impl<T> UniqueArc<MaybeUninit<T>> {
    pub(super) fn new(room: KBox<MaybeUninit<Counted<T>>>) -> Self {
        let counted = NonNull::from(KBox::leak(room)).cast::<Counted<MaybeUninit<T>>>();
        let this = Arc(counted, PhantomData);
        // SAFETY: We own the new allocation, whose first field is the count.
        unsafe { c::o2ib_refcount_set(this.count(), 1) };
        Self(this)
    }

    pub(crate) fn write(self, value: T) -> UniqueArc<T> {
        let slot = self.0.into_raw().cast::<T>();
        // SAFETY: A `UniqueArc` holds the only reference, so nothing else can access the slot.
        unsafe { slot.cast_mut().write(value) };
        // SAFETY: It now holds a `T`, which has the layout of a `MaybeUninit<T>`.
        UniqueArc(unsafe { Arc::from_raw(slot) })
    }

    pub(super) fn pin(self, init: impl PinInit<T>) -> Arc<T> {
        let slot = self.0.into_raw().cast::<T>();
        // SAFETY: A `UniqueArc` holds the only reference, so nothing else can access the slot. An
        // `Arc` never moves its value.
        let Ok(()) = unsafe { init.__pinned_init(slot.cast_mut()) };
        // SAFETY: It now holds a `T`, which has the layout of a `MaybeUninit<T>`.
        unsafe { Arc::from_raw(slot) }
    }
}

impl<T> From<UniqueArc<T>> for Arc<T> {
    fn from(unique: UniqueArc<T>) -> Self {
        unique.0
    }
}
