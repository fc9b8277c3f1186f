// SPDX-License-Identifier: GPL-2.0

//! The connection manager: it gives the machines their events, and carries out their actions.

use super::agenda::{Lane, Task};
use super::fabric::Frame;
use super::hold::token_of;
use super::node::{At, Dialect, SimChannel};
use super::seen::Seen;
use super::World;
use crate::support::{storage, Number};
use ko2iblnd::base::cm::{CmEvent, Event, Rejection};
use ko2iblnd::base::fifo::Fifo;
use ko2iblnd::base::time::{Duration, Instant};
use ko2iblnd::proto::admit::{Asked, NetLimits, Policy};
use ko2iblnd::proto::conn::{Action, Conn, EchoTimeout, Ends, Local, Origin};
use ko2iblnd::proto::handshake::{Agreement, Trailers};
use ko2iblnd::proto::peer::EstablishResult;
use ko2iblnd::proto::phase::Side;
use ko2iblnd::proto::reason::Reason;
use ko2iblnd::proto::sizing;
use ko2iblnd::proto::wire::{Features, Message, Reject, Trailer, Version, Why};

pub const ECHO_TIMEOUT: EchoTimeout = EchoTimeout(Some(Duration::secs(10)));
/// The connection manager resends a lost packet after this long.
const RESEND_INTERVAL: Duration = Duration::millis(4300);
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

    /// Sends the packet that gives the other end this event, now or after an outage.
    pub(super) fn tell_peer(&mut self, at: At, event: Event, data: &[u8]) {
        let confirms = event == Event::Established && data.is_empty();
        if !self.is_out(at.side) {
            self.signal(at.peer(), event, data);
        } else if event != Event::Established || !self.links[at].qp.is_stopped {
            self.links[at.link].unconfirmed |= confirms;
            self.agenda
                .after(RESEND_INTERVAL, Task::Resend(at, event, data.to_vec()));
        }
    }

    /// Lets a message complete a handshake whose last packet was lost.
    pub(super) fn notify_established(&mut self, at: At) {
        if std::mem::take(&mut self.links[at.link].unconfirmed) {
            self.signal(at, Event::Established, &[]);
        }
    }

    /// Checks that no deadline in a channel has moved, as far as the first shows. Returns that.
    pub(super) fn check_deadlines(channel: &SimChannel) -> Option<Instant> {
        let mut first: Option<Instant> = None;
        channel.any(|part| {
            first = Some(first.map_or(part.deadline, |it| it.min(part.deadline)));
            false
        });
        assert_eq!(channel.first_deadline(), first, "a deadline has moved");
        first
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
        end.channel().map(Self::check_deadlines);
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
            Err(reason @ Reason::Silent { waited, .. }) => {
                let was_out = self.outages.iter().any(|end| end.after(waited) > clock.now);
                let gone =
                    was_out || self.links[at.link].cut || !self.links[at.peer()].is_established();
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
        // The connection manager confirms a reply by itself, even for an attempt that is closing.
        let is_reply = event == Event::Established && !data.is_empty();
        if is_reply && end.qp.is_running() {
            self.tell_peer(at, Event::Established, &[]);
        }
        match self.links[at]
            .conn()
            .handle_cm(&cm_event, &ends, self.agenda.now)
        {
            None | Some(Action::WakeReaper) => {}
            Some(Action::ResolveRoute) => {
                self.check(at, None);
                self.signal(at, Event::RouteResolved, &[]);
            }
            Some(Action::Connect(offer)) => {
                let settings = self.nodes[at.side].settings;
                let (features, summed) = (settings.trailer().features, settings.summed);
                self.links[at.link].offered[at.side] = features.has(Features::RESUME);
                let request = offer.request(ends.local, ends.peer, features, summed);
                self.connect(at, offer.depth, request);
            }
            Some(Action::Reconnect(redial)) => {
                let request = redial.request(self.nodes[at.side].settings.summed);
                self.connect(at, redial.agreement.depth, request);
            }
            Some(Action::Establish(agreement)) => {
                let (settings, now) = (self.nodes[at.side].settings, self.agenda.now);
                let limits = sizing::limits(agreement.depth, &settings.tunables);
                let local = Local {
                    limits,
                    trailer: self.trailer(at),
                    iwarp: self.iwarp,
                };
                let slots = storage(limits.slots(agreement.depth));
                self.links[at].conn().prepare(agreement, local, slots, now);
                self.establish(at);
            }
            Some(Action::Resume(redial, theirs)) => match self.claim(at, redial.token, theirs) {
                Ok(_) => self.establish(at),
                Err(reason) => self.close(at, reason),
            },
            Some(Action::Resumed) => self.establish(at),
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

    pub(super) fn create_qp(&mut self, at: At, depth: u16) {
        let settings = &self.nodes[at.side].settings;
        let queues = sizing::queues(depth, &settings.tunables, 2, &settings.adapter);
        self.links[at].qp.create(depth, queues, settings);
    }

    /// An end's trailer, which has a token if it accepts and offers resuming.
    fn trailer(&mut self, at: At) -> Trailer {
        let mut trailer = self.nodes[at.side].settings.trailer();
        if trailer.features.has(Features::RESUME) && self.links[at].conn().side() == Side::Accepted
        {
            trailer.token = token_of(at.link).0;
        }
        trailer
    }

    fn connect(&mut self, at: At, depth: u16, request: Message<'_>) {
        self.check(at, None);
        self.create_qp(at, depth);
        let node = &mut self.nodes[at.side];
        let frame = Box::new(Frame::new(request, node.settings.order));
        let resumes = self.links[at].conn().is_resumption();
        if let Some(delay) = node.repeated_request.take_if(|_| resumes) {
            self.agenda
                .after(delay, Task::RepeatedRequest(at, frame.clone()));
        }
        let task = Task::Request(at.peer(), frame);
        match node.late_request.take_if(|_| resumes) {
            Some(delay) => self.agenda.after(delay, task),
            None => self.agenda.soon(at.side, Lane::Cm, task),
        }
    }

    /// Delivers a copy of the request that this end made. Nothing waits for its answer.
    pub(super) fn repeat_request(&mut self, at: At, frame: Box<Frame>) {
        let at = self.new_link(at.side, Some(at.link));
        self.links[at.link].injured = true;
        self.on_request(at.peer(), frame);
    }

    pub(super) fn on_request(&mut self, at: At, frame: Box<Frame>) {
        if self.links[at.link].cut {
            return;
        }
        if self.is_out(1 - at.side) {
            if self.links[at.peer()].qp.is_running() {
                self.agenda.after(RESEND_INTERVAL, Task::Request(at, frame));
            }
            return;
        }
        let node = &self.nodes[at.side];
        if !node.up {
            self.links[at.link].injured = true;
            return self.tell_peer(at, Event::Rejected, &[]);
        }
        let settings = node.settings;
        let request = frame.message();
        if settings.dialect == Dialect::Version1 && request.version != Version::V1 {
            return self.tell_peer(at, Event::Rejected, &ONLY_VERSION_1.encode());
        }
        let limits = NetLimits {
            host: node.host,
            active: true,
            same_device: true,
            connections: 0,
            handshakes: 0,
        };
        let admitted = POLICY.admit(frame.bytes(), 1023, &mut [((), limits)].into_iter());
        let answered = admitted.and_then(|admitted| match admitted.asked {
            Asked::New(agreement) => {
                self.accept(at, agreement);
                Ok(())
            }
            Asked::Resume {
                peer,
                token,
                theirs,
            } => self
                .accept_resumption(at, peer, token, theirs)
                .map_err(|refusal| admitted.refuse(refusal)),
        });
        if let Err(refused) = answered {
            self.tell_peer(at, Event::Rejected, &refused.reject().encode());
            // A restart now makes what the dialler has just learnt stale.
            if self.troubled && self.agenda.rng.u8(..16) == 0 {
                self.stop(at.side, false);
            }
        }
    }

    fn accept(&mut self, at: At, agreement: Agreement) {
        let (settings, link) = (self.nodes[at.side].settings, &mut self.links[at.link]);
        link.extended = agreement.trailers == Trailers::Asked
            && matches!(settings.dialect, Dialect::Extended(_));
        link.offered[at.side] = settings.trailer().features.has(Features::RESUME);
        assert!(self.with_peer(at.side, |peer, now| peer.touch(now)));
        self.begin(at, Origin::Accepted(agreement));
        self.create_qp(at, agreement.depth);
        let reply = agreement.accept(&self.trailer(at), settings.summed);
        let reply = Frame::new(reply, settings.order);
        self.tell_peer(at, Event::Established, reply.bytes());
    }

    /// Starts using a connection that has its session.
    fn establish(&mut self, at: At) {
        let mut waiting = loop {
            match self.with_both(at, |peer, conn, now, _| {
                peer.establish(at.number(), conn, now)
            }) {
                EstablishResult::CloseFirst(other, reason) => {
                    self.oust(At::of(at.side, other), at, reason)
                }
                other @ (EstablishResult::TooLate | EstablishResult::Broken(_)) => {
                    panic!("{other:?}")
                }
                EstablishResult::Dispatch(waiting) => break waiting,
            }
        };
        let agreement = self.links[at].agreement();
        let parked = self.open_session(at, agreement);
        self.note_negotiation(at);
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
        self.schedule(at);
        self.check(at, None);
        self.replay(at, parked);
        waiting
            .drain()
            .for_each(|item| self.dispatch(at.side, item));
    }

    pub(super) fn note_negotiation(&mut self, at: At) {
        let is_resumable = self.links[at].session().unwrap().is_resumable();
        self.links[at.link].negotiated[at.side] = is_resumable;
    }

    fn oust(&mut self, old: At, new: At, reason: Reason) {
        // Incarnations have no order, so a late event from a dead one can oust the living. And a
        // version that was learnt from one life can be offered to the next.
        let has_restarted = self.seen.contains(&Seen::Restart);
        self.links[old.link].injured |= self.links[new.link].injured || has_restarted;
        self.saw(Seen::Ousted);
        self.close(old, reason);
    }
}
