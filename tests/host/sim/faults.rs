// SPDX-License-Identifier: GPL-2.0

//! What goes wrong: breaks, which a session should survive, and disconnects, dead links, a stalled
//! LNet, stray events, a lack of memory, adapters that lose data and restarts.

use super::agenda::{Task, TIMEOUT};
use super::node::{pick, At, Node};
use super::seen::{Recovery, Seen};
use super::World;
use ko2iblnd::base::cm::Event;
use ko2iblnd::base::queues::Fault;
use ko2iblnd::base::time::Duration;
use ko2iblnd::proto::reason::Reason;

/// In a schedule that may lose nothing, every outage ends this soon after the first break. A hold
/// also has to last while the connection manager resends a disconnect, and an attempt or two fail.
const LOSSLESS_OUTAGES: Duration = Duration::secs(5);

#[derive(Clone, Copy, Debug)]
pub enum Break {
    /// One of this node's queue pairs fails.
    QueuePair(usize),
    /// For this long, the packets of the chosen nodes are lost.
    Outage([bool; 2], Duration),
}

impl World {
    /// Whether the node's packets are being lost.
    pub(super) fn is_out(&self, side: usize) -> bool {
        self.agenda.now < self.outages[side]
    }

    /// Returns `false` if there was no queue pair to fail.
    pub(super) fn inflict(&mut self, what: Break) -> bool {
        let now = self.agenda.now;
        match what {
            Break::QueuePair(side) => {
                let running = self
                    .ends_of(side)
                    .filter(|at| self.links[*at].qp.is_running());
                let Some(at) = self.agenda.rng.choice(running.collect::<Vec<_>>()) else {
                    return false;
                };
                self.note_recovery(side);
                self.fail_qp(at, Fault::FLUSHED);
            }
            Break::Outage(sides, length) => {
                let until = now.after(length);
                for side in (0..2).filter(|side| sides[*side]) {
                    self.note_recovery(side);
                    self.outages[side] = self.outages[side].max(until);
                }
                self.links.iter_mut().for_each(|link| link.injured = true);
                self.agenda.at(until, Task::PathReturns);
            }
        }
        true
    }

    /// Records the steps of recovery that a break meets.
    fn note_recovery(&mut self, side: usize) {
        let is_dialling = |at: At| {
            let end = &self.links[at];
            let redialled = end.conn.as_ref().and_then(|conn| conn.redialled());
            redialled.is_some() && !end.is_closing()
        };
        let is_dialling = self.ends_of(side).any(is_dialling);
        for index in 0..self.sessions[side].len() {
            let record = &self.sessions[side][index];
            let (machine, end) = (&record.machine, &self.links[record.owner]);
            let is_new = end.conn.as_ref().unwrap().is_resumption() && !end.has_polled;
            let step = match machine.is_held() {
                true if is_dialling => Recovery::Dialling,
                true => Recovery::Held,
                _ if machine.is_stopping() => Recovery::Stopping,
                _ if machine.broke_at().is_some() => Recovery::Claimed,
                _ if machine.is_open() && is_new => Recovery::Restarting,
                _ => continue,
            };
            self.saw(Seen::BrokeWhile(step));
        }
    }

    /// Breaks something, and perhaps also delays a connection request or LNet.
    pub(super) fn break_at_random(&mut self) {
        let (now, rng) = (self.agenda.now, &mut self.agenda.rng);
        let calm_at = *self.calm_at.get_or_insert(now.after(LOSSLESS_OUTAGES));
        let length = Duration::millis(pick(rng, &[1, 900, 4000, 5000, 8000, 12_000, 30_000]));
        let length = match self.lossless {
            true => length.min(calm_at.since(now)),
            false => length,
        };
        let sides = pick(rng, &[[true; 2], [true; 2], [true, false], [false, true]]);
        let (side, choice) = (rng.usize(..2), rng.u8(..16));
        let delay = Duration(rng.u64(..Duration::secs(4).0) >> pick(rng, &[0, 0, 4, 10]));
        match choice {
            0..=2 => self.nodes[side].late_request = Some(delay),
            3..=5 => self.nodes[side].repeated_request = Some(delay),
            6..=8 => self.nodes[side].lnet_delay = Some(delay),
            _ => {}
        }
        let what = match rng.u8(..3) {
            0 => Break::Outage(sides, length),
            _ => Break::QueuePair(rng.usize(..2)),
        };
        self.inflict(what);
    }

    /// Has another break, if the schedule has any left, come a few steps from now.
    pub(super) fn plan_break_in_recovery(&mut self) {
        if self.breaks_in_recovery > 0 && self.next_break.is_none() {
            self.breaks_in_recovery -= 1;
            self.next_break = Some(self.steps + self.agenda.rng.u64(..48));
        }
    }

    pub(super) fn inject(&mut self, side: usize) {
        let kind = self.agenda.rng.u8(..10);
        match kind {
            _ if !self.nodes[side].up => return,
            0 | 1 => return self.stop(side, kind == 0),
            6 => return self.clear(side, Reason::Requested, false),
            7 => return self.nodes[side].short_of_memory = true,
            _ => {}
        }
        let open = self
            .ends_of(side)
            .filter(|at| self.links[*at].conn.is_some() && !self.links[*at].is_closing());
        let Some(at) = self.agenda.rng.choice(open.collect::<Vec<_>>()) else {
            return;
        };
        let link = &mut self.links[at.link];
        link.injured = true;
        match kind {
            2 => link.cut = true,
            3 => link.stall_next = Some(Duration(2 * TIMEOUT.0)),
            4 => self.close(at, Reason::Requested),
            8 | 9 => self.links[at].qp.is_losing = true,
            _ => {
                let event = Event::from_code(self.agenda.rng.u32(..18));
                self.signal(at, event, &[]);
            }
        }
    }

    /// Takes a node down for a while. After a crash its peer hears nothing.
    pub(super) fn stop(&mut self, side: usize, crash: bool) {
        self.nodes[side].up = false;
        self.with_peer(side, |peer, _| peer.retire());
        self.clear(side, Reason::Shutdown, crash);
        let pause = 1000 << self.agenda.rng.u32(..23);
        self.agenda.after(Duration(pause), Task::Boot(side));
    }

    /// Brings a node back, with another incarnation and other settings.
    pub(super) fn boot(&mut self, side: usize) {
        for at in self.ends_of(side) {
            let qp = &mut self.links[at].qp;
            qp.is_stopped |= qp.is_running();
        }
        let life = self.nodes[side].host.local.stamp.0 + 1;
        self.nodes[side] = Node::new(side, life, &mut self.agenda.rng);
        self.saw(Seen::Restart);
        self.start(side);
        let count = self.agenda.rng.u32(..4);
        self.send(side, count);
    }
}
