// SPDX-License-Identifier: GPL-2.0

//! An established connection's surroundings: LNet on one side of it, and the device on the other.

use super::agenda::{Lane, Task, TIMEOUT};
use super::cm::ECHO_TIMEOUT;
use super::fabric::{Frame, Poster};
use super::lnet::{Fate, Item, Ledger};
use super::node::{At, Session};
use super::{Seen, World};
use ko2iblnd::base::errno::Errno;
use ko2iblnd::base::frags::{Frag, RemoteKey};
use ko2iblnd::base::time::Duration;
use ko2iblnd::proto::channel::{
    Answer, Bulk, Delivery, Received, Request, Role, RxToken, Stall, Tx, TxState,
};
use ko2iblnd::proto::conn::pass::Polled;
use ko2iblnd::proto::outcome::Failure;
use ko2iblnd::proto::phase::Side;
use ko2iblnd::proto::reason::Reason;
use ko2iblnd::proto::route;
use ko2iblnd::proto::wire::{Body, LnetHeader, LnetType, Type};

impl World {
    pub(super) fn send(&mut self, side: usize, count: u32) {
        for _ in 0..count {
            let item = self.ledger.write_any(&mut self.agenda.rng);
            self.dispatch(side, item);
        }
    }

    pub(super) fn submit(&mut self, at: At, mut item: Item) {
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
        end.books.unposted[usize::from(request != Request::Immediate)].push_back(item.id);
        assert!(end.is_established(), "a sender finds a closing connection");
        let clock = self.agenda.clock();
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
        let (end, peer) = self.links[at.link].both(at.side);
        let mut poster = Poster {
            agreement: end.agreement(),
            qp: &mut end.qp,
            books: &mut end.books,
            peer_books: &mut peer.books,
            ledger: &mut self.ledger,
            settings: &self.nodes[at.side].settings,
            iwarp: self.iwarp,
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
            self.flush(at);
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
        let side = end.conn.as_ref().unwrap().side();
        let must_listen = self.iwarp && extended && side == Side::Accepted && !end.has_polled;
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
        assert!(!must_listen || posted == 0, "an iWARP acceptor spoke first");

        let end = &mut self.links[at];
        let session = end.conn.as_mut().unwrap().open().unwrap();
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
        let (peer, done) = (&mut self.links[at.peer()], *item.state());
        let letter = self.ledger.letter(item.id);
        let expected = letter.expected(done.role, extended);
        assert_eq!(done.outcome, expected, "{:?} of {letter:?}", done.role);
        match (done.role, done.outcome) {
            (Role::PutSink, _) => {
                peer.books.spent -= 1;
                peer.books.sinks -= 1;
            }
            (Role::GetSink, Ok(len @ 1..)) if len < letter.len => self.saw(Seen::ShortGet),
            _ => {}
        }
        self.ledger.finish(item, done.role, done.outcome);
    }

    /// Every one of an end's credits is in exactly one place.
    pub(super) fn audit(&self, at: At) {
        let (end, peer) = (&self.links[at], &self.links[at.peer()]);
        let (Some(ours), Some(theirs)) = (end.channel(), peer.channel()) else {
            return;
        };
        let (credits, books, depth) = (ours.credits(), &end.books, ours.agreement().depth);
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

    pub(super) fn complete(&mut self, at: At) {
        let (end, clock) = (&mut self.links[at], self.agenda.clock());
        let sent = end.qp.poll().unwrap();
        let session = end.open().unwrap();
        session.handle_activity(clock.now);
        sent.restore(|tag, restore| session.handle_sent(tag, clock, restore));
    }

    pub(super) fn receive(&mut self, at: At) -> Result<Polled, Reason> {
        let end = &mut self.links[at];
        let session = end.conn.as_mut().unwrap().open().unwrap();
        session.handle_activity(self.agenda.now);
        end.has_polled = true;
        let packet = end.qp.arrivals.pop_front().unwrap();
        let message = packet.frame.message();
        end.books.returning -= u16::from(message.credits);
        let (kind, uncompleted) = (message.body.kind(), end.qp.uncompleted());
        let received = match session.handle_message(&message, self.agenda.now) {
            Err(reason @ Reason::Goodbye(cause)) => {
                assert_eq!(Some(cause), self.links[at.link].goodbyes[1 - at.side]);
                self.saw(Seen::Goodbye);
                return Err(reason);
            }
            received => received.expect("an honest message"),
        };
        match received {
            Received::Goodbye(_) => panic!("a goodbye is a reason to close"),
            Received::Handled => {
                if let (Some(_), Body::End { cookie, .. }) = (packet.invalidates, message.body) {
                    session.tx_mut(cookie).unwrap().invalidated = true;
                }
                end.books.asked -= u16::from(matches!(
                    kind,
                    Type::PutNak | Type::GetDone | Type::PullDone
                ));
                self.links[at.peer()].books.spent -=
                    u16::from(kind == Type::Noop && !packet.is_free);
                self.repost(at, packet.is_free);
                return Ok(Polled::Handled);
            }
            Received::Acked(token, item) => {
                let task = Task::MapSource(at, token, Box::new(packet.frame), item);
                self.agenda.soon(at.side, Lane::Receives, task);
                if uncompleted > 0 {
                    self.saw(Seen::AnswerBeforeCompletion);
                }
            }
            // LNet answers when it likes, and in any order.
            Received::Request(token) => {
                let task = Task::Deliver(at, token, Box::new(packet.frame));
                if std::mem::take(&mut self.links[at.link].stall_next) {
                    self.agenda.after(Duration(2 * TIMEOUT.0), task);
                } else {
                    self.agenda.soon(at.side, Lane::Lnet, task);
                }
            }
        }
        Ok(Polled::Collected)
    }

    pub(super) fn deliver(&mut self, at: At, token: RxToken, frame: &Frame) {
        if !self.links[at].is_established() {
            return;
        }
        let body = frame.message().body;
        let header = body.header().expect("a request");
        let (id, kind) = (Ledger::id_in(header), body.kind());
        let letter = self.ledger.letter(id);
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
        // An accepted PUT_REQ's buffer, and its credit, are kept for the PUT_DONE.
        let kept = kind == Type::PutReq && matches!(answer, Answer::Accept(..));
        let books = &mut self.links[at.peer()].books;
        books.spent -= u16::from(!kept);
        books.sinks += u16::from(kept);
        self.answer(at, token, answer);
        if replies {
            let reply = self
                .ledger
                .write(LnetType::Reply, wanted, &mut self.agenda.rng);
            self.dispatch(at.side, reply);
        }
    }

    pub(super) fn map_source(&mut self, at: At, token: RxToken, frame: &Frame, mut item: Item) {
        if !self.links[at].is_established() {
            self.ledger.failures += 1;
            let failure = self.links[at]
                .conn
                .as_ref()
                .unwrap()
                .too_late(Role::PutSource);
            return self.ledger.finish(item, Role::PutSource, Err(failure));
        }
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
        self.links[at].books.asked -= 1;
        self.answer(at, token, answer);
    }

    fn answer(&mut self, at: At, token: RxToken, answer: Answer<Item>) {
        self.repost(at, false);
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
