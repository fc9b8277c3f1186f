// SPDX-License-Identifier: GPL-2.0

//! The decoder and the encoder, against captured bytes and the layouts' offsets.

use crate::support::{captured, captures, encoded, patched, A, B};
use ko2iblnd::base::frags::{Frag, RemoteKey};
use ko2iblnd::proto::nid::Incarnation;
use ko2iblnd::proto::wire::*;

const C_DEFAULTS: Params = Params {
    depth: 8,
    max_frags: 257,
    max_message: 4096,
};

/// The captured messages that are valid: all but the reject and the last.
fn valid_captures() -> impl Iterator<Item = crate::support::Capture> {
    let mut all = captures();
    all.pop();
    all.into_iter().filter(|it| it.name != "REJECT")
}

fn body_of(bytes: &[u8]) -> Body<'_> {
    Message::decode(bytes).unwrap().body
}

fn sink_of(bytes: &[u8]) -> Descriptor<'_> {
    match body_of(bytes) {
        Body::PutAck { sink, .. } | Body::GetReq { sink, .. } => sink,
        other => panic!("{other:?}"),
    }
}

#[track_caller]
fn assert_refused(bytes: &[u8], why: Malformed) {
    assert_eq!(Message::decode(bytes), Err(why));
}

/// `bytes` with its length field made true.
pub fn sealed(bytes: &[u8]) -> Vec<u8> {
    patched(bytes, 8, &(bytes.len() as u32).to_le_bytes())
}

/// A captured PUT_ACK or GET_REQ, given other fragments.
pub fn with_frags(name: &str, frags: &[Frag]) -> Vec<u8> {
    let mut bytes = captured(name, 0);
    bytes.truncate(bytes.len() - 16);
    bytes.extend((frags.len() as u32).to_le_bytes());
    for frag in frags {
        bytes.extend(frag.len.to_le_bytes());
        bytes.extend(frag.addr.to_le_bytes());
    }
    sealed(&bytes)
}

/// What a big-endian sender makes of a message: cookies and LNet's header stay as they are.
pub fn swapped(little: &[u8]) -> Vec<u8> {
    let mut fields = vec![(0, 4), (4, 2), (8, 4), (12, 4)];
    fields.extend([16, 24, 32, 40].map(|at| (at, 8)));
    match little[6] {
        0xc0 | 0xc1 => fields.extend([(48, 2), (50, 2), (52, 4)]),
        0xd3 | 0xd5 | 0xd7 => fields.push((56, 4)),
        code @ (0xd4 | 0xd6) => {
            let start = if code == 0xd4 { 64 } else { 128 };
            fields.extend([(start, 4), (start + 4, 4)]);
            for at in (start + 8..little.len()).step_by(12) {
                fields.extend([(at, 4), (at + 4, 8)]);
            }
        }
        _ => {}
    }
    let mut big = little.to_vec();
    for (at, len) in fields {
        big[at..at + len].reverse();
    }
    big
}

fn pages(count: u64) -> Vec<Frag> {
    let frag = |n| Frag {
        addr: 0xffff_8880_0000_0001 + n * 8192,
        len: 4000 + n as u32 % 7,
    };
    (0..count).map(frag).collect()
}

#[test]
fn captured_messages_decode_and_encode_to_the_same_bytes() {
    assert_eq!(valid_captures().count(), 16);
    for capture in valid_captures() {
        let message = Message::decode(&capture.bytes).unwrap();
        let (from, to) = if capture.from_a { (A, B) } else { (B, A) };
        let name = capture.name.split('/').next().unwrap();
        assert_eq!(message.body.kind().name(), name);
        assert_eq!((message.src.nid, message.dst.nid), (from.nid, to.nid));
        assert_eq!(
            (message.order, message.version),
            (Order::Little, Version::V2)
        );
        assert_eq!(encoded(&message), capture.bytes, "{name}");
    }
}

#[test]
fn the_captured_reject_decodes_and_encodes_to_the_same_bytes() {
    let reject = Reject {
        version: Version::V2,
        why: Why(7),
        detail: Some((B.stamp, C_DEFAULTS)),
    };
    assert_eq!(Reject::decode(&captured("REJECT", 0)), Some(reject));
    assert_eq!(reject.encode()[..], captured("REJECT", 0));
}

