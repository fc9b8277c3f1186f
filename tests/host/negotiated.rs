// SPDX-License-Identifier: GPL-2.0

//! What two trailers negotiate.

use crate::support::FULL;
use ko2iblnd::proto::negotiated::Negotiated;
use ko2iblnd::proto::wire::{Features, Trailer};
use proptest::prelude::*;

prop_compose! {
    fn trailer()(bits in any::<u32>(), max_receive in 0..70_000u32, max_send in 0..70_000u32) -> Trailer {
        Trailer { features: Features(bits), max_receive, max_send, ..FULL }
    }
}

proptest! {
    #[test]
    fn both_sides_settle_alike_and_within_what_each_offered(one in trailer(), other in trailer()) {
        let (ours, theirs) = (Negotiated::negotiate(&one, &other), Negotiated::negotiate(&other, &one));
        prop_assert_eq!(ours.features.0, one.features.0 & other.features.0 & 0xff);
        prop_assert_eq!((ours.features, ours.max_inbound), (theirs.features, theirs.max_outbound));
        let most = one.max_receive.min(other.max_send).clamp(4096, 36864);
        let expected = if ours.features.0 & 12 == 12 { most } else { 4096 };
        prop_assert_eq!(ours.max_inbound, expected);
    }
}

#[test]
fn features_are_shown_by_name() {
    assert_eq!(Features(0x8000_0049).to_string(), "short_get, eager, echo");
    assert_eq!(Features::NONE.to_string(), "");
}

#[test]
fn resuming_needs_a_token_and_on_both_sides_its_bit_values_numbers_and_goodbyes() {
    let resumes = |dialler: u32, acceptor: u32, token| {
        let (dialler, acceptor) = (Features(dialler).into(), Features(acceptor).into());
        let acceptor = Trailer { token, ..acceptor };
        [(&dialler, &acceptor), (&acceptor, &dialler)]
            .map(|(ours, theirs)| Negotiated::negotiate(ours, theirs).has(Features::RESUME))
    };
    let needed = 256 | 128 | 32 | 4;
    assert_eq!(resumes(needed, needed, 7), [true; 2]);
    assert_eq!(resumes(511, 511, 0), [false; 2]);
    for bit in [256, 128, 32, 4] {
        assert_eq!(resumes(511 - bit, 511, 7), [false; 2]);
        assert_eq!(resumes(511, 511 - bit, 7), [false; 2]);
    }
}
