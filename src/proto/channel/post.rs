// SPDX-License-Identifier: GPL-2.0

//! Choosing what to post next, and accounting for its completion.

use super::slots::{self, Index, Slot, Stage};
use super::{Channel, Clock, Envelope, Role};
use crate::base::queues::PostError::{self, Full, Invalid};
use crate::base::time::{Duration, Instant};
use crate::proto::invariant::Invariant;
use crate::proto::wire::{Cookie, Ending, Features, Signal, Trailer, MAX_MESSAGE, PAYLOAD_AT};
use core::ops::DerefMut;

/// The largest payload that the C driver puts in a message.
const MAX_INLINE: u32 = (MAX_MESSAGE - PAYLOAD_AT) as u32;

/// A message to send. Its remaining fields come from the transfer's item.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outgoing {
    Noop(Option<Trailer>),
    Signal(Signal),
    Immediate,
    PutReq(Cookie),
    /// Posted after the registration of the sink.
    GetReq(Cookie),
    /// Posted after the registration of the source.
    PullReq(Cookie),
    /// Posted after the registration of the sink.
    PutAck {
        source: Cookie,
        cookie: Cookie,
    },
    End {
        kind: Ending,
        cookie: Cookie,
        status: i32,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Op {
    Send,
    /// RDMA writes, or the RDMA reads of a pull.
    Rdma,
    Invalidate,
}

/// Identifies a posted operation, to be given to [`Channel::completed`] exactly once.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tag {
    /// `None` for a NOOP.
    slot: Option<Index>,
    pub op: Op,
}

impl Tag {
    pub(super) const NOOP: Self = Self {
        slot: None,
        op: Op::Send,
    };

    /// Whether the operation is a NOOP, an echo or a GOODBYE, which belong to no transfer.
    pub fn is_noop(self) -> bool {
        self.slot.is_none()
    }
}

/// How much of a transfer's data is now posted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Moved {
    Part,
    All,
}

/// An ordered, reliable send queue. An operation that it refuses as `Full` is tried again by the
/// next [`Channel::post_queued`].
pub trait Transmit<T> {
    fn send(
        &mut self,
        tag: Tag,
        envelope: Envelope<'_>,
        what: Outgoing,
        item: Option<&mut T>,
    ) -> Result<(), PostError>;

    /// Posts some or all of the writes or reads that remain.
    fn rdma(&mut self, tag: Tag, item: &mut T) -> Result<Moved, PostError>;

    /// Posts a local invalidation of the item's key. Returns `false` if the item has no valid key.
    fn invalidate(&mut self, tag: Tag, item: &mut T) -> Result<bool, PostError>;
}

/// A change in whether requests are waiting for credits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stall {
    Began,
    Ended(Duration),
}

/// `Ok` if a step posted something or advanced a transfer. `Full` means that the send queue has no
/// room, or that the step has nothing that it may post.
pub(super) type Progress = Result<(), PostError>;

/// Runs the step `next` if the previous step posted nothing.
fn or_try(progress: Progress, next: impl FnOnce() -> Progress) -> Progress {
    match progress {
        Err(Full) => next(),
        other => other,
    }
}

impl<T, S: DerefMut<Target = [Slot<T>]>> Channel<S> {
    /// Posts everything that credits and the send queue allow. Fails if an invariant has been
    /// broken, in this call or an earlier one.
    ///
    /// Answers go first, so that they never wait behind a request that lacks a credit. RDMA writes
    /// go last, so that they cannot keep small messages out of the send queue.
    pub fn post_queued(
        &mut self,
        wire: &mut impl Transmit<T>,
        clock: Clock,
    ) -> Result<Option<Stall>, Invariant> {
        while self.unreserved.head.is_some() && self.credits.reserve() {
            if let Some(index) = self.unreserved.pop(&mut self.slots) {
                self.credited.push(&mut self.slots, index);
            }
        }
        loop {
            self.check()?;
            match self.post_next(wire, clock) {
                Ok(()) => {}
                Err(Full) => break,
                Err(Invalid) => self.broken.note(Err(Invariant::WorkRequest)),
            }
        }

        if self.unreserved.head.is_some()
            || (self.credited.head.is_some() && !self.credits.may_spend())
        {
            Ok(self.starved.start(clock.now).then_some(Stall::Began))
        } else {
            Ok(self.starved.stop(clock.now).map(Stall::Ended))
        }
    }

    /// Records that an operation completed successfully. Returns its item, so that the caller can
    /// put back the buffer or mapping that the send queue held.
    pub fn completed(&mut self, tag: Tag, clock: Clock) -> Option<&mut T> {
        let Some((index, slot)) = slots::lookup(&mut self.slots, tag.slot) else {
            self.broken
                .note(Invariant::Completions.decrement(&mut self.noops));
            self.noop_wait = (clock.now, clock.now.after(clock.timeout));
            return None;
        };
        self.broken
            .note(Invariant::Completions.decrement(&mut slot.posted));
        if tag.op == Op::Send {
            self.broken
                .note(Invariant::Completions.decrement(&mut self.sends));
            // Time the wait for the answer only without echoes. With them, the peer reports that
            // time itself.
            let awaits = slot.stage == Stage::Awaiting
                && slot.role.is_ours()
                && !self.framing.negotiated.has(Features::ECHO);
            self.timing.completed(index, awaits, clock.now);
        }
        self.advance(index);
        self.item_of(tag)
    }

    /// The item that an operation was posted for.
    pub fn item_of(&mut self, tag: Tag) -> Option<&mut T> {
        slots::lookup(&mut self.slots, tag.slot)?.1.item.as_mut()
    }

