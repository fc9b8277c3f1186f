// SPDX-License-Identifier: GPL-2.0

//! Settling the terms, and the rules of each extension.

use super::*;

const UNNUMBERED: Features = Features::ALL.without(Features::SEQUENCE);

impl Rig {
    fn hear_numbered(&mut self, number: u64) -> Option<Violation> {
        let mut message = self.channel.agreement().message(0, false, Body::Noop(None));
        (message.src, message.dst, message.numbered) = (B, A, true);
        message.dst.stamp.0 += number;
        self.channel.receive(&message, self.clock.now).err()
    }

    fn hear_signal(&mut self, signal: Signal) -> Option<Violation> {
        self.hear(0, Body::Signal(signal)).err()
    }
}

fn signal(signal: Signal) -> Posted {
    Posted::Send(Outgoing::Signal(signal), 0)
}

#[test]
fn an_acceptors_terms_are_settled_by_the_first_message_and_by_no_later_one() {
    let greeting = |features| Body::Noop(Some(Trailer { features, ..FULL }));
    for (first, settled) in [
        (greeting(Features::ECHO), Features::ECHO),
        (Body::Noop(None), Features::NONE),
    ] {
        let mut rig = Rig::with(with_trailers(Trailers::Asked), FULL);
        assert_eq!(rig.channel.negotiated().features, Features::NONE);
        rig.hear(0, first).unwrap();
        rig.hear(0, greeting(UNNUMBERED)).unwrap();
        assert_eq!(
            (rig.channel.negotiated().features, rig.post_queued()),
            (settled, vec![])
        );
    }
}

#[test]
fn messages_are_counted_from_the_first_and_show_their_numbers_once_the_terms_are_known() {
    let mut rig = Rig::agreed(Features::ALL);
    rig.submit(Request::Immediate);
    rig.channel.ask_echo();
    rig.post_queued();
    assert_eq!(rig.device.numbers, [None, Some(1), Some(2)]);

    let mut rig = Rig::with(with_trailers(Trailers::Asked), FULL);
    for _ in 0..2 {
        rig.submit(Request::Immediate);
        rig.post_queued();
        let _ = rig.hear(0, Body::Noop(Some(FULL)));
    }
    assert_eq!(rig.device.numbers, [None, Some(1)]);
}

#[test]
fn a_gap_a_repeat_or_a_missing_number_is_refused() {
    let started = || {
        let mut rig = Rig::agreed(Features::ALL);
        rig.hear(0, Body::Noop(None)).unwrap();
        assert_eq!(rig.hear_numbered(1), None);
        rig
    };
    for number in [0, 1, 3] {
        assert_eq!(
            started().hear_numbered(number),
            Some(Violation::Sequence {
                expected: 2,
                number
            })
        );
    }
    assert_eq!(
        started().hear(0, Body::Noop(None)).err(),
        Some(Violation::Unnumbered)
    );
}

#[test]
fn nothing_may_be_used_that_was_not_agreed() {
    let lacking = |feature| Rig::agreed(UNNUMBERED.without(feature));
    let refused = |feature| Some(Violation::NotAgreed(feature));
    let (echo, goodbye, pull) = (Features::ECHO, Features::GOODBYE, Features::PULL);
    assert_eq!(
        lacking(echo).hear_signal(Signal::EchoReq { stamp: 1 }),
        refused(echo)
    );
    assert_eq!(
        lacking(goodbye).hear_signal(Signal::Goodbye(0)),
        refused(goodbye)
    );
    assert_eq!(
        lacking(pull).hear_request(Request::Pull).err(),
        refused(pull)
    );
    assert_eq!(lacking(pull).hear_numbered(0), refused(Features::SEQUENCE));

    let mut rig = lacking(echo.with(goodbye));
    rig.channel.ask_echo();
    assert!(!rig.channel.send_goodbye(&mut rig.device, 0, rig.clock));
    assert_eq!(rig.post_queued(), []);
}

