// SPDX-License-Identifier: GPL-2.0

//! The session of a closed connection: its last completions and received messages, and the
//! transfers left to end.

use super::Session;
use crate::base::errno::Errno;
use crate::base::fifo::Fifo;
use crate::base::time::Instant;
use crate::proto::channel::{
    Answer, Channel, Clock, Received, Renew, RxToken, Slot, Tag, Tx, Unresumable, Violation,
};
use crate::proto::invariant::Invariant;
use crate::proto::phase::Side;
use crate::proto::reason::Reason;
use crate::proto::wire::{Malformed, Message, Position};
use core::ops::DerefMut;

/// A session whose queue pair has stopped, and all of whose arrivals have been processed. None of
/// this changes until it is rewound.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stopped {
    pub position: Position,
    /// The first of its transfers' deadlines.
    pub deadline: Option<Instant>,
    pub has_transfers: bool,
    /// How many of LNet's sends it has.
    pub messages: usize,
}

/// A session that has been taken out of its closed connection. It can post nothing.
pub struct DetachedSession<S, Q> {
    session: Session<S, Q>,
    reason: Reason,
}

impl<S, Q> DetachedSession<S, Q> {
    pub(super) fn new(session: Session<S, Q>, reason: Reason) -> Self {
        Self { session, reason }
    }

    pub(super) fn into_session(self) -> Session<S, Q> {
        self.session
    }
}

impl<S: DerefMut<Target = [Slot<Q::Node>]>, Q: Fifo<Value: Tx>> DetachedSession<S, Q> {
    /// Records a send that completed before the queue pair stopped, so that it is reported as a
    /// success. See [`Session::handle_sent`].
    pub fn handle_sent(&mut self, tag: Tag, clock: Clock, restore: impl FnOnce(&mut Q::Value)) {
        self.session.handle_sent(tag, clock, restore);
    }

    /// Processes a message that arrived before the queue pair stopped. Its sender has seen a
    /// successful completion, so an IMMEDIATE returns a token and must go to LNet, and a DONE still
    /// ends its transfer. A request for bulk data is dropped, and fails at its sender.
    pub fn handle_message(
        &mut self,
        message: Result<Message<'_>, Malformed>,
        clock: Clock,
    ) -> Option<RxToken> {
        if self.session.violated || !self.reason.keeps_arrivals() {
            return None;
        }
        let channel = &mut self.session.channel;
        let received = message
            .map_err(Violation::Malformed)
            .and_then(|message| channel.receive(&message, clock.now));
        match received {
            Ok(Received::Request(token)) => return Some(token).filter(|it| !it.needs_reply()),
            // The source goes back to its slot, where `abort` finds it.
            Ok(Received::Acked(token, source)) => {
                let len = source.state().len;
                channel.answer(token, Answer::Accept(source, len), clock);
            }
            // Slots are no longer being freed, so running out of them is not a violation by the
            // peer.
            Ok(_) | Err(Violation::TooManyRequests) => {}
            Err(_) => self.session.violated = true,
        }
        None
    }

    /// As [`DetachedSession::handle_message`], for a session that is to be resumed. Every message
    /// counts as received, so the caller must act on each as it would before the break.
    pub fn handle_held_message(
        &mut self,
        message: Result<Message<'_>, Malformed>,
        clock: Clock,
    ) -> Option<Received<Q::Node>> {
        if self.session.violated {
            return None;
        }
        let received = message
            .ok()
            .and_then(|it| self.session.handle_message(&it, clock.now).ok());
        self.session.violated = received.is_none();
        received
    }

    pub fn channel(&self) -> &Channel<S, Q> {
        &self.session.channel
    }

    /// See [`Channel::interrupted`].
    pub fn interrupted(&mut self, tag: Tag, restore: impl FnOnce(&mut Q::Value)) {
        self.session.channel.interrupted(tag, restore);
    }

    /// See [`Channel::take_finished`].
    pub fn take_finished(&mut self) -> Q {
        self.session.take_finished()
    }

    /// Describes the session once its queue pair has stopped and been drained. Returns `None` if it
    /// cannot be resumed after all, because of a GOODBYE, a violation or a bug.
    pub fn stopped(&self) -> Option<Stopped> {
        let channel = self.channel();
        (!self.session.violated && channel.check().is_ok()).then(|| Stopped {
            position: channel.position(),
            deadline: channel.first_deadline(),
            has_transfers: channel.has_transfers(),
            messages: channel.own_messages(),
        })
    }

    /// Records that the session cannot be resumed, now or by a later connection, and returns `why`.
    pub fn refuse(&mut self, why: Unresumable) -> Unresumable {
        self.session.violated = true;
        why
    }

    /// Readies the session for [`super::Conn::restore_session`] on a new connection, of which this
    /// node is that `side`. See [`Channel::rewind`].
    pub fn rewind(
        &mut self,
        theirs: Position,
        side: Side,
        now: Instant,
        renew: impl FnMut(&mut Q::Value, Renew) -> Result<(), Errno>,
    ) -> Result<u32, Unresumable> {
        let rewound = self.session.channel.rewind(theirs, renew);
        let repeated = rewound.map_err(|why| self.refuse(why))?;
        self.session.restart(side == Side::Dialled, now);
        Ok(repeated)
    }

    /// See [`crate::proto::channel::Channel::for_each_bulk`].
    pub fn for_each_bulk(&mut self, visit: impl FnMut(&mut Q::Value)) {
        self.session.channel.for_each_bulk(visit);
    }

    /// An invariant that was broken, but is not the reason for closing and so has not been
    /// reported.
    pub fn unreported(&self) -> Option<Invariant> {
        let broken = self.session.channel.check().err();
        broken.filter(|broken| self.reason != Reason::Broken(*broken))
    }

    /// Ends every message. The conditions of [`crate::proto::channel::Channel::abort`] apply.
    pub fn abort(self) -> Q {
        self.session.channel.abort(self.reason.loss())
    }
}
