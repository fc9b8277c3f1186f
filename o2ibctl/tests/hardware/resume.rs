// SPDX-License-Identifier: GPL-2.0

//! When the check of resuming is skipped, and when it fails.

use o2ibctl::hardware::resume::{obstacle, Reading};

#[test]
fn a_node_that_offers_no_resuming_says_why() {
    assert_eq!([obstacle("-1", false), obstacle("30", false)], [None; 2]);
    for (parameter, is_iwarp, phrase) in [
        ("0", false, "resume_timeout=-1"),
        ("", false, "too old"),
        ("-1", true, "iWARP"),
        ("0", true, "iWARP"),
    ] {
        assert!(obstacle(parameter, is_iwarp).unwrap().contains(phrase));
    }
}

#[test]
fn only_a_message_that_fails_anew_is_a_loss() {
    let reading = |holds_expired, messages_failed| Reading {
        holds_expired,
        messages_failed,
        ..Reading::default()
    };
    let before = reading(1, 5);
    assert!(before.require_no_loss(&before).is_ok());
    assert!(reading(2, 5).require_no_loss(&before).is_ok());
    let error = reading(1, 8).require_no_loss(&before).unwrap_err();
    assert_eq!(error.to_string(), "0 holds expired, and 3 messages failed");
}
