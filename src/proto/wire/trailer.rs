// SPDX-License-Identifier: GPL-2.0

//! The trailer that extends the C driver's handshake: a node's feature bits, and a list of values.

use super::bytes::{Reader, Writer};
use super::Malformed;
use core::fmt;

/// Identifies a trailer as this driver's. Without it no feature is enabled.
const TAG: [u8; 8] = *b"o2ib-rs1";
const VALUE_SIZE: u8 = 4;
/// The type and the size of the one value that is longer.
const TOKEN: [u8; 2] = [6, 8];

/// Abilities beyond the C driver's.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Features(pub u32);

impl Features {
    pub const NONE: Self = Self(0);
    /// A reply shorter than a GET_REQ's sink is written in full.
    pub const SHORT_GET: Self = Self(1);
    /// A DONE may be a SEND with invalidate, for the key of the transfer that it ends.
    pub const REMOTE_INVALIDATE: Self = Self(2);
    /// A list of values follows the bits.
    pub const VALUES: Self = Self(4);
    /// An IMMEDIATE may be as large as the trailers' `max_send` and `max_receive` allow.
    pub const EAGER: Self = Self(8);
    /// PULL_REQ and PULL_DONE.
    pub const PULL: Self = Self(16);
    /// Messages are numbered.
    pub const SEQUENCE: Self = Self(32);
    /// ECHO_REQ and ECHO_REP.
    pub const ECHO: Self = Self(64);
    pub const GOODBYE: Self = Self(128);
    /// A session whose connection breaks goes on over a new one.
    pub const RESUME: Self = Self(256);
    pub const ALL: Self = Self(511);

    /// The names of the features, in the order of their bits.
    const NAMES: [&'static str; 9] = [
        "short_get",
        "remote_invalidate",
        "values",
        "eager",
        "pull",
        "sequence",
        "echo",
        "goodbye",
        "resume",
    ];

    pub const fn with(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }

    pub const fn without(self, other: Self) -> Self {
        Self(self.0 & !other.0)
    }

    pub const fn within(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }

    pub fn has(self, other: Self) -> bool {
        self.within(other) == other
    }
}

/// The names of the known features that are set, separated by commas.
impl fmt::Display for Features {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let named = Self::NAMES.into_iter().zip(0..u32::BITS);
        let mut separator = "";
        for (name, _) in named.filter(|(_, bit)| self.has(Self(1 << bit))) {
            write!(f, "{}{name}", core::mem::replace(&mut separator, ", "))?;
        }
        Ok(())
    }
}

/// A node's features and values. A value of 0 means that it was not sent.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Trailer {
    pub features: Features,
    /// The largest message that the node can receive, and the largest that it can send.
    pub max_receive: u32,
    pub max_send: u32,
    /// These three are not negotiated. They let the peer report a setting that disagrees with its
    /// own.
    pub port_mtu: u32,
    pub timeout: u32,
    pub peer_credits: u32,
    /// Only in a CONNACK: the [`super::Token`] by which the session can be resumed.
    pub token: u64,
}

impl From<Features> for Trailer {
    fn from(features: Features) -> Self {
        Self {
            features,
            ..Self::default()
        }
    }
}

impl Trailer {
    /// Each value, with its type on the wire.
    fn values(&mut self) -> [(u8, &mut u32); 5] {
        [
            (1, &mut self.max_receive),
            (2, &mut self.max_send),
            (3, &mut self.port_mtu),
            (4, &mut self.timeout),
            (5, &mut self.peer_credits),
        ]
    }

    /// Decodes the rest of a message as a trailer. Returns `None` if it does not begin with
    /// [`TAG`].
    pub(super) fn decode(mut reader: Reader<'_>) -> Result<Option<Self>, Malformed> {
        let (Some(&TAG), Some(bits)) = (reader.array(), reader.u32()) else {
            return Ok(None);
        };
        let mut this = Self::from(Features(bits));
        while this.features.has(Features::VALUES) && !reader.rest.is_empty() {
            this.decode_value(&mut reader).ok_or(Malformed::Trailer)?;
        }
        Ok(Some(this))
    }

    fn decode_value(&mut self, reader: &mut Reader<'_>) -> Option<()> {
        let &[kind, len] = reader.array()?;
        let mut bytes = Reader::new(reader.slice(len.into())?, reader.order);
        if kind == TOKEN[0] {
            self.token = bytes.u64().filter(|_| len == TOKEN[1])?;
        } else if let Some((_, value)) = self.values().into_iter().find(|(known, _)| *known == kind)
        {
            *value = bytes.u32().filter(|_| len == VALUE_SIZE)?;
        }
        Some(())
    }

    /// Returns the position after the trailer.
    pub(super) fn encode(mut self, mut writer: Writer<'_>) -> Option<usize> {
        writer.slice(&TAG)?;
        writer.u32(self.features.0)?;
        let listed = self.features.has(Features::VALUES);
        let values = self.values().into_iter();
        values
            .filter(|(_, value)| listed && **value != 0)
            .try_for_each(|(kind, value)| {
                writer.slice(&[kind, VALUE_SIZE])?;
                writer.u32(*value)
            })?;
        if listed && self.token != 0 {
            writer.slice(&TOKEN)?;
            writer.u64(self.token)?;
        }
        Some(writer.at)
    }
}
