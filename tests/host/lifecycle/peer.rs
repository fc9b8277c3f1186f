// SPDX-License-Identifier: GPL-2.0

//! Waiting, dialling, restarts, reports to LNet, and the end of a record.

use super::*;
use ko2iblnd::proto::nid::{Endpoint, Incarnation};
use ko2iblnd::proto::peer::{self, Config, Route};
use Done::*;

const CONFIG: Config = Config {
    timeout: TIMEOUT,
    conns_per_peer: 1,
    depth: 8,
    active: true,
    last_heard: Instant::PAST,
};
const NO_LISTENER: Reason = Reason::NoListener { port: 987 };
const UNREACHABLE: Failure = Failure(Errno::EHOSTUNREACH, Health::RemoteDropped);
const RETRIES_EXCEEDED: Reason = Reason::Completion(12);

#[derive(Debug, PartialEq)]
enum Done {
    Down(Instant),
    Failed(usize, Failure),
    Expired(Duration),
    Dialled,
    Retired,
}

impl Rig {
    /// Carries out all that is due.
    fn visit(&mut self, config: &Config) -> Vec<Done> {
        let mut done = Vec::new();
        while let Some(action) = self.peer.poll(config, self.now) {
            done.push(match action {
                peer::Action::ReportDown(last_alive) => Down(last_alive),
                peer::Action::Fail(letters, failure) => Failed(letters.len(), failure),
                peer::Action::Expire {
                    failure, waited, ..
                } => {
                    assert_eq!(failure, Failure(Errno::ETIMEDOUT, Health::NetworkTimeout));
                    Expired(waited)
                }
                peer::Action::Dial(offer) => {
                    let number = self.attempt(Origin::Dialled(offer));
                    self.hear(number, Event::AddrResolved);
                    self.hear(number, Event::RouteResolved);
                    Dialled
                }
                peer::Action::Retire => {
                    assert!(self.peer.retire_if_idle(self.now));
                    Retired
                }
            });
        }
        done
    }

    /// Gives the connection that takes the message, if one does.
    fn send(&mut self) -> Option<u64> {
        match self.peer.send(Box::default(), || self.now) {
            Route::Via(Number(number), _) => Some(number),
            Route::Queued => None,
            Route::Retired(_) => panic!("it has retired"),
        }
    }

    /// One with a message waiting, and an attempt under way for it.
    fn dialling() -> Self {
        let mut rig = Self::new();
        assert_eq!((rig.send(), rig.visit(&CONFIG)), (None, vec![Dialled]));
        rig
    }
}

#[test]
fn the_first_waiting_message_asks_for_a_dial_and_all_go_with_the_connection() {
    let mut rig = Rig::new();
    assert_eq!(
        (rig.visit(&CONFIG), rig.peer.take_wakeup()),
        (vec![], false)
    );
    assert_eq!((rig.send(), rig.peer.take_wakeup()), (None, true));
    assert_eq!((rig.send(), rig.peer.take_wakeup()), (None, false));
    assert_eq!(rig.visit(&CONFIG), [Dialled]);
    assert!(
        matches!(rig.establish(0, negotiated(), LOCAL), EstablishResult::Dispatch(letters) if letters.len() == 2)
    );
    assert_eq!(
        (rig.send(), rig.peer.poll_timeout(&CONFIG)),
        (Some(0), None)
    );
}

#[test]
fn connections_take_turns_and_a_closed_one_gets_no_more() {
    let mut rig = Rig::new();
    (0..3).for_each(|_| _ = rig.accept(negotiated(), LOCAL));
    assert_eq!([(); 4].map(|()| rig.send().unwrap()), [0, 1, 2, 0]);
    rig.close(1, Reason::Requested);
    assert_eq!([(); 3].map(|()| rig.send().unwrap()), [2, 0, 2]);
}

#[test]
fn a_send_on_a_connection_reads_no_clock() {
    let mut rig = Rig::in_phase(Phase::Established);
    let route = rig
        .peer
        .send(Box::default(), || panic!("the clock was read"));
    assert!(matches!(route, Route::Via(..)));
}

