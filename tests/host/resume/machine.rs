// SPDX-License-Identifier: GPL-2.0

//! Node A's record of one session with B. Every break is at time zero.

use crate::support::{agreement, seconds, A, B};
use ko2iblnd::base::errno::Errno;
use ko2iblnd::base::time::{Duration, Instant};
use ko2iblnd::proto::channel::{Unresumable, Violation};
use ko2iblnd::proto::conn::Stopped;
use ko2iblnd::proto::handshake::{Redial, Refusal};
use ko2iblnd::proto::nid::{Endpoint, Incarnation};
use ko2iblnd::proto::phase::Phase;
use ko2iblnd::proto::phase::Side::{self, Accepted, Dialled};
use ko2iblnd::proto::reason::Reason;
use ko2iblnd::proto::resume::{Action, Config, Ending, Resume, Verdict};
use ko2iblnd::proto::wire::{Position, Token, Version};

const BREAK: Reason = Reason::Completion(12);
const UNANSWERED: Reason = Reason::HandshakeTimeout(Phase::Connecting);
const ZERO: Instant = Instant(0);
const CONFIG: Config = Config {
    limit: Duration::secs(20),
    has_other_route: false,
    wanted: false,
    crowded: false,
    last_heard: Instant::PAST,
    incarnation: None,
};
const BUSY: Stopped = Stopped {
    position: position(0),
    deadline: None,
    has_transfers: true,
    messages: 3,
};
const IDLE: Stopped = Stopped {
    has_transfers: false,
    messages: 0,
    ..BUSY
};

const fn position(epoch: u16) -> Position {
    Position {
        epoch,
        granted: 5,
        received: 77,
    }
}

fn millis(n: u64) -> Instant {
    ZERO.after(Duration::millis(n))
}

fn rejected(refusal: Refusal) -> Reason {
    Reason::Rejected(refusal.reject(None))
}

fn open(side: Side) -> Resume {
    Resume::new(Token(9), agreement(Version::V2, 8), side)
}

fn held(side: Side, stopped: Stopped) -> Resume {
    let mut session = open(side);
    session.handle_close(BREAK, true, ZERO);
    session.handle_stopped(Some(stopped));
    session
}

fn dial(session: &mut Resume, config: &Config, now: Instant) -> Redial {
    match session.poll(config, now) {
        Some(Action::Dial(redial)) => redial,
        other => panic!("{other:?}"),
    }
}

/// One that a connection has claimed with epoch 1.
fn claimed(side: Side) -> Resume {
    let mut session = held(side, BUSY);
    if side == Dialled {
        dial(&mut session, &CONFIG, ZERO);
    }
    assert_eq!(session.claim(side, 1), Some(position(1)));
    session
}

fn resumed(side: Side) -> Resume {
    let mut session = claimed(side);
    assert_eq!(session.handle_established(), Some(ZERO));
    session
}

fn ask(session: &mut Resume, epoch: u16) -> Verdict {
    session.handle_request(B, position(epoch), ZERO)
}

fn end(ending: Ending) -> Option<Action> {
    Some(Action::End(BREAK, ending))
}

#[test]
fn only_a_break_of_a_resumable_session_begins_a_hold() {
    for (reason, resumable, holds) in [
        (BREAK, true, true),
        (Reason::Completion(5), true, true),
        (Reason::QueueError(1), true, true),
        (Reason::PeerClosed, true, true),
        (BREAK, false, false),
        (Reason::Completion(10), true, false),
        (Reason::Completion(13), true, false),
        (Reason::QueueError(0), true, false),
        (Reason::Goodbye(0), true, false),
        (Reason::Requested, true, false),
        (Reason::Shutdown, true, false),
        (Reason::DeviceGone, true, false),
        (Reason::PeerRestarted, true, false),
        (Reason::Protocol(Violation::Unnumbered), true, false),
    ] {
        let mut session = open(Dialled);
        session.handle_close(reason, resumable, ZERO);
        let state = (session.is_stopping(), session.has_ended());
        assert_eq!(state, (holds, !holds), "{reason:?}");
        assert_eq!(session.broke_at(), holds.then_some(ZERO));
        assert_eq!(session.failed_hold(), None);
    }
}

