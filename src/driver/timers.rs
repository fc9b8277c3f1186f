// SPDX-License-Identifier: GPL-2.0

//! A [`Roster`] that threads can share, and that grows outside its lock.

use crate::os::alloc::Slice;
use crate::os::{self, new_spinlock, pin_data, pin_init, Arc, PinInit, Result, SpinLock};
use crate::proto::roster::{Entry, Roster, Seat};
use crate::proto::time::Instant;

#[pin_data]
pub(super) struct Timers<T> {
    #[pin]
    roster: SpinLock<Roster<Slice<Entry<Arc<T>>>>>,
    /// The last index that [`Timers::nth`] found, and the position after it.
    #[pin]
    cursor: SpinLock<Option<(u32, usize)>>,
}

impl<T> Timers<T> {
    pub(super) fn new() -> impl PinInit<Self> {
        pin_init!(Self {
            roster <- new_spinlock!(Roster::new(Slice::empty(), os::now()), "ko2iblnd::roster"),
            cursor <- new_spinlock!(None, "ko2iblnd::cursor"),
        })
    }

    /// May sleep.
    pub(super) fn insert(&self, item: &Arc<T>) -> Result<Seat> {
        loop {
            let mut roster = self.roster.lock();
            let wanted = match roster.insert(item.clone()) {
                Ok(seat) => return Ok(seat),
                Err(_) => roster.wants().unwrap_or_default(),
            };
            drop(roster);
            let entries = Slice::new(wanted)?;
            let spare = self.roster.lock().grow(entries);
            drop(spare);
        }
    }

    pub(super) fn remove(&self, seat: Seat) -> Option<Arc<T>> {
        self.roster.lock().remove(seat)
    }

    pub(super) fn wake_by(&self, seat: Seat, at: Instant) {
        self.roster.lock().wake_by(seat, at);
    }

    /// Those whose timers have fired by `now`.
    pub(super) fn due(&self, now: Instant) -> impl Iterator<Item = Arc<T>> + '_ {
        core::iter::from_fn(move || self.roster.lock().pop_due(now).cloned())
    }

    pub(super) fn next_due(&self) -> Option<Instant> {
        self.roster.lock().next_due()
    }

    /// The first member at `position` or later. Moves `position` past it. Sleeps.
    pub(super) fn next(&self, position: &mut usize) -> Option<Arc<T>> {
        os::cond_resched();
        let roster = self.roster.lock();
        let (item, next) = roster.from(*position)?;
        *position = next;
        Some(item.clone())
    }

    /// Everyone who stays throughout, and some of those who come or go. Sleeps between them.
    pub(super) fn iter(&self) -> impl Iterator<Item = Arc<T>> + '_ {
        let mut position = 0;
        core::iter::from_fn(move || self.next(&mut position))
    }

    /// What `describe` makes of the member at `index`, counting only those that it accepts.
    /// Asking for each index in turn takes linear time in all.
    pub(super) fn nth<R>(&self, index: u32, describe: impl Fn(&T) -> Option<R>) -> Option<R> {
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
