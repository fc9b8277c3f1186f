// SPDX-License-Identifier: GPL-2.0

//! Handling the peer's messages, and detecting those that violate the protocol.

use super::slots::{self, Index, Slot, Stage};
use super::{Channel, Role, RxToken, Tx};
use crate::base::errno::Errno;
use crate::base::fifo::Fifo;
use crate::base::time::Instant;
use crate::proto::credits::CreditViolation;
use crate::proto::outcome::{Failure, Health};
use crate::proto::wire::{
    Body, Cookie, Ending, Features, Malformed, Message, Outline, Signal, Type,
};
use core::fmt;
use core::ops::DerefMut;

/// What the caller must do with a message.
#[derive(Debug)]
pub enum Received<T> {
    /// Repost the receive buffer before the next [`Channel::post_queued`].
    Handled,
    /// Give the message to LNet, then pass LNet's decision to [`Channel::answer`].
    Request(RxToken),
    /// A PUT_ACK. Map this source for writing to the peer's sink, then pass it to
    /// [`Channel::answer`].
    Acked(RxToken, T),
    /// The peer is closing the connection, for this cause.
    Goodbye(u32),
}

/// A protocol violation by the peer. It closes the connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Violation {
    Malformed(Malformed),
    /// The message's NIDs or incarnations are not this connection's.
    Misaddressed,
    Credits(CreditViolation),
    Unexpected(Type),
    Cookie(Type, Cookie),
    Count {
        kind: Type,
        count: u32,
        sink: u32,
    },
    TooManyRequests,
    /// The peer has filled far more buffers of a shared receive queue than its credits allow.
    Overrun,
    /// The peer has used this feature, which was not negotiated.
    NotAgreed(Features),
    TooLarge {
        size: u32,
        limit: u32,
    },
    Sequence {
        expected: u64,
        number: u64,
    },
    Unnumbered,
    /// In resuming, the peer claims more messages than were sent, or more credits than exist.
    Position,
}

impl fmt::Display for Violation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Malformed(why) => why.fmt(f),
            Self::Misaddressed => f.write_str("stale message: wrong NID or incarnation"),
            Self::Credits(CreditViolation::Overspent) => {
                f.write_str("message sent without a credit")
            }
            Self::Credits(CreditViolation::Overpaid {
                held,
                returned,
                depth,
            }) => {
                write!(
                    f,
                    "{returned} credits returned while we hold {held} of {depth}"
                )
            }
            Self::Unexpected(kind) => write!(f, "unexpected {}", kind.name()),
            Self::Cookie(kind, cookie) => {
                write!(
                    f,
                    "{} with cookie {:#x}, which awaits none",
                    kind.name(),
                    cookie.0
                )
            }
            Self::Count { kind, count, sink } => {
                write!(
                    f,
                    "{} counts {count} bytes for a sink of {sink}",
                    kind.name()
                )
            }
            Self::TooManyRequests => f.write_str("more requests outstanding than the queue depth"),
            Self::Overrun => f.write_str("more messages in flight than the queue depth allows"),
            Self::NotAgreed(features) => write!(f, "use of {features}, which was not agreed"),
            Self::TooLarge { size, limit } => {
                write!(f, "message of {size} bytes, where {limit} were agreed")
            }
            Self::Sequence { expected, number } => {
                write!(f, "message number {number} came, but {expected} was next")
            }
            Self::Unnumbered => f.write_str("message without its number"),
            Self::Position => f.write_str("impossible count of messages or credits in resuming"),
        }
    }
}

