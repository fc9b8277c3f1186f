// SPDX-License-Identifier: GPL-2.0

//! What every message of a connection says around its body: the ends, and its number. The first
//! one from the dialler also settles the terms.

use super::Violation;
use crate::proto::handshake::{Agreement, Trailers};
use crate::proto::nid::Incarnation;
use crate::proto::terms::Terms;
use crate::proto::wire::{Body, Features, Message, Trailer, PAYLOAD_AT};

/// All that the next message needs besides its body.
#[derive(Clone, Copy)]
pub struct Envelope<'a> {
    link: &'a Link,
    /// What it hands back.
    pub credits: u8,
}

impl Envelope<'_> {
    pub fn terms(&self) -> &Terms {
        &self.link.terms
    }

    pub fn message<'a>(&self, summed: bool, body: Body<'a>) -> Message<'a> {
        let link = self.link;
        let mut message = link.agreement.message(self.credits, summed, body);
        if link.terms.has(Features::SEQUENCE) && !link.owes_greeting {
            message.numbered = true;
            message.dst.stamp = Incarnation(message.dst.stamp.0.wrapping_add(link.sent));
        }
        message
    }
}

pub(super) struct Link {
    pub(super) agreement: Agreement,
    pub(super) terms: Terms,
    ours: Trailer,
    owes_greeting: bool,
    /// Messages of every kind, each way, whether or not they showed their numbers.
    pub(super) sent: u64,
    pub(super) received: u64,
    /// The peer knows the terms, and so must number its messages.
    expects_numbers: bool,
}

impl Link {
    pub(super) fn new(mut agreement: Agreement, ours: Trailer) -> Self {
        if ours.features == Features::NONE {
            agreement.trailers = Trailers::None;
        }
        Self {
            agreement,
            terms: match &agreement.trailers {
                Trailers::Heard(theirs) => Terms::settle(&ours, theirs),
                _ => Terms::PLAIN,
            },
            ours,
            // A CONNREQ has no room for our trailer, so that follows in a NOOP.
            owes_greeting: matches!(agreement.trailers, Trailers::Heard(_)),
            sent: 0,
            received: 0,
            expects_numbers: false,
        }
    }

    pub(super) fn awaits_greeting(&self) -> bool {
        matches!(self.agreement.trailers, Trailers::Asked)
    }

    /// The trailer that the next message must have.
    pub(super) fn greeting(&self) -> Option<Trailer> {
        self.owes_greeting.then_some(self.ours)
    }

    pub(super) fn envelope(&self, credits: u8) -> Envelope<'_> {
        Envelope {
            link: self,
            credits,
        }
    }

    /// A message has been posted in [`Link::envelope`].
    pub(super) fn sent(&mut self) {
        (self.sent, self.owes_greeting) = (self.sent.wrapping_add(1), false);
    }

    /// Checks that a message is the next of this connection, and is within its terms.
    pub(super) fn receive(&mut self, message: &Message<'_>) -> Result<(), Violation> {
        let Agreement { local, peer, .. } = &self.agreement;
        let number = message.dst.stamp.0.wrapping_sub(local.stamp.0);
        let expected = self.received;
        if message.src != *peer || message.dst.nid != local.nid {
            return Err(Violation::Misaddressed);
        }
        match message.numbered {
            true if !self.terms.has(Features::SEQUENCE) => {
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
        if !self.terms.has(needs) {
            return Err(Violation::NotAgreed(needs));
        }
        let first = PAYLOAD_AT.saturating_add(message.body.payload().len()) as u32;
        let (size, limit) = (first.saturating_add(message.spill), self.terms.max_inbound);
        if size > limit {
            return Err(Violation::TooLarge { size, limit });
        }
        if self.awaits_greeting() {
            self.settle(&message.body);
        }
        Ok(())
    }

    fn settle(&mut self, first: &Body<'_>) {
        self.agreement.trailers = Trailers::None;
        if let Body::Noop(Some(theirs)) = first {
            self.agreement.trailers = Trailers::Heard(*theirs);
            self.terms = Terms::settle(&self.ours, theirs);
            self.expects_numbers = self.terms.has(Features::SEQUENCE);
        }
    }
}
