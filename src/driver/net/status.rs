// SPDX-License-Identifier: GPL-2.0

//! Snapshots of a connection's state, for debugfs and `lctl`.

use super::conn::{Conn, SessionGuard};
use crate::base::time::Duration;
use crate::driver::report::stats::TrafficStats;
use crate::os::{self, Fifo};
use crate::proto::channel::{Latency, Pending};
use crate::proto::handshake::Trailers;
use crate::proto::negotiated::Negotiated;
use crate::proto::phase::Phase;
use crate::proto::wire::{Trailer, Version};

/// What a connection knows about its peer and the path to it.
#[derive(Clone, Copy)]
pub(crate) struct PathInfo {
    pub(crate) negotiated: Negotiated,
    /// The peer's trailer, or all zeroes if it sent none.
    pub(crate) theirs: Trailer,
    pub(crate) mtu: u32,
    pub(crate) latency: Latency,
    pub(crate) silence: Duration,
    /// The peer's adapter has acknowledged our echoes.
    pub(crate) acknowledged: bool,
}

impl SessionGuard<'_> {
    pub(super) fn path(&self) -> PathInfo {
        let channel = self.session.channel();
        PathInfo {
            negotiated: *channel.negotiated(),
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

/// The credits, queues and traffic of one established connection, or the sum of several.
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
    pub(crate) traffic: TrafficStats,
    /// For several connections, this has the worst latencies and silence of any.
    pub(crate) path: Option<PathInfo>,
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
        self.traffic.add(&other.traffic);
        self.path = match (self.path, other.path) {
            (Some(old), Some(new)) => Some(PathInfo {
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
    pub(crate) age: Duration,
    pub(crate) version: Option<Version>,
    pub(crate) mtu: u32,
    pub(crate) rnr_timer: Option<u8>,
    /// The messages sent and received.
    pub(crate) numbers: (u64, u64),
    pub(crate) flow: Option<Flow>,
}

impl Conn {
    pub(crate) fn established_mtu(&self) -> Option<u32> {
        self.state
            .lock()
            .session_guard(self)
            .map(|guard| guard.transport.mtu)
    }

    pub(crate) fn status(&self) -> Status {
        let (now, mut state) = (os::now(), self.state.lock());
        let path = state.session_guard(self).map(|guard| guard.path());
        let session = state.machine.session();
        let flow = session.map(|session| {
            let channel = session.channel();
            let (credits, queue_counts) = (channel.credits(), channel.queue_counts());
            Flow {
                depth: channel.agreement().depth,
                held: credits.held().into(),
                reserved: credits.reserved().into(),
                owed: credits.owed().into(),
                queued: queue_counts.queued.saturating_add(session.backlog().len()),
                active: queue_counts.active,
                oldest: channel.most_urgent(),
                traffic: state.traffic(now),
                path,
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
