// SPDX-License-Identifier: GPL-2.0

//! Deadlines, keepalives, and how unfinished transfers fail when their connection closes.

use super::slots::{Slot, Stage};
use super::{Channel, Role, Tx, TxState, Wait};
use crate::base::errno::Errno;
use crate::base::fifo::Fifo;
use crate::base::time::{Duration, Instant};
use crate::proto::outcome::{Failure, Health};
use core::ops::DerefMut;

/// What ended a connection, as far as its unfinished messages are concerned.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Loss {
    /// This node's adapter or driver.
    Local,
    /// The peer kept an operation waiting too long.
    Timeout,
    /// The peer, the fabric or an administrator.
    Other,
}

impl Loss {
    /// The failure to report for a transfer that was waiting for `wait` when the connection closed.
    ///
    /// A message that this side was sending can be resent, so it gets a health status that lets
    /// LNet do so.
    pub fn failure(self, role: Role, wait: Wait) -> Failure {
        let health = match self {
            Self::Local if role.is_ours() => Health::LocalDropped,
            Self::Local => Health::Ok,
            Self::Timeout if role.is_sink() && wait == Wait::Answer => Health::RemoteTimeout,
            Self::Other if role.is_sink() && wait == Wait::Answer => Health::Ok,
            Self::Timeout | Self::Other => Health::RemoteDropped,
        };
        match wait {
            Wait::Completion => Failure(Errno::EIO, health),
            _ => Failure(Errno::ECONNABORTED, health),
        }
    }
}

/// An operation with a deadline.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pending {
    /// `None` for a NOOP or a refusal.
    pub role: Option<Role>,
    pub wait: Wait,
    pub began: Instant,
    pub deadline: Instant,
}

/// The numbers of transfers that are waiting to be posted, and that are waiting for a completion or
/// an answer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct QueueCounts {
    pub queued: usize,
    pub active: usize,
}

impl<T> Slot<T> {
    fn wait(&self) -> Wait {
        match self.stage {
            _ if self.posted > 0 => Wait::Completion,
            Stage::Awaiting => Wait::Answer,
            _ => Wait::SendQueue,
        }
    }

    /// Whether the transfer's outcome is known, so that only our own work requests remain.
    pub(super) fn is_answered(&self) -> bool {
        match self.stage {
            Stage::Invalidate | Stage::Fetched => true,
            Stage::Filled | Stage::AwaitCompletions => self.role.is_target(),
            Stage::SendDone => self.role == Role::PullSink,
            _ => false,
        }
    }
}

impl<S: DerefMut<Target = [Slot<Q::Node>]>, Q: Fifo<Value: Tx>> Channel<S, Q> {
    /// What a request that has yet to be posted is waiting for.
    fn wait_of_request(&self, role: Role) -> Wait {
        if !self.credits.may_spend() || (role != Role::Immediate && self.credits.reserved() == 0) {
            Wait::Credit
        } else {
            Wait::SendQueue
        }
    }

    /// Passes `visit` every transfer that has a deadline, and what it waits for. Stops at the last
    /// slot in use, so that an idle channel's table stays out of the CPU cache.
    fn for_each_pending(&self, mut visit: impl FnMut(Pending)) {
        let mut pending = |state: &TxState, wait| {
            visit(Pending {
                role: Some(state.role),
                wait,
                began: state.began,
                deadline: state.deadline,
            })
        };
        let in_use = self.slots.iter().filter(|slot| slot.stage != Stage::Free);
        for slot in in_use.take(self.ours.saturating_add(self.theirs).into()) {
            if let Some(tx) = &slot.tx {
                pending(tx.state(), slot.wait());
            }
        }
        for tx in self.posted.iter() {
            pending(tx.state(), Wait::Completion);
        }
        for queue in [&self.credited, &self.unreserved] {
            for tx in queue.iter() {
                pending(tx.state(), self.wait_of_request(tx.state().role));
            }
        }
    }

    /// The operation whose deadline comes first.
    pub fn most_urgent(&self) -> Option<Pending> {
        let mut first: Option<Pending> = None;
        let mut consider = |pending: Pending| {
            if first.map_or(true, |first| pending.deadline < first.deadline) {
                first = Some(pending);
            }
        };
        self.for_each_pending(&mut consider);
        if self.bare_sends > 0 {
            let (began, deadline) = self.bare_wait;
            consider(Pending {
                role: None,
                wait: Wait::Completion,
                began,
                deadline,
            });
        }
        first
    }

    /// The first of the transfers' deadlines.
    pub fn first_deadline(&self) -> Option<Instant> {
        let mut first: Option<Instant> = None;
        self.for_each_pending(|it| {
            first = Some(first.map_or(it.deadline, |at| at.min(it.deadline)))
        });
        first
    }

    /// Whether any transfer is waiting for the peer or the adapter.
    pub fn is_busy(&self) -> bool {
        self.sends > 0 || self.queue_counts() != QueueCounts::default()
    }

    /// Whether a NOOP, an echo or a GOODBYE is posted and not yet completed.
    pub fn has_noop_in_flight(&self) -> bool {
        self.noops > 0
    }

    pub fn queue_counts(&self) -> QueueCounts {
        let mut counts = QueueCounts::default();
        self.for_each_pending(|pending| {
            let count = match pending.wait {
                Wait::Completion | Wait::Answer => &mut counts.active,
                Wait::Credit | Wait::SendQueue => &mut counts.queued,
            };
            *count = count.saturating_add(1);
        });
        counts
    }

    /// The total time for which requests have been waiting for credits.
    pub fn starved(&self, now: Instant) -> Duration {
        self.starved.read(now)
    }

    /// Queues a NOOP if nothing has been sent for `interval`. Returns when to call again.
    pub fn keep_alive(&mut self, interval: Duration, now: Instant) -> Instant {
        let due = self.last_sent.after(interval);
        if due > now {
            return due;
        }
        self.probe();
        now.after(interval)
    }

    /// Queues a NOOP, which is dropped if another message is posted first.
    pub fn probe(&mut self) {
        (self.signals.keepalive_due, self.queued) = (true, true);
    }

    /// Ends every transfer, and returns them as [`Channel::take_finished`] does. The queue pair must
    /// have stopped, and the caller must revoke a target's key before it releases the pages.
    pub fn abort(mut self, loss: Loss) -> Q {
        let mut ended = self.take_finished();
        let mut end = |mut tx: Q::Node, wait: Option<Wait>| {
            let state = tx.state_mut();
            if let (Some(wait), Ok(_)) = (wait, state.outcome) {
                state.outcome = Err(loss.failure(state.role, wait));
            }
            ended.push(tx);
        };
        for slot in self.slots.iter_mut() {
            let wait = (!slot.is_answered()).then(|| slot.wait());
            slot.tx.take().into_iter().for_each(|tx| end(tx, wait));
        }
        self.posted
            .drain()
            .for_each(|tx| end(tx, Some(Wait::Completion)));
        let queued = self.credited.drain().chain(self.unreserved.drain());
        queued.for_each(|tx| end(tx, Some(Wait::SendQueue)));
        ended
    }
}
