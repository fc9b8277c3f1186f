// SPDX-License-Identifier: GPL-2.0

//! The protocol of an established connection: its credits, its queues and the stages of each
//! transfer.
//!
//! The caller feeds in requests from LNet ([`Channel::submit`]), the peer's messages
//! ([`Channel::receive`]), LNet's answers ([`Channel::answer`]) and completions
//! ([`Channel::completed`]). After any of them it calls [`Channel::post_queued`] to post what can
//! leave, and collects what has ended from [`Channel::pop_finished`]. Every item of type `T` that
//! goes in comes back exactly once.
//!
//! | Transfer | Posts | Then awaits | Then posts |
//! |---|---|---|---|
//! | immediate | IMMEDIATE | | |
//! | PUT source | PUT_REQ | PUT_ACK or PUT_NAK | writes, PUT_DONE |
//! | GET sink | GET_REQ | GET_DONE | invalidation |
//! | PUT sink | PUT_ACK | PUT_DONE | invalidation |
//! | GET source | writes, GET_DONE | | |
//! | pull source | PULL_REQ | PULL_DONE | invalidation |
//! | pull sink | reads | their completion | any invalidation, PULL_DONE |
//!
//! A peer's request is given a slot when it arrives, so answering it never needs an allocation.

mod envelope;
mod post;
mod receive;
mod signals;
mod slots;
mod timing;
mod token;
mod watch;

use super::credits::Credits;
use super::handshake::Agreement;
use super::invariant::{Invariant, Latch};
use super::negotiated::Negotiated;
use super::outcome::Outcome;
use super::wire::{Cookie, Trailer};
use crate::base::errno::Errno;
use crate::base::time::{Duration, Instant, Stopwatch};
use core::ops::DerefMut;
pub use envelope::Envelope;
use envelope::Framing;
pub use post::{Moved, Op, Outgoing, Stall, Tag, Transmit};
pub use receive::{Received, Violation};
use signals::Signals;
pub use slots::Slot;
use slots::{Fifo, Index, Stage};
pub use timing::Latency;
use timing::Timing;
pub use token::{Bulk, Delivery, RxToken};
pub use watch::{Loss, Pending, QueueCounts, Wait};

/// A transfer's part in moving one LNet message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Immediate,
    PutSource,
    GetSink,
    PutSink,
    GetSource,
    PullSource,
    PullSink,
}

impl Role {
    /// Whether this side began the transfer.
    pub fn is_ours(self) -> bool {
        matches!(
            self,
            Self::Immediate | Self::PutSource | Self::GetSink | Self::PullSource
        )
    }

    pub fn is_sink(self) -> bool {
        matches!(self, Self::GetSink | Self::PutSink | Self::PullSink)
    }

    /// Whether the peer moves the data, with a key that this side gives it.
    pub fn is_target(self) -> bool {
        matches!(self, Self::GetSink | Self::PutSink | Self::PullSource)
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Immediate => "immediate",
            Self::PutSource => "put_source",
            Self::GetSink => "get_sink",
            Self::PutSink => "put_sink",
            Self::GetSource => "get_source",
            Self::PullSource => "pull_source",
            Self::PullSink => "pull_sink",
        }
    }
}

/// The kind of request with which a message from LNet is sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Request {
    Immediate,
    Put,
    Get,
    Pull,
}

impl From<Request> for Role {
    fn from(request: Request) -> Self {
        match request {
            Request::Immediate => Self::Immediate,
            Request::Put => Self::PutSource,
            Request::Get => Self::GetSink,
            Request::Pull => Self::PullSource,
        }
    }
}

#[derive(Debug)]
pub enum Answer<T> {
    /// Move no data. `Ok` is for an immediate message, or when LNet wants no bytes; an error is
    /// sent to the peer as the status.
    Decline(Result<(), Errno>),
    /// Move this many bytes into or out of the item.
    Accept(T, u32),
}

/// A transfer that has ended.
#[derive(Debug)]
pub struct Finished<T> {
    pub item: T,
    pub role: Role,
    pub outcome: Outcome,
    pub began: Instant,
}

/// The current time, and the timeout for anything that starts now.
#[derive(Clone, Copy, Debug)]
pub struct Clock {
    pub now: Instant,
    pub timeout: Duration,
}

/// The local limits of a connection.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// The number of owed credits at which a NOOP is sent to return them.
    pub mark: u16,
    /// The most SENDs that may be posted and not yet completed, not counting NOOPs.
    pub sends: u16,
    /// The most transfers that this side may have started and not finished.
    pub requests: u16,
}

