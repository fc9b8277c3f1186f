// SPDX-License-Identifier: GPL-2.0

//! The state of the two nodes, and of the connections between them.

use super::agenda::TIMEOUT;
use super::cm::Signal;
use super::fabric::QueuePair;
use super::lnet::{Item, Part};
use crate::support::{List, Number, FULL, MLX5, MODULE, RXE, UNSET};
use fastrand::Rng;
use ko2iblnd::base::queues::AdapterLimits;
use ko2iblnd::base::time::{Duration, Instant};
use ko2iblnd::proto::channel::{Channel, QueueCounts, Slot};
use ko2iblnd::proto::conn::{self, Conn, DetachedSession};
use ko2iblnd::proto::handshake::{Agreement, Host};
use ko2iblnd::proto::nid::{Endpoint, Incarnation, Nid};
use ko2iblnd::proto::peer::Peer;
use ko2iblnd::proto::phase::Phase;
use ko2iblnd::proto::resume::{self, hold_limit};
use ko2iblnd::proto::route::DirectGet;
use ko2iblnd::proto::sizing;
use ko2iblnd::proto::tunables::Tunables;
use ko2iblnd::proto::wire::{Features, Order, Trailer};
use std::collections::VecDeque;
use std::ops::{Index, IndexMut};

type Slots = Vec<Slot<Item>>;
pub type Session = conn::Session<Slots, List<Part>>;
pub type Detached = DetachedSession<Slots, List<Part>>;
pub type SimChannel = Channel<Slots, List<Part>>;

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
    /// The part that does not change while the node runs.
    pub holds: resume::Config,
}

pub fn pick<T: Copy>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())]
}

pub fn default_holds() -> resume::Config {
    resume::Config {
        limit: hold_limit(-1, TIMEOUT),
        has_other_route: false,
        wanted: false,
        crowded: false,
        last_heard: Instant::PAST,
        incarnation: None,
    }
}

impl Settings {
    /// The defaults, with a send queue so short that a transfer's data can take several posts.
    pub fn plain(dialect: Dialect) -> Self {
        Self {
            tunables: UNSET.resolve(&MODULE).unwrap(),
            adapter: MLX5,
            dialect,
            order: Order::Little,
            summed: false,
            direct_get: DirectGet::Bulk,
            persistent: false,
            send_slots: 2,
            holds: default_holds(),
        }
    }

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
            holds: resume::Config {
                limit: hold_limit(pick(rng, &[-1, -1, 2, 50]), TIMEOUT),
                has_other_route: rng.u8(..8) == 0,
                crowded: rng.u8(..8) == 0,
                ..default_holds()
            },
        }
    }

    /// Makes it offer resuming, and what that needs.
    pub fn offer_resuming(&mut self) {
        let needed = [Features::VALUES, Features::SEQUENCE, Features::GOODBYE];
        let trailer = self.trailer();
        let features = needed.into_iter().fold(Features::RESUME, Features::with);
        let features = features.with(trailer.features).with(Features::SHORT_GET);
        self.dialect = Dialect::Extended(Trailer {
            features,
            ..trailer
        });
    }

    pub fn withhold_resuming(&mut self) {
        if let Dialect::Extended(trailer) = &mut self.dialect {
            trailer.features = trailer.features.without(Features::RESUME);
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
    /// Its next request to resume will be this late, or will come again this much later.
    pub late_request: Option<Duration>,
    pub repeated_request: Option<Duration>,
    /// Its LNet will take this long over the next message.
    pub lnet_delay: Option<Duration>,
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
            late_request: None,
            repeated_request: None,
            lnet_delay: None,
        }
    }

    pub fn configure(&mut self, settings: Settings) {
        self.settings = settings;
        self.host.max_depth = sizing::max_depth(&settings.tunables, &settings.adapter);
    }

    /// Gives it `peer_credits`, one connection and otherwise the default tunables.
    pub fn deepen(&mut self, peer_credits: i32) {
        let module = Tunables {
            peer_credits,
            ..MODULE
        };
        self.configure(Settings {
            tunables: UNSET.resolve(&module).unwrap(),
            send_slots: u32::MAX,
            ..self.settings
        });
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

#[derive(Default)]
pub struct End {
    /// `None` until the request reaches a passive end.
    pub conn: Option<Conn<Slots, List<Part>>>,
    pub signals: VecDeque<Signal>,
    pub qp: QueuePair,
    pub timer: Option<Instant>,
    /// It has polled a message.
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

    pub fn channel(&self) -> Option<&SimChannel> {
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
    /// The first link of its session.
    pub session: usize,
    /// On a first link: which ends offered resuming, and which know that both did.
    pub offered: [bool; 2],
    pub negotiated: [bool; 2],
    /// The last packet of its handshake has been lost.
    pub unconfirmed: bool,
    /// A fault has touched it, which excuses its closing.
    pub injured: bool,
    /// It carries nothing any more, not even a disconnect.
    pub cut: bool,
    /// LNet will sit on its next message for this long.
    pub stall_next: Option<Duration>,
    /// Both nodes read trailers.
    pub extended: bool,
    /// The cause that each end has put in a goodbye.
    pub goodbyes: [Option<u32>; 2],
}

impl Link {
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
