// SPDX-License-Identifier: GPL-2.0

//! How each kind of transfer goes on after a break, if its last SEND arrived and if it did not.

use super::*;
use ko2iblnd::base::errno::Errno;
use Outgoing::{GetReq, Immediate, PullReq, PutAck, PutReq};
use Posted::{Invalidate, Send, Write};

/// How many transfers repeat something, and what their memory needed.
type Rewound = Result<(u32, Vec<Renew>), Unresumable>;

const UNTOUCHED: Rewound = Ok((0, Vec::new()));
const REPEATED: Rewound = Ok((1, Vec::new()));

fn renewed(repeats: u32, what: Renew) -> Rewound {
    Ok((repeats, vec![what]))
}

impl Rig {
    /// The peer's messages need no numbers.
    fn resumable() -> Self {
        Self::agreed(Features::ALL.without(Features::SEQUENCE))
    }

    fn stop(&mut self) {
        while let Some(tag) = self.device.uncompleted.pop_front() {
            self.channel.interrupted(tag, |_| {});
        }
    }

    /// The position of a peer that lacks our `lost` last messages, and grants every credit.
    fn peer_lacking(&self, lost: u32) -> Position {
        Position {
            epoch: 1,
            granted: 8,
            received: self.channel.numbers().0 as u32 - lost,
        }
    }

    fn rewind_to(&mut self, theirs: Position) -> Rewound {
        self.stop();
        let mut renewals = Vec::new();
        let repeats = self.channel.rewind(theirs, |_, what| {
            self.device.keys_die_remotely |= what == Renew::Revoke;
            renewals.push(what);
            Ok(())
        })?;
        assert_eq!(self.channel.check(), Ok(()));
        Ok((repeats, renewals))
    }

    fn rewind(&mut self, lost: u32) -> Rewound {
        self.rewind_to(self.peer_lacking(lost))
    }

    /// A rig with this many IMMEDIATEs in doubt. Their lengths count from 0.
    fn with_immediates(mut self, count: u32) -> Self {
        for len in 0..count {
            let letter = Letter::new(Request::Immediate, len);
            self.channel.submit(letter, self.clock);
        }
        assert_eq!(self.post_queued().len(), count as usize);
        self.device.immediates.clear();
        self
    }

    /// Gives a source the peer's sink, and returns the kind of its DONE.
    fn begin_source(&mut self, role: Role) -> Ending {
        if role == Role::GetSource {
            self.serve(Request::Get, accept(LEN));
            return Ending::GetDone;
        }
        let cookie = self.begin(role);
        self.complete();
        self.hear_put_ack(cookie, accept(LEN));
        Ending::PutDone
    }

    fn assert_ends(&mut self, outcome: Option<Outcome>) {
        assert_eq!((self.drain(), self.finished()), (outcome, None));
        assert!(!self.channel.has_transfers());
        assert_eq!(self.channel.credits().reserved(), 8);
    }
}

#[test]
fn immediates_that_arrived_end_and_the_rest_go_again_in_order_before_new_ones() {
    let mut rig = Rig::resumable().with_immediates(4);
    let unposted = Letter::new(Request::Immediate, 4);
    rig.channel.submit(unposted, rig.clock);
    assert_eq!(rig.channel.own_messages(), 5);
    assert_eq!(rig.rewind(2), Ok((2, vec![])));
    assert_eq!(outcomes(rig.channel.take_finished()), [Ok(0), Ok(1)]);
    rig.post_queued();
    assert_eq!(rig.device.immediates, [2, 3, 4]);
}

#[test]
fn the_next_number_is_the_peers_count() {
    let mut rig = Rig::agreed(Features::ALL).with_immediates(3);
    rig.rewind(2).unwrap();
    rig.post_queued();
    assert_eq!(rig.device.numbers[1..], [1, 2, 3, 2, 3].map(Some));
}

