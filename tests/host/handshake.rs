// SPDX-License-Identifier: GPL-2.0

//! Each request that is refused, each acceptance, and each reaction to a refusal.

use crate::support::{agreement, captured, encoded, patched, A, B};
use ko2iblnd::base::errno::Errno;
use ko2iblnd::proto::handshake::{Agreement, Host, Offer, Reaction, Refusal, Trailers};
use ko2iblnd::proto::nid::{Incarnation, Nid};
use ko2iblnd::proto::wire::{Features, Malformed, Message, Reject, Type, Version, Why};

const HOST: Host = Host {
    local: B,
    max_depth: 8,
};

/// The captured request at depth 8, with some bytes changed.
fn request(changes: &[(usize, &[u8])]) -> Vec<u8> {
    let change = |bytes: Vec<u8>, &(at, field): &(usize, &[u8])| patched(&bytes, at, field);
    changes.iter().fold(captured("CONNREQ", 1), change)
}

fn judge(host: Host, bytes: &[u8]) -> Result<Agreement, Reject> {
    let request = Message::decode(bytes).unwrap();
    host.judge(&request)
        .map_err(|refusal| refusal.reject(Some((request.version, host))))
}

fn judge_reply(at: usize, field: &[u8]) -> Result<Agreement, Refusal> {
    Offer::new(8).judge(A, B.nid, &patched(&captured("CONNACK", 0), at, field))
}

/// The reaction to the captured reject, given another version, reason and limits.
fn react(offer: Offer, version: u8, why: Why, depth: u16, frags: u16) -> Reaction {
    let bytes = patched(&captured("REJECT", 0), 4, &[version, 0, why.0]);
    let limits = [depth.to_le_bytes(), frags.to_le_bytes()].concat();
    offer.react(&Reject::decode(&patched(&bytes, 16, &limits)).unwrap())
}

fn met(depth: u16) -> Offer {
    Offer {
        stamp: B.stamp,
        ..Offer::new(depth)
    }
}

#[test]
fn as_the_passive_side_we_answer_the_captured_dialogue_as_c_did() {
    let reject = judge(HOST, &captured("CONNREQ", 0)).unwrap_err();
    assert_eq!(reject.encode()[..], captured("REJECT", 0));
    let agreed = judge(HOST, &captured("CONNREQ", 1)).unwrap();
    let reply = agreed.accept(&Features::SHORT_GET.into(), false);
    assert_eq!(encoded(&reply), captured("CONNACK", 0));
}

#[test]
fn as_the_active_side_we_differ_from_the_captured_dialogue_by_one_flag() {
    let flagged = |skip| patched(&captured("CONNREQ", skip), 7, &[0x80]);
    let first = Offer::new(32);
    assert_eq!(
        encoded(&first.request(A, B.nid, Features::ALL, false)),
        flagged(0)
    );
    let reaction = first.react(&Reject::decode(&captured("REJECT", 0)).unwrap());
    assert_eq!(reaction, Reaction::Lower(met(8)));
    assert_eq!(
        encoded(&met(8).request(A, B.nid, Features::ALL, false)),
        flagged(1)
    );
    let padded = [captured("CONNACK", 0), vec![0; 140]].concat();
    assert_eq!(
        met(8).judge(A, B.nid, &padded),
        Ok(agreement(Version::V2, 8))
    );
}

#[test]
fn only_a_flagged_request_hears_our_features() {
    for flag in 0..=255 {
        let agreed = judge(HOST, &request(&[(7, &[flag])])).unwrap();
        let reply = encoded(&agreed.accept(&Features::SHORT_GET.into(), false));
        let trailer: &[u8] = if flag == 0x80 {
            b"o2ib-rs1\x01\0\0\0"
        } else {
            b""
        };
        assert_eq!(&reply[56..], trailer);
        let theirs = met(8).judge(A, B.nid, &reply).unwrap();
        let expected = match flag {
            0x80 => (Trailers::Asked, Trailers::Heard(Features::SHORT_GET.into())),
            _ => (Trailers::None, Trailers::None),
        };
        assert_eq!((agreed.trailers, theirs.trailers), expected);
    }
}

