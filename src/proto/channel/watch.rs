// SPDX-License-Identifier: GPL-2.0

//! Deadlines, keepalives, and how unfinished transfers fail when their connection closes.

use super::slots::{Slot, Stage};
use super::{Channel, Finished, Role};
use crate::base::errno::Errno;
use crate::base::time::{Duration, Instant};
use crate::proto::outcome::{Failure, Health};
use core::ops::DerefMut;

/// What an operation is waiting for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wait {
    Credit,
    SendQueue,
    Completion,
    Answer,
}

impl Wait {
    pub fn name(self) -> &'static str {
        match self {
            Self::Credit => "credits",
            Self::SendQueue => "send_queue",
            Self::Completion => "completion",
            Self::Answer => "answer",
        }
    }
}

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
    /// `None` for a NOOP.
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

impl<T, S: DerefMut<Target = [Slot<T>]>> Channel<S> {
    fn wait_of(&self, slot: &Slot<T>) -> Option<Wait> {
        let starved = !self.credits.may_spend()
            || (slot.role != Role::Immediate && self.credits.reserved() == 0);
        Some(match slot.stage {
            Stage::Free | Stage::WithLnet | Stage::Finished => return None,
            _ if slot.posted > 0 => Wait::Completion,
            Stage::Awaiting => Wait::Answer,
            Stage::Request if starved => Wait::Credit,
            _ => Wait::SendQueue,
        })
    }

    /// The transfers that have a deadline. Stops at the last slot in use, so that an idle channel's
    /// table stays out of the CPU cache.
    fn transfers(&self) -> impl Iterator<Item = Pending> + '_ {
        let in_use = (0..self.slots.len())
            .filter(|index| matches!(self.slots.get(*index), Some(it) if it.stage != Stage::Free))
            .take(self.ours.saturating_add(self.theirs).into());
        in_use.filter_map(|index| {
            let slot = self.slots.get(index)?;
            let Slot {
                role,
                began,
                deadline,
                ..
            } = *slot;
            Some(Pending {
                role: Some(role),
                wait: self.wait_of(slot)?,
                began,
                deadline,
            })
        })
    }

    /// The operation whose deadline comes first.
    pub fn most_urgent(&self) -> Option<Pending> {
        let (began, deadline) = self.noop_wait;
        let noop = Pending {
            role: None,
            wait: Wait::Completion,
            began,
            deadline,
        };
        let noop = (self.noops > 0).then_some(noop);
        self.transfers()
            .chain(noop)
            .min_by_key(|pending| pending.deadline)
    }

    /// Whether any transfer is waiting for the peer or the adapter.
    pub fn is_busy(&self) -> bool {
        self.transfers().next().is_some()
    }

    /// Whether a NOOP, an echo or a GOODBYE is posted and not yet completed.
    pub fn has_noop_in_flight(&self) -> bool {
        self.noops > 0
    }

    pub fn queue_counts(&self) -> QueueCounts {
        let is_active = |pending: &Pending| matches!(pending.wait, Wait::Completion | Wait::Answer);
        let active = self.transfers().filter(is_active).count();
        QueueCounts {
            active,
            queued: self.transfers().count().saturating_sub(active),
        }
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
        self.keepalive_due = true;
        now.after(interval)
    }

    /// Queues a NOOP, which is dropped if another message is posted first.
    pub fn probe(&mut self) {
        self.keepalive_due = true;
    }

    /// Ends every transfer. The queue pair must have stopped, and the caller must revoke a target's
    /// key before it releases the pages.
    pub fn abort(mut self, loss: Loss) -> impl Iterator<Item = Finished<T>> {
        (0..self.slots.len()).filter_map(move |index| {
            let wait = self.wait_of(self.slots.get(index)?);
            let slot = self.slots.get_mut(index)?;
            let answered = match slot.stage {
                Stage::Invalidate | Stage::Fetched => true,
                Stage::Filled | Stage::AwaitCompletions => slot.role.is_target(),
                Stage::SendDone(_) => slot.role == Role::PullSink,
                _ => false,
            };
            let outcome = match wait {
                Some(wait) if !answered && slot.outcome.is_ok() => {
                    Err(loss.failure(slot.role, wait))
                }
                _ => slot.outcome,
            };
            Some(Finished {
                item: slot.item.take()?,
                role: slot.role,
                outcome,
                began: slot.began,
            })
        })
    }
}
