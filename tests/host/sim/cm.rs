// SPDX-License-Identifier: GPL-2.0

//! The connection manager: it gives the machines their events, and carries out their actions.

use super::agenda::{Lane, Task};
use super::fabric::Frame;
use super::node::{At, Dialect};
use super::{Seen, World};
use crate::support::{storage, Number};
use ko2iblnd::base::cm::{CmEvent, Event, Rejection};
use ko2iblnd::base::fifo::Fifo;
use ko2iblnd::base::time::Duration;
use ko2iblnd::proto::admit::{Asked, NetLimits, Policy};
use ko2iblnd::proto::channel::{Tx, TxState};
use ko2iblnd::proto::conn::{Action, Conn, DisconnectAction, EchoTimeout, Ends, Local, Origin};
use ko2iblnd::proto::handshake::{Agreement, Offer, Trailers};
use ko2iblnd::proto::peer::EstablishResult;
use ko2iblnd::proto::phase::{Phase, Side};
use ko2iblnd::proto::reason::Reason;
use ko2iblnd::proto::sizing;
use ko2iblnd::proto::wire::{Reject, Type, Version, Why};

pub const ECHO_TIMEOUT: EchoTimeout = EchoTimeout(Some(Duration::secs(10)));
const POLICY: Policy = Policy {
    require_privileged_port: true,
    max_connections: 1,
    max_handshakes: 1,
    max_peer_connections: 1,
    max_peer_handshakes: 1,
};
/// What a node that knows only version 1 says to any other.
const ONLY_VERSION_1: Reject = Reject {
    version: Version::V1,
    why: Why::FATAL,
    detail: None,
};

/// A connection-manager event and its private data.
pub struct Signal(Event, Vec<u8>);

impl World {
    /// Queues an event for an end, behind those that it has yet to handle.
    pub(super) fn signal(&mut self, at: At, event: Event, data: &[u8]) {
        if self.links[at].conn.is_some() && !self.links[at.link].cut {
            let signal = Signal(event, data.to_vec());
            self.links[at].signals.push_back(signal);
            self.agenda.soon(at.side, Lane::Cm, Task::Event(at));
        }
    }

    pub(super) fn begin(&mut self, at: At, origin: Origin) {
        self.links[at].conn = Some(Conn::new(origin, self.agenda.now));
        let member = Box::new(Number(at.number()));
        let admitted = self.with_peer(at.side, |peer, _| peer.handle_attempt(member));
        assert_eq!(admitted, Ok(()));
        self.check(at, None);
    }

    /// Runs an end's timer, and sets it again.
    pub(super) fn check(&mut self, at: At, keepalive: Option<Duration>) {
        let (end, clock) = (&mut self.links[at], self.agenda.clock());
        if end.is_closing() {
            return;
        }
        let urgent = end.channel().and_then(|channel| channel.most_urgent());
        let in_time = urgent.map_or(true, |urgent| urgent.deadline >= clock.now);
        assert!(in_time, "a deadline was hidden until too late");
        let listening = end.qp.arrivals.is_empty();
        let next = end
            .conn()
            .handle_timeout(clock, keepalive)
            .and_then(|next| {
                let tick = end
                    .open()
                    .map(|it| it.handle_tick(ECHO_TIMEOUT, || listening, clock.now));
                Ok(tick
                    .transpose()?
                    .flatten()
                    .map_or(next, |tick| tick.min(next)))
            });
        match next {
            Ok(next) => {
                assert!(next > clock.now, "a timer would fire for ever");
                // A keepalive is a single event here, so its period is kept from the timer.
                if keepalive.is_none() {
                    self.agenda
                        .wake_by(&mut end.timer, next, Task::ConnTimer(at));
                }
                self.post_queued(at);
            }
            Err(reason @ Reason::Silent { .. }) => {
                let gone = self.links[at.link].cut || !self.links[at.peer()].is_established();
                assert!(gone, "a peer that is only slow is taken for dead");
                self.saw(Seen::Silence);
                self.close(at, reason);
            }
            Err(reason) => {
                self.saw(if reason.is_timeout() {
                    Seen::Timeout
                } else {
                    Seen::HandshakeTimeout
                });
                self.close(at, reason);
            }
        }
    }

