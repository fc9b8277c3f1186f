// SPDX-License-Identifier: GPL-2.0

//! The judgement of the RNR timer, from the driver's `connections`.

use anyhow::Result;
use o2ibctl::hardware::progress::Skip;
use o2ibctl::hardware::{debugfs, rnr};

/// Judges the accepted ones among connections that have these further fields.
fn judge(entries: &[&str]) -> Result<String> {
    let usual = "id: 1, peer: 10.0.0.2@o2ib, messages_received: 0, late_sends: 0";
    let entries = entries.iter().map(|it| format!("{{{usual}, {it}}}"));
    let text = format!("connections: [{}]", entries.collect::<Vec<_>>().join(","));
    rnr::judge(&debugfs::parse("connections", &text).unwrap(), "accepted")
}

const GOOD: &str = "side: accepted, state: established, rnr_timer: 12";
const LONG: &str = "side: accepted, state: established, rnr_timer: 0";
const NULL: &str = "side: accepted, state: established, rnr_timer: null";
const MISSING: &str = "side: accepted, state: established";
const DIALLED: &str = "side: dialled, state: established, rnr_timer: 0";
const CLOSING: &str = "side: accepted, state: closing, rnr_timer: 0";

#[test]
fn the_short_timer_passes() {
    let note = judge(&[GOOD, DIALLED, CLOSING]).unwrap();
    assert_eq!(note, "0.64 ms (code 12)");
}

#[test]
fn one_long_timer_fails() {
    let error = judge(&[GOOD, NULL, LONG]).unwrap_err();
    assert!(!error.is::<Skip>());
    assert!(error
        .to_string()
        .starts_with("655.36 ms (code 0), not 0.64"));
}

#[test]
fn a_timer_that_is_not_shown_is_skipped() {
    for (entries, phrase) in [
        (&[NULL][..], "private receive queue"),
        (&[MISSING], "does not say"),
        (&[GOOD, NULL], "does not say"),
        (&[DIALLED, CLOSING], "no accepted connection"),
    ] {
        let Skip(reason) = judge(entries).unwrap_err().downcast().unwrap();
        assert!(reason.contains(phrase), "{reason}");
    }
}

#[test]
fn codes_have_the_times_that_infiniband_gives_them() {
    let times = [1, 2, 3, 13, 31, 0].map(|code| rnr::milliseconds(code).unwrap());
    assert_eq!(times, [0.01, 0.02, 0.03, 0.96, 491.52, 655.36]);
    assert_eq!(rnr::milliseconds(32), None);
}
