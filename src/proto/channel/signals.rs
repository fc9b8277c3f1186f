// SPDX-License-Identifier: GPL-2.0

//! The messages that belong to no transfer: NOOPs, with or without our trailer, echoes and GOODBYE.
//! At most two of them are ever posted and not yet completed.

use super::post::Progress;
use super::{Channel, Clock, Index, Op, Outgoing, Slot, Tag, Transmit, Tx, Violation};
use crate::base::fifo::Fifo;
use crate::base::queues::PostError::Full;
use crate::base::time::{Duration, Instant};
use crate::proto::wire::{Features, Signal, Type};
use core::ops::DerefMut;

/// The signals that are due, and the state of echoes. The stamp in an ECHO_REQ is the time at which
/// it was posted.
#[derive(Default)]
pub(super) struct Signals {
    pub(super) keepalive_due: bool,
    echo_due: bool,
    reply_due: bool,
    /// The stamp of the peer's latest ECHO_REQ. Our answer to it also covers all earlier ones.
    to_answer: u64,
    /// The stamp of our latest ECHO_REQ, and of the latest that the peer has answered.
    asked: Instant,
    answered: Instant,
}

impl Signals {
    /// Forgets the echoes that were under way on a connection that has broken. The peer does too.
    pub(super) fn restart(&mut self) {
        (self.reply_due, self.answered) = (false, self.asked);
    }

    pub(super) fn is_due(&self) -> bool {
        self.keepalive_due | self.echo_due | self.reply_due
    }
}

impl<S: DerefMut<Target = [Slot<Q::Node>]>, Q: Fifo<Value: Tx>> Channel<S, Q> {
    /// Queues an ECHO_REQ, if echoes were negotiated.
    pub fn ask_echo(&mut self) {
        self.signals.echo_due = self.framing.negotiated.has(Features::ECHO);
        self.queued = true;
    }

    /// When the latest ECHO_REQ was posted.
    pub fn last_asked(&self) -> Instant {
        self.signals.asked
    }

    /// Whether the latest ECHO_REQ is unanswered, and so may still occupy one of the peer's receive
    /// buffers.
    pub fn awaits_echo(&self) -> bool {
        self.signals.asked > self.signals.answered
    }

    /// Posts a GOODBYE, if that was negotiated and can be posted at once. Returns whether it was
    /// posted. Nothing may be posted afterwards.
    pub fn send_goodbye(
        &mut self,
        wire: &mut impl Transmit<Q::Value>,
        cause: u32,
        clock: Clock,
    ) -> bool {
        let goodbye = Outgoing::Signal(Signal::Goodbye(cause));
        self.framing.negotiated.has(Features::GOODBYE)
            && self.framing.trailer_to_send().is_none()
            && self.check().is_ok()
            && self.send_as_noop(wire, goodbye, clock).is_ok()
    }

    pub(super) fn post_echo(
        &mut self,
        wire: &mut impl Transmit<Q::Value>,
        clock: Clock,
    ) -> Progress {
        if self.signals.reply_due {
            let held = self.timing.held(clock.now).0 / 1_000;
            let held_micros = held.try_into().unwrap_or(u32::MAX);
            let late = self.timing.latency().late;
            let reply = Signal::EchoRep {
                stamp: self.signals.to_answer,
                held_micros,
                late,
            };
            self.send_as_noop(wire, Outgoing::Signal(reply), clock)?;
            self.timing.reported(clock.now);
            self.signals.reply_due = false;
            return Ok(());
        }
        if !self.signals.echo_due {
            return Err(Full);
        }
        let asked = clock.now.max(self.signals.asked.after(Duration(1)));
        let request = Signal::EchoReq { stamp: asked.0 };
        self.send_as_noop(wire, Outgoing::Signal(request), clock)?;
        (self.signals.asked, self.signals.echo_due) = (asked, false);
        Ok(())
    }

    pub(super) fn post_noop(
        &mut self,
        wire: &mut impl Transmit<Q::Value>,
        clock: Clock,
    ) -> Progress {
        // No NOOP is needed if another message is waiting only for room in the send queue, since
        // that will soon return the credits.
        let will_piggyback =
            !self.control.is_empty() || (!self.credited.is_empty() && self.credits.may_spend());
        if will_piggyback || !(self.signals.keepalive_due || self.credits.is_return_due()) {
            return Err(Full);
        }
        self.send_as_noop(wire, Outgoing::Noop(None), clock)
    }

    #[inline(never)]
    pub(super) fn send_as_noop(
        &mut self,
        wire: &mut impl Transmit<Q::Value>,
        what: Outgoing,
        clock: Clock,
    ) -> Progress {
        if !self.credits.noop_due(true, self.noops) {
            return Err(Full);
        }
        let envelope = self.framing.envelope(self.credits.to_return());
        let (slot, op) = (Index::NONE, Op::Noop);
        wire.send(Tag { slot, op }, envelope, what, None)?;
        self.sent(self.credits.noop_is_credited(), clock.now);
        self.sent_bare(clock);
        self.noops = self.noops.wrapping_add(1);
        Ok(())
    }

    pub(super) fn handle_echo_request(&mut self, stamp: u64) {
        (self.signals.to_answer, self.signals.reply_due) = (stamp, true);
        self.queued = true;
    }

    pub(super) fn handle_echo_reply(
        &mut self,
        stamp: u64,
        held_micros: u32,
        late: u16,
        now: Instant,
    ) -> Result<(), Violation> {
        let stamp = Instant(stamp);
        if stamp <= self.signals.answered || stamp > self.signals.asked {
            return Err(Violation::Unexpected(Type::EchoRep));
        }
        self.signals.answered = stamp;
        self.timing
            .echoed(now.since(stamp), Duration::micros(held_micros.into()), late);
        Ok(())
    }
}