#[test]
fn lnet_hears_that_the_peer_is_down_before_its_messages_fail() {
    let mut rig = Rig::dialling();
    rig.peer.take_wakeup();
    rig.close(0, NO_LISTENER);
    assert!(rig.peer.take_wakeup());
    assert_eq!(
        rig.visit(&CONFIG),
        [Down(Instant::PAST), Failed(1, UNREACHABLE)]
    );
}

#[test]
fn a_dial_that_cannot_begin_fails_what_waits() {
    let mut rig = Rig::new();
    rig.send();
    assert!(matches!(
        rig.peer.poll(&CONFIG, rig.now),
        Some(peer::Action::Dial(_))
    ));
    rig.peer.handle_dial_failure(Reason::DeviceGone, rig.now, 0);
    assert_eq!(
        rig.visit(&CONFIG),
        [Failed(1, Failure(Errno::ENETDOWN, Health::LocalDropped))]
    );
}

#[test]
fn messages_outlive_our_attempt_while_the_peer_has_one_of_its_own() {
    let mut rig = Rig::dialling();
    let theirs = rig.attempt(Origin::Accepted(negotiated()));
    rig.close(0, NO_LISTENER);
    assert_eq!(rig.visit(&CONFIG), [Dialled]);
    assert!(
        matches!(rig.establish(theirs, negotiated(), LOCAL), EstablishResult::Dispatch(letters) if letters.len() == 1)
    );
}

#[test]
fn a_refusal_that_invites_another_attempt_is_not_reported() {
    let mut rig = Rig::dialling();
    assert!(rig.close(0, Reason::StaleConnection).unwrap().is_routine());
    assert_eq!(rig.visit(&CONFIG), [Dialled]);
}

#[test]
fn a_peer_is_down_only_when_its_last_connection_ends_in_an_error() {
    for (reason, expected) in [
        (RETRIES_EXCEEDED, vec![Down(seconds(7))]),
        (Reason::PeerClosed, vec![]),
    ] {
        let mut rig = Rig::new();
        (0..2).for_each(|_| _ = rig.accept(negotiated(), LOCAL));
        rig.conns[0].open().unwrap().handle_activity(seconds(7));
        rig.now = seconds(9);
        rig.close(0, RETRIES_EXCEEDED);
        assert_eq!(rig.visit(&CONFIG), []);
        rig.close(1, reason);
        assert_eq!(rig.visit(&CONFIG), expected);
    }
}

#[test]
fn a_new_connection_withdraws_a_report_that_has_not_been_made() {
    let mut rig = Rig::in_phase(Phase::Established);
    rig.close(0, RETRIES_EXCEEDED);
    rig.accept(negotiated(), LOCAL);
    assert_eq!(rig.visit(&CONFIG), []);
    assert_eq!(rig.peer.summary(rig.now).reconnects, 1);
}

#[test]
fn a_connection_that_fails_young_delays_the_next() {
    let mut rig = Rig::new();
    for _ in 0..2 {
        let number = rig.accept(negotiated(), LOCAL);
        rig.close(number, RETRIES_EXCEEDED);
    }
    rig.send();
    assert_eq!(rig.visit(&CONFIG), [Down(seconds(0))]);
    assert_eq!(rig.peer.poll_timeout(&CONFIG), Some(Instant(62_500_000)));
}

#[test]
fn each_message_waits_only_so_long_for_a_connection() {
    let (mut rig, limit) = (Rig::dialling(), Duration::secs(35));
    rig.now = seconds(1);
    rig.send();
    for queued in [seconds(0), seconds(1)] {
        let due = queued.after(limit);
        rig.now = Instant(due.0 - 1);
        assert_eq!(
            (rig.visit(&CONFIG), rig.peer.poll_timeout(&CONFIG)),
            (vec![], Some(due))
        );
        rig.now = due;
        assert_eq!(rig.visit(&CONFIG), [Expired(limit)]);
    }
}

