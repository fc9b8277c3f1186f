// SPDX-License-Identifier: GPL-2.0

//! Turning a peer's bytes into a message that is well formed, or saying why they are not.

use super::bytes::sum_of;
use super::*;
use crate::proto::nid::{Incarnation, Nid};
use core::fmt;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Malformed {
    /// The message is truncated after this many bytes.
    Short(usize),
    Magic(u32),
    Version(u16),
    Length {
        claimed: u32,
        received: usize,
    },
    Checksum,
    AnySource,
    Type(u8),
    FragCount(u32),
    /// A fragment is empty or wraps round, or together they exceed [`MAX_PAYLOAD`].
    FragRange,
    /// The LNet header is of a type or length that this message cannot carry.
    Header(Type),
    /// A value in the trailer is cut short, or has the wrong length for its type.
    Trailer,
}

impl fmt::Display for Malformed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Short(len) => write!(f, "short message of {len} bytes"),
            Self::Magic(magic) => write!(f, "bad magic {magic:#010x}"),
            Self::Version(version) => write!(f, "version {version:#x} is neither 0x11 nor 0x12"),
            Self::Length { claimed, received } => {
                write!(f, "message claims {claimed} bytes but {received} arrived")
            }
            Self::Trailer => f.write_str("bad value in the trailer"),
            Self::Checksum => f.write_str("bad checksum"),
            Self::AnySource => f.write_str("wildcard source NID"),
            Self::Type(code) => write!(f, "unknown message type {code:#x}"),
            Self::FragCount(count) => write!(f, "{count} fragments, not 1 to {MAX_FRAGS}"),
            Self::FragRange => f.write_str("fragments are empty, wrap round or exceed 1 MiB"),
            Self::Header(kind) => {
                write!(
                    f,
                    "LNet header has the wrong type or length for {}",
                    kind.name()
                )
            }
        }
    }
}

/// The fields that begin every message.
struct Header {
    version: u16,
    code: u8,
    credits: u8,
    claimed: u32,
    sum: u32,
    src: Endpoint,
    dst: Endpoint,
}

impl Header {
    #[inline(always)]
    fn read(received: &[u8]) -> Result<(Order, Self), Malformed> {
        let short = Malformed::Short(received.len());
        let magic = Reader::new(received, Order::Little).u32().ok_or(short)?;
        // Each order has its own copy of the code, so that no field has to test it.
        let (order, header) = match magic {
            MAGIC => (Order::Little, Self::after_magic(received, Order::Little)),
            _ if magic.swap_bytes() == MAGIC => {
                (Order::Big, Self::after_magic(received, Order::Big))
            }
            _ => return Err(Malformed::Magic(magic)),
        };
        match header {
            Some(header) => Ok((order, header)),
            None => Err(Self::why_short(received, order)),
        }
    }

    #[inline(always)]
    fn after_magic(received: &[u8], order: Order) -> Option<Self> {
        let mut reader = Reader::new(received.get(4..HEADER_SIZE)?, order);
        Some(Self {
            version: reader.u16()?,
            code: reader.u8()?,
            credits: reader.u8()?,
            claimed: reader.u32()?,
            sum: reader.u32()?,
            src: reader.endpoint()?,
            dst: reader.endpoint()?,
        })
    }

    /// Another version may have a shorter header, so an unknown version is reported first.
    #[cold]
    fn why_short(received: &[u8], order: Order) -> Malformed {
        let version = Reader::new(received.get(4..).unwrap_or_default(), order).u16();
        let unknown = version.filter(|it| *it != NUMBERED && Version::from_wire(*it).is_none());
        unknown.map_or(Malformed::Short(received.len()), Malformed::Version)
    }
}