impl<S: DerefMut<Target = [Slot<Q::Node>]>, Q: Fifo<Value: Tx>> Channel<S, Q> {
    /// Processes one received message. After an error the caller may only call [`Channel::abort`].
    #[inline(always)]
    pub fn receive(
        &mut self,
        message: &Message<'_>,
        now: Instant,
    ) -> Result<Received<Q::Node>, Violation> {
        self.framing.receive(message)?;
        let kind = message.body.kind();
        let credited = match kind {
            Type::Immediate | Type::PutReq | Type::GetReq | Type::PullReq => true,
            Type::Noop => self.credits.noop_is_credited(),
            _ => false,
        };
        self.credits
            .received(message.credits, credited)
            .map_err(Violation::Credits)?;
        if message.body.header().is_some() {
            self.timing.given_to_lnet(now);
        }

        match message.body {
            Body::ConnReq(_) | Body::ConnAck(..) => Err(Violation::Unexpected(kind)),
            Body::Signal(Signal::EchoReq { stamp }) => {
                self.handle_echo_request(stamp);
                Ok(Received::Handled)
            }
            Body::Signal(Signal::EchoRep {
                stamp,
                held_micros,
                late,
            }) => self
                .handle_echo_reply(stamp, held_micros, late, now)
                .map(|()| Received::Handled),
            Body::Signal(Signal::Goodbye(cause)) => Ok(Received::Goodbye(cause)),
            Body::Noop(_) => {
                if credited {
                    self.broken.note(self.credits.owe());
                }
                Ok(Received::Handled)
            }
            Body::Immediate { payload, .. } => {
                let len = payload.len().saturating_add(message.spill as usize);
                let len = len.try_into().unwrap_or(u16::MAX);
                Ok(Received::Request(RxToken {
                    slot: Index::NONE,
                    outline: Outline::Immediate { len },
                }))
            }
            Body::PutReq { cookie, .. } => self.admit(Role::PutSink, cookie, Outline::PutReq),
            Body::GetReq { cookie, .. } => {
                self.admit(Role::GetSource, cookie, Outline::GetReq(message.order))
            }
            Body::PullReq { cookie, .. } => {
                self.admit(Role::PullSink, cookie, Outline::PullReq(message.order))
            }
            Body::PutAck { source, cookie, .. } => {
                let (index, slot) = self.awaiting(Role::PutSource, kind, source, now)?;
                let tx = slot.tx.take().ok_or(Violation::Cookie(kind, source))?;
                slot.stage = Stage::WithLnet;
                slot.peer_cookie = cookie;
                let token = RxToken {
                    slot: index,
                    outline: Outline::PutAck(message.order),
                };
                Ok(Received::Acked(token, tx))
            }
            Body::End {
                kind: ending,
                cookie,
                status,
            } => self.end(ending, kind, cookie, status, now),
        }
    }

    fn admit(
        &mut self,
        role: Role,
        cookie: Cookie,
        outline: Outline,
    ) -> Result<Received<Q::Node>, Violation> {
        if usize::from(self.theirs.wrapping_add(self.limits.requests)) >= self.slots.len() {
            return Err(Violation::TooManyRequests);
        }
        self.theirs = self.theirs.wrapping_add(1);
        let (index, slot) = self
            .occupy(role, Stage::WithLnet)
            .ok_or(Violation::TooManyRequests)?;
        slot.peer_cookie = cookie;
        Ok(Received::Request(RxToken {
            slot: index,
            outline,
        }))
    }

    fn awaiting(
        &mut self,
        role: Role,
        kind: Type,
        cookie: Cookie,
        now: Instant,
    ) -> Result<(Index, &mut Slot<Q::Node>), Violation> {
        slots::named(&mut self.slots, cookie)
            .filter(|(_, slot)| slot.role == role && slot.stage == Stage::Awaiting)
            .inspect(|(index, _)| self.timing.answered(*index, now))
            .ok_or(Violation::Cookie(kind, cookie))
    }

    fn end(
        &mut self,
        ending: Ending,
        kind: Type,
        cookie: Cookie,
        status: i32,
        now: Instant,
    ) -> Result<Received<Q::Node>, Violation> {
        let role = match ending {
            Ending::PutNak => Role::PutSource,
            Ending::PutDone => Role::PutSink,
            Ending::GetDone => Role::GetSink,
            Ending::PullDone => Role::PullSource,
        };
        let short_is_safe = self.framing.negotiated.has(Features::SHORT_GET);
        let (index, slot) = self.awaiting(role, kind, cookie, now)?;
        let state = slot
            .tx
            .as_mut()
            .ok_or(Violation::Cookie(kind, cookie))?
            .state_mut();
        let sink = state.len;
        state.outcome = match (ending, Errno::check(status)) {
            (_, Err(errno)) => Err(Failure(errno, Health::RemoteError)),
            (Ending::PutNak, Ok(_)) => Ok(0),
            (_, Ok(count)) if count == sink => Ok(count),
            (Ending::PullDone, Ok(count)) if count < sink => Ok(count),
            (Ending::GetDone, Ok(0)) => Ok(0),
            (Ending::GetDone, Ok(count)) if count < sink && short_is_safe => Ok(count),
            // The C driver reports a short reply's length, but does not write it.
            (Ending::GetDone, Ok(count)) if count < sink => Err(Failure::blameless(Errno::EIO)),
            (_, Ok(count)) => return Err(Violation::Count { kind, count, sink }),
        };
        slot.stage = if role.is_target() {
            Stage::Filled
        } else {
            Stage::AwaitCompletions
        };
        if role.is_ours() {
            self.broken.note(self.credits.unreserve());
        }
        self.advance(index);
        Ok(Received::Handled)
    }
}
