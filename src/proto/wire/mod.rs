// SPDX-License-Identifier: GPL-2.0

//! The bytes on the wire. `Documentation/developer/wire-protocol.md` has the layouts.

mod bytes;
mod decode;
mod encode;
mod outline;
mod position;
mod reject;
mod trailer;

use super::nid::{Endpoint, Nid};
use crate::base::frags::{Frag, RemoteKey};
use bytes::Reader;
pub use bytes::{checksum, Order, Signedness};
pub use decode::Malformed;
pub use outline::Outline;
pub use position::{Position, Token, RESUMING};
pub use reject::{Reject, Why};
pub use trailer::{Features, Trailer};

const MAGIC: u32 = 0x0be9_1b91;
/// LNet's generic magic, which a sender uses when it does not know which protocol its peer speaks.
const LNET_MAGIC: u32 = 0x4572_6963;
/// In the version field: version 2, with the message's number added to the receiver's incarnation.
const NUMBERED: u16 = 0x5312;

const HEADER_SIZE: usize = 48;
const TYPE_AT: usize = 6;
const CHECKSUM_AT: usize = 12;
const FRAG_SIZE: usize = 12;

/// The largest message that every peer can receive.
pub const MAX_MESSAGE: usize = 4096;
/// The largest message size that we ever negotiate: 32 KiB of data, and room for an RPC's header.
pub const MAX_EAGER: usize = 9 * MAX_MESSAGE;
pub const LNET_HEADER_SIZE: usize = 72;
/// Where an IMMEDIATE's payload begins.
pub const PAYLOAD_AT: usize = HEADER_SIZE + LNET_HEADER_SIZE;
/// The most bytes that one transfer moves.
pub const MAX_PAYLOAD: u32 = 1 << 20;
pub const MAX_FRAGS: u16 = 257;
/// The longest message we send, less any payload: a GET_REQ or PULL_REQ of one fragment.
pub const MAX_HEAD: usize = 148;
/// The longest message we send that has no LNet header: a NOOP with our trailer.
pub const MAX_CONTROL: usize = 96;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Version {
    V1 = 0x11,
    V2 = 0x12,
}

impl Version {
    fn from_wire(value: u16) -> Option<Self> {
        [Self::V1, Self::V2]
            .into_iter()
            .find(|v| *v as u16 == value)
    }
}

/// A message's type code.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Type {
    ConnReq = 0xc0,
    ConnAck = 0xc1,
    Noop = 0xd0,
    Immediate = 0xd1,
    PutReq = 0xd2,
    PutNak = 0xd3,
    PutAck = 0xd4,
    PutDone = 0xd5,
    GetReq = 0xd6,
    GetDone = 0xd7,
    PullReq = 0xe0,
    PullDone = 0xe1,
    EchoReq = 0xe2,
    EchoRep = 0xe3,
    Goodbye = 0xe4,
}

impl Type {
    #[inline(always)]
    fn from_wire(code: u8) -> Option<Self> {
        macro_rules! find {
            ($($kind:ident)*) => {
                $(if code == Self::$kind as u8 {
                    return Some(Self::$kind);
                })*
            };
        }
        find!(Immediate Noop PutReq PutNak PutAck PutDone GetReq GetDone);
        find!(PullReq PullDone EchoReq EchoRep Goodbye ConnReq ConnAck);
        None
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::ConnReq => "CONNREQ",
            Self::ConnAck => "CONNACK",
            Self::Noop => "NOOP",
            Self::Immediate => "IMMEDIATE",
            Self::PutReq => "PUT_REQ",
            Self::PutNak => "PUT_NAK",
            Self::PutAck => "PUT_ACK",
            Self::PutDone => "PUT_DONE",
            Self::GetReq => "GET_REQ",
            Self::GetDone => "GET_DONE",
            Self::PullReq => "PULL_REQ",
            Self::PullDone => "PULL_DONE",
            Self::EchoReq => "ECHO_REQ",
            Self::EchoRep => "ECHO_REP",
            Self::Goodbye => "GOODBYE",
        }
    }

    /// The features that must have been negotiated before this type is sent.
    pub fn needs(self) -> Features {
        match self {
            Self::PullReq | Self::PullDone => Features::PULL,
            Self::EchoReq | Self::EchoRep => Features::ECHO,
            Self::Goodbye => Features::GOODBYE,
            _ => Features::NONE,
        }
    }
}

