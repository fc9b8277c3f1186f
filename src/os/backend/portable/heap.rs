// SPDX-License-Identifier: GPL-2.0

//! Allocation that may sleep, and prints no warning when it fails.

use super::{Arc, KBox, KVVec, PinInit, UniqueArc};
use crate::bindings as c;
use core::mem::MaybeUninit;
use core::pin::Pin;
use core::ptr::NonNull;

/// The bytes to ask for, to hold `count` of `T`. It is never 0, which gives no real pointer.
fn size<T>(count: usize) -> Option<usize> {
    // Old kernels promise no more alignment than this, whatever the size.
    const { assert!(align_of::<T>() <= c::O2IB_KMALLOC_ALIGN) };
    Some(size_of::<T>().checked_mul(count)?.max(1))
}

pub(crate) fn box_for<T>() -> Option<KBox<MaybeUninit<T>>> {
    let size = size::<T>(1)?;
    // SAFETY: The allocator only requires a context that may sleep, as this module does.
    let room = NonNull::new(unsafe { c::o2ib_kmalloc(size) })?;
    // SAFETY: It is fresh from `kmalloc`, fits a `T`, and needs no initialising.
    Some(unsafe { KBox::from_raw(room.as_ptr().cast()) })
}

pub(crate) fn arc_for<T>() -> Option<UniqueArc<MaybeUninit<T>>> {
    box_for().map(UniqueArc::new)
}

pub(crate) fn pinned<T>(init: impl PinInit<T>) -> Option<Pin<KBox<T>>> {
    box_for().map(|room| KBox::pin(room, init))
}

pub(crate) fn shared<T>(init: impl PinInit<T>) -> Option<Arc<T>> {
    arc_for().map(|room| room.pin(init))
}

pub(crate) fn vec_for<T>(capacity: usize) -> Option<KVVec<T>> {
    if capacity == 0 {
        return Some(KVVec::new());
    }
    let size = size::<T>(capacity)?;
    // SAFETY: The allocator only requires a context that may sleep, as this module does.
    let room = NonNull::new(unsafe { c::o2ib_kvmalloc(size) })?;
    // SAFETY: It is fresh from `kvmalloc`, and fits that many, which is not 0. `size` has checked
    // the alignment.
    Some(unsafe { KVVec::in_room(room.cast(), capacity) })
}

/// Appends within the capacity that was asked for.
pub(crate) fn push<T>(vec: &mut KVVec<T>, item: T) -> Option<()> {
    vec.push(item)
}