#[test]
fn no_count_is_given_before_the_queue_pair_has_stopped() {
    for side in [Dialled, Accepted] {
        let mut session = open(side);
        session.handle_close(BREAK, true, ZERO);
        assert_eq!(ask(&mut session, 1), Verdict::NotYet);
        assert_eq!(session.poll(&CONFIG, ZERO), None);
        assert_eq!([0, 1].map(|it| session.claim(side, it)), [None; 2]);
        session.handle_stopped(Some(BUSY));
        assert_eq!((session.is_held(), session.messages()), (true, 3));
    }
}

#[test]
fn a_session_that_cannot_be_stopped_cleanly_or_has_ended_meanwhile_is_not_held() {
    for (ended, stopped) in [(false, None), (true, Some(BUSY))] {
        let mut session = open(Dialled);
        session.handle_close(BREAK, true, ZERO);
        if ended {
            session.end(Ending::Closed(Reason::Requested));
        }
        session.handle_stopped(stopped);
        assert!(session.has_ended() && !session.is_held());
        assert_eq!((session.broke_at(), session.messages()), (None, 0));
    }
}

#[test]
fn the_initiator_makes_one_attempt_at_a_time_with_rising_epochs_and_backs_off() {
    let (mut session, mut attempts) = (held(Dialled, BUSY), Vec::new());
    for epoch in 1..=10 {
        let now = session.poll_timeout(&CONFIG).unwrap();
        let redial = dial(&mut session, &CONFIG, now);
        assert_eq!((redial.token, redial.ours), (Token(9), position(epoch)));
        assert_eq!(session.poll(&CONFIG, seconds(19)), None);
        attempts.push((now.0 / 1_000_000, redial.patience.as_secs()));
        session.handle_failed_attempt(rejected(Refusal::NotYet));
        assert_eq!(session.poll(&CONFIG, now), None);
    }
    let quick = [0, 125, 375, 875, 1875, 2875, 3875, 4875].map(|at| (at, 1));
    assert_eq!(attempts, [&quick[..], &[(5875, 3), (6875, 3)]].concat());
}

#[test]
fn an_idle_session_dials_only_once_it_is_wanted_or_asked_for() {
    let mut session = held(Dialled, IDLE);
    assert_eq!(session.poll(&CONFIG, ZERO), None);
    assert_eq!(session.poll_timeout(&CONFIG), Some(seconds(20)));
    assert_eq!(ask(&mut session, 0), Verdict::NotYet);
    assert_eq!(dial(&mut session, &CONFIG, ZERO).ours.epoch, 1);
    let wanted = Config {
        wanted: true,
        ..CONFIG
    };
    assert_eq!(dial(&mut held(Dialled, IDLE), &wanted, ZERO).ours.epoch, 1);
}

#[test]
fn the_other_side_dials_with_the_last_epoch_that_it_accepted_and_never_claims_so() {
    let mut session = resumed(Accepted);
    session.handle_close(BREAK, true, ZERO);
    session.handle_stopped(Some(BUSY));
    assert_eq!(dial(&mut session, &CONFIG, ZERO).ours, position(1));
    assert_eq!(session.claim(Dialled, 1), None);
}

