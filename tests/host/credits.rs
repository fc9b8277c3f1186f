// SPDX-License-Identifier: GPL-2.0

//! The credit counters, and each version's rule for NOOPs.

use ko2iblnd::proto::credits::{CreditViolation, Credits};
use ko2iblnd::proto::invariant::Invariant;
use ko2iblnd::proto::wire::Version::{self, V1, V2};

/// Depth 8 and mark 4, having spent and come to owe this many.
fn after(version: Version, spent: u16, owed: u16) -> Credits {
    let mut credits = Credits::new(version, 8, 4);
    (0..spent).for_each(|_| credits.sent(true).unwrap());
    come_to_owe(&mut credits, owed);
    credits
}

fn come_to_owe(credits: &mut Credits, owed: u16) {
    for _ in 0..owed {
        credits.received(0, true).unwrap();
        credits.owe().unwrap();
    }
}

#[test]
fn every_message_hands_back_all_that_is_owed() {
    for (credited, held) in [(true, 7), (false, 8)] {
        let mut credits = after(V2, 0, 3);
        assert_eq!(credits.to_return(), 3);
        credits.sent(credited).unwrap();
        assert_eq!((credits.held(), credits.owed()), (held, 0));
    }
}

#[test]
fn all_255_credits_fit_in_one_message() {
    let mut credits = Credits::new(V2, 255, 127);
    come_to_owe(&mut credits, 255);
    assert_eq!(credits.to_return(), 255);
}

#[test]
fn only_version_2_spends_its_last_credit_on_a_request() {
    for spent in 0..=8 {
        assert_eq!(after(V2, spent, 0).may_spend(), spent < 8);
        assert_eq!(after(V1, spent, 0).may_spend(), spent < 7);
    }
}

#[test]
fn a_peer_cannot_return_more_than_we_spent() {
    let mut credits = after(V2, 3, 0);
    let violation = CreditViolation::Overpaid {
        held: 5,
        returned: 4,
        depth: 8,
    };
    assert_eq!(credits.received(4, false), Err(violation));
    assert_eq!(credits.received(3, false), Ok(()));
    assert_eq!(credits.held(), 8);
}

#[test]
fn a_peer_cannot_spend_what_we_have_not_yet_returned() {
    let mut credits = after(V2, 0, 8);
    assert_eq!(credits.received(0, true), Err(CreditViolation::Overspent));
    assert_eq!(credits.received(0, false), Ok(()));
    credits.sent(false).unwrap();
    assert_eq!(credits.received(0, true), Ok(()));
}

#[test]
fn there_are_as_many_reserved_credits_as_the_depth() {
    let mut credits = after(V2, 0, 0);
    assert_eq!((0..20).filter(|_| credits.reserve()).count(), 8);
    credits.unreserve().unwrap();
    assert_eq!((credits.reserved(), credits.held()), (1, 8));
}

#[test]
fn a_noop_is_due_at_the_mark_which_version_1_fixes_at_7() {
    for owed in 0..=8 {
        assert_eq!(after(V2, 0, owed).noop_due(false, 0), owed >= 4);
        assert_eq!(after(V1, 0, owed).noop_due(false, 0), owed >= 7);
    }
}

#[test]
fn the_mark_stays_between_1_and_one_below_the_depth() {
    assert!(!Credits::new(V2, 8, 0).noop_due(false, 0));
    let mut credits = Credits::new(V2, 3, 200);
    come_to_owe(&mut credits, 2);
    assert!(credits.noop_due(false, 0));
}

#[test]
fn version_2_noops_are_free_and_two_at_most() {
    let broke = after(V2, 8, 0);
    assert!(!broke.noop_is_credited());
    assert_eq!(
        [0, 1, 2].map(|n| broke.noop_due(true, n)),
        [true, true, false]
    );
}

#[test]
fn version_1_gives_its_last_credit_only_to_a_noop_that_returns_some() {
    assert!(after(V1, 0, 0).noop_is_credited());
    assert!(after(V1, 6, 0).noop_due(true, 0));
    assert!(!after(V1, 7, 0).noop_due(true, 0));
    assert!(after(V1, 7, 1).noop_due(true, 0));
    assert!(!after(V1, 8, 8).noop_due(true, 0));
}

#[test]
fn a_count_that_would_leave_its_range_is_a_broken_invariant() {
    assert_eq!(after(V2, 8, 0).sent(true), Err(Invariant::CreditsHeld));
    assert_eq!(after(V2, 0, 3).owe(), Err(Invariant::CreditsOwed));
    assert_eq!(after(V2, 0, 0).unreserve(), Err(Invariant::CreditsReserved));
}
