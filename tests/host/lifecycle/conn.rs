// SPDX-License-Identifier: GPL-2.0

//! Events and errors in every phase, deadlines, and what a closed connection leaves.

use super::*;
use ko2iblnd::base::queues::PostError;
use ko2iblnd::proto::conn::{Call, DisconnectAction};
use ko2iblnd::proto::invariant::Invariant;
use ko2iblnd::proto::phase::Side;
use ko2iblnd::proto::wire::{Position, Reject, Why};

const PHASES: [Phase; 6] = [
    Phase::ResolvingAddress,
    Phase::ResolvingRoute,
    Phase::Connecting,
    Phase::Accepting,
    Phase::Established,
    Phase::Closing,
];

/// A send queue that completes nothing.
#[derive(Default)]
pub(super) struct Wire {
    pub(super) sent: Vec<Outgoing>,
    pub(super) tags: Vec<Tag>,
    is_full: bool,
}

impl Transmit<Letter> for Wire {
    fn send(
        &mut self,
        tag: Tag,
        _: Envelope<'_>,
        what: Outgoing,
        _: Option<&mut Letter>,
    ) -> Result<(), PostError> {
        if self.is_full {
            return Err(PostError::Full);
        }
        self.sent.push(what);
        self.tags.push(tag);
        Ok(())
    }

    fn rdma(&mut self, _: Tag, _: &mut Letter) -> Result<Moved, PostError> {
        panic!("a letter has nothing to write")
    }

    fn invalidate(&mut self, _: Tag, _: &mut Letter) -> Result<bool, PostError> {
        panic!("a letter has no key")
    }
}

impl Rig {
    /// Sends `count` messages on connection 0, and gives all that then leaves.
    fn post_queued(&mut self, count: usize) -> Vec<Outgoing> {
        let (clock, mut wire) = (self.clock(), Wire::default());
        let session = self.conns[0].open().unwrap();
        (0..count).for_each(|_| session.send(&mut wire, Box::default(), clock));
        session.post_queued(&mut wire, clock).unwrap();
        wire.sent
    }

    fn check(&mut self, now: Instant, keepalive: Option<Duration>) -> Result<Instant, Reason> {
        self.now = now;
        let clock = self.clock();
        self.conns[0].handle_timeout(clock, keepalive)
    }
}

/// What an event leads to in each of [`PHASES`], as a letter.
fn actions(code: u32) -> String {
    let action = |phase| match Rig::in_phase(phase).hear(0, Event::from_code(code)) {
        None => '.',
        Some(Action::ResolveRoute) => 'R',
        Some(Action::Connect(_) | Action::Reconnect(_)) => 'C',
        Some(Action::Establish(_) | Action::Resume(..) | Action::Resumed) => 'E',
        Some(Action::Poll) => 'P',
        Some(Action::Close(_)) => 'X',
        Some(Action::WakeReaper) => 'w',
    };
    PHASES.map(action).iter().collect()
}

#[test]
fn every_event_has_a_result_in_every_phase() {
    // In the order of `enum rdma_cm_event_type`.
    let table = [
        ("ADDR_RESOLVED", "R....w"),
        ("ADDR_ERROR", "XXXX.w"),
        ("ROUTE_RESOLVED", ".C...w"),
        ("ROUTE_ERROR", "XXXX.w"),
        ("CONNECT_REQUEST", ".....w"),
        ("CONNECT_RESPONSE", ".....w"),
        ("CONNECT_ERROR", "XXXXXw"),
        ("UNREACHABLE", "XXXXPw"),
        ("REJECTED", "XXXXXw"),
        ("ESTABLISHED", "..EE.w"),
        ("DISCONNECTED", "XXXXPw"),
        ("DEVICE_REMOVAL", "XXXXXw"),
        ("MULTICAST_JOIN", ".....w"),
        ("MULTICAST_ERROR", ".....w"),
        ("ADDR_CHANGE", ".....w"),
        ("TIMEWAIT_EXIT", ".....w"),
    ];
    for (code, (name, expected)) in (0..).zip(table) {
        assert_eq!(actions(code), expected, "{name}");
    }
}

