// SPDX-License-Identifier: GPL-2.0

//! A stack of idle objects, which tracks how many of them have not been needed recently.

use crate::os::{Fifo, Node, Queue};

/// One of two periods over which use is watched.
#[derive(Clone, Copy)]
pub(crate) enum Age {
    Short,
    Long,
}

pub(super) struct Idle<T> {
    pub(super) stack: Queue<T>,
    /// The least length since the last [`Idle::unused`], and since the last for [`Age::Long`].
    least: usize,
    least_for_long: usize,
}

impl<T> Idle<T> {
    pub(super) fn new() -> Self {
        Self {
            stack: Queue::default(),
            least: 0,
            least_for_long: 0,
        }
    }

    #[inline(always)]
    pub(super) fn pop(&mut self) -> Option<Node<T>> {
        let item = self.stack.pop()?;
        self.least = self.least.min(self.stack.len());
        Some(item)
    }

    /// How many objects have not been needed since the last call for this `age`.
    pub(super) fn unused(&mut self, age: Age) -> usize {
        self.least_for_long = self.least_for_long.min(self.least);
        let least = match age {
            Age::Short => &mut self.least,
            Age::Long => &mut self.least_for_long,
        };
        core::mem::replace(least, self.stack.len())
    }
}
