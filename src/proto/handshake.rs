// SPDX-License-Identifier: GPL-2.0

//! Agreeing on a connection: what to ask, what to accept, and what to make of a refusal.

use super::nid::{Endpoint, Incarnation, Nid};
use super::wire::{
    Body, Features, Malformed, Message, Order, Params, Position, Reject, Token, Trailer, Type,
    Version, Why, MAX_FRAGS, MAX_MESSAGE, RESUMING,
};
use crate::base::errno::Errno;
use crate::base::time::Duration;
use core::fmt;

/// The queue depth of protocol version 1, which cannot be negotiated.
pub const V1_DEPTH: u16 = 8;
/// With a smaller queue depth, version 1 could never spend a credit.
const MIN_DEPTH: u16 = 2;
/// In a CONNREQ's credit field: "I understand trailers".
const TRAILERS_UNDERSTOOD: u8 = 0x80;

/// The parameters that the connecting side asks for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Offer {
    pub version: Version,
    pub depth: u16,
    pub max_frags: u16,
    /// The peer's incarnation, if a reject has told us.
    pub stamp: Incarnation,
}

/// The connection parameters that both sides agreed in the handshake.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Agreement {
    pub version: Version,
    pub depth: u16,
    pub max_frags: u16,
    pub local: Endpoint,
    pub peer: Endpoint,
    pub trailers: Trailers,
}

/// What we know of the peer's trailer, which lists its features.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Trailers {
    /// The peer does not support trailers, or its first message had none.
    None,
    /// The peer has asked for our trailer, and will send its own in its first message.
    Asked,
    Heard(Trailer),
}

/// The local interface that a connection request is addressed to.
#[derive(Clone, Copy, Debug)]
pub struct Host {
    pub local: Endpoint,
    pub max_depth: u16,
}

/// Why we refuse a peer's CONNREQ or CONNACK.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal {
    UnprivilegedPort(u16),
    Malformed(Malformed),
    Early(Nid),
    /// The request reached the interface with NID `actual`.
    WrongNid {
        wanted: Nid,
        actual: Nid,
    },
    ForeignNet(Nid),
    Stale,
    Unexpected(Type),
    Version {
        theirs: Version,
        ours: Version,
    },
    Depth {
        theirs: u16,
        ours: u16,
    },
    Frags {
        theirs: u16,
        ours: u16,
    },
    MessageSize(u32),
    /// The named parameter's limit is reached.
    Limit(&'static str),
    WrongDevice,
    NoResources(Errno),
    /// The session that the request names is not ready to be resumed by it, but may be by a later
    /// one.
    NotYet,
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::UnprivilegedPort(port) => write!(f, "source port {port} is not privileged"),
            Self::Malformed(why) => why.fmt(f),
            Self::Early(nid) => write!(f, "{nid} is not ready"),
            Self::WrongNid { wanted, actual } => {
                write!(f, "meant for {wanted} but reached {actual}")
            }
            Self::ForeignNet(nid) => write!(f, "{nid} is on another net"),
            Self::Stale => f.write_str("meant for an earlier incarnation"),
            Self::Unexpected(kind) => write!(f, "unexpected {}", kind.name()),
            Self::Version { theirs, ours } => {
                write!(
                    f,
                    "version {:#x}, ours is {:#x}",
                    *theirs as u16, *ours as u16
                )
            }
            Self::Depth { theirs, ours } => {
                write!(f, "queue depth {theirs}, we take {MIN_DEPTH} to {ours}")
            }
            Self::Frags { theirs, ours } => write!(f, "{theirs} fragments, we take 1 to {ours}"),
            Self::MessageSize(size) => write!(f, "message size {size}, ours is {MAX_MESSAGE}"),
            Self::Limit(name) => write!(f, "{name} reached"),
            Self::WrongDevice => f.write_str("arrived on another RDMA device"),
            Self::NoResources(errno) => write!(f, "out of resources ({errno})"),
            Self::NotYet => f.write_str("its session is not ready to resume"),
        }
    }
}

fn params(depth: u16, max_frags: u16) -> Params {
    Params {
        depth,
        max_frags,
        max_message: MAX_MESSAGE as u32,
    }
}

fn check_params(theirs: Params, depth: u16, max_frags: u16) -> Result<(), Refusal> {
    if !(MIN_DEPTH..=depth).contains(&theirs.depth) {
        return Err(Refusal::Depth {
            theirs: theirs.depth,
            ours: depth,
        });
    }
    if !(1..=max_frags).contains(&theirs.max_frags) {
        return Err(Refusal::Frags {
            theirs: theirs.max_frags,
            ours: max_frags,
        });
    }
    if theirs.max_message as usize > MAX_MESSAGE {
        return Err(Refusal::MessageSize(theirs.max_message));
    }
    Ok(())
}

