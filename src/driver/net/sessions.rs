// SPDX-License-Identifier: GPL-2.0

//! A peer's records of the sessions that can be resumed.
//!
//! A session always lives in one connection, its *owner*. After a break it stays in the closed one,
//! which waits among the reaper's, until a new connection claims it or the hold ends. The reaper
//! then goes on as after any close, and fails whatever is left.

use super::conn::Conn;
use super::rx::RxContext;
use crate::base::time::Instant;
use crate::driver::transfer::Transfer;
use crate::os::{Arc, Fifo, Node, Queue};
use crate::proto::resume::Resume;
use crate::proto::wire::Token;
use crate::rdma::RecvPage;
use core::sync::atomic::Ordering::Relaxed;

/// What was meant for a session while it had no established connection.
#[derive(Default)]
pub(super) struct Parked {
    /// Received messages, each with its answer.
    pub(super) answers: Queue<RecvPage<RxContext>>,
    /// Our messages that were prepared just as the connection broke.
    pub(super) unsent: Queue<Transfer>,
}

impl Parked {
    pub(super) fn is_empty(&self) -> bool {
        self.answers.is_empty() && self.unsent.is_empty()
    }
}

pub(super) struct Resumable {
    /// See [`Conn::session`].
    pub(super) number: u64,
    pub(super) machine: Resume,
    /// This reference ends when the owner's reaper removes the record.
    pub(super) owner: Arc<Conn>,
    pub(super) parked: Parked,
}

/// The peer's lock protects all of this.
#[derive(Default)]
pub(super) struct Sessions {
    pub(super) all: Queue<Resumable>,
    /// LNet could send a message that waits for one of the holds another way.
    pub(super) has_other_route: bool,
    /// The peer's part of its partition's `held_messages`.
    pub(super) counted: usize,
}

impl Sessions {
    pub(super) fn named(&mut self, token: Token) -> Option<&mut Resumable> {
        self.all.iter_mut().find(|it| it.machine.token() == token)
    }

    /// The session that `conn` has or had, unless that has ended.
    pub(super) fn of(&mut self, conn: &Conn) -> Option<&mut Resumable> {
        let number = conn.session.load(Relaxed);
        self.all
            .iter_mut()
            .find(|it| it.number == number && !it.machine.has_ended())
    }

    pub(super) fn owned_by(&mut self, conn: &Conn) -> Option<&mut Resumable> {
        self.all
            .iter_mut()
            .find(|it| it.owner.number == conn.number)
    }

    /// Records that `conn` is established, with a `new` session or one that it has claimed. For that,
    /// returns when its hold began and what has been parked since.
    pub(super) fn handle_established(
        &mut self,
        conn: &Conn,
        new: Option<Node<Resumable>>,
    ) -> Option<(Instant, Parked)> {
        // A session to which the peer has given another's token cannot be resumed.
        if let Some(new) = new.filter(|it| self.named(it.machine.token()).is_none()) {
            self.all.push(new);
        }
        let session = self.owned_by(conn)?;
        Some((
            session.machine.handle_established()?,
            core::mem::take(&mut session.parked),
        ))
    }

    /// When the oldest hold began.
    pub(super) fn broke_at(&self) -> Option<Instant> {
        self.all.iter().filter_map(|it| it.machine.broke_at()).min()
    }
}
