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
