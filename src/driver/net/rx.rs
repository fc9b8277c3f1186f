// SPDX-License-Identifier: GPL-2.0

//! Receiving: giving a peer's message to LNet, and acting on LNet's answer.

use super::conn::{Conn, SessionGuard};
use super::scheduler::Work;
use crate::base::errno::Errno;
use crate::driver::report::stats::Count;
use crate::driver::settings;
use crate::driver::transfer::Transfer;
use crate::lnet::Msg;
use crate::os::{reclaim, Arc, Node, PageOwner};
use crate::proto::channel::{Answer, Bulk, Delivery, Request, RxToken};
use crate::proto::conn::{Tx, TOO_LATE};
use crate::proto::outcome::Failure;
use crate::proto::reason::Reason;
use crate::proto::wire::{LnetHeader, LNET_HEADER_SIZE, PAYLOAD_AT};
use crate::rdma::{Buffer, Direction, FromDevice};

/// The connection and token of a received message, kept in its buffer while LNet has it. The peer's
/// credit is withheld all that time.
#[derive(Default)]
pub(crate) struct RxContext(Option<(Arc<Conn>, RxToken)>);

pub(crate) type Rx = Buffer<FromDevice<RxContext>>;

/// A transfer that could not start, and why.
type Unstarted = Option<(Node<Transfer>, Failure)>;

/// The parts of an IMMEDIATE's payload.
pub(super) fn payload(rx: &Rx) -> impl Iterator<Item = &[u8]> {
    let first = rx.bytes().get(PAYLOAD_AT..).unwrap_or_default();
    core::iter::once(first).chain(rx.more())
}

/// Copies the first `len` bytes of an IMMEDIATE's payload to the pages of `msg`.
fn copy_payload(rx: &Rx, msg: &Msg, len: u32) -> Result<u32, Errno> {
    let (pages, mut at) = (msg.pages(), 0usize);
    for part in payload(rx) {
        let part = part
            .get(..(len as usize).saturating_sub(at))
            .unwrap_or(part);
        pages.write(at, part)?;
        at = at.saturating_add(part.len());
    }
    (at == len as usize).then_some(len).ok_or(Errno::EPROTO)
}

impl SessionGuard<'_> {
    pub(super) fn repost(&mut self, rx: Rx) -> Result<(), Reason> {
        let posted = self.transport.qp.post_receive(rx);
        posted.map_err(|errno| Reason::Local("post a receive buffer", errno))
    }
}

impl Conn {
    /// Gives LNet a request. May sleep, and may call the driver.
    pub(super) fn deliver(
        this: &Arc<Self>,
        mut rx: Rx,
        token: RxToken,
        header: &[u8; LNET_HEADER_SIZE],
        rdma: bool,
    ) {
        if this.is_loopback_request(header) {
            this.answer(rx, token, Answer::Decline(Ok(())));
            return;
        }
        rx.context_mut().0 = Some((this.clone(), token));
        let parse = || this.net.ni.parse(header, this.peer.nid, rdma, rx);
        // LNet allocates for each received message, and a client can free dirty memory only by
        // receiving, so that may use the reserves. A message that a router forwards frees none of
        // the router's memory.
        let parsed = if LnetHeader(header).destination() == this.net.local.nid {
            reclaim::for_arrival(parse)
        } else {
            parse()
        };
        match parsed {
            Ok(()) => {}
            Err((_, Errno::ESHUTDOWN)) => this.close(Reason::Shutdown),
            Err((_, errno)) => this.close(Reason::Unparsable(errno)),
        }
    }

    /// Has a scheduler give LNet an IMMEDIATE of a closed connection, so that no reaper waits for
    /// LNet.
    pub(super) fn queue_late(this: &Arc<Self>, mut rx: Rx, token: RxToken) {
        rx.context_mut().0 = Some((this.clone(), token));
        match reclaim::with_reserves(|| Node::with(|| Work::Late(None))) {
            Ok(mut item) => {
                *item = Work::Late(Some(rx));
                this.peer.net_cpt.queue.push(item);
            }
            Err(_) => Self::deliver_late(rx),
        }
    }

    /// Gives LNet a message from [`Conn::queue_late`]. May sleep, and may call the driver.
    pub(super) fn deliver_late(mut rx: Rx) {
        let header = rx.bytes().get(..PAYLOAD_AT).and_then(<[u8]>::last_chunk);
        let (Some(header), Some((this, token))) = (header.copied(), rx.context_mut().0.take())
        else {
            return;
        };
        let counters = &this.peer.net_cpt.counters;
        counters.add(Count::MessagesReceived, 1);
        counters.add(
            Count::BytesReceived,
            LnetHeader(&header).payload_len().into(),
        );
        Self::deliver(&this, rx, token, &header, false);
    }

