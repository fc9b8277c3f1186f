// SPDX-License-Identifier: GPL-2.0

//! The table of bulk transfers, which cookies index, and the queues that are linked through it.

use super::Role;
use crate::proto::wire::Cookie;

/// What a bulk transfer does or waits for next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Stage {
    Free,
    /// Waits, with no deadline, for the holder of its token to answer: LNet, or for a PUT_ACK the
    /// scheduler that maps the source.
    WithLnet,
    /// Queued to send PUT_ACK.
    SendAck,
    /// Waits for the peer's answer.
    Awaiting,
    /// Queued to post RDMA writes or reads.
    Write,
    /// Has posted some of its RDMA writes or reads, and waits for them to complete before it posts
    /// more.
    Writing,
    /// Queued to send PUT_NAK or a DONE.
    SendDone,
    /// The peer has finished with its memory, or all its RDMA reads are posted. Waits for its
    /// posted operations to complete before it invalidates its key.
    Filled,
    /// Queued to post a local invalidation of its key.
    Invalidate,
    /// A pull sink that has its data, and waits for any invalidation to complete.
    Fetched,
    /// Has nothing more to post, and waits for its posted operations to complete.
    AwaitCompletions,
    /// As [`Stage::AwaitCompletions`], and the last of those operations is its PUT_NAK or DONE.
    SentDone,
}

/// One bulk transfer, from its request until its last work request has completed.
pub struct Slot<T> {
    /// `None` until LNet has accepted a peer's request, and for good if it declines.
    pub(super) tx: Option<T>,
    pub(super) peer_cookie: Cookie,
    /// The part of the cookie that keeps it from matching a later transfer in this slot.
    pub(super) serial: u32,
    /// The byte count or error for its PUT_NAK or DONE.
    pub(super) status: i32,
    pub(super) role: Role,
    pub(super) stage: Stage,
    /// Operations posted and not completed.
    pub(super) posted: u8,
    /// Once the queue pair has stopped: the place of its last SEND among those that never completed.
    pub(super) doubt: u16,
    next: Index,
}

/// In place of a [`Slot::doubt`]: every SEND has completed.
pub(super) const NO_DOUBT: u16 = u16::MAX;

impl<T> Default for Slot<T> {
    fn default() -> Self {
        Self {
            tx: None,
            peer_cookie: Cookie(0),
            serial: 0,
            status: 0,
            role: Role::Immediate,
            stage: Stage::Free,
            posted: 0,
            doubt: NO_DOUBT,
            next: Index::NONE,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Index(u16);

impl Index {
    /// Beyond the end of every table.
    pub(super) const NONE: Self = Self(u16::MAX);

    /// Every index of a table with `len` slots.
    pub(super) fn all(len: usize) -> impl Iterator<Item = Self> {
        (0..len.try_into().unwrap_or(u16::MAX)).map(Self)
    }

    pub(super) fn cookie(self, serial: u32) -> Cookie {
        Cookie((u64::from(serial) << 16) | u64::from(self.0))
    }

    pub(super) fn slot<T>(self, slots: &mut [Slot<T>]) -> Option<&mut Slot<T>> {
        slots.get_mut(usize::from(self.0))
    }
}

/// The slot whose latest transfer has this cookie.
pub(super) fn named<T>(slots: &mut [Slot<T>], cookie: Cookie) -> Option<(Index, &mut Slot<T>)> {
    let index = Index(cookie.0 as u16);
    let slot = index.slot(slots)?;
    (index.cookie(slot.serial) == cookie).then_some((index, slot))
}

/// A queue of slots. A slot is on at most one queue, which its stage determines.
pub(super) struct SlotQueue {
    pub(super) head: Index,
    tail: Index,
}

impl SlotQueue {
    pub(super) const EMPTY: Self = Self {
        head: Index::NONE,
        tail: Index::NONE,
    };

    pub(super) fn of_all<T>(slots: &mut [Slot<T>]) -> Self {
        let mut all = Self::EMPTY;
        Index::all(slots.len()).for_each(|index| all.push(slots, index));
        all
    }

    pub(super) fn is_empty(&self) -> bool {
        self.head == Index::NONE
    }

    pub(super) fn push<T>(&mut self, slots: &mut [Slot<T>], index: Index) {
        match core::mem::replace(&mut self.tail, index).slot(slots) {
            Some(last) => last.next = index,
            None => self.head = index,
        }
    }

    pub(super) fn clear<T>(&mut self, slots: &mut [Slot<T>]) {
        while let Some(first) = self.head.slot(slots) {
            self.pop(first);
        }
    }

    /// Adds `slot`, whose index is `index`, ahead of the others.
    pub(super) fn push_front<T>(&mut self, slot: &mut Slot<T>, index: Index) {
        if self.is_empty() {
            self.tail = index;
        }
        slot.next = core::mem::replace(&mut self.head, index);
    }

    /// Removes the slot at the head, which is `first`.
    pub(super) fn pop<T>(&mut self, first: &mut Slot<T>) {
        self.head = core::mem::replace(&mut first.next, Index::NONE);
        if self.is_empty() {
            self.tail = Index::NONE;
        }
    }
}
