// SPDX-License-Identifier: GPL-2.0

//! What must hold whatever bytes a peer sends.

#[path = "../../tests/host/list.rs"]
mod list;
mod resume;
mod session;

use ko2iblnd::proto::handshake::{Host, Offer, Reaction};
use ko2iblnd::proto::negotiated::Negotiated;
use ko2iblnd::proto::nid::Nid;
use ko2iblnd::proto::reason::Reason;
use ko2iblnd::proto::wire::{Body, Message, Reject, Signal, Version};

/// Takes `input` as a message, as a reject, and as the script of a session with a channel.
pub fn check(input: &[u8]) {
    check_message(input);
    check_reject(input);
    session::run(input);
}

fn check_message(input: &[u8]) {
    let message = match Message::decode(input) {
        Ok(message) => message,
        Err(why) => return assert!(why.to_string().is_ascii()),
    };
    if let Body::PutAck { sink, .. }
    | Body::GetReq { sink, .. }
    | Body::PullReq { source: sink, .. } = message.body
    {
        let total: u64 = sink.frags().map(|frag| u64::from(frag.len)).sum();
        assert!((1..=257).contains(&sink.frags().count()));
        assert!(total <= 1 << 20 && sink.frags().all(|frag| frag.len > 0));
    }

    let mut again = vec![0; input.len()];
    let head = message.encode(&mut again).expect("it cannot have grown");
    again.truncate(head);
    again.extend_from_slice(message.body.payload());
    assert_eq!(Message::decode(&again), Ok(message));

    if let Body::Noop(Some(theirs)) | Body::ConnAck(_, Some(theirs)) = message.body {
        let negotiated = Negotiated::negotiate(&theirs, &theirs);
        assert!((4096..=36864).contains(&negotiated.max_outbound) && negotiated.features.0 < 512);
    }
    if let Body::Signal(Signal::Goodbye(cause)) = message.body {
        assert!(Reason::Goodbye(cause).to_string().is_ascii());
    }
    check_handshake(&message, input);
}

/// Both judges are given the ends that the message names, so that it can get past those checks.
fn check_handshake(message: &Message<'_>, input: &[u8]) {
    let host = Host {
        local: message.dst,
        max_depth: 32,
    };
    let offer = Offer::new(32);
    for verdict in [
        host.judge(message),
        offer.judge(message.dst, message.src.nid, input),
    ] {
        match verdict {
            Ok(agreed) => {
                assert!((2..=32).contains(&agreed.depth));
                assert!((1..=257).contains(&agreed.max_frags));
                assert_ne!(agreed.peer.nid, Nid::ANY);
            }
            Err(refusal) => {
                let reject = refusal.reject(Some((message.version, host)));
                let heard = Reject::decode(&reject.encode()).expect("our own reject");
                assert_eq!(heard.why, reject.why);
                assert!(Reason::Refused(refusal).to_string().is_ascii());
            }
        }
    }
}

fn check_reject(input: &[u8]) {
    let Some(reject) = Reject::decode(input) else {
        return;
    };
    assert!(Reason::Rejected(reject).to_string().is_ascii());
    let offer = Offer::new(32);
    // An offer that is made again at once must be smaller, or a peer could keep us spinning.
    if let Reaction::Lower(next) = offer.react(&reject) {
        assert!(next.depth <= offer.depth && next.max_frags <= offer.max_frags);
        assert!(
            next.depth < offer.depth
                || next.max_frags < offer.max_frags
                || next.version == Version::V1
        );
    }
}