#[test]
fn events_of_later_kernels_are_ignored() {
    for code in (16..64).chain([u32::MAX]) {
        assert_eq!(actions(code), ".....w");
    }
}

#[test]
fn bad_news_is_given_its_own_reason() {
    for (what, reason) in [
        (Event::AddrError, Reason::AddrError(Errno::EIO)),
        (Event::RouteError, Reason::RouteError(Errno::EIO)),
        (Event::ConnectError, Reason::ConnectError(Errno::EIO)),
        (Event::Unreachable, Reason::Unreachable(Errno::EIO)),
        (Event::Disconnected, Reason::PeerClosed),
        (Event::DeviceRemoval, Reason::DeviceGone),
    ] {
        assert_eq!(
            Rig::in_phase(Phase::Connecting).hear(0, what),
            Some(Action::Close(reason))
        );
    }
}

#[test]
fn a_reject_is_read_by_a_dialler_and_is_a_plain_close_to_an_acceptor() {
    let reject = Reject {
        version: Version::V1,
        why: Why::FATAL,
        detail: None,
    };
    for (rejection, data, reason) in [
        (
            Rejection::NoListener,
            &[][..],
            Reason::NoListener { port: 987 },
        ),
        (Rejection::StaleConnection, &[], Reason::StaleConnection),
        (
            Rejection::Consumer,
            &reject.encode(),
            Reason::Rejected(reject),
        ),
        (
            Rejection::Consumer,
            b"something else",
            Reason::ForeignReject(-5),
        ),
        (
            Rejection::Other,
            &reject.encode(),
            Reason::ForeignReject(-5),
        ),
    ] {
        let event = CmEvent {
            rejection,
            ..event(Event::Rejected, data)
        };
        let hear = |phase| Rig::in_phase(phase).conns[0].handle_cm(&event, &ENDS, seconds(0));
        assert_eq!(hear(Phase::Connecting), Some(Action::Close(reason)));
        assert_eq!(
            hear(Phase::Accepting),
            Some(Action::Close(Reason::PeerClosed))
        );
    }
}

#[test]
fn a_bad_acceptance_closes_a_connection_that_the_peer_thinks_it_has() {
    let mut rig = Rig::in_phase(Phase::Connecting);
    let action = rig.conns[0].handle_cm(&event(Event::Established, &[]), &ENDS, rig.now);
    let Some(Action::Close(reason @ Reason::BadAccept(_))) = action else {
        panic!("{action:?}");
    };
    rig.close(0, reason);
    assert_eq!(
        rig.conns[0].disconnect_action(true),
        DisconnectAction::Disconnect
    );
}

#[test]
fn a_failed_call_blames_this_node_only_for_its_own_shortages() {
    for (call, errno, cause) in [
        (Call::ResolveAddress, Errno::ENOMEM, "local_error"),
        (Call::ResolveAddress, Errno::EADDRINUSE, "local_error"),
        (Call::ResolveAddress, Errno::ENODEV, "unresolved"),
        (Call::ResolveRoute, Errno::ENOMEM, "local_error"),
        (Call::ResolveRoute, Errno::EINVAL, "unresolved"),
        (Call::Connect, Errno::ECONNREFUSED, "no_listener"),
        (Call::Connect, Errno::EHOSTUNREACH, "unreachable"),
        (Call::Connect, Errno::ENOMEM, "local_error"),
    ] {
        assert_eq!(call.failed(errno, 987).cause(), cause, "{call:?}, {errno}");
    }
}

#[test]
fn each_phase_of_the_handshake_has_its_own_deadline() {
    for (phase, millis) in PHASES.into_iter().zip([125_000, 125_000, 25_000, 50_000]) {
        let (mut rig, due) = (Rig::in_phase(phase), Instant(millis * 1_000_000));
        assert_eq!(rig.check(Instant(due.0 - 1), None), Ok(due));
        assert_eq!(rig.check(due, None), Err(Reason::HandshakeTimeout(phase)));
    }
    let mut rig = Rig::in_phase(Phase::ResolvingRoute);
    rig.now = seconds(5);
    rig.hear(0, Event::RouteResolved);
    assert_eq!(rig.check(seconds(5), None), Ok(seconds(30)));
}

