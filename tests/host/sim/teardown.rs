// SPDX-License-Identifier: GPL-2.0

//! Closing a connection, as `src/driver/net` does: it is closed, then disconnected, then reaped. Its
//! queue pair goes on receiving until the second step.

use super::agenda::{Lane, Task};
use super::lnet::Part;
use super::node::{At, Detached};
use super::seen::Seen;
use super::World;
use ko2iblnd::base::cm::Event;
use ko2iblnd::base::fifo::Fifo;
use ko2iblnd::proto::channel::{Tx, TxState};
use ko2iblnd::proto::conn::DisconnectAction;
use ko2iblnd::proto::phase::Phase;
use ko2iblnd::proto::reason::Reason;
use ko2iblnd::proto::wire::{Type, Why};

impl World {
    pub(super) fn close(&mut self, at: At, reason: Reason) {
        if self.links[at].conn.is_none() || self.links[at].is_closing() {
            return;
        }
        if self.links[at].is_established() {
            self.send_goodbye(at, reason);
        }
        self.tell_session(at, reason);
        let closed = self.with_both(at, |peer, conn, now, random| {
            peer.close(at.number(), conn, reason, now, random)
        });
        let closed = closed.expect("the first reason");
        let link = &mut self.links[at.link];
        // A message can reach its deadline on a later connection than the one that delayed it.
        link.injured |= link.session != at.link
            && (closed.stage != Phase::Established || (reason.is_timeout() && !self.lossless));
        match reason {
            Reason::Rejected(reject) if closed.is_routine() => self.saw(match reject.why {
                Why::CONN_STALE => Seen::RetriedOffer,
                _ => Seen::LoweredOffer,
            }),
            _ => {
                assert!(link.injured, "closed unharmed: {reason}");
                // Until both sides have each other's trailer, a break is like any other close.
                self.excused |= link.session == at.link && link.negotiated != [true; 2];
            }
        }
        let action = self.links[at].conn().disconnect_action(!self.iwarp);
        let has_our_answer = closed.stage == Phase::Accepting && !self.iwarp;
        assert!(
            action != DisconnectAction::Nothing
                || !(has_our_answer || closed.stage == Phase::Established),
            "a peer that is connected would see a reject"
        );
        self.agenda.soon(at.side, Lane::Cm, Task::Disconnect(at));
    }

    pub(super) fn disconnect(&mut self, at: At) {
        self.links[at].qp.is_stopped = true;
        self.wake_sender(at);
        let event = match self.links[at].conn().disconnect_action(!self.iwarp) {
            DisconnectAction::Nothing => Event::Rejected,
            _ => Event::Disconnected,
        };
        self.tell_peer(at, event, &[]);
        self.agenda.soon(at.side, Lane::Cm, Task::Reap(at));
    }

    /// Runs once, and again when the hold of a session that the connection has kept ends.
    pub(super) fn reap(&mut self, at: At) {
        let holds = self.owned_by(at).is_some_and(|it| it.machine.is_stopping());
        let mut detached = self.links[at].conn().detach_session();
        if let Some(detached) = &mut detached {
            self.drain(at, detached, holds);
        }
        self.links[at].qp.is_destroyed = true;
        match detached {
            Some(detached) if holds => return self.hold(at, detached),
            Some(detached) => self.abort(at, detached),
            None => {}
        }
        self.forget_session(at);
    }

    /// Gives the session its last completions and arrivals, and the operations that never completed.
    fn drain(&mut self, at: At, detached: &mut Detached, holds: bool) {
        let (clock, qp) = (self.agenda.clock(), &mut self.links[at].qp);
        // Some adapters report as flushed what they had completed and nobody had polled.
        let completions = match self.flushes_completions {
            true => self.agenda.rng.usize(..=qp.acknowledged),
            false => qp.acknowledged,
        };
        for _ in 0..completions {
            self.poll(at)
                .restore(|tag, restore| detached.handle_sent(tag, clock, restore));
        }
        let keeps_arrivals = self.links[at].conn().reason() != Some(Reason::Shutdown);
        let mut has_left = false;
        while let Some(packet) = self.links[at].qp.arrivals.pop_front() {
            let message = packet.frame.message();
            if holds {
                has_left |= packet.kind == Type::Goodbye;
                let received = detached.handle_held_message(Ok(message), clock);
                assert_eq!(received.is_none(), has_left, "a hold loses a message");
                if let Some(received) = received {
                    self.saw(Seen::HeldArrival);
                    self.take_in(at, packet, received);
                }
            } else {
                let is_owed = keeps_arrivals && packet.kind == Type::Immediate && !has_left;
                let token = detached.handle_message(Ok(message), clock);
                assert_eq!(token.is_some(), is_owed, "a close loses a message");
                if is_owed {
                    self.saw(Seen::LateDelivery);
                }
            }
        }

        let qp = &mut self.links[at].qp;
        let (requests, acknowledged) = (std::mem::take(&mut qp.send_queue), qp.acknowledged);
        qp.acknowledged = 0;
        for (index, request) in requests.iter().enumerate() {
            if let Some(id) = request.uses.filter(|_| index >= acknowledged) {
                self.ledger.letter(id).readers -= 1;
            }
            request
                .sent
                .restore(|tag, restore| detached.interrupted(tag, restore));
        }
        let (books, peer) = self.books(at);
        for request in requests.iter().rev() {
            let seen = Seen::Interrupted(request.name, request.progress);
            books.interrupted.push(seen);
            request.packet.iter().for_each(|it| books.lost(peer, it));
        }
        if has_left {
            assert_eq!(detached.stopped(), None, "a hold outlasts a goodbye");
        }
    }

    /// Revokes the session's keys, and fails its messages.
    fn abort(&mut self, at: At, mut detached: Detached) {
        assert_eq!(detached.unreported(), None);
        detached.for_each_bulk(|part| self.revoke(part));
        for done in detached.abort().drain() {
            let TxState { role, outcome, .. } = *done.state();
            let letter = self.ledger.letter(done.id);
            if outcome != letter.expected(role, self.links[at.link].extended) {
                assert!(outcome.is_err(), "{done:?} of {letter:?}");
                self.ledger.failures += 1;
                self.saw(Seen::Aborted);
            }
            self.ledger.finish(done, role, outcome);
        }
    }

    pub(super) fn revoke(&mut self, part: &mut Part) {
        if part.state().role.is_target() {
            self.ledger.letter(part.id).key.revoke();
        }
        part.invalidated = true;
    }
}
