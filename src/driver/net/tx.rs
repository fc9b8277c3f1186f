// SPDX-License-Identifier: GPL-2.0

//! Sending: from LNet's message to the send queue.

use super::conn::{Conn, SessionGuard};
use crate::base::queues::PostError::{self, Invalid};
use crate::base::time::Duration;
use crate::driver::report::stats::Count;
use crate::driver::settings;
use crate::driver::transfer::{self, Class, Pools, Transfer};
use crate::lnet::Outbound;
use crate::os::{reclaim, Node};
use crate::proto::channel::{Clock, Envelope, Moved, Outgoing, Request, Stall, Tag, Transmit, Tx};
use crate::proto::outcome::Failure;
use crate::proto::reason::Reason;
use crate::proto::wire::{Body, Descriptor, Features, LnetHeader, Signal};
use crate::proto::wire::{MAX_CONTROL, MAX_HEAD, MAX_MESSAGE, PAYLOAD_AT};
use crate::rdma::{Qp, SendOptions, TxMemory};

/// Turns the channel's decisions into work requests.
struct Poster<'a> {
    qp: &'a mut Qp<Conn>,
    conn: &'a Conn,
}

type Posted<T = ()> = Result<T, PostError>;

/// The key and range of a transfer that the peer is to access.
#[inline(always)]
fn describe(transfer: &Transfer) -> Posted<Descriptor<'static>> {
    let exposed = transfer
        .memory
        .bulk
        .as_ref()
        .and_then(|bulk| bulk.describe());
    exposed
        .map(|(key, range)| Descriptor::single(key, range))
        .ok_or(Invalid)
}

impl Poster<'_> {
    #[inline(always)]
    fn trace(&self, body: &Body<'_>, envelope: Envelope<'_>, size: usize) {
        self.conn
            .trace
            .message(true, body.kind() as u8, envelope.credits, size);
    }

    /// Sends an IMMEDIATE from the transfer's buffer, which has its payload already.
    #[inline(always)]
    fn immediate(&mut self, tag: Tag, envelope: Envelope<'_>, transfer: &mut Transfer) -> Posted {
        let (len, header) = (transfer.state().len, LnetHeader(&transfer.header));
        let buffer = transfer.memory.buffer.as_mut().ok_or(Invalid)?;
        let (head, payload) = buffer.split::<PAYLOAD_AT>().ok_or(Invalid)?;
        let body = Body::Immediate {
            header,
            payload: &[],
        };
        let mut message = envelope.message(settings::summed(), body);
        message.spill = len;
        message
            .encode_chain(head, payload.map(|part| &*part))
            .ok_or(Invalid)?;
        // A message that LNet could resend is signalled: if a later request failed, nothing else
        // would show that this one had arrived.
        let size = PAYLOAD_AT.wrapping_add(len as usize);
        self.qp.send_buffer(tag, &mut transfer.memory, size, true)?;
        self.trace(&body, envelope, size);
        if size > MAX_MESSAGE {
            self.conn.counters.add(Count::EagerSent, 1);
        }
        Ok(())
    }

    /// Sends a PUT_REQ, GET_REQ or PULL_REQ from the transfer's buffer.
    #[inline(always)]
    fn request(
        &mut self,
        tag: Tag,
        envelope: Envelope<'_>,
        what: Outgoing,
        transfer: &mut Transfer,
    ) -> Posted {
        let header = LnetHeader(&transfer.header);
        let body = match what {
            Outgoing::PutReq(cookie) => Body::PutReq { header, cookie },
            Outgoing::GetReq(cookie) => Body::GetReq {
                header,
                cookie,
                sink: describe(transfer)?,
            },
            Outgoing::PullReq(cookie) => Body::PullReq {
                header,
                cookie,
                source: describe(transfer)?,
            },
            _ => return Err(Invalid),
        };
        let buffer = transfer.memory.buffer.as_mut().ok_or(Invalid)?;
        let (head, _) = buffer.split::<MAX_HEAD>().ok_or(Invalid)?;
        let size = envelope
            .message(settings::summed(), body)
            .encode(head)
            .ok_or(Invalid)?;
        // LNet could resend a PUT too, so its request is signalled as an IMMEDIATE is.
        let signalled = matches!(what, Outgoing::PutReq(_));
        self.qp
            .send_buffer(tag, &mut transfer.memory, size, signalled)?;
        self.trace(&body, envelope, size);
        if let Outgoing::PullReq(_) = what {
            self.conn.counters.add(Count::PullsSent, 1);
        }
        Ok(())
    }

    /// Sends a message that has no LNet header, from one of the send queue's own cells.
    #[inline(always)]
    fn control(
        &mut self,
        tag: Tag,
        envelope: Envelope<'_>,
        body: Body<'_>,
        transfer: Option<&mut Transfer>,
    ) -> Posted {
        // A DONE, which alone has the peer's key, is signalled so that releasing its pages does not
        // wait for the writes behind it.
        let (peer_key, mut none) = (transfer.as_ref().and_then(|it| it.peer_key), None);
        let options = SendOptions {
            signalled: peer_key.is_some(),
            invalidate: peer_key.filter(|_| envelope.negotiated().has(Features::REMOTE_INVALIDATE)),
        };
        let bulk = transfer.map_or(&mut none, |it| &mut it.memory.bulk);
        let message = envelope.message(settings::summed(), body);
        let size = self.qp.send_cell(
            tag,
            bulk,
            options,
            #[inline(always)]
            |cell: &mut [u8; MAX_CONTROL]| message.encode(cell),
        )?;
        self.trace(&body, envelope, size);
        match body {
            Body::Noop(_) => self.conn.counters.add(Count::NoopsSent, 1),
            Body::Signal(Signal::EchoReq { .. }) => self.conn.counters.add(Count::EchoesSent, 1),
            _ => {}
        }
        Ok(())
    }
}

