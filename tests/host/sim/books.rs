// SPDX-License-Identifier: GPL-2.0

//! An observer's account of each session: where its credits are, which of its messages arrived, and
//! which a break lost. The channels' own counts are checked against it.

use super::fabric::Packet;
use super::lnet::LetterId;
use super::node::At;
use super::seen::Seen;
use super::World;
use ko2iblnd::proto::wire::Type;
use std::collections::VecDeque;

/// One side's part of the account. It outlives the session's connections.
#[derive(Debug, Default)]
pub struct Books {
    /// Credits spent on messages whose buffers the peer has yet to release.
    pub spent: u16,
    /// Those of them that the peer keeps for a PUT's sink.
    pub sinks: u16,
    /// Credits handed back in messages that this end has yet to take in.
    pub returning: u16,
    /// Requests posted whose answers' buffers have yet to be released.
    pub asked: u16,
    /// Messages submitted and not yet posted, oldest first: immediate ones, and bulk requests.
    pub unposted: [VecDeque<LetterId>; 2],
    /// The messages that have reached this side's buffers.
    pub arrivals: u32,
    /// Its messages that completed, although the peer's adapter had lost them.
    pub gap: u32,
    /// The operations that its last queue pair left uncompleted.
    pub interrupted: Vec<Seen>,
    /// It has closed a connection and will not resume the session.
    pub ended: bool,
}

impl Packet {
    /// Whether it is a request that needs a reserved credit.
    fn asks(&self) -> bool {
        matches!(self.kind, Type::PutReq | Type::GetReq | Type::PullReq)
    }

    fn is_credited(&self) -> bool {
        self.carries.is_some() || (self.kind == Type::Noop && !self.is_free)
    }
}

impl Books {
    pub fn posted(&mut self, peer: &mut Self, packet: &Packet) {
        self.spent += u16::from(packet.is_credited());
        self.asked += u16::from(packet.asks());
        peer.returning += u16::from(packet.credits);
        if packet.carries.is_some() {
            let oldest = self.unposted[usize::from(packet.asks())].pop_front();
            assert_eq!(packet.carries, oldest, "a message overtakes another");
        }
    }

    /// Undoes [`Books::posted`] for a message that never arrived. The newest must come first.
    pub fn lost(&mut self, peer: &mut Self, packet: &Packet) {
        self.spent -= u16::from(packet.is_credited());
        self.asked -= u16::from(packet.asks());
        peer.returning -= u16::from(packet.credits);
        if let Some(id) = packet.carries {
            self.unposted[usize::from(packet.asks())].push_front(id);
        }
    }

    /// Accounts for a message that the channel has processed.
    pub fn received(&mut self, peer: &mut Self, packet: &Packet) {
        let answers = matches!(packet.kind, Type::PutNak | Type::GetDone | Type::PullDone);
        self.returning -= u16::from(packet.credits);
        self.asked -= u16::from(answers);
        peer.spent -= u16::from(packet.kind == Type::Noop && !packet.is_free);
    }
}

/// The books of this `side`, and its peer's.
pub fn both(books: &mut [Books; 2], side: usize) -> (&mut Books, &mut Books) {
    let [zero, one] = books;
    if side == 0 {
        (zero, one)
    } else {
        (one, zero)
    }
}

impl World {
    /// The books of an end's session, and its peer's.
    pub(super) fn books(&mut self, at: At) -> (&mut Books, &mut Books) {
        both(&mut self.books[self.links[at.link].session], at.side)
    }

    /// Every one of an end's credits is in exactly one place.
    pub(super) fn audit(&self, at: At) {
        let (end, peer) = (&self.links[at], &self.links[at.peer()]);
        if end.qp.is_destroyed || peer.qp.is_destroyed {
            return;
        }
        let (Some(ours), Some(theirs)) = (end.channel(), peer.channel()) else {
            return;
        };
        let books = &self.books[self.links[at.link].session][at.side];
        let (credits, depth) = (ours.credits(), ours.agreement().depth);
        let owed = theirs.credits().owed();
        // A sink's credit is owed as soon as it has ended, but the books learn so only from its job.
        let unfinished = if peer.scheduled { books.sinks } else { 0 };
        let counted = credits.held() + books.spent + owed + books.returning;
        assert!(
            (depth..=depth + unfinished).contains(&counted),
            "credits are not conserved: {credits:?}, {books:?}, the peer owes {owed}"
        );
        // A request takes its reserved credit at some time before it is posted.
        let accounted = credits.reserved() + books.asked;
        let unposted = books.unposted[1].len() as u16;
        assert!(
            accounted <= depth && depth <= accounted + unposted,
            "reserved credits are not conserved: {credits:?}, {books:?}"
        );
    }
}
