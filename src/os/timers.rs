// SPDX-License-Identifier: GPL-2.0

//! A [`TimerWheel`] that threads can share, and that grows outside its lock.

use super::alloc::BoxedSlice;
use super::{cond_resched, new_spinlock, now, pin_data, pin_init, Arc, PinInit, Result, SpinLock};
use crate::base::time::Instant;
use crate::base::timer_wheel::{Entry, TimerId, TimerWheel};

#[pin_data]
pub(crate) struct Timers<T> {
    #[pin]
    wheel: SpinLock<TimerWheel<BoxedSlice<Entry<Arc<T>>>>>,
    /// The last index that [`Timers::nth`] found, and the position after it.
    #[pin]
    cursor: SpinLock<Option<(u32, usize)>>,
}

impl<T> Timers<T> {
    pub(crate) fn new() -> impl PinInit<Self> {
        pin_init!(Self {
            wheel <- new_spinlock!(TimerWheel::new(BoxedSlice::empty(), now()), "ko2iblnd::timers"),
            cursor <- new_spinlock!(None, "ko2iblnd::cursor"),
        })
    }

    /// May sleep.
    pub(crate) fn insert(&self, item: &Arc<T>) -> Result<TimerId> {
        loop {
            let mut wheel = self.wheel.lock();
            let wanted = match wheel.insert(item.clone()) {
                Ok(timer) => return Ok(timer),
                Err(_) => wheel.wants().unwrap_or_default(),
            };
            drop(wheel);
            let entries = BoxedSlice::new(wanted)?;
            let spare = self.wheel.lock().grow(entries);
            drop(spare);
        }
    }

    pub(crate) fn remove(&self, timer: TimerId) -> Option<Arc<T>> {
        self.wheel.lock().remove(timer)
    }

    pub(crate) fn wake_by(&self, timer: TimerId, at: Instant) {
        self.wheel.lock().wake_by(timer, at);
    }

    /// The members whose timers have expired by `now`. Each timer is cleared as its member is
    /// returned.
    pub(crate) fn due(&self, now: Instant) -> impl Iterator<Item = Arc<T>> + '_ {
        core::iter::from_fn(move || self.wheel.lock().pop_due(now).cloned())
    }

    pub(crate) fn next_due(&self) -> Option<Instant> {
        self.wheel.lock().next_due()
    }

    /// The first member at `position` or later. Moves `position` past it. Sleeps.
    pub(crate) fn next(&self, position: &mut usize) -> Option<Arc<T>> {
        cond_resched();
        let wheel = self.wheel.lock();
        let (item, next) = wheel.from(*position)?;
        *position = next;
        Some(item.clone())
    }

    /// Iterates over every member that is present throughout, and perhaps some that are added or
    /// removed meanwhile. May sleep between members.
    pub(crate) fn iter(&self) -> impl Iterator<Item = Arc<T>> + '_ {
        let mut position = 0;
        core::iter::from_fn(move || self.next(&mut position))
    }

    /// The result of `describe` for the member at `index`, counting only members for which it
    /// returns `Some`. Asking for each index in order takes linear time in all.
    pub(crate) fn nth<R>(&self, index: u32, describe: impl Fn(&T) -> Option<R>) -> Option<R> {
        let cursor = *self.cursor.lock();
        let (mut position, skip) = match cursor {
            Some((last, position)) if last.checked_add(1) == Some(index) => (position, 0),
            _ => (0, index as usize),
        };
        let members = core::iter::from_fn(|| self.next(&mut position));
        let found = members.filter_map(|item| describe(&item)).nth(skip)?;
        *self.cursor.lock() = Some((index, position));
        Some(found)
    }
}
