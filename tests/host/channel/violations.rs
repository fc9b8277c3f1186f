// SPDX-License-Identifier: GPL-2.0

//! Well-formed messages that are out of turn.

use super::*;
use crate::support::{captured, patched};
use ko2iblnd::proto::credits::CreditViolation;

#[test]
fn both_nids_and_both_incarnations_must_match() {
    let honest = captured("IMMEDIATE/ACK", 0);
    let receive = |bytes: &[u8]| {
        Rig::new()
            .channel
            .receive(&Message::decode(bytes).unwrap(), seconds(0))
            .err()
    };
    assert_eq!(receive(&honest), None);
    for at in [16, 24, 32, 40] {
        assert_eq!(
            receive(&patched(&honest, at, &[9])),
            Some(Violation::Misaddressed)
        );
    }
}

#[test]
fn a_handshake_message_has_no_place_on_a_connection() {
    let reply = captured("CONNACK", 0);
    for (code, kind) in [(0xc0, Type::ConnReq), (0xc1, Type::ConnAck)] {
        let bytes = patched(&reply, 6, &[code]);
        let heard = Rig::new()
            .channel
            .receive(&Message::decode(&bytes).unwrap(), seconds(0));
        assert_eq!(heard.err(), Some(Violation::Unexpected(kind)));
    }
}

#[test]
fn credits_that_were_never_spent_are_refused() {
    let heard = Rig::new().hear(1, Body::Noop(None));
    assert!(matches!(
        heard,
        Err(Violation::Credits(CreditViolation::Overpaid { .. }))
    ));
}

#[test]
fn a_ninth_request_at_depth_8_is_refused() {
    for request in [Request::Immediate, Request::Put, Request::Get] {
        let mut rig = Rig::new();
        assert!((0..8).all(|_| rig.hear_request(request).is_ok()));
        let overspent = Violation::Credits(CreditViolation::Overspent);
        assert_eq!(rig.hear_request(request).err(), Some(overspent));
    }
}

#[test]
fn a_peer_that_ignores_its_reserved_credits_cannot_take_our_slots() {
    let mut rig = Rig::with(agreement(Version::V2, LIMITS.requests), Features::NONE);
    rig.device.partial_writes = u32::MAX;
    let refusal = (0..100).find_map(|_| {
        let token = match rig.hear_request(Request::Get) {
            Ok(token) => token,
            Err(violation) => return Some(violation),
        };
        rig.channel.answer(token, accept(LEN), rig.clock);
        rig.post_queued();
        rig.complete();
        None
    });
    assert_eq!(refusal, Some(Violation::TooManyRequests));
    (0..LIMITS.requests).for_each(|_| rig.submit(Request::Put));
    let mut posted = rig.post_queued();
    rig.complete();
    posted.extend(rig.post_queued());
    posted.retain(|it| matches!(it, Posted::Send(Outgoing::PutReq(_), _)));
    assert_eq!(posted.len(), LIMITS.requests.into());
}

#[test]
fn an_answer_must_be_of_the_kind_that_its_cookie_awaits() {
    for (role, awaited) in [
        (Role::PutSource, &[Type::PutAck, Type::PutNak][..]),
        (Role::PutSink, &[Type::PutDone]),
        (Role::GetSink, &[Type::GetDone]),
    ] {
        for kind in [
            None,
            Some(Ending::PutNak),
            Some(Ending::PutDone),
            Some(Ending::GetDone),
        ] {
            let mut rig = Rig::new();
            let cookie = rig.begin(role);
            let body = kind.map_or(put_ack(cookie), |kind| ending(kind, cookie, -5));
            let wrong = Violation::Cookie(body.kind(), cookie);
            let expected = (!awaited.contains(&body.kind())).then_some(wrong);
            assert_eq!(rig.hear(0, body).err(), expected);
            assert_eq!(rig.hear(0, body).err(), Some(wrong), "a second answer");
        }
    }
}

#[test]
fn an_unknown_or_spent_cookie_finishes_no_other_transfer() {
    let mut rig = Rig::new();
    let spent = rig.begin(Role::GetSink);
    rig.hear(0, ending(Ending::GetDone, spent, 0)).unwrap();
    assert_eq!(rig.drain(), Some(Ok(0)));
    let live = rig.begin(Role::GetSink);
    let near = (0..64).map(|bit| Cookie(live.0 ^ (1 << bit)));
    for cookie in near.chain([spent, Cookie(0), Cookie(u64::MAX)]) {
        let heard = rig.hear(0, ending(Ending::GetDone, cookie, 0));
        assert_eq!(heard.err(), Some(Violation::Cookie(Type::GetDone, cookie)));
    }
    assert_eq!(rig.drain(), None);
}

#[test]
fn a_count_must_fit_the_sink_and_a_put_must_fill_it() {
    for (role, kind, count) in [
        (Role::GetSink, Ending::GetDone, LEN + 1),
        (Role::PutSink, Ending::PutDone, LEN + 1),
        (Role::PutSink, Ending::PutDone, LEN - 1),
    ] {
        let mut rig = Rig::new();
        let body = ending(kind, rig.begin(role), count as i32);
        let (kind, sink) = (body.kind(), LEN);
        assert_eq!(
            rig.hear(0, body).err(),
            Some(Violation::Count { kind, count, sink })
        );
        let outcomes = outcomes(rig.channel.abort(Loss::Other));
        assert!(matches!(outcomes[..], [Err(_)]));
    }
}
