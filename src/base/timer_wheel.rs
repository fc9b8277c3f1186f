// SPDX-License-Identifier: GPL-2.0

//! A list of objects with a timer each, in storage that the caller provides and can replace.
//!
//! An object keeps its position until it is removed, so the list can be walked a step at a time
//! with its lock dropped in between. The timers form a wheel: setting, cancelling and firing one
//! take constant time. A timer beyond the wheel's range fires early, and its owner must set it
//! again.

use super::time::{Duration, Instant};
use core::ops::DerefMut;

const TICK_SHIFT: u32 = 27;
/// How late a timer can fire: about 134 ms.
pub const TICK: Duration = Duration(1 << TICK_SHIFT);
const BUCKETS: u64 = 256;
const NIL: u32 = u32::MAX;

/// A position in the list.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TimerId(u32);

pub struct Entry<T> {
    item: Option<T>,
    /// The tick it is due at, if its timer is set.
    due: Option<u64>,
    /// The entry's neighbours in its bucket. In an empty entry, `next` is the next empty one.
    prev: u32,
    next: u32,
}

impl<T> Default for Entry<T> {
    fn default() -> Self {
        Self {
            item: None,
            due: None,
            prev: NIL,
            next: NIL,
        }
    }
}

pub struct TimerWheel<S> {
    entries: S,
    /// Entries at this index and above have never been used.
    used: u32,
    free: u32,
    buckets: [u32; BUCKETS as usize],
    /// The tick whose timers are being fired. No timer is set for an earlier one.
    cursor: u64,
}

impl<T, S: DerefMut<Target = [Entry<T>]>> TimerWheel<S> {
    pub fn new(entries: S, now: Instant) -> Self {
        Self {
            entries,
            used: 0,
            free: NIL,
            buckets: [NIL; BUCKETS as usize],
            cursor: now.0 >> TICK_SHIFT,
        }
    }

    /// If the wheel is full, the number of entries to pass to [`TimerWheel::grow`] before the next
    /// insertion.
    pub fn wants(&self) -> Option<usize> {
        let full = self.free == NIL && self.used as usize >= self.entries.len();
        full.then(|| self.entries.len().saturating_mul(2).max(32))
    }

    /// Moves the wheel into `entries`, which must have default values, if that is larger than its
    /// present storage. Returns whichever storage is now unused.
    pub fn grow(&mut self, mut entries: S) -> S {
        if entries.len() > self.entries.len() {
            for (old, new) in self.entries.iter_mut().zip(entries.iter_mut()) {
                core::mem::swap(old, new);
            }
            core::mem::swap(&mut self.entries, &mut entries);
        }
        entries
    }

    /// Adds `item` with no timer set. Returns it as the error if the wheel is full: see
    /// [`TimerWheel::wants`].
    pub fn insert(&mut self, item: T) -> Result<TimerId, T> {
        let at = if self.free == NIL {
            self.used
        } else {
            self.free
        };
        let Some(entry) = self.entries.get_mut(at as usize) else {
            return Err(item);
        };
        self.free = entry.next;
        self.used = self.used.max(at.saturating_add(1));
        *entry = Entry {
            item: Some(item),
            ..Entry::default()
        };
        Ok(TimerId(at))
    }

    pub fn remove(&mut self, timer: TimerId) -> Option<T> {
        self.cancel(timer.0);
        let entry = self.entries.get_mut(timer.0 as usize)?;
        let item = entry.item.take()?;
        entry.next = core::mem::replace(&mut self.free, timer.0);
        Some(item)
    }

    /// The first object at `position` or later, and the position after it.
    pub fn from(&self, position: usize) -> Option<(&T, usize)> {
        let entries = self.entries.get(position..self.used as usize)?;
        let (offset, item) = entries
            .iter()
            .enumerate()
            .find_map(|(i, e)| Some((i, e.item.as_ref()?)))?;
        Some((item, position.saturating_add(offset).saturating_add(1)))
    }

    /// Makes the timer fire no later than a tick after `at`.
    pub fn wake_by(&mut self, timer: TimerId, at: Instant) {
        let due =
            at.0.div_ceil(TICK.0)
                .max(self.cursor)
                .min(self.cursor.saturating_add(BUCKETS - 1));
        match self.entries.get(timer.0 as usize) {
            Some(Entry {
                item: Some(_),
                due: set,
                ..
            }) if set.map_or(true, |set| due < set) => self.set(timer.0, due),
            _ => {}
        }
    }

    /// Clears one timer that has expired by `now`, and returns its object.
    pub fn pop_due(&mut self, now: Instant) -> Option<&T> {
        self.catch_up(now.0 >> TICK_SHIFT);
        loop {
            let head = *self.bucket(self.cursor)?;
            if head != NIL {
                self.cancel(head);
                return self.entries.get(head as usize)?.item.as_ref();
            }
            if self.cursor >= now.0 >> TICK_SHIFT {
                return None;
            }
            self.cursor = self.cursor.saturating_add(1);
        }
    }

    /// When the next timer fires.
    pub fn next_due(&self) -> Option<Instant> {
        let is_set = |tick: &u64| self.buckets.get((tick % BUCKETS) as usize) != Some(&NIL);
        let tick = (self.cursor..self.cursor.saturating_add(BUCKETS)).find(is_set)?;
        Some(Instant(tick << TICK_SHIFT))
    }

    fn bucket(&mut self, tick: u64) -> Option<&mut u32> {
        self.buckets.get_mut((tick % BUCKETS) as usize)
    }

    /// If the cursor is a whole revolution behind `tick`, every timer has expired. Moves the cursor
    /// and all timers straight to `tick`. Stepping there instead would fire each timer early once
    /// in every revolution.
    fn catch_up(&mut self, tick: u64) {
        if tick.saturating_sub(self.cursor) < BUCKETS {
            return;
        }
        self.cursor = tick;
        for other in (1..BUCKETS).map(|ahead| tick.saturating_add(ahead)) {
            while let Some(&mut head) = self.bucket(other).filter(|head| **head != NIL) {
                self.set(head, tick);
            }
        }
    }

    fn set(&mut self, at: u32, due: u64) {
        self.cancel(at);
        let next = self
            .bucket(due)
            .map_or(NIL, |head| core::mem::replace(head, at));
        if let Some(entry) = self.entries.get_mut(next as usize) {
            entry.prev = at;
        }
        if let Some(entry) = self.entries.get_mut(at as usize) {
            (entry.due, entry.prev, entry.next) = (Some(due), NIL, next);
        }
    }

    fn cancel(&mut self, at: u32) -> Option<()> {
        let entry = self.entries.get_mut(at as usize)?;
        let (due, prev, next) = (entry.due.take()?, entry.prev, entry.next);
        if let Some(entry) = self.entries.get_mut(next as usize) {
            entry.prev = prev;
        }
        match self.entries.get_mut(prev as usize) {
            Some(entry) => entry.next = next,
            None => *self.bucket(due)? = next,
        }
        Some(())
    }
}
