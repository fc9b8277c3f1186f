// SPDX-License-Identifier: GPL-2.0

//! A node's records of its resumable sessions, and the timers of their holds, as in
//! `src/driver/net/{sessions,hold}.rs`.

use super::agenda::{Lane, Task, WAKEUP};
use super::lnet::Item;
use super::node::{At, Detached};
use super::seen::Seen;
use super::transfer::Reply;
use super::World;
use ko2iblnd::base::fifo::Fifo;
use ko2iblnd::base::time::{Duration, Instant};
use ko2iblnd::proto::reason::Reason;
use ko2iblnd::proto::resume::{Action, Config, Ending, Resume};
use ko2iblnd::proto::wire::Token;

pub struct Record {
    pub machine: Resume,
    /// The connection that has the session.
    pub owner: At,
    /// What was meant for the session while it had no established connection.
    pub parked: Vec<Parked>,
    /// When the hold must have ended: by its limit, and by the first deadline of the messages that it
    /// had when it was last stopped.
    pub end_by: [Option<Instant>; 2],
}

#[derive(Debug)]
pub enum Parked {
    Answer(Reply),
    Send(Item),
}

impl Record {
    fn config(&self, config: Config) -> Config {
        Config {
            wanted: config.wanted || !self.parked.is_empty(),
            ..config
        }
    }
}

/// The token of the session that began on this link.
pub fn token_of(link: usize) -> Token {
    Token(0x70_6b65_6e00_0000 + link as u64)
}

impl World {
    pub(super) fn owned_by(&mut self, at: At) -> Option<&mut Record> {
        let mut records = self.sessions[at.side].iter_mut();
        records.find(|it| it.owner.link == at.link)
    }

    pub(super) fn named(&mut self, side: usize, token: Token) -> Option<&mut Record> {
        let mut records = self.sessions[side].iter_mut();
        records.find(|it| it.machine.token() == token)
    }

    /// The record of the session that an end has, had or was dialled for.
    pub(super) fn session_of(&mut self, at: At) -> Option<&mut Record> {
        self.named(at.side, token_of(self.links[at.link].session))
    }

    pub(super) fn is_holding(&self, side: usize) -> bool {
        let mut records = self.sessions[side].iter();
        records.any(|it| it.machine.broke_at().is_some())
    }

    pub(super) fn note_holds(&mut self, side: usize) {
        let holding = self.is_holding(side);
        if let Some(peer) = &mut self.nodes[side].peer {
            peer.set_holding(holding);
            self.wake_if_asked(side);
        }
    }

    /// Tells the session that a connection has, or was dialled for, that it is closing.
    pub(super) fn tell_session(&mut self, at: At, reason: Reason) {
        let (now, holds) = (self.agenda.now, self.nodes[at.side].settings.holds);
        let conn = self.links[at].conn();
        let resumable = conn.session().is_some_and(|it| it.is_resumable());
        let redialled = conn.redialled();
        if let Some(record) = self.owned_by(at) {
            record.machine.handle_close(reason, resumable, now);
            let longest = match holds.has_other_route {
                true => Duration::secs(1),
                false => holds.limit,
            };
            record.end_by[0].get_or_insert(now.after(longest));
            let goes_on = record.machine.is_stopping();
            let offered = self.links[self.links[at.link].session].offered;
            assert!(offered == [true; 2] || !goes_on, "held without the feature");
            self.books(at).0.ended |= !goes_on || reason.is_deliberate() && resumable;
            self.note_holds(at.side);
        } else if let Some(record) = redialled.and_then(|it| self.named(at.side, it)) {
            record.machine.handle_failed_attempt(reason);
        }
    }