#[test]
fn a_noop_in_doubt_counts_as_a_message_but_is_not_repeated() {
    for (lost, resent) in [(1, 1), (2, 1), (3, 2)] {
        let mut rig = Rig::resumable().with_immediates(1);
        rig.channel.probe();
        assert_eq!(rig.post_queued(), [noop(0)]);
        let mut rig = rig.with_immediates(1);
        rig.rewind(lost).unwrap();
        assert_eq!(rig.post_queued(), vec![Send(Immediate, 0); resent]);
    }
}

#[test]
fn a_refusal_or_a_done_without_data_ends_if_it_arrived_and_otherwise_goes_again() {
    for (request, kind) in [
        (Request::Put, Ending::PutNak),
        (Request::Get, Ending::GetDone),
        (Request::Pull, Ending::PullDone),
    ] {
        for lost in [0, 1] {
            let mut rig = Rig::resumable();
            rig.serve(request, Answer::Decline(Err(Errno::ENODATA)));
            assert_eq!(rig.post_queued(), [report(kind, -61, 1)]);
            assert_eq!(rig.rewind(lost), UNTOUCHED);
            // Its credit is not returned twice: the position has counted it.
            assert_eq!(rig.channel.position().granted, 8);
            assert_eq!(rig.post_queued(), vec![report(kind, -61, 0); lost as usize]);
            rig.assert_ends(None);
        }
    }
}

/// What ends a transfer that waits with a key.
const TARGETS: [(Role, Ending); 3] = [
    (Role::GetSink, Ending::GetDone),
    (Role::PullSource, Ending::PullDone),
    (Role::PutSink, Ending::PutDone),
];

#[test]
fn a_request_or_a_put_ack_that_arrived_waits_on_with_its_cookie_and_key() {
    for (role, kind) in TARGETS {
        let mut rig = Rig::resumable();
        let cookie = rig.begin(role);
        assert_eq!((rig.rewind(0), rig.post_queued()), (UNTOUCHED, vec![]));
        rig.hear(0, ending(kind, cookie, LEN as i32)).unwrap();
        assert_eq!(rig.post_queued(), [Invalidate]);
        rig.assert_ends(Some(Ok(LEN)));
    }
    let mut rig = Rig::resumable();
    let cookie = rig.begin(Role::PutSource);
    assert_eq!((rig.rewind(0), rig.post_queued()), (UNTOUCHED, vec![]));
    rig.hear_put_ack(cookie, accept(LEN));
    rig.assert_ends(Some(Ok(LEN)));
}

#[test]
fn a_lost_put_request_goes_again_with_a_new_cookie() {
    let mut rig = Rig::resumable();
    let old = rig.begin(Role::PutSource);
    assert_eq!(rig.rewind(1), REPEATED);
    let [Send(PutReq(new), 0)] = rig.post_queued()[..] else {
        panic!("it was not sent again");
    };
    assert_ne!(new, old);
    rig.hear_put_ack(new, accept(LEN));
    rig.assert_ends(Some(Ok(LEN)));
}

#[test]
fn a_lost_message_with_a_key_goes_again_with_a_new_one() {
    for (role, kind) in TARGETS {
        let mut rig = Rig::resumable();
        rig.begin(role);
        assert_eq!(rig.rewind(1), renewed(1, Renew::Key));
        let cookie = match (role, &rig.post_queued()[..]) {
            (Role::GetSink, &[Send(GetReq(cookie), _)])
            | (Role::PullSource, &[Send(PullReq(cookie), _)])
            | (Role::PutSink, &[Send(PutAck { cookie, .. }, _)]) => cookie,
            other => panic!("{other:?}"),
        };
        rig.hear(0, ending(kind, cookie, LEN as i32)).unwrap();
        rig.assert_ends(Some(Ok(LEN)));
    }
}

#[test]
fn a_done_after_writes_ends_its_source_if_it_arrived_and_otherwise_all_is_written_again() {
    for role in [Role::PutSource, Role::GetSource] {
        for lost in [false, true] {
            let mut rig = Rig::resumable();
            let done = report(rig.begin_source(role), LEN as i32, 0);
            assert_eq!(rig.post_queued().len(), 2);
            let expected = match lost {
                true => (renewed(1, Renew::Data), vec![Write, done]),
                false => (UNTOUCHED, vec![]),
            };
            assert_eq!((rig.rewind(lost.into()), rig.post_queued()), expected);
            rig.assert_ends(Some(Ok(LEN)));
        }
    }
}