#[test]
fn the_capture_with_a_wrong_checksum_is_refused() {
    let bytes = captures().pop().unwrap().bytes;
    assert_refused(&bytes, Malformed::Checksum);
    assert!(Message::decode(&patched(&bytes, 12, &[0; 4])).is_ok());
}

#[test]
fn captured_fields_have_their_meaning() {
    let noop = captured("NOOP", 0);
    let noop = Message::decode(&noop).unwrap();
    assert_eq!((noop.credits, noop.src, noop.dst), (4, A, B));
    assert_eq!(body_of(&captured("CONNREQ", 1)), Body::ConnReq(C_DEFAULTS));

    let frag = Frag {
        addr: 0xffff_8880_073e_7000,
        len: 8192,
    };
    let ack = Body::PutAck {
        source: Cookie(0x6b5),
        cookie: Cookie(0x702),
        sink: Descriptor::single(RemoteKey(0xe589), frag),
    };
    assert_eq!(body_of(&captured("PUT_ACK", 0)), ack);
    let done = Body::End {
        kind: Ending::GetDone,
        cookie: Cookie(0x38d),
        status: 8192,
    };
    assert_eq!(body_of(&captured("GET_DONE", 0)), done);

    let bytes = captured("GET_REQ", 0);
    let Body::GetReq {
        header,
        cookie,
        sink,
    } = body_of(&bytes)
    else {
        panic!("not a GET_REQ");
    };
    assert_eq!(
        (header.kind(), header.get_portal()),
        (Some(LnetType::Get), 52)
    );
    assert_eq!((cookie.0, sink.key.0, sink.total()), (0x38d, 0x18e3a, 8192));
}

#[test]
fn put_nak_has_the_layout_of_put_done_and_a_signed_status() {
    let bytes = patched(&captured("PUT_DONE", 0), 6, &[0xd3]);
    let bytes = patched(&bytes, 56, &[0xc3, 0xff, 0xff, 0xff]);
    let nak = Body::End {
        kind: Ending::PutNak,
        cookie: Cookie(0x702),
        status: -61,
    };
    assert_eq!(body_of(&bytes), nak);
    assert_eq!(encoded(&Message::decode(&bytes).unwrap()), bytes);
}

#[test]
fn checksums_of_either_signedness_are_accepted() {
    let stamps = patched(&captured("CONNREQ", 1), 24, &1u64.to_le_bytes());
    let vector = patched(&stamps, 40, &[0; 8]);
    for (signedness, sum) in [
        (Signedness::Unsigned, 0xfcc6_117a_u32),
        (Signedness::Signed, 0x4b46_017a),
    ] {
        assert_eq!(checksum(vector.clone(), signedness), sum);
        let summed = patched(&vector, 12, &sum.to_le_bytes());
        assert_eq!(checksum(summed.clone(), signedness), sum);
        assert!(Message::decode(&summed).unwrap().summed);
        assert_refused(&patched(&summed, 48, &[9]), Malformed::Checksum);
    }
}

#[test]
fn a_sum_of_zero_is_sent_as_one() {
    assert_eq!(checksum([0; 48], Signedness::Unsigned), 1);
}

#[test]
fn our_checksum_covers_the_payload() {
    let plain = captured("IMMEDIATE/REPLY", 0);
    let add = |sum: u32, byte: &u8| sum.rotate_left(1).wrapping_add((*byte).into());
    let sum = plain.iter().fold(0, add);
    let mut message = Message::decode(&plain).unwrap();
    message.summed = true;
    assert_eq!(encoded(&message), patched(&plain, 12, &sum.to_le_bytes()));
}

#[test]
fn big_endian_messages_mean_the_same() {
    for capture in valid_captures() {
        let little = patched(&capture.bytes, 12, &[0; 4]);
        let big = swapped(&little);
        let mut message = Message::decode(&big).unwrap();
        assert_eq!(message.order, Order::Big);
        assert_eq!(encoded(&message), big, "{}", capture.name);
        message.order = Order::Little;
        assert_eq!(encoded(&message), little, "{}", capture.name);
    }
}

