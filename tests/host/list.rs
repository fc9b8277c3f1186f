// SPDX-License-Identifier: GPL-2.0

//! The queue that the state machines are lent. The fuzzer and the benchmark use it too.

use ko2iblnd::base::fifo::Fifo;
use std::collections::VecDeque;

#[derive(Debug)]
pub struct List<T>(VecDeque<Box<T>>);

impl<T> Default for List<T> {
    fn default() -> Self {
        Self(VecDeque::new())
    }
}

impl<T> Fifo for List<T> {
    type Value = T;
    type Node = Box<T>;

    fn len(&self) -> usize {
        self.0.len()
    }

    fn push(&mut self, node: Box<T>) {
        self.0.push_back(node);
    }

    fn push_front(&mut self, node: Box<T>) {
        self.0.push_front(node);
    }

    fn pop(&mut self) -> Option<Box<T>> {
        self.0.pop_front()
    }

    fn iter(&self) -> impl Iterator<Item = &T> {
        self.0.iter().map(Box::as_ref)
    }

    fn remove(&mut self, wanted: impl Fn(&T) -> bool) -> Option<Box<T>> {
        let index = self.iter().position(wanted)?;
        self.0.remove(index)
    }
}
