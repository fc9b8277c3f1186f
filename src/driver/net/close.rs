// SPDX-License-Identifier: GPL-2.0

//! Closing a connection, the first step of teardown: stop using it, record why, and queue it for
//! the closer or a reaper. Nothing here sleeps.

use super::conn::{Conn, Machine, SessionGuard};
use super::peer;
use crate::base::time::{Duration, Instant};
use crate::driver::report::history::CloseRecord;
use crate::driver::report::stats::Count;
use crate::os;
use crate::proto::conn::Closed;
use crate::proto::invariant::Invariant;
use crate::proto::phase::Phase;
use crate::proto::reason::Reason;
use crate::proto::wire::Features;
use core::sync::atomic::Ordering::Relaxed;

/// The longest that the disconnect waits for a GOODBYE to complete.
const GOODBYE_TIMEOUT: Duration = Duration::millis(100);

impl SessionGuard<'_> {
    /// Replaces `reason` with an MTU mismatch, if there is one that could have caused it.
    fn explain(&self, reason: Reason) -> Reason {
        let (path, ours) = (self.path(), self.conn.net.dev.port_mtu.load(Relaxed));
        let goodbyes = path.negotiated.has(Features::GOODBYE);
        reason.given_mtus(path.mtu, ours, path.theirs.port_mtu, goodbyes)
    }
}

impl Conn {
    #[inline(always)]
    pub(super) fn close_on(&self, result: Result<(), Reason>) {
        if let Err(reason) = result {
            self.close(reason);
        }
    }

    /// Stops all use of the connection and queues it for teardown. Only the first reason is kept.
    /// It needs no memory and does not sleep, but the caller must hold a reference and no spinlock.
    #[cold]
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
            if state.machine.reason().is_none() {
                self.tell_session(peer, &state.machine, reason, now);
            }
            let closed =
                peer.machine
                    .close(self.number, &mut state.machine, reason, now, random)?;
            peer.past_traffic.add(&state.traffic(now));
            let (timer, reap_item) = (state.timer.take(), state.reap_item.take());
            drop(state);
            // Record the close under the peer's lock, before `connd` can fail a message because of
            // it.
            if !closed.is_retry {
                self.record(&closed);
            }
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

    /// Tells the session that the connection has, or was dialled for, that it is closing.
    fn tell_session(
        &self,
        peer: &mut peer::State,
        machine: &Machine,
        reason: Reason,
        now: Instant,
    ) {
        if let Some(session) = peer.sessions.owned_by(self) {
            let resumable = machine.session().is_some_and(|it| it.is_resumable());
            session.machine.handle_close(reason, resumable, now);
            self.peer.note_holds(peer);
        } else if let Some(session) = machine.redialled().and_then(|it| peer.sessions.named(it)) {
            session.machine.handle_failed_attempt(reason);
        }
    }

    #[cold]
    pub(super) fn report_bug(&self, invariant: Invariant) {
        os::warn_once(invariant.text());
        self.counters.add(Count::BrokenInvariants, 1);
    }

    /// Reports the close to the tracepoints, the history and the log.
    fn record(&self, closed: &Closed) {
        let Closed {
            reason,
            stage,
            after,
            ..
        } = *closed;
        match reason {
            Reason::TimedOut { wait, waited, .. } => self.trace.timeout(wait.name(), waited),
            Reason::HandshakeTimeout(phase) => self.trace.timeout(phase.name(), after),
            _ => {}
        }
        self.trace.conn(reason.cause());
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
}
