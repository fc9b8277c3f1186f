// SPDX-License-Identifier: GPL-2.0

//! The features and message sizes that two nodes negotiate by exchanging trailers.

use super::wire::{Features, Trailer, MAX_EAGER, MAX_MESSAGE};

/// Resuming needs the token, the count of messages, and a way to tell a close from a break.
const RESUME_NEEDS: Features = Features::VALUES
    .with(Features::SEQUENCE)
    .with(Features::GOODBYE);

/// The result of negotiation. Both sides compute the same one, with inbound and outbound swapped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Negotiated {
    pub features: Features,
    /// The largest message that the peer may send, and the largest that we may send.
    pub max_inbound: u32,
    pub max_outbound: u32,
}

impl Negotiated {
    /// No features, and the C driver's message size.
    pub const PLAIN: Self = Self {
        features: Features::NONE,
        max_inbound: MAX_MESSAGE as u32,
        max_outbound: MAX_MESSAGE as u32,
    };

    pub fn negotiate(ours: &Trailer, theirs: &Trailer) -> Self {
        let mut features = ours.features.within(theirs.features).within(Features::ALL);
        if !features.has(RESUME_NEEDS) || (ours.token, theirs.token) == (0, 0) {
            features = features.without(Features::RESUME);
        }
        let largest = if features.has(Features::EAGER.with(Features::VALUES)) {
            MAX_EAGER
        } else {
            MAX_MESSAGE
        };
        let size = |from: &Trailer, to: &Trailer| {
            let size = from.max_send.min(to.max_receive);
            size.min(largest as u32).max(MAX_MESSAGE as u32)
        };
        Self {
            features,
            max_inbound: size(theirs, ours),
            max_outbound: size(ours, theirs),
        }
    }

    pub fn has(&self, features: Features) -> bool {
        self.features.has(features)
    }
}
