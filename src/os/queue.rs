// SPDX-License-Identifier: GPL-2.0

//! A first-in first-out queue whose nodes are allocated beforehand, so it works under any lock.
//!
//! `kernel::list` needs reference-counted items, and its macros differ between kernels.

use super::{alloc, Fifo, Foreign, KBox, Result};
use crate::bindings::ffi::c_void;
use core::ops::{Deref, DerefMut};
use core::ptr::{self, NonNull};

struct ListNode<T> {
    next: Option<NonNull<ListNode<T>>>,
    value: T,
}

/// A boxed value that can be queued.
pub(crate) struct Node<T>(KBox<ListNode<T>>);

// SAFETY: The pointer is followed only by the queue that owns the node.
unsafe impl<T: Send> Send for ListNode<T> {}

impl<T> Node<T> {
    /// Allocates a node, and calls `make` for its value only if that succeeded. May sleep.
    pub(crate) fn with(make: impl FnOnce() -> T) -> Result<Self> {
        Ok(Self(KBox::write(
            alloc::box_for()?,
            ListNode {
                next: None,
                value: make(),
            },
        )))
    }
}

// SAFETY: The pointer is the node's box, which is its whole value.
unsafe impl<T: Send> Foreign for Node<T> {
    fn into_foreign(self) -> *mut c_void {
        KBox::into_raw(self.0).cast()
    }

    unsafe fn from_foreign(pointer: *mut c_void) -> Self {
        // SAFETY: The caller got `pointer` from `into_foreign`, and does not use it again.
        Self(unsafe { KBox::from_raw(pointer.cast()) })
    }
}

impl<T> Deref for Node<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0.value
    }
}

impl<T> DerefMut for Node<T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.0.value
    }
}

/// # Invariants
///
/// The queue owns the boxed links from `head` on. If there are any, `tail` is the last.
pub(crate) struct Queue<T> {
    head: Option<NonNull<ListNode<T>>>,
    tail: *mut ListNode<T>,
    len: usize,
}

// SAFETY: It owns its values.
unsafe impl<T: Send> Send for Queue<T> {}

impl<T> Default for Queue<T> {
    fn default() -> Self {
        Self {
            head: None,
            tail: ptr::null_mut(),
            len: 0,
        }
    }
}

impl<T> Fifo for Queue<T> {
    type Value = T;
    type Node = Node<T>;

    fn len(&self) -> usize {
        self.len
    }

    fn is_empty(&self) -> bool {
        self.head.is_none()
    }

    fn push(&mut self, mut node: Node<T>) {
        node.0.next = None;
        let link = KBox::into_raw(node.0);
        match self.head {
            // SAFETY: The queue is not empty, so we own its tail.
            Some(_) => unsafe { (*self.tail).next = NonNull::new(link) },
            None => self.head = NonNull::new(link),
        }
        self.tail = link;
        self.len = self.len.wrapping_add(1);
    }

    fn push_front(&mut self, mut node: Node<T>) {
        node.0.next = self.head;
        let link = KBox::into_raw(node.0);
        if core::mem::replace(&mut self.head, NonNull::new(link)).is_none() {
            self.tail = link;
        }
        self.len = self.len.wrapping_add(1);
    }

    fn pop(&mut self) -> Option<Node<T>> {
        // SAFETY: We own the head, and forget it just below.
        let link = unsafe { KBox::from_raw(self.head?.as_ptr()) };
        self.head = link.next;
        self.len = self.len.wrapping_sub(1);
        Some(Node(link))
    }

    fn iter(&self) -> impl Iterator<Item = &T> {
        let mut next = self.head;
        core::iter::from_fn(move || {
            // SAFETY: We own the link, and the borrow of `self` keeps it here.
            let link = unsafe { next?.as_ref() };
            next = link.next;
            Some(&link.value)
        })
    }

    fn remove(&mut self, wanted: impl Fn(&T) -> bool) -> Option<Node<T>> {
        let (mut previous, mut at) = (None::<NonNull<ListNode<T>>>, self.head?);
        loop {
            // SAFETY: We own the link.
            let link = unsafe { at.as_ref() };
            if wanted(&link.value) {
                break;
            }
            (previous, at) = (Some(at), link.next?);
        }
        // SAFETY: We own the link, and unlink it just below.
        let link = unsafe { KBox::from_raw(at.as_ptr()) };
        match previous {
            // SAFETY: The queue owns `previous`, and nothing borrows it.
            Some(previous) => unsafe { (*previous.as_ptr()).next = link.next },
            None => self.head = link.next,
        }
        if link.next.is_none() {
            self.tail = previous.map_or(ptr::null_mut(), NonNull::as_ptr);
        }
        self.len = self.len.wrapping_sub(1);
        Some(Node(link))
    }
}

impl<T> Drop for Queue<T> {
    #[inline(always)]
    fn drop(&mut self) {
        if !self.is_empty() {
            // SAFETY: We own the links from the head on, and give them up.
            unsafe { Self::clear(self.head.take()) };
        }
    }
}

impl<T> Queue<T> {
    pub(crate) fn iter_mut(&mut self) -> impl Iterator<Item = &mut T> {
        let mut next = self.head;
        core::iter::from_fn(move || {
            // SAFETY: We own the link, `self` is borrowed exclusively, and each link is visited once.
            let link = unsafe { next?.as_mut() };
            next = link.next;
            Some(&mut link.value)
        })
    }

    /// Frees the links from `head` on.
    ///
    /// # Safety
    ///
    /// The caller owns them, and does not use them again.
    #[cold]
    unsafe fn clear(head: Option<NonNull<ListNode<T>>>) {
        let (tail, len) = (ptr::null_mut(), 0);
        Self { head, tail, len }.drain().for_each(drop);
    }
}
