// SPDX-License-Identifier: GPL-2.0

//! The state of the two nodes, and of the connections between them.

use super::cm::Signal;
use super::fabric::QueuePair;
use super::lnet::{Item, LetterId, Part};
use crate::support::{List, Number, FULL, MLX5, MODULE, RXE, UNSET};
use fastrand::Rng;
use ko2iblnd::base::queues::AdapterLimits;
use ko2iblnd::base::time::Instant;
use ko2iblnd::proto::channel::{Channel, QueueCounts, Slot};
use ko2iblnd::proto::conn::{self, Conn};
use ko2iblnd::proto::handshake::{Agreement, Host};
use ko2iblnd::proto::nid::{Endpoint, Incarnation, Nid};
use ko2iblnd::proto::peer::Peer;
use ko2iblnd::proto::phase::Phase;
use ko2iblnd::proto::route::DirectGet;
use ko2iblnd::proto::sizing;
use ko2iblnd::proto::tunables::Tunables;
use ko2iblnd::proto::wire::{Features, Order, Trailer};
use std::collections::VecDeque;
use std::ops::{Index, IndexMut};

type Slots = Vec<Slot<Item>>;
pub type Session = conn::Session<Slots, List<Part>>;

/// How much of the protocol a node admits to.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Dialect {
    Version1,
    /// Version 2 without trailers, like the C driver.
    Plain,
    Extended(Trailer),
}

#[derive(Clone, Copy, Debug)]
pub struct Settings {
    pub tunables: Tunables,
    pub adapter: AdapterLimits,
    pub dialect: Dialect,
    pub order: Order,
    pub summed: bool,
    pub direct_get: DirectGet,
    pub persistent: bool,
    /// A cap on the send queue, to fill it with little traffic.
    pub send_slots: u32,
}

pub fn pick<T: Copy>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())]
}

impl Settings {
    fn random(rng: &mut Rng) -> Self {
        let module = Tunables {
            credits: pick(rng, &[1, 3, 4, 5, 256, 256, 256, 256]),
            peer_credits: pick(rng, &[8, 8, 8, 9, 16, 32, 32, 255]),
            peercredits_hiw: pick(rng, &[0, 0, 6, 255]),
            concurrent_sends: pick(rng, &[0, 1, 1, 512]),
            conns_per_peer: pick(rng, &[1, 1, 1, 2, 3]),
            ..MODULE
        };
        let size = |rng: &mut Rng| pick(rng, &[0, 4096, 20480, 36864, 36864]);
        let mask = Features(rng.u32(..512)).with(Features::SHORT_GET);
        let some = Trailer {
            features: mask.within(Features::ALL),
            max_receive: size(rng),
            max_send: size(rng),
            ..FULL
        };
        let few = Features::SHORT_GET.with(Features::REMOTE_INVALIDATE);
        Self {
            tunables: UNSET.resolve(&module).unwrap(),
            adapter: pick(rng, &[RXE, MLX5]),
            dialect: match rng.u8(..8) {
                0 => Dialect::Version1,
                1 => Dialect::Plain,
                2 => Dialect::Extended(few.into()),
                3 | 4 => Dialect::Extended(some),
                _ => Dialect::Extended(FULL),
            },
            order: pick(rng, &[Order::Little, Order::Little, Order::Big]),
            summed: rng.u8(..16) == 0,
            direct_get: DirectGet::from_parameter(rng.bool().into()),
            persistent: rng.u8(..4) == 0,
            send_slots: pick(rng, &[2, 5, 12, u32::MAX, u32::MAX]),
        }
    }

    pub fn trailer(&self) -> Trailer {
        match self.dialect {
            Dialect::Extended(trailer) => trailer,
            _ => Trailer::default(),
        }
    }
}

pub struct Node {
    pub settings: Settings,
    pub host: Host,
    pub up: bool,
    /// Its record of the other node, if it has one. A connection's number is its link's.
    pub peer: Option<Peer<List<Number>, List<Part>>>,
    pub timer: Option<Instant>,
    /// Its next attempt will find no memory.
    pub short_of_memory: bool,
}

impl Node {
    pub fn new(side: usize, life: u64, rng: &mut Rng) -> Self {
        let settings = Settings::random(rng);
        let local = Endpoint {
            nid: Nid(0x0005_0000_c000_0201 + side as u64),
            stamp: Incarnation(life),
        };
        Self {
            settings,
            host: Host {
                local,
                max_depth: sizing::max_depth(&settings.tunables, &settings.adapter),
            },
            up: true,
            peer: None,
            timer: None,
            short_of_memory: false,
        }
    }

    /// Gives it `peer_credits`, one connection and otherwise the default tunables.
    pub fn deepen(&mut self, peer_credits: i32) {
        let module = Tunables {
            peer_credits,
            ..MODULE
        };
        self.settings.tunables = UNSET.resolve(&module).unwrap();
        self.settings.send_slots = u32::MAX;
        self.host.max_depth = sizing::max_depth(&self.settings.tunables, &self.settings.adapter);
    }
}

