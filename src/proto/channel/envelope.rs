// SPDX-License-Identifier: GPL-2.0

//! The header fields that every message of a connection carries: its source, destination and
//! sequence number. The connecting side's first message also completes feature negotiation.

use super::Violation;
use crate::proto::handshake::{Agreement, Trailers};
use crate::proto::negotiated::Negotiated;
use crate::proto::nid::Incarnation;
use crate::proto::wire::{Body, Features, Message, Trailer, PAYLOAD_AT};

/// Everything needed to build the next outgoing message, apart from its body.
#[derive(Clone, Copy)]
pub struct Envelope<'a> {
    framing: &'a Framing,
    /// The credits that the message returns to the peer.
    pub credits: u8,
}

impl Envelope<'_> {
    pub fn negotiated(&self) -> &Negotiated {
        &self.framing.negotiated
    }

    #[inline(always)]
    pub fn message<'a>(&self, summed: bool, body: Body<'a>) -> Message<'a> {
        let framing = self.framing;
        let mut message = framing.agreement.message(self.credits, summed, body);
        if framing.negotiated.has(Features::SEQUENCE) && !framing.owes_trailer {
            message.numbered = true;
            message.dst.stamp = Incarnation(message.dst.stamp.0.wrapping_add(framing.sent));
        }
        message
    }
}

pub(super) struct Framing {
    pub(super) agreement: Agreement,
    pub(super) negotiated: Negotiated,
    pub(super) ours: Trailer,
    pub(super) owes_trailer: bool,
    /// Counts of the messages sent and received, of every type, whether or not they carried a
    /// sequence number.
    pub(super) sent: u64,
    pub(super) received: u64,
    /// The peer knows that sequence numbers were negotiated, so every message must now carry one.
    expects_numbers: bool,
}

impl Framing {
    pub(super) fn new(mut agreement: Agreement, ours: Trailer) -> Self {
        if ours.features == Features::NONE {
            agreement.trailers = Trailers::None;
        }
        Self {
            agreement,
            negotiated: match &agreement.trailers {
                Trailers::Heard(theirs) => Negotiated::negotiate(&ours, theirs),
                _ => Negotiated::PLAIN,
            },
            ours,
            // A CONNREQ has no room for our trailer, so the connecting side sends it in a first
            // NOOP.
            owes_trailer: matches!(agreement.trailers, Trailers::Heard(_)),
            sent: 0,
            received: 0,
            expects_numbers: false,
        }
    }

    pub(super) fn awaits_trailer(&self) -> bool {
        matches!(self.agreement.trailers, Trailers::Asked)
    }

    /// Our trailer, if it has yet to be sent. The next message must then be a NOOP that carries it.
    pub(super) fn trailer_to_send(&self) -> Option<Trailer> {
        self.owes_trailer.then_some(self.ours)
    }

    pub(super) fn envelope(&self, credits: u8) -> Envelope<'_> {
        Envelope {
            framing: self,
            credits,
        }
    }

    /// Records that a message built with [`Framing::envelope`] has been posted.
    pub(super) fn sent(&mut self) {
        (self.sent, self.owes_trailer) = (self.sent.wrapping_add(1), false);
    }

    /// Checks a received message: its addresses and sequence number, and that its type and size
    /// were negotiated.
    #[inline(always)]
    pub(super) fn receive(&mut self, message: &Message<'_>) -> Result<(), Violation> {
        let Agreement { local, peer, .. } = &self.agreement;
        let number = message.dst.stamp.0.wrapping_sub(local.stamp.0);
        let expected = self.received;
        if message.src != *peer || message.dst.nid != local.nid {
            return Err(Violation::Misaddressed);
        }
        match message.numbered {
            true if !self.negotiated.has(Features::SEQUENCE) => {
                return Err(Violation::NotAgreed(Features::SEQUENCE))
            }
            true if number != expected => return Err(Violation::Sequence { expected, number }),
            true => self.expects_numbers = true,
            false if number != 0 => return Err(Violation::Misaddressed),
            false if self.expects_numbers => return Err(Violation::Unnumbered),
            false => {}
        }
        self.received = expected.wrapping_add(1);

        let needs = message.body.kind().needs();
        if !self.negotiated.has(needs) {
            return Err(Violation::NotAgreed(needs));
        }
        let first = PAYLOAD_AT.saturating_add(message.body.payload().len()) as u32;
        let (size, limit) = (
            first.saturating_add(message.spill),
            self.negotiated.max_inbound,
        );
        if size > limit {
            return Err(Violation::TooLarge { size, limit });
        }
        if self.awaits_trailer() {
            self.negotiate(match message.body {
                Body::Noop(theirs) => theirs,
                _ => None,
            });
        }
        Ok(())
    }

    /// Completes the negotiation with the trailer, if any, of the peer's first message.
    #[cold]
    fn negotiate(&mut self, theirs: Option<Trailer>) {
        self.agreement.trailers = Trailers::None;
        if let Some(theirs) = theirs {
            self.agreement.trailers = Trailers::Heard(theirs);
            self.negotiated = Negotiated::negotiate(&self.ours, &theirs);
            self.expects_numbers = self.negotiated.has(Features::SEQUENCE);
        }
    }
}
