// SPDX-License-Identifier: GPL-2.0

//! NIDs and incarnations, which identify the ends of a connection.

use core::fmt;
use core::net::Ipv4Addr;

/// The upper half of a NID on net `o2ib0`.
const O2IB: u32 = 5 << 16;

/// An LNet address in its 64-bit wire form.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Nid(pub u64);

impl Nid {
    /// The wildcard.
    pub const ANY: Self = Self(u64::MAX);

    pub fn new(net: u32, addr: Ipv4Addr) -> Self {
        Self((u64::from(net) << 32) | u64::from(u32::from(addr)))
    }

    /// The driver type and net number.
    pub fn net(self) -> u32 {
        (self.0 >> 32) as u32
    }

    pub fn addr(self) -> Ipv4Addr {
        Ipv4Addr::from(self.0 as u32)
    }

    /// Parses `192.0.2.1@o2ib` or `192.0.2.1@o2ib3`.
    pub fn parse(text: &str) -> Option<Self> {
        let (addr, number) = text.split_once("@o2ib")?;
        let number: u16 = match number.as_bytes().first() {
            None => 0,
            Some(b'0'..=b'9') => number.parse().ok()?,
            Some(_) => return None,
        };
        Some(Self::new(O2IB | u32::from(number), addr.parse().ok()?))
    }

    /// Parses a list separated by commas or spaces. An error holds the word that is not a NID.
    pub fn parse_list(text: &str) -> impl Iterator<Item = Result<Self, &str>> {
        text.split([',', ' ', '\t', '\n'])
            .filter(|word| !word.is_empty())
            .map(|word| Self::parse(word).ok_or(word))
    }
}

impl fmt::Display for Nid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.net() ^ O2IB {
            0 => write!(f, "{}@o2ib", self.addr()),
            number @ 1..=0xffff => write!(f, "{}@o2ib{number}", self.addr()),
            _ => write!(f, "<{:#x}>", self.0),
        }
    }
}

/// A stamp that changes each time an interface starts. Compared for equality only.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Incarnation(pub u64);

impl Incarnation {
    /// The incarnation that a CONNREQ gives for a peer whose real one is not known.
    pub const UNKNOWN: Self = Self(0);

    /// Makes an incarnation from any number, avoiding the two reserved values.
    pub fn from_seed(seed: u64) -> Self {
        Self(seed.clamp(1, u64::MAX - 1))
    }
}

/// One incarnation of one interface.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Endpoint {
    pub nid: Nid,
    pub stamp: Incarnation,
}
