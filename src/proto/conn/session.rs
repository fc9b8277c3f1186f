// SPDX-License-Identifier: GPL-2.0

//! The session of an established connection: its channel, and the check for a silent peer.

use super::liveness::{Echo, EchoTimeout, Liveness, TickResult};
use crate::base::errno::Errno;
use crate::base::fifo::Fifo;
use crate::base::queues::Fault;
use crate::base::time::{Duration, Instant};
use crate::proto::channel::{
    Answer, Channel, Clock, Limits, Op, Pending, Received, RxToken, Slot, Stall, Tag, Transmit, Tx,
    Wait,
};
use crate::proto::handshake::Agreement;
use crate::proto::outcome::Failure;
use crate::proto::reason::Reason;
use crate::proto::wire::{Cookie, Features, Message, Trailer};
use core::ops::DerefMut;

/// The failure for our answer to a peer's request, if the connection has closed meanwhile.
pub const TOO_LATE: Failure = Failure::blameless(Errno::ECONNABORTED);

/// This side's settings for a connection.
#[derive(Clone, Copy, Debug)]
pub struct Local {
    pub limits: Limits,
    pub trailer: Trailer,
    pub iwarp: bool,
}

/// An error from any of its methods is a reason to close the connection.
pub struct Session<S, Q> {
    pub(super) channel: Channel<S, Q>,
    iwarp: bool,
    /// The peer has disconnected, but the messages that it sent before have yet to be processed.
    draining: bool,
    /// Nothing may be sent until the peer's first message has come.
    awaits_first_message: bool,
    /// A message that was processed after the close has violated the protocol, or the session
    /// could not be resumed. Later messages are dropped.
    pub(super) violated: bool,
    last_alive: Instant,
    liveness: Liveness,
}

impl<S, Q> Session<S, Q> {
    pub fn channel(&self) -> &Channel<S, Q> {
        &self.channel
    }

    /// When the connection last had a completion.
    pub fn last_alive(&self) -> Instant {
        self.last_alive
    }

    /// Records that the connection has had a completion.
    pub fn handle_activity(&mut self, now: Instant) {
        (self.last_alive, self.awaits_first_message) = (now, false);
    }

    /// Whether the peer has disconnected, so that [`Session::handle_empty`] ends the connection.
    pub fn is_draining(&self) -> bool {
        self.draining
    }

    /// Called when the CQ is empty and all completions have been processed. Fails if the peer has
    /// disconnected.
    pub fn handle_empty(&self) -> Result<(), Reason> {
        if self.draining {
            return Err(Reason::PeerClosed);
        }
        Ok(())
    }

    pub fn handle_failure(&self, fault: Fault) -> Reason {
        // On iWARP the peer's disconnect flushes our queues before it is reported.
        Reason::of_fault(fault, self.draining || self.iwarp)
    }

    /// How long the peer has been found silent, with work outstanding.
    pub fn silence(&self) -> Duration {
        self.liveness.silence()
    }

    /// Whether work has begun since the last call, so that [`Session::handle_tick`] must be called
    /// within [`EchoTimeout::tick`].
    pub fn take_wakeup(&mut self) -> bool {
        self.liveness.take_wakeup()
    }

    pub(super) fn drain(&mut self) {
        self.draining = true;
    }
}

impl<S: DerefMut<Target = [Slot<Q::Node>]>, Q: Fifo<Value: Tx>> Session<S, Q> {
    pub(super) fn new(agreement: Agreement, local: Local, slots: S, now: Instant) -> Self {
        let channel = Channel::new(agreement, local.limits, slots, local.trailer, now);
        Self {
            iwarp: local.iwarp,
            draining: false,
            // On iWARP the connecting side must send first: data that closely follows the accept
            // makes its attempt fail. We can wait only for a peer that is known to send a first
            // NOOP, with its trailer.
            awaits_first_message: local.iwarp && channel.awaits_trailer(),
            violated: false,
            last_alive: now,
            liveness: Liveness::default(),
            channel,
        }
    }

    /// Starts a rewound session on its new connection.
    ///
    /// The accepting side cannot tell whether the other has taken up the connection or has just
    /// given it up. In that case its adapter would acknowledge messages that nothing processes. So
    /// the side that has `dialled` sends first, and the other waits for that.
    pub(super) fn restart(&mut self, dialled: bool, now: Instant) {
        (self.draining, self.awaits_first_message) = (false, !dialled);
        (self.last_alive, self.liveness) = (now, Liveness::default());
        if dialled {
            self.probe();
        }
        if self.channel.is_busy() {
            self.watch(false, now);
        }
    }

    /// Whether the session can go on over another connection, if this one breaks.
    pub fn is_resumable(&self) -> bool {
        self.channel.negotiated().has(Features::RESUME)
    }

    /// Whether the peer's adapter has acknowledged every echo, so that only its kernel can be
    /// silent.
    pub fn is_acknowledged(&self) -> bool {
        !self.channel.has_noop_in_flight()
    }

    /// Queues a NOOP, which is dropped if another message is posted first.
    pub fn probe(&mut self) {
        self.channel.probe();
    }

    /// Queues an ECHO_REQ. Returns `false` instead if the peer answers none, or has yet to answer
    /// the last.
    pub fn ask_echo(&mut self) -> bool {
        let may = self.channel.negotiated().has(Features::ECHO) && !self.channel.awaits_echo();
        may.then(|| self.channel.ask_echo()).is_some()
    }

    /// Starts the check for a silent peer if echoes were negotiated, or may yet be because the
    /// peer's trailer has not arrived.
    fn watch(&mut self, expects: bool, now: Instant) {
        if self.channel.negotiated().has(Features::ECHO) || self.channel.awaits_trailer() {
            self.liveness.work(expects, now);
        }
    }

