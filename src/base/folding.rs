// SPDX-License-Identifier: GPL-2.0

//! A fixed-size list of recent events, in which repeats of an event are merged into one entry.

use core::ops::DerefMut;

/// An event and its repeats.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Folded<T> {
    pub first: T,
    pub latest: T,
    pub count: u64,
    /// The sequence number of `latest` among all events, counted from 1.
    pub number: u64,
}

/// The list. Its slots hold any empty entries first, and then the events from oldest to newest.
pub struct Folding<S> {
    slots: S,
    events: u64,
}

impl<T: Copy, S: DerefMut<Target = [Option<Folded<T>>]>> Folding<S> {
    /// Every element of `slots` must be `None`.
    pub fn new(slots: S) -> Self {
        Self { slots, events: 0 }
    }

    /// Appends an event. If `repeats` matches an existing entry, the two are merged; otherwise the
    /// oldest entry is dropped when the list is full.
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

    /// The number of events pushed so far.
    pub fn events(&self) -> u64 {
        self.events
    }

    /// The oldest entry whose sequence number is greater than `number`.
    pub fn after(&self, number: u64) -> Option<Folded<T>> {
        let is_older =
            |slot: &Option<Folded<T>>| slot.as_ref().map_or(true, |it| it.number <= number);
        *self.slots.get(self.slots.partition_point(is_older))?
    }
}