#[test]
fn a_request_is_judged_by_its_epoch_and_by_where_the_session_is() {
    use Verdict::{Break, NotYet};
    let accept = Verdict::Accept(agreement(Version::V2, 8));
    let held_again = |side| {
        let mut session = resumed(side);
        session.handle_close(BREAK, true, ZERO);
        session.handle_stopped(Some(BUSY));
        session
    };
    let verdicts =
        |make: &dyn Fn(Side) -> Resume, side| [0, 1, 2].map(|it| ask(&mut make(side), it));
    assert_eq!(verdicts(&open, Accepted), [NotYet, Break, Break]);
    assert_eq!(verdicts(&claimed, Accepted), [NotYet, NotYet, Break]);
    assert_eq!(verdicts(&resumed, Accepted), [NotYet, NotYet, Break]);
    assert_eq!(verdicts(&held_again, Accepted), [NotYet, NotYet, accept]);
    assert_eq!(verdicts(&open, Dialled), [Break; 3]);
    assert_eq!(verdicts(&claimed, Dialled), [NotYet, Break, Break]);
    assert_eq!(verdicts(&resumed, Dialled), [NotYet, Break, Break]);
    assert_eq!(verdicts(&held_again, Dialled), [NotYet; 3]);
}

#[test]
fn a_request_from_another_node_or_incarnation_or_after_the_end_is_unknown() {
    let restarted = Endpoint {
        stamp: Incarnation(1),
        ..B
    };
    let mut session = held(Accepted, BUSY);
    for peer in [restarted, Endpoint { nid: A.nid, ..B }] {
        let verdict = session.handle_request(peer, position(1), ZERO);
        assert_eq!((verdict, session.is_held()), (Verdict::Unknown, true));
    }
    session.end(Ending::Expired);
    assert_eq!(ask(&mut session, 1), Verdict::Unknown);
    assert_eq!(session.claim(Accepted, 1), None);
}

#[test]
fn only_one_connection_claims_a_session_and_only_with_a_current_epoch() {
    assert_eq!(claimed(Accepted).claim(Accepted, 2), None);
    assert_eq!(held(Accepted, BUSY).claim(Accepted, 0), None);
    let mut session = held(Dialled, BUSY);
    dial(&mut session, &CONFIG, ZERO);
    session.handle_failed_attempt(UNANSWERED);
    dial(&mut session, &CONFIG, seconds(1));
    assert_eq!(session.claim(Dialled, 1), None);
    assert_eq!(session.claim(Accepted, 3), None);
    assert_eq!(session.claim(Dialled, 2), Some(position(2)));
}

#[test]
fn a_resumed_session_has_no_hold_and_a_later_break_gets_a_whole_one() {
    let mut session = resumed(Dialled);
    assert!(session.is_open());
    assert_eq!(session.poll_timeout(&CONFIG), None);
    session.handle_close(BREAK, true, seconds(15));
    assert_eq!(session.poll_timeout(&CONFIG), Some(seconds(35)));
}

#[test]
fn a_break_after_the_claim_goes_on_with_the_same_hold() {
    let mut session = claimed(Dialled);
    session.handle_close(Reason::PeerClosed, false, seconds(15));
    session.handle_stopped(Some(BUSY));
    assert_eq!(dial(&mut session, &CONFIG, seconds(15)).ours.epoch, 2);
    assert_eq!(session.poll(&CONFIG, seconds(20)), end(Ending::Expired));
}

#[test]
fn a_failed_rewind_or_the_end_of_the_hold_ends_a_claimed_session() {
    let (mut session, gap) = (claimed(Accepted), Reason::NotResumed(Unresumable::Gap(1)));
    session.handle_close(gap, false, seconds(1));
    assert_eq!(session.failed_hold(), Some((ZERO, Ending::Closed(gap))));

    let mut session = claimed(Accepted);
    assert_eq!(session.poll(&CONFIG, seconds(20)), end(Ending::Expired));
    assert_eq!(session.handle_established(), None);
    session.handle_close(BREAK, true, seconds(20));
    assert_eq!(session.failed_hold(), Some((ZERO, Ending::Expired)));
}

#[test]
fn only_a_hold_that_nothing_has_waited_for_was_idle() {
    assert!(!held(Dialled, BUSY).was_idle());
    let mut session = held(Dialled, IDLE);
    assert!(session.was_idle());
    let wanted = Config {
        wanted: true,
        ..CONFIG
    };
    dial(&mut session, &wanted, seconds(1));
    assert!(!session.was_idle());
}