#[test]
fn with_every_feature_masked_both_sides_send_the_c_drivers_bytes() {
    let asked = met(8).request(A, B.nid, Features::NONE, false);
    assert_eq!(encoded(&asked), captured("CONNREQ", 1));
    let agreed = judge(HOST, &request(&[(7, &[0x80])])).unwrap();
    let reply = agreed.accept(&Features::NONE.into(), false);
    assert_eq!(encoded(&reply), captured("CONNACK", 0));
}

#[test]
fn an_acceptance_echoes_smaller_limits_and_states_4096() {
    let agreed = judge(HOST, &request(&[(48, &[3, 0, 32, 0, 0, 4, 0, 0])])).unwrap();
    let reply = encoded(&agreed.accept(&Features::NONE.into(), false));
    assert_eq!(reply[48..], [3, 0, 32, 0, 0, 16, 0, 0]);
}

#[test]
fn bad_requests_are_rejected_with_our_incarnation_and_limits() {
    let cases: [(usize, &[u8], u8); 9] = [
        (40, &[1], 5),
        (6, &[0xc1], 3),
        (48, &[9], 7),
        (48, &[1], 3),
        (48, &[0], 3),
        (50, &[2, 1], 6),
        (50, &[0, 0], 3),
        (52, &[1], 3),
        (20, &[1], 3),
    ];
    for (at, field, why) in cases {
        let reject = judge(HOST, &request(&[(at, field)])).unwrap_err();
        let expected = patched(&captured("REJECT", 0), 6, &[why]);
        assert_eq!(reject.encode()[..], expected, "{field:?} at {at}");
    }
}

#[test]
fn refusals_before_an_interface_is_known_reveal_none() {
    let (wanted, actual) = (A.nid, B.nid);
    for (refusal, why) in [
        (Refusal::UnprivilegedPort(1024), 3),
        (Refusal::Malformed(Malformed::Version(0x13)), 3),
        (Refusal::Early(wanted), 9),
        (Refusal::WrongNid { wanted, actual }, 3),
        (Refusal::Limit("max_handshakes"), 2),
        (Refusal::WrongDevice, 2),
        (Refusal::NoResources(Errno::ENOMEM), 2),
    ] {
        let expected = patched(&captured("REJECT", 0), 6, &[why]);
        assert_eq!(
            refusal.reject(None).encode()[..],
            patched(&expected, 8, &[0; 12])
        );
    }
}

#[test]
fn version_1_is_accepted_up_to_depth_8_and_cannot_negotiate() {
    let host = Host {
        max_depth: 32,
        ..HOST
    };
    let old = |at, field| judge(host, &request(&[(4, &[0x11]), (at, field)]));
    let reply = old(48, &[8])
        .unwrap()
        .accept(&Features::SHORT_GET.into(), false);
    assert_eq!(
        encoded(&reply),
        patched(&captured("CONNACK", 0), 4, &[0x11])
    );
    for (at, field, expected) in [
        (48, &[9][..], (Version::V1, Why::FATAL)),
        (50, &[2, 1], (Version::V1, Why::FATAL)),
        (40, &[1], (Version::V2, Why::CONN_STALE)),
    ] {
        let reject = old(at, field).unwrap_err();
        assert_eq!((reject.version, reject.why), expected);
    }
}

#[test]
fn only_refusals_that_the_peer_recovers_from_are_routine() {
    let depth = |theirs| Refusal::Depth { theirs, ours: 8 };
    let is_routine = |it: &Refusal| it.reject(None).why.is_routine();
    assert!([depth(32), Refusal::Stale, Refusal::Early(A.nid)]
        .iter()
        .all(is_routine));
    assert!(![depth(0), Refusal::WrongDevice].iter().any(is_routine));
}

