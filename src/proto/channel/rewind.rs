// SPDX-License-Identifier: GPL-2.0

//! Moving a channel to a new queue pair after a break.
//!
//! The channel keeps its slots, cookies, credits and message numbers. A SEND that never completed is
//! *in doubt*. The peer's count of received messages says which of those arrived, and the channel
//! goes back to just before the first that did not. So the receiver sees each message once.
//!
//! | A transfer's last SEND | If it arrived | If not |
//! |---|---|---|
//! | IMMEDIATE, PUT_NAK, a DONE without data | It ends | Sent again |
//! | PUT_REQ | It waits on | Sent again |
//! | GET_REQ, PULL_REQ, PUT_ACK | It waits on, with its key | Sent again, with a new key |
//! | A DONE after writes | It ends | All is written again, and then the DONE |
//!
//! Writes or reads that had begun start again from the first byte.

use super::slots::{Index, Slot, SlotQueue, Stage, NO_DOUBT};
use super::{Channel, Op, Role, Tag, Tx, Violation};
use crate::base::errno::Errno;
use crate::base::fifo::Fifo;
use crate::base::time::Stopwatch;
use crate::proto::wire::Position;
use core::fmt;
use core::ops::DerefMut;

/// A transfer that would have to be repeated this often ends the session, since it may be what
/// breaks the connection.
const MAX_REPEATS: u8 = 3;

/// What the caller must do to a transfer's memory before it can go on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Renew {
    /// The peer never got its key, whose registration may or may not have been carried out. Revoke
    /// that key, and prepare another.
    Key,
    /// Make all its writes or reads unposted again.
    Data,
    /// The peer has finished with any key that it has. Revoke that.
    Revoke,
}

/// Why a session cannot go on. Its channel may then only be aborted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unresumable {
    Violation(Violation),
    /// The peer lacks this many messages that its adapter had acknowledged.
    Gap(u32),
    Repeats,
    /// The new queue pair is on another adapter, or has other limits.
    Changed,
    Local(Errno),
}

impl fmt::Display for Unresumable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Violation(violation) => violation.fmt(f),
            Self::Gap(count) => write!(
                f,
                "the peer's adapter acknowledged {count} messages that it then lost"
            ),
            Self::Repeats => write!(f, "{MAX_REPEATS} breaks have interrupted one message"),
            Self::Changed => f.write_str("the adapter or its limits have changed"),
            Self::Local(errno) => write!(f, "cannot renew a key ({errno})"),
        }
    }
}

impl<T> Slot<T> {
    /// The stage from which a transfer goes on, and what its memory needs first. `lost` says that
    /// its last SEND did not arrive. A lost request of ours is not handled here.
    fn rewound(&self, lost: bool) -> (Stage, Option<Renew>) {
        let has_data = self.tx.is_some();
        match self.stage {
            _ if self.is_answered() => (self.stage, Some(Renew::Revoke)),
            Stage::Awaiting if lost => (Stage::SendAck, Some(Renew::Key)),
            Stage::SentDone if lost && !has_data => (Stage::SendDone, None),
            Stage::SentDone if lost => (Stage::Write, Some(Renew::Data)),
            Stage::SendDone if has_data => (Stage::Write, Some(Renew::Data)),
            Stage::Write | Stage::Writing | Stage::Filled => (Stage::Write, Some(Renew::Data)),
            stage => (stage, None),
        }
    }
}

impl<S: DerefMut<Target = [Slot<Q::Node>]>, Q: Fifo<Value: Tx>> Channel<S, Q> {
    /// Records an operation that the stopped queue pair never completed. Like completions they must
    /// be passed in order, and all of them. `restore` is as for [`Channel::completed`].
    pub fn interrupted(&mut self, tag: Tag, restore: impl FnOnce(&mut Q::Value)) {
        let doubt = self.in_doubt;
        match (tag.op, tag.slot.slot(&mut self.slots)) {
            // Each posted IMMEDIATE passes through here once, so the queue ends in its old order.
            (Op::Immediate, _) => {
                if let Some(mut tx) = self.posted.pop() {
                    restore(&mut tx);
                    tx.state_mut().doubt = doubt;
                    self.posted.push(tx);
                }
            }
            (op, Some(slot)) => {
                slot.tx.as_deref_mut().map(restore);
                if matches!(op, Op::Rdma | Op::Invalidate) {
                    return;
                }
                slot.doubt = doubt;
            }
            (_, None) => {}
        }
        self.in_doubt = doubt.saturating_add(1);
    }

    /// What the peer needs to rewind its side. The epoch is left at 0.
    pub fn position(&self) -> Position {
        Position {
            epoch: 0,
            granted: self.credits.granted(),
            received: self.framing.received as u32,
        }
    }

    /// Whether any transfer of either side has yet to end.
    pub fn has_transfers(&self) -> bool {
        self.ours > 0 || self.theirs > 0 || self.any(|_| true)
    }

    /// The number of messages that LNet has asked us to send, and that have yet to end.
    pub fn own_messages(&self) -> usize {
        let is_immediate = |tx: &&Q::Value| tx.state().role == Role::Immediate;
        let queued = self.credited.iter().filter(is_immediate).count();
        let counts = [
            self.ours.into(),
            self.posted.len(),
            queued,
            self.unreserved.len(),
        ];
        counts.into_iter().fold(0, usize::saturating_add)
    }

