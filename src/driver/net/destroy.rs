// SPDX-License-Identifier: GPL-2.0

//! Destroying a closed connection, the last step of teardown: a reaper drains and destroys its
//! queue pair, revokes its keys, finalises its messages and destroys its `cm_id`.

use super::conn::{Conn, DetachedSession, Transport};
use crate::base::time::{Duration, Instant};
use crate::driver::settings;
use crate::lnet::log::log;
use crate::os::{self, Arc, Fifo};
use crate::proto::channel::Received;
use crate::proto::wire::Message;
use crate::rdma::Pd;

/// The delay before another attempt to drain or destroy a queue pair, or to destroy a region.
const RETRY_DELAY: Duration = Duration::millis(500);
/// Failed attempts to destroy a queue pair or region, after which we close all of the adapter's
/// connections or leak the memory.
const MAX_DESTROY_ATTEMPTS: u8 = 3;

impl Conn {
    /// Whether [`Conn::reap`] must still wait: for the end of a hold, for its next attempt, or for the
    /// peer to confirm the disconnect.
    pub(super) fn is_waiting(&self, now: Instant) -> bool {
        let state = self.state.lock();
        if state.teardown.held {
            drop(state);
            return self.is_held();
        }
        match state.teardown.retry_at {
            Some(at) => now < at,
            None => {
                state.teardown.awaits_answer
                    && state.machine.timewait(now).is_some()
                    && !self.net.is_closing()
            }
        }
    }

    /// Destroys a closed connection's RDMA objects, and finalises its messages. Returns `false` if
    /// it must be called again later. Sleeps.
    pub(super) fn reap(this: &Arc<Self>) -> bool {
        this.disconnect();
        this.adopt_early_messages();
        let holds = this.is_stopping();
        let mut state = this.state.lock();
        let (transport, detached) = (state.transport.take(), state.machine.detach_session());
        let failed_attempts = state.teardown.failed_attempts;
        (state.teardown.retry_at, state.teardown.held) = (None, false);
        drop(state);
        if let Some(mut transport) = transport {
            let mut detached = detached;
            let drained =
                Self::drain(this, &mut transport, &mut detached, holds) || failed_attempts > 0;
            let stopped = drained && this.stop(&mut transport, &mut detached, failed_attempts);
            if stopped && holds && !transport.pools.pd.is_lost() {
                if let Some(detached) = detached {
                    this.hold(transport, detached);
                    return false;
                }
            }
            if !(stopped && this.revoke(&transport, &mut detached, failed_attempts)) {
                this.try_later(transport, detached);
                return false;
            }
            this.finish_messages(transport, detached);
        }
        this.forget_session();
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

    /// The connecting side sends as soon as it has our CONNACK. If the connection closed before it
    /// was established here, this creates the session that is needed to process those messages.
    /// Sleeps.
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
        // Without memory for a session the messages are lost, as with the C driver.
        let _ = agreement.map(|agreement| self.prepare_session(agreement));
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

    /// Whether teardown must go on even if that leaks memory.
    fn cannot_wait(&self, pd: &Pd) -> bool {
        pd.device().is_being_removed() || self.net.is_closing()
    }

    /// Destroys the queue pair, and gives the session the operations that never completed. Returns
    /// `true` if that is done or they have been leaked, and `false` to try again later.
    fn stop(
        &self,
        transport: &mut Transport,
        detached: &mut Option<DetachedSession>,
        failed_attempts: u8,
    ) -> bool {
        let (qp, pd) = (&mut transport.qp, &transport.pools.pd);
        let (local, peer) = (self.net.local.nid, self.peer.nid);
        let cannot_wait = self.cannot_wait(pd);
        if !qp.destroy() {
            if failed_attempts == MAX_DESTROY_ATTEMPTS {
                log!(Error, "{local}: the RDMA device will not stop the queue pair to {peer}, so its messages cannot end; reset the adapter");
            }
            // LNet finishes deleting a net only once it has every message back. So leak the queue
            // pair if that lets them all be finalised.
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
        if let Some(detached) = detached {
            while let Some((tag, memory)) = qp.abandon() {
                detached.interrupted(tag, |it| it.memory.restore(memory));
            }
        }
        true
    }

    /// Revokes every key, so that the adapter can no longer access any message's pages. Returns `true`
    /// if that is done or they have been leaked, and `false` to try again later.
    fn revoke(
        &self,
        transport: &Transport,
        detached: &mut Option<DetachedSession>,
        failed_attempts: u8,
    ) -> bool {
        let (local, peer, pd) = (self.net.local.nid, self.peer.nid, &transport.pools.pd);
        if detached.as_mut().map_or(true, Self::revoke_keys)
            || (pd.is_lost() && self.cannot_wait(pd))
        {
            return true;
        }
        if failed_attempts >= MAX_DESTROY_ATTEMPTS && !pd.is_sealed() {
            log!(Error, "{local}: the RDMA device will not destroy a memory region that {peer} can reach; closing all of its connections");
            pd.seal();
            self.net.shared.monitor.wake();
        }
        false
    }

    /// Revokes the key of every transfer that has one. Returns whether all were revoked. Sleeps.
    fn revoke_keys(detached: &mut DetachedSession) -> bool {
        let mut revoked = true;
        detached.for_each_bulk(|transfer| revoked &= transfer.revoke_key());
        revoked
    }

    /// Drains the queue pair: records the sends that completed, and queues the received messages
    /// for LNet: only the IMMEDIATEs, unless it `holds` the session. Returns whether every work request has completed or been flushed. Sleeps, and may
    /// call the driver.
    fn drain(
        this: &Arc<Self>,
        transport: &mut Transport,
        detached: &mut Option<DetachedSession>,
        holds: bool,
    ) -> bool {
        let qp = &mut transport.qp;
        let drained = qp.drain();
        while qp.poll() {
            while let Some((tag, memory)) = qp.next_sent() {
                if let Some(detached) = detached {
                    detached.handle_sent(tag, settings::clock(), |it| it.memory.restore(memory));
                }
            }
            while let Some(mut rx) = qp.next_received() {
                let detached = detached.as_mut().filter(|_| !this.net.is_closing());
                let (message, clock) = (
                    Message::decode_chain(rx.bytes(), rx.more()),
                    settings::clock(),
                );
                let received = detached.and_then(|it| match holds {
                    true => it.handle_held_message(message, clock),
                    false => it.handle_message(message, clock).map(Received::Request),
                });
                match received {
                    Some(Received::Request(token)) => Self::queue_late(this, rx, token),
                    Some(Received::Acked(token, source)) => {
                        rx.context.source = Some(source);
                        Self::queue_late(this, rx, token);
                    }
                    _ => qp.discard(rx),
                }
            }
            qp.take_fault();
        }
        drained
    }

    /// Finalises the connection's messages, and only then drops `transport`, which can be slow.
    fn finish_messages(&self, transport: Transport, detached: Option<DetachedSession>) {
        let Some(detached) = detached else {
            return;
        };
        if let Some(invariant) = detached.unreported() {
            self.report_bug(invariant);
        }
        for transfer in detached.abort().drain() {
            self.finish(transfer, Some(&transport.pools));
        }
    }
}
