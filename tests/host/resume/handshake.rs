// SPDX-License-Identifier: GPL-2.0

//! The bytes of the handshake that resumes a session, as the wire manual gives them.

use crate::support::{agreement, encoded, patched, A, B};
use ko2iblnd::base::time::Duration;
use ko2iblnd::proto::handshake::{self, Agreement, Host, Offer, Redial, Refusal};
use ko2iblnd::proto::wire::*;

const TOKEN: Token = Token(0x1817_1615_1413_1211);
const OURS: Position = Position {
    epoch: 0x0201,
    granted: 0x0403,
    received: 0x0807_0605,
};
const THEIRS: Position = Position {
    granted: 7,
    received: 9,
    ..OURS
};

/// A's attempt to resume its session with B.
fn redial() -> Redial {
    Redial {
        token: TOKEN,
        agreement: agreement(Version::V2, 8),
        ours: OURS,
        patience: Duration::secs(1),
    }
}

fn at_b() -> Agreement {
    Agreement {
        local: B,
        peer: A,
        ..redial().agreement
    }
}

#[test]
fn a_request_has_the_token_for_an_incarnation_and_the_position_for_its_parameters() {
    let bytes = encoded(&redial().request(false));
    assert_eq!(bytes[4..8], [0x12, 0, 0xc0, 0x81]);
    assert_eq!(bytes[24..32], A.stamp.0.to_le_bytes());
    assert_eq!(bytes[40..48], *b"\x11\x12\x13\x14\x15\x16\x17\x18");
    assert_eq!(bytes[48..], [1, 2, 3, 4, 5, 6, 7, 8]);
}

#[test]
fn a_reply_has_the_position_and_no_trailer() {
    let bytes = encoded(&at_b().accept_resumption(OURS, false));
    assert_eq!(bytes[4..8], [0x12, 0, 0xc1, 0x81]);
    assert_eq!(bytes[40..48], A.stamp.0.to_le_bytes());
    assert_eq!(bytes[48..], [1, 2, 3, 4, 5, 6, 7, 8]);
}

#[test]
fn both_are_understood_in_either_byte_order_and_with_a_checksum() {
    for (order, summed) in [(Order::Little, true), (Order::Big, false)] {
        let sent = |message| encoded(&Message { order, ..message });
        let request = sent(redial().request(summed));
        let asked = handshake::resumption(&Message::decode(&request).unwrap());
        assert_eq!(asked, Some((TOKEN, OURS)));
        let reply = sent(at_b().accept_resumption(THEIRS, summed));
        assert_eq!(redial().judge(&reply), Ok(THEIRS));
    }
}

#[test]
fn no_other_message_asks_to_resume() {
    let request = encoded(&redial().request(false));
    for other in [
        encoded(&Offer::new(8).request(A, B.nid, Features::ALL, false)),
        encoded(&at_b().accept_resumption(OURS, false)),
        patched(&request, 4, &[0x11]),
        patched(&request, 7, &[0x82]),
    ] {
        let message = Message::decode(&other).unwrap();
        assert_eq!(handshake::resumption(&message), None, "{message:?}");
    }
}

#[test]
fn a_node_that_takes_it_for_an_ordinary_request_finds_it_stale() {
    let host = Host {
        local: B,
        max_depth: 8,
    };
    assert_eq!(host.judge(&redial().request(false)), Err(Refusal::Stale));
}

#[test]
fn a_reply_must_name_both_ends_and_repeat_the_epoch() {
    let reply = encoded(&at_b().accept_resumption(THEIRS, false));
    for field in [16, 24, 32, 40, 48] {
        let wrong = patched(&reply, field, &[reply[field] ^ 0x10]);
        assert_eq!(redial().judge(&wrong), Err(Refusal::Stale), "at {field}");
    }
    let ordinary = encoded(&at_b().accept(&Features::NONE.into(), false));
    let unexpected = Err(Refusal::Unexpected(Type::ConnAck));
    assert_eq!(redial().judge(&ordinary), unexpected);
    let short = redial().judge(&reply[..55]);
    assert!(matches!(short, Err(Refusal::Malformed(_))), "{short:?}");
}

#[test]
fn a_session_that_is_not_ready_is_refused_as_a_race() {
    assert_eq!(Refusal::NotYet.reject(None).why, Why::CONN_RACE);
}
