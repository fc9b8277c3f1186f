// SPDX-License-Identifier: GPL-2.0

//! Choosing whether a message from LNet travels inside a SEND or by RDMA, from its type, size and
//! portal.

use super::channel::Request;
use super::negotiated::Negotiated;
use super::outcome::Failure;
use super::wire::{Features, LnetHeader, LnetType, LNET_HEADER_SIZE, MAX_PAYLOAD, PAYLOAD_AT};

/// LNet's own portal, where a ping is answered with less than was asked for.
const PING_PORTAL: u32 = 0;
/// The portals from which object, metadata and management servers and `lnet_selftest` fetch bulk
/// data. These know the data's length, so a short reply is an error.
const BULK_PORTALS: [u32; 4] = [8, 14, 33, 52];

/// The portal on which a client receives the data that it reads from an object server. It is the
/// only one for which Lustre uses GPU memory, and the sender cannot tell whether the sink is GPU
/// memory.
const OST_BULK_PORTAL: u32 = 8;

/// The header of a GET_REQ that a net sends to itself, and that LNet never sees: a GET of nothing,
/// from a portal that does not exist.
pub const LOOPBACK_HEADER: [u8; LNET_HEADER_SIZE] = LnetHeader::empty_get(u32::MAX);

/// Which GETs are sent as a GET_REQ to a peer that may lose a short reply. Such a GET fails if its
/// reply is short.
#[derive(Clone, Copy, Debug)]
pub enum DirectGet {
    Never,
    /// Only GETs from bulk portals, for which a short reply is an error anyway.
    Bulk,
    /// All GETs but pings.
    Always,
}

impl DirectGet {
    pub fn from_parameter(value: i32) -> Self {
        match value {
            -1 => Self::Bulk,
            0 => Self::Never,
            _ => Self::Always,
        }
    }

    fn covers(self, portal: u32) -> bool {
        match self {
            Self::Never => false,
            Self::Bulk => BULK_PORTALS.contains(&portal),
            Self::Always => portal != PING_PORTAL,
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Send<'a> {
    pub header: LnetHeader<'a>,
    /// The payload's length, or for a GET the sink's.
    pub len: u32,
    pub gpu: bool,
    /// The message is being forwarded, or is bound for a router.
    pub routed: bool,
}

impl Send<'_> {
    /// Whether its data can travel in a message of `size` bytes.
    fn fits(&self, size: u32) -> bool {
        let has_room = self.len <= size.saturating_sub(PAYLOAD_AT as u32);
        self.len == 0 || (has_room && !self.gpu && !self.may_be_for_a_gpu())
    }

    fn may_be_for_a_gpu(&self) -> bool {
        self.header.kind() == Some(LnetType::Put) && self.header.put_portal() == OST_BULK_PORTAL
    }

    /// Whether a GET that ends in `failure` needs a reply message created and failed along with it.
    ///
    /// LNet unlinks a bulk buffer at its second event, so without the reply its owner would wait
    /// for a timeout. But LNet cannot resend a GET that has a reply, so a small GET that it may
    /// resend gets none.
    pub fn fails_with_reply(&self, failure: Failure) -> bool {
        let is_lost = !failure.is_resendable() && self.header.get_portal() != PING_PORTAL;
        let is_small = self.fits(Negotiated::PLAIN.max_inbound);
        self.header.kind() == Some(LnetType::Get) && !self.routed && (is_lost || !is_small)
    }

    /// The bytes that the message moves if it is sent as `request`. An immediate GET moves none.
    pub fn len_as(&self, request: Request) -> u32 {
        let brings_data = matches!(self.header.kind(), Some(LnetType::Put | LnetType::Reply));
        if brings_data || request != Request::Immediate {
            self.len
        } else {
            0
        }
    }

    /// Chooses the kind of request. Returns `None` for a message that the protocol cannot carry.
    ///
    /// The C driver loses a reply that is shorter than a GET_REQ's sink. So a peer that has not
    /// announced [`Features::SHORT_GET`] gets an immediate GET, and answers with a PUT_REQ, unless
    /// `direct_get` says that replies will fill their sinks.
    #[inline(always)]
    pub fn route(&self, negotiated: &Negotiated, direct_get: DirectGet) -> Option<Request> {
        let describable = self.len <= MAX_PAYLOAD;
        match self.header.kind()? {
            LnetType::Ack => Some(Request::Immediate),
            LnetType::Put | LnetType::Reply if self.fits(negotiated.max_outbound) => {
                Some(Request::Immediate)
            }
            LnetType::Put | LnetType::Reply if negotiated.has(Features::PULL) && !self.gpu => {
                describable.then_some(Request::Pull)
            }
            LnetType::Put | LnetType::Reply => describable.then_some(Request::Put),
            LnetType::Get => {
                let trusted = negotiated.has(Features::SHORT_GET)
                    || direct_get.covers(self.header.get_portal());
                // Use a GET_REQ even if the reply could be an eager IMMEDIATE: only a GET_REQ is
                // told when nothing matched it.
                let large = describable && !self.fits(Negotiated::PLAIN.max_inbound);
                let direct = trusted && large && !self.routed;
                Some(if direct {
                    Request::Get
                } else {
                    Request::Immediate
                })
            }
        }
    }
}