/// The messages that end a transfer with a status.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    PutNak,
    PutDone,
    GetDone,
    PullDone,
}

/// The messages that are about the connection itself. For flow control they are NOOPs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Signal {
    /// The stamp is opaque to the receiver, which only returns it.
    EchoReq { stamp: u64 },
    /// Returns the request's stamp. Also reports how long the sender's LNet has recently held the
    /// receiver's messages, and how many of the sender's recent SENDs were late.
    EchoRep {
        stamp: u64,
        held_micros: u32,
        late: u16,
    },
    /// Carries the sender's cause for closing, as an index into [`super::reason::CAUSES`].
    Goodbye(u32),
}

/// Identifies a transfer to the side that chose the value. The other side only sends it back.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Cookie(pub u64);

/// The connection parameters in a CONNREQ, a CONNACK or a reject.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Params {
    pub depth: u16,
    pub max_frags: u16,
    pub max_message: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LnetType {
    Ack,
    Put,
    Get,
    Reply,
}

/// LNet's own header, which we carry untouched.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LnetHeader<'a>(pub &'a [u8; LNET_HEADER_SIZE]);

impl LnetHeader<'_> {
    #[inline(always)]
    fn word(self, at: usize) -> u32 {
        let mut reader = Reader::new(self.0.get(at..).unwrap_or_default(), Order::Little);
        reader.u32().unwrap_or_default()
    }

    /// The header of a GET of zero bytes from `portal`, with no source or destination.
    pub const fn empty_get(portal: u32) -> [u8; LNET_HEADER_SIZE] {
        let mut bytes = [0; LNET_HEADER_SIZE];
        bytes[24] = 2;
        [bytes[56], bytes[57], bytes[58], bytes[59]] = portal.to_le_bytes();
        bytes
    }

    /// The node that the message is for, which on a router is not this one.
    pub fn destination(self) -> Nid {
        Nid((u64::from(self.word(4)) << 32) | u64::from(self.word(0)))
    }

    pub fn kind(self) -> Option<LnetType> {
        match self.word(24) {
            0 => Some(LnetType::Ack),
            1 => Some(LnetType::Put),
            2 => Some(LnetType::Get),
            3 => Some(LnetType::Reply),
            _ => None,
        }
    }

    pub fn payload_len(self) -> u32 {
        self.word(28)
    }

    /// The portal that a GET reads from.
    pub fn get_portal(self) -> u32 {
        self.word(56)
    }

    /// The portal that a PUT writes to.
    pub fn put_portal(self) -> u32 {
        self.word(64)
    }

    /// The bytes that a GET asks for, or that any other message brings.
    pub fn bulk_len(self) -> u32 {
        match self.kind() {
            Some(LnetType::Get) => self.word(64),
            _ => self.payload_len(),
        }
    }
}

/// An RDMA descriptor: the rkey and address ranges of a sink or a source.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Descriptor<'a> {
    pub key: RemoteKey,
    first: Frag,
    /// The other fragments, still in wire form.
    rest: &'a [u8],
    order: Order,
}

impl<'a> Descriptor<'a> {
    pub fn single(key: RemoteKey, frag: Frag) -> Self {
        Self {
            key,
            first: frag,
            rest: &[],
            order: Order::Little,
        }
    }

