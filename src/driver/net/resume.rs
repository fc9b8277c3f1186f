// SPDX-License-Identifier: GPL-2.0

//! Moving a session from a broken connection to a new one: stopping it, claiming and rewinding it,
//! and passing on what was meant for it meanwhile.

use super::conn::{Conn, DetachedSession, Transport};
use super::peer::Peer;
use super::rx::Rx;
use super::sessions::{Parked, Resumable};
use super::Net;
use crate::base::time::Instant;
use crate::driver::report::stats::Count;
use crate::driver::transfer::{Pools, Transfer};
use crate::lnet::log::log;
use crate::os::{self, Arc, Fifo, Node, Queue};
use crate::proto::channel::{Tx, Unresumable};
use crate::proto::handshake::{Agreement, Refusal};
use crate::proto::nid::Endpoint;
use crate::proto::phase::Phase;
use crate::proto::reason::Reason;
use crate::proto::resume::{Ending, Resume, Verdict};
use crate::proto::wire::{Position, Token, Trailer};
use core::sync::atomic::Ordering::Relaxed;

/// What a session relies on in its queue pair.
pub(super) struct QpLimits {
    pools: Arc<Pools>,
    width: u32,
    trailer: Trailer,
}

impl QpLimits {
    pub(super) fn of(transport: &Transport) -> Self {
        Self {
            pools: transport.pools.clone(),
            width: transport.sizes.width,
            trailer: transport.trailer,
        }
    }

    /// Whether a session that had the `old` queue pair can go on with these.
    fn can_replace(&self, old: &Transport) -> bool {
        Arc::ptr_eq(&self.pools.pd, &old.pools.pd)
            && self.width >= old.sizes.width
            && self.trailer.features.has(old.trailer.features)
            && self.trailer.max_receive >= old.trailer.max_receive
            && self.trailer.max_send >= old.trailer.max_send
    }
}

/// Whether `transfer` is one of LNet's sends, and could go another way. The caller must hold no
/// spinlock.
fn has_other_route(transfer: &Transfer) -> bool {
    transfer.state().role.is_ours() && transfer.has_other_route()
}

impl Peer {
    /// Judges a request to resume a session. Returns the session's agreement if it may be accepted.
    pub(crate) fn judge_resumption(
        &self,
        net: &Net,
        from: Endpoint,
        token: Token,
        theirs: Position,
    ) -> Result<Agreement, Refusal> {
        let judged = self.handle(net, |state| {
            let session = state.sessions.named(token)?;
            let judged = (
                session.machine.handle_request(from, theirs, os::now()),
                session.owner.clone(),
            );
            state.machine.wake();
            Some(judged)
        });
        match judged {
            Some((Verdict::Accept(agreement), _)) => Ok(agreement),
            Some((Verdict::NotYet, _)) => Err(Refusal::NotYet),
            Some((Verdict::Break, owner)) => {
                owner.close(Reason::PeerClosed);
                Err(Refusal::NotYet)
            }
            Some((Verdict::Unknown, _)) | None => Err(Refusal::Stale),
        }
    }
}

impl Conn {
    /// Allocates the record by which a new session can be resumed, if it has a token. May sleep.
    pub(super) fn new_resumable(
        this: &Arc<Self>,
        token: Option<Token>,
        agreement: Agreement,
    ) -> Result<Option<Node<Resumable>>, Reason> {
        let record = |token| {
            Node::with(|| Resumable {
                number: this.number,
                machine: Resume::new(token, agreement, this.side),
                owner: this.clone(),
                parked: Parked::default(),
            })
        };
        token
            .map(record)
            .transpose()
            .map_err(|errno| Reason::Local("make a connection", errno))
    }

    /// Whether the reaper must prepare this closed connection's session for a hold.
    pub(super) fn is_stopping(&self) -> bool {
        self.peer
            .state
            .lock()
            .sessions
            .owned_by(self)
            .is_some_and(|it| it.machine.is_stopping())
    }

    /// Whether this closed connection keeps a session for a new one to claim.
    pub(super) fn is_held(&self) -> bool {
        self.peer
            .state
            .lock()
            .sessions
            .owned_by(self)
            .is_some_and(|it| it.machine.is_held())
    }

    /// Keeps a session whose queue pair has been destroyed, and finalises the messages that had
    /// ended. From here on a new connection can claim it. Sleeps, and may call the driver.
    pub(super) fn hold(&self, transport: Transport, mut detached: DetachedSession) {
        for transfer in detached.take_finished().drain() {
            self.finish(transfer, Some(&transport.pools));
        }
        let has_other_route = detached.channel().any(has_other_route);
        let stopped = detached.stopped();
        self.peer.handle(&self.net, |peer| {
            let mut state = self.state.lock();
            (state.transport, state.teardown.held) = (Some(transport), true);
            state.machine.restore_session(detached);
            if let Some(session) = peer.sessions.owned_by(self) {
                session.machine.handle_stopped(stopped);
            }
            peer.sessions.has_other_route |= has_other_route;
            self.peer.note_holds(peer);
            peer.machine.wake();
        });
    }

