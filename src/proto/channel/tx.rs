// SPDX-License-Identifier: GPL-2.0

//! The protocol's state in each of the caller's messages.

use crate::base::time::{Duration, Instant};
use crate::proto::outcome::Outcome;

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

/// What an operation is waiting for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wait {
    Credit,
    SendQueue,
    Completion,
    Answer,
}

impl Wait {
    pub fn name(self) -> &'static str {
        match self {
            Self::Credit => "credits",
            Self::SendQueue => "send_queue",
            Self::Completion => "completion",
            Self::Answer => "answer",
        }
    }
}

/// The current time, and the timeout for anything that starts now.
#[derive(Clone, Copy, Debug)]
pub struct Clock {
    pub now: Instant,
    pub timeout: Duration,
}

impl Clock {
    pub fn deadline(self) -> Instant {
        self.now.after(self.timeout)
    }
}

/// What the protocol keeps for one transfer. It names no queue pair, so it can outlive one.
#[derive(Clone, Copy, Debug)]
pub struct TxState {
    pub role: Role,
    /// The bytes to move.
    pub len: u32,
    /// How the transfer ended. Until then, how it will if nothing fails.
    pub outcome: Outcome,
    /// When it began to wait for a connection, or was given to one.
    pub began: Instant,
    pub(super) deadline: Instant,
    /// For a posted IMMEDIATE, as [`super::Slot::doubt`].
    pub(super) doubt: u16,
    /// How often a break has made it repeat a request, an answer or its data.
    pub(super) repeats: u8,
}

impl TxState {
    pub fn new(role: Role, len: u32) -> Self {
        Self {
            role,
            len,
            outcome: Ok(len),
            began: Instant::PAST,
            deadline: Instant::PAST,
            doubt: 0,
            repeats: 0,
        }
    }

    pub(super) fn begin(&mut self, clock: Clock) {
        (self.began, self.deadline) = (clock.now, clock.deadline());
    }
}

/// The caller's descriptor of a message.
pub trait Tx {
    fn state(&self) -> &TxState;

    fn state_mut(&mut self) -> &mut TxState;
}
