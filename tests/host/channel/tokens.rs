// SPDX-License-Identifier: GPL-2.0

//! What a token reads from its message's buffer, and what it makes of LNet's wishes.

use super::*;
use crate::support::{encoded, patched};
use ko2iblnd::base::errno::Errno;

const ORDERS: [Order; 2] = [Order::Little, Order::Big];

/// The token for `body`, and the bytes that it came in.
fn arrive(rig: &mut Rig, order: Order, body: Body<'_>) -> (RxToken, Vec<u8>) {
    let mut message = rig.channel.agreement().message(0, true, body);
    (message.src, message.dst, message.order) = (B, A, order);
    let bytes = encoded(&message);
    match rig
        .channel
        .receive(&Message::decode(&bytes).unwrap(), rig.clock.now)
    {
        Ok(Received::Request(token) | Received::Acked(token, _)) => (token, bytes),
        other => panic!("{other:?}"),
    }
}

fn source_for(bulk: Result<(Bulk<'_>, u32), Errno>) -> (RemoteKey, Vec<Frag>, u32) {
    let Ok((Bulk::Source(sink), len)) = bulk else {
        panic!("{bulk:?}");
    };
    (sink.key, sink.frags().collect(), len)
}

#[test]
fn lnet_gets_the_start_of_a_payload_and_never_what_lies_behind_it() {
    let put = lnet_header(1, 5);
    let (header, payload) = (LnetHeader(&put), b"hello");
    let body = Body::Immediate { header, payload };
    let (token, _) = arrive(&mut Rig::new(), Order::Little, body);
    for (wanted, delivery) in [
        (None, Delivery::Decline(Ok(()))),
        (Some(0), Delivery::Decline(Ok(()))),
        (Some(4), Delivery::Copy(Ok(4))),
        (Some(5), Delivery::Copy(Ok(5))),
        (Some(6), Delivery::Copy(Err(Errno::EPROTO))),
    ] {
        assert_eq!(token.delivery(wanted), delivery);
    }
}

#[test]
fn an_unmatched_get_is_an_error_and_an_unmatched_put_is_not() {
    for (request, status) in [(Request::Get, Err(Errno::ENODATA)), (Request::Put, Ok(()))] {
        let token = Rig::new().hear_request(request).unwrap();
        let deliveries = [None, Some(0), Some(1)].map(|wanted| token.delivery(wanted));
        let expected = [
            Delivery::Decline(status),
            Delivery::Decline(Ok(())),
            Delivery::Bulk,
        ];
        assert_eq!(deliveries, expected);
    }
}

#[test]
fn a_get_sink_is_found_again_without_another_look_at_the_checksum() {
    for order in ORDERS {
        let get = lnet_header(2, 0);
        let header = LnetHeader(&get);
        let body = Body::GetReq {
            header,
            cookie: THEIRS,
            sink: sink(),
        };
        let (token, bytes) = arrive(&mut Rig::new(), order, body);
        let bytes = patched(&bytes, 12, &[1, 2, 3, 4]);
        assert_eq!(Message::decode(&bytes), Err(Malformed::Checksum));
        let expected = (RemoteKey(1), vec![Frag { addr: 0, len: LEN }], 100);
        assert_eq!(source_for(token.bulk(&bytes, 100)), expected);
    }
}

#[test]
fn a_put_sink_may_want_less_than_was_offered_but_not_more() {
    for order in ORDERS {
        let mut rig = Rig::new();
        let cookie = rig.begin(Role::PutSource);
        let (token, bytes) = arrive(&mut rig, order, put_ack(cookie));
        let expected = (RemoteKey(1), vec![Frag { addr: 0, len: LEN }], LEN);
        assert_eq!(source_for(token.bulk(&bytes, LEN)), expected);
        assert_eq!(source_for(token.bulk(&bytes, LEN + 1)), expected);
        assert_eq!(token.bulk(&bytes, LEN - 1), Err(Errno::EPROTO));
    }
}

/// Every receive buffer has room for one beside a pointer.
#[test]
fn a_token_is_no_larger_than_a_pointer() {
    assert!(std::mem::size_of::<Option<RxToken>>() <= 8);
}