    /// Keeps a session whose queue pair has been destroyed.
    pub(super) fn hold(&mut self, at: At, mut detached: Detached) {
        for item in detached.take_finished().drain() {
            self.finish(at, item);
        }
        let (stopped, deadline) = (
            detached.stopped(),
            Self::check_deadlines(detached.channel()),
        );
        if let Some(stopped) = stopped {
            let arrivals = self.books(at).0.arrivals;
            assert_eq!(stopped.position.received, arrivals, "a wrong count");
        }
        self.links[at].conn().restore_session(detached);
        let now = self.agenda.now;
        let record = self.owned_by(at).unwrap();
        record.machine.handle_stopped(stopped);
        record.end_by[1] = deadline.map(|it| it.max(now));
        if !record.machine.is_held() {
            self.agenda.soon(at.side, Lane::Cm, Task::Reap(at));
        }
        self.note_holds(at.side);
        self.with_peer(at.side, |peer, _| peer.wake());
    }

    fn hold_config(&self, side: usize) -> Option<Config> {
        let node = &self.nodes[side];
        let peer = node.peer.as_ref().filter(|it| it.is_holding())?;
        Some(Config {
            wanted: peer.wants_connection(),
            last_heard: self.agenda.now,
            incarnation: peer.incarnation(),
            ..node.settings.holds
        })
    }

    pub(super) fn next_for_holds(&self, side: usize) -> Option<Instant> {
        let config = self.hold_config(side)?;
        let records = self.sessions[side].iter();
        records
            .filter_map(|it| it.machine.poll_timeout(&it.config(config)))
            .min()
    }

    /// Starts the attempts that are due, and ends the holds that are over.
    pub(super) fn visit_holds(&mut self, side: usize) {
        let now = self.agenda.now;
        while let Some((action, owner)) = self.hold_config(side).and_then(|config| {
            let mut records = self.sessions[side].iter_mut();
            records.find_map(|it| Some((it.machine.poll(&it.config(config), now)?, it.owner)))
        }) {
            self.note_holds(side);
            match action {
                Action::End(reason, ending) => {
                    if ending.is_lost() {
                        self.with_peer(side, |peer, _| peer.handle_lost_hold(reason));
                    }
                    self.saw(match ending {
                        Ending::Expired => Seen::HoldExpired,
                        Ending::Crowded => Seen::HoldCrowded,
                        Ending::Closed(_) => Seen::HoldRefused,
                    });
                    self.give_up(owner, reason);
                }
                Action::Dial(redial) => self.redial(owner, redial),
            }
        }
    }

    /// Ends all of a node's holds at once.
    pub(super) fn end_holds(&mut self, side: usize, reason: Reason) {
        let is_held = |it: &&mut Record| it.machine.broke_at().is_some();
        while let Some(record) = self.sessions[side].iter_mut().find(is_held) {
            record.machine.end(Ending::Closed(reason));
            let owner = record.owner;
            self.note_holds(side);
            self.saw(Seen::HoldClosed);
            self.give_up(owner, reason);
        }
    }

    fn give_up(&mut self, owner: At, reason: Reason) {
        self.books(owner).0.ended = true;
        self.close(owner, reason);
        if self.links[owner].qp.is_destroyed {
            self.agenda.soon(owner.side, Lane::Cm, Task::Reap(owner));
        }
    }

    /// Removes the record of a session that has ended, and fails what was parked for it.
    pub(super) fn forget_session(&mut self, at: At) {
        let records = &mut self.sessions[at.side];
        if let Some(index) = records.iter().position(|it| it.owner.link == at.link) {
            let record = records.remove(index);
            assert!(record.machine.has_ended(), "a session in use is forgotten");
            self.replay(at, record.parked);
        }
    }

    pub(super) fn assert_holds_end_on_time(&self) {
        for record in self.sessions.iter().flatten() {
            let first = record.end_by.into_iter().flatten().min();
            let end_by = record.machine.broke_at().and(first);
            let in_time = end_by.map_or(true, |it| self.agenda.now <= it.after(WAKEUP));
            assert!(in_time, "a hold outlasts its limit or a deadline");
        }
    }
}
