// SPDX-License-Identifier: GPL-2.0

//! A node's record of the other: it gives the machine its events, and carries out its actions.

use super::agenda::{Task, TIMEOUT, WAKEUP};
use super::lnet::{Item, Part};
use super::node::{At, Dialect, Link};
use super::seen::Seen;
use super::World;
use crate::support::{List, Number};
use ko2iblnd::base::cm::Event;
use ko2iblnd::base::errno::Errno;
use ko2iblnd::base::fifo::Fifo;
use ko2iblnd::base::time::{Duration, Instant};
use ko2iblnd::proto::channel::Slot;
use ko2iblnd::proto::conn::{self, Origin};
use ko2iblnd::proto::handshake::Offer;
use ko2iblnd::proto::outcome::Failure;
use ko2iblnd::proto::peer::{self, Action, Config, Route};
use ko2iblnd::proto::reason::Reason;
use ko2iblnd::proto::wire::Version;

type Peer = peer::Peer<List<Number>, List<Part>>;
type Conn = conn::Conn<Vec<Slot<Item>>, List<Part>>;

impl World {
    /// Gives an event to a node's record, which is made if there is none.
    pub(super) fn with_peer<R>(
        &mut self,
        side: usize,
        event: impl FnOnce(&mut Peer, Instant) -> R,
    ) -> R {
        let now = self.agenda.now;
        if self.nodes[side].peer.is_none() {
            self.nodes[side].peer = Some(Peer::new(now));
            self.set_timer(side);
        }
        let result = event(self.nodes[side].peer.as_mut().unwrap(), now);
        self.wake_if_asked(side);
        result
    }

    /// Gives an event to a connection and its peer together, with a random number.
    pub(super) fn with_both<R>(
        &mut self,
        at: At,
        event: impl FnOnce(&mut Peer, &mut Conn, Instant, u32) -> R,
    ) -> R {
        let peer = self.nodes[at.side]
            .peer
            .as_mut()
            .expect("a record that has a connection stays");
        let result = event(
            peer,
            self.links[at].conn(),
            self.agenda.now,
            self.agenda.rng.u32(..),
        );
        self.wake_if_asked(at.side);
        result
    }

    pub(super) fn wake_if_asked(&mut self, side: usize) {
        let node = &mut self.nodes[side];
        if node.peer.as_mut().is_some_and(Peer::take_wakeup) {
            let when = self
                .agenda
                .now
                .after(Duration(self.agenda.rng.u64(..WAKEUP.0)));
            self.agenda
                .wake_by(&mut node.timer, when, Task::PeerTimer(side));
        }
    }

    fn config(&self, side: usize) -> Config {
        Config {
            timeout: TIMEOUT,
            conns_per_peer: self.nodes[side].settings.tunables.conns_per_peer,
            depth: self.nodes[side].host.max_depth,
            active: true,
            last_heard: Instant::PAST,
        }
    }

    fn set_timer(&mut self, side: usize) {
        let (config, holds) = (self.config(side), self.next_for_holds(side));
        let node = &mut self.nodes[side];
        let own = node
            .peer
            .as_ref()
            .and_then(|peer| peer.poll_timeout(&config));
        if let Some(when) = [own, holds].into_iter().flatten().min() {
            assert!(when > self.agenda.now, "something is due, and yet not done");
            self.agenda
                .wake_by(&mut node.timer, when, Task::PeerTimer(side));
        }
    }

    /// Whether a node's record needs no timer to get anywhere.
    pub(super) fn peer_is_quiet(&self, side: usize) -> bool {
        let (node, now) = (&self.nodes[side], self.agenda.now);
        let soon = node.timer.is_some_and(|timer| timer.since(now) <= WAKEUP);
        !soon
            && node.peer.as_ref().map_or(true, |peer| {
                let summary = peer.summary(now);
                !summary.held && (summary.connections > 0 || !summary.is_listed())
            })
    }

    pub(super) fn start(&mut self, side: usize) {
        if let Some(depth) = self.depth {
            self.nodes[side].deepen(depth);
        }
        if self.iwarp || !self.may_resume[side] {
            self.nodes[side].settings.withhold_resuming();
        }
        if self.trace {
            println!("{:#?}", self.nodes[side].settings);
        }
        if self.nodes[side].settings.persistent {
            self.with_peer(side, |peer, _| peer.persist());
        }
    }

