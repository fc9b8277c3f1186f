// SPDX-License-Identifier: GPL-2.0

//! Fixtures that several tests share.

pub use crate::list::List;
use ko2iblnd::base::fifo::Fifo;
use ko2iblnd::base::queues::AdapterLimits;
use ko2iblnd::base::time::Instant;
use ko2iblnd::proto::channel::{Request, Role, Tx, TxState};
use ko2iblnd::proto::handshake::{Agreement, Trailers};
use ko2iblnd::proto::nid::{Endpoint, Incarnation, Nid};
use ko2iblnd::proto::outcome::Outcome;
use ko2iblnd::proto::peer::Member;
use ko2iblnd::proto::tunables::Tunables;
use ko2iblnd::proto::wire::{Features, Message, Trailer, Version};
use proptest::test_runner::{Config, RngSeed};

/// The C driver's parameter defaults.
pub const MODULE: Tunables = Tunables {
    peer_timeout: 180,
    peer_credits: 8,
    peer_buffer_credits: 0,
    credits: 256,
    peercredits_hiw: 0,
    map_on_demand: 1,
    concurrent_sends: 0,
    fmr_pool_size: 512,
    fmr_flush_trigger: 384,
    fmr_cache: 1,
    timeout: 50,
    conns_per_peer: 1,
    ntx: 512,
    tos: -1,
};

/// What LNet hands over when the user has set nothing.
pub const UNSET: Tunables = Tunables {
    peer_timeout: -1,
    peer_credits: -1,
    peer_buffer_credits: -1,
    credits: -1,
    peercredits_hiw: 0,
    map_on_demand: u32::MAX,
    concurrent_sends: 0,
    fmr_pool_size: 0,
    fmr_flush_trigger: 0,
    fmr_cache: 0,
    timeout: 0,
    conns_per_peer: 0,
    ntx: 0,
    tos: -1,
};

/// Soft-RoCE.
pub const RXE: AdapterLimits = AdapterLimits {
    max_wr: 1 << 20,
    max_cqe: 32767,
    max_sge: 32,
    software: true,
};

/// A ConnectX adapter.
pub const MLX5: AdapterLimits = AdapterLimits {
    max_wr: 8192,
    max_cqe: (1 << 22) - 1,
    max_sge: 30,
    software: false,
};

/// Makes a property test try the same cases on every run.
pub fn seeded() -> Config {
    Config {
        rng_seed: RngSeed::Fixed(0),
        ..Config::default()
    }
}

/// Storage for a channel, a table or a timer wheel.
pub fn storage<T: Default>(len: usize) -> Vec<T> {
    std::iter::repeat_with(T::default).take(len).collect()
}

/// A message that has nothing but the protocol's state.
#[derive(Debug)]
pub struct Letter(pub TxState);

impl Letter {
    pub fn new(request: Request, len: u32) -> Box<Self> {
        Box::new(Self(TxState::new(request.into(), len)))
    }
}

/// An empty immediate message.
impl Default for Letter {
    fn default() -> Self {
        Self(TxState::new(Role::Immediate, 0))
    }
}

impl Tx for Letter {
    fn state(&self) -> &TxState {
        &self.0
    }

    fn state_mut(&mut self) -> &mut TxState {
        &mut self.0
    }
}

/// How each of these messages has ended.
pub fn outcomes(ended: List<Letter>) -> Vec<Outcome> {
    ended.iter().map(|letter| letter.0.outcome).collect()
}

/// A handle on a connection.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Number(pub u64);

impl Member for Number {
    fn number(&self) -> u64 {
        self.0
    }
}

/// 192.0.2.1@o2ib and 192.0.2.2@o2ib.
pub const A: Endpoint = Endpoint {
    nid: Nid(0x0005_0000_c000_0201),
    stamp: Incarnation(0x0006_636f_1803_c267),
};
pub const B: Endpoint = Endpoint {
    nid: Nid(0x0005_0000_c000_0202),
    stamp: Incarnation(0x0006_636f_186d_34d7),
};

pub fn seconds(n: u64) -> Instant {
    Instant(n * 1_000_000_000)
}

/// A's view of a connection with a C driver at B.
pub fn agreement(version: Version, depth: u16) -> Agreement {
    Agreement {
        version,
        depth,
        max_frags: 257,
        local: A,
        peer: B,
        trailers: Trailers::None,
    }
}

/// A node that offers everything.
pub const FULL: Trailer = Trailer {
    features: Features::ALL,
    max_receive: 36864,
    max_send: 36864,
    port_mtu: 4096,
    timeout: 50,
    peer_credits: 8,
    token: 0,
};

/// A's view of a connection at depth 8, on which trailers have got this far.
pub fn with_trailers(trailers: Trailers) -> Agreement {
    Agreement {
        trailers,
        ..agreement(Version::V2, 8)
    }
}

/// A message as it would be sent, payload and all.
pub fn encoded(message: &Message<'_>) -> Vec<u8> {
    let mut bytes = vec![0xee; 4096];
    let head = message.encode(&mut bytes).unwrap();
    bytes.truncate(head);
    bytes.extend_from_slice(message.body.payload());
    bytes
}

/// One line of the capture file.
pub struct Capture {
    pub from_a: bool,
    pub name: &'static str,
    pub bytes: Vec<u8>,
}

pub fn captures() -> Vec<Capture> {
    include_str!("../data/c-driver-messages.txt")
        .lines()
        .filter(|line| !line.is_empty() && !line.starts_with('#'))
        .map(|line| {
            let [direction, name, len, hex] = line.split(' ').collect::<Vec<_>>()[..] else {
                panic!("not four columns: {line}");
            };
            let byte = |at| u8::from_str_radix(&hex[at..at + 2], 16).unwrap();
            let bytes: Vec<u8> = (0..hex.len()).step_by(2).map(byte).collect();
            assert_eq!(len.parse(), Ok(bytes.len()));
            Capture {
                from_a: direction == "A>B",
                name,
                bytes,
            }
        })
        .collect()
}

/// The captured message with this name that follows `skip` others with it.
pub fn captured(name: &str, skip: usize) -> Vec<u8> {
    let mut named = captures().into_iter().filter(|it| it.name == name);
    named.nth(skip).unwrap().bytes
}

/// A copy of `bytes` with `field` written at offset `at`.
pub fn patched(bytes: &[u8], at: usize, field: &[u8]) -> Vec<u8> {
    let mut bytes = bytes.to_vec();
    bytes[at..at + field.len()].copy_from_slice(field);
    bytes
}

/// An LNet header: ACK is type 0, PUT 1, GET 2 and REPLY 3.
pub fn lnet_header(kind: u8, payload_len: u32) -> [u8; 72] {
    let mut header = [0; 72];
    header[24] = kind;
    header[28..32].copy_from_slice(&payload_len.to_le_bytes());
    header
}
