// SPDX-License-Identifier: GPL-2.0

//! The table of a receive queue. A buffer that left it early would be read while the device writes.

use crate::support::storage;
use ko2iblnd::base::errno::Errno;
use ko2iblnd::base::posted::{Posted, Slot};

type Table = Posted<Vec<Slot<char>>>;

fn post(table: &mut Table, buffer: char) -> Result<u64, Errno> {
    let mut given = 0;
    table.post(buffer, |_, id| {
        given = id;
        Ok(())
    })?;
    Ok(given)
}

/// A table of three, holding `a`, `b` and `c`, and their identifiers.
fn full() -> (Table, [u64; 3]) {
    let mut table = Posted::new(storage(3));
    let ids = ['a', 'b', 'c'].map(|buffer| post(&mut table, buffer).unwrap());
    (table, ids)
}

#[test]
fn each_buffer_comes_back_once_in_any_order() {
    let (mut table, [a, b, c]) = full();
    let taken = [c, a, c, b, a, b].map(|id| table.take(id));
    assert_eq!(taken, [Some('c'), Some('a'), None, Some('b'), None, None]);
    assert!(['d', 'e', 'f']
        .into_iter()
        .all(|buffer| post(&mut table, buffer).is_ok()));
}

#[test]
fn a_stale_or_damaged_identifier_does_not_find_the_slots_next_buffer() {
    let (mut table, [a, ..]) = full();
    table.take(a).unwrap();
    let d = post(&mut table, 'd').unwrap();
    for id in (0..64).map(|bit| d ^ (1 << bit)).chain([a, 0, u64::MAX]) {
        assert_eq!(table.take(id), None, "{id:#x}");
    }
    assert_eq!(table.take(d), Some('d'));
}

#[test]
fn nothing_is_posted_without_a_slot() {
    let (mut table, _) = full();
    assert_eq!(
        table.post('d', |_, _| panic!("the device was given it")),
        Err(Errno::ENOMEM)
    );
}

#[test]
fn a_failed_post_keeps_nothing_and_costs_no_slot() {
    let (mut table, mut given) = (Posted::new(storage(1)), 0);
    let failed = table.post('a', |_, id| {
        given = id;
        Err(Errno::EINVAL)
    });
    assert_eq!(
        (failed, table.take(given), table.waiting()),
        (Err(Errno::EINVAL), None, 0)
    );
    assert!(post(&mut table, 'b').is_ok());
}

#[test]
fn a_buffer_that_a_later_one_overtakes_is_stranded_until_it_completes() {
    let (mut table, [a, b, _]) = full();
    assert_eq!((table.waiting(), table.taken()), (3, 0));
    let early = table.mark();
    table.take(b).unwrap();
    let mark = table.mark();
    assert_eq!((table.waiting(), table.taken()), (1, 1));
    assert_eq!(
        [early, mark].map(|mark| table.never_completed(mark)),
        [0, 1]
    );
    // Its completion was only waiting in another queue.
    table.take(a).unwrap();
    assert_eq!(
        (table.waiting(), table.taken(), table.never_completed(mark)),
        (1, 0, 0)
    );
}