    pub(super) fn dispatch(&mut self, side: usize, item: Item) {
        if !self.nodes[side].up {
            return self.ledger.fail_unsent(item, Reason::Shutdown.failure());
        }
        match self.with_peer(side, |peer, now| peer.send(item, || now)) {
            Route::Via(number, item) => self.prepare(At::of(side, number), item),
            Route::Queued => {}
            Route::Retired(_) => panic!("a retired record was kept"),
        }
    }

    pub(super) fn visit(&mut self, side: usize) {
        self.visit_holds(side);
        let (config, now) = (self.config(side), self.agenda.now);
        while let Some(action) = self.nodes[side]
            .peer
            .as_mut()
            .and_then(|peer| peer.poll(&config, now))
        {
            match action {
                Action::ReportDown(last_alive) => {
                    assert!(
                        self.faulty && last_alive <= now,
                        "a healthy peer is reported down"
                    );
                    let connected = self.ends_of(side).any(|at| self.links[at].is_established());
                    assert!(!connected, "a connected peer is reported down");
                    assert!(!self.is_holding(side), "a held peer is reported down");
                    self.saw(Seen::ReportedDown);
                }
                Action::Fail(items, failure) => self.fail_all(items, failure),
                Action::Expire {
                    tx,
                    failure,
                    waited,
                    ..
                } => {
                    assert!(self.troubled, "no connection was made in time");
                    assert_eq!(waited, Duration::secs(35));
                    self.ledger.fail_unsent(tx, failure);
                }
                Action::Dial(offer) => self.dial(side, offer),
                Action::Retire => {
                    let in_use =
                        |at: At| self.links[at].conn.is_some() && !self.links[at].is_closing();
                    assert!(!self.ends_of(side).any(in_use), "a record in use retires");
                    assert!(!self.is_holding(side), "a held peer is forgotten");
                    assert!(self.nodes[side].peer.take().unwrap().retire_if_idle(now));
                    self.saw(Seen::Retired);
                }
            }
        }
        self.set_timer(side);
    }

    fn fail_all(&mut self, mut items: List<Part>, failure: Failure) {
        items
            .drain()
            .for_each(|item| self.ledger.fail_unsent(item, failure));
    }

    fn dial(&mut self, side: usize, mut offer: Offer) {
        let node = &mut self.nodes[side];
        if std::mem::take(&mut node.short_of_memory) {
            let (reason, random) = (
                Reason::Local("dial", Errno::ENOMEM),
                self.agenda.rng.u32(..),
            );
            return self.with_peer(side, |peer, now| {
                peer.handle_dial_failure(reason, now, random)
            });
        }
        if node.settings.dialect == Dialect::Version1 {
            (offer.version, offer.depth) = (Version::V1, 8);
        }
        let at = self.new_link(side, None);
        self.begin(at, Origin::Dialled(offer));
        self.signal(at, Event::AddrResolved, &[]);
    }

    /// Makes a link for a new session, or for that of the link that it `replaces`. Returns its end on
    /// this `side`.
    pub(super) fn new_link(&mut self, side: usize, replaces: Option<usize>) -> At {
        let (link, old) = (self.links.len(), replaces.map(|it| &self.links[it]));
        self.links.push(Link {
            session: old.map_or(link, |old| old.session),
            extended: old.is_some_and(|old| old.extended),
            injured: self.is_out(0) || self.is_out(1),
            ..Link::default()
        });
        self.books.push(Default::default());
        At { link, side }
    }

    /// Closes all of a node's connections, and fails what waits. After a `crash` its peer hears
    /// nothing.
    pub(super) fn clear(&mut self, side: usize, reason: Reason, crash: bool) {
        let conns: Vec<_> = self.with_peer(side, |peer, _| {
            peer.begin_clear(reason);
            peer.conns().copied().collect()
        });
        for at in conns.into_iter().map(|number| At::of(side, number)) {
            self.links[at.link].injured = true;
            self.links[at.link].cut |= crash;
            self.close(at, reason);
        }
        self.end_holds(side, reason);
        let is_held = self.with_peer(side, |peer, now| peer.summary(now).held);
        assert!(!is_held, "a hold outlasts a disconnect or a shutdown");
        if let Some((items, failure)) = self.with_peer(side, |peer, _| peer.end_clear()) {
            self.fail_all(items, failure);
        }
    }
}
