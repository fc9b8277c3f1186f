// SPDX-License-Identifier: GPL-2.0

//! Sending: from LNet's message to the send queue.

use super::conn::{Conn, SessionGuard};
use crate::base::queues::PostError;
use crate::base::time::Duration;
use crate::driver::dev::Pools;
use crate::driver::report::stats::Count;
use crate::driver::settings;
use crate::driver::transfer::Transfer;
use crate::lnet::Msg;
use crate::os::Node;
use crate::proto::channel::{Clock, Envelope, Moved, Outgoing, Stall, Tag, Transmit};
use crate::proto::conn::Tx;
use crate::proto::outcome::Outcome;
use crate::proto::reason::Reason;
use crate::proto::wire::{
    Body, Descriptor, Features, LnetHeader, Signal, LNET_HEADER_SIZE, MAX_MESSAGE,
};
use crate::rdma::{Qp, SendOptions, Target, TxData};

/// Turns the channel's decisions into work requests.
struct Poster<'a> {
    qp: &'a mut Qp<Conn>,
    conn: &'a Conn,
}

fn describe(target: &Target<Msg>) -> Descriptor<'static> {
    let (key, range) = target.describe();
    Descriptor::single(key, range)
}

/// The counter, if any, to increment for sending this message of `size` bytes.
fn count_of(what: Outgoing, size: usize) -> Option<Count> {
    match what {
        Outgoing::Noop(_) => Some(Count::NoopsSent),
        Outgoing::Signal(Signal::EchoReq { .. }) => Some(Count::EchoesSent),
        Outgoing::PullReq(_) => Some(Count::PullsSent),
        _ => (size > MAX_MESSAGE).then_some(Count::EagerSent),
    }
}

fn body<'a>(what: Outgoing, header: LnetHeader<'a>, data: &'a TxData<Msg>) -> Option<Body<'a>> {
    Some(match (what, data) {
        (Outgoing::Noop(trailer), _) => Body::Noop(trailer),
        (Outgoing::Signal(signal), _) => Body::Signal(signal),
        (Outgoing::Immediate, TxData::Payload(buffer)) => Body::Immediate {
            header,
            payload: buffer.bytes(),
        },
        (Outgoing::Immediate, _) => Body::Immediate {
            header,
            payload: &[],
        },
        (Outgoing::PutReq(cookie), _) => Body::PutReq { header, cookie },
        (Outgoing::GetReq(cookie), TxData::Target(sink)) => Body::GetReq {
            header,
            cookie,
            sink: describe(sink),
        },
        (Outgoing::PutAck { source, cookie }, TxData::Target(sink)) => Body::PutAck {
            source,
            cookie,
            sink: describe(sink),
        },
        (Outgoing::PullReq(cookie), TxData::Target(source)) => Body::PullReq {
            header,
            cookie,
            source: describe(source),
        },
        (Outgoing::GetReq(_) | Outgoing::PutAck { .. } | Outgoing::PullReq(_), _) => return None,
        (
            Outgoing::End {
                kind,
                cookie,
                status,
            },
            _,
        ) => Body::End {
            kind,
            cookie,
            status,
        },
    })
}

impl Transmit<Node<Transfer>> for Poster<'_> {
    fn send(
        &mut self,
        tag: Tag,
        envelope: Envelope<'_>,
        what: Outgoing,
        item: Option<&mut Node<Transfer>>,
    ) -> Result<(), PostError> {
        let mut nothing = TxData::None;
        let (header, data, peer_key) = match item.map(|item| &mut **item) {
            Some(Transfer {
                header,
                data,
                peer_key,
                ..
            }) => (&*header, data, *peer_key),
            None => (&[0; LNET_HEADER_SIZE], &mut nothing, None),
        };
        // Signal two kinds of SEND. A DONE, which alone has the peer's key, so that releasing its
        // pages does not wait for the writes behind it. And a message that LNet could resend: if a
        // later request failed, nothing else would show that this one had arrived.
        let is_resendable = matches!(what, Outgoing::Immediate | Outgoing::PutReq(_));
        let options = SendOptions {
            urgent: peer_key.is_some() || is_resendable,
            invalidate: peer_key.filter(|_| envelope.negotiated().has(Features::REMOTE_INVALIDATE)),
        };
        let (conn, mut size) = (self.conn, 0);
        let encode = |out: &mut [u8], data: &TxData<Msg>| {
            let body = body(what, LnetHeader(header), data)?;
            let mut message = envelope.message(settings::summed(), body);
            let len = if let TxData::Payload(payload) = data {
                let lengths = payload.more().map(|part| part.len() as u32);
                message.spill = lengths.fold(0, u32::saturating_add);
                message.encode_chain(out, payload.more())?
            } else {
                message.encode(out)?
            };
            size = len
                .saturating_add(body.payload().len())
                .saturating_add(message.spill as usize);
            conn.subject()
                .message(true, body.kind() as u8, envelope.credits, size);
            Some(len)
        };
        self.qp.send(tag, data, options, encode)?;
        count_of(what, size).inspect(|count| conn.peer.net_cpt.counters.add(*count, 1));
        Ok(())
    }

    fn rdma(&mut self, tag: Tag, item: &mut Node<Transfer>) -> Result<Moved, PostError> {
        let all = self.qp.rdma(tag, &mut item.data)?;
        Ok(if all { Moved::All } else { Moved::Part })
    }

    fn invalidate(&mut self, tag: Tag, item: &mut Node<Transfer>) -> Result<bool, PostError> {
        let Transfer {
            data, invalidation, ..
        } = &mut **item;
        let TxData::Target(target) = data else {
            return Ok(false);
        };
        if let Some(invalidation) = invalidation.take() {
            target.note_invalidation(invalidation);
        }
        if !target.is_live() {
            return Ok(false);
        }
        self.qp.invalidate(tag, data).map(|()| true)
    }
}

