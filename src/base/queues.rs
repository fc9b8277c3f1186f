// SPDX-License-Identifier: GPL-2.0

//! An adapter's limits, the sizes of a queue pair's queues, and why one may refuse a request.

use super::errno::Errno;

#[derive(Clone, Copy, Debug)]
pub struct AdapterLimits {
    pub max_wr: u32,
    pub max_cqe: u32,
    pub max_sge: u32,
    /// The adapter is soft-RoCE or soft-iWARP.
    pub software: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Queues {
    /// Send-queue slots. A transfer that needs more is posted in pieces.
    pub send: u32,
    pub recv: u32,
    /// The most SENDs that may be posted and not yet completed, NOOPs included.
    pub messages: u32,
    /// Gather entries per work request.
    pub width: u32,
}

impl Queues {
    /// The CQ entries needed if every work request of both queues is flushed at once.
    pub fn completions(&self) -> u32 {
        self.send.saturating_add(self.recv)
    }

    /// The CQ entries that the queue pair must reserve for itself. If it uses a `shared` receive
    /// queue, the CQ has room for the receives already.
    pub fn own_completions(&self, shared: bool) -> u32 {
        if shared {
            self.send
        } else {
            self.completions()
        }
    }
}

/// Why a send queue refused a work request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PostError {
    /// The send queue has no room at present.
    Full,
    /// The send queue can never take this request, which is a bug in the caller.
    Invalid,
}

/// Why a queue pair has failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// A request has failed with this `enum ib_wc_status`.
    Completion(u32),
    /// Its completion queue has raised this `enum ib_event_type`.
    Event(u32),
    /// The named call on its completion queue has failed.
    Verb(&'static str, Errno),
    /// More of its received messages are waiting to be processed than one peer is allowed.
    Overrun,
}

impl Fault {
    pub const FLUSHED: Self = Self::Completion(5);

    /// Stores this fault in `first` if that is empty or holds a flush. A flush is only the
    /// consequence of another fault, so it may be overwritten.
    pub fn note(self, first: &mut Option<Self>) {
        if first.map_or(true, |first| first == Self::FLUSHED) {
            *first = Some(self);
        }
    }
}
