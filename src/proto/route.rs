// SPDX-License-Identifier: GPL-2.0

//! Whether a message from LNet travels inside a SEND or by RDMA.

use super::channel::Request;
use super::wire::{Features, LnetHeader, LnetType, MAX_IMMEDIATE, MAX_PAYLOAD};

/// LNet's own portal, where a ping is answered with less than was asked for.
const PING_PORTAL: u32 = 0;

#[derive(Clone, Copy, Debug)]
pub struct Send<'a> {
    pub header: LnetHeader<'a>,
    /// The payload's length, or for a GET the sink's.
    pub len: u32,
    pub gpu: bool,
    /// Being forwarded, or bound for a router.
    pub routed: bool,
}

impl Send<'_> {
    /// Gives `None` for a message that the protocol cannot carry.
    ///
    /// The C driver loses a reply that is shorter than a GET_REQ's sink. So a peer that has not
    /// announced [`Features::SHORT_GET`] gets an immediate GET, and answers with a PUT_REQ, unless
    /// `direct_get` says that replies will fill their sinks.
    pub fn route(&self, peer: Features, direct_get: bool) -> Option<Request> {
        let small = self.len == 0 || (self.len as usize <= MAX_IMMEDIATE && !self.gpu);
        let fits = self.len <= MAX_PAYLOAD;
        match self.header.kind()? {
            LnetType::Ack => Some(Request::Immediate),
            LnetType::Put | LnetType::Reply if small => Some(Request::Immediate),
            LnetType::Put | LnetType::Reply => fits.then_some(Request::Put),
            LnetType::Get => {
                let trusted = peer.has(Features::SHORT_GET)
                    || (direct_get && self.header.get_portal() != PING_PORTAL);
                let direct = trusted && fits && !small && !self.routed;
                Some(if direct {
                    Request::Get
                } else {
                    Request::Immediate
                })
            }
        }
    }
}
