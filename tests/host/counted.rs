// SPDX-License-Identifier: GPL-2.0

//! Storage that counts its accesses: a measure of work that no machine's load can disturb.

use crate::support::storage;
use std::cell::Cell;
use std::ops::{Deref, DerefMut};

thread_local!(static ACCESSES: Cell<u64> = const { Cell::new(0) });

pub struct Counted<T>(Vec<T>);

impl<T: Default> Counted<T> {
    pub fn new(len: usize) -> Self {
        Self(storage(len))
    }
}

pub fn accesses_during(work: impl FnOnce()) -> u64 {
    ACCESSES.set(0);
    work();
    ACCESSES.get()
}

impl<T> Deref for Counted<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        ACCESSES.set(ACCESSES.get() + 1);
        &self.0
    }
}

impl<T> DerefMut for Counted<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        ACCESSES.set(ACCESSES.get() + 1);
        &mut self.0
    }
}