#[test]
fn an_acceptance_may_lower_the_offer() {
    let agreed = judge_reply(48, &[4, 0, 0, 1, 0, 8, 0, 0]).unwrap();
    assert_eq!((agreed.depth, agreed.max_frags, agreed.peer), (4, 256, B));
}

#[test]
fn bad_acceptances_are_refused() {
    let (wanted, actual) = (B.nid, Nid(B.nid.0 + 1));
    let (theirs, ours) = (Version::V1, Version::V2);
    let cases: [(usize, &[u8], Refusal); 11] = [
        (12, &[1], Refusal::Malformed(Malformed::Checksum)),
        (6, &[0xc0], Refusal::Unexpected(Type::ConnReq)),
        (4, &[0x11], Refusal::Version { theirs, ours }),
        (48, &[9], Refusal::Depth { theirs: 9, ours: 8 }),
        (48, &[0], Refusal::Depth { theirs: 0, ours: 8 }),
        (
            50,
            &[2],
            Refusal::Frags {
                theirs: 258,
                ours: 257,
            },
        ),
        (
            50,
            &[0, 0],
            Refusal::Frags {
                theirs: 0,
                ours: 257,
            },
        ),
        (52, &[1], Refusal::MessageSize(4097)),
        (32, &[9], Refusal::Stale),
        (40, &[9], Refusal::Stale),
        (16, &[3], Refusal::WrongNid { wanted, actual }),
    ];
    for (at, field, refusal) in cases {
        assert_eq!(judge_reply(at, field), Err(refusal));
    }
}

#[test]
fn one_limit_is_lowered_a_round_and_only_strictly() {
    let offer = Offer::new(32);
    let fewer = Offer {
        max_frags: 256,
        ..met(32)
    };
    assert_eq!(
        react(offer, 0x12, Why::MSG_QUEUE_SIZE, 31, 256),
        Reaction::Lower(met(31))
    );
    assert_eq!(
        react(offer, 0x12, Why::RDMA_FRAGS, 8, 256),
        Reaction::Lower(fewer)
    );
    for depth in [0, 1, 32, 33] {
        assert_eq!(
            react(offer, 0x12, Why::MSG_QUEUE_SIZE, depth, 256),
            Reaction::GiveUp
        );
    }
    for frags in [0, 257, 258] {
        assert_eq!(
            react(offer, 0x12, Why::RDMA_FRAGS, 8, frags),
            Reaction::GiveUp
        );
    }
    assert_eq!(
        react(offer, 0x11, Why::MSG_QUEUE_SIZE, 8, 256),
        Reaction::GiveUp
    );
}

#[test]
fn stale_race_and_uncompat_are_retried_and_other_reasons_are_not() {
    for code in (0..=255).filter(|code| !matches!(code, 6 | 7)) {
        let expected = match code {
            1 | 4 | 5 => Reaction::Retry(met(32)),
            _ => Reaction::GiveUp,
        };
        assert_eq!(react(Offer::new(32), 0x12, Why(code), 8, 256), expected);
    }
}

#[test]
fn a_reject_without_an_incarnation_leaves_ours() {
    let bytes = patched(&captured("REJECT", 0), 6, &[1, 0, 0, 0, 0, 0, 0, 0, 0, 0]);
    let reaction = met(8).react(&Reject::decode(&bytes).unwrap());
    assert_eq!(reaction, Reaction::Retry(met(8)));
}

#[test]
fn fatal_from_a_version_1_peer_falls_back_once() {
    let old = Offer {
        version: Version::V1,
        depth: 8,
        max_frags: 257,
        stamp: Incarnation::UNKNOWN,
    };
    assert_eq!(react(met(32), 0x11, Why::FATAL, 0, 0), Reaction::Lower(old));
    assert_eq!(react(old, 0x11, Why::FATAL, 0, 0), Reaction::GiveUp);
    let expected = request(&[(4, &[0x11]), (40, &[0; 8])]);
    assert_eq!(
        encoded(&old.request(A, B.nid, Features::ALL, false)),
        expected
    );
}
