// SPDX-License-Identifier: GPL-2.0

//! Waiting for free memory.

use ko2iblnd::base::shortage::Shortage;
use ko2iblnd::base::time::{Instant, Span};

fn waits<const N: usize>(shortage: &Shortage, millis: [u64; N]) -> [bool; N] {
    millis.map(|at| shortage.is_worth_waiting(Instant::PAST.after(Span::millis(at))))
}

#[test]
fn each_shortage_gets_one_second() {
    let shortage = Shortage::new();
    assert_eq!(
        waits(&shortage, [500, 1499, 1500, 5000]),
        [true, true, false, false]
    );
    shortage.end();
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