/// An adapter may have acknowledged the writes and lost them, and only a DONE shows otherwise.
#[test]
fn writes_without_a_done_start_again_even_if_they_completed() {
    for completed in [false, true] {
        let mut rig = Rig::resumable();
        rig.device.partial_writes = 1;
        rig.begin_source(Role::GetSource);
        assert_eq!(rig.post_queued(), [Write]);
        if completed {
            rig.complete();
        }
        assert_eq!(rig.rewind(0), renewed((!completed).into(), Renew::Data));
        assert_eq!(rig.post_queued()[0], Write);
        rig.assert_ends(Some(Ok(LEN)));
    }
}

#[test]
fn writes_whose_done_waited_for_the_send_queue_start_again() {
    let mut rig = Rig::resumable().with_immediates(LIMITS.sends.into());
    rig.begin_source(Role::GetSource);
    assert_eq!(rig.post_queued(), [Write]);
    assert_eq!(rig.rewind(0), renewed(1, Renew::Data));
    let done = report(Ending::GetDone, LEN as i32, 1);
    assert_eq!(rig.post_queued(), [Write, done]);
}

#[test]
fn reads_start_again_unless_they_completed() {
    for completed in [false, true] {
        let mut rig = Rig::resumable();
        rig.device.keys_die_remotely = true;
        rig.serve(Request::Pull, accept(LEN));
        assert_eq!(rig.post_queued(), [Write]);
        if completed {
            rig.complete();
        }
        let expected = match completed {
            true => (
                renewed(0, Renew::Revoke),
                report(Ending::PullDone, LEN as i32, 1),
            ),
            false => (renewed(1, Renew::Data), Write),
        };
        assert_eq!((rig.rewind(0), rig.post_queued()[0]), expected);
        rig.assert_ends(Some(Ok(LEN)));
    }
}

#[test]
fn a_target_that_has_its_done_has_its_key_revoked_and_ends() {
    for (role, kind) in TARGETS {
        // Its SEND in doubt; its invalidation queued; its invalidation posted.
        for progress in 0..3 {
            let mut rig = Rig::resumable();
            let cookie = rig.begin(role);
            rig.hear(0, ending(kind, cookie, LEN as i32)).unwrap();
            if progress > 0 {
                rig.complete();
            }
            if progress > 1 {
                assert_eq!(rig.post_queued(), [Invalidate]);
            }
            let rewound = (rig.rewind(0), rig.post_queued());
            assert_eq!(rewound, (renewed(0, Renew::Revoke), vec![]));
            rig.assert_ends(Some(Ok(LEN)));
        }
    }
}

#[test]
fn a_request_that_lnet_held_across_the_break_can_be_answered() {
    let mut rig = Rig::resumable();
    let token = rig.hear_request(Request::Get).unwrap();
    let position = rig.channel.position();
    assert_eq!((position.received, position.granted), (1, 7));
    assert!(rig.channel.has_transfers());
    assert_eq!((rig.rewind(0), rig.post_queued()), (UNTOUCHED, vec![]));
    assert!(rig.channel.answer(token, accept(LEN), rig.clock).is_none());
    let done = report(Ending::GetDone, LEN as i32, 1);
    assert_eq!(rig.post_queued(), [Write, done]);
}

#[test]
fn only_the_credits_that_the_peer_grants_are_spent() {
    let mut rig = Rig::resumable().with_immediates(5);
    let theirs = Position {
        granted: 2,
        ..rig.peer_lacking(5)
    };
    rig.rewind_to(theirs).unwrap();
    assert_eq!((rig.post_queued().len(), rig.credits()), (2, (0, 8, 0)));
}

