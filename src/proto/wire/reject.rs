// SPDX-License-Identifier: GPL-2.0

//! The private data of a refused connection request.

use super::bytes::Writer;
use super::*;
use crate::proto::nid::Incarnation;
use core::fmt;

const REJECT_SIZE: usize = 24;

/// The reason code. A peer may send any value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Why(pub u8);

impl Why {
    pub const CONN_RACE: Self = Self(1);
    pub const NO_RESOURCES: Self = Self(2);
    pub const FATAL: Self = Self(3);
    pub const CONN_UNCOMPAT: Self = Self(4);
    pub const CONN_STALE: Self = Self(5);
    pub const RDMA_FRAGS: Self = Self(6);
    pub const MSG_QUEUE_SIZE: Self = Self(7);
    pub const INVALID_SRV_ID: Self = Self(8);
    pub const EARLY: Self = Self(9);

    /// Whether the reject only tells the connecting side to ask for lower limits.
    pub fn is_negotiation(self) -> bool {
        matches!(self, Self::MSG_QUEUE_SIZE | Self::RDMA_FRAGS)
    }

    /// Whether the connecting side is expected to retry and succeed, so that no error need be
    /// logged.
    pub fn is_routine(self) -> bool {
        matches!(self, Self::CONN_STALE | Self::EARLY) || self.is_negotiation()
    }
}

impl fmt::Display for Why {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match *self {
            Self::CONN_RACE => "connection race",
            Self::NO_RESOURCES => "no resources",
            Self::FATAL => "fatal error",
            Self::CONN_UNCOMPAT => "incompatible version",
            Self::CONN_STALE => "stale incarnation",
            Self::RDMA_FRAGS => "too many fragments",
            Self::MSG_QUEUE_SIZE => "queue depth too large",
            Self::INVALID_SRV_ID => "invalid service id",
            Self::EARLY => "not ready yet",
            Self(code) => return write!(f, "unknown reason {code}"),
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Reject {
    pub version: Version,
    pub why: Why,
    /// The rejecter's incarnation and limits. Version 1 and short rejects have none.
    pub detail: Option<(Incarnation, Params)>,
}

impl Reject {
    /// Gives `None` for data that is not an o2ib reject.
    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let order = Order::of(bytes, MAGIC).or(Order::of(bytes, LNET_MAGIC))?;
        let mut reader = Reader::new(bytes.get(4..)?, order);
        let version = Version::from_wire(reader.u16()?)?;
        let why = Why(reader.u8()?);
        let mut detail = || {
            reader.u8()?;
            Some((Incarnation(reader.u64()?), reader.params()?))
        };
        let detail = detail().filter(|_| version == Version::V2);
        Some(Self {
            version,
            why,
            detail,
        })
    }

    pub fn encode(&self) -> [u8; REJECT_SIZE] {
        let mut out = [0; REJECT_SIZE];
        let mut writer = Writer::new(&mut out, 0, Order::Little);
        // The fields fill `out` exactly, and without detail the rest stays zero.
        let mut fill = || {
            writer.u32(MAGIC)?;
            writer.u16(self.version as u16)?;
            writer.slice(&[self.why.0, 0])?;
            let (stamp, params) = self.detail?;
            writer.u64(stamp.0)?;
            writer.params(&params)
        };
        fill();
        out
    }
}
