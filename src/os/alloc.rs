// SPDX-License-Identifier: GPL-2.0

//! Fallible allocation. Every function here may sleep.

use super::backend::heap;
use super::{fault, Arc, KBox, KVVec, PinInit, Result, UniqueArc};
use crate::base::errno::Errno;
use crate::bindings as c;
use core::mem::MaybeUninit;
use core::ops::{Deref, DerefMut};
use core::pin::Pin;
use core::ptr::NonNull;

fn attempt<T>(allocate: impl FnOnce() -> Option<T>) -> Result<T> {
    fault::point()?;
    allocate().ok_or(Errno::ENOMEM)
}

pub(crate) fn boxed<T>(value: T) -> Result<KBox<T>> {
    Ok(KBox::write(box_for()?, value))
}

/// Allocates an uninitialised box, so that a failure comes before the value is made and does not
/// drop it.
pub(crate) fn box_for<T>() -> Result<KBox<MaybeUninit<T>>> {
    attempt(heap::box_for)
}

pub(crate) fn arc<T>(value: T) -> Result<Arc<T>> {
    Ok(arc_for()?.write(value).into())
}

pub(crate) fn pinned<T>(init: impl PinInit<T>) -> Result<Pin<KBox<T>>> {
    attempt(|| heap::pinned(init))
}

pub(crate) fn shared<T>(init: impl PinInit<T>) -> Result<Arc<T>> {
    attempt(|| heap::shared(init))
}

/// As [`box_for`], for a shared value.
pub(crate) fn arc_for<T>() -> Result<UniqueArc<MaybeUninit<T>>> {
    attempt(heap::arc_for)
}

/// A heap-allocated slice whose capacity is fixed. Dropping it may sleep.
pub(crate) struct BoxedSlice<T>(KVVec<T>);

impl<T> BoxedSlice<T> {
    pub(crate) const fn empty() -> Self {
        Self(KVVec::new())
    }

    /// An empty slice, with room for `capacity` elements that [`Self::push`] adds.
    pub(crate) fn with_capacity(capacity: usize) -> Result<Self> {
        attempt(|| heap::vec_for(capacity)).map(Self)
    }

    /// Appends an element, for which there must be room.
    pub(crate) fn push(&mut self, item: T) -> Result {
        heap::push(&mut self.0, item).ok_or(Errno::ENOMEM)
    }

    /// Makes `len` elements, or fails with the first that cannot be made.
    pub(crate) fn try_new(len: usize, mut make: impl FnMut() -> Result<T>) -> Result<Self> {
        let mut items = Self::with_capacity(len)?;
        for _ in 0..len {
            items.push(make()?)?;
        }
        Ok(items)
    }

    pub(crate) fn new(len: usize) -> Result<Self>
    where
        T: Default,
    {
        Self::try_new(len, || Ok(T::default()))
    }

    /// A pointer to the first element. Unlike the slice method, it borrows no element, so earlier
    /// pointers to them stay valid.
    pub(crate) fn as_mut_ptr(&mut self) -> *mut T {
        self.0.as_mut_ptr()
    }
}

impl<T> Deref for BoxedSlice<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        &self.0
    }
}

impl<T> DerefMut for BoxedSlice<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        &mut self.0
    }
}

/// Zeroed, physically contiguous bytes. If `N` is a power of two they are aligned to it.
///
/// # Invariants
///
/// The pointer owns `N` initialised bytes from `kmalloc`.
pub(crate) struct Block<const N: usize>(NonNull<[u8; N]>);

// SAFETY: It owns plain bytes.
unsafe impl<const N: usize> Send for Block<N> {}
// SAFETY: It owns plain bytes.
unsafe impl<const N: usize> Sync for Block<N> {}

impl<const N: usize> Block<N> {
    pub(crate) fn new(node: NumaNode) -> Result<Self> {
        fault::point()?;
        // SAFETY: A `NumaNode` is a node that the kernel knows, or `NUMA_NO_NODE`.
        let bytes = unsafe { c::o2ib_kzalloc_node(N, node.0) };
        NonNull::new(bytes.cast()).map(Self).ok_or(Errno::ENOMEM)
    }

    /// The bytes. No reference to them may exist while a device can write them.
    pub(crate) fn as_ptr(&self) -> *mut [u8; N] {
        self.0.as_ptr()
    }
}

impl<const N: usize> Drop for Block<N> {
    fn drop(&mut self) {
        // SAFETY: We own the pointer, which is from `kmalloc`, and do not use it again.
        unsafe { c::kfree(self.0.as_ptr().cast()) };
    }
}

/// A NUMA node.
///
/// # Invariants
///
/// The number is a node that the kernel knows, or `NUMA_NO_NODE`.
#[derive(Clone, Copy)]
pub(crate) struct NumaNode(i32);

impl NumaNode {
    pub(crate) const ANY: Self = Self(-1);

    /// # Safety
    ///
    /// `number` is a node that the kernel knows, or `NUMA_NO_NODE`.
    pub(crate) unsafe fn new(number: i32) -> Self {
        Self(number)
    }

    pub(crate) fn number(self) -> i32 {
        self.0
    }
}