impl SessionGuard<'_> {
    /// Posts everything that credits and the send queue allow, with one doorbell.
    pub(super) fn post_queued(&mut self, clock: Clock) -> Result<(), Reason> {
        let (qp, conn) = (&mut self.transport.qp, self.conn);
        match self.session.post_queued(&mut Poster { qp, conn }, clock)? {
            Some(Stall::Began) => {
                conn.peer.net_cpt.counters.add(Count::CreditStalls, 1);
                conn.subject().credit_stall("began", Duration::default());
            }
            Some(Stall::Ended(waited)) => conn.subject().credit_stall("ended", waited),
            None => {}
        }
        if self.session.take_wakeup() {
            self.begin_watch(clock);
        }
        self.post_send()
    }

    fn post_send(&mut self) -> Result<(), Reason> {
        let posted = self.transport.qp.post_send();
        let requests = posted.map_err(|errno| Reason::Local("post a send", errno))?;
        if requests > 0 {
            let counters = &self.conn.peer.net_cpt.counters;
            counters.add(Count::Doorbells, 1);
            counters.add(Count::WorkRequests, requests.into());
        }
        Ok(())
    }

    /// Sets the timer that checks for a silent peer. Only the first send after an idle period comes
    /// here.
    #[cold]
    fn begin_watch(&self, clock: Clock) {
        let tick = settings::echo_timeout().tick();
        self.wake_by(clock.now.after(tick));
        if tick < settings::HOUSEKEEPING_PERIOD {
            self.conn.net.shared.connd.wake();
        }
    }

    /// Posts a GOODBYE with the reason for closing, if possible. Returns whether it was posted.
    pub(super) fn send_goodbye(&mut self, reason: Reason) -> bool {
        let (qp, conn) = (&mut self.transport.qp, self.conn);
        let poster = &mut Poster { qp, conn };
        self.session.send_goodbye(poster, reason, settings::clock()) && self.post_send().is_ok()
    }
}

impl Conn {
    /// Prepares a message and sends it on this connection. Returns it, untouched, as the error if
    /// the connection had already closed. May sleep.
    pub(crate) fn send(&self, mut transfer: Node<Transfer>) -> Result<(), Node<Transfer>> {
        let snapshot = |guard: SessionGuard<'_>| {
            (
                guard.transport.pools.clone(),
                *guard.session.channel().negotiated(),
                guard.transport.sizes.width,
            )
        };
        let Some((pools, negotiated, width)) = self.state.lock().session_guard(self).map(snapshot)
        else {
            return Err(transfer);
        };
        let prepared = if transfer.is_loopback() {
            transfer.prepare_loopback(&pools, width)
        } else {
            transfer.prepare(&self.net.ni, &pools, &negotiated, settings::direct_get())
        };
        if let Err(failure) = prepared {
            self.finish(transfer, Some(&pools), Err(failure));
            return Ok(());
        }
        let mut unsent = Some(transfer);
        self.with_session(|guard, clock| {
            if let Some(transfer) = unsent.take() {
                guard.session.submit(transfer, clock.now);
            }
            Ok(())
        });
        if let Some(transfer) = unsent {
            let failure = self.state.lock().machine.too_late(transfer.request().0);
            self.finish(transfer, Some(&pools), Err(failure));
        }
        Ok(())
    }

    /// Ends a transfer that is not, or no longer, in the channel. May sleep, and may call the
    /// driver.
    pub(super) fn finish(&self, transfer: Node<Transfer>, pools: Option<&Pools>, outcome: Outcome) {
        if outcome.is_err() {
            let count = |mut guard: SessionGuard<'_>| guard.count(Count::MessagesFailed, 1);
            let counted = self.state.lock().session_guard(self).map(count);
            counted.unwrap_or_else(|| self.peer.count_failure());
        }
        Transfer::finish(transfer, &self.net.ni, pools, outcome);
    }
}
