// SPDX-License-Identifier: GPL-2.0

//! Waiting for free memory.

use ko2iblnd::base::shortage::{Shortage, RESERVED_ARRIVALS};
use ko2iblnd::base::time::{Duration, Instant};

fn at(millis: u64) -> Instant {
    Instant::PAST.after(Duration::millis(millis))
}

fn waits<const N: usize>(shortage: &Shortage, millis: [u64; N]) -> [bool; N] {
    millis.map(|millis| shortage.is_worth_waiting(at(millis)))
}

#[test]
fn each_shortage_gets_one_second() {
    let shortage = Shortage::new();
    assert_eq!(
        waits(&shortage, [500, 1499, 1500, 5000]),
        [true, true, false, false]
    );
    shortage.end(at(5000));
    assert_eq!(waits(&shortage, [5001, 6000, 6001]), [true, true, false]);
}

#[test]
fn one_whose_end_nobody_saw_does_not_shorten_the_next() {
    assert_eq!(
        waits(
            &Shortage::new(),
            [500, 1500, 10_499, 10_500, 11_499, 11_500]
        ),
        [true, false, false, true, true, false]
    );
}

#[test]
fn memory_is_short_only_for_a_second_after_reclaim_has_failed() {
    let shortage = Shortage::new();
    assert!(!shortage.is_acute(at(1)) && shortage.is_worth_reclaiming(at(1)));
    shortage.reclaim_failed(at(500));
    shortage.end(at(501));
    assert_eq!(
        [1499, 1500].map(|it| shortage.is_acute(at(it))),
        [true, false]
    );
    assert_eq!(
        [599, 600].map(|it| shortage.is_worth_reclaiming(at(it))),
        [false, true]
    );
    assert_eq!(
        [501, 502].map(|it| shortage.was_just_free(at(it))),
        [true, false]
    );
}

#[test]
fn a_flood_gets_only_so_much_of_the_reserves_until_memory_is_free() {
    let shortage = Shortage::new();
    let admitted = (0..100_000).filter(|_| shortage.admit_arrival()).count();
    assert_eq!(admitted, RESERVED_ARRIVALS as usize);
    shortage.end(at(1));
    assert!(shortage.admit_arrival());
}