impl Transmit<Transfer> for Poster<'_> {
    #[inline(always)]
    fn send(
        &mut self,
        tag: Tag,
        envelope: Envelope<'_>,
        what: Outgoing,
        transfer: Option<&mut Transfer>,
    ) -> Posted {
        let body = match what {
            Outgoing::Immediate => return self.immediate(tag, envelope, transfer.ok_or(Invalid)?),
            Outgoing::PutReq(_) | Outgoing::GetReq(_) | Outgoing::PullReq(_) => {
                return self.request(tag, envelope, what, transfer.ok_or(Invalid)?)
            }
            Outgoing::PutAck { source, cookie } => {
                let sink = describe(transfer.as_deref().ok_or(Invalid)?)?;
                Body::PutAck {
                    source,
                    cookie,
                    sink,
                }
            }
            Outgoing::End {
                kind,
                cookie,
                status,
            } => Body::End {
                kind,
                cookie,
                status,
            },
            Outgoing::Noop(trailer) => Body::Noop(trailer),
            Outgoing::Signal(signal) => Body::Signal(signal),
        };
        self.control(tag, envelope, body, transfer)
    }

    fn rdma(&mut self, tag: Tag, transfer: &mut Transfer) -> Posted<Moved> {
        let all = self.qp.rdma(tag, &mut transfer.memory.bulk)?;
        Ok(if all { Moved::All } else { Moved::Part })
    }

    fn invalidate(&mut self, tag: Tag, transfer: &mut Transfer) -> Posted<bool> {
        let bulk = transfer.memory.bulk.as_mut().ok_or(Invalid)?;
        if let Some(invalidation) = transfer.invalidation.take() {
            bulk.note_invalidation(invalidation);
        }
        if !bulk.is_live() {
            return Ok(false);
        }
        self.qp
            .invalidate(tag, &mut transfer.memory.bulk)
            .map(|()| true)
    }
}

impl SessionGuard<'_> {
    /// Posts everything that credits and the send queue allow, with one doorbell.
    #[inline(always)]
    pub(super) fn post_queued(&mut self, clock: Clock) -> Result<(), Reason> {
        if !self.session.has_queued() {
            return Ok(());
        }
        let (conn, transport, session) = (self.conn, &mut *self.transport, &mut *self.session);
        SessionGuard {
            conn,
            transport,
            session,
        }
        .stage_and_post(clock)
    }

    #[inline(never)]
    fn stage_and_post(mut self, clock: Clock) -> Result<(), Reason> {
        let (qp, conn) = (&mut self.transport.qp, self.conn);
        match self.session.post_queued(&mut Poster { qp, conn }, clock)? {
            Some(Stall::Began) => {
                conn.counters.add(Count::CreditStalls, 1);
                conn.trace.credit_stall("began", Duration::default());
            }
            Some(Stall::Ended(waited)) => conn.trace.credit_stall("ended", waited),
            None => {}
        }
        self.post_send(clock)
    }

    /// Posts what has been staged. The first transfer after an idle period also sets the timer that
    /// checks for a silent peer.
    #[inline(always)]
    fn post_send(&mut self, clock: Clock) -> Result<(), Reason> {
        let posted = self.transport.qp.post_send();
        let requests = posted.map_err(|errno| Reason::Local("post a send", errno))?;
        if requests > 0 {
            self.conn.counters.add(Count::Doorbells, 1);
            self.conn.counters.add(Count::WorkRequests, requests.into());
        }
        if self.session.take_wakeup() {
            self.conn.begin_watch(self.transport.timer, clock);
        }
        Ok(())
    }

    /// Posts a GOODBYE with the reason for closing, if possible. Returns whether it was posted.
    pub(super) fn send_goodbye(&mut self, reason: Reason) -> bool {
        let (qp, conn, clock) = (&mut self.transport.qp, self.conn, settings::clock());
        self.session
            .send_goodbye(&mut Poster { qp, conn }, reason, clock)
            && self.post_send(clock).is_ok()
    }
}

