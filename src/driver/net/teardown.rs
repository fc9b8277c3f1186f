// SPDX-License-Identifier: GPL-2.0

//! Closing a connection, and the reaper's work of taking it apart.

use super::conn::{Conn, DetachedSession, SessionGuard, Transport};
use crate::base::time::{Duration, Instant};
use crate::driver::report::history::CloseRecord;
use crate::driver::report::stats::Count;
use crate::driver::settings;
use crate::lnet::log::log;
use crate::os::{self, Arc};
use crate::proto::conn::{Closed, DisconnectAction};
use crate::proto::invariant::Invariant;
use crate::proto::phase::Phase;
use crate::proto::reason::Reason;
use crate::proto::wire::{Features, Message};
use crate::rdma::Completion;
use core::sync::atomic::Ordering::Relaxed;

/// The longest wait for an event that the connection manager has already queued.
const EVENT_TIMEOUT: Duration = Duration::secs(1);
/// The longest that a goodbye delays the disconnect.
const GOODBYE_TIMEOUT: Duration = Duration::millis(100);
/// The pause before an adapter that would not let go is asked again.
const RETRY_DELAY: Duration = Duration::millis(500);
/// How often it is asked before its other connections are made to pay, or memory is left to it.
const MAX_DESTROY_ATTEMPTS: u8 = 3;
/// The most closed connections of a net that wait for the peer to confirm a disconnect. NVIDIA's stack
/// lets a port have 128 such messages unanswered, and holds back every other handshake behind them.
const MAX_UNCONFIRMED: usize = 32;

/// How far a closed connection has been taken apart.
#[derive(Default)]
pub(super) struct Progress {
    /// Until when a goodbye has to leave.
    goodbye: Option<Instant>,
    disconnect_begun: bool,
    /// The peer has been sent a request to disconnect, which may need sending again.
    awaits_answer: bool,
    /// It is counted in [`super::Reaper::unconfirmed`].
    unconfirmed: bool,
    /// The times that the adapter has not let go, and when to ask next.
    failed_attempts: u8,
    retry_at: Option<Instant>,
    qp_released: bool,
}

