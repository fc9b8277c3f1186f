// SPDX-License-Identifier: GPL-2.0

//! Rounds of attempts, and the back-off between them.

use crate::support::seconds;
use ko2iblnd::base::time::{Duration, Instant};
use ko2iblnd::proto::dial::{
    accept_timeout, connect_timeout, resolve_timeout, waiting_timeout, Dialler, Need,
};
use ko2iblnd::proto::handshake::{Offer, Reaction};

const DEMAND: Option<Need> = Some(Need::Demand);

/// The pauses, in milliseconds, after each of a run of failures.
fn pauses(need: Need, random: u32) -> Vec<u64> {
    let (mut dialler, mut now) = (Dialler::default(), seconds(1));
    let mut pause = || {
        assert!(dialler.next(Some(need), 1, 8, now).is_some());
        assert!(dialler.failed(Reaction::GiveUp, now, random));
        let due = dialler.due(Some(need)).unwrap();
        assert_eq!(dialler.next(Some(need), 1, 8, Instant(due.0 - 1)), None);
        let failed_at = std::mem::replace(&mut now, due);
        due.since(failed_at).0 / 1_000_000
    };
    (0..100).map(|_| pause()).collect()
}

/// Has failed many times, the last at 100 s.
fn weary() -> Dialler {
    let mut dialler = Dialler::default();
    for round in 1..=10 {
        dialler.next(DEMAND, 1, 8, seconds(10 * round)).unwrap();
        dialler.failed(Reaction::GiveUp, seconds(10 * round), 0);
    }
    dialler
}

#[test]
fn pauses_double_up_to_a_cap_that_is_short_when_a_message_waits() {
    let (demand, background) = (pauses(Need::Demand, 0), pauses(Need::Background, 0));
    assert_eq!(demand[..4], [0, 62, 125, 250]);
    assert_eq!(demand[4..], [500; 96]);
    assert_eq!(
        background[..9],
        [0, 62, 125, 250, 500, 1000, 2000, 4000, 8000]
    );
    assert_eq!(background[9..], [15_000; 91]);
}

#[test]
fn jitter_fills_the_second_half_of_a_pause() {
    assert_eq!(pauses(Need::Demand, u32::MAX)[99], 999);
    assert_eq!(pauses(Need::Background, u32::MAX)[99] / 100, 299);
}

#[test]
fn a_round_opens_conns_per_peer_and_does_not_replace_them() {
    let (mut dialler, now) = (Dialler::default(), seconds(1));
    assert_eq!(dialler.next(None, 4, 32, now), None);
    let offers: Vec<_> = std::iter::from_fn(|| dialler.next(DEMAND, 4, 32, now)).collect();
    assert_eq!(offers, [Offer::new(32); 4]);
    (0..3).for_each(|_| dialler.succeeded());
    assert!(dialler.is_busy());
    dialler.failed(Reaction::GiveUp, now, 0);
    assert_eq!((dialler.is_busy(), dialler.due(None)), (false, None));
}

#[test]
fn waiting_messages_fail_only_with_the_last_attempt() {
    let (mut dialler, now) = (Dialler::default(), seconds(1));
    while dialler.next(DEMAND, 3, 8, now).is_some() {}
    let verdicts = [(); 3].map(|()| dialler.failed(Reaction::GiveUp, now, 0));
    assert_eq!((verdicts, dialler.failures()), ([false, false, true], 1));
}

#[test]
fn a_lower_offer_goes_at_once_and_a_retry_is_paced() {
    let (mut dialler, now, lower) = (weary(), seconds(200), Offer::new(8));
    dialler.next(DEMAND, 1, 32, now).unwrap();
    assert!(!dialler.failed(Reaction::Lower(lower), now, 0));
    assert_eq!(dialler.next(DEMAND, 1, 32, now), Some(lower));
    assert!(!dialler.failed(Reaction::Retry(lower), now, 0));
    assert_eq!(dialler.next(DEMAND, 1, 32, now), None);
    assert_eq!(dialler.next(None, 1, 32, seconds(201)), None);
    assert_eq!(dialler.next(DEMAND, 1, 32, seconds(201)), Some(lower));
}

#[test]
fn what_was_learned_is_forgotten_with_the_peer() {
    let endings: [fn(&mut Dialler); 2] = [
        |dialler| assert!(dialler.failed(Reaction::GiveUp, seconds(1), 0)),
        |dialler| {
            dialler.succeeded();
            dialler.lost(Duration::secs(60), true, seconds(1), 0);
        },
    ];
    for end in endings {
        let mut dialler = Dialler::default();
        dialler.next(DEMAND, 1, 32, seconds(1)).unwrap();
        dialler.failed(Reaction::Lower(Offer::new(8)), seconds(1), 0);
        dialler.next(DEMAND, 1, 32, seconds(1)).unwrap();
        end(&mut dialler);
        assert_eq!(
            dialler.next(DEMAND, 1, 32, seconds(9)),
            Some(Offer::new(32))
        );
    }
}

#[test]
fn only_a_connection_that_fails_young_keeps_the_back_off() {
    for (lived, in_error, at_once) in [(60, true, true), (0, false, true), (0, true, false)] {
        let (mut dialler, now) = (weary(), seconds(200));
        dialler.lost(Duration::secs(lived), in_error, now, 0);
        assert_eq!(dialler.next(DEMAND, 1, 8, now).is_some(), at_once);
    }
}

#[test]
fn a_handshake_outlasts_the_c_drivers_and_infinibands_first_resend() {
    let limits = |timeout| {
        [connect_timeout, accept_timeout, waiting_timeout]
            .map(|of| of(Duration::secs(timeout)).as_secs())
    };
    assert_eq!((limits(50), limits(16)), ([25, 50, 35], [20, 20, 30]));
    let resolving =
        [None, Some(1), Some(16), Some(600)].map(|it| resolve_timeout(it.map(Duration::secs)));
    assert_eq!(resolving.map(Duration::as_secs), [5, 5, 16, 20]);
}