#[test]
fn a_hold_ends_at_its_limit_at_a_deadline_or_within_a_second_if_there_is_another_route() {
    for (deadline, has_other_route, expiry) in [
        (None, false, seconds(20)),
        (Some(seconds(30)), false, seconds(20)),
        (Some(seconds(7)), false, seconds(7)),
        (None, true, millis(850)),
    ] {
        let mut session = held(Dialled, Stopped { deadline, ..IDLE });
        let config = Config {
            has_other_route,
            ..CONFIG
        };
        assert_eq!(session.poll_timeout(&config), Some(expiry));
        assert_eq!(session.poll(&config, Instant(expiry.0 - 1)), None);
        assert_eq!(session.poll(&config, expiry), end(Ending::Expired));
        assert_eq!(session.poll(&config, expiry), None);
        assert_eq!(session.poll_timeout(&config), None);
    }
}

#[test]
fn a_refusal_or_a_missing_listener_ends_the_hold_but_silence_or_a_race_does_not() {
    for (reason, ends) in [
        (rejected(Refusal::Stale), true),
        (Reason::NoListener { port: 987 }, true),
        (Reason::BadAccept(Refusal::Stale), true),
        (Reason::DeviceGone, true),
        (rejected(Refusal::NotYet), false),
        (rejected(Refusal::Limit("max_handshakes")), false),
        (Reason::AddrError(Errno::ETIMEDOUT), false),
        (Reason::Local("dial", Errno::ENOMEM), false),
        (UNANSWERED, false),
    ] {
        let mut session = held(Dialled, BUSY);
        dial(&mut session, &CONFIG, ZERO);
        session.handle_failed_attempt(reason);
        let expected = end(Ending::Closed(reason)).filter(|_| ends);
        assert_eq!(session.poll(&CONFIG, ZERO), expected, "{reason:?}");
    }
}

#[test]
fn a_connection_to_a_new_incarnation_ends_the_hold() {
    let with = |stamp| Config {
        incarnation: Some(stamp),
        ..CONFIG
    };
    let mut session = held(Dialled, IDLE);
    assert_eq!(session.poll(&with(B.stamp), ZERO), None);
    let restarted = end(Ending::Closed(Reason::PeerRestarted));
    assert_eq!(session.poll(&with(Incarnation(1)), ZERO), restarted);
}

#[test]
fn too_many_held_messages_end_a_hold_only_if_its_peer_is_silent_while_others_answer() {
    for (crowded, last_heard, failure, ends) in [
        (true, millis(1), UNANSWERED, true),
        (false, millis(1), UNANSWERED, false),
        (true, ZERO, UNANSWERED, false),
        (true, millis(1), rejected(Refusal::NotYet), false),
    ] {
        let config = Config {
            crowded,
            last_heard,
            ..CONFIG
        };
        let (mut session, now) = (held(Dialled, BUSY), millis(2));
        dial(&mut session, &config, now);
        assert_eq!(session.poll(&config, now), None);
        session.handle_failed_attempt(failure);
        let expected = end(Ending::Crowded).filter(|_| ends);
        assert_eq!(session.poll(&config, now), expected);
    }
}

#[test]
fn a_session_ends_rather_than_use_an_epoch_twice() {
    let mut session = held(Dialled, BUSY);
    for epoch in 1..=u16::MAX {
        assert_eq!(dial(&mut session, &CONFIG, ZERO).ours.epoch, epoch);
        session.handle_failed_attempt(UNANSWERED);
        ask(&mut session, 0);
    }
    assert_eq!(session.poll(&CONFIG, ZERO), end(Ending::Expired));
}

#[test]
fn only_a_hold_that_found_no_driver_suggests_a_dead_peer() {
    let endings = [
        Ending::Expired,
        Ending::Crowded,
        Ending::Closed(Reason::NoListener { port: 987 }),
        Ending::Closed(rejected(Refusal::Stale)),
        Ending::Closed(Reason::Requested),
    ];
    assert_eq!(
        endings.map(Ending::is_lost),
        [true, true, true, false, false]
    );
}
