// SPDX-License-Identifier: GPL-2.0

//! What the RDMA connection manager reports.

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
    /// An event that no connection of ours acts on, or that a later kernel added.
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

/// Why a connection request was rejected.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rejection {
    NoListener,
    StaleConnection,
    /// The peer's listener rejected it, and gives its reason in the private data.
    Consumer,
    Other,
}

/// An RDMA CM event, with its status and private data.
#[derive(Clone, Copy, Debug)]
pub struct CmEvent<'a> {
    pub event: Event,
    pub status: i32,
    /// The peer's private data, perhaps padded.
    pub data: &'a [u8],
    /// What `status` means if the event is [`Event::Rejected`].
    pub rejection: Rejection,
}