#[test]
fn a_big_endian_checksum_is_over_the_bytes_as_sent() {
    let big = swapped(&captured("NOOP", 0));
    let sum = checksum(big.clone(), Signedness::Unsigned);
    assert!(Message::decode(&patched(&big, 12, &sum.to_be_bytes())).is_ok());
    assert_refused(&patched(&big, 12, &sum.to_le_bytes()), Malformed::Checksum);
}

#[test]
fn version_1_has_the_same_layouts() {
    for capture in valid_captures() {
        let bytes = patched(&patched(&capture.bytes, 12, &[0; 4]), 4, &[0x11]);
        let message = Message::decode(&bytes).unwrap();
        assert_eq!(message.version, Version::V1);
        assert_eq!(encoded(&message), bytes);
    }
}

#[test]
fn descriptors_hold_257_fragments() {
    for (name, len) in [("PUT_ACK", 3156), ("GET_REQ", 3220)] {
        let little = with_frags(name, &pages(257));
        assert_eq!(little.len(), len);
        for bytes in [swapped(&little), little] {
            assert_eq!(sink_of(&bytes).frags().collect::<Vec<_>>(), pages(257));
            assert_eq!(encoded(&Message::decode(&bytes).unwrap()), bytes);
        }
    }
}

#[test]
fn bad_descriptors_are_refused() {
    let frag = |addr, len| Frag { addr, len };
    for name in ["PUT_ACK", "GET_REQ"] {
        assert_refused(&with_frags(name, &[]), Malformed::FragCount(0));
        assert_refused(&with_frags(name, &pages(258)), Malformed::FragCount(258));
        let one = with_frags(name, &pages(1));
        let count = |n: u32| patched(&one, one.len() - 16, &n.to_le_bytes());
        assert_refused(&count(u32::MAX), Malformed::FragCount(u32::MAX));
        assert_refused(&count(2), Malformed::Short(one.len()));

        assert_eq!(
            sink_of(&with_frags(name, &[frag(0, 1 << 20)])).total(),
            1 << 20
        );
        for frags in [
            [frag(0, 1), frag(1, 0)],
            [frag(0, 1), frag(u64::MAX, 2)],
            [frag(0, 1), frag(1, 1 << 20)],
            [frag(0, 2), frag(2, u32::MAX)],
        ] {
            assert_refused(&with_frags(name, &frags), Malformed::FragRange);
        }
    }
}

#[test]
fn bad_headers_are_refused() {
    let noop = captured("NOOP", 0);
    for magic in [0, 0x0be9_1b90, 0x4572_6963_u32] {
        let bytes = patched(&noop, 0, &magic.to_le_bytes());
        assert_refused(&bytes, Malformed::Magic(magic));
    }
    for version in [0, 0x10, 0x13, 0x1200_u16] {
        let bytes = patched(&noop, 4, &version.to_le_bytes());
        assert_refused(&bytes, Malformed::Version(version));
    }
    for code in (0..=255).filter(|code| !matches!(code, 0xc0 | 0xc1 | 0xd0..=0xd7 | 0xe0..=0xe4)) {
        assert_refused(&patched(&noop, 6, &[code]), Malformed::Type(code));
    }
    for claimed in [49, u32::MAX] {
        let (bytes, received) = (patched(&noop, 8, &claimed.to_le_bytes()), 48);
        assert_refused(&bytes, Malformed::Length { claimed, received });
    }
    assert_refused(&patched(&noop, 8, &[47]), Malformed::Short(47));
    assert_refused(&patched(&noop, 16, &[0xff; 8]), Malformed::AnySource);
}

#[test]
fn every_truncation_is_refused() {
    for capture in valid_captures() {
        let whole = patched(&capture.bytes, 12, &[0; 4]);
        for len in 0..whole.len() {
            assert!(Message::decode(&whole[..len]).is_err());
            // The rest is still in the buffer, but the message disowns it.
            let disowned = patched(&whole, 8, &(len as u32).to_le_bytes());
            let why = match len {
                120.. if capture.name.starts_with("IMM") => Malformed::Header(Type::Immediate),
                _ => Malformed::Short(len),
            };
            assert_refused(&disowned, why);
        }
    }
}

