// SPDX-License-Identifier: GPL-2.0

//! The list behind `history`.

use crate::support::storage;
use ko2iblnd::base::folding::Folding;

/// An event is its kind and its time. Gives each entry's kind, count, and first and latest time.
fn entries(kinds: &str) -> Vec<(char, u64, usize, usize)> {
    let mut list = Folding::new(storage(3));
    for (time, kind) in kinds.chars().enumerate() {
        list.push((kind, time), |old| old.0 == kind);
    }
    std::iter::successors(list.after(0), |entry| list.after(entry.number))
        .map(|entry| (entry.latest.0, entry.count, entry.first.1, entry.latest.1))
        .collect()
}

#[test]
fn repeats_take_one_place_and_push_nothing_out() {
    assert_eq!(entries(""), []);
    assert_eq!(
        entries("abbbcbb"),
        [('a', 1, 0, 0), ('c', 1, 4, 4), ('b', 5, 1, 6)]
    );
}

#[test]
fn the_entry_that_has_been_quiet_longest_goes_first() {
    assert_eq!(
        entries("abcad"),
        [('c', 1, 2, 2), ('a', 2, 0, 3), ('d', 1, 4, 4)]
    );
}
