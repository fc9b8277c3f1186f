// SPDX-License-Identifier: GPL-2.0

//! Choosing what to post next, and accounting for its completion.

use super::slots::{Index, Slot, Stage};
use super::{Channel, Clock, Envelope, Role, Tx};
use crate::base::fifo::Fifo;
use crate::base::queues::PostError::{self, Full, Invalid};
use crate::base::time::{Duration, Instant};
use crate::proto::invariant::Invariant;
use crate::proto::wire::{Cookie, Ending, Features, Signal, Trailer, MAX_MESSAGE, PAYLOAD_AT};
use core::ops::DerefMut;

/// The largest payload that the C driver puts in a message.
const MAX_INLINE: u32 = (MAX_MESSAGE - PAYLOAD_AT) as u32;

/// A message to send. Its remaining fields come from the transfer's [`Tx`].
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
    Immediate,
    /// A bulk transfer's request or answer.
    Send,
    /// A PUT_NAK or a DONE whose transfer has no [`Tx`].
    BareAnswer,
    /// A NOOP, an echo or a GOODBYE, which belong to no transfer.
    Noop,
    /// RDMA writes, or the RDMA reads of a pull.
    Rdma,
    Invalidate,
}

/// Identifies a posted operation. Tags go to [`Channel::completed`] once each, in the order in
/// which they were posted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tag {
    pub(super) slot: Index,
    pub op: Op,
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
        tx: Option<&mut T>,
    ) -> Result<(), PostError>;

    /// Posts some or all of the writes or reads that remain.
    fn rdma(&mut self, tag: Tag, tx: &mut T) -> Result<Moved, PostError>;

    /// Posts a local invalidation of the message's key. Returns `false` if it has no valid key.
    fn invalidate(&mut self, tag: Tag, tx: &mut T) -> Result<bool, PostError>;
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

impl<S: DerefMut<Target = [Slot<Q::Node>]>, Q: Fifo<Value: Tx>> Channel<S, Q> {
    /// Whether [`Channel::post_queued`] may have anything to post or to report.
    #[inline(always)]
    pub fn has_queued(&self) -> bool {
        self.has_waiting() || self.credits.is_return_due()
    }

    /// Whether anything but owed credits may be waiting to be posted or reported.
    #[inline(always)]
    fn has_waiting(&self) -> bool {
        self.queued || self.check().is_err()
    }

    fn has_empty_queues(&self) -> bool {
        self.credited.is_empty()
            && self.unreserved.is_empty()
            && self.control.is_empty()
            && self.bulk.is_empty()
            && !self.signals.is_due()
            && !self.framing.owes_trailer
    }

    /// Posts an immediate message at once, if nothing is ahead of it and it has a credit. Otherwise
    /// returns the message, for [`Channel::submit`].
    #[inline(always)]
    pub fn send_at_once(
        &mut self,
        wire: &mut impl Transmit<Q::Value>,
        mut tx: Q::Node,
        clock: Clock,
    ) -> Result<(), Q::Node> {
        if tx.state().role != Role::Immediate || self.has_waiting() || !self.may_request() {
            return Err(tx);
        }
        tx.state_mut().begin(clock);
        self.post_immediate(wire, tx, clock).map_err(|(tx, _)| tx)
    }

    /// Posts everything that credits and the send queue allow. Fails if an invariant has been
    /// broken, in this call or an earlier one.
    ///
    /// Answers go first, so that they never wait behind a request that lacks a credit. RDMA writes
    /// go last, so that they cannot keep small messages out of the send queue.
    pub fn post_queued(
        &mut self,
        wire: &mut impl Transmit<Q::Value>,
        clock: Clock,
    ) -> Result<Option<Stall>, Invariant> {
        while self.has_queued() {
            self.check()?;
            match self.post_next(wire, clock) {
                Ok(()) => self.queued = !self.has_empty_queues(),
                Err(Full) => {
                    self.queued = !self.has_empty_queues();
                    break;
                }
                Err(Invalid) => self.broken.note(Err(Invariant::WorkRequest)),
            }
        }
        if !self.unreserved.is_empty() || !(self.credited.is_empty() || self.credits.may_spend()) {
            Ok(self.starved.start(clock.now).then_some(Stall::Began))
        } else {
            Ok(self.starved.stop(clock.now).map(Stall::Ended))
        }
    }

