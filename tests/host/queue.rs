// SPDX-License-Identifier: GPL-2.0

//! The module's linked queue, which is unsafe code, over the host's allocator.

#[path = "../../src/os/queue.rs"]
mod linked;

use crate::bindings::ffi::c_void;
use ko2iblnd::base::fifo::Fifo;
use linked::{Node, Queue};
use std::collections::VecDeque;
use std::mem::MaybeUninit;
use std::ops::{Deref, DerefMut};
use std::rc::Rc;

type Result<T> = std::result::Result<T, ()>;

/// As much of the kernel's box as the queue uses.
struct KBox<T>(Box<T>);

impl<T> KBox<T> {
    fn into_raw(self) -> *mut T {
        Box::into_raw(self.0)
    }

    /// # Safety
    ///
    /// As for a `Box`.
    unsafe fn from_raw(raw: *mut T) -> Self {
        // SAFETY: By the contract.
        Self(unsafe { Box::from_raw(raw) })
    }

    fn write(_: MaybeUninit<T>, value: T) -> Self {
        Self(Box::new(value))
    }
}

impl<T> Deref for KBox<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T> DerefMut for KBox<T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.0
    }
}

/// # Safety
///
/// `from_foreign` must give back the value that `into_foreign` was given.
unsafe trait Foreign {
    fn into_foreign(self) -> *mut c_void;

    /// # Safety
    ///
    /// `pointer` came from `into_foreign`, and is not used again.
    unsafe fn from_foreign(pointer: *mut c_void) -> Self;
}

mod alloc {
    pub fn box_for<T>() -> super::Result<super::MaybeUninit<T>> {
        Ok(super::MaybeUninit::uninit())
    }
}

fn node<T>(value: T) -> Node<T> {
    Node::with(|| value).unwrap()
}

#[test]
fn it_agrees_with_a_plain_queue_as_nodes_come_go_and_return() {
    let (mut queue, mut model) = (Queue::default(), VecDeque::new());
    let (mut rng, mut spare) = (fastrand::Rng::with_seed(0), Vec::new());
    for value in 0..20_000 {
        // A node that has been queued before still has its old link.
        let mut next = || {
            let mut next = spare.pop().unwrap_or_else(|| node(0));
            *next = value;
            next
        };
        let (taken, expected) = match rng.u8(..5) {
            0 => {
                queue.push(next());
                model.push_back(value);
                (None, None)
            }
            1 => {
                queue.push_front(next());
                model.push_front(value);
                (None, None)
            }
            2 => (queue.pop(), model.pop_front()),
            _ => {
                let wanted = |other: &u32| other % 2 == value % 2;
                let index = model.iter().position(wanted);
                (
                    queue.remove(wanted),
                    index.and_then(|index| model.remove(index)),
                )
            }
        };
        assert_eq!(taken.as_deref(), expected.as_ref());
        spare.extend(taken);
        assert!(queue.iter().take(model.len() + 1).eq(&model));
        assert_eq!(
            (queue.len(), queue.is_empty()),
            (model.len(), model.is_empty())
        );
    }
}

#[test]
fn each_value_is_dropped_once_however_it_leaves() {
    let (value, mut queue) = (Rc::new(()), Queue::default());
    (0..5).for_each(|_| queue.push(node(value.clone())));
    let kept = queue.pop().unwrap();
    drop(queue.remove(|_| true));
    assert_eq!(queue.drain().take(1).count(), 1);
    assert_eq!((Rc::strong_count(&value), queue.len()), (4, 2));
    drop((queue, kept));
    assert_eq!(Rc::strong_count(&value), 1);
}

#[test]
fn a_node_comes_back_from_its_pointer_and_can_be_queued_again() {
    let mut queue = Queue::default();
    (0..2).for_each(|value| queue.push(node(value)));
    let pointer = queue.pop().unwrap().into_foreign();
    // SAFETY: The pointer came from `into_foreign`, and is not used again.
    queue.push(unsafe { Node::from_foreign(pointer) });
    assert!(queue.iter().take(3).eq(&[1, 0]));
}

#[test]
fn each_value_can_be_changed_in_place_once() {
    let mut queue = Queue::default();
    (0..3).for_each(|value| queue.push(node(value)));
    queue.iter_mut().take(4).for_each(|value| *value += 10);
    assert!(queue.iter().eq(&[10, 11, 12]));
}