    pub(super) fn on_event(&mut self, at: At) {
        let ends = Ends {
            local: self.nodes[at.side].host.local,
            peer: self.nodes[1 - at.side].host.local.nid,
            service: 987,
        };
        let end = &mut self.links[at];
        let Signal(event, data) = end.signals.pop_front().unwrap();
        let rejection = if data.is_empty() {
            Rejection::NoListener
        } else {
            Rejection::Consumer
        };
        let cm_event = CmEvent {
            event,
            status: -5,
            data: &data,
            rejection,
        };
        let unread = end.is_established() && !end.qp.arrivals.is_empty();
        match end.conn().handle_cm(&cm_event, &ends, self.agenda.now) {
            None | Some(Action::WakeReaper) => {}
            Some(Action::ResolveRoute) => {
                self.check(at, None);
                self.signal(at, Event::RouteResolved, &[]);
            }
            Some(Action::Connect(offer)) => {
                self.check(at, None);
                self.connect(at, offer);
            }
            Some(Action::Establish(agreement)) => self.establish(at, agreement),
            Some(Action::Reconnect(_) | Action::Resume(..) | Action::Resumed) => {
                panic!("no session has a token")
            }
            Some(Action::Poll) => {
                if unread {
                    self.saw(Seen::Drain);
                }
                self.schedule(at);
            }
            Some(Action::Close(reason)) => {
                assert!(
                    !unread || event != Event::Disconnected,
                    "the peer's last words are lost"
                );
                self.close(at, reason);
            }
        }
    }

    fn connect(&mut self, at: At, offer: Offer) {
        let (node, peer) = (&self.nodes[at.side], self.nodes[1 - at.side].host.local.nid);
        let features = node.settings.trailer().features;
        let request = offer.request(node.host.local, peer, features, node.settings.summed);
        let frame = Box::new(Frame::new(request, node.settings.order));
        self.agenda
            .soon(at.side, Lane::Cm, Task::Request(at.peer(), frame));
    }

    pub(super) fn on_request(&mut self, at: At, frame: &Frame) {
        let (node, link) = (&self.nodes[at.side], &mut self.links[at.link]);
        if link.cut {
            return;
        }
        if !node.up {
            link.injured = true;
            return self.signal(at.peer(), Event::Rejected, &[]);
        }
        let settings = node.settings;
        let request = frame.message();
        if settings.dialect == Dialect::Version1 && request.version != Version::V1 {
            return self.signal(at.peer(), Event::Rejected, &ONLY_VERSION_1.encode());
        }
        let limits = NetLimits {
            host: node.host,
            active: true,
            same_device: true,
            connections: 0,
            handshakes: 0,
        };
        match POLICY.admit(frame.bytes(), 1023, &mut [((), limits)].into_iter()) {
            Err(refused) => {
                self.signal(at.peer(), Event::Rejected, &refused.reject().encode());
                // A restart now makes what the dialler has just learnt stale.
                if self.troubled && self.agenda.rng.u8(..16) == 0 {
                    self.stop(at.side, false);
                }
            }
            Ok(admitted) => {
                let Asked::New(agreement) = admitted.asked else {
                    panic!("no session has a token");
                };
                link.extended = agreement.trailers == Trailers::Asked
                    && matches!(settings.dialect, Dialect::Extended(_));
                assert!(self.with_peer(at.side, |peer, now| peer.touch(now)));
                self.begin(at, Origin::Accepted(agreement));
                let reply = agreement.accept(&settings.trailer(), settings.summed);
                let reply = Frame::new(reply, settings.order);
                self.signal(at.peer(), Event::Established, reply.bytes());
            }
        }
    }