    /// Sends `what` for a transfer, which then enters stage `next`.
    fn send(
        &mut self,
        wire: &mut impl Transmit<T>,
        index: Index,
        what: Outgoing,
        next: Stage,
        clock: Clock,
    ) -> Progress {
        let (_, slot) = slots::lookup(&mut self.slots, Some(index)).ok_or(Invalid)?;
        if self.sends >= self.limits.sends {
            return Err(Full);
        }
        let tag = Tag {
            slot: Some(index),
            op: Op::Send,
        };
        let envelope = self.framing.envelope(self.credits.to_return());
        wire.send(tag, envelope, what, slot.item.as_mut())?;
        let is_request = core::mem::replace(&mut slot.stage, next) == Stage::Request;
        slot.posted = slot.posted.saturating_add(1);
        let waited = is_request.then(|| clock.now.since(slot.began));
        self.timing.posted(index, waited, clock.now);
        self.sends = self.sends.saturating_add(1);
        self.sent(is_request, clock.now);
        Ok(())
    }

    /// Accounts for a posted message of any type. `credited` says that it cost a credit.
    pub(super) fn sent(&mut self, credited: bool, now: Instant) {
        self.broken.note(self.credits.sent(credited));
        self.framing.sent();
        self.last_sent = now;
        self.keepalive_due = false;
    }

    fn post_next(&mut self, wire: &mut impl Transmit<T>, clock: Clock) -> Progress {
        // Our trailer must go first: until the peer has it, it does not know the negotiated
        // features.
        if let Some(trailer) = self.framing.trailer_to_send() {
            return self.send_as_noop(wire, Outgoing::Noop(Some(trailer)), clock);
        }
        let progress = self.post_echo(wire, clock);
        let progress = or_try(progress, || self.post_control(wire, clock));
        let progress = or_try(progress, || self.post_request(wire, clock));
        let progress = or_try(progress, || self.post_rdma(wire));
        or_try(progress, || self.post_noop(wire, clock))
    }

    fn post_control(&mut self, wire: &mut impl Transmit<T>, clock: Clock) -> Progress {
        let (index, slot) = slots::lookup(&mut self.slots, self.control.head).ok_or(Full)?;
        match slot.stage {
            Stage::SendAck => {
                let what = Outgoing::PutAck {
                    source: slot.peer_cookie,
                    cookie: slot.cookie,
                };
                self.send(wire, index, what, Stage::Awaiting, clock)?;
            }
            Stage::SendDone(status) => {
                let kind = match slot.role {
                    Role::PutSource => Ending::PutDone,
                    Role::PutSink => Ending::PutNak,
                    Role::PullSink => Ending::PullDone,
                    _ => Ending::GetDone,
                };
                let what = Outgoing::End {
                    kind,
                    cookie: slot.peer_cookie,
                    status,
                };
                if kind == Ending::PullDone {
                    self.send(wire, index, what, Stage::Finished, clock)?;
                    self.control.pop(&mut self.slots);
                    self.finished.push(&mut self.slots, index);
                    return Ok(());
                }
                self.send(wire, index, what, Stage::AwaitCompletions, clock)?;
            }
            _ => {
                let tag = Tag {
                    slot: Some(index),
                    op: Op::Invalidate,
                };
                slot.posted = wire
                    .invalidate(tag, slot.item.as_mut().ok_or(Invalid)?)?
                    .into();
                slot.stage = match slot.role {
                    Role::PullSink => Stage::Fetched,
                    _ => Stage::AwaitCompletions,
                };
            }
        }
        self.control.pop(&mut self.slots);
        self.advance(index);
        Ok(())
    }

    fn post_request(&mut self, wire: &mut impl Transmit<T>, clock: Clock) -> Progress {
        let (index, slot) = slots::lookup(&mut self.slots, self.credited.head).ok_or(Full)?;
        if !self.credits.may_spend() {
            return Err(Full);
        }
        let (what, next) = match slot.role {
            Role::PutSource => (Outgoing::PutReq(slot.cookie), Stage::Awaiting),
            Role::GetSink => (Outgoing::GetReq(slot.cookie), Stage::Awaiting),
            Role::PullSource => (Outgoing::PullReq(slot.cookie), Stage::Awaiting),
            _ => (Outgoing::Immediate, Stage::AwaitCompletions),
        };
        let is_eager = what == Outgoing::Immediate && slot.len > MAX_INLINE;
        self.send(wire, index, what, next, clock)?;
        self.credited.pop(&mut self.slots);
        // The C driver would send a payload this large by RDMA, and restart the timeout for the
        // data. Allow the same time.
        if let (true, Some((_, slot))) = (is_eager, slots::lookup(&mut self.slots, Some(index))) {
            slot.deadline = clock.now.after(clock.timeout);
        }
        Ok(())
    }

    fn post_rdma(&mut self, wire: &mut impl Transmit<T>) -> Progress {
        let (index, slot) = slots::lookup(&mut self.slots, self.bulk.head).ok_or(Full)?;
        let tag = Tag {
            slot: Some(index),
            op: Op::Rdma,
        };
        let moved = wire.rdma(tag, slot.item.as_mut().ok_or(Invalid)?)?;
        slot.posted = slot.posted.saturating_add(1);
        slot.stage = match moved {
            Moved::Part => Stage::Writing,
            // A SEND can overtake earlier RDMA reads, though not writes, so PULL_DONE waits for the
            // reads to complete.
            Moved::All if slot.role == Role::PullSink => Stage::Filled,
            Moved::All => Stage::SendDone(slot.len as i32),
        };
        let reports = matches!(slot.stage, Stage::SendDone(_));
        self.bulk.pop(&mut self.slots);
        if reports {
            self.control.push(&mut self.slots, index);
        }
        Ok(())
    }
}