impl Refusal {
    /// The reject to send. `known` is the request's version and interface, if they were identified.
    pub fn reject(self, known: Option<(Version, Host)>) -> Reject {
        let version = match known {
            Some((version, _)) if self != Self::Stale => version,
            _ => Version::V2,
        };
        let negotiable = version == Version::V2;
        let why = match self {
            Self::Early(_) => Why::EARLY,
            Self::Stale => Why::CONN_STALE,
            Self::NotYet => Why::CONN_RACE,
            Self::Depth { theirs, ours } if negotiable && theirs > ours => Why::MSG_QUEUE_SIZE,
            Self::Frags { theirs, ours } if negotiable && theirs > ours => Why::RDMA_FRAGS,
            Self::Limit(_) | Self::WrongDevice | Self::NoResources(_) => Why::NO_RESOURCES,
            _ => Why::FATAL,
        };
        let detail = match known {
            Some((_, host)) => (host.local.stamp, params(host.depth_for(version), MAX_FRAGS)),
            None => (Incarnation::UNKNOWN, params(0, 0)),
        };
        Reject {
            version,
            why,
            detail: Some(detail),
        }
    }
}

impl Host {
    fn depth_for(&self, version: Version) -> u16 {
        match version {
            Version::V1 => V1_DEPTH,
            Version::V2 => self.max_depth,
        }
    }

    /// Checks a CONNREQ that is addressed to this interface.
    ///
    /// A request that races with one of ours is never rejected. Releases of the C driver disagree
    /// on which side should win, and accepting both costs only a spare connection.
    pub fn judge(&self, request: &Message<'_>) -> Result<Agreement, Refusal> {
        if ![Incarnation::UNKNOWN, self.local.stamp].contains(&request.dst.stamp) {
            return Err(Refusal::Stale);
        }
        let Body::ConnReq(asked) = request.body else {
            return Err(Refusal::Unexpected(request.body.kind()));
        };
        if request.src.nid.net() != self.local.nid.net() {
            return Err(Refusal::ForeignNet(request.src.nid));
        }
        check_params(asked, self.depth_for(request.version), MAX_FRAGS)?;
        Ok(Agreement {
            version: request.version,
            depth: asked.depth,
            max_frags: asked.max_frags,
            local: self.local,
            peer: request.src,
            trailers: match (request.version, request.credits) {
                (Version::V2, TRAILERS_UNDERSTOOD) => Trailers::Asked,
                _ => Trailers::None,
            },
        })
    }
}

/// The session that a CONNREQ asks to resume, and its sender's position.
pub fn resumption(request: &Message<'_>) -> Option<(Token, Position)> {
    match (request.version, request.credits, request.body) {
        (Version::V2, RESUMING, Body::ConnReq(params)) => {
            Some((Token(request.dst.stamp.0), params.into()))
        }
        _ => None,
    }
}

/// An attempt to resume a session.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Redial {
    pub token: Token,
    pub agreement: Agreement,
    pub ours: Position,
    /// The time allowed for each phase of the attempt.
    pub patience: Duration,
}

impl Redial {
    /// Builds the CONNREQ. The token takes the place of the peer's incarnation, so any driver that
    /// does not know it refuses the request as stale.
    pub fn request(&self, summed: bool) -> Message<'static> {
        let mut request = self
            .agreement
            .message(RESUMING, summed, Body::ConnReq(self.ours.into()));
        request.dst.stamp = Incarnation(self.token.0);
        request
    }

    /// Checks the peer's CONNACK, and returns the position in it.
    pub fn judge(&self, bytes: &[u8]) -> Result<Position, Refusal> {
        let reply = Message::decode(bytes).map_err(Refusal::Malformed)?;
        let (Version::V2, RESUMING, Body::ConnAck(params, _)) =
            (reply.version, reply.credits, reply.body)
        else {
            return Err(Refusal::Unexpected(reply.body.kind()));
        };
        let (theirs, Agreement { local, peer, .. }) = (Position::from(params), self.agreement);
        if (reply.src, reply.dst, theirs.epoch) != (peer, local, self.ours.epoch) {
            return Err(Refusal::Stale);
        }
        Ok(theirs)
    }
}

