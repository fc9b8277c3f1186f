// SPDX-License-Identifier: GPL-2.0

//! A connection's RDMA CM event handler, and the last step of the handshake on both sides.
//!
//! Each step runs with the `cm_id`'s handler lock held.

use super::conn::{Conn, Transport};
use crate::base::cm::CmEvent;
use crate::base::errno::Errno;
use crate::driver::report::stats::Count;
use crate::driver::settings;
use crate::lnet::log::log;
use crate::os::alloc::BoxedSlice;
use crate::os::{self, Arc, Fifo};
use crate::proto::conn::{Action, Call, Ends, Local};
use crate::proto::handshake::Agreement;
use crate::proto::peer::EstablishResult;
use crate::proto::phase::{Phase, Side};
use crate::proto::reason::Reason;
use crate::proto::sizing;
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
            Some(Action::Establish(agreement)) => this.close_on(this.establish(id, agreement)),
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

    pub(super) fn prepare_session(&self, agreement: Agreement) -> Outcome {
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
        state.machine.prepare(agreement, ours, slots, os::now());
        Ok(())
    }

    fn establish(&self, id: &Locked<'_>, agreement: Agreement) -> Outcome {
        self.confirm_rnr_timer(id);
        self.prepare_session(agreement)?;
        let net = &self.net;
        let mut waiting = loop {
            let result = self.peer.handle(net, |peer| {
                let conn = &mut self.state.lock().machine;
                peer.machine.establish(self.number, conn, os::now())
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
        if agreement.depth < net.tunables.depth() {
            log!(
                Net,
                "{}: queue depth reduced to {} with {}",
                net.local.nid,
                agreement.depth,
                self.peer.nid
            );
        }
        self.began(Phase::Established);
        self.schedule();
        for transfer in waiting.drain() {
            net.dispatch(self.peer.nid, transfer);
        }
        Ok(())
    }
}