#[test]
fn an_acceptance_is_never_given_up_once_the_dialler_has_sent_a_message() {
    let mut rig = Rig::in_phase(Phase::Accepting);
    rig.conns[0].handle_early_message();
    assert_eq!(rig.check(seconds(3600), None), Ok(seconds(3650)));
}

#[test]
fn an_idle_connection_is_looked_at_before_any_new_message_can_be_overdue() {
    let mut rig = Rig::in_phase(Phase::Established);
    assert_eq!(rig.check(seconds(7), None), Ok(seconds(57)));
    assert_eq!(
        rig.check(seconds(7), Some(Duration::secs(10))),
        Ok(seconds(10))
    );
    assert_eq!(rig.post_queued(0), []);
    assert_eq!(
        rig.check(seconds(10), Some(Duration::secs(10))),
        Ok(seconds(20))
    );
    assert_eq!(rig.post_queued(0), [Outgoing::Noop(None)]);
}

#[test]
fn a_queued_message_has_a_deadline_too() {
    let mut rig = Rig::in_phase(Phase::Established);
    rig.now = seconds(3);
    let (clock, mut wire) = (
        rig.clock(),
        Wire {
            is_full: true,
            ..Wire::default()
        },
    );
    let session = rig.conns[0].open().unwrap();
    session.send(&mut wire, Box::default(), clock);
    assert!(session.has_queued());
    assert_eq!(rig.check(seconds(52), None), Ok(seconds(53)));
    let reason = Reason::TimedOut {
        role: Some(Role::Immediate),
        wait: Wait::SendQueue,
        waited: TIMEOUT,
    };
    assert_eq!(rig.check(seconds(53), None), Err(reason));
}

#[test]
fn a_close_fails_what_was_queued_along_with_what_was_posted() {
    let overdue = Reason::TimedOut {
        role: None,
        wait: Wait::Completion,
        waited: TIMEOUT,
    };
    for (reason, health) in [
        (overdue, Health::RemoteDropped),
        (Reason::Requested, Health::RemoteDropped),
        (Reason::DeviceGone, Health::LocalDropped),
    ] {
        let mut rig = Rig::in_phase(Phase::Established);
        assert_eq!(rig.post_queued(9).len(), 8);
        assert!(rig.conns[0].detach_session().is_none(), "it is in use");
        rig.close(0, reason);
        assert!(rig.conns[0].open().is_none());
        let detached = rig.conns[0].detach_session().unwrap();
        let healths: Vec<_> = outcomes(detached.abort())
            .iter()
            .map(|it| it.unwrap_err().1)
            .collect();
        assert_eq!(healths, [health; 9]);
        assert_eq!(
            rig.conns[0].too_late(Role::PutSource),
            Failure(Errno::ECONNABORTED, health)
        );
    }
}

#[test]
fn the_first_reason_for_closing_stands() {
    let mut rig = Rig::in_phase(Phase::Established);
    rig.now = seconds(9);
    let closed = rig.close(0, Reason::Completion(12)).unwrap();
    assert_eq!(
        (closed.stage, closed.after, closed.is_routine()),
        (Phase::Established, Duration::secs(9), false)
    );
    assert_eq!(rig.close(0, Reason::Shutdown), None);
    assert_eq!(rig.conns[0].reason(), Some(Reason::Completion(12)));
}

#[test]
fn a_connection_closed_during_its_last_step_is_never_established() {
    let mut rig = Rig::in_phase(Phase::Connecting);
    rig.close(0, Reason::Requested);
    assert!(matches!(
        rig.establish(0, negotiated(), LOCAL),
        EstablishResult::TooLate
    ));
    assert!(rig.conns[0].open().is_none() && rig.conns[0].session().is_none());
}

