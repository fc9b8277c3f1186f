// SPDX-License-Identifier: GPL-2.0

//! The queue interface through which a caller supplies storage to code that must not allocate.

use core::ops::DerefMut;

/// A first-in first-out queue. Its nodes are allocated beforehand, so a push cannot fail.
pub trait Fifo: Default {
    type Value;
    /// A value, together with the storage needed to queue it.
    type Node: DerefMut<Target = Self::Value>;

    fn len(&self) -> usize;

    fn is_empty(&self) -> bool {
        self.len() == 0
    }

    fn push(&mut self, node: Self::Node);

    fn push_front(&mut self, node: Self::Node);

    fn pop(&mut self) -> Option<Self::Node>;

    /// Iterates over the values, oldest first.
    fn iter(&self) -> impl Iterator<Item = &Self::Value>;

    /// Takes out the first value that is `wanted`, keeping the order of the rest.
    fn remove(&mut self, wanted: impl Fn(&Self::Value) -> bool) -> Option<Self::Node>;

    /// Empties the queue, oldest first.
    fn drain(&mut self) -> impl Iterator<Item = Self::Node> {
        core::iter::from_fn(|| self.pop())
    }
}