/// Whether `sum` is the checksum of `first` and `spill` bytes from `more`, as either kind of peer
/// computes it.
#[cold]
fn sums_to<'a>(
    sum: u32,
    first: &[u8],
    more: impl Iterator<Item = &'a [u8]> + Clone,
    spill: u32,
) -> bool {
    let is_sum = |signedness| sum_of(first, more.clone(), spill, signedness) == sum;
    is_sum(Signedness::Unsigned) || is_sum(Signedness::Signed)
}

impl<'a> Message<'a> {
    /// Decodes what arrived. Bytes past the message's own length are ignored.
    pub fn decode(received: &'a [u8]) -> Result<Self, Malformed> {
        Self::decode_chain(received, core::iter::empty())
    }

    /// Decodes a message that begins in `received` and continues in `more`. Only the payload of an
    /// IMMEDIATE may extend into `more`.
    #[inline(always)]
    pub fn decode_chain<'b>(
        received: &'a [u8],
        more: impl Iterator<Item = &'b [u8]> + Clone,
    ) -> Result<Self, Malformed> {
        let (order, header) = Header::read(received)?;
        let Header {
            version,
            code,
            credits,
            claimed,
            sum,
            src,
            dst,
        } = header;
        let numbered = version == NUMBERED;
        let version = Version::from_wire(version)
            .or(numbered.then_some(Version::V2))
            .ok_or(Malformed::Version(version))?;

        let bytes = received.get(..claimed as usize).unwrap_or(received);
        let spill = claimed.saturating_sub(bytes.len() as u32);
        if spill > 0 {
            let add = |len: usize, part: &[u8]| len.saturating_add(part.len());
            let received = more.clone().fold(received.len(), add);
            if claimed as usize > received {
                return Err(Malformed::Length { claimed, received });
            }
        }
        let short = Malformed::Short(bytes.len());
        let mut reader = Reader::new(bytes.get(HEADER_SIZE..).ok_or(short)?, order);

        if sum != 0 && !sums_to(sum, bytes, more, spill) {
            return Err(Malformed::Checksum);
        }
        if src.nid == Nid::ANY {
            return Err(Malformed::AnySource);
        }
        let kind = Type::from_wire(code).ok_or(Malformed::Type(code))?;
        if spill > 0 && kind != Type::Immediate {
            let received = bytes.len();
            return Err(Malformed::Length { claimed, received });
        }
        if numbered && matches!(kind, Type::ConnReq | Type::ConnAck) {
            return Err(Malformed::Version(NUMBERED));
        }
        let body = reader.body(kind, short)?;
        if !body.carries_its_header(spill) {
            return Err(Malformed::Header(kind));
        }
        Ok(Self {
            order,
            version,
            credits,
            summed: sum != 0,
            numbered,
            src,
            dst,
            body,
            spill,
        })
    }
}

impl Body<'_> {
    /// Whether the LNet header's type and length suit this type of message. LNet relies on this
    /// check: with a mismatch it would move data in the wrong direction.
    #[inline(always)]
    fn carries_its_header(&self, spill: u32) -> bool {
        let brings_data = |header: &LnetHeader<'_>| {
            matches!(header.kind(), Some(LnetType::Put | LnetType::Reply))
                && header.payload_len() <= MAX_PAYLOAD
        };
        match self {
            Self::Immediate { header, payload } => {
                header.payload_len().saturating_sub(spill) as usize <= payload.len()
            }
            Self::PutReq { header, .. } => brings_data(header),
            Self::PullReq { header, source, .. } => {
                brings_data(header) && header.payload_len() == source.total()
            }
            Self::GetReq { header, .. } => {
                header.kind() == Some(LnetType::Get) && header.payload_len() == 0
            }
            _ => true,
        }
    }
}

impl<'a> Reader<'a> {
    #[inline(always)]
    fn endpoint(&mut self) -> Option<Endpoint> {
        Some(Endpoint {
            nid: Nid(self.u64()?),
            stamp: Incarnation(self.u64()?),
        })
    }

    pub(super) fn params(&mut self) -> Option<Params> {
        Some(Params {
            depth: self.u16()?,
            max_frags: self.u16()?,
            max_message: self.u32()?,
        })
    }

