// SPDX-License-Identifier: GPL-2.0

//! What each connection-manager event means in each phase of a connection.

/// `enum rdma_cm_event_type`, whose values are user ABI.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    AddrResolved,
    AddrError,
    RouteResolved,
    RouteError,
    ConnectError,
    Unreachable,
    Rejected,
    Established,
    Disconnected,
    DeviceRemoval,
    AddrChange,
    /// One that no connection of ours acts on, or that a later kernel added.
    Other(u32),
}

impl Event {
    pub fn from_code(code: u32) -> Self {
        match code {
            0 => Self::AddrResolved,
            1 => Self::AddrError,
            2 => Self::RouteResolved,
            3 => Self::RouteError,
            6 => Self::ConnectError,
            7 => Self::Unreachable,
            8 => Self::Rejected,
            9 => Self::Established,
            10 => Self::Disconnected,
            11 => Self::DeviceRemoval,
            14 => Self::AddrChange,
            other => Self::Other(other),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    ResolvingAddress,
    ResolvingRoute,
    Connecting,
    Accepting,
    Established,
    Closing,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    Ignore,
    ResolveRoute,
    Connect,
    Establish,
    /// Handle what has already arrived, then close.
    Drain,
    Close,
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

    /// Bad news closes the connection in any phase. Good news out of turn is ignored, since the
    /// phase's own deadline still stands.
    pub fn step(self, event: Event) -> Step {
        use Event as E;
        match (self, event) {
            (Self::Closing, _) => Step::Ignore,
            (Self::ResolvingAddress, E::AddrResolved) => Step::ResolveRoute,
            (Self::ResolvingRoute, E::RouteResolved) => Step::Connect,
            (Self::Connecting | Self::Accepting, E::Established) => Step::Establish,
            (Self::Established, E::Disconnected) => Step::Drain,
            (Self::Established, E::AddrError | E::RouteError) => Step::Ignore,
            (_, E::AddrError | E::RouteError | E::ConnectError | E::Unreachable) => Step::Close,
            (_, E::Rejected | E::Disconnected | E::DeviceRemoval) => Step::Close,
            (_, E::AddrResolved | E::RouteResolved | E::Established) => Step::Ignore,
            (_, E::AddrChange | E::Other(_)) => Step::Ignore,
        }
    }
}
