// SPDX-License-Identifier: GPL-2.0

//! Quoting, times in print, and the pacing of log lines.

use crate::support::seconds;
use ko2iblnd::base::text::{Printable, Quoted, RateLimit};
use ko2iblnd::base::time::Duration;

#[test]
fn quoted_text_cannot_end_its_string_or_its_line() {
    assert_eq!(Quoted(r#"a"} 1 #\"#).to_string(), r#""a\"} 1 #\\""#);
    assert_eq!(Quoted("a\nb\u{85}\x7f").to_string(), r#""a?b??""#);
    assert_eq!(
        Quoted(Printable(b"\n\xff\"")).to_string(),
        r#""\\x0a\\xff\"""#
    );
}

#[test]
fn spans_print_as_seconds() {
    let duration = Duration(61_002_003_999);
    assert_eq!(format!("{duration} {duration:#}"), "61.002 61.002003");
}

#[test]
fn a_flood_gets_ten_lines_and_then_ten_a_minute_which_count_the_rest() {
    let mut rate_limit = RateLimit::default();
    let burst: Vec<_> = (0..25)
        .filter_map(|_| rate_limit.admit(seconds(100)))
        .collect();
    assert_eq!(burst, [0; 10]);
    let minute: Vec<_> = (101..=160)
        .filter_map(|at| rate_limit.admit(seconds(at)))
        .collect();
    assert_eq!(minute, [20, 5, 5, 5, 5, 5, 5, 5, 5, 5]);
    let rested = (0..25).filter_map(|_| rate_limit.admit(seconds(100_000)));
    assert_eq!(rested.count(), 10);
}