    fn establish(&mut self, at: At, agreement: Agreement) {
        let (settings, depth) = (self.nodes[at.side].settings, agreement.depth);
        let limits = sizing::limits(depth, &settings.tunables);
        let local = Local {
            limits,
            trailer: settings.trailer(),
            iwarp: self.iwarp,
        };
        let end = &mut self.links[at];
        end.qp.size(
            sizing::queues(depth, &settings.tunables, 2, &settings.adapter),
            &settings,
        );
        end.conn().prepare(
            agreement,
            local,
            storage(limits.slots(depth)),
            self.agenda.now,
        );
        if end.conn().side() == Side::Dialled {
            self.signal(at.peer(), Event::Established, &[]);
        }
        let mut waiting = loop {
            match self.with_both(at, |peer, conn, now, _| {
                peer.establish(at.number(), conn, now)
            }) {
                EstablishResult::CloseFirst(other, reason) => {
                    self.oust(At::of(at.side, other), at, reason, &agreement)
                }
                other @ (EstablishResult::TooLate | EstablishResult::Broken(_)) => {
                    panic!("{other:?}")
                }
                EstablishResult::Dispatch(waiting) => break waiting,
            }
        };
        for other in self.ends_of(at.side).map(|other| &self.links[other]) {
            let negotiated = other.is_established().then(|| other.agreement());
            let agree = |negotiated: Agreement| {
                (negotiated.peer, negotiated.version) == (agreement.peer, agreement.version)
            };
            assert!(
                negotiated.map_or(true, agree),
                "two lives of the peer are in use"
            );
        }
        self.saw(match agreement.version {
            Version::V1 => Seen::Version1,
            Version::V2 => Seen::Version2,
        });
        for _ in 0..self.links[at].qp.arrivals.len() {
            self.agenda.soon(at.side, Lane::Receives, Task::Receive(at));
        }
        self.check(at, None);
        waiting
            .drain()
            .for_each(|item| self.dispatch(at.side, item));
    }

    fn oust(&mut self, old: At, new: At, reason: Reason, agreement: &Agreement) {
        // Incarnations have no order, so a late event from a dead one can oust the living. And a
        // version that was learnt from one life can be offered to the next.
        let stale_version = self.links[old].agreement().version != agreement.version
            && self.seen.contains(&Seen::Restart);
        self.links[old.link].injured |= self.links[new.link].injured || stale_version;
        self.saw(Seen::Ousted);
        self.close(old, reason);
    }

    pub(super) fn close(&mut self, at: At, reason: Reason) {
        if self.links[at].conn.is_none() || self.links[at].is_closing() {
            return;
        }
        if self.links[at].is_established() {
            self.send_goodbye(at, reason);
        }
        let closed = self.with_both(at, |peer, conn, now, random| {
            peer.close(at.number(), conn, reason, now, random)
        });
        let closed = closed.expect("the first reason");
        match reason {
            Reason::Rejected(reject) if closed.is_routine() => self.saw(match reject.why {
                Why::CONN_STALE => Seen::RetriedOffer,
                _ => Seen::LoweredOffer,
            }),
            _ => assert!(self.links[at.link].injured, "closed unharmed: {reason}"),
        }
        let disconnect_action = self.links[at].conn().disconnect_action(!self.iwarp);
        let has_our_answer = closed.stage == Phase::Accepting && !self.iwarp;
        assert!(
            disconnect_action != DisconnectAction::Nothing
                || !(has_our_answer || closed.stage == Phase::Established),
            "a peer that is connected would see a reject"
        );
        let event = if disconnect_action == DisconnectAction::Nothing {
            Event::Rejected
        } else {
            Event::Disconnected
        };
        self.signal(at.peer(), event, &[]);
        self.agenda.soon(at.side, Lane::Cm, Task::Teardown(at));
    }

    pub(super) fn tear_down(&mut self, at: At) {
        let extended = self.links[at.link].extended;
        let end = &mut self.links[at];
        let keeps_arrivals = end.conn().reason() != Some(Reason::Shutdown);
        end.qp.destroy(&mut self.ledger);
        let Some(mut detached) = end.conn().detach_session() else {
            return;
        };
        while let Some(sent) = end.qp.poll() {
            sent.restore(|tag, restore| detached.handle_sent(tag, self.agenda.clock(), restore));
        }
        let mut late = false;
        for packet in end.qp.arrivals.drain(..) {
            let message = packet.frame.message();
            let is_owed = keeps_arrivals && message.body.kind() == Type::Immediate;
            let token = detached.handle_message(Ok(message), self.agenda.clock());
            assert_eq!(token.is_some(), is_owed, "a close loses {message:?}");
            late |= is_owed;
        }
        if late {
            self.saw(Seen::LateDelivery);
        }
        assert_eq!(detached.unreported(), None);
        detached.for_each_bulk(|part| {
            if part.state().role.is_target() {
                self.ledger.letter(part.id).key_is_live = false;
            }
        });
        for done in detached.abort().drain() {
            let TxState { role, outcome, .. } = *done.state();
            let letter = self.ledger.letter(done.id);

            if outcome != letter.expected(role, extended) {
                assert!(outcome.is_err(), "{done:?} of {letter:?}");
                self.ledger.failures += 1;
                self.saw(Seen::Aborted);
            }
            self.ledger.finish(done, role, outcome);
        }
    }
}
