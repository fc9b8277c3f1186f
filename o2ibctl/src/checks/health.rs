// SPDX-License-Identifier: GPL-2.0

//! LNet's health values. LNet also charges a dead peer to the local interface, so a low value
//! alone does not show that this node is at fault.

use super::neighbours::Neighbours;
use super::{some_of, Facts, Finding, Severity};
use crate::fault::CUT_OFF;
use crate::lnet::{self, Health, Net, Peer, PeerNi};
use crate::node::Node;
use crate::state::{self, Event, State};
use anyhow::{bail, Result};
use std::collections::BTreeSet;

const HEALTHY: i64 = 1000;
/// More than a few failures, at LNet's default of 100 for each.
const LOW: i64 = 500;
/// The seconds in which LNet has long restored the health that a peer's failure took.
const RECOVERY: f64 = 600.0;

fn value(health: &Option<Health>) -> i64 {
    health.as_ref().map_or(HEALTHY, |health| health.value)
}

fn is_failing(ni: &PeerNi) -> bool {
    value(&ni.health) < HEALTHY || ni.state == "down"
}

/// Whether this driver knows of nothing that would have lowered an interface's health.
fn is_unexplained(node: &Node, state: &State, nid: &str) -> Result<bool> {
    let (history, now): (Vec<Event>, _) = (state::list(node, "history")?, node.now()?);
    let mut events = history.iter().filter(|event| now - event.time < RECOVERY);
    let mut peers = state.peers.iter().filter(|peer| peer.local == nid);
    Ok(!events.any(|event| event.local == nid)
        && peers.all(|peer| peer.fault.is_none() && peer.sends_unconnected == 0))
}

fn interfaces(facts: &Facts, net: &Net) -> Result<Vec<Finding>> {
    let mut found = Vec::new();
    for ni in net.nis.iter().filter(|ni| value(&ni.health) < HEALTHY) {
        let is_low = value(&ni.health) < LOW;
        let is_at_fault = match &facts.state {
            Some(state) => is_low && is_unexplained(facts.node, state, &ni.nid)?,
            None => false,
        };
        let problem = format!(
            "LNet rates the health of {} on {} below {}",
            net.name,
            ni.interface().unwrap_or_default(),
            if is_low { LOW } else { HEALTHY }
        );
        let remedy = match is_at_fault {
            true => "no peer's failure explains it: see lnetctl net show -v 2, and LNet's log",
            false => "a dead peer lowers it too; if none is, see lnetctl net show -v 2",
        };
        found.push(Severity::warning_if(is_at_fault).of("health", problem, remedy));
    }
    Ok(found)
}

/// All that can be told of the peers beside the C driver. LNet never lowers the health of a peer
/// that has one NID and is no router, so only ARP shows that such a peer is gone.
fn peers(net: &Net, all: &[Peer], neighbours: &Neighbours) -> Option<Finding> {
    let suffix = format!("@{}", net.name);
    let is_own = |ni: &PeerNi| net.nis.iter().any(|own| own.nid == ni.nid);
    let is_peer = |ni: &&PeerNi| ni.nid.ends_with(&suffix) && !is_own(ni);
    let several_nodes = |have: &dyn Fn(&PeerNi) -> bool| {
        let counts = |peer: &&Peer| peer.nis.iter().filter(is_peer).any(have);
        all.iter().filter(counts).count() > 1
    };
    let nis = || all.iter().flat_map(|peer| &peer.nis).filter(is_peer);
    let failing = nis().filter(|ni| is_failing(ni) || neighbours.is_silent(&ni.nid));
    let failing: BTreeSet<_> = failing.map(|ni| &*ni.nid).collect();
    // Peers that only refuse a connection leave this node's own health alone.
    let by_health = several_nodes(&is_failing)
        && nis().all(is_failing)
        && net.nis.iter().all(|ni| value(&ni.health) < HEALTHY);
    let by_arp = several_nodes(&|ni| neighbours.is_silent(&ni.nid))
        && nis().all(|ni| neighbours.is_unresolved(&ni.nid));
    let is_cut_off = by_health || by_arp;
    let (which, remedy) = match is_cut_off {
        true => ("every peer", CUT_OFF),
        false => ("some peers", "try them with lnetctl ping"),
    };
    let (name, named) = (&net.name, some_of(&failing));
    let problem = format!("LNet's messages fail for {which} on {name}: {named}");
    (!failing.is_empty()).then(|| Severity::warning_if(is_cut_off).of("health", problem, remedy))
}

pub(super) fn check(facts: &Facts) -> Result<Vec<Finding>> {
    let node = facts.node;
    let has_interfaces = (facts.state.as_ref()).is_some_and(|it| !it.interfaces.is_empty());
    match &facts.nets {
        Err(why) if has_interfaces && node.is_live() && node.exists(lnet::MODULE) => {
            bail!("{why:#}")
        }
        _ => {}
    }
    let mut found = Vec::new();
    for net in facts.nets() {
        found.extend(interfaces(facts, net)?);
    }
    if facts.state.is_none() && !facts.nets().is_empty() {
        let (all, neighbours) = (lnet::peers_with_health(node)?, Neighbours::read(node)?);
        let of = |net| peers(net, &all, &neighbours);
        found.extend(facts.nets().iter().filter_map(of));
    }
    Ok(found)
}