#[test]
fn a_disconnect_takes_effect_once_the_completion_queue_is_empty() {
    const FLUSHED: u32 = 5;
    let mut rig = Rig::in_phase(Phase::Established);
    let session = rig.conns[0].open().unwrap();
    assert_eq!(
        (
            session.handle_empty(),
            session.handle_failure(Fault::FLUSHED)
        ),
        (Ok(()), Reason::Completion(FLUSHED))
    );
    rig.hear(0, Event::Disconnected);
    let session = rig.conns[0].open().unwrap();
    assert_eq!(
        (
            session.handle_empty(),
            session.handle_failure(Fault::FLUSHED)
        ),
        (Err(Reason::PeerClosed), Reason::PeerClosed)
    );

    let mut rig = Rig::new();
    rig.accept(
        negotiated(),
        Local {
            iwarp: true,
            ..LOCAL
        },
    );
    assert_eq!(
        rig.conns[0].open().unwrap().handle_failure(Fault::FLUSHED),
        Reason::PeerClosed
    );
}

#[test]
fn a_peer_that_has_our_answer_sees_a_disconnect_and_not_a_reject() {
    for (phase, on_infiniband, disconnect_action) in [
        (Phase::Connecting, true, DisconnectAction::Nothing),
        (
            Phase::Accepting,
            true,
            DisconnectAction::ConfirmAndDisconnect,
        ),
        (Phase::Accepting, false, DisconnectAction::Nothing),
        (Phase::Established, false, DisconnectAction::Disconnect),
    ] {
        let mut rig = Rig::in_phase(phase);
        rig.close(0, Reason::Shutdown);
        assert_eq!(
            rig.conns[0].disconnect_action(on_infiniband),
            disconnect_action,
            "{phase:?}"
        );
    }
}

#[test]
fn only_a_dialler_greets_and_only_a_peer_that_reads_trailers() {
    for theirs in [None, Some(Features::NONE), Some(Features::ALL)] {
        let trailers = theirs.map_or(Trailers::None, |it| Trailers::Heard(it.into()));
        let mut rig = Rig::in_phase(Phase::Connecting);
        rig.establish(0, with_trailers(trailers), LOCAL);
        let greeting = theirs.map(|_| Outgoing::Noop(Some(FULL)));
        assert_eq!(rig.post_queued(0), greeting.as_slice());
    }
    let mut rig = Rig::new();
    rig.accept(with_trailers(Trailers::Asked), LOCAL);
    assert_eq!(rig.post_queued(0), []);
}

#[test]
fn an_iwarp_acceptor_waits_for_a_dialler_that_will_greet() {
    for (iwarp, announce, at_once) in [(true, true, 0), (true, false, 1), (false, true, 1)] {
        let mut rig = Rig::new();
        rig.accept(
            with_trailers(if announce {
                Trailers::Asked
            } else {
                Trailers::None
            }),
            Local { iwarp, ..LOCAL },
        );
        assert_eq!(rig.post_queued(1).len(), at_once);
        rig.conns[0].open().unwrap().handle_activity(seconds(0));
        assert_eq!(rig.post_queued(0).len(), 1 - at_once);
    }
}

#[test]
fn a_broken_invariant_is_reported_once_whether_or_not_it_is_the_reason_for_closing() {
    let broken = Invariant::Completions;
    for (reason, unreported) in [
        (Reason::Broken(broken), None),
        (Reason::Shutdown, Some(broken)),
    ] {
        let (mut rig, mut wire) = (Rig::in_phase(Phase::Established), Wire::default());
        let clock = rig.clock();
        let session = rig.conns[0].open().unwrap();
        session.send(&mut wire, Box::default(), clock);
        session.post_queued(&mut wire, clock).unwrap();
        (0..2).for_each(|_| session.handle_sent(wire.tags[0], clock, |_| {}));
        assert_eq!(
            session.post_queued(&mut wire, clock),
            Err(Reason::Broken(broken))
        );
        rig.close(0, reason);
        let detached = rig.conns[0].detach_session().unwrap();
        assert_eq!(
            (detached.unreported(), detached.abort().len()),
            (unreported, 1)
        );
    }
}

