// SPDX-License-Identifier: GPL-2.0

//! Fallible allocation. Every function here may sleep.

use super::backend::heap;
use super::{fault, Arc, KBox, KVVec, PinInit, Result, UniqueArc, PAGE_SIZE};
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

    /// Makes `len` elements, or fails with the first that cannot be made.
    pub(crate) fn try_new(len: usize, mut make: impl FnMut() -> Result<T>) -> Result<Self> {
        let mut items = attempt(|| heap::vec_for(len))?;
        for _ in 0..len {
            heap::push(&mut items, make()?).ok_or(Errno::ENOMEM)?;
        }
        Ok(Self(items))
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

/// Zeroed, physically contiguous bytes. If their number is a power of two they are aligned to it.
///
/// # Invariants
///
/// `start` owns `size` initialised bytes, from the page allocator if that is one page and otherwise
/// from `kmalloc`.
pub(crate) struct Block {
    start: NonNull<u8>,
    size: usize,
}

// SAFETY: It owns plain bytes.
unsafe impl Send for Block {}
// SAFETY: It owns plain bytes.
unsafe impl Sync for Block {}

impl Block {
    pub(crate) fn new(size: usize, node: NumaNode) -> Result<Self> {
        fault::point()?;
        // SAFETY: A `NumaNode` is a node that the kernel knows, or `NUMA_NO_NODE`.
        let start = unsafe {
            // One block that stays in use would keep a whole slab of freed ones.
            match size {
                PAGE_SIZE => c::o2ib_get_zeroed_page_node(node.0),
                _ => c::o2ib_kzalloc_node(size, node.0),
            }
        };
        let start = NonNull::new(start.cast()).ok_or(Errno::ENOMEM)?;
        Ok(Self { start, size })
    }

    pub(crate) fn size(&self) -> usize {
        self.size
    }

    /// The first byte. No reference to any may exist while a device can write them.
    pub(crate) fn as_ptr(&self) -> *mut u8 {
        self.start.as_ptr()
    }

    /// The bytes, of which no device is writing any: only unsafe code can arrange that.
    pub(crate) fn bytes(&self) -> &[u8] {
        // SAFETY: The block owns that many initialised bytes, and the result borrows it.
        unsafe { core::slice::from_raw_parts(self.as_ptr(), self.size) }
    }

    pub(crate) fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: The block owns that many initialised bytes, and the result borrows it exclusively.
        unsafe { core::slice::from_raw_parts_mut(self.as_ptr(), self.size) }
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        // SAFETY: We own the pointer, which is from the allocator for this size, and do not use it
        // again.
        unsafe {
            match self.size {
                PAGE_SIZE => c::o2ib_free_page(self.as_ptr() as _),
                _ => c::kfree(self.as_ptr().cast()),
            }
        }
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
