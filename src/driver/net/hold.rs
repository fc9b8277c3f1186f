// SPDX-License-Identifier: GPL-2.0

//! The timers of a peer's holds: carrying out the actions of [`crate::proto::resume`].

use super::conn::Conn;
use super::peer::{Peer, State};
use super::sessions::Resumable;
use super::Net;
use crate::base::time::Instant;
use crate::driver::settings;
use crate::os::{self, Arc, Fifo};
use crate::proto::reason::Reason;
use crate::proto::resume::{self, Action, Config, Ending};

impl Peer {
    /// Brings the rest of the peer's state into line after a change to one of its sessions.
    pub(super) fn note_holds(&self, state: &mut State) {
        let holding = state.sessions.broke_at().is_some();
        state.machine.set_holding(holding);
        state.sessions.has_other_route &= holding;
        let waiting = if holding {
            state.machine.summary(os::now()).waiting
        } else {
            0
        };
        let messages =
            |it: &Resumable| it.machine.messages().saturating_add(it.parked.unsent.len());
        let each = state.sessions.all.iter().map(messages);
        let count = each.fold(waiting, usize::saturating_add);
        self.net_cpt.held_messages.add(count);
        self.net_cpt
            .held_messages
            .sub(core::mem::replace(&mut state.sessions.counted, count));
    }

    /// What the peer's holds depend on, apart from what is parked for each.
    fn hold_config(&self, net: &Net, state: &State) -> Config {
        let limit =
            resume::message_limit(net.tunables.credits, net.tunables.depth(), net.cpts.len());
        Config {
            limit: settings::hold_limit(),
            has_other_route: state.sessions.has_other_route,
            wanted: state.machine.wants_connection(),
            crowded: self.net_cpt.held_messages.get() > limit,
            last_heard: net.last_heard(),
            incarnation: state.machine.incarnation(),
        }
    }

    /// When [`Peer::visit_holds`] will next have something to do.
    pub(super) fn next_for_holds(&self, net: &Net, state: &State) -> Option<Instant> {
        let config = state
            .machine
            .is_holding()
            .then(|| self.hold_config(net, state))?;
        let each = state.sessions.all.iter();
        each.filter_map(|it| it.machine.poll_timeout(&it.config(config)))
            .min()
    }

    /// Starts the attempts to resume that are due, and ends the holds that are over. For `connd`.
    pub(super) fn visit_holds(this: &Arc<Self>, net: &Arc<Net>) {
        let next = || {
            let state = &mut *this.state.lock();
            state.machine.is_holding().then(|| this.note_holds(state))?;
            let config = this.hold_config(net, state);
            let (action, owner) = state.sessions.all.iter_mut().find_map(|it| {
                Some((
                    it.machine.poll(&it.config(config), os::now())?,
                    it.owner.clone(),
                ))
            })?;
            this.note_holds(state);
            if let Action::End(reason, ending) = action {
                ending
                    .is_lost()
                    .then(|| state.machine.handle_lost_hold(reason));
            }
            Some((action, owner))
        };
        while let Some((action, owner)) = next() {
            match action {
                Action::End(reason, _) => owner.give_up(reason),
                Action::Dial(redial) => {
                    if let Err(reason) = Conn::redial(net, this, redial) {
                        if let Some(it) = this.state.lock().sessions.named(redial.token) {
                            it.machine.handle_failed_attempt(reason);
                        }
                    }
                }
            }
        }
    }

    /// Ends every hold at once. Returns whether there was one. Needs no memory.
    pub(crate) fn end_holds(&self, net: &Net, reason: Reason) -> bool {
        let next = || {
            self.handle(net, |state| {
                let held = state
                    .sessions
                    .all
                    .iter_mut()
                    .find(|it| it.machine.broke_at().is_some())?;
                held.machine.end(Ending::Closed(reason));
                let owner = held.owner.clone();
                self.note_holds(state);
                Some(owner)
            })
        };
        core::iter::from_fn(next)
            .inspect(|owner| owner.give_up(reason))
            .count()
            > 0
    }

    /// When the peer's oldest hold began, if it has one.
    pub(crate) fn broke_at(&self) -> Option<Instant> {
        self.state.lock().sessions.broke_at()
    }
}

impl Resumable {
    fn config(&self, config: Config) -> Config {
        Config {
            wanted: config.wanted || !self.parked.is_empty(),
            ..config
        }
    }
}

impl Conn {
    /// Closes the connection, and ends its session even if that is held or has moved to another.
    #[cold]
    pub(super) fn end_session(&self, reason: Reason) {
        self.close(reason);
        let owner = self.peer.handle(&self.net, |peer| {
            let session = peer.sessions.of(self)?;
            session.machine.end(Ending::Closed(reason));
            let owner = session.owner.clone();
            self.peer.note_holds(peer);
            Some(owner)
        });
        owner.inspect(|owner| owner.give_up(reason));
    }

    /// Has a reaper fail the messages of the connection's session, whose hold has ended.
    fn give_up(&self, reason: Reason) {
        self.close(reason);
        self.net.reaper.wake();
    }
}