    pub fn frags(&self) -> impl Iterator<Item = Frag> + Clone + 'a {
        let mut reader = Reader::new(self.rest, self.order);
        core::iter::once(self.first).chain(core::iter::from_fn(move || reader.frag()))
    }

    /// The total length of the fragments.
    pub fn total(&self) -> u32 {
        self.frags()
            .fold(0, |sum, frag| sum.saturating_add(frag.len))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Body<'a> {
    ConnReq(Params),
    ConnAck(Params, Option<Trailer>),
    Noop(Option<Trailer>),
    Signal(Signal),
    /// [`Message::spill`] counts the rest of the payload.
    Immediate {
        header: LnetHeader<'a>,
        payload: &'a [u8],
    },
    PutReq {
        header: LnetHeader<'a>,
        cookie: Cookie,
    },
    PutAck {
        source: Cookie,
        cookie: Cookie,
        sink: Descriptor<'a>,
    },
    GetReq {
        header: LnetHeader<'a>,
        cookie: Cookie,
        sink: Descriptor<'a>,
    },
    PullReq {
        header: LnetHeader<'a>,
        cookie: Cookie,
        source: Descriptor<'a>,
    },
    /// `status` is a byte count or a negative error number.
    End {
        kind: Ending,
        cookie: Cookie,
        status: i32,
    },
}

impl<'a> Body<'a> {
    #[inline(always)]
    pub fn kind(&self) -> Type {
        match self {
            Self::ConnReq(_) => Type::ConnReq,
            Self::ConnAck(..) => Type::ConnAck,
            Self::Noop(_) => Type::Noop,
            Self::Immediate { .. } => Type::Immediate,
            Self::PutReq { .. } => Type::PutReq,
            Self::PutAck { .. } => Type::PutAck,
            Self::GetReq { .. } => Type::GetReq,
            Self::PullReq { .. } => Type::PullReq,
            Self::Signal(Signal::EchoReq { .. }) => Type::EchoReq,
            Self::Signal(Signal::EchoRep { .. }) => Type::EchoRep,
            Self::Signal(Signal::Goodbye(_)) => Type::Goodbye,
            Self::End { kind, .. } => match kind {
                Ending::PutNak => Type::PutNak,
                Ending::PutDone => Type::PutDone,
                Ending::GetDone => Type::GetDone,
                Ending::PullDone => Type::PullDone,
            },
        }
    }

    /// The LNet header of a request.
    #[inline(always)]
    pub fn header(&self) -> Option<LnetHeader<'a>> {
        match *self {
            Self::Immediate { header, .. }
            | Self::PutReq { header, .. }
            | Self::GetReq { header, .. }
            | Self::PullReq { header, .. } => Some(header),
            _ => None,
        }
    }

    /// The bytes that follow what [`Message::encode`] writes.
    #[inline(always)]
    pub fn payload(&self) -> &[u8] {
        match self {
            Self::Immediate { payload, .. } => payload,
            _ => &[],
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Message<'a> {
    pub order: Order,
    pub version: Version,
    /// The credits that the message returns. In a CONNREQ, a flag that asks for a trailer.
    pub credits: u8,
    /// Whether it carries a checksum.
    pub summed: bool,
    /// Whether the message's sequence number is added to the incarnation in `dst`. Only for version
    /// 2.
    pub numbered: bool,
    pub src: Endpoint,
    pub dst: Endpoint,
    pub body: Body<'a>,
    /// The bytes of an IMMEDIATE that lie in further buffers, after [`Body::payload`].
    pub spill: u32,
}

/// Whether the type field of these undecoded bytes says ECHO_REQ.
pub fn is_echo_request(bytes: &[u8]) -> bool {
    bytes.get(TYPE_AT) == Some(&(Type::EchoReq as u8))
}

/// Whether these undecoded bytes begin a little-endian IMMEDIATE with no checksum, as most messages
/// do.
#[inline(always)]
pub fn is_plain_immediate(bytes: &[u8]) -> bool {
    let field = |at| {
        bytes
            .get(at..)
            .and_then(<[u8]>::first_chunk)
            .copied()
            .map(u32::from_le_bytes)
    };
    bytes.len() >= PAYLOAD_AT
        && field(0) == Some(MAGIC)
        && bytes.get(TYPE_AT) == Some(&(Type::Immediate as u8))
        && field(CHECKSUM_AT) == Some(0)
}
