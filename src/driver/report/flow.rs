// SPDX-License-Identifier: GPL-2.0

//! Snapshots of a connection's path and flow control, and their sums over several connections.

use super::stats::TrafficStats;
use crate::base::time::Duration;
use crate::proto::channel::{Latency, Pending};
use crate::proto::negotiated::Negotiated;
use crate::proto::wire::Trailer;
use crate::rdma::FabricIds;

/// What a connection knows about its peer and the path to it.
#[derive(Clone, Copy)]
pub(crate) struct PathInfo {
    pub(crate) negotiated: Negotiated,
    /// The peer's trailer, or all zeroes if it sent none.
    pub(crate) theirs: Trailer,
    pub(crate) mtu: u32,
    /// Our port's MTU at the time of the handshake, or 0.
    pub(crate) announced_mtu: u32,
    pub(crate) ids: FabricIds,
    pub(crate) latency: Latency,
    pub(crate) silence: Duration,
    /// The peer's adapter has acknowledged our echoes.
    pub(crate) acknowledged: bool,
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