    /// Acts on LNet's answer to [`Conn::deliver`]. The connection may have closed since. May sleep.
    pub(crate) fn receive(mut rx: Rx, msg: Option<Msg>) {
        let Some((this, token)) = rx.context_mut().0.take() else {
            return;
        };
        let wanted = msg.as_ref().map(|msg| msg.pages().len());
        let (refusal, outcome, msg) = match (token.delivery(wanted), msg) {
            (Delivery::Decline(refusal), msg) => (refusal, Ok(0), msg),
            (Delivery::Copy(Ok(len)), Some(msg)) if msg.pages().is_gpu() => {
                let staged = this.stage_payload(&rx, len);
                this.answer(rx, token, Answer::Decline(Ok(())));
                return this.loop_back(staged, msg);
            }
            (Delivery::Copy(len), Some(msg)) => {
                let copied = len.and_then(|len| copy_payload(&rx, &msg, len));
                (Ok(()), copied, Some(msg))
            }
            (_, msg) => return this.start_bulk(rx, token, msg, wanted.unwrap_or(0)),
        };
        this.answer(rx, token, Answer::Decline(refusal));
        if let Some(msg) = msg {
            msg.finalize(&this.net.ni, outcome.map_err(Failure::blameless));
        }
    }

    /// Answers a PUT_REQ with a sink, a GET_REQ with data, or a PULL_REQ with reads.
    fn start_bulk(&self, rx: Rx, token: RxToken, msg: Option<Msg>, len: u32) {
        let (header, routed, vmflush) = ([0; LNET_HEADER_SIZE], false, false);
        match msg.map(|msg| Transfer::new(header, routed, vmflush, msg)) {
            Some(Ok(transfer)) => self.start(rx, token, transfer, len),
            failed => {
                self.answer(rx, token, Answer::Decline(Err(Errno::ENOMEM)));
                if let Some(Err(msg)) = failed {
                    msg.finalize(&self.net.ni, Err(Failure::blameless(Errno::ENOMEM)));
                }
            }
        }
    }

    /// Maps or registers up to `len` bytes of `transfer` for the request or PUT_ACK in `rx`, and
    /// answers that message. May sleep, and may call the driver.
    pub(super) fn start(&self, rx: Rx, token: RxToken, mut transfer: Node<Transfer>, len: u32) {
        let resources = self
            .state
            .lock()
            .session_guard(self)
            .map(|guard| (guard.transport.pools.clone(), guard.transport.sizes.width));
        let Some((pools, width)) = resources else {
            let failure = self.too_late(&transfer);
            return self.finish(transfer, None, Err(failure));
        };
        let ready = token.bulk(rx.bytes(), len).and_then(|(bulk, len)| {
            match bulk {
                Bulk::Sink => transfer.register_sink(&pools)?,
                Bulk::Source(sink) => {
                    transfer.initiate(&pools, len, Direction::Write, &sink, width)?
                }
                Bulk::Pull(source) => {
                    transfer.initiate(&pools, len, Direction::Read, &source, width)?
                }
            }
            Ok(len)
        });
        let unstarted = match ready {
            Ok(len) => self.answer(rx, token, Answer::Accept(transfer, len)),
            Err(errno) => {
                self.answer(rx, token, Answer::Decline(Err(errno)));
                Some((transfer, Failure::blameless(errno)))
            }
        };
        if let Some((transfer, failure)) = unstarted {
            self.finish(transfer, Some(&pools), Err(failure));
        }
    }

    /// The failure for a transfer whose connection closed before it could start. Only a PUT of
    /// ours, which was being mapped for the peer's sink, can be resent.
    fn too_late(&self, transfer: &Transfer) -> Failure {
        match transfer.request() {
            (Request::Put, _) => self.state.lock().machine.too_late(Request::Put),
            _ => TOO_LATE,
        }
    }

    /// Reposts the receive buffer, and only then answers its message and returns its credit.
    /// Returns an accepted transfer that cannot start, as when the connection has closed.
    fn answer(&self, rx: Rx, token: RxToken, answer: Answer<Node<Transfer>>) -> Unstarted {
        let mut state = self.state.lock();
        let Some(mut guard) = state.session_guard(self) else {
            let Answer::Accept(transfer, _) = answer else {
                return None;
            };
            drop(state);
            let failure = self.too_late(&transfer);
            return Some((transfer, failure));
        };
        // If only a credit is to be returned, it can wait for the end of the batch and be sent with
        // the others.
        let can_wait = *guard.batches > 0 && !token.needs_reply();
        let reposted = guard.repost(rx);
        let clock = settings::clock();
        let unused = guard.session.answer(token, answer, clock);
        let posted = reposted.and_then(|()| {
            if can_wait {
                Ok(())
            } else {
                guard.post_queued(clock)
            }
        });
        drop(state);
        self.close_on(posted);
        unused
    }
}
