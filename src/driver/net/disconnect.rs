// SPDX-License-Identifier: GPL-2.0

//! Disconnecting a closed connection, the second step of teardown: move its queue pair to the error
//! state and call `rdma_disconnect`.

use super::conn::Conn;
use crate::base::time::{Duration, Instant};
use crate::os;
use crate::proto::conn::DisconnectAction;

/// The longest wait for an event that the connection manager has already queued.
const EVENT_TIMEOUT: Duration = Duration::secs(1);

/// The most closed connections of a net that wait for the peer to confirm a disconnect. NVIDIA's
/// stack lets a port have 128 such messages unanswered, and holds back every other handshake behind
/// them.
const MAX_UNCONFIRMED: usize = 32;

impl Conn {
    /// Stops the queue pair, and disconnects if the peer may think that it has a connection. Only
    /// the first call does anything. Sleeps.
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
        // Wait for any running CM handler. Later ones will find the connection closing.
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
            // Wait for the ESTABLISHED event, just before which the core stops resending our reply.
            // An earlier disconnect would leave those resends running, and destroying the `cm_id`
            // would wait for them to end.
            let connected = || self.state.lock().machine.is_connected();
            self.wait_until(os::now().after(EVENT_TIMEOUT), connected);
        }
        if action != DisconnectAction::Nothing {
            id.locked(|id| id.disconnect());
        }
    }

    /// Moves the queue pair to the error state without holding the handler's lock.
    /// `rdma_disconnect` would do so with the lock held. If the adapter were stuck, the peer's own
    /// disconnect would then block the CM worker that all adapters share. Sleeps.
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

    /// Sleeps until `ready` returns `true` or `deadline` passes. The CM events and completions of
    /// closed connections wake it.
    fn wait_until(&self, deadline: Instant, ready: impl Fn() -> bool) {
        while !ready() && os::now() < deadline {
            let left = deadline.since(os::now());
            self.net.reaper.closing_events.wait(Some(left), &ready);
        }
    }

    /// Whether to keep the `cm_id`, so that the RDMA CM can resend the disconnect request if need
    /// be.
    pub(super) fn awaits_confirmation(&self) -> bool {
        let (waiting, unconfirmed) = (self.is_waiting(os::now()), &self.net.reaper.unconfirmed);
        let counted = &mut self.state.lock().teardown.unconfirmed;
        unconfirmed.sub((*counted).into());
        *counted = waiting && unconfirmed.get() < MAX_UNCONFIRMED;
        unconfirmed.add((*counted).into());
        *counted
    }
}
