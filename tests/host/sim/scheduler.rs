// SPDX-License-Identifier: GPL-2.0

//! A scheduler: completions pile up until it gets round to the connection, and runs a pass.

use super::agenda::{Lane, Task};
use super::node::At;
use super::{Seen, World};
use ko2iblnd::base::fifo::Fifo;
use ko2iblnd::proto::conn::pass::{self, Polled, Steps};
use ko2iblnd::proto::reason::Reason;

struct Pass<'a> {
    world: &'a mut World,
    at: At,
    finished: bool,
}

impl Steps for Pass<'_> {
    fn poll_one(&mut self) -> Result<Polled, Reason> {
        match &mut self.world.links[self.at].visible {
            [0, 0] => Ok(Polled::Empty),
            [0, arrivals] => {
                *arrivals -= 1;
                self.world.receive(self.at)
            }
            [sends, _] => {
                *sends -= 1;
                self.world.complete(self.at);
                Ok(Polled::Handled)
            }
        }
    }

    fn finish_one(&mut self) -> bool {
        let finished = self.world.finish_one(self.at);
        self.finished |= finished;
        finished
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
            finished: false,
        };
        let (ran, finished) = (pass::run(&mut steps), steps.finished);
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
        if full || (finished && !session.backlog().is_empty()) {
            self.schedule(at);
        } else if let (true, Err(reason)) = (empty, session.handle_empty()) {
            self.close(at, reason);
        }
        self.audit(at.peer());
    }
}
