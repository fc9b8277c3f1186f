// SPDX-License-Identifier: GPL-2.0

//! An adapter's limits, the sizes of a queue pair's queues, and why one may refuse a request.

use super::errno::Errno;

#[derive(Clone, Copy, Debug)]
pub struct AdapterLimits {
    pub max_wr: u32,
    pub max_cqe: u32,
    pub max_sge: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Queues {
    /// Send-queue slots. A transfer that needs more is posted in pieces.
    pub send: u32,
    pub recv: u32,
    /// Uncompleted SENDs, NOOPs included.
    pub messages: u32,
    /// Gather entries per work request.
    pub width: u32,
}

impl Queues {
    /// Room for every request to be flushed at once.
    pub fn completions(&self) -> u32 {
        self.send.saturating_add(self.recv)
    }

    /// Likewise, less what a `shared` receive queue answers for.
    pub fn own_completions(&self, shared: bool) -> u32 {
        if shared {
            self.send
        } else {
            self.completions()
        }
    }
}

/// Why a send queue took nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PostError {
    /// It has no room at present.
    Full,
    /// It can never take this request, which is its caller's bug.
    Invalid,
}

/// Why a queue pair is of no more use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// A request has failed with this `enum ib_wc_status`.
    Completion(u32),
    /// Its completion queue has raised this `enum ib_event_type`.
    Event(u32),
    /// The named call on its completion queue has failed.
    Verb(&'static str, Errno),
    /// It has taken too much from a shared receive queue.
    Overrun,
}

impl Fault {
    pub const FLUSHED: Self = Self::Completion(5);

    /// Keeps the first fault, unless that is a flush, which only follows from another.
    pub fn note(self, first: &mut Option<Self>) {
        if first.map_or(true, |first| first == Self::FLUSHED) {
            *first = Some(self);
        }
    }
}
