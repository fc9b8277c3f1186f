// SPDX-License-Identifier: GPL-2.0

//! A short list of recent events in which a repeat takes the place of what it repeats.

use core::ops::DerefMut;

/// An event and its repeats.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Folded<T> {
    pub first: T,
    pub latest: T,
    pub count: u64,
    /// The place of `latest` among all events, from 1.
    pub number: u64,
}

/// Oldest first, with the vacant places before them.
pub struct Folding<S> {
    slots: S,
    events: u64,
}

impl<T: Copy, S: DerefMut<Target = [Option<Folded<T>>]>> Folding<S> {
    /// `slots` is empty.
    pub fn new(slots: S) -> Self {
        Self { slots, events: 0 }
    }

    /// Adds an event, and drops one that it `repeats` or else the oldest.
    pub fn push(&mut self, event: T, repeats: impl Fn(&T) -> bool) {
        let is_it =
            |slot: &Option<Folded<T>>| slot.as_ref().is_some_and(|old| repeats(&old.latest));
        let found = self.slots.iter().rposition(is_it);
        let later = self.slots.get_mut(found.unwrap_or(0)..).unwrap_or_default();
        later.rotate_left(later.len().min(1));
        let Some(last) = later.last_mut() else {
            return;
        };
        let old = last.filter(|_| found.is_some());
        self.events = self.events.saturating_add(1);
        *last = Some(Folded {
            first: old.map_or(event, |old| old.first),
            latest: event,
            count: old.map_or(1, |old| old.count.saturating_add(1)),
            number: self.events,
        });
    }

    /// The events so far.
    pub fn events(&self) -> u64 {
        self.events
    }

    /// The oldest entry with a higher number.
    pub fn after(&self, number: u64) -> Option<Folded<T>> {
        let is_older =
            |slot: &Option<Folded<T>>| slot.as_ref().map_or(true, |it| it.number <= number);
        *self.slots.get(self.slots.partition_point(is_older))?
    }
}
