// SPDX-License-Identifier: GPL-2.0

//! The phases of a connection, and which side began it.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    ResolvingAddress,
    ResolvingRoute,
    Connecting,
    Accepting,
    Established,
    Closing,
}

impl Phase {
    pub fn name(self) -> &'static str {
        match self {
            Self::ResolvingAddress => "resolving_address",
            Self::ResolvingRoute => "resolving_route",
            Self::Connecting => "connecting",
            Self::Accepting => "accepting",
            Self::Established => "established",
            Self::Closing => "closing",
        }
    }
}

/// Who began a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    Dialled,
    Accepted,
}

impl Side {
    pub fn name(self) -> &'static str {
        match self {
            Self::Dialled => "dialled",
            Self::Accepted => "accepted",
        }
    }
}
