// SPDX-License-Identifier: GPL-2.0

//! The bytes of what two of our nodes add to the protocol, as the wire manual gives them.

use crate::support::{captured, encoded, lnet_header, patched, FULL};
use crate::wire::sealed;
use ko2iblnd::proto::wire::*;

/// A message of this type, with the header of a captured NOOP.
fn message(code: u8, body: &[u8]) -> Vec<u8> {
    sealed(&[&patched(&captured("NOOP", 0), 6, &[code]), body].concat())
}

fn trailer(values: &[u8]) -> Result<Trailer, Malformed> {
    let bytes = message(0xd0, &[b"o2ib-rs1\xff\0\0\0", values].concat());
    match Message::decode(&bytes)?.body {
        Body::Noop(Some(trailer)) => Ok(trailer),
        other => panic!("{other:?}"),
    }
}

#[test]
fn values_are_a_type_a_length_and_four_bytes() {
    let values = b"\x01\x04\0\x90\0\0\x02\x04\0\x90\0\0\x03\x04\0\x10\0\0\x04\x04\x32\0\0\0\x05\x04\x08\0\0\0";
    let features = Features(0xff);
    assert_eq!(trailer(values), Ok(Trailer { features, ..FULL }));
    let bytes = message(0xd0, &[b"o2ib-rs1\xff\0\0\0", &values[..]].concat());
    assert_eq!(encoded(&Message::decode(&bytes).unwrap()), bytes);
}

#[test]
fn a_token_is_value_six_and_has_eight_bytes() {
    let value = b"\x06\x08\x01\x02\x03\x04\x05\x06\x07\x08";
    assert_eq!(trailer(value).map(|it| it.token), Ok(0x0807_0605_0403_0201));
    let bytes = message(0xd0, &[b"o2ib-rs1\xff\0\0\0", &value[..]].concat());
    assert_eq!(encoded(&Message::decode(&bytes).unwrap()), bytes);
    for broken in [&b"\x06\x04abcd"[..], b"\x06\x09abcdefghi", &value[..9]] {
        assert_eq!(trailer(broken), Err(Malformed::Trailer));
    }
}

#[test]
fn an_unknown_value_is_skipped_and_a_broken_one_is_refused() {
    let found = trailer(b"\x63\x03abc\x64\0\x04\x04\x07\0\0\0");
    assert_eq!(found.map(|it| (it.timeout, it.max_send)), Ok((7, 0)));
    for broken in [&b"\x01"[..], b"\x63\x02a", b"\x01\x03abc", b"\x01\x05abcde"] {
        assert_eq!(trailer(broken), Err(Malformed::Trailer));
    }
}

#[test]
fn signals_have_their_codes_and_must_be_whole() {
    let (stamp, held_micros) = (0x0807_0605_0403_0201, 0x0c0b_0a09);
    let body = [1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14];
    for (code, len, signal) in [
        (0xe2, 8, Signal::EchoReq { stamp }),
        (
            0xe3,
            14,
            Signal::EchoRep {
                stamp,
                held_micros,
                late: 0x0e0d,
            },
        ),
        (0xe4, 4, Signal::Goodbye(0x0403_0201)),
    ] {
        let bytes = message(code, &body[..len]);
        let decoded = Message::decode(&bytes).unwrap();
        assert_eq!(
            (decoded.body, encoded(&decoded)),
            (Body::Signal(signal), bytes.clone())
        );
        assert_eq!(is_echo_request(&bytes), code == 0xe2);
        let short = message(code, &body[..len - 1]);
        assert_eq!(Message::decode(&short), Err(Malformed::Short(47 + len)));
    }
}

#[test]
fn a_pull_request_describes_just_its_payload() {
    let pull = |kind, len| {
        let descriptor = [7, 0, 0, 0, 1, 0, 0, 0, 0, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0];
        let bytes = message(
            0xe0,
            &[&lnet_header(kind, len)[..], &[0; 8], &descriptor].concat(),
        );
        Message::decode(&bytes).map(|it| encoded(&it) == bytes)
    };
    assert_eq!([pull(1, 256), pull(3, 256)], [Ok(true); 2]);
    let refused = Err(Malformed::Header(Type::PullReq));
    assert_eq!([pull(2, 256), pull(1, 255), pull(1, 257)], [refused; 3]);
}

#[test]
fn a_numbered_message_has_its_own_version_which_no_handshake_has() {
    let numbered = |name| patched(&captured(name, 0), 4, &[0x12, 0x53]);
    let noop = numbered("NOOP");
    let decoded = Message::decode(&noop).unwrap();
    assert_eq!((decoded.numbered, decoded.version), (true, Version::V2));
    assert_eq!(encoded(&decoded), noop);
    assert_eq!(
        Message::decode(&numbered("CONNACK")),
        Err(Malformed::Version(0x5312))
    );
}

#[test]
fn only_a_payload_may_run_on_into_further_buffers_and_the_checksum_follows_it() {
    let payload: Vec<u8> = (0..9000u32).map(|at| at as u8).collect();
    let whole = message(0xd1, &[&lnet_header(1, 9000)[..], &payload].concat());
    let sum = checksum(whole.clone(), Signedness::Unsigned);
    let whole = patched(&whole, 12, &sum.to_le_bytes());
    let decode = |bytes: &[u8]| {
        Message::decode_chain(&bytes[..4096], bytes[4096..].chunks(4096)).map(|it| it.spill)
    };
    assert_eq!(decode(&whole), Ok(9120 - 4096));
    assert_eq!(
        decode(&patched(&whole, 9119, &[0xff])),
        Err(Malformed::Checksum)
    );
    let (claimed, received) = (9120, 9119);
    assert_eq!(
        decode(&whole[..9119]),
        Err(Malformed::Length { claimed, received })
    );
    let unsummed = patched(&whole, 12, &[0; 4]);
    let boastful = patched(&unsummed, 76, &9001u32.to_le_bytes());
    assert_eq!(decode(&boastful), Err(Malformed::Header(Type::Immediate)));
    let received = 4096;
    assert_eq!(
        decode(&patched(&unsummed, 6, &[0xd0])),
        Err(Malformed::Length { claimed, received })
    );
}