    /// Readies the channel for a new queue pair, given the peer's position, after
    /// [`Channel::interrupted`]. No deadline changes. Returns how many transfers must repeat
    /// something.
    pub fn rewind(
        &mut self,
        theirs: Position,
        mut renew: impl FnMut(&mut Q::Value, Renew) -> Result<(), Errno>,
    ) -> Result<u32, Unresumable> {
        let lost = (self.framing.sent as u32).wrapping_sub(theirs.received);
        if u64::from(lost) > self.framing.sent
            || lost > i32::MAX as u32
            || theirs.granted > self.agreement().depth
        {
            return Err(Unresumable::Violation(Violation::Position));
        }
        let arrived = u32::from(self.in_doubt).checked_sub(lost);
        let arrived =
            arrived.ok_or(Unresumable::Gap(lost.saturating_sub(self.in_doubt.into())))? as u16;

        let mut result = Ok(0u32);
        let mut prepare = |tx: &mut Q::Value, what: Option<Renew>, repeats: bool| {
            let state = tx.state_mut();
            state.repeats = state.repeats.saturating_add(repeats.into());
            let is_suspect = repeats && state.repeats >= MAX_REPEATS;
            result = result.and_then(|count| {
                if is_suspect {
                    return Err(Unresumable::Repeats);
                }
                what.map_or(Ok(()), |what| renew(tx, what))
                    .map_err(Unresumable::Local)?;
                Ok(count.saturating_add(repeats.into()))
            });
            result.is_ok()
        };
        self.requeue_requests(arrived, &mut prepare);
        self.rewind_slots(arrived, &mut prepare);

        self.framing.sent = self.framing.sent.wrapping_sub(lost.into());
        self.credits.resume(theirs.granted);
        (self.in_doubt, self.noops, self.sends, self.bare_sends) = (0, 0, 0, 0);
        self.signals.restart();
        self.timing.restart();
        (self.starved, self.queued) = (Stopwatch::default(), true);
        result
    }

    /// Ends the IMMEDIATEs that are among the first `arrived` SENDs in doubt. Queues our other
    /// requests in doubt again, in their old order and ahead of those that were never posted.
    fn requeue_requests(
        &mut self,
        arrived: u16,
        mut prepare: impl FnMut(&mut Q::Value, Option<Renew>, bool) -> bool,
    ) {
        let mut unposted = core::mem::take(&mut self.credited);
        for doubt in 0..self.in_doubt {
            let oldest = self.posted.iter().next().map(|tx| tx.state().doubt);
            if oldest == Some(doubt) {
                if let Some(mut tx) = self.posted.pop() {
                    if doubt < arrived {
                        self.finished.push(tx);
                    } else {
                        prepare(&mut tx, None, true);
                        self.credited.push(tx);
                    }
                }
            } else if doubt >= arrived {
                let withdrawn = self.withdraw_request(doubt, |tx| {
                    let key = tx.state().role.is_target().then_some(Renew::Key);
                    prepare(tx, key, true)
                });
                withdrawn.into_iter().for_each(|tx| self.credited.push(tx));
            }
        }
        unposted.drain().for_each(|tx| self.credited.push(tx));
    }

    /// Frees the slot of our bulk request that has this place among the SENDs in doubt, if there is
    /// one. Its message keeps its reserved credit and its promise of a slot.
    ///
    /// If `prepare` fails, the message may still have its old key. It then stays in its slot, where
    /// [`Channel::for_each_bulk`] finds it.
    fn withdraw_request(
        &mut self,
        doubt: u16,
        prepare: impl FnOnce(&mut Q::Value) -> bool,
    ) -> Option<Q::Node> {
        let is_it = |slot: &Slot<Q::Node>| {
            slot.doubt == doubt && slot.stage == Stage::Awaiting && slot.role.is_ours()
        };
        let mut slots = Index::all(self.slots.len()).zip(self.slots.iter_mut());
        let (index, slot) = slots.find(|(_, slot)| is_it(slot))?;
        prepare(slot.tx.as_deref_mut()?).then_some(())?;
        slot.stage = Stage::Free;
        self.free.push_front(slot, index);
        slot.tx.take()
    }

    /// Gives every slot its stage for the new queue pair, and its place on a queue.
    fn rewind_slots(
        &mut self,
        arrived: u16,
        mut prepare: impl FnMut(&mut Q::Value, Option<Renew>, bool) -> bool,
    ) {
        for queue in [&mut self.control, &mut self.bulk] {
            SlotQueue::clear(queue, &mut self.slots);
        }
        for index in Index::all(self.slots.len()) {
            let Some(slot) = index.slot(&mut self.slots) else {
                continue;
            };
            let doubt = core::mem::replace(&mut slot.doubt, NO_DOUBT);
            let was_posted = core::mem::take(&mut slot.posted) > 0;
            if slot.stage == Stage::Free {
                continue;
            }
            let (stage, renew) = slot.rewound(doubt != NO_DOUBT && doubt >= arrived);
            let repeats = was_posted && stage != slot.stage;
            let tx = slot.tx.as_deref_mut();
            let is_ready = tx.map_or(true, |tx| prepare(tx, renew, repeats) || renew.is_none());
            slot.stage = stage;
            match stage {
                // It may still have its key, so it must not leave its slot.
                _ if !is_ready => {}
                Stage::Write => self.bulk.push(&mut self.slots, index),
                Stage::SendAck | Stage::SendDone | Stage::Invalidate => {
                    self.control.push(&mut self.slots, index)
                }
                _ => self.advance(index),
            }
        }
    }
}