#[test]
fn another_life_or_version_is_used_only_once_the_old_connections_are_closed() {
    let peer = Endpoint {
        stamp: Incarnation(7),
        ..B
    };
    for new in [
        Agreement {
            peer,
            ..negotiated()
        },
        Agreement {
            version: Version::V1,
            ..negotiated()
        },
    ] {
        let mut rig = Rig::new();
        (0..2).for_each(|_| _ = rig.accept(negotiated(), LOCAL));
        let number = rig.attempt(Origin::Accepted(new));
        for old in 0..2 {
            let result = rig.establish(number, new, LOCAL);
            assert!(
                matches!(result, EstablishResult::CloseFirst(Number(n), Reason::PeerRestarted) if n == old)
            );
            rig.close(old as usize, Reason::PeerRestarted);
        }
        assert!(matches!(
            rig.establish(number, new, LOCAL),
            EstablishResult::Dispatch(_)
        ));
        rig.accept(new, LOCAL);
    }
}

#[test]
fn a_persistent_peer_is_dialled_once_the_interface_has_started_and_is_never_forgotten() {
    let (mut rig, starting) = (
        Rig::new(),
        Config {
            active: false,
            ..CONFIG
        },
    );
    rig.peer.persist();
    rig.now = seconds(1000);
    assert_eq!(
        (rig.peer.take_wakeup(), rig.visit(&starting)),
        (true, vec![])
    );
    assert_eq!(rig.visit(&CONFIG), [Dialled]);

    let mut rig = Rig::new();
    assert_eq!((rig.send(), rig.visit(&starting)), (None, vec![Dialled]));
}

#[test]
fn an_idle_record_retires_a_minute_after_its_last_use() {
    let mut rig = Rig::in_phase(Phase::Established);
    rig.now = seconds(100);
    assert_eq!(rig.visit(&CONFIG), []);
    rig.close(0, Reason::PeerClosed);
    assert_eq!(rig.peer.poll_timeout(&CONFIG), Some(seconds(160)));
    assert!(matches!(
        rig.peer.poll(&CONFIG, seconds(160)),
        Some(peer::Action::Retire)
    ));
    assert!(rig.peer.touch(seconds(160)) && !rig.peer.retire_if_idle(seconds(160)));
    rig.now = seconds(220);
    assert_eq!(
        (rig.visit(&CONFIG), rig.peer.poll_timeout(&CONFIG)),
        (vec![Retired], None)
    );
}

#[test]
fn a_retired_record_takes_nothing_and_dials_no_more() {
    let (mut rig, wide) = (
        Rig::new(),
        Config {
            conns_per_peer: 2,
            ..CONFIG
        },
    );
    rig.send();
    assert!(matches!(
        rig.peer.poll(&wide, rig.now),
        Some(peer::Action::Dial(_))
    ));
    rig.peer.retire();
    assert_eq!(rig.visit(&wide), []);
    assert!(!rig.peer.touch(rig.now));
    assert!(matches!(
        rig.peer.send(Box::default(), || rig.now),
        Route::Retired(_)
    ));
    assert_eq!(
        rig.peer.handle_attempt(Box::new(Number(0))),
        Err(Reason::Shutdown)
    );
}

#[test]
fn clearing_a_peer_fails_what_waits_and_leaves_no_back_off() {
    let mut rig = Rig::dialling();
    rig.peer.begin_clear(Reason::Requested);
    rig.close(0, Reason::Requested);
    let (letters, failure) = rig.peer.end_clear().unwrap();
    assert_eq!(
        (letters.len(), failure),
        (1, Failure::blameless(Errno::EIO))
    );
    let summary = rig.peer.summary(rig.now);
    assert_eq!((summary.failures, summary.is_listed()), (0, false));
}

