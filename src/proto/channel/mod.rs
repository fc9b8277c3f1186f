// SPDX-License-Identifier: GPL-2.0

//! The protocol of an established connection: its credits, its queues and the stages of each
//! transfer.
//!
//! The caller feeds in messages from LNet ([`Channel::submit`]), the peer's messages
//! ([`Channel::receive`]), LNet's answers ([`Channel::answer`]) and completions
//! ([`Channel::completed`]). After any of them it calls [`Channel::post_queued`] to post what
//! can leave, and collects what has ended from [`Channel::take_finished`]. Every [`Tx`] that goes
//! in comes back exactly once.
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
//! An immediate message only passes through queues. A bulk transfer also takes a slot, which its
//! cookie names. A peer's request is given its slot when it arrives, so refusing it never needs an
//! allocation.

mod envelope;
mod post;
mod receive;
mod rewind;
mod signals;
mod slots;
mod timing;
mod token;
mod tx;
mod watch;

use super::credits::Credits;
use super::handshake::{Agreement, Trailers};
use super::invariant::{Invariant, Latch};
use super::negotiated::Negotiated;
use super::wire::{Cookie, Features, Token, Trailer};
use crate::base::errno::Errno;
use crate::base::fifo::Fifo;
use crate::base::time::{Instant, Stopwatch};
use core::ops::DerefMut;
pub use envelope::Envelope;
use envelope::Framing;
pub use post::{Moved, Op, Outgoing, Stall, Tag, Transmit};
pub use receive::{Received, Violation};
pub use rewind::{Renew, Unresumable};
use signals::Signals;
pub use slots::Slot;
use slots::{Index, SlotQueue, Stage};
pub use timing::Latency;
use timing::Timing;
pub use token::{Bulk, Delivery, RxToken};
pub use tx::{Clock, Request, Role, Tx, TxState, Wait};
pub use watch::{Loss, Pending, QueueCounts};

#[derive(Debug)]
pub enum Answer<T> {
    /// Move no data. `Ok` is for an immediate message, or when LNet wants no bytes; an error is
    /// sent to the peer as the status.
    Decline(Result<(), Errno>),
    /// Move this many bytes into or out of the message.
    Accept(T, u32),
}

/// The local limits of a connection.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// The number of owed credits at which a NOOP is sent to return them.
    pub mark: u16,
    /// The most SENDs that may be posted and not yet completed, not counting NOOPs.
    pub sends: u16,
    /// The most bulk transfers that this side may have started and not finished.
    pub requests: u16,
}

impl Limits {
    /// The number of slots that a channel with this queue depth needs.
    ///
    /// Besides our own requests, the peer can have `depth` PUTs that hold a credit, `depth`
    /// unanswered requests, and one more for each of our answers whose send completion we have yet
    /// to see.
    pub fn slots(&self, depth: u16) -> usize {
        let theirs = depth.saturating_mul(2).saturating_add(self.sends);
        theirs.saturating_add(self.requests).into()
    }
}

/// `S` is the table of slots, and `Q` a queue of the caller's messages.
pub struct Channel<S, Q> {
    framing: Framing,
    limits: Limits,
    credits: Credits,
    /// Bulk requests that are waiting for a reserved credit.
    unreserved: Q,
    /// Requests that are waiting for a send credit.
    credited: Q,
    /// Immediate messages that are posted and not yet completed, oldest first.
    posted: Q,
    finished: Q,
    slots: S,
    free: SlotQueue,
    /// Answers and local invalidations to post. They need no credit.
    control: SlotQueue,
    /// Transfers with RDMA writes or reads to post.
    bulk: SlotQueue,
    /// Something may be waiting to be posted. Whatever adds to a queue above, or makes a signal
    /// due, sets this, and only [`Channel::post_queued`] clears it.
    queued: bool,
    /// The slots that our transfers have or are promised, and those that the peer's have.
    ours: u16,
    theirs: u16,
    serial: u32,
    /// The SENDs that are posted and not yet completed: NOOPs, and all the others.
    noops: u8,
    sends: u16,
    /// How many of those have no [`Tx`] to hold a deadline, and the wait for the oldest.
    bare_sends: u16,
    bare_wait: (Instant, Instant),
    /// Once the queue pair has stopped: how many SENDs never completed.
    in_doubt: u16,
    signals: Signals,
    timing: Timing,
    last_sent: Instant,
    starved: Stopwatch,
    broken: Latch,
}