    /// Records that an operation completed successfully. Its message, if it has one, is first
    /// passed to `restore`, so that the caller can put back the memory that the send queue held.
    #[inline(always)]
    pub fn completed(&mut self, tag: Tag, clock: Clock, restore: impl FnOnce(&mut Q::Value)) {
        let counted = if tag.op != Op::Immediate {
            self.tx_of(tag).map(restore);
            self.count_completion(tag, clock)
        } else if let Some(mut tx) = self.posted.pop() {
            restore(&mut tx);
            self.finished.push(tx);
            self.send_completed(Index::NONE, clock.now)
        } else {
            Err(Invariant::Completions)
        };
        self.broken.note(counted);
    }

    /// The bulk transfer that an operation was posted for.
    fn tx_of(&mut self, tag: Tag) -> Option<&mut Q::Value> {
        tag.slot.slot(&mut self.slots)?.tx.as_deref_mut()
    }

    fn count_completion(&mut self, tag: Tag, clock: Clock) -> Result<(), Invariant> {
        if matches!(tag.op, Op::Noop | Op::BareAnswer) {
            Invariant::Completions.decrement(&mut self.bare_sends)?;
            self.bare_wait = (clock.now, clock.deadline());
        }
        let Some(slot) = tag.slot.slot(&mut self.slots) else {
            return Invariant::Completions.decrement(&mut self.noops);
        };
        Invariant::Completions.decrement(&mut slot.posted)?;
        if matches!(tag.op, Op::Send | Op::BareAnswer) {
            // Time the wait for the answer only without echoes. With them, the peer reports that
            // time itself.
            let awaits = !self.framing.negotiated.has(Features::ECHO)
                && slot.stage == Stage::Awaiting
                && slot.role.is_ours();
            self.send_completed(if awaits { tag.slot } else { Index::NONE }, clock.now)?;
        }
        self.advance(tag.slot);
        Ok(())
    }

    /// Accounts for the completion of a SEND other than a NOOP. `awaiting` is as for
    /// [`super::Timing::completed`].
    #[inline(always)]
    fn send_completed(&mut self, awaiting: Index, now: Instant) -> Result<(), Invariant> {
        self.timing.completed(awaiting, now);
        Invariant::Completions.decrement(&mut self.sends)
    }

    fn may_request(&self) -> bool {
        self.credits.may_spend() && self.sends < self.limits.sends
    }

    /// Accounts for a posted message of any type. `credited` says that it cost a credit.
    #[inline(always)]
    pub(super) fn sent(&mut self, credited: bool, now: Instant) {
        self.broken.note(self.credits.sent(credited));
        self.framing.sent();
        (self.last_sent, self.signals.keepalive_due) = (now, false);
    }

    /// Accounts for a posted SEND of a transfer. If it is a request, `began` is when it was queued.
    #[inline(always)]
    fn sent_for_transfer(&mut self, began: Option<Instant>, now: Instant) {
        self.sends = self.sends.wrapping_add(1);
        self.timing.posted(self.sends, began, now);
        self.sent(began.is_some(), now);
    }

    /// Starts the wait for a SEND that has no [`Tx`], unless an older one is being waited for.
    pub(super) fn sent_bare(&mut self, clock: Clock) {
        if self.bare_sends == 0 {
            self.bare_wait = (clock.now, clock.deadline());
        }
        self.bare_sends = self.bare_sends.wrapping_add(1);
    }