#[test]
fn a_second_rewind_to_the_same_position_changes_nothing() {
    let mut rig = Rig::resumable().with_immediates(3);
    let theirs = rig.peer_lacking(2);
    rig.rewind_to(theirs).unwrap();
    assert_eq!(rig.rewind_to(theirs), UNTOUCHED);
    rig.post_queued();
    assert_eq!(rig.device.immediates, [1, 2]);
}

#[test]
fn unanswered_echoes_are_forgotten_in_both_directions() {
    let mut rig = Rig::resumable();
    rig.channel.ask_echo();
    rig.post_queued();
    let request = Body::Signal(Signal::EchoReq { stamp: 5 });
    rig.hear(0, request).unwrap();
    assert!(rig.channel.awaits_echo());
    rig.rewind(0).unwrap();
    assert_eq!(
        (rig.channel.awaits_echo(), rig.post_queued()),
        (false, vec![])
    );
}

#[test]
fn a_repeated_message_keeps_its_deadline() {
    for (request, len) in [
        (Request::Immediate, 20),
        (Request::Immediate, LEN),
        (Request::Put, LEN),
        (Request::Get, LEN),
    ] {
        let mut rig = Rig::resumable();
        rig.channel.submit(Letter::new(request, len), rig.clock);
        rig.post_queued();
        rig.clock.now = seconds(10);
        rig.rewind(1).unwrap();
        assert_eq!(rig.post_queued().len(), 1);
        assert_eq!(rig.channel.first_deadline(), Some(seconds(50)), "{len}");
    }
}

#[test]
fn an_impossible_position_or_a_gap_leaves_every_message_to_be_failed() {
    let impossible = Unresumable::Violation(Violation::Position);
    // Of three messages, the last two are in doubt.
    for (received, granted, why) in [
        (4, 8, impossible),
        (u32::MAX, 8, impossible),
        (3, 9, impossible),
        (0, 8, Unresumable::Gap(1)),
    ] {
        let mut rig = Rig::resumable().with_immediates(2);
        let theirs = Position {
            epoch: 1,
            granted,
            received,
        };
        assert_eq!(rig.rewind_to(theirs), Err(why));
        let ended = outcomes(rig.channel.abort(Loss::Other));
        assert!(matches!(ended[..], [Err(_), Err(_)]), "{ended:?}");
    }
}

#[test]
fn a_message_is_not_repeated_a_third_time() {
    let mut rig = Rig::resumable().with_immediates(1);
    for expected in [REPEATED, REPEATED] {
        assert_eq!((rig.rewind(1), rig.post_queued().len()), (expected, 1));
    }
    assert_eq!(rig.rewind(1), Err(Unresumable::Repeats));
    assert!(matches!(
        outcomes(rig.channel.abort(Loss::Other))[..],
        [Err(_)]
    ));
}

#[test]
fn a_key_that_cannot_be_renewed_ends_the_session_and_loses_no_message() {
    let mut rig = Rig::resumable();
    rig.begin(Role::GetSink);
    rig.begin(Role::PutSink);
    rig.stop();
    let theirs = rig.peer_lacking(2);
    let rewound = rig.channel.rewind(theirs, |_, _| Err(Errno::ENOMEM));
    assert_eq!(rewound, Err(Unresumable::Local(Errno::ENOMEM)));
    let ended = outcomes(rig.channel.abort(Loss::Other));
    assert!(matches!(ended[..], [Err(_), Err(_)]), "{ended:?}");
}

#[test]
fn a_key_that_a_failed_rewind_has_not_renewed_is_found_for_revoking() {
    let mut rig = Rig::resumable();
    let cookie = rig.begin(Role::GetSink);
    rig.hear(0, ending(Ending::GetDone, cookie, 0)).unwrap();
    rig.complete();
    assert_eq!(rig.post_queued(), [Invalidate]);
    TARGETS.iter().for_each(|(role, _)| _ = rig.begin(*role));
    rig.stop();
    let theirs = rig.peer_lacking(3);
    let rewound = rig.channel.rewind(theirs, |_, _| Err(Errno::ENOMEM));
    let mut keys = 0;
    rig.channel.for_each_bulk(|_| keys += 1);
    assert_eq!((rewound.is_err(), keys), (true, 4));
}
