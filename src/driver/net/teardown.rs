// SPDX-License-Identifier: GPL-2.0

//! Closing a connection, and the reaper's work of taking it apart.

use super::conn::{Conn, Open, Remains, Transport};
use crate::base::time::{Instant, Span};
use crate::driver::report::history::CloseRecord;
use crate::driver::report::stats::Count;
use crate::driver::settings;
use crate::lnet::log::log;
use crate::os::{self, Arc};
use crate::proto::conn::{Closed, Farewell};
use crate::proto::invariant::Invariant;
use crate::proto::phase::Phase;
use crate::proto::reason::Reason;
use crate::proto::wire::{Features, Message};
use crate::rdma::Completion;
use core::sync::atomic::Ordering::Relaxed;

/// The longest wait for an event that the connection manager has already queued.
const EVENT_TIMEOUT: Span = Span::secs(1);
/// The longest that a goodbye delays the disconnect.
const GOODBYE_TIMEOUT: Span = Span::millis(100);
/// The pause before an adapter that would not let go is asked again.
const RETRY: Span = Span::millis(500);
/// How often it is asked before its other connections are made to pay, or memory is left to it.
const PATIENCE: u8 = 3;
/// The most closed connections of a net that wait for the peer to confirm a disconnect. NVIDIA's stack
/// lets a port have 128 such messages unanswered, and holds back every other handshake behind them.
const MAX_UNCONFIRMED: usize = 32;

/// How far a closed connection has been taken apart.
#[derive(Default)]
pub(super) struct Progress {
    /// Until when a goodbye has to leave.
    goodbye: Option<Instant>,
    hung_up: bool,
    /// The peer has been sent a request to disconnect, which may need sending again.
    awaits_answer: bool,
    /// It is counted in [`super::Reaper::unconfirmed`].
    unconfirmed: bool,
    /// The times that the adapter has not let go, and when to ask next.
    refusals: u8,
    retry_at: Option<Instant>,
    dismantled: bool,
}

impl Open<'_> {
    /// The first cause, where `reason` may only follow from it.
    fn explain(&self, reason: Reason) -> Reason {
        let (link, ours) = (self.link(), self.conn.net.dev.port_mtu.load(Relaxed));
        let goodbyes = link.terms.has(Features::GOODBYE);
        reason.given_mtus(link.mtu, ours, link.theirs.port_mtu, goodbyes)
    }
}

impl Conn {
    pub(super) fn close_on(&self, result: Result<(), Reason>) {
        if let Err(reason) = result {
            self.close(reason);
        }
    }

    /// Stops all use of the connection and hands it to the reaper. The first reason stands. It
    /// needs no memory and does not sleep, but the caller must hold a reference and no spinlock.
    pub(crate) fn close(&self, mut reason: Reason) {
        if let Reason::Broken(invariant) = reason {
            self.report_bug(invariant);
        }
        let closed = self.peer.handle(&self.net, |peer| {
            let mut state = self.state.lock();
            let (now, random) = (os::now(), os::random() as u32);
            if let Some(mut open) = state.open(self) {
                reason = open.explain(reason);
                peer.link = Some(open.link());
                let said = open.say_goodbye(reason);
                state.teardown.goodbye = said.then(|| now.after(GOODBYE_TIMEOUT));
            }
            let closed =
                peer.machine
                    .close(self.number, &mut state.machine, reason, now, random)?;
            peer.past.add(&state.tally(now));
            let (timer, reap_item) = (state.timer.take(), state.reap_item.take());
            drop(state);
            // Before `connd` can fail a message for this reason.
            self.record(&closed);
            Some((closed.stage, timer, reap_item))
        });
        let Some((stage, timer, Some(reap_item))) = closed else {
            return;
        };
        self.net.handshakes.sub((stage == Phase::Accepting).into());
        drop(timer.map(|timer| self.net.conns.remove(timer)));
        if stage == Phase::Established {
            self.net.reaper.stop(reap_item);
        } else {
            self.net.reaper.destroy(reap_item);
        }
    }

    #[cold]
    fn report_bug(&self, invariant: Invariant) {
        os::warn_once(invariant.text());
        self.peer.net_cpt.counters.add(Count::BrokenInvariants, 1);
    }

    /// Tells the tracepoints, the history and the log.
    fn record(&self, closed: &Closed) {
        let Closed {
            reason,
            stage,
            after,
            ..
        } = *closed;
        match reason {
            Reason::TimedOut { wait, waited, .. } => self.subject().timeout(wait.name(), waited),
            Reason::HandshakeTimeout(phase) => self.subject().timeout(phase.name(), after),
            _ => {}
        }
        self.subject().conn(reason.cause());
        if reason.is_error() && os::params::dev_failover() != 0 {
            self.net.shared.monitor.wake();
        }
        self.net.record(CloseRecord {
            peer: self.peer.nid,
            conn: self.number,
            side: self.side,
            stage,
            reason,
            after,
            routine: closed.is_routine(),
            negotiation: closed.is_negotiation(),
        });
    }