    /// Reads a cookie. Cookies are opaque, so they are never byte-swapped.
    fn cookie(&mut self) -> Option<Cookie> {
        self.array().map(|bytes| Cookie(u64::from_le_bytes(*bytes)))
    }

    /// Reads a descriptor, without validating the ranges of its fragments.
    #[inline(always)]
    pub(super) fn unchecked_descriptor(
        &mut self,
        short: Malformed,
    ) -> Result<Descriptor<'a>, Malformed> {
        let key = RemoteKey(self.u32().ok_or(short)?);
        let count = self.u32().ok_or(short)?;
        let others = count.checked_sub(1).filter(|n| *n < u32::from(MAX_FRAGS));
        let others = others.ok_or(Malformed::FragCount(count))? as usize;
        let first = self.frag().ok_or(short)?;
        let rest = self.slice(others.saturating_mul(FRAG_SIZE)).ok_or(short)?;

        Ok(Descriptor {
            key,
            first,
            rest,
            order: self.order,
        })
    }

    #[inline(always)]
    fn descriptor(&mut self, short: Malformed) -> Result<Descriptor<'a>, Malformed> {
        let sink = self.unchecked_descriptor(short)?;
        let sane = |frag: Frag| frag.len != 0 && frag.addr.checked_add(frag.len.into()).is_some();
        if !sink.frags().all(sane) || sink.total() > MAX_PAYLOAD {
            return Err(Malformed::FragRange);
        }
        Ok(sink)
    }

    #[inline(always)]
    fn end(&mut self, kind: Ending) -> Option<Body<'a>> {
        Some(Body::End {
            kind,
            cookie: self.cookie()?,
            status: self.u32()? as i32,
        })
    }

    #[inline(always)]
    fn body(&mut self, kind: Type, short: Malformed) -> Result<Body<'a>, Malformed> {
        Ok(match kind {
            Type::ConnReq => Body::ConnReq(self.params().ok_or(short)?),
            Type::ConnAck => {
                Body::ConnAck(self.params().ok_or(short)?, Trailer::decode(self.clone())?)
            }
            Type::Noop => Body::Noop(Trailer::decode(self.clone())?),
            Type::EchoReq => Body::Signal(Signal::EchoReq {
                stamp: self.u64().ok_or(short)?,
            }),
            Type::EchoRep => Body::Signal(Signal::EchoRep {
                stamp: self.u64().ok_or(short)?,
                held_micros: self.u32().ok_or(short)?,
                late: self.u16().ok_or(short)?,
            }),
            Type::Goodbye => Body::Signal(Signal::Goodbye(self.u32().ok_or(short)?)),
            Type::Immediate => Body::Immediate {
                header: LnetHeader(self.array().ok_or(short)?),
                payload: self.rest,
            },
            Type::PutReq => Body::PutReq {
                header: LnetHeader(self.array().ok_or(short)?),
                cookie: self.cookie().ok_or(short)?,
            },
            Type::PutAck => Body::PutAck {
                source: self.cookie().ok_or(short)?,
                cookie: self.cookie().ok_or(short)?,
                sink: self.descriptor(short)?,
            },
            Type::GetReq => Body::GetReq {
                header: LnetHeader(self.array().ok_or(short)?),
                cookie: self.cookie().ok_or(short)?,
                sink: self.descriptor(short)?,
            },
            Type::PullReq => Body::PullReq {
                header: LnetHeader(self.array().ok_or(short)?),
                cookie: self.cookie().ok_or(short)?,
                source: self.descriptor(short)?,
            },
            Type::PullDone => self.end(Ending::PullDone).ok_or(short)?,
            Type::PutNak => self.end(Ending::PutNak).ok_or(short)?,
            Type::PutDone => self.end(Ending::PutDone).ok_or(short)?,
            Type::GetDone => self.end(Ending::GetDone).ok_or(short)?,
        })
    }
}