impl SessionGuard<'_> {
    /// The first cause, where `reason` may only follow from it.
    fn explain(&self, reason: Reason) -> Reason {
        let (path, ours) = (self.path(), self.conn.net.dev.port_mtu.load(Relaxed));
        let goodbyes = path.negotiated.has(Features::GOODBYE);
        reason.given_mtus(path.mtu, ours, path.theirs.port_mtu, goodbyes)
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
            if let Some(mut guard) = state.session_guard(self) {
                reason = guard.explain(reason);
                peer.path = Some(guard.path());
                let said = guard.send_goodbye(reason);
                state.teardown.goodbye = said.then(|| now.after(GOODBYE_TIMEOUT));
            }
            let closed =
                peer.machine
                    .close(self.number, &mut state.machine, reason, now, random)?;
            peer.past_traffic.add(&state.traffic(now));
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
    pub(super) fn disconnect(&self) {
        let mut state = self.state.lock();
        let first = !core::mem::replace(&mut state.teardown.disconnect_begun, true);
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
        let action = id.locked(|_| {
            let mut state = self.state.lock();
            let on_infiniband = state
                .transport
                .as_ref()
                .is_some_and(|transport| !transport.is_iwarp());
            state.teardown.awaits_answer = on_infiniband;
            state.machine.disconnect_action(on_infiniband)
        });
        if action == DisconnectAction::ConfirmAndDisconnect && id.notify_established() {
            // The core stops resending the answer just before its event. A disconnect that came
            // sooner would leave those resends running, and the identifier would wait them out.
            let connected = || self.state.lock().machine.is_connected();
            self.wait_until(os::now().after(EVENT_TIMEOUT), connected);
        }
        if action != DisconnectAction::Nothing {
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
            self.net.reaper.closing_events.wait(Some(left), &ready);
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
        this.disconnect();
        this.adopt_early_messages();
        let mut state = this.state.lock();
        let (transport, detached) = (state.transport.take(), state.machine.detach_session());
        let failed_attempts = state.teardown.failed_attempts;
        state.teardown.retry_at = None;
        drop(state);
        if let Some(mut transport) = transport {
            let mut detached = detached;
            let drained = Self::drain(this, &mut transport, &mut detached) || failed_attempts > 0;
            if !(drained && this.release(&mut transport, &mut detached, failed_attempts)) {
                this.try_later(transport, detached);
                return false;
            }
            this.finish_messages(transport, detached);
        }
        if !core::mem::replace(&mut this.state.lock().teardown.qp_released, true) {
            this.net.connections.sub(1);
        }
        this.run_entry.retire();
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

    fn try_later(&self, transport: Transport, detached: Option<DetachedSession>) {
        let mut state = self.state.lock();
        state.transport = Some(transport);
        if let Some(detached) = detached {
            state.machine.restore_session(detached);
        }
        state.teardown.failed_attempts = state.teardown.failed_attempts.saturating_add(1);
        state.teardown.retry_at = Some(os::now().after(RETRY_DELAY));
    }

    /// Takes every message's pages from the adapter. Says whether there is no more to wait for.
    fn release(
        &self,
        transport: &mut Transport,
        detached: &mut Option<DetachedSession>,
        failed_attempts: u8,
    ) -> bool {
        let (qp, pd) = (&mut transport.qp, &transport.pools.pd);
        let (local, peer) = (self.net.local.nid, self.peer.nid);
        let cannot_wait = pd.device().is_being_removed() || self.net.is_closing();
        if !qp.destroy() {
            if failed_attempts == MAX_DESTROY_ATTEMPTS {
                log!(Error, "{local}: the RDMA device will not stop the queue pair to {peer}, so its messages cannot end; reset the adapter");
            }
            // LNet finishes deleting a net only once it has every message back.
            let mut frees_net = || {
                let deleting = !self.net.ni.is_active();
                deleting && !qp.holds_pages() && detached.as_mut().map_or(true, Self::revoke_keys)
            };
            if failed_attempts < MAX_DESTROY_ATTEMPTS || !(cannot_wait || frees_net()) {
                return false;
            }
            qp.leak();
            self.net.shared.monitor.wake();
        }
        let Some(detached) = detached else {
            return true;
        };
        while let Some((tag, data)) = qp.abandon() {
            if let Some(transfer) = detached.item_of(tag) {
                transfer.restore(data);
            }
        }
        if Self::revoke_keys(detached) || (pd.is_lost() && cannot_wait) {
            return true;
        }
        if failed_attempts >= MAX_DESTROY_ATTEMPTS && !pd.is_sealed() {
            log!(Error, "{local}: the RDMA device will not destroy a memory region that {peer} can reach; closing all of its connections");
            pd.seal();
            self.net.shared.monitor.wake();
        }
        false
    }

    /// Puts every sink out of the peer's reach, and says whether that worked. Sleeps.
    fn revoke_keys(detached: &mut DetachedSession) -> bool {
        let revoked = detached.items().map(|transfer| transfer.revoke_key());
        revoked.filter(|revoked| !revoked).count() == 0
    }

    /// Reports the sends that did complete, and passes on the messages that did arrive. Says whether
    /// the adapter has reported every request. Sleeps, and may call the driver.
    fn drain(
        this: &Arc<Self>,
        transport: &mut Transport,
        detached: &mut Option<DetachedSession>,
    ) -> bool {
        let qp = &mut transport.qp;
        let drained = qp.drain();
        while qp.poll() {
            while let Some(completion) = qp.next() {
                let unused = match (completion, &mut *detached) {
                    (Completion::Sent(tag, data), Some(detached)) => {
                        if let Some(transfer) = detached.handle_sent(tag, settings::clock()) {
                            transfer.restore(data);
                        }
                        None
                    }
                    (Completion::Received(rx, _), Some(detached)) if !this.net.is_closing() => {
                        let message = Message::decode_chain(rx.bytes(), rx.more());
                        match detached.handle_message(message, settings::clock()) {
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
    fn finish_messages(&self, transport: Transport, detached: Option<DetachedSession>) {
        let Some(detached) = detached else {
            return;
        };
        if let Some(invariant) = detached.unreported() {
            self.report_bug(invariant);
        }
        for finished in detached.abort() {
            self.finish(finished.item, Some(&transport.pools), finished.outcome);
        }
    }
}
