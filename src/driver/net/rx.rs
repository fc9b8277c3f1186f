// SPDX-License-Identifier: GPL-2.0

//! Receiving: giving a peer's message to LNet, and acting on LNet's answer.

use super::conn::{Conn, SessionGuard};
use super::loopback;
use crate::base::errno::Errno;
use crate::driver::report::stats::Count;
use crate::driver::scheduler::Work;
use crate::driver::settings;
use crate::driver::transfer::{Class, Pools, Transfer};
use crate::lnet::Msg;
use crate::os::{reclaim, Arc, Node, PageOwner};
use crate::proto::channel::{Answer, Bulk, Delivery, Role, RxToken, Tx};
use crate::proto::conn::TOO_LATE;
use crate::proto::outcome::Failure;
use crate::proto::reason::Reason;
use crate::proto::wire::{LnetHeader, LNET_HEADER_SIZE, PAYLOAD_AT};
use crate::rdma::{Direction, RecvBuffer};

/// What a received message needs until it is answered, kept in its buffer. The peer's credit is
/// withheld all that time.
#[derive(Default)]
pub(crate) struct RxContext {
    pub(super) token: Option<RxToken>,
    /// For a PUT_ACK, the source that it is for. For any message whose answer is `postponed`, the
    /// transfer in that.
    pub(super) source: Option<Node<Transfer>>,
    /// The message's connection, while LNet has it.
    conn: Option<Arc<Conn>>,
    /// The message was received on another connection of the same session.
    postponed: Option<Postponed>,
}

/// The answer to a message whose connection broke before it could be given.
#[derive(Clone, Copy)]
enum Postponed {
    Decline(Result<(), Errno>),
    /// The transfer has its pages, which have yet to be mapped.
    Start,
    /// The transfer is ready to move this many bytes.
    Accept(u32),
}

pub(crate) type Rx = RecvBuffer<RxContext>;

/// A transfer that could not start, and why.
type Unstarted = Option<(Node<Transfer>, Failure)>;

/// The LNet header of a request.
#[inline(always)]
fn header(rx: &Rx) -> Option<&[u8; LNET_HEADER_SIZE]> {
    rx.bytes().get(..PAYLOAD_AT)?.last_chunk()
}

/// The parts of an IMMEDIATE's payload.
#[inline(always)]
fn payload(rx: &Rx) -> impl Iterator<Item = &[u8]> {
    let first = rx.bytes().get(PAYLOAD_AT..).unwrap_or_default();
    core::iter::once(first).chain(rx.more())
}

impl SessionGuard<'_> {
    #[inline(always)]
    pub(super) fn repost(&mut self, mut rx: Rx) -> Result<(), Reason> {
        // This queue pair has all its own buffers.
        if rx.context.postponed.is_some() {
            rx.context.postponed = None;
            self.transport.qp.discard(rx);
            return Ok(());
        }
        let posted = self.transport.qp.post_receive(rx);
        posted.map_err(|errno| Reason::Local("post a receive buffer", errno))
    }
}

impl Conn {
    /// Starts the writes that a PUT_ACK asks for. May sleep, and may call the driver.
    pub(super) fn start_writes(&self, mut rx: Rx) {
        if let Some(source) = rx.context.source.take() {
            self.start(rx, Start::Loaded(source));
        }
    }

    /// Gives LNet a request. May sleep, and may call the driver.
    #[inline(always)]
    pub(super) fn deliver(this: &Arc<Self>, mut rx: Rx) {
        let Some(&header) = header(&rx) else {
            return;
        };
        if this.is_loopback_request(&header) {
            return this.decline(rx, Ok(()));
        }
        let (net, rdma) = (
            &*this.net,
            rx.context.token.as_ref().is_some_and(RxToken::needs_reply),
        );
        rx.context.conn = Some(this.clone());
        // LNet allocates for each received message, and a client can free dirty memory only by
        // receiving, so that may use the reserves.
        let is_for_us = LnetHeader(&header).destination() == net.local.nid;
        match reclaim::for_arrival(is_for_us, || net.ni.parse(&header, this.peer.nid, rdma, rx)) {
            Ok(()) => {}
            Err((_, Errno::ESHUTDOWN)) => this.end_session(Reason::Shutdown),
            Err((_, errno)) => this.end_session(Reason::Unparsable(errno)),
        }
    }

