// SPDX-License-Identifier: GPL-2.0

//! A scheduler: completions pile up until it gets round to the connection, and runs a pass.

use super::agenda::{Lane, Task};
use super::node::At;
use super::seen::Seen;
use super::World;
use ko2iblnd::base::fifo::Fifo;
use ko2iblnd::proto::conn::pass::{self, Polled, Steps};
use ko2iblnd::proto::reason::Reason;

struct Pass<'a> {
    world: &'a mut World,
    at: At,
    /// The messages that it has collected for LNet.
    collected: u32,
}

impl Steps for Pass<'_> {
    fn retire_sends(&mut self) {
        for _ in 0..std::mem::take(&mut self.world.links[self.at].visible[0]) {
            self.world.complete(self.at);
        }
    }

    fn receive_one(&mut self) -> Result<Polled, Reason> {
        let end = &mut self.world.links[self.at];
        if end.visible[1] == 0 {
            return match (end.qp.fault, end.open()) {
                (Some(fault), Some(session)) => Err(session.handle_failure(fault)),
                _ => Ok(Polled::Empty),
            };
        }
        end.visible[1] -= 1;
        let polled = self.world.receive(self.at)?;
        self.collected += u32::from(polled == Polled::Collected);
        Ok(polled)
    }

    fn post_queued(&mut self) -> Result<(), Reason> {
        self.world.post_queued(self.at);
        Ok(())
    }
}

impl World {
    /// Lets a pass see one more completion: of a send if `kind` is 0, and otherwise of an arrival.
    pub(super) fn show_completion(&mut self, at: At, kind: usize) {
        self.links[at].visible[kind] += 1;
        self.schedule(at);
    }

    pub(super) fn schedule(&mut self, at: At) {
        if !std::mem::replace(&mut self.links[at].scheduled, true) {
            self.agenda.soon(at.side, Lane::Scheduler, Task::Pass(at));
        }
    }

    pub(super) fn pass(&mut self, at: At) {
        if !self.links[at].is_established() {
            return;
        }
        let mut steps = Pass {
            world: self,
            at,
            collected: 0,
        };
        let (ran, collected) = (pass::run(&mut steps), steps.collected);
        for item in self.links[at].open().unwrap().take_finished().drain() {
            self.finish(at, item);
        }
        if collected > 1 {
            self.links[at].batches += 1;
            self.agenda.soon(at.side, Lane::Lnet, Task::EndBatch(at));
        }
        let full = match ran {
            Ok(full) => full,
            Err(reason) => return self.close(at, reason),
        };
        if full {
            self.saw(Seen::FullPass);
        }
        let end = &mut self.links[at];
        end.scheduled = false;
        let (empty, session) = (end.qp.has_nothing_to_poll(), end.open().unwrap());
        if full {
            self.schedule(at);
        } else if let (true, Err(reason)) = (empty, session.handle_empty()) {
            self.close(at, reason);
        }
        self.audit(at.peer());
    }

    pub(super) fn end_batch(&mut self, at: At) {
        self.links[at].batches -= 1;
        self.post_queued(at);
    }
}
