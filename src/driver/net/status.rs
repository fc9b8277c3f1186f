// SPDX-License-Identifier: GPL-2.0

//! How a connection stands, for debugfs and `lctl`.

use super::conn::{Conn, Open};
use crate::base::time::Span;
use crate::driver::report::stats::Tally;
use crate::os::{self, Fifo};
use crate::proto::channel::{Latency, Pending};
use crate::proto::handshake::Trailers;
use crate::proto::phase::Phase;
use crate::proto::terms::Terms;
use crate::proto::wire::{Trailer, Version};

/// What a connection has learnt of its peer, and of the way there.
#[derive(Clone, Copy)]
pub(crate) struct Link {
    pub(crate) terms: Terms,
    /// All zero from a peer that sent none.
    pub(crate) theirs: Trailer,
    pub(crate) mtu: u32,
    pub(crate) latency: Latency,
    pub(crate) silence: Span,
    /// The peer's adapter has acknowledged our echoes.
    pub(crate) acknowledged: bool,
}

impl Open<'_> {
    pub(super) fn link(&self) -> Link {
        let channel = self.session.channel();
        Link {
            terms: *channel.terms(),
            theirs: match channel.agreement().trailers {
                Trailers::Heard(theirs) => theirs,
                Trailers::None | Trailers::Asked => Trailer::default(),
            },
            mtu: self.transport.mtu,
            latency: channel.latency(),
            silence: self.session.silence(),
            acknowledged: self.session.is_acknowledged(),
        }
    }
}

/// How the traffic on one or more established connections stands.
#[derive(Clone, Copy, Default)]
pub(crate) struct Flow {
    pub(crate) depth: u16,
    pub(crate) held: u64,
    pub(crate) reserved: u64,
    pub(crate) owed: u64,
    pub(crate) queued: usize,
    pub(crate) active: usize,
    /// The operation whose deadline comes first.
    pub(crate) oldest: Option<Pending>,
    pub(crate) tally: Tally,
    /// With the worst times of any.
    pub(crate) link: Option<Link>,
}

impl Flow {
    pub(crate) fn add(&mut self, other: &Self) {
        self.depth = self.depth.max(other.depth);
        self.held = self.held.saturating_add(other.held);
        self.reserved = self.reserved.saturating_add(other.reserved);
        self.owed = self.owed.saturating_add(other.owed);
        self.queued = self.queued.saturating_add(other.queued);
        self.active = self.active.saturating_add(other.active);
        self.oldest = self
            .oldest
            .into_iter()
            .chain(other.oldest)
            .min_by_key(|pending| pending.began);
        self.tally.add(&other.tally);
        self.link = match (self.link, other.link) {
            (Some(old), Some(new)) => Some(Link {
                latency: old.latency.worst(new.latency),
                silence: old.silence.max(new.silence),
                acknowledged: old.acknowledged && new.acknowledged,
                ..new
            }),
            (old, new) => old.or(new),
        };
    }
}

pub(crate) struct Status {
    pub(crate) phase: Phase,
    /// The time in that phase.
    pub(crate) age: Span,
    pub(crate) version: Option<Version>,
    pub(crate) mtu: u32,
    pub(crate) rnr_timer: Option<u8>,
    /// The messages sent and received.
    pub(crate) numbers: (u64, u64),
    pub(crate) flow: Option<Flow>,
}

impl Conn {
    pub(crate) fn established_mtu(&self) -> Option<u32> {
        self.state.lock().open(self).map(|open| open.transport.mtu)
    }

    pub(crate) fn status(&self) -> Status {
        let (now, mut state) = (os::now(), self.state.lock());
        let link = state.open(self).map(|open| open.link());
        let session = state.machine.session();
        let flow = session.map(|session| {
            let channel = session.channel();
            let (credits, census) = (channel.credits(), channel.census());
            Flow {
                depth: channel.agreement().depth,
                held: credits.held().into(),
                reserved: credits.reserved().into(),
                owed: credits.owed().into(),
                queued: census.queued.saturating_add(session.backlog().len()),
                active: census.active,
                oldest: channel.most_urgent(),
                tally: state.tally(now),
                link,
            }
        });
        Status {
            phase: state.machine.phase(),
            age: state.machine.age(now),
            version: session.map(|session| session.channel().agreement().version),
            mtu: state
                .transport
                .as_ref()
                .map_or(0, |transport| transport.mtu),
            rnr_timer: state.transport.as_ref().and_then(|it| it.rnr_timer),
            numbers: session.map_or((0, 0), |session| session.channel().numbers()),
            flow,
        }
    }
}
