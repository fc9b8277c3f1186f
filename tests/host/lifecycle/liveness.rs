// SPDX-License-Identifier: GPL-2.0

//! When a silent peer is given up, and when it never is.

use super::conn::Wire;
use super::*;
use ko2iblnd::base::timer_wheel::TICK;
use ko2iblnd::proto::conn::EchoTimeout;
use ko2iblnd::proto::wire::{Body, Signal};

/// How the two ends behave.
#[derive(Clone, Copy)]
struct Scene {
    timeout: Option<Duration>,
    acknowledges: bool,
    answers: bool,
    /// It sends a NOOP in place of the answer.
    behind: bool,
    listening: bool,
    /// How late each timer fires.
    late: Duration,
}

const FROZEN: Scene = Scene {
    timeout: Some(Duration::secs(10)),
    acknowledges: true,
    answers: false,
    behind: false,
    listening: true,
    late: TICK,
};

/// Sends `count` messages at time zero, and runs for as long as the watch does, up to 1,000 ticks.
/// Gives the time, the echoes asked for, and any reason to close.
fn run(scene: Scene, count: usize) -> (Instant, usize, Option<Reason>) {
    let features = Features::ECHO;
    let mut rig = Rig::in_phase(Phase::Connecting);
    rig.establish(0, with_trailers(Trailers::Heard(features.into())), LOCAL);
    let (clock, mut wire) = (rig.clock(), Wire::default());
    let session = rig.conns[0].open().unwrap();
    (0..count).for_each(|_| session.send(&mut wire, Box::default(), clock));
    assert_eq!(session.take_wakeup(), count > 0);
    let mut asked = 0;
    for _ in 0..1000 {
        let next =
            match session.handle_tick(EchoTimeout(scene.timeout), || scene.listening, rig.now) {
                Ok(Some(next)) => next,
                ended => return (rig.now, asked, ended.err()),
            };
        let (mut wire, now) = (std::mem::take(&mut wire), rig.now);
        let clock = Clock {
            now,
            timeout: TIMEOUT,
        };
        session.post_queued(&mut wire, clock).unwrap();
        for tag in wire.tags.into_iter().filter(|_| scene.acknowledges) {
            session.handle_sent(tag, clock, |_| {});
        }
        session.take_finished();
        for what in wire.sent {
            let Outgoing::Signal(Signal::EchoReq { stamp }) = what else {
                continue;
            };
            asked += 1;
            let reply = Body::Signal(Signal::EchoRep {
                stamp,
                held_micros: 0,
                late: 0,
            });
            let reply = if scene.behind {
                Body::Noop(None)
            } else {
                reply
            };
            let mut reply = negotiated().message(0, false, reply);
            (reply.src, reply.dst) = (B, A);
            if scene.answers || scene.behind {
                session.handle_message(&reply, now).unwrap();
            }
        }
        rig.now = next.after(scene.late);
    }
    (rig.now, asked, None)
}

#[test]
fn a_dead_or_frozen_peer_is_noticed_in_time_and_they_are_told_apart() {
    for (limit, acknowledges) in [(10, true), (10, false), (1, true), (1, false)] {
        for late in [Duration(0), TICK] {
            let timeout = Some(Duration::secs(limit));
            let (when, asked, reason) = run(
                Scene {
                    timeout,
                    acknowledges,
                    late,
                    ..FROZEN
                },
                1,
            );
            let cause = if acknowledges {
                "peer_frozen"
            } else {
                "echo_timeout"
            };
            assert_eq!(reason.map(Reason::cause), Some(cause));
            assert_eq!(asked, 1, "each echo takes one of the peer's buffers");
            assert!(
                (seconds(limit).0 / 2..=seconds(limit).0).contains(&when.0),
                "{when:?}"
            );
        }
    }
}

#[test]
fn a_peer_that_answers_echoes_is_kept_however_long_it_withholds_credits() {
    let (when, asked, reason) = run(
        Scene {
            answers: true,
            ..FROZEN
        },
        20,
    );
    assert!(when > seconds(1000) && asked > 400 && reason.is_none());
}

#[test]
fn a_peer_that_is_behind_is_kept_and_seldom_asked() {
    let behind = Scene {
        behind: true,
        ..FROZEN
    };
    let (when, asked, reason) = run(behind, 20);
    assert!(when > seconds(1000) && asked < 250 && reason.is_none());
}

#[test]
fn an_idle_connection_is_silent_and_needs_no_timer() {
    assert_eq!(run(FROZEN, 0), (seconds(0), 0, None));
    let (when, asked, reason) = run(
        Scene {
            answers: true,
            ..FROZEN
        },
        1,
    );
    assert!(when < seconds(3) && (asked, reason) == (1, None));
}

#[test]
fn a_node_that_is_deaf_or_stalled_itself_does_not_blame_its_peer() {
    assert_eq!(
        run(
            Scene {
                listening: false,
                ..FROZEN
            },
            1
        )
        .2,
        None
    );
    let (when, _, _) = run(
        Scene {
            late: Duration::secs(60),
            ..FROZEN
        },
        1,
    );
    assert!(when >= seconds(7 * 60), "the peer had only until {when:?}");
}

#[test]
fn without_a_timeout_silence_closes_nothing() {
    assert_eq!(
        run(
            Scene {
                timeout: None,
                ..FROZEN
            },
            1
        )
        .2,
        None
    );
}

#[test]
fn an_echo_is_asked_for_only_if_it_was_agreed_and_the_last_was_answered() {
    for (features, agreed) in [(Features::ECHO, true), (Features::NONE, false)] {
        let mut rig = Rig::in_phase(Phase::Connecting);
        rig.establish(0, with_trailers(Trailers::Heard(features.into())), LOCAL);
        let (clock, mut wire) = (rig.clock(), Wire::default());
        let session = rig.conns[0].open().unwrap();
        session.post_queued(&mut wire, clock).unwrap();
        assert_eq!((session.ask_echo(), session.has_queued()), (agreed, agreed));
        session.post_queued(&mut wire, clock).unwrap();
        assert_eq!((session.ask_echo(), session.has_queued()), (false, false));
    }
}