impl Limits {
    /// The number of transfer slots that a channel with this queue depth needs.
    ///
    /// Besides our own requests, the peer can have `depth` PUTs that hold a credit, `depth`
    /// unanswered requests, and one more for each of our answers whose send completion we have yet
    /// to see.
    pub fn slots(&self, depth: u16) -> usize {
        let theirs = depth.saturating_mul(2).saturating_add(self.sends);
        theirs.saturating_add(self.requests).into()
    }
}

pub struct Channel<S> {
    framing: Framing,
    limits: Limits,
    credits: Credits,
    slots: S,
    free: Fifo,
    /// Requests that are waiting for a reserved credit.
    unreserved: Fifo,
    /// Requests that are waiting for a send credit.
    credited: Fifo,
    /// Answers and local invalidations to post. They need no credit.
    control: Fifo,
    /// Transfers with RDMA writes or reads to post.
    bulk: Fifo,
    finished: Fifo,
    /// Slots taken by our transfers, and by the peer's.
    ours: u16,
    theirs: u16,
    serial: u64,
    /// SENDs that are posted and not yet completed, other than NOOPs.
    sends: u16,
    noops: u8,
    /// When the oldest uncompleted NOOP was posted, and its deadline.
    noop_wait: (Instant, Instant),
    signals: Signals,
    timing: Timing,
    keepalive_due: bool,
    last_sent: Instant,
    starved: Stopwatch,
    broken: Latch,
}

impl<T, S: DerefMut<Target = [Slot<T>]>> Channel<S> {
    /// `slots` must hold [`Limits::slots`] default values. `ours` is the trailer that this side
    /// sends.
    pub fn new(
        agreement: Agreement,
        limits: Limits,
        mut slots: S,
        ours: Trailer,
        now: Instant,
    ) -> Self {
        Self {
            framing: Framing::new(agreement, ours),
            limits,
            credits: Credits::new(agreement.version, agreement.depth, limits.mark),
            free: Fifo::of_all(&mut slots),
            slots,
            unreserved: Fifo::EMPTY,
            credited: Fifo::EMPTY,
            control: Fifo::EMPTY,
            bulk: Fifo::EMPTY,
            finished: Fifo::EMPTY,
            ours: 0,
            theirs: 0,
            serial: 0,
            sends: 0,
            noops: 0,
            noop_wait: (now, now),
            signals: Signals::default(),
            timing: Timing::new(now),
            keepalive_due: false,
            last_sent: now,
            starved: Stopwatch::default(),
            broken: Latch::default(),
        }
    }

    pub fn agreement(&self) -> &Agreement {
        &self.framing.agreement
    }

    /// The negotiated features and sizes. On the accepting side they are [`Negotiated::PLAIN`]
    /// until the peer's first message has brought its trailer.
    pub fn negotiated(&self) -> &Negotiated {
        &self.framing.negotiated
    }

    /// Whether we are waiting for the peer's first message, which carries its trailer.
    pub fn awaits_trailer(&self) -> bool {
        self.framing.awaits_trailer()
    }

    /// The counts of messages sent and received, which are also the next sequence numbers.
    pub fn numbers(&self) -> (u64, u64) {
        (self.framing.sent, self.framing.received)
    }

    pub fn latency(&self) -> Latency {
        self.timing.latency()
    }

    pub fn credits(&self) -> &Credits {
        &self.credits
    }

    /// Returns the first invariant that was broken, if any. The channel then posts nothing more,
    /// but [`Channel::abort`] still ends every transfer.
    pub fn check(&self) -> Result<(), Invariant> {
        self.broken.check()
    }

    /// Queues a message of `len` bytes that has waited since `clock.now`. Returns it as the error
    /// if [`Limits::requests`] transfers are already under way.
    pub fn submit(&mut self, request: Request, item: T, len: u32, clock: Clock) -> Result<(), T> {
        let Some((index, slot)) = self.occupy(request.into()) else {
            return Err(item);
        };
        slot.item = Some(item);
        slot.len = len;
        slot.outcome = Ok(len);
        slot.begin(clock);
        slot.stage = Stage::Request;
        match request {
            Request::Immediate => self.credited.push(&mut self.slots, index),
            _ => self.unreserved.push(&mut self.slots, index),
        }
        Ok(())
    }