impl Conn {
    /// Sends a message from LNet. May sleep, and may call the driver.
    #[inline(always)]
    pub(super) fn send(&self, outbound: Outbound<'_>) {
        let send = transfer::describe(outbound.header, outbound.routed, &outbound.msg);
        let pooled = self.state.lock().session_guard(self).and_then(|guard| {
            let request =
                send.route(guard.session.channel().negotiated(), settings::direct_get())?;
            let len = send.len_as(request);
            Some((
                guard.transport.pools.take(Class::of(request, len))?,
                request,
                len,
            ))
        });
        let Some((mut transfer, request, len)) = pooled else {
            return self.send_unpooled(outbound);
        };
        transfer.load(outbound);
        match request {
            Request::Immediate | Request::Put => match transfer.begin(request, len) {
                Ok(()) => self.submit(transfer),
                Err(failure) => self.fail(transfer, None, failure),
            },
            // These register their pages, which needs the pools with no lock held.
            Request::Get | Request::Pull => self.send_or_dispatch(transfer),
        }
    }

    /// Sends a message for which no idle transfer has the right buffer. If memory is short it will
    /// go by RDMA, for which a small buffer does.
    #[cold]
    fn send_unpooled(&self, outbound: Outbound<'_>) {
        let take_small = || {
            let mut state = self.state.lock();
            state
                .session_guard(self)?
                .transport
                .pools
                .take(Class::SMALL)
        };
        let transfer = match reclaim::is_short().then(take_small).flatten() {
            Some(mut transfer) => {
                transfer.load(outbound);
                Some(transfer)
            }
            None => self.net.new_transfer(outbound),
        };
        transfer
            .into_iter()
            .for_each(|it| self.send_or_dispatch(it));
    }

    fn send_or_dispatch(&self, transfer: Node<Transfer>) {
        if let Err(mut transfer) = self.send_transfer(transfer) {
            // The next connection may be on another adapter.
            transfer.memory = TxMemory::NONE;
            self.net.dispatch(self.peer.nid, transfer);
        }
    }

    /// Prepares a message, with whatever allocations that takes, and sends it on this connection.
    /// Returns it, untouched, as the error if the connection had already closed. May sleep.
    #[inline(never)]
    pub(super) fn send_transfer(&self, mut transfer: Node<Transfer>) -> Result<(), Node<Transfer>> {
        let snapshot = self.state.lock().session_guard(self).map(|guard| {
            let negotiated = *guard.session.channel().negotiated();
            (
                guard.transport.pools.clone(),
                negotiated,
                guard.transport.sizes.width,
            )
        });
        let Some((pools, negotiated, width)) = snapshot else {
            return Err(transfer);
        };
        match transfer.prepare(
            &self.net.ni,
            &pools,
            &negotiated,
            settings::direct_get(),
            width,
        ) {
            Ok(()) => self.submit(transfer),
            Err(failure) => self.fail(transfer, Some(&pools), failure),
        }
        Ok(())
    }

    /// Gives the session a prepared message, and posts it if it can leave. May sleep.
    #[inline(never)]
    pub(super) fn submit(&self, transfer: Node<Transfer>) {
        let mut state = self.state.lock();
        let Some(mut guard) = state.session_guard(self) else {
            drop(state);
            return self.submit_late(transfer);
        };
        let (qp, conn, clock) = (&mut guard.transport.qp, self, settings::clock());
        guard
            .session
            .send(&mut Poster { qp, conn }, transfer, clock);
        let posted = match guard.session.has_queued() {
            true => guard.stage_and_post(clock),
            false => guard.post_send(clock),
        };
        drop(state);
        self.close_on(posted);
    }

    /// Handles a prepared message that has found the connection closed.
    #[cold]
    fn submit_late(&self, transfer: Node<Transfer>) {
        if let Some(transfer) = self.pass_on_send(transfer) {
            let failure = self.state.lock().machine.too_late(transfer.state().role);
            self.fail(transfer, None, failure);
        }
    }

    /// Ends a transfer that has left the channel. May sleep, and may call the driver.
    #[inline(always)]
    pub(super) fn finish(&self, transfer: Node<Transfer>, pools: Option<&Pools>) {
        match transfer.state().outcome {
            Ok(_) => Transfer::finish(transfer, &self.net.ni, pools),
            Err(failure) => self.fail(transfer, pools, failure),
        }
    }

    /// Fails a transfer that is not, or no longer, in the channel. May sleep, and may call the
    /// driver.
    #[cold]
    pub(super) fn fail(&self, transfer: Node<Transfer>, pools: Option<&Pools>, failure: Failure) {
        let count = |mut guard: SessionGuard<'_>| guard.count(Count::MessagesFailed, 1);
        let counted = self.state.lock().session_guard(self).map(count);
        counted.unwrap_or_else(|| self.peer.count_failure());
        Transfer::fail(transfer, &self.net.ni, pools, failure);
    }
}
