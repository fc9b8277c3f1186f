// SPDX-License-Identifier: GPL-2.0

//! An established connection's surroundings: LNet on one side of it, and the device on the other.

use super::agenda::{Lane, Task};
use super::books;
use super::cm::ECHO_TIMEOUT;
use super::fabric::{Frame, Packet, Poster, Sent};
use super::hold::Parked;
use super::lnet::{Fate, Item, Ledger};
use super::node::{At, Session};
use super::seen::Seen;
use super::World;
use ko2iblnd::base::errno::Errno;
use ko2iblnd::base::frags::{Frag, RemoteKey};
use ko2iblnd::base::time::Duration;
use ko2iblnd::proto::channel::{
    Answer, Bulk, Delivery, Received, Role, RxToken, Stall, Tx, TxState,
};
use ko2iblnd::proto::conn::pass::Polled;
use ko2iblnd::proto::conn::TOO_LATE;
use ko2iblnd::proto::outcome::Failure;
use ko2iblnd::proto::phase::Side;
use ko2iblnd::proto::reason::Reason;
use ko2iblnd::proto::route;
use ko2iblnd::proto::wire::{Body, LnetHeader, LnetType, Type};

/// The answer to a received message.
#[derive(Debug)]
pub struct Reply {
    token: RxToken,
    answer: Answer<Item>,
    kind: Type,
    /// The link whose receive buffer has the message.
    link: usize,
}

impl World {
    pub(super) fn send(&mut self, side: usize, count: u32) {
        for _ in 0..count {
            let item = self.ledger.write_any(&mut self.agenda.rng);
            self.dispatch(side, item);
        }
    }

    pub(super) fn post_letter(&mut self, side: usize, kind: LnetType, len: u32, fate: Fate) {
        let item = self.ledger.write(kind, len, &mut self.agenda.rng);
        self.ledger.letter(item.id).fate = fate;
        self.dispatch(side, item);
    }

    /// Prepares a message for a connection. That can take long enough for the connection to close.
    pub(super) fn prepare(&mut self, at: At, mut item: Item) {
        let header = self.ledger.header(item.id);
        let letter = self.ledger.letter(item.id);
        let end = &mut self.links[at];
        let send = route::Send {
            header: LnetHeader(&header),
            len: letter.len,
            gpu: false,
            routed: false,
        };
        let direct_get = self.nodes[at.side].settings.direct_get;
        let request = send
            .route(end.channel().unwrap().negotiated(), direct_get)
            .expect("a route");
        let len = send.len_as(request);
        *item.state_mut() = TxState::new(request.into(), len);
        assert!(end.is_established(), "a sender finds a closing connection");
        if self.faulty && self.agenda.rng.u8(..8) == 0 {
            self.agenda
                .soon(at.side, Lane::Lnet, Task::Submit(at, item));
        } else {
            self.submit(at, item);
        }
    }

    pub(super) fn submit(&mut self, at: At, mut item: Item) {
        let (clock, role) = (self.agenda.clock(), item.state().role);
        if !self.links[at].is_established() {
            if let Some(Parked::Send(item)) = self.pass_on(at, Parked::Send(item)) {
                let failure = self.links[at].conn().too_late(role);
                self.ledger.fail_unsent(item, failure);
            }
            return;
        }
        self.books(at).0.unposted[usize::from(role != Role::Immediate)].push_back(item.id);
        item.deadline = clock.deadline();
        let mut at_once = false;
        self.ring_doorbell(at, |session, poster| {
            session.send(poster, item, clock);
            at_once = poster.posted > 0;
            assert!(at_once || session.has_queued(), "a message is left unseen");
        });
        self.saw(if at_once {
            Seen::SentAtOnce
        } else {
            Seen::Queued
        });
    }

