// SPDX-License-Identifier: GPL-2.0

//! A connection's RDMA CM event handler, and the last step of the handshake on both sides.
//!
//! Each step runs with the `cm_id`'s handler lock held.

use super::conn::{Conn, Transport};
use super::resume::QpLimits;
use super::sessions::Resumable;
use crate::base::cm::CmEvent;
use crate::base::errno::Errno;
use crate::driver::report::stats::Count;
use crate::driver::settings;
use crate::lnet::log::log;
use crate::os::alloc::BoxedSlice;
use crate::os::{self, Arc, Fifo, Node};
use crate::proto::conn::{Action, Call, Ends, Local};
use crate::proto::handshake::Agreement;
use crate::proto::peer::EstablishResult;
use crate::proto::phase::{Phase, Side};
use crate::proto::reason::Reason;
use crate::proto::sizing;
use crate::proto::wire::{Position, Token};
use crate::rdma::{Handler, Locked};

pub(super) type Outcome<T = ()> = Result<T, Reason>;

pub(super) fn local(step: &'static str) -> impl Fn(Errno) -> Reason {
    move |errno| Reason::Local(step, errno)
}

pub(super) fn failed(call: Call) -> impl Fn(Errno) -> Reason {
    move |errno| call.failed(errno, settings::service())
}

impl Handler for Conn {
    fn event(this: &Arc<Self>, id: &Locked<'_>, event: CmEvent<'_>) {
        let ends = Ends {
            local: this.net.local,
            peer: this.peer.nid,
            service: settings::service(),
        };
        let action = this
            .state
            .lock()
            .machine
            .handle_cm(&event, &ends, os::now());
        match action {
            Some(Action::ResolveRoute) => this.close_on(this.resolve_route(id)),
            Some(Action::Connect(offer)) => this.close_on(Self::connect(this, id, offer)),
            Some(Action::Establish(agreement)) => {
                this.close_on(Self::establish_new(this, id, agreement))
            }
            Some(Action::Reconnect(redial)) => this.close_on(Self::reconnect(this, id, redial)),
            Some(Action::Resume(redial, theirs)) => {
                this.close_on(Self::resume(this, id, redial.token, theirs))
            }
            Some(Action::Resumed) => this.close_on(this.establish(id, None)),
            Some(Action::Poll) => this.schedule(),
            Some(Action::Close(reason)) => this.close(reason),
            Some(Action::WakeReaper) => this.net.reaper.notice_event(),
            None => {}
        }
    }
}

impl Conn {
    /// Traces the phase that the connection has entered, and sets its timer for that phase.
    pub(super) fn began(&self, phase: Phase) {
        self.trace.conn(phase.name());
        self.check();
    }

    /// Creates the session, and returns its token if it has one.
    pub(super) fn prepare_session(&self, agreement: Agreement) -> Outcome<Option<Token>> {
        let limits = sizing::limits(agreement.depth, &self.net.tunables);
        let slots =
            BoxedSlice::new(limits.slots(agreement.depth)).map_err(local("make a connection"))?;
        let mut state = self.state.lock();
        let transport = state.transport.as_ref();
        let ours = Local {
            limits,
            trailer: transport.map(|it| it.trailer).unwrap_or_default(),
            iwarp: transport.is_some_and(Transport::is_iwarp),
        };
        Ok(state.machine.prepare(agreement, ours, slots, os::now()))
    }

    fn establish_new(this: &Arc<Self>, id: &Locked<'_>, agreement: Agreement) -> Outcome {
        let (net, token) = (&this.net, this.prepare_session(agreement)?);
        if agreement.depth < net.tunables.depth() {
            log!(
                Net,
                "{}: queue depth reduced to {} with {}",
                net.local.nid,
                agreement.depth,
                this.peer.nid
            );
        }
        this.establish(id, Self::new_resumable(this, token, agreement)?)
    }

    /// Takes up a connection on which the peer has agreed to resume a session.
    fn resume(this: &Arc<Self>, id: &Locked<'_>, token: Token, theirs: Position) -> Outcome {
        let limits = this.state.lock().transport.as_ref().map(QpLimits::of);
        Self::claim(this, &limits.ok_or(Reason::Shutdown)?, token, theirs)?;
        this.establish(id, None)
    }

    /// Starts using a connection that has its session. `record` is for a new one that can be resumed.
    fn establish(&self, id: &Locked<'_>, mut record: Option<Node<Resumable>>) -> Outcome {
        self.confirm_rnr_timer(id);
        self.record_ids(id);
        let (net, mut resumed) = (&self.net, None);
        let mut waiting = loop {
            let result = self.peer.handle(net, |peer| {
                // Whoever has ended the hold is about to close this connection.
                if peer
                    .sessions
                    .owned_by(self)
                    .is_some_and(|it| it.machine.has_ended())
                {
                    return EstablishResult::TooLate;
                }
                let result =
                    peer.machine
                        .establish(self.number, &mut self.state.lock().machine, os::now());
                if let EstablishResult::Dispatch(_) = result {
                    resumed = peer.sessions.handle_established(self, record.take());
                    self.peer.note_holds(peer);
                }
                result
            });
            match result {
                EstablishResult::CloseFirst(other, reason) => other.close(reason),
                EstablishResult::TooLate => return Ok(()),
                EstablishResult::Broken(invariant) => return Err(Reason::Broken(invariant)),
                EstablishResult::Dispatch(waiting) => break waiting,
            }
            os::cond_resched();
        };
        net.handshakes.sub((self.side == Side::Accepted).into());
        self.counters.add(Count::Connects, 1);
        self.began(Phase::Established);
        self.schedule();
        if let Some((broke_at, parked)) = resumed {
            self.resumed(broke_at, parked);
        }
        for transfer in waiting.drain() {
            net.dispatch(self.peer.nid, transfer);
        }
        Ok(())
    }
}