    /// Stops the queue pair, and tells a peer that may think it has a connection. Sleeps.
    pub(super) fn hang_up(&self) {
        let mut state = self.state.lock();
        let first = !core::mem::replace(&mut state.teardown.hung_up, true);
        let id = state.id.clone().filter(|_| first);
        let goodbye = state.teardown.goodbye;
        drop(state);
        let Some(id) = id else {
            return;
        };
        if let Some(deadline) = goodbye {
            self.wait_until(deadline, || {
                let transport = &mut self.state.lock().transport;
                transport.as_mut().map_or(true, |it| it.qp.poll_sends())
            });
        }
        self.stop_early();
        // Once a running handler has returned, the others find the connection closing.
        let farewell = id.locked(|_| {
            let mut state = self.state.lock();
            let on_infiniband = state
                .transport
                .as_ref()
                .is_some_and(|transport| !transport.is_iwarp());
            state.teardown.awaits_answer = on_infiniband;
            state.machine.farewell(on_infiniband)
        });
        if farewell == Farewell::ConfirmAndDisconnect && id.notify_established() {
            // The core stops resending the answer just before its event. A disconnect that came
            // sooner would leave those resends running, and the identifier would wait them out.
            let connected = || self.state.lock().machine.is_connected();
            self.wait_until(os::now().after(EVENT_TIMEOUT), connected);
        }
        if farewell != Farewell::Nothing {
            id.locked(|id| id.disconnect());
        }
    }

    /// Disconnecting stops the queue pair too, but under the handler's lock. If the adapter is stuck,
    /// the peer's own disconnect would then hold up the worker that all adapters share. Sleeps.
    fn stop_early(&self) {
        let mut state = self.state.lock();
        let on_infiniband = state.transport.as_ref().is_some_and(|it| !it.is_iwarp());
        let due = on_infiniband && state.machine.is_connected();
        let transport = due.then(|| state.transport.take()).flatten();
        drop(state);
        if let Some(mut transport) = transport {
            transport.qp.stop();
            self.state.lock().transport = Some(transport);
        }
    }

    /// Sleeps until an event or a completion has made it `ready`.
    fn wait_until(&self, deadline: Instant, ready: impl Fn() -> bool) {
        while !ready() && os::now() < deadline {
            let left = deadline.since(os::now());
            self.net.reaper.late.wait(Some(left), &ready);
        }
    }

    /// Whether [`Conn::reap`] can do no more for now.
    pub(super) fn is_waiting(&self, now: Instant) -> bool {
        let state = self.state.lock();
        match state.teardown.retry_at {
            Some(at) => now < at,
            None => {
                state.teardown.awaits_answer
                    && state.machine.timewait(now).is_some()
                    && !self.net.is_closing()
            }
        }
    }

    /// Destroys what a closed connection holds, and finishes its messages. Says whether that is
    /// all done; if not, it must be called again. Sleeps.
    pub(super) fn reap(this: &Arc<Self>) -> bool {
        this.hang_up();
        this.adopt_early_messages();
        let mut state = this.state.lock();
        let (transport, remains) = (state.transport.take(), state.machine.take_remains());
        let refusals = state.teardown.refusals;
        state.teardown.retry_at = None;
        drop(state);
        if let Some(mut transport) = transport {
            let mut remains = remains;
            let drained = Self::drain(this, &mut transport, &mut remains) || refusals > 0;
            if !(drained && this.release(&mut transport, &mut remains, refusals)) {
                this.try_later(transport, remains);
                return false;
            }
            this.dismantle(transport, remains);
        }
        if !core::mem::replace(&mut this.state.lock().teardown.dismantled, true) {
            this.net.connections.sub(1);
        }
        this.turn.retire();
        if this.awaits_confirmation() {
            return false;
        }
        let id = this.state.lock().id.take();
        drop(id);
        this.peer.connections.sub(1);
        true
    }

    /// A dialler sends as soon as it has our acceptance. If the connection closed before it was
    /// established here, those messages still need a session to be read by. Sleeps.
    fn adopt_early_messages(&self) {
        let state = self.state.lock();
        let has_messages = |_: &_| {
            state
                .transport
                .as_ref()
                .is_some_and(|it| it.qp.has_messages())
        };
        let agreement = state.machine.unprepared_acceptance().filter(has_messages);
        drop(state);
        // Without memory for a session they are lost, as with the C driver.
        let _ = agreement.map(|agreement| self.prepare_session(agreement));
    }

