// SPDX-License-Identifier: GPL-2.0

//! What goes wrong: disconnects, dead links, a stalled LNet, stray events, a lack of memory
//! and restarts.

use super::agenda::Task;
use super::node::Node;
use super::{Seen, World};
use ko2iblnd::base::cm::Event;
use ko2iblnd::base::time::Duration;
use ko2iblnd::proto::reason::Reason;

impl World {
    pub(super) fn inject(&mut self, side: usize) {
        let kind = self.agenda.rng.u8(..8);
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
            3 => link.stall_next = true,
            4 => self.close(at, Reason::Requested),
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
        let life = self.nodes[side].host.local.stamp.0 + 1;
        self.nodes[side] = Node::new(side, life, &mut self.agenda.rng);
        self.saw(Seen::Restart);
        self.start(side);
        let count = self.agenda.rng.u32(..4);
        self.send(side, count);
    }
}