impl<S: DerefMut<Target = [Slot<Q::Node>]>, Q: Fifo<Value: Tx>> Channel<S, Q> {
    /// `slots` must hold [`Limits::slots`] default values. `ours` is the trailer that this side
    /// sends.
    pub fn new(
        agreement: Agreement,
        limits: Limits,
        mut slots: S,
        ours: Trailer,
        now: Instant,
    ) -> Self {
        let framing = Framing::new(agreement, ours);
        Self {
            queued: framing.owes_trailer,
            framing,
            limits,
            credits: Credits::new(agreement.version, agreement.depth, limits.mark),
            unreserved: Q::default(),
            credited: Q::default(),
            posted: Q::default(),
            finished: Q::default(),
            free: SlotQueue::of_all(&mut slots),
            slots,
            control: SlotQueue::EMPTY,
            bulk: SlotQueue::EMPTY,
            ours: 0,
            theirs: 0,
            serial: 0,
            noops: 0,
            sends: 0,
            bare_sends: 0,
            bare_wait: (now, now),
            in_doubt: 0,
            signals: Signals::default(),
            timing: Timing::new(now),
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

    /// The token by which the session may be resumed, if either side has given one. It can be only
    /// if [`Features::RESUME`] has been negotiated too.
    pub fn token(&self) -> Option<Token> {
        let token = match (self.framing.ours.token, self.framing.agreement.trailers) {
            (_, Trailers::None) => 0,
            (0, Trailers::Heard(theirs)) => theirs.token,
            (ours, _) => ours,
        };
        (token != 0 && self.framing.ours.features.has(Features::RESUME)).then_some(Token(token))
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

    /// Queues one of our messages for [`Channel::post_queued`]. Its deadline runs from now.
    pub fn submit(&mut self, mut tx: Q::Node, clock: Clock) {
        tx.state_mut().begin(clock);
        self.queued = true;
        match tx.state().role {
            Role::Immediate => self.credited.push(tx),
            _ => self.unreserved.push(tx),
        }
    }

    /// Answers a message for which [`Channel::receive`] returned `token`. If the token has no slot
    /// to put an accepted message in, returns that message.
    #[inline(always)]
    pub fn answer(
        &mut self,
        token: RxToken,
        answer: Answer<Q::Node>,
        clock: Clock,
    ) -> Option<Q::Node> {
        if token.is_lnets() {
            self.timing.released(clock.now);
        }
        let slot = token
            .needs_reply()
            .then(|| token.slot.slot(&mut self.slots));
        let Some(slot) = slot.flatten() else {
            self.broken.note(self.credits.owe());
            return match answer {
                Answer::Accept(tx, _) => Some(tx),
                Answer::Decline(_) => None,
            };
        };
        (slot.stage, slot.status) = match answer {
            Answer::Decline(result) => (Stage::SendDone, result.map_or_else(Errno::status, |()| 0)),
            Answer::Accept(mut tx, len) => {
                let state = tx.state_mut();
                (state.role, state.len, state.outcome) = (slot.role, len, Ok(len));
                state.deadline = clock.deadline();
                if slot.role != Role::PutSource {
                    state.began = clock.now;
                }
                slot.tx = Some(tx);
                match slot.role {
                    Role::PutSink => (Stage::SendAck, 0),
                    _ => (Stage::Write, len as i32),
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
        self.queued = true;
        match slot.stage {
            Stage::Write => self.bulk.push(&mut self.slots, token.slot),
            _ => self.control.push(&mut self.slots, token.slot),
        }
        None
    }

    /// The message of the transfer that `cookie` names.
    pub fn tx_mut(&mut self, cookie: Cookie) -> Option<&mut Q::Value> {
        slots::named(&mut self.slots, cookie)?.1.tx.as_deref_mut()
    }

    /// Calls `visit` with every message that may have a key: those of the bulk transfers whose
    /// requests have been posted or accepted.
    pub fn for_each_bulk(&mut self, visit: impl FnMut(&mut Q::Value)) {
        let slots = self.slots.iter_mut();
        slots.filter_map(|it| it.tx.as_deref_mut()).for_each(visit);
    }

    /// Whether `wanted` holds for any message that has yet to end.
    pub fn any(&self, mut wanted: impl FnMut(&Q::Value) -> bool) -> bool {
        let queues = [&self.posted, &self.credited, &self.unreserved];
        self.slots
            .iter()
            .any(|slot| slot.tx.as_deref().is_some_and(&mut wanted))
            || queues.iter().any(|queue| queue.iter().any(&mut wanted))
    }

    pub fn has_finished(&self) -> bool {
        !self.finished.is_empty()
    }

    /// Takes the transfers that have ended, oldest first. Each has its [`TxState::outcome`].
    pub fn take_finished(&mut self) -> Q {
        core::mem::take(&mut self.finished)
    }

    /// Takes the first free slot for a transfer that is counted in `ours` or `theirs`.
    fn occupy(&mut self, role: Role, stage: Stage) -> Option<(Index, &mut Slot<Q::Node>)> {
        let index = self.free.head;
        let Some(slot) = index.slot(&mut self.slots) else {
            self.broken.note(Err(Invariant::Slots));
            return None;
        };
        self.free.pop(slot);
        (slot.role, slot.stage, slot.serial) = (role, stage, self.serial);
        self.serial = self.serial.wrapping_add(1);
        Some((index, slot))
    }

    /// Moves a bulk transfer to its next stage, if it was waiting only for completions and all have
    /// come.
    fn advance(&mut self, index: Index) {
        let Some(slot) = index.slot(&mut self.slots).filter(|slot| slot.posted == 0) else {
            return;
        };
        let queue;
        (slot.stage, queue) = match slot.stage {
            Stage::Writing => (Stage::Write, &mut self.bulk),
            Stage::Fetched => (Stage::SendDone, &mut self.control),
            Stage::Filled => (Stage::Invalidate, &mut self.control),
            Stage::AwaitCompletions | Stage::SentDone => {
                if let Some(tx) = slot.tx.take() {
                    // Return the PUT_REQ's credit. It was held until now so that credits also bound
                    // the slots in use.
                    if slot.role == Role::PutSink {
                        self.broken.note(self.credits.owe());
                    }
                    self.finished.push(tx);
                }
                let count = match slot.role.is_ours() {
                    true => &mut self.ours,
                    false => &mut self.theirs,
                };
                self.broken.note(Invariant::Slots.decrement(count));
                slot.stage = Stage::Free;
                return self.free.push_front(slot, index);
            }
            _ => return,
        };
        queue.push(&mut self.slots, index);
        self.queued = true;
    }
}