    /// Has a scheduler act on a closed connection's request or PUT_ACK, so that no reaper waits for
    /// LNet.
    pub(super) fn queue_late(this: &Arc<Self>, mut rx: Rx, token: RxToken) {
        (rx.context.conn, rx.context.token) = (Some(this.clone()), Some(token));
        match reclaim::with_reserves(|| Node::with(|| Work::Late(None))) {
            Ok(mut item) => {
                *item = Work::Late(Some(rx));
                this.peer.net_cpt.queue.push(item);
            }
            Err(_) => Self::receive_late(rx),
        }
    }

    /// Gives LNet a message from [`Conn::queue_late`]. May sleep, and may call the driver.
    #[cold]
    pub(super) fn receive_late(mut rx: Rx) {
        let is_immediate = rx
            .context
            .token
            .as_ref()
            .is_some_and(|it| !it.needs_reply());
        let len = header(&rx)
            .filter(|_| is_immediate)
            .map_or(0, |it| LnetHeader(it).payload_len());
        if let Some(this) = rx.context.conn.take() {
            if rx.context.source.is_some() {
                return this.start_writes(rx);
            }
            this.counters.add(Count::MessagesReceived, 1);
            this.counters.add(Count::BytesReceived, len.into());
            Self::deliver(&this, rx);
        }
    }

    /// Acts on LNet's answer to [`Conn::deliver`]. The connection may have closed since. May sleep.
    #[inline(always)]
    pub(crate) fn receive(mut rx: Rx, msg: Option<Msg>) {
        let (Some(this), Some(token)) = (rx.context.conn.take(), &rx.context.token) else {
            return;
        };
        let delivery = token.delivery(msg.as_ref().map(|msg| msg.pages().len()));
        let (status, outcome, msg) = match (delivery, msg) {
            (Delivery::Decline(status), msg) => (status, Ok(0), msg),
            (Delivery::Copy(Ok(len)), Some(msg)) if msg.pages().is_gpu() => {
                let staged = loopback::stage(payload(&rx), len);
                this.decline(rx, Ok(()));
                return this.loop_back(staged, msg);
            }
            (Delivery::Copy(len), Some(msg)) => {
                let copied = len.and_then(|len| msg.pages().write(payload(&rx)).map(|()| len));
                (Ok(()), copied, Some(msg))
            }
            (Delivery::Bulk, Some(msg)) => return this.start(rx, Start::Matched(msg)),
            (_, None) => (Err(Errno::EINVAL), Ok(0), None),
        };
        this.decline(rx, status);
        if let Some(msg) = msg {
            msg.finalize(&this.net.ni, outcome.map_err(Failure::blameless));
        }
    }

    /// Maps or registers the pages for the request or PUT_ACK in `rx`, and answers that message: a
    /// PUT_REQ with a sink, a GET_REQ or a PUT_ACK with writes, or a PULL_REQ with reads. May sleep,
    /// and may call the driver.
    #[inline(never)]
    fn start(&self, rx: Rx, start: Start) {
        let resources = self
            .state
            .lock()
            .session_guard(self)
            .map(|guard| (guard.transport.pools.clone(), guard.transport.sizes.width));
        let (len, mut transfer) = match start {
            Start::Loaded(source) => (source.state().len, source),
            Start::Matched(msg) => {
                let pooled = resources
                    .as_ref()
                    .and_then(|(pools, _)| pools.take(Class::NONE));
                match pooled.map_or_else(|| Transfer::new(false), Ok) {
                    Ok(mut transfer) => (transfer.load_answer(msg), transfer),
                    Err(errno) => {
                        self.decline(rx, Err(errno));
                        return msg.finalize(&self.net.ni, Err(Failure::blameless(errno)));
                    }
                }
            }
        };
        let (Some((pools, width)), Some(token)) = (resources, &rx.context.token) else {
            return self.postpone(rx, Postponed::Start, Some(transfer));
        };
        let ready = token.bulk(rx.bytes(), len).and_then(|(bulk, len)| {
            let (direction, memory) = match bulk {
                Bulk::Sink => return transfer.expose_sink(&pools).map(|_| len),
                Bulk::Source(sink) => (Direction::Write, sink),
                Bulk::Pull(source) => (Direction::Read, source),
            };
            transfer
                .initiate(&pools, len, direction, &memory, width)
                .map(|()| len)
        });
        match ready {
            Ok(len) => self.accept_transfer(rx, transfer, len, Some(&pools)),
            Err(errno) => {
                self.decline(rx, Err(errno));
                self.fail(transfer, Some(&pools), Failure::blameless(errno));
            }
        }
    }