/// Names one end of a link.
#[derive(Clone, Copy, Debug)]
pub struct At {
    pub link: usize,
    pub side: usize,
}

impl At {
    pub fn number(self) -> u64 {
        self.link as u64
    }

    /// The end that a node's record knows by this number.
    pub fn of(side: usize, Number(link): Number) -> Self {
        Self {
            link: link as usize,
            side,
        }
    }

    pub fn peer(self) -> Self {
        Self {
            side: 1 - self.side,
            ..self
        }
    }
}

/// Where an end's credits are when its channel cannot count them.
#[derive(Debug, Default)]
pub struct Books {
    /// Spent on messages whose buffers the peer has yet to release.
    pub spent: u16,
    /// Those of them that the peer keeps for a PUT's sink.
    pub sinks: u16,
    /// Handed back in messages that this end has yet to take in.
    pub returning: u16,
    /// Requests posted whose answers' buffers have yet to be released.
    pub asked: u16,
    /// Messages submitted and not yet posted, oldest first: immediate ones, and bulk requests.
    pub unposted: [VecDeque<LetterId>; 2],
}

#[derive(Default)]
pub struct End {
    /// `None` until the request reaches a passive end.
    pub conn: Option<Conn<Slots, List<Part>>>,
    pub signals: VecDeque<Signal>,
    pub qp: QueuePair,
    pub books: Books,
    pub timer: Option<Instant>,
    /// It has polled a completion.
    pub has_polled: bool,
    /// How many of its sends' completions, and of its arrivals, a pass can see by now.
    pub visible: [usize; 2],
    /// It is in the run queue.
    pub scheduled: bool,
    /// The passes that are still giving LNet a batch of messages, and will post afterwards.
    pub batches: u32,
}

impl End {
    pub fn phase(&self) -> Option<Phase> {
        self.conn.as_ref().map(Conn::phase)
    }

    pub fn is_established(&self) -> bool {
        self.phase() == Some(Phase::Established)
    }

    pub fn is_closing(&self) -> bool {
        self.phase() == Some(Phase::Closing)
    }

    pub fn conn(&mut self) -> &mut Conn<Slots, List<Part>> {
        self.conn.as_mut().expect("a connection")
    }

    pub fn open(&mut self) -> Option<&mut Session> {
        self.conn().open()
    }

    pub fn session(&self) -> Option<&Session> {
        self.conn.as_ref()?.session()
    }

    pub fn channel(&self) -> Option<&Channel<Slots, List<Part>>> {
        self.session().map(Session::channel)
    }

    pub fn agreement(&self) -> Agreement {
        *self.channel().expect("a channel").agreement()
    }

    /// Whether it needs no timer to get anywhere.
    pub fn is_quiet(&self) -> bool {
        match self.session() {
            Some(session) => session.channel().most_urgent().is_none(),
            None => self.conn.is_none() || self.is_closing(),
        }
    }
}

#[derive(Default)]
pub struct Link {
    pub ends: [End; 2],
    /// A fault has touched it, which excuses its closing.
    pub injured: bool,
    /// It carries nothing any more, not even a disconnect.
    pub cut: bool,
    /// LNet will sit on its next message for longer than the timeout.
    pub stall_next: bool,
    /// Both nodes read trailers.
    pub extended: bool,
    /// The cause that each end has put in a goodbye.
    pub goodbyes: [Option<u32>; 2],
}

impl Link {
    /// The end on this `side`, and its peer.
    pub fn both(&mut self, side: usize) -> (&mut End, &mut End) {
        let [zero, one] = &mut self.ends;
        if side == 0 {
            (zero, one)
        } else {
            (one, zero)
        }
    }

    pub fn assert_at_rest(&self) {
        for end in self.ends.iter().filter(|end| end.conn.is_some()) {
            let Some(channel) = end.channel() else {
                assert!(end.is_closing(), "a handshake never ended");
                continue;
            };
            assert!(end.is_established(), "a connection was left half made");
            assert_eq!(channel.queue_counts(), QueueCounts::default());
            if !self.injured {
                assert_eq!(channel.credits().reserved(), channel.agreement().depth);
                assert!(channel.credits().may_spend(), "credits never came back");
                assert!(!channel.has_finished(), "no pass took a finished message");
                assert!(end.qp.is_idle(), "a buffer was never posted again");
            }
        }
    }
}

impl Index<At> for Vec<Link> {
    type Output = End;

    fn index(&self, at: At) -> &End {
        &self.as_slice()[at.link].ends[at.side]
    }
}

impl IndexMut<At> for Vec<Link> {
    fn index_mut(&mut self, at: At) -> &mut End {
        &mut self.as_mut_slice()[at.link].ends[at.side]
    }
}
