// SPDX-License-Identifier: GPL-2.0

//! An established connection: when its channel may speak, what waits for it, and how that ends.

use super::liveness::{Echo, EchoTimeout, Liveness, TickResult};
use crate::base::errno::Errno;
use crate::base::fifo::Fifo;
use crate::base::queues::Fault;
use crate::base::time::{Duration, Instant};
use crate::proto::channel::{
    Answer, Channel, Clock, Finished, Limits, Pending, Received, Request, RxToken, Slot, Stall,
    Tag, Transmit, Wait,
};
use crate::proto::handshake::Agreement;
use crate::proto::outcome::Failure;
use crate::proto::reason::Reason;
use crate::proto::wire::{Cookie, Features, Message, Trailer};
use core::ops::DerefMut;

/// How the answer to a peer's message ends if its connection has closed meanwhile.
pub const TOO_LATE: Failure = Failure::blameless(Errno::ECONNABORTED);

/// A message to send.
pub trait Tx {
    /// How it travels, and its length, once a connection is chosen.
    fn request(&self) -> (Request, u32);

    /// When it began to wait for a connection, or for a place on one.
    fn queued(&self) -> Instant;

    fn set_queued(&mut self, now: Instant);
}

/// What this side brings to a connection.
#[derive(Clone, Copy, Debug)]
pub struct Local {
    pub limits: Limits,
    pub trailer: Trailer,
    pub iwarp: bool,
}

/// An error from any of its methods is a reason to close the connection.
pub struct Session<S, Q> {
    pub(super) channel: Channel<S>,
    /// Messages beyond the channel's share of requests. LNet's own limit makes them rare.
    pub(super) backlog: Q,
    iwarp: bool,
    /// The peer has disconnected; what it sent before is still to be handled.
    draining: bool,
    /// Nothing may be sent until the peer's first message has come.
    awaits_first_message: bool,
    /// A message that came too late for the connection has broken the protocol.
    pub(super) violated: bool,
    last_alive: Instant,
    liveness: Liveness,
}

impl<S, Q> Session<S, Q> {
    pub fn channel(&self) -> &Channel<S> {
        &self.channel
    }

    pub fn backlog(&self) -> &Q {
        &self.backlog
    }

    /// When it last had a completion.
    pub fn last_alive(&self) -> Instant {
        self.last_alive
    }

    /// The completion queue has given something.
    pub fn handle_activity(&mut self, now: Instant) {
        (self.last_alive, self.awaits_first_message) = (now, false);
    }

    /// Whether the peer has disconnected, so that [`Session::handle_empty`] ends the connection.
    pub fn is_draining(&self) -> bool {
        self.draining
    }

    /// The completion queue is empty, and all that it gave has been handled.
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

    /// Whether work has begun that needs [`Session::handle_tick`] within [`EchoTimeout::tick`].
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
            backlog: Q::default(),
            iwarp: local.iwarp,
            draining: false,
            // On iWARP the dialler must speak first: data on the heels of the acceptance ends the
            // attempt. Only a dialler that greets can be waited for.
            awaits_first_message: local.iwarp && channel.awaits_trailer(),
            violated: false,
            last_alive: now,
            liveness: Liveness::default(),
            channel,
        }
    }

    /// Whether the peer's adapter has acknowledged every echo, so that only its kernel can be silent.
    pub fn is_acknowledged(&self) -> bool {
        !self.channel.has_noop_in_flight()
    }

    /// Makes a NOOP due, unless something else leaves first.
    pub fn probe(&mut self) {
        self.channel.probe();
    }

    /// An acceptor's terms may be yet to come, so it watches from the start.
    fn watch(&mut self, expects: bool, now: Instant) {
        if self.channel.negotiated().has(Features::ECHO) || self.channel.awaits_trailer() {
            self.liveness.work(expects, now);
        }
    }

    /// Queues a message for [`Session::post_queued`]. Its deadline runs from now.
    pub fn submit(&mut self, mut tx: Q::Node, now: Instant) {
        tx.set_queued(now);
        self.watch(true, now);
        self.backlog.push(tx);
    }

    /// Posts all that can leave. Every other event should be followed by this.
    pub fn post_queued(
        &mut self,
        wire: &mut impl Transmit<Q::Node>,
        clock: Clock,
    ) -> Result<Option<Stall>, Reason> {
        while let Some(tx) = self.backlog.pop() {
            let ((request, len), now) = (tx.request(), tx.queued());
            if let Err(tx) = self
                .channel
                .submit(request, tx, len, Clock { now, ..clock })
            {
                self.backlog.push_front(tx);
                break;
            }
        }
        if self.awaits_first_message {
            return Ok(None);
        }
        self.channel
            .post_queued(wire, clock)
            .map_err(Reason::Broken)
    }

    /// See [`Channel::completed`].
    pub fn handle_sent(&mut self, tag: Tag, clock: Clock) -> Option<&mut Q::Node> {
        if !tag.is_noop() {
            self.liveness.progress();
        }
        self.channel.completed(tag, clock)
    }

    /// Never gives [`Received::Goodbye`], which is a reason to close.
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

    /// Tells the peer why the connection is about to close, if it can, and says whether it has.
    pub fn send_goodbye(
        &mut self,
        wire: &mut impl Transmit<Q::Node>,
        reason: Reason,
        clock: Clock,
    ) -> bool {
        let cause = reason.cause_index() as u32;
        reason.is_deliberate() && !self.draining && self.channel.send_goodbye(wire, cause, clock)
    }

    /// Makes an echo due, or finds the peer silent. Says when to call again, if there is work.
    ///
    /// `listening` says whether all that the peer has sent would have been seen by now.
    pub fn handle_tick(
        &mut self,
        timeout: EchoTimeout,
        listening: impl FnOnce() -> bool,
        now: Instant,
    ) -> Result<Option<Instant>, Reason> {
        if self.liveness.next_tick(timeout).is_some_and(|at| at <= now) {
            let busy = self.channel.is_busy() || !self.backlog.is_empty();
            let echo = Echo {
                asked: self.channel.last_asked(),
                unanswered: self.channel.awaits_echo(),
            };
            match self.liveness.tick(timeout, busy, echo, listening, now) {
                // It turned out to have no echoes.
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

    /// Gives back a message that the token has no use for, and how to fail it.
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

    /// See [`Channel::item_mut`].
    pub fn item_mut(&mut self, cookie: Cookie) -> Option<&mut Q::Node> {
        self.channel.item_mut(cookie)
    }

    /// Takes a transfer that has ended.
    pub fn pop_finished(&mut self) -> Option<Finished<Q::Node>> {
        self.channel.pop_finished()
    }

    pub(super) fn handle_timeout(
        &mut self,
        clock: Clock,
        keepalive: Option<Duration>,
    ) -> Result<Instant, Reason> {
        let queued = self.backlog.iter().next().map(|tx| Pending {
            role: Some(tx.request().0.into()),
            wait: Wait::SendQueue,
            began: tx.queued(),
            deadline: tx.queued().after(clock.timeout),
        });
        // No keepalive can leave to find a dialler that vanishes before it has greeted.
        let first_message = self.awaits_first_message.then(|| Pending {
            role: None,
            wait: Wait::Answer,
            began: self.last_alive,
            deadline: self.last_alive.after(clock.timeout),
        });
        let urgent = [self.channel.most_urgent(), queued, first_message]
            .into_iter()
            .flatten();
        // Nothing that begins later can be due sooner, so no send need touch the timer.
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