    /// Takes one of our messages, whose deadline runs from now, and posts it at once if it can.
    /// Otherwise [`Session::has_queued`] is now true.
    #[inline(always)]
    pub fn send(&mut self, wire: &mut impl Transmit<Q::Value>, tx: Q::Node, clock: Clock) {
        self.watch(true, clock.now);
        let sent = match self.awaits_first_message {
            true => Err(tx),
            false => self.channel.send_at_once(wire, tx, clock),
        };
        if let Err(tx) = sent {
            self.channel.submit(tx, clock);
        }
    }

    /// Whether to call [`Session::post_queued`]. Ask this after every other event.
    #[inline(always)]
    pub fn has_queued(&self) -> bool {
        self.channel.has_queued()
    }

    /// Posts everything that credits and the send queue allow.
    pub fn post_queued(
        &mut self,
        wire: &mut impl Transmit<Q::Value>,
        clock: Clock,
    ) -> Result<Option<Stall>, Reason> {
        if self.awaits_first_message {
            return Ok(None);
        }
        self.channel
            .post_queued(wire, clock)
            .map_err(Reason::Broken)
    }

    /// See [`Channel::completed`].
    #[inline(always)]
    pub fn handle_sent(&mut self, tag: Tag, clock: Clock, restore: impl FnOnce(&mut Q::Value)) {
        if tag.op != Op::Noop {
            self.liveness.progress();
        }
        self.channel.completed(tag, clock, restore);
    }

    /// Processes one received message. A GOODBYE is returned as a reason to close, never as
    /// [`Received::Goodbye`].
    #[inline(always)]
    pub fn handle_message(
        &mut self,
        message: &Message<'_>,
        now: Instant,
    ) -> Result<Received<Q::Node>, Reason> {
        self.liveness.heard();
        match self.channel.receive(message, now) {
            Ok(Received::Goodbye(cause)) => Err(Reason::Goodbye(cause)),
            received => received.map_err(Reason::Protocol),
        }
    }

    /// Posts a GOODBYE with the reason for closing, if possible. Returns whether it was posted.
    pub fn send_goodbye(
        &mut self,
        wire: &mut impl Transmit<Q::Value>,
        reason: Reason,
        clock: Clock,
    ) -> bool {
        let cause = reason.cause_index() as u32;
        reason.is_deliberate() && !self.draining && self.channel.send_goodbye(wire, cause, clock)
    }

    /// Checks for a silent peer: queues an ECHO_REQ, or fails if the silence has lasted too long.
    /// Returns when to call again, if work is outstanding.
    ///
    /// `listening` says whether all that the peer has sent would have been seen by now.
    pub fn handle_tick(
        &mut self,
        timeout: EchoTimeout,
        listening: impl FnOnce() -> bool,
        now: Instant,
    ) -> Result<Option<Instant>, Reason> {
        if self.liveness.next_tick(timeout).is_some_and(|at| at <= now) {
            let busy = self.channel.is_busy();
            let echo = Echo {
                asked: self.channel.last_asked(),
                unanswered: self.channel.awaits_echo(),
            };
            match self.liveness.tick(timeout, busy, echo, listening, now) {
                // The peer turned out not to support echoes, so stop checking.
                _ if !self.channel.negotiated().has(Features::ECHO) => {
                    self.liveness = Liveness::default()
                }
                TickResult::Nothing => {}
                TickResult::Ask => self.channel.ask_echo(),
                TickResult::Silent(waited) => {
                    return Err(Reason::Silent {
                        waited,
                        acknowledged: self.is_acknowledged(),
                    });
                }
            }
        }
        Ok(self.liveness.next_tick(timeout))
    }

    /// See [`Channel::answer`]. If the token has no slot for an accepted message, returns that
    /// message and the failure to end it with.
    #[inline(always)]
    pub fn answer(
        &mut self,
        token: RxToken,
        answer: Answer<Q::Node>,
        clock: Clock,
    ) -> Option<(Q::Node, Failure)> {
        if token.needs_reply() {
            self.watch(false, clock.now);
        }
        let unused = self.channel.answer(token, answer, clock)?;
        Some((unused, Failure::blameless(Errno::EPROTO)))
    }

    /// See [`Channel::tx_mut`].
    pub fn tx_mut(&mut self, cookie: Cookie) -> Option<&mut Q::Value> {
        self.channel.tx_mut(cookie)
    }

    /// See [`Channel::take_finished`].
    pub fn take_finished(&mut self) -> Q {
        self.channel.take_finished()
    }

    pub(super) fn handle_timeout(
        &mut self,
        clock: Clock,
        keepalive: Option<Duration>,
    ) -> Result<Instant, Reason> {
        // While we wait for the peer's first message we cannot send a keepalive, so that wait needs
        // its own deadline in case the peer vanishes.
        let first_message = self.awaits_first_message.then(|| Pending {
            role: None,
            wait: Wait::Answer,
            began: self.last_alive,
            deadline: self.last_alive.after(clock.timeout),
        });
        let urgent = [self.channel.most_urgent(), first_message]
            .into_iter()
            .flatten();
        // Anything that starts later has a deadline after this time, so a send never has to reset
        // the timer.
        let mut next = clock.now.after(clock.timeout);
        if let Some(Pending {
            role,
            wait,
            began,
            deadline,
        }) = urgent.min_by_key(|pending| pending.deadline)
        {
            if deadline <= clock.now {
                let waited = clock.now.since(began);
                return Err(Reason::TimedOut { role, wait, waited });
            }
            next = next.min(deadline);
        }
        Ok(keepalive.map_or(next, |idle| {
            next.min(self.channel.keep_alive(idle, clock.now))
        }))
    }
}