    fn post<R>(&mut self, at: At, work: impl FnOnce(&mut Session, &mut Poster<'_>) -> R) -> R {
        let session = self.links[at.link].session;
        let (books, peer_books) = books::both(&mut self.books[session], at.side);
        let end = &mut self.links[at];
        let mut poster = Poster {
            agreement: end.agreement(),
            qp: &mut end.qp,
            books,
            peer_books,
            ledger: &mut self.ledger,
            settings: &self.nodes[at.side].settings,
            iwarp: self.iwarp,
            deadline: self.agenda.clock().deadline(),
            posted: 0,
            seen: None,
        };
        work(end.conn.as_mut().unwrap().open().unwrap(), &mut poster)
    }

    pub(super) fn send_goodbye(&mut self, at: At, reason: Reason) {
        let clock = self.agenda.clock();
        if self.post(at, |session, poster| {
            session.send_goodbye(poster, reason, clock)
        }) {
            self.links[at.link].goodbyes[at.side] = Some(reason.cause_index() as u32);
            self.post_send(at, 1);
        }
    }

    /// Posts what can leave.
    pub(super) fn post_queued(&mut self, at: At) {
        let Some(session) = self.links[at].open() else {
            return;
        };
        if session.has_queued() {
            return self.ring_doorbell(at, |_, _| {});
        }
        assert!(!session.take_wakeup(), "the check for silence is not begun");
        self.audit(at);
        self.audit(at.peer());
    }

    /// Gives the device whatever `stage` posts, followed by what can leave of the queues.
    fn ring_doorbell(&mut self, at: At, stage: impl FnOnce(&mut Session, &mut Poster<'_>)) {
        let link = &self.links[at.link];
        let (extended, end) = (link.extended, &link.ends[at.side]);
        let conn = end.conn.as_ref().unwrap();
        let must_listen = ((self.iwarp && extended) || conn.is_resumption())
            && conn.side() == Side::Accepted
            && !end.has_polled;
        let clock = self.agenda.clock();
        let (stall, posted, seen) = self.post(at, |session, poster| {
            stage(session, poster);
            let stall = match session.has_queued() {
                true => session
                    .post_queued(poster, clock)
                    .expect("no broken invariant"),
                false => None,
            };
            (stall, poster.posted, poster.seen)
        });
        assert!(!must_listen || posted == 0, "an acceptor spoke first");

        let end = &mut self.links[at];
        let session = end.conn.as_mut().unwrap().open().unwrap();
        if seen == Some(Seen::EagerResent) {
            Self::check_deadlines(session.channel());
        }
        if session.take_wakeup() {
            let tick = self.agenda.now.after(ECHO_TIMEOUT.tick());
            self.agenda
                .wake_by(&mut end.timer, tick, Task::ConnTimer(at));
        }
        self.post_send(at, posted);
        let stalled = (stall == Some(Stall::Began)).then_some(Seen::CreditStall);
        for seen in [seen, stalled].into_iter().flatten() {
            self.saw(seen);
        }
        self.audit(at);
        self.audit(at.peer());
    }

    /// Gives LNet back a transfer that has ended.
    pub(super) fn finish(&mut self, at: At, item: Item) {
        let extended = self.links[at.link].extended;
        let done = *item.state();
        let letter = self.ledger.letter(item.id);
        let expected = letter.expected(done.role, extended);
        assert_eq!(done.outcome, expected, "{:?} of {letter:?}", done.role);
        match (done.role, done.outcome) {
            (Role::PutSink, _) => {
                let (_, peer) = self.books(at);
                (peer.spent, peer.sinks) = (peer.spent - 1, peer.sinks - 1);
            }
            (Role::GetSink, Ok(len @ 1..)) if len < letter.len => self.saw(Seen::ShortGet),
            _ => {}
        }
        self.record((item.id, done.role as u8, done.outcome.ok()));
        self.ledger.finish(item, done.role, done.outcome);
    }

    /// Takes an end's oldest completion.
    pub(super) fn poll(&mut self, at: At) -> Sent {
        let request = self.links[at].qp.poll();
        self.books(at).0.gap += u32::from(request.packet.is_some());
        request.sent
    }

    pub(super) fn complete(&mut self, at: At) {
        let (sent, clock) = (self.poll(at), self.agenda.clock());
        let session = self.links[at].open().unwrap();
        session.handle_activity(clock.now);
        sent.restore(|tag, restore| session.handle_sent(tag, clock, restore));
    }

    pub(super) fn receive(&mut self, at: At) -> Result<Polled, Reason> {
        let end = &mut self.links[at];
        let session = end.conn.as_mut().unwrap().open().unwrap();
        session.handle_activity(self.agenda.now);
        let is_first = !std::mem::replace(&mut end.has_polled, true);
        let packet = end.qp.arrivals.pop_front().unwrap();
        let message = packet.frame.message();
        let received = match session.handle_message(&message, self.agenda.now) {
            Err(reason @ Reason::Goodbye(cause)) => {
                assert_eq!(Some(cause), self.links[at.link].goodbyes[1 - at.side]);
                self.saw(Seen::Goodbye);
                return Err(reason);
            }
            received => received.expect("an honest message"),
        };
        if let (Some(_), Body::End { cookie, .. }) = (packet.invalidates, message.body) {
            session.tx_mut(cookie).unwrap().invalidated = true;
        }
        if is_first {
            self.note_negotiation(at);
        }
        Ok(self.take_in(at, packet, received))
    }

    /// Acts on a message that a session has processed, before or after its connection closed.
    pub(super) fn take_in(&mut self, at: At, packet: Packet, received: Received<Item>) -> Polled {
        let (books, peer) = self.books(at);
        books.received(peer, &packet);
        match received {
            Received::Goodbye(_) => panic!("a goodbye is a reason to close"),
            Received::Handled => {
                self.repost(at, packet.is_free);
                return Polled::Handled;
            }
            Received::Acked(token, item) => {
                let task = Task::MapSource(at, token, Box::new(packet.frame), item);
                self.agenda.soon(at.side, Lane::Receives, task);
                if self.links[at].qp.acknowledged > 0 {
                    self.saw(Seen::AnswerBeforeCompletion);
                }
            }
            // LNet answers when it likes, and in any order.
            Received::Request(token) => {
                let task = Task::Deliver(at, token, Box::new(packet.frame));
                let stall = self.links[at.link].stall_next.take();
                match stall.or_else(|| self.nodes[at.side].lnet_delay.take()) {
                    Some(delay) => self.agenda.after(delay, task),
                    None => self.agenda.soon(at.side, Lane::Lnet, task),
                }
            }
        }
        Polled::Collected
    }

    pub(super) fn deliver(&mut self, at: At, token: RxToken, frame: &Frame) {
        let body = frame.message().body;
        let header = body.header().expect("a request");
        let (id, kind) = (Ledger::id_in(header), body.kind());
        let letter = self.ledger.letter(id);
        let again = std::mem::replace(&mut letter.given, true);
        assert!(!again, "LNet is given a message twice");
        let wanted = letter.wanted();
        let replies = kind == Type::Immediate && letter.kind == LnetType::Get;
        let delivery = match letter.fate {
            _ if kind == Type::Immediate => token.delivery(Some(header.payload_len())),
            // As when its sink cannot be registered.
            Fate::Refused if kind != Type::GetReq => Delivery::Decline(Err(Errno::ENODATA)),
            Fate::Refused => token.delivery(None),
            _ => token.delivery(Some(wanted)),
        };
        let answer = match delivery {
            Delivery::Decline(status) => Answer::Decline(status),
            Delivery::Copy(payload) => {
                assert_eq!(payload, Ok(header.payload_len()));
                Answer::Decline(Ok(()))
            }
            Delivery::Bulk => {
                let mut item = self.ledger.open(id);
                item.target = target(&token, frame, wanted);
                item.pulls = kind == Type::PullReq;
                Answer::Accept(item, wanted)
            }
        };
        let link = at.link;
        self.answer(
            at,
            Reply {
                token,
                answer,
                kind,
                link,
            },
        );
        if replies {
            let reply = self
                .ledger
                .write(LnetType::Reply, wanted, &mut self.agenda.rng);
            self.dispatch(at.side, reply);
        }
    }

    pub(super) fn map_source(&mut self, at: At, token: RxToken, frame: &Frame, mut item: Item) {
        let answer = if self.ledger.letter(item.id).fate == Fate::Unsendable {
            self.ledger.finish(
                item,
                Role::PutSource,
                Err(Failure::blameless(Errno::EMSGSIZE)),
            );
            Answer::Decline(Err(Errno::EMSGSIZE))
        } else {
            item.target = target(&token, frame, item.state().len);
            let len = item.target.unwrap().1.len;
            Answer::Accept(item, len)
        };
        let (kind, link) = (Type::PutAck, at.link);
        self.answer(
            at,
            Reply {
                token,
                answer,
                kind,
                link,
            },
        );
    }

    /// Handles an answer that has found its connection closed.
    fn postpone(&mut self, at: At, reply: Reply) {
        let Some(Parked::Answer(reply)) = self.pass_on(at, Parked::Answer(reply)) else {
            return;
        };
        if let Answer::Accept(item, _) = reply.answer {
            let (role, failure) = match reply.kind {
                Type::PutAck => (
                    Role::PutSource,
                    self.links[at].conn().too_late(Role::PutSource),
                ),
                Type::PutReq => (Role::PutSink, TOO_LATE),
                Type::GetReq => (Role::GetSource, TOO_LATE),
                _ => (Role::PullSink, TOO_LATE),
            };
            self.ledger.failures += 1;
            self.ledger.finish(item, role, Err(failure));
        }
    }

    pub(super) fn answer(&mut self, at: At, reply: Reply) {
        if !self.links[at].is_established() {
            return self.postpone(at, reply);
        }
        let Reply {
            token,
            mut answer,
            kind,
            link,
        } = reply;
        if let Answer::Accept(item, _) = &mut answer {
            item.deadline = self.agenda.clock().deadline();
        }
        match (kind, &answer, self.books(at)) {
            (Type::PutAck, _, (books, _)) => books.asked -= 1,
            // An accepted PUT_REQ's buffer, and its credit, are kept for the PUT_DONE.
            (Type::PutReq, Answer::Accept(..), (_, peer)) => peer.sinks += 1,
            (_, _, (_, peer)) => peer.spent -= 1,
        }
        // A later queue pair has all its own buffers.
        if link == at.link {
            self.repost(at, false);
        }
        // A credit alone can wait for the end of a batch.
        let can_wait = self.links[at].batches > 0 && !token.needs_reply();
        let session = self.links[at].open().unwrap();
        let unused = session.answer(token, answer, self.agenda.clock());
        assert!(unused.is_none(), "{unused:?} was given back");
        if can_wait {
            return self.saw(Seen::Batch);
        }
        self.post_queued(at);
    }

    pub(super) fn keep_alive(&mut self, side: usize) {
        for at in self.ends_of(side) {
            if self.links[at].is_established() {
                self.check(at, Some(Duration::micros(1)));
            }
        }
    }
}

/// Where a transfer of up to `len` bytes must write or read, or `None` if the token wants a sink.
fn target(token: &RxToken, frame: &Frame, len: u32) -> Option<(RemoteKey, Frag)> {
    let (Bulk::Source(sink) | Bulk::Pull(sink), len) =
        token.bulk(frame.bytes(), len).expect("an honest sink")
    else {
        return None;
    };
    let [frag] = sink.frags().collect::<Vec<_>>()[..] else {
        panic!("{sink:?} has several fragments");
    };
    Some((sink.key, Frag { len, ..frag }))
}