    /// Keeps an answer that has found the connection closed for the one that resumes its session. If
    /// none will, fails its transfer. Only a PUT of ours, which was being mapped for the peer's sink,
    /// can then be resent. May sleep, and may call the driver.
    #[cold]
    fn postpone(&self, mut rx: Rx, answer: Postponed, transfer: Option<Node<Transfer>>) {
        (rx.context.postponed, rx.context.source) = (Some(answer), transfer);
        let Some(mut rx) = self.pass_on_answer(rx) else {
            return;
        };
        if let Some(transfer) = rx.context.source.take() {
            let failure = match transfer.state().role {
                Role::PutSource => self.state.lock().machine.too_late(Role::PutSource),
                _ => TOO_LATE,
            };
            self.fail(transfer, None, failure);
        }
    }

    /// Gives the answer that was [postponed](Conn::postpone) for `rx`. May sleep, and may call the
    /// driver.
    #[cold]
    pub(super) fn answer_again(&self, mut rx: Rx) {
        match (rx.context.postponed, rx.context.source.take()) {
            (Some(Postponed::Decline(status)), _) => self.decline(rx, status),
            (Some(Postponed::Accept(len)), Some(transfer)) => {
                self.accept_transfer(rx, transfer, len, None)
            }
            (_, Some(transfer)) => self.start(rx, Start::Loaded(transfer)),
            (_, None) => {}
        }
    }

    /// Answers a message with a transfer that is ready to move `len` bytes.
    #[inline(never)]
    fn accept_transfer(&self, rx: Rx, transfer: Node<Transfer>, len: u32, pools: Option<&Pools>) {
        if let Some((transfer, failure)) = self.answer(rx, Answer::Accept(transfer, len)) {
            self.fail(transfer, pools, failure);
        }
    }

    /// Answers a message that moves no data by RDMA.
    #[inline(never)]
    fn decline(&self, rx: Rx, status: Result<(), Errno>) {
        self.answer(rx, Answer::Decline(status));
    }

    /// Reposts the receive buffer, and only then answers its message and returns its credit.
    /// Returns an accepted transfer that cannot start.
    #[inline(always)]
    fn answer(&self, mut rx: Rx, answer: Answer<Node<Transfer>>) -> Unstarted {
        let mut state = self.state.lock();
        let Some(mut guard) = state.session_guard(self) else {
            drop(state);
            match answer {
                Answer::Decline(status) => self.postpone(rx, Postponed::Decline(status), None),
                Answer::Accept(transfer, len) => {
                    self.postpone(rx, Postponed::Accept(len), Some(transfer))
                }
            }
            return None;
        };
        let Some(token) = rx.context.token.take() else {
            let Answer::Accept(transfer, _) = answer else {
                return None;
            };
            return Some((transfer, TOO_LATE));
        };
        // If only a credit is to be returned, it can wait for the end of the batch and be sent with
        // the others.
        let can_wait = guard.transport.batches > 0 && !token.needs_reply();
        let (mut posted, clock) = (guard.repost(rx), settings::clock());
        let unused = guard.session.answer(token, answer, clock);
        if posted.is_ok() && !can_wait {
            posted = guard.post_queued(clock);
        }
        drop(state);
        self.close_on(posted);
        unused
    }
}

/// The pages for a bulk transfer: LNet's for a peer's request, or those that a transfer has already,
/// as our PUT has for its PUT_ACK.
enum Start {
    Matched(Msg),
    Loaded(Node<Transfer>),
}
