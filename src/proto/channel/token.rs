// SPDX-License-Identifier: GPL-2.0

//! The token for a received message that awaits its answer, and how to deliver it once LNet has
//! matched it.

use super::slots::Index;
use crate::base::errno::Errno;
use crate::proto::wire::{Descriptor, Outline};

/// Allows one received message to be answered. Its receive buffer must be reposted first.
#[derive(Debug)]
#[must_use]
pub struct RxToken {
    /// [`Index::NONE`] for an immediate message.
    pub(super) slot: Index,
    pub(super) outline: Outline,
}

/// How to deliver a request that LNet has parsed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Delivery {
    /// No data moves, and the peer is given this status.
    Decline(Result<(), Errno>),
    /// Copy this many bytes of the payload to LNet. An error means that LNet wants more than
    /// arrived.
    Copy(Result<u32, Errno>),
    /// Data moves by RDMA: see [`RxToken::bulk`].
    Bulk,
}

/// The memory to prepare for a bulk transfer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Bulk<'a> {
    Sink,
    /// A source to be written to this sink of the peer's.
    Source(Descriptor<'a>),
    /// A sink that reads from this source of the peer's.
    Pull(Descriptor<'a>),
}

impl RxToken {
    /// Whether the peer expects a reply, and not just its credit. True except for an IMMEDIATE.
    pub fn needs_reply(&self) -> bool {
        !matches!(self.outline, Outline::Immediate { .. })
    }

    /// Whether the message is given to LNet. True except for a PUT_ACK.
    pub fn is_lnets(&self) -> bool {
        !matches!(self.outline, Outline::PutAck(_))
    }

    /// Decides how to deliver the message. `wanted` is the number of bytes that LNet will move, or
    /// `None` if nothing matched the request.
    pub fn delivery(&self, wanted: Option<u32>) -> Delivery {
        match (self.outline, wanted) {
            (Outline::GetReq(_), None) => Delivery::Decline(Err(Errno::ENODATA)),
            (_, None | Some(0)) => Delivery::Decline(Ok(())),
            (Outline::Immediate { len }, Some(wanted)) => Delivery::Copy(
                (wanted <= len.into())
                    .then_some(wanted)
                    .ok_or(Errno::EPROTO),
            ),
            _ => Delivery::Bulk,
        }
    }

    /// Returns what to prepare for a transfer of up to `len` bytes, and how many will move. `bytes`
    /// is the received message.
    pub fn bulk<'a>(&self, bytes: &'a [u8], len: u32) -> Result<(Bulk<'a>, u32), Errno> {
        match (self.outline, self.outline.descriptor(bytes)) {
            (Outline::PutReq, _) => Ok((Bulk::Sink, len)),
            (Outline::GetReq(_), Some(sink)) => Ok((Bulk::Source(sink), len)),
            (Outline::PullReq(_), Some(source)) if len <= source.total() => {
                Ok((Bulk::Pull(source), len))
            }
            // The sink may want less than was offered, but never more.
            (Outline::PutAck(_), Some(sink)) => match sink.total() {
                total if total <= len => Ok((Bulk::Source(sink), total)),
                _ => Err(Errno::EPROTO),
            },
            _ => Err(Errno::EPROTO),
        }
    }
}
