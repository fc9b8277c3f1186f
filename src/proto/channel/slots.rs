// SPDX-License-Identifier: GPL-2.0

//! The fixed table of transfer slots, and the queues that are linked through it.

use super::{Clock, Role};
use crate::base::time::Instant;
use crate::proto::outcome::Outcome;
use crate::proto::wire::Cookie;

/// What a transfer does or waits for next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Stage {
    Free,
    /// Waits, with no deadline, for the holder of its token to answer: LNet, or for a PUT_ACK the
    /// scheduler that maps the source.
    WithLnet,
    /// Queued to send IMMEDIATE, PUT_REQ, GET_REQ or PULL_REQ.
    Request,
    /// Queued to send PUT_ACK.
    SendAck,
    /// Waits for the peer's answer.
    Awaiting,
    /// Queued to post RDMA writes or reads.
    Write,
    /// Has posted some of its RDMA writes or reads, and waits for them to complete before it posts
    /// more.
    Writing,
    /// Queued to send PUT_NAK or a DONE with this status.
    SendDone(i32),
    /// The peer has finished with its memory, or all its RDMA reads are posted. Waits for its
    /// posted operations to complete before it invalidates its key.
    Filled,
    /// Queued to post a local invalidation of its key.
    Invalidate,
    /// A pull sink that has its data, and waits for any invalidation to complete.
    Fetched,
    /// Has nothing more to post, and waits for its posted operations to complete.
    AwaitCompletions,
    Finished,
}

/// The state of one transfer.
pub struct Slot<T> {
    pub(super) item: Option<T>,
    pub(super) role: Role,
    pub(super) stage: Stage,
    pub(super) outcome: Outcome,
    pub(super) len: u32,
    /// Operations posted and not completed.
    pub(super) posted: u8,
    pub(super) cookie: Cookie,
    pub(super) peer_cookie: Cookie,
    pub(super) began: Instant,
    pub(super) deadline: Instant,
    next: Option<Index>,
}

impl<T> Default for Slot<T> {
    fn default() -> Self {
        Self {
            item: None,
            role: Role::Immediate,
            stage: Stage::Free,
            outcome: Ok(0),
            len: 0,
            posted: 0,
            cookie: Cookie(0),
            peer_cookie: Cookie(0),
            began: Instant::PAST,
            deadline: Instant::PAST,
            next: None,
        }
    }
}

impl<T> Slot<T> {
    pub(super) fn begin(&mut self, clock: Clock) {
        self.began = clock.now;
        self.deadline = clock.now.after(clock.timeout);
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Index(u16);

impl Index {
    /// A cookie that holds this slot's index, and a serial number so that it cannot match a later
    /// transfer in the slot.
    pub(super) fn cookie(self, serial: u64) -> Cookie {
        Cookie((serial << 16) | u64::from(self.0))
    }
}

pub(super) fn lookup<T>(
    slots: &mut [Slot<T>],
    index: Option<Index>,
) -> Option<(Index, &mut Slot<T>)> {
    Some((index?, slots.get_mut(usize::from(index?.0))?))
}

pub(super) fn named<T>(slots: &mut [Slot<T>], cookie: Cookie) -> Option<(Index, &mut Slot<T>)> {
    lookup(slots, Some(Index(cookie.0 as u16))).filter(|(_, slot)| slot.cookie == cookie)
}

/// A queue of slots. A slot is on at most one queue, which its stage determines.
pub(super) struct Fifo {
    pub(super) head: Option<Index>,
    tail: Option<Index>,
}

impl Fifo {
    pub(super) const EMPTY: Self = Self {
        head: None,
        tail: None,
    };

    pub(super) fn of_all<T>(slots: &mut [Slot<T>]) -> Self {
        let mut all = Self::EMPTY;
        for index in 0..slots.len().try_into().unwrap_or(u16::MAX) {
            all.push(slots, Index(index));
        }
        all
    }

    pub(super) fn push<T>(&mut self, slots: &mut [Slot<T>], index: Index) {
        match lookup(slots, self.tail.replace(index)) {
            Some((_, last)) => last.next = Some(index),
            None => self.head = Some(index),
        }
    }

    pub(super) fn push_front<T>(&mut self, slots: &mut [Slot<T>], index: Index) {
        if let Some((_, slot)) = lookup(slots, Some(index)) {
            slot.next = self.head.replace(index);
            self.tail.get_or_insert(index);
        }
    }

    pub(super) fn pop<T>(&mut self, slots: &mut [Slot<T>]) -> Option<Index> {
        let (index, slot) = lookup(slots, self.head)?;
        self.head = slot.next.take();
        if self.head.is_none() {
            self.tail = None;
        }
        Some(index)
    }
}