#[test]
fn a_message_may_be_as_large_as_was_agreed_and_no_larger() {
    let header = lnet_header(1, 0);
    for (features, limit) in [(UNNUMBERED, 36864), (Features::SHORT_GET, 4096)] {
        for size in [limit, limit + 1] {
            let (mut rig, header) = (Rig::agreed(features), LnetHeader(&header));
            let body = Body::Immediate {
                header,
                payload: &[],
            };
            let mut message = rig.channel.agreement().message(0, false, body);
            (message.src, message.dst, message.spill) = (B, A, size - 120);
            let expected = (size > limit).then_some(Violation::TooLarge { size, limit });
            assert_eq!(rig.channel.receive(&message, seconds(0)).err(), expected);
        }
    }
}

#[test]
fn a_pull_sink_reports_after_its_reads_and_delivers_without_waiting_for_that_to_complete() {
    for own_key in [false, true] {
        let mut rig = Rig::agreed(UNNUMBERED);
        rig.device.keys_die_remotely = !own_key;
        rig.serve(Request::Pull, accept(100));
        assert_eq!(
            (rig.post_queued(), rig.post_queued()),
            (vec![Posted::Write], vec![])
        );
        rig.complete();
        if own_key {
            assert_eq!(
                (rig.post_queued(), rig.finished()),
                (vec![Posted::Invalidate], None)
            );
            rig.complete();
        }
        assert_eq!(rig.post_queued(), [report(Ending::PullDone, 100, 1)]);
        assert_eq!(
            (rig.finished(), rig.channel.is_busy()),
            (Some(Ok(100)), true)
        );
        assert_eq!((rig.drain(), rig.channel.is_busy()), (None, false));
    }
}

#[test]
fn a_pull_source_ends_only_when_its_key_is_dead_and_may_be_read_in_part() {
    for count in [0, 100, LEN] {
        let mut rig = Rig::agreed(UNNUMBERED);
        let cookie = rig.begin(Role::PullSource);
        assert_eq!((rig.drain(), rig.credits()), (None, (7, 7, 0)));
        rig.hear(1, ending(Ending::PullDone, cookie, count as i32))
            .unwrap();
        assert_eq!(
            (rig.post_queued(), rig.finished()),
            (vec![Posted::Invalidate], None)
        );
        assert_eq!((rig.drain(), rig.credits()), (Some(Ok(count)), (8, 8, 0)));
    }
    let mut rig = Rig::agreed(UNNUMBERED);
    let body = ending(
        Ending::PullDone,
        rig.begin(Role::PullSource),
        LEN as i32 + 1,
    );
    assert!(matches!(rig.hear(0, body), Err(Violation::Count { .. })));
}

#[test]
fn echoes_need_no_credit_and_fit_the_two_spare_buffers() {
    let mut rig = Rig::agreed(UNNUMBERED);
    (0..9).for_each(|_| rig.submit(Request::Immediate));
    rig.post_queued();
    let answers = [1, 2, 3, 4].map(|stamp| {
        assert_eq!(rig.hear_signal(Signal::EchoReq { stamp }), None);
        rig.post_queued()
    });
    let reply = |stamp| {
        vec![signal(Signal::EchoRep {
            stamp,
            held_micros: 0,
            late: 0,
        })]
    };
    assert_eq!(answers, [reply(1), reply(2), vec![], vec![]]);
    rig.complete();
    assert_eq!(rig.post_queued(), reply(4));
}

#[test]
fn an_echo_must_answer_a_request_and_only_once() {
    let mut rig = Rig::agreed(UNNUMBERED);
    let reply = |stamp| Signal::EchoRep {
        stamp,
        held_micros: 0,
        late: 0,
    };
    let refused = Some(Violation::Unexpected(Type::EchoRep));
    assert_eq!(rig.hear_signal(reply(0)), refused);
    rig.clock.now = seconds(1);
    rig.channel.ask_echo();
    let stamp = seconds(1).0;
    assert_eq!(rig.post_queued(), [signal(Signal::EchoReq { stamp })]);
    let heard = [stamp + 1, stamp, stamp].map(|stamp| rig.hear_signal(reply(stamp)));
    assert_eq!(heard, [refused, None, refused]);
}
