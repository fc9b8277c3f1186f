// SPDX-License-Identifier: GPL-2.0

//! The messages that carry no transfer: the greeting, echoes, the goodbye and plain NOOPs. No more
//! than two of them are ever uncompleted.

use super::post::Progress;
use super::{Channel, Clock, Outgoing, Slot, Tag, Transmit, Violation};
use crate::base::queues::PostError::Full;
use crate::base::time::{Duration, Instant};
use crate::proto::wire::{Features, Signal, Type};
use core::ops::DerefMut;

/// An echo's stamp is the time that it left.
#[derive(Default)]
pub(super) struct Signals {
    echo_due: bool,
    /// The peer's latest stamp, if that has no answer yet. An answer to it stands for all before.
    to_answer: Option<u64>,
    /// Our latest stamp, and the latest that came back.
    asked: Instant,
    answered: Instant,
}

impl<T, S: DerefMut<Target = [Slot<T>]>> Channel<S> {
    /// Makes an ECHO_REQ due, if the terms have echoes.
    pub fn ask_echo(&mut self) {
        self.signals.echo_due = self.framing.negotiated.has(Features::ECHO);
    }

    /// When the latest ECHO_REQ left.
    pub fn last_asked(&self) -> Instant {
        self.signals.asked
    }

    /// Whether the latest ECHO_REQ may still be taking up one of the peer's buffers.
    pub fn awaits_echo(&self) -> bool {
        self.signals.asked > self.signals.answered
    }

    /// Posts a GOODBYE, if the terms have one and there is room at once, and says whether it did.
    /// Nothing may be posted afterwards.
    pub fn send_goodbye(&mut self, wire: &mut impl Transmit<T>, cause: u32, clock: Clock) -> bool {
        let goodbye = Outgoing::Signal(Signal::Goodbye(cause));
        self.framing.negotiated.has(Features::GOODBYE)
            && self.framing.trailer_to_send().is_none()
            && self.check().is_ok()
            && self.send_as_noop(wire, goodbye, clock).is_ok()
    }

    pub(super) fn post_echo(&mut self, wire: &mut impl Transmit<T>, clock: Clock) -> Progress {
        if let Some(stamp) = self.signals.to_answer {
            let held = self.timing.held(clock.now).0 / 1_000;
            let held_micros = held.try_into().unwrap_or(u32::MAX);
            let late = self.timing.latency().late;
            let reply = Signal::EchoRep {
                stamp,
                held_micros,
                late,
            };
            self.send_as_noop(wire, Outgoing::Signal(reply), clock)?;
            self.timing.reported(clock.now);
            self.signals.to_answer = None;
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

    pub(super) fn post_noop(&mut self, wire: &mut impl Transmit<T>, clock: Clock) -> Progress {
        // A message that waits only for room in the send queue will carry the credits soon.
        let will_piggyback = self.control.head.is_some()
            || (self.credited.head.is_some() && self.credits.may_spend());
        if will_piggyback || !(self.keepalive_due || self.credits.is_return_due()) {
            return Err(Full);
        }
        self.send_as_noop(wire, Outgoing::Noop(None), clock)
    }

    pub(super) fn send_as_noop(
        &mut self,
        wire: &mut impl Transmit<T>,
        what: Outgoing,
        clock: Clock,
    ) -> Progress {
        if !self.credits.noop_due(true, self.noops) {
            return Err(Full);
        }
        let envelope = self.framing.envelope(self.credits.to_return());
        wire.send(Tag::NOOP, envelope, what, None)?;
        self.sent(self.credits.noop_is_credited(), clock.now);
        if self.noops == 0 {
            self.noop_wait = (clock.now, clock.now.after(clock.timeout));
        }
        self.noops = self.noops.saturating_add(1);
        Ok(())
    }

    pub(super) fn handle_echo_request(&mut self, stamp: u64) {
        self.signals.to_answer = Some(stamp);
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