    /// Whether to keep the identifier, so that the request to disconnect is sent again if need be.
    fn awaits_confirmation(&self) -> bool {
        let (waiting, unconfirmed) = (self.is_waiting(os::now()), &self.net.reaper.unconfirmed);
        let counted = &mut self.state.lock().teardown.unconfirmed;
        unconfirmed.sub((*counted).into());
        *counted = waiting && unconfirmed.get() < MAX_UNCONFIRMED;
        unconfirmed.add((*counted).into());
        *counted
    }

    fn try_later(&self, transport: Transport, remains: Option<Remains>) {
        let mut state = self.state.lock();
        state.transport = Some(transport);
        if let Some(remains) = remains {
            state.machine.keep_remains(remains);
        }
        state.teardown.refusals = state.teardown.refusals.saturating_add(1);
        state.teardown.retry_at = Some(os::now().after(RETRY));
    }

    /// Takes every message's pages from the adapter. Says whether there is no more to wait for.
    fn release(
        &self,
        transport: &mut Transport,
        remains: &mut Option<Remains>,
        refusals: u8,
    ) -> bool {
        let (qp, pd) = (&mut transport.qp, &transport.pools.pd);
        let (local, peer) = (self.net.local.nid, self.peer.nid);
        let cannot_wait = pd.device().is_leaving() || self.net.is_closing();
        if !qp.halt() {
            if refusals == PATIENCE {
                log!(Error, "{local}: the RDMA device will not stop the queue pair to {peer}, so its messages cannot end; reset the adapter");
            }
            // LNet finishes deleting a net only once it has every message back.
            let mut frees_net = || {
                let deleting = !self.net.ni.is_active();
                deleting && !qp.holds_pages() && remains.as_mut().map_or(true, Self::fence)
            };
            if refusals < PATIENCE || !(cannot_wait || frees_net()) {
                return false;
            }
            qp.give_up();
            self.net.shared.monitor.wake();
        }
        let Some(remains) = remains else {
            return true;
        };
        while let Some((tag, data)) = qp.abandon() {
            if let Some(transfer) = remains.item_of(tag) {
                transfer.restore(data);
            }
        }
        if Self::fence(remains) || (pd.is_lost() && cannot_wait) {
            return true;
        }
        if refusals >= PATIENCE && !pd.is_sealed() {
            log!(Error, "{local}: the RDMA device will not destroy a memory region that {peer} can reach; closing all of its connections");
            pd.seal();
            self.net.shared.monitor.wake();
        }
        false
    }

    /// Puts every sink out of the peer's reach, and says whether that worked. Sleeps.
    fn fence(remains: &mut Remains) -> bool {
        let fenced = remains.items().map(|transfer| transfer.fence());
        fenced.filter(|fenced| !fenced).count() == 0
    }

    /// Reports the sends that did complete, and passes on the messages that did arrive. Says whether
    /// the adapter has reported every request. Sleeps, and may call the driver.
    fn drain(this: &Arc<Self>, transport: &mut Transport, remains: &mut Option<Remains>) -> bool {
        let qp = &mut transport.qp;
        let drained = qp.quiesce();
        while qp.poll() {
            while let Some(completion) = qp.next() {
                let unused = match (completion, &mut *remains) {
                    (Completion::Sent(tag, data), Some(remains)) => {
                        if let Some(transfer) = remains.handle_sent(tag, settings::clock()) {
                            transfer.restore(data);
                        }
                        None
                    }
                    (Completion::Received(rx, _), Some(remains)) if !this.net.is_closing() => {
                        let message = Message::decode_chain(rx.bytes(), rx.more());
                        match remains.handle_message(message, settings::clock()) {
                            Some(token) => {
                                Self::queue_late(this, rx, token);
                                None
                            }
                            None => Some(rx),
                        }
                    }
                    (Completion::Received(rx, _), _) => Some(rx),
                    _ => None,
                };
                if let (Some(rx), Some(srq)) = (unused, qp.srq()) {
                    srq.recycle(rx);
                }
            }
        }
        drained
    }

    /// Finishes the messages, and only then destroys the rest, which can be slow.
    fn dismantle(&self, transport: Transport, remains: Option<Remains>) {
        let Some(remains) = remains else {
            return;
        };
        if let Some(invariant) = remains.unreported() {
            self.report_bug(invariant);
        }
        for finished in remains.abort() {
            self.finish(finished.item, Some(&transport.pools), finished.outcome);
        }
    }
}