    /// Takes the held session that `token` names into this connection, whose queue pair has these
    /// `limits`, and rewinds it to the peer's position. Returns ours. Sleeps.
    pub(super) fn claim(
        this: &Arc<Self>,
        limits: &QpLimits,
        token: Token,
        theirs: Position,
    ) -> Result<Position, Reason> {
        let claimed = this.peer.handle(&this.net, |peer| {
            // The peer's lock keeps the connection from closing until it is the owner.
            let is_closing = this.state.lock().machine.phase() == Phase::Closing;
            let session = peer.sessions.named(token).filter(|_| !is_closing)?;
            let ours = session.machine.claim(this.side, theirs.epoch)?;
            this.session.store(session.number, Relaxed);
            let old = core::mem::replace(&mut session.owner, this.clone());
            let mut state = old.state.lock();
            let fits = state
                .transport
                .as_ref()
                .is_some_and(|it| limits.can_replace(it));
            let detached = state.machine.detach_session();
            drop(state);
            Some((ours, detached, fits, old))
        });
        let Some((ours, Some(mut detached), fits, _old)) = claimed else {
            return Err(Reason::Refused(Refusal::NotYet));
        };
        this.net.reaper.wake();
        let rewound = match fits {
            true => detached.rewind(theirs, this.side, os::now(), |it, what| {
                it.renew(&limits.pools, what)
            }),
            false => Err(detached.refuse(Unresumable::Changed)),
        };
        // Even after a failure, or a close meanwhile: the reaper waits for this handler, and then
        // fails the session's messages.
        this.state.lock().machine.restore_session(detached);
        this.counters.add(
            Count::MessagesResent,
            rewound.map_err(Reason::NotResumed)?.into(),
        );
        Ok(ours)
    }

    /// Reports that the session has been resumed on this connection, and gives it what was parked.
    /// Sleeps, and may call the driver.
    pub(super) fn resumed(&self, broke_at: Instant, parked: Parked) {
        self.counters.add(Count::BreaksResumed, 1);
        let (local, peer, after) = (self.net.local.nid, self.peer.nid, os::now().since(broke_at));
        self.trace.conn("resumed");
        log!(
            Net,
            "{local}: resumed the connection to {peer} after {after} s"
        );
        self.replay(parked);
    }

    /// Removes the record of this closed connection's session, which has ended, and fails what was
    /// parked for it. Sleeps, and may call the driver.
    pub(super) fn forget_session(&self) {
        let record = self.peer.handle(&self.net, |peer| {
            let record = peer
                .sessions
                .all
                .remove(|it| it.owner.number == self.number);
            self.peer.note_holds(peer);
            record
        });
        let Some(mut record) = record else {
            return;
        };
        if let Some((broke_at, ending)) = record.machine.failed_hold() {
            let idle = record.machine.was_idle() && record.parked.is_empty();
            self.report_failed_hold(broke_at, ending, idle);
        }
        self.replay(core::mem::take(&mut record.parked));
    }

    fn report_failed_hold(&self, broke_at: Instant, ending: Ending, idle: bool) {
        self.counters.add(Count::HoldsExpired, 1);
        self.trace.conn("not_resumed");
        let (local, held) = (self.net.local.nid, os::now().since(broke_at));
        let peer = self.peer.nid;
        if idle {
            log!(
                Net,
                "{local}: forgot the idle connection to {peer} after {held} s: {ending}"
            );
        } else {
            self.net
                .shared
                .history
                .not_resumed(local, peer, held, ending);
        }
    }

    fn replay(&self, mut parked: Parked) {
        parked.answers.drain().for_each(|rx| self.answer_again(rx));
        parked
            .unsent
            .drain()
            .for_each(|transfer| self.submit(transfer));
    }

    /// Passes on an answer that has found this connection closed. See [`Conn::pass_on`].
    pub(super) fn pass_on_answer(&self, rx: Rx) -> Option<Rx> {
        let has_other_route = rx.context.source.as_deref().is_some_and(has_other_route);
        self.pass_on(
            rx,
            has_other_route,
            |parked| &mut parked.answers,
            Self::answer_again,
        )
    }

    /// Passes on a prepared message that has found this connection closed. See [`Conn::pass_on`].
    pub(super) fn pass_on_send(&self, transfer: Node<Transfer>) -> Option<Node<Transfer>> {
        let has_other_route = has_other_route(&transfer);
        self.pass_on(
            transfer,
            has_other_route,
            |parked| &mut parked.unsent,
            Self::submit,
        )
    }

    /// If this closed connection's session has been resumed, has its new connection `take` the `item`.
    /// If it may yet be, parks the item in a `queue`. Otherwise returns it, to be failed. May sleep,
    /// and may call the driver.
    #[cold]
    fn pass_on<T>(
        &self,
        item: Node<T>,
        has_other_route: bool,
        queue: fn(&mut Parked) -> &mut Queue<T>,
        take: fn(&Self, Node<T>),
    ) -> Option<Node<T>> {
        let mut item = Some(item);
        let successor = self.peer.handle(&self.net, |peer| {
            let session = peer.sessions.of(self)?;
            if session.machine.is_open() {
                return Some(session.owner.clone());
            }
            queue(&mut session.parked).push(item.take()?);
            peer.sessions.has_other_route |= has_other_route;
            peer.machine.wake();
            None
        });
        let Some(successor) = successor else {
            return item;
        };
        take(&successor, item?);
        None
    }
}