    /// Answers a message for which [`Channel::receive`] returned `token`. If the token has no slot
    /// to put an accepted item in, returns that item.
    pub fn answer(&mut self, token: RxToken, answer: Answer<T>, clock: Clock) -> Option<T> {
        if token.is_lnets() {
            self.timing.released(clock.now);
        }
        let Some((index, slot)) = slots::lookup(&mut self.slots, token.slot) else {
            self.broken.note(self.credits.owe());
            return match answer {
                Answer::Accept(item, _) => Some(item),
                Answer::Decline(_) => None,
            };
        };
        match slot.role {
            Role::PutSource => slot.deadline = clock.now.after(clock.timeout),
            _ => slot.begin(clock),
        }
        slot.stage = match answer {
            Answer::Decline(result) => Stage::SendDone(result.map_or_else(Errno::status, |()| 0)),
            Answer::Accept(item, len) => {
                slot.item = Some(item);
                slot.len = len;
                slot.outcome = Ok(len);
                if slot.role == Role::PutSink {
                    Stage::SendAck
                } else {
                    Stage::Write
                }
            }
        };
        match (slot.role, slot.stage) {
            (Role::PutSource, _) => self.broken.note(self.credits.unreserve()),
            // The PUT_REQ's receive buffer is now reserved for the PUT_DONE, so its credit is not
            // returned yet.
            (_, Stage::SendAck) => {}
            _ => self.broken.note(self.credits.owe()),
        }
        match slot.stage {
            Stage::Write => self.bulk.push(&mut self.slots, index),
            _ => self.control.push(&mut self.slots, index),
        }
        None
    }

    /// The item of the transfer that `cookie` names.
    pub fn item_mut(&mut self, cookie: Cookie) -> Option<&mut T> {
        slots::named(&mut self.slots, cookie)?.1.item.as_mut()
    }

    /// The items of all transfers.
    pub fn items<'a>(&'a mut self) -> impl Iterator<Item = &'a mut T>
    where
        T: 'a,
    {
        self.slots.iter_mut().filter_map(|slot| slot.item.as_mut())
    }

    /// Takes a transfer that has ended, and frees its slot.
    pub fn pop_finished(&mut self) -> Option<Finished<T>> {
        loop {
            let index = self.finished.pop(&mut self.slots);
            let (index, slot) = slots::lookup(&mut self.slots, index)?;
            let (item, role, outcome, began) =
                (slot.item.take(), slot.role, slot.outcome, slot.began);
            let finished = item.map(|item| Finished {
                item,
                role,
                outcome,
                began,
            });
            // A pull's data is delivered before its PULL_DONE has completed. The slot stays in use
            // until then.
            if slot.posted > 0 {
                slot.stage = Stage::AwaitCompletions;
            } else {
                *slot = Slot::default();
                self.vacate(index, role);
            }
            if finished.is_some() {
                return finished;
            }
        }
    }

    fn vacate(&mut self, index: Index, role: Role) {
        let count = if role.is_ours() {
            &mut self.ours
        } else {
            &mut self.theirs
        };
        self.broken.note(Invariant::Slots.decrement(count));
        self.free.push_front(&mut self.slots, index);
    }

    /// Takes a free slot for a transfer, unless the side that started it is at its limit.
    fn occupy(&mut self, role: Role) -> Option<(Index, &mut Slot<T>)> {
        let (count, share) = if role.is_ours() {
            (&mut self.ours, self.limits.requests.into())
        } else {
            (
                &mut self.theirs,
                self.slots.len().saturating_sub(self.limits.requests.into()),
            )
        };
        if usize::from(*count) >= share {
            return None;
        }
        let index = self.free.pop(&mut self.slots);
        self.broken.note(index.map(drop).ok_or(Invariant::Slots));
        let (index, slot) = slots::lookup(&mut self.slots, index)?;
        *count = count.saturating_add(1);
        self.serial = self.serial.wrapping_add(1);
        slot.role = role;
        slot.cookie = index.cookie(self.serial);
        Some((index, slot))
    }

    /// Moves a transfer to its next stage, if it was waiting only for completions and all have
    /// come.
    fn advance(&mut self, index: Index) {
        let Some((_, slot)) = slots::lookup(&mut self.slots, Some(index)) else {
            return;
        };
        if slot.posted > 0 {
            return;
        }
        let queue = match slot.stage {
            Stage::Writing => {
                slot.stage = Stage::Write;
                &mut self.bulk
            }
            Stage::Fetched => {
                slot.stage = Stage::SendDone(slot.len as i32);
                &mut self.control
            }
            Stage::Filled => {
                slot.stage = Stage::Invalidate;
                &mut self.control
            }
            Stage::AwaitCompletions => {
                // Return the PUT_REQ's credit. It was held until now so that credits also bound the
                // slots in use.
                if slot.role == Role::PutSink && slot.item.is_some() {
                    self.broken.note(self.credits.owe());
                }
                slot.stage = Stage::Finished;
                &mut self.finished
            }
            _ => return,
        };
        queue.push(&mut self.slots, index);
    }
}