#[test]
fn a_connection_that_its_peer_does_not_know_is_a_bug() {
    let mut rig = Rig::new();
    rig.conns
        .push(Conn::new(Origin::Accepted(negotiated()), rig.now));
    assert!(matches!(
        rig.establish(0, negotiated(), LOCAL),
        EstablishResult::Broken(Invariant::Membership)
    ));
    assert!(rig.conns[0].open().is_none());
}

#[test]
fn a_changed_neighbour_entry_makes_a_connection_prove_itself() {
    let mut rig = Rig::in_phase(Phase::Established);
    rig.hear(0, Event::Unreachable);
    assert_eq!(rig.post_queued(0), [Outgoing::Noop(None)]);
}

#[test]
fn an_iwarp_dialler_that_never_greets_is_timed_out() {
    for greets in [false, true] {
        let mut rig = Rig::new();
        rig.accept(
            with_trailers(Trailers::Asked),
            Local {
                iwarp: true,
                ..LOCAL
            },
        );
        if greets {
            rig.conns[0].open().unwrap().handle_activity(seconds(0));
        }
        assert!(rig.check(seconds(49), None).is_ok());
        assert_eq!(rig.check(seconds(50), None).is_ok(), greets);
    }
}

#[test]
fn a_closed_connection_waits_a_while_for_the_peer_to_confirm() {
    let closed = |phase, reason| {
        let mut rig = Rig::in_phase(phase);
        rig.now = seconds(5);
        rig.close(0, reason);
        rig
    };
    for answer in [Event::Disconnected, Event::DeviceRemoval] {
        let mut rig = closed(Phase::Established, Reason::Requested);
        assert_eq!(rig.conns[0].timewait(seconds(44)), Some(seconds(45)));
        assert_eq!(rig.conns[0].timewait(seconds(45)), None);
        rig.hear(0, answer);
        assert_eq!(rig.conns[0].timewait(seconds(6)), None);
    }
    for (phase, reason) in [
        (Phase::Established, Reason::Shutdown),
        (Phase::Established, Reason::DeviceGone),
        (Phase::Established, Reason::PeerRestarted),
        (Phase::Connecting, Reason::Requested),
    ] {
        assert_eq!(closed(phase, reason).conns[0].timewait(seconds(6)), None);
    }
}

#[test]
fn a_restored_session_still_ends_its_messages() {
    let mut rig = Rig::in_phase(Phase::Established);
    let (clock, put) = (rig.clock(), Letter::new(Request::Put, 8192));
    rig.conns[0]
        .open()
        .unwrap()
        .send(&mut Wire::default(), put, clock);
    assert_eq!(rig.post_queued(2).len(), 3);
    rig.close(0, Reason::Requested);
    let (mut detached, mut bulk) = (rig.conns[0].detach_session().unwrap(), Vec::new());
    detached.for_each_bulk(|letter| bulk.push(letter.0.role));
    assert_eq!(bulk, [Role::PutSource]);
    rig.conns[0].restore_session(detached);
    assert_eq!(rig.conns[0].detach_session().unwrap().abort().len(), 3);
}

#[test]
fn a_session_whose_rewind_has_failed_is_never_held_again() {
    let mut rig = Rig::in_phase(Phase::Established);
    rig.close(0, Reason::PeerClosed);
    let mut detached = rig.conns[0].detach_session().unwrap();
    assert!(detached.stopped().is_some());
    let impossible = Position {
        received: 99,
        ..Position::default()
    };
    let rewound = detached.rewind(impossible, Side::Dialled, seconds(0), |_, _| Ok(()));
    assert_eq!(rewound, Err(Unresumable::Violation(Violation::Position)));
    assert_eq!(detached.stopped(), None);
}

#[test]
fn a_session_posts_an_immediate_message_as_it_takes_it() {
    let mut rig = Rig::in_phase(Phase::Established);
    let (clock, mut wire) = (rig.clock(), Wire::default());
    let session = rig.conns[0].open().unwrap();
    session.send(&mut wire, Box::default(), clock);
    assert_eq!(
        (wire.sent, session.has_queued()),
        (vec![Outgoing::Immediate], false)
    );
}
