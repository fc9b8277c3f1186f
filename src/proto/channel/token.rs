// SPDX-License-Identifier: GPL-2.0

//! A received message that awaits its answer, and what LNet's wishes make of it.

use super::slots::Index;
use crate::base::errno::Errno;
use crate::proto::wire::{Descriptor, Outline};

/// The right to answer one received message, once its buffer is posted again.
#[derive(Debug)]
#[must_use]
pub struct RxToken {
    /// `None` for an immediate message.
    pub(super) slot: Option<Index>,
    pub(super) outline: Outline,
}

/// What becomes of a request that LNet has looked at.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Delivery {
    /// No data moves, and the peer is given this status.
    Decline(Result<(), Errno>),
    /// LNet gets this much of the payload, or an error if it wants more than came.
    Copy(Result<u32, Errno>),
    /// Data moves by RDMA: see [`RxToken::bulk`].
    Bulk,
}

/// What to ready for a bulk transfer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Bulk<'a> {
    Sink,
    /// A source for the peer's sink.
    Source(Descriptor<'a>),
    /// A sink that reads the peer's source.
    Pull(Descriptor<'a>),
}

impl RxToken {
    /// Whether the peer awaits more than its credit: all but an immediate message.
    pub fn needs_reply(&self) -> bool {
        self.slot.is_some()
    }

    /// Whether it is for LNet to answer: all but a PUT_ACK.
    pub(super) fn is_lnets(&self) -> bool {
        !matches!(self.outline, Outline::PutAck(_))
    }

    /// `wanted` is the bytes that LNet will move, or `None` if nothing matched the request.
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

    /// What a transfer of up to `len` bytes needs, and how many will move. `bytes` are the message's.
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
