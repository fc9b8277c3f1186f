// SPDX-License-Identifier: GPL-2.0

//! What `lctl` and `lnetctl debug peer` ask of a net.

use crate::base::errno::Errno;
use crate::driver::net::{Net, Peer};
use crate::lnet::log::log;
use crate::os::{Arc, Result};
use crate::proto::nid::Nid;
use crate::proto::reason::Reason;

/// The count that `peer_list` shows: one for the table, and one for each connection.
fn references(peer: &Peer) -> Option<u32> {
    let summary = peer.summary();
    let count = summary
        .connections
        .saturating_add(summary.attempts)
        .saturating_add(1);
    summary.is_listed().then_some(count as u32)
}

/// The peer called `nid`, or all of them for the wildcard.
fn named(net: &Net, nid: Nid) -> impl Iterator<Item = Arc<Peer>> + '_ {
    let all = (nid == Nid::ANY).then(|| net.peer_timers.iter());
    all.into_iter().flatten().chain(net.find(nid))
}

pub(crate) fn peer_at(net: &Net, index: u32) -> Result<(Nid, u32)> {
    net.peer_timers
        .nth(index, |peer| Some((peer.nid, references(peer)?)))
        .ok_or(Errno::ENOENT)
}

pub(crate) fn conn_at(net: &Net, index: u32) -> Result<(Nid, u32)> {
    net.conns
        .nth(index, |conn| Some((conn.peer.nid, conn.established_mtu()?)))
        .ok_or(Errno::ENOENT)
}

pub(crate) fn debug_peer(net: &Net, nid: Nid) -> Result<u32> {
    let (local, peer) = (net.local.nid, net.find(nid));
    let Some((peer, references)) = peer
        .as_ref()
        .and_then(|peer| Some((peer, references(peer)?)))
    else {
        log!(Warning, "{local}: no connection with {nid}");
        return Ok(0);
    };
    for conn in peer.conns()?.iter().flatten() {
        let status = conn.status();
        let flow = status.flow.unwrap_or_default();
        log!(
            Warning,
            "{local}: connection {} with {nid}: {}, queue depth {}, credits {} held, {} reserved, {} owed, sends {} queued, {} active",
            conn.number, status.phase.name(), flow.depth, flow.held, flow.reserved, flow.owed, flow.queued, flow.active
        );
    }
    Ok(references)
}

/// Closes established connections and ends the holds of broken ones, and says whether there were any.
pub(crate) fn disconnect(net: &Net, nid: Nid) -> bool {
    let mut found = false;
    for peer in named(net, nid) {
        found |= peer.close(Reason::Requested, |conn| conn.established_mtu().is_some());
        found |= peer.end_holds(net, Reason::Requested);
    }
    found
}

/// Closes connections and attempts, and fails the messages that wait for them. Returns whether a
/// matching peer was listed.
pub(crate) fn delete_peer(net: &Net, nid: Nid) -> bool {
    let mut found = false;
    for peer in named(net, nid) {
        found |= peer.summary().is_listed();
        peer.clear(net, Reason::Requested);
    }
    found
}