impl Agreement {
    /// Builds the CONNACK that resumes this agreement's session.
    pub fn accept_resumption(&self, ours: Position, summed: bool) -> Message<'static> {
        self.message(RESUMING, summed, Body::ConnAck(ours.into(), None))
    }

    /// Addresses `body` to the peer.
    pub fn message<'a>(&self, credits: u8, summed: bool, body: Body<'a>) -> Message<'a> {
        let (src, dst) = (self.local, self.peer);
        Message {
            order: Order::Little,
            version: self.version,
            credits,
            summed,
            numbered: false,
            src,
            dst,
            body,
            spill: 0,
        }
    }

    /// Builds the CONNACK. It carries the trailer `ours` if the peer asked for one.
    pub fn accept(&self, ours: &Trailer, summed: bool) -> Message<'static> {
        let asked = self.trailers == Trailers::Asked;
        let trailer = (asked && ours.features != Features::NONE).then_some(*ours);
        self.message(
            0,
            summed,
            Body::ConnAck(params(self.depth, self.max_frags), trailer),
        )
    }
}

/// What the connecting side should do after a failed attempt.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reaction {
    /// Retry at once with this strictly lower offer.
    Lower(Offer),
    /// Retry with this offer after a back-off, while a connection is still needed.
    Retry(Offer),
    GiveUp,
}

impl Offer {
    pub fn new(depth: u16) -> Self {
        Self {
            version: Version::V2,
            depth,
            max_frags: MAX_FRAGS,
            stamp: Incarnation::UNKNOWN,
        }
    }

    /// Builds the CONNREQ. It asks for the peer's trailer if we have any features, `ours`, to offer
    /// in return.
    pub fn request(
        &self,
        local: Endpoint,
        peer: Nid,
        ours: Features,
        summed: bool,
    ) -> Message<'static> {
        Message {
            order: Order::Little,
            version: self.version,
            credits: if self.version == Version::V2 && ours != Features::NONE {
                TRAILERS_UNDERSTOOD
            } else {
                0
            },
            summed,
            numbered: false,
            src: local,
            dst: Endpoint {
                nid: peer,
                stamp: self.stamp,
            },
            body: Body::ConnReq(params(self.depth, self.max_frags)),
            spill: 0,
        }
    }

    /// Checks the peer's CONNACK against this offer.
    pub fn judge(&self, local: Endpoint, peer: Nid, bytes: &[u8]) -> Result<Agreement, Refusal> {
        let reply = Message::decode(bytes).map_err(Refusal::Malformed)?;
        let Body::ConnAck(granted, trailer) = reply.body else {
            return Err(Refusal::Unexpected(reply.body.kind()));
        };
        if reply.version != self.version {
            return Err(Refusal::Version {
                theirs: reply.version,
                ours: self.version,
            });
        }
        check_params(granted, self.depth, self.max_frags)?;
        if reply.dst != local {
            return Err(Refusal::Stale);
        }
        if reply.src.nid != peer {
            return Err(Refusal::WrongNid {
                wanted: peer,
                actual: reply.src.nid,
            });
        }
        Ok(Agreement {
            version: self.version,
            depth: granted.depth,
            max_frags: granted.max_frags,
            local,
            peer: reply.src,
            trailers: trailer
                .filter(|_| self.version == Version::V2)
                .map_or(Trailers::None, Trailers::Heard),
        })
    }

    /// Decides what follows the peer's refusal of this offer.
    pub fn react(&self, reject: &Reject) -> Reaction {
        let mut next = Self {
            version: reject.version,
            ..*self
        };
        match reject.detail {
            Some((Incarnation::UNKNOWN, _)) => {}
            Some((stamp, _)) => next.stamp = stamp,
            None => next.stamp = Incarnation::UNKNOWN,
        }
        if next.version == Version::V1 {
            next.depth = next.depth.min(V1_DEPTH);
        }
        match (reject.why, reject.detail.map(|(_, limits)| limits)) {
            (Why::MSG_QUEUE_SIZE, Some(Params { depth, .. }))
                if (MIN_DEPTH..self.depth).contains(&depth) =>
            {
                Reaction::Lower(Self { depth, ..next })
            }
            (Why::RDMA_FRAGS, Some(Params { max_frags, .. }))
                if (1..self.max_frags).contains(&max_frags) =>
            {
                Reaction::Lower(Self { max_frags, ..next })
            }
            (Why::FATAL, _) if (self.version, next.version) == (Version::V2, Version::V1) => {
                Reaction::Lower(next)
            }
            (Why::CONN_STALE | Why::CONN_RACE | Why::CONN_UNCOMPAT, _) => Reaction::Retry(next),
            _ => Reaction::GiveUp,
        }
    }
}
