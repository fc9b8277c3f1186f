// SPDX-License-Identifier: GPL-2.0

//! The connection and peer machines of node A, one rule at a time. The test plays the rest.

mod conn;
mod liveness;
mod peer;

use crate::support::{
    agreement, encoded, outcomes, seconds, storage, with_trailers, Letter, List, Number, A, B, FULL,
};
use ko2iblnd::base::cm::{CmEvent, Event, Rejection};
use ko2iblnd::base::errno::Errno;
use ko2iblnd::base::fifo::Fifo;
use ko2iblnd::base::queues::Fault;
use ko2iblnd::base::time::{Duration, Instant};
use ko2iblnd::proto::channel::*;
use ko2iblnd::proto::conn::{Action, Closed, Conn, Ends, Local, Origin};
use ko2iblnd::proto::handshake::{Agreement, Offer, Trailers};
use ko2iblnd::proto::outcome::{Failure, Health};
use ko2iblnd::proto::peer::{EstablishResult, Peer};
use ko2iblnd::proto::phase::Phase;
use ko2iblnd::proto::reason::Reason;
use ko2iblnd::proto::wire::{Features, Version};

const TIMEOUT: Duration = Duration::secs(50);
const ENDS: Ends = Ends {
    local: A,
    peer: B.nid,
    service: 987,
};
const LOCAL: Local = Local {
    limits: Limits {
        mark: 4,
        sends: 8,
        requests: 2,
    },
    trailer: FULL,
    iwarp: false,
};

type Machine = Conn<Vec<Slot<Box<Letter>>>, List<Letter>>;

fn event(event: Event, data: &[u8]) -> CmEvent<'_> {
    CmEvent {
        event,
        status: -5,
        data,
        rejection: Rejection::Other,
    }
}

/// What A agrees to when a C driver dials it.
fn negotiated() -> Agreement {
    agreement(Version::V2, 8)
}

/// B's acceptance of `Offer::new(8)`.
fn connack() -> Vec<u8> {
    let theirs = Agreement {
        local: B,
        peer: A,
        ..negotiated()
    };
    encoded(&theirs.accept(&Features::NONE.into(), false))
}

/// A peer and its connections, numbered from 0.
struct Rig {
    peer: Peer<List<Number>, List<Letter>>,
    conns: Vec<Machine>,
    now: Instant,
}

impl Rig {
    fn new() -> Self {
        Self {
            peer: Peer::new(seconds(0)),
            conns: Vec::new(),
            now: seconds(0),
        }
    }

    /// One whose only connection has been in `phase` since time zero. It dialled, unless accepting.
    fn in_phase(phase: Phase) -> Self {
        let mut rig = Self::new();
        if phase == Phase::Accepting {
            rig.attempt(Origin::Accepted(negotiated()));
            return rig;
        }
        rig.attempt(Origin::Dialled(Offer::new(8)));
        while rig.conns[0].phase() != phase {
            match rig.conns[0].phase() {
                Phase::ResolvingAddress => _ = rig.hear(0, Event::AddrResolved),
                Phase::ResolvingRoute => _ = rig.hear(0, Event::RouteResolved),
                Phase::Connecting => _ = rig.establish(0, negotiated(), LOCAL),
                _ => _ = rig.close(0, Reason::Requested),
            }
        }
        rig
    }

    fn clock(&self) -> Clock {
        Clock {
            now: self.now,
            timeout: TIMEOUT,
        }
    }

    fn attempt(&mut self, origin: Origin) -> usize {
        let number = self.conns.len();
        self.conns.push(Conn::new(origin, self.now));
        self.peer
            .handle_attempt(Box::new(Number(number as u64)))
            .unwrap();
        number
    }

    fn hear(&mut self, number: usize, what: Event) -> Option<Action> {
        self.conns[number].handle_cm(&event(what, &connack()), &ENDS, self.now)
    }

    fn establish(
        &mut self,
        number: usize,
        agreement: Agreement,
        local: Local,
    ) -> EstablishResult<Number, List<Letter>> {
        self.hear(number, Event::Established);
        let (conn, slots) = (&mut self.conns[number], storage(local.limits.slots(8)));
        conn.prepare(agreement, local, slots, self.now);
        self.peer.establish(number as u64, conn, self.now)
    }

    /// Accepts a connection, and gives its number.
    fn accept(&mut self, agreement: Agreement, local: Local) -> usize {
        let number = self.attempt(Origin::Accepted(agreement));
        assert!(matches!(
            self.establish(number, agreement, local),
            EstablishResult::Dispatch(_)
        ));
        number
    }

    fn close(&mut self, number: usize, reason: Reason) -> Option<Closed> {
        self.peer
            .close(number as u64, &mut self.conns[number], reason, self.now, 0)
    }
}
