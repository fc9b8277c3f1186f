// SPDX-License-Identifier: GPL-2.0

//! A stack of idle objects, which tracks how many of them have not been needed recently.

use crate::os::alloc::BoxedSlice;
use crate::os::{reclaim, SpinLock};

const FIRST_CAPACITY: usize = 32;

/// One of two periods over which use is watched.
#[derive(Clone, Copy)]
pub(super) enum Age {
    Short,
    Long,
}

pub(super) struct Idle<T> {
    items: BoxedSlice<Option<T>>,
    len: usize,
    /// For each [`Age`], the least `len` since its last trim.
    unused: [usize; 2],
}

impl<T> Idle<T> {
    pub(super) fn new() -> Self {
        Self {
            items: BoxedSlice::empty(),
            len: 0,
            unused: [0; 2],
        }
    }

    pub(super) fn pop(&mut self) -> Option<T> {
        self.len = self.len.checked_sub(1)?;
        self.unused = self.unused.map(|unused| unused.min(self.len));
        self.items.get_mut(self.len)?.take()
    }

    fn unused(&mut self, age: Age) -> &mut usize {
        let [short, long] = &mut self.unused;
        match age {
            Age::Short => short,
            Age::Long => long,
        }
    }

    /// Adds `item`, or drops it if there are `limit` already or no memory to list it. May sleep.
    pub(super) fn keep(this: &SpinLock<Self>, item: T, limit: usize) {
        let mut spare = BoxedSlice::empty();
        loop {
            let mut guard = this.lock();
            let idle = &mut *guard;
            if spare.len() > idle.items.len() {
                core::mem::swap(&mut idle.items, &mut spare);
                let places = idle.items.iter_mut().zip(spare.iter_mut());
                places.for_each(|(new, old)| *new = old.take());
            }
            let len = idle.len;
            if len >= limit {
                return;
            }
            if let Some(place) = idle.items.get_mut(len) {
                (*place, idle.len) = (Some(item), len.saturating_add(1));
                return;
            }
            drop(guard);
            let capacity = len.saturating_mul(2).max(FIRST_CAPACITY).min(limit);
            // Use the reserves: a message cannot be finalised until this returns, and it takes only
            // a few words for each object.
            match reclaim::with_reserves(|| BoxedSlice::new(capacity)) {
                Ok(larger) => spare = larger,
                Err(_) => return,
            }
        }
    }

    /// Frees the objects that have not been needed since the last call for this `age`, except for
    /// `floor` of them. May sleep.
    pub(super) fn trim(this: &SpinLock<Self>, age: Age, floor: usize) {
        let unused = *this.lock().unused(age);
        for _ in floor..unused {
            let item = this.lock().pop();
            drop(item);
        }
        let mut idle = this.lock();
        *idle.unused(age) = idle.len;
    }
}