#[test]
fn a_silent_peer_is_alone_to_blame_if_others_were_heard_meanwhile() {
    for (heard, health) in [(10, Health::LocalDropped), (11, Health::RemoteDropped)] {
        let config = Config {
            last_heard: seconds(heard),
            ..CONFIG
        };
        let mut rig = Rig::new();
        rig.now = seconds(10);
        rig.send();
        rig.visit(&config);
        rig.now = seconds(22);
        rig.close(0, Reason::HandshakeTimeout(Phase::Connecting));
        assert_eq!(
            rig.visit(&config)[1],
            Failed(1, Failure(Errno::ENETDOWN, health))
        );
    }
}

#[test]
fn hearing_others_does_not_excuse_a_local_fault() {
    let (mut rig, config) = (
        Rig::dialling(),
        Config {
            last_heard: seconds(1),
            ..CONFIG
        },
    );
    rig.close(0, Reason::DeviceGone);
    assert_eq!(
        rig.visit(&config),
        [Failed(1, Failure(Errno::ENETDOWN, Health::LocalDropped))]
    );
}

impl Rig {
    /// One whose only connection has broken, and whose session is held.
    fn holding() -> Self {
        let mut rig = Self::in_phase(Phase::Established);
        rig.peer.set_holding(true);
        rig.close(0, RETRIES_EXCEEDED);
        rig
    }
}

#[test]
fn a_held_peer_is_listed_and_is_not_dialled_reported_down_or_forgotten() {
    let mut rig = Rig::holding();
    rig.now = seconds(100);
    assert_eq!(rig.visit(&CONFIG), []);
    let summary = rig.peer.summary(rig.now);
    let shown = (summary.state(), summary.is_listed(), summary.is_down());
    assert_eq!(shown, ("held", true, false));
    assert!(!rig.peer.wants_connection());
    assert_eq!((rig.send(), rig.visit(&CONFIG)), (None, vec![]));
    assert!(rig.peer.wants_connection());
}

#[test]
fn a_failed_attempt_to_resume_fails_no_message_and_counts_as_no_error() {
    let mut rig = Rig::holding();
    rig.send();
    let number = rig.attempt(Origin::Reaccepted);
    assert!(rig.close(number, NO_LISTENER).unwrap().is_retry);
    assert_eq!(rig.visit(&CONFIG), []);
    let summary = rig.peer.summary(rig.now);
    let kept = (summary.waiting, summary.errors, summary.last_reason);
    assert_eq!(kept, (1, 1, Some(RETRIES_EXCEEDED)));
}

#[test]
fn a_hold_does_not_extend_the_wait_for_a_connection() {
    let mut rig = Rig::holding();
    rig.send();
    rig.now = rig.peer.poll_timeout(&CONFIG).unwrap();
    assert_eq!(rig.visit(&CONFIG), [Expired(Duration::secs(35))]);
}

#[test]
fn after_a_lost_hold_the_peer_is_reported_down_and_dialled_for_what_waited() {
    let mut rig = Rig::holding();
    rig.send();
    rig.peer.take_wakeup();
    rig.peer.set_holding(false);
    rig.peer.handle_lost_hold(RETRIES_EXCEEDED);
    assert!(rig.peer.take_wakeup());
    assert_eq!(rig.visit(&CONFIG), [Down(seconds(0)), Dialled]);
}

#[test]
fn a_lost_hold_reports_nothing_after_a_disconnect_or_beside_another_hold_or_connection() {
    for (reason, other_hold, connection) in [
        (Reason::PeerClosed, false, false),
        (RETRIES_EXCEEDED, true, false),
        (RETRIES_EXCEEDED, false, true),
    ] {
        let mut rig = Rig::holding();
        if connection {
            assert_eq!(rig.peer.incarnation(), None);
            rig.accept(negotiated(), LOCAL);
            assert_eq!(
                (rig.send(), rig.peer.incarnation()),
                (Some(1), Some(B.stamp))
            );
        }
        rig.peer.set_holding(other_hold);
        rig.peer.handle_lost_hold(reason);
        assert_eq!(rig.visit(&CONFIG), []);
    }
}