#[test]
fn a_request_carries_only_the_lnet_types_that_move_data_its_way() {
    for lnet_type in 0..=5 {
        let put = patched(&captured("PUT_REQ", 0), 72, &[lnet_type]);
        let wrong = (!matches!(lnet_type, 1 | 3)).then_some(Malformed::Header(Type::PutReq));
        assert_eq!(Message::decode(&put).err(), wrong);
        let get = patched(&captured("GET_REQ", 0), 72, &[lnet_type]);
        let wrong = (lnet_type != 2).then_some(Malformed::Header(Type::GetReq));
        assert_eq!(Message::decode(&get).err(), wrong);
    }
    let huge = patched(&captured("PUT_REQ", 0), 76, &[1, 0, 0x10, 0]);
    assert_refused(&huge, Malformed::Header(Type::PutReq));
    let laden = patched(&captured("GET_REQ", 0), 76, &[1]);
    assert_refused(&laden, Malformed::Header(Type::GetReq));
}

#[test]
fn bytes_past_the_length_are_ignored() {
    for capture in valid_captures() {
        let padded = [&capture.bytes[..], b"o2ib-rs1\x03\0\0\0", &[0xa5; 128]].concat();
        assert_eq!(Message::decode(&padded), Message::decode(&capture.bytes));
    }
}

#[test]
fn features_need_the_tag() {
    let both = Features::SHORT_GET.with(Features::REMOTE_INVALIDATE);
    for (trailer, features) in [
        (&b"o2ib-rs1\x03\0\0\0"[..], Some(both)),
        (b"o2ib-rs1\x01\0\0\0", Some(Features::SHORT_GET)),
        (b"o2ib-rs1\0\0\0\0", Some(Features::NONE)),
        (b"o2ib-rs2\x03\0\0\0", None),
        (b"o2ib-rs1\x03\0\0", None),
    ] {
        for (name, body) in [
            ("NOOP", Body::Noop(features.map(Trailer::from))),
            (
                "CONNACK",
                Body::ConnAck(C_DEFAULTS, features.map(Trailer::from)),
            ),
        ] {
            let bytes = sealed(&[&captured(name, 0), trailer].concat());
            assert_eq!(body_of(&bytes), body);
            if features.is_some() {
                assert_eq!(encoded(&Message::decode(&bytes).unwrap()), bytes);
            }
        }
    }
}

#[test]
fn encoding_needs_room_for_all_but_the_payload() {
    let bytes = captured("GET_REQ", 0);
    let message = Message::decode(&bytes).unwrap();
    assert_eq!(message.encode(&mut [0; MAX_HEAD]), Some(148));
    assert!((0..148).all(|len| message.encode(&mut vec![0; len]).is_none()));
    assert_eq!((MAX_MESSAGE, MAX_MESSAGE - PAYLOAD_AT), (4096, 3976));
}

#[test]
fn rejects_come_padded_swapped_short_or_under_the_generic_magic() {
    let little = captured("REJECT", 0);
    let whole = Reject::decode(&little).unwrap();
    let mut big = little.clone();
    for field in [0..4, 4..6, 8..16, 16..18, 18..20, 20..24] {
        big[field].reverse();
    }
    let padded = [&little[..], &[0; 124]].concat();
    let generic = patched(&little, 0, &[0x63, 0x69, 0x72, 0x45]);
    for bytes in [big, padded, generic] {
        assert_eq!(Reject::decode(&bytes), Some(whole));
    }
    for len in 0..24 {
        let bare = (len >= 7).then_some(Reject {
            detail: None,
            ..whole
        });
        assert_eq!(Reject::decode(&little[..len]), bare);
    }
    let old = Reject::decode(&patched(&little, 4, &[0x11])).unwrap();
    assert_eq!((old.version, old.detail), (Version::V1, None));
    assert_eq!(Reject::decode(&patched(&little, 4, &[0x13])), None);
    assert_eq!(Reject::decode(&[0; 148]), None);
}

#[test]
fn reject_reasons_have_their_codes() {
    let reasons = [
        Why::CONN_RACE,
        Why::NO_RESOURCES,
        Why::FATAL,
        Why::CONN_UNCOMPAT,
        Why::CONN_STALE,
        Why::RDMA_FRAGS,
        Why::MSG_QUEUE_SIZE,
        Why::INVALID_SRV_ID,
        Why::EARLY,
    ];
    assert_eq!(reasons.map(|why| why.0), [1, 2, 3, 4, 5, 6, 7, 8, 9]);
    assert_eq!(Incarnation::UNKNOWN.0, 0);
}
