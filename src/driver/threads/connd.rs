// SPDX-License-Identifier: GPL-2.0

//! The `kiblnd_connd` thread, which runs the timers of every connection and peer.

use crate::driver::monitor::Monitor;
use crate::driver::net::Peer;
use crate::driver::settings::{self, HOUSEKEEPING_PERIOD};
use crate::os::{self, Running};

/// Runs every timer, and starts outgoing connections. A kernel thread does that because it may bind
/// a privileged port, whichever task is sending.
pub(super) fn connd(monitor: &Monitor, running: &Running) {
    while !running.should_stop() {
        let (now, changed) = (os::now(), settings::periods_changed());
        let mut next = now.after(HOUSEKEEPING_PERIOD);
        for net in monitor.nets() {
            net.end_holds_if_deleted();
            if changed {
                net.conns.iter().for_each(|conn| conn.check());
                net.peer_timers
                    .iter()
                    .for_each(|peer| Peer::visit(&peer, &net));
            }
            for conn in net.conns.due(now) {
                conn.check();
                os::cond_resched();
            }
            for peer in net.peer_timers.due(now) {
                Peer::visit(&peer, &net);
                os::cond_resched();
            }
            next = [net.conns.next_due(), net.peer_timers.next_due()]
                .into_iter()
                .flatten()
                .fold(next, Ord::min);
        }
        monitor.shared.connd.wait(running, next.since(os::now()));
    }
}