    fn post_next(&mut self, wire: &mut impl Transmit<Q::Value>, clock: Clock) -> Progress {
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

    fn post_control(&mut self, wire: &mut impl Transmit<Q::Value>, clock: Clock) -> Progress {
        let index = self.control.head;
        let slot = index.slot(&mut self.slots).ok_or(Full)?;
        let tag = |op| Tag { slot: index, op };
        if slot.stage == Stage::Invalidate {
            let tx = slot.tx.as_deref_mut().ok_or(Invalid)?;
            slot.posted = wire.invalidate(tag(Op::Invalidate), tx)?.into();
            slot.stage = match slot.role {
                Role::PullSink => Stage::Fetched,
                _ => Stage::AwaitCompletions,
            };
            self.control.pop(slot);
            self.advance(index);
            return Ok(());
        }
        if self.sends >= self.limits.sends {
            return Err(Full);
        }
        let (what, next) = slot.answer(index);
        let is_bare = slot.tx.is_none() || slot.role == Role::PullSink;
        let op = if is_bare { Op::BareAnswer } else { Op::Send };
        let envelope = self.framing.envelope(self.credits.to_return());
        wire.send(tag(op), envelope, what, slot.tx.as_deref_mut())?;
        (slot.stage, slot.posted) = (next, slot.posted.wrapping_add(1));
        self.control.pop(slot);
        if is_bare {
            // A pull's data is delivered without waiting for its PULL_DONE to complete.
            slot.tx
                .take()
                .into_iter()
                .for_each(|tx| self.finished.push(tx));
            self.sent_bare(clock);
        }
        self.sent_for_transfer(None, clock.now);
        Ok(())
    }

    fn post_request(&mut self, wire: &mut impl Transmit<Q::Value>, clock: Clock) -> Progress {
        while !self.unreserved.is_empty() && self.ours < self.limits.requests {
            if !self.credits.reserve() {
                break;
            }
            self.ours = self.ours.wrapping_add(1);
            self.unreserved
                .pop()
                .into_iter()
                .for_each(|tx| self.credited.push(tx));
        }
        if !self.may_request() {
            return Err(Full);
        }
        let tx = self.credited.pop().ok_or(Full)?;
        let posted = match tx.state().role {
            Role::Immediate => self.post_immediate(wire, tx, clock),
            _ => self.post_bulk_request(wire, tx, clock),
        };
        posted.map_err(|(tx, error)| {
            self.credited.push_front(tx);
            error
        })
    }

    #[inline(always)]
    fn post_immediate(
        &mut self,
        wire: &mut impl Transmit<Q::Value>,
        mut tx: Q::Node,
        clock: Clock,
    ) -> Result<(), (Q::Node, PostError)> {
        let (slot, op) = (Index::NONE, Op::Immediate);
        let envelope = self.framing.envelope(self.credits.to_return());
        if let Err(error) = wire.send(
            Tag { slot, op },
            envelope,
            Outgoing::Immediate,
            Some(&mut tx),
        ) {
            return Err((tx, error));
        }
        let state = tx.state_mut();
        // The C driver would send a payload this large by RDMA, and restart the timeout for the
        // data. Allow the same time, but not again after a break.
        if state.len > MAX_INLINE && state.repeats == 0 {
            state.deadline = clock.deadline();
        }
        self.sent_for_transfer(Some(state.began), clock.now);
        self.posted.push(tx);
        Ok(())
    }

    fn post_bulk_request(
        &mut self,
        wire: &mut impl Transmit<Q::Value>,
        mut tx: Q::Node,
        clock: Clock,
    ) -> Result<(), (Q::Node, PostError)> {
        let (role, began, slot) = (tx.state().role, tx.state().began, self.free.head);
        let what = match (role, slot.cookie(self.serial)) {
            _ if self.free.is_empty() => return Err((tx, Invalid)),
            (Role::PutSource, cookie) => Outgoing::PutReq(cookie),
            (Role::GetSink, cookie) => Outgoing::GetReq(cookie),
            (_, cookie) => Outgoing::PullReq(cookie),
        };
        let envelope = self.framing.envelope(self.credits.to_return());
        if let Err(error) = wire.send(Tag { slot, op: Op::Send }, envelope, what, Some(&mut tx)) {
            return Err((tx, error));
        }
        let Some((_, slot)) = self.occupy(role, Stage::Awaiting) else {
            return Err((tx, Invalid));
        };
        (slot.tx, slot.posted) = (Some(tx), 1);
        self.sent_for_transfer(Some(began), clock.now);
        Ok(())
    }

    fn post_rdma(&mut self, wire: &mut impl Transmit<Q::Value>) -> Progress {
        let (index, op) = (self.bulk.head, Op::Rdma);
        let slot = index.slot(&mut self.slots).ok_or(Full)?;
        let tx = slot.tx.as_deref_mut().ok_or(Invalid)?;
        slot.stage = match wire.rdma(Tag { slot: index, op }, tx)? {
            Moved::Part => Stage::Writing,
            // A SEND can overtake earlier RDMA reads, though not writes, so PULL_DONE waits for the
            // reads to complete.
            Moved::All if slot.role == Role::PullSink => Stage::Filled,
            Moved::All => Stage::SendDone,
        };
        slot.posted = slot.posted.wrapping_add(1);
        self.bulk.pop(slot);
        if slot.stage == Stage::SendDone {
            self.control.push(&mut self.slots, index);
        }
        Ok(())
    }
}

impl<T> Slot<T> {
    /// The answer that this slot, at `index`, is queued to send, and its stage afterwards.
    fn answer(&self, index: Index) -> (Outgoing, Stage) {
        if self.stage == Stage::SendAck {
            let (source, cookie) = (self.peer_cookie, index.cookie(self.serial));
            return (Outgoing::PutAck { source, cookie }, Stage::Awaiting);
        }
        let kind = match self.role {
            Role::PutSource => Ending::PutDone,
            Role::PutSink => Ending::PutNak,
            Role::PullSink => Ending::PullDone,
            _ => Ending::GetDone,
        };
        let (cookie, status) = (self.peer_cookie, self.status);
        (
            Outgoing::End {
                kind,
                cookie,
                status,
            },
            Stage::SentDone,
        )
    }
}
