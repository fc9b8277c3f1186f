// SPDX-License-Identifier: GPL-2.0

//! Settings that disagree with a peer's, and sick peers. Peers with the same finding share one.

use super::{some_of, Facts, Finding, Severity};
use crate::fault::{Kind, MtuTally, Place, CROWD};
use crate::state::{self, Event, Interface, Peer};
use anyhow::Result;
use std::collections::{BTreeMap, BTreeSet};

/// For how many seconds a refusal counts.
const RECENT: f64 = 600.0;

/// A finding's severity, check, problem and remedy.
type Shared = (Severity, &'static str, String, String);

/// What an interface's peers together say of this node.
struct Evidence {
    /// Most of them have another MTU, on a link layer that does not agree on the lower one.
    has_odd_mtu: bool,
    /// Messages to most of the busy ones wait here. One bad path can fill one send queue.
    is_backed_up: bool,
    /// Bulk data is being sent. On a port that it fills, every message waits behind it.
    is_sending_bulk: bool,
}

fn waits_here(peer: &Peer) -> bool {
    let is_local = (peer.fault.as_ref()).is_some_and(|fault| fault.kind == Kind::Local);
    is_local && peer.oldest_waits_for.as_deref() == Some("send_queue")
}

impl Evidence {
    fn of(facts: &Facts, ours: &Interface, peers: &[&Peer]) -> Self {
        let rail = (facts.rails.iter()).find(|rail| rail.nid.as_ref() == Some(&ours.nid));
        let port = rail.and_then(|rail| rail.port.as_ref());
        let is_infiniband = port.is_some_and(|port| port.is_infiniband(facts.node));
        let tally = MtuTally::of(ours, peers.iter().copied());
        let waiting = peers.iter().filter(|peer| waits_here(peer)).count();
        let flowing = (peers.iter()).filter(|peer| peer.is_measured() && !waits_here(peer));
        Self {
            has_odd_mtu: tally.is_exception(CROWD) && !is_infiniband,
            is_backed_up: waiting > flowing.count().max(1),
            is_sending_bulk: peers.iter().any(|peer| peer.is_sending_bulk()),
        }
    }
}

fn disagreements(peer: &Peer, ours: &Interface, evidence: &Evidence) -> Vec<Shared> {
    if peer.connections == 0 {
        return Vec::new();
    }
    // All that the C driver tells of its credits is the depth that it agrees to.
    let credits = peer.its_peer_credits.or(Some(peer.queue_depth));
    let mtu = peer.port_mtu(ours);
    let has_too_little = evidence.has_odd_mtu && mtu > Some(ours.port_mtu);
    let settings = [
        ("mtu", "the port's MTU", mtu, ours.port_mtu),
        ("settings", "timeout", peer.its_timeout, ours.timeout),
        ("settings", "peer_credits", credits, ours.queue_depth),
    ];
    let differing = settings.into_iter().filter_map(|setting| {
        let (check, name, theirs, ours) = setting;
        let theirs = theirs.filter(|theirs| *theirs != ours && ours != 0)?;
        let severity = Severity::warning_if(check == "mtu" && has_too_little);
        let problem = format!("{name} is {ours} here, but {theirs} on");
        let remedy = format!("make {name} the same on all nodes");
        Some((severity, check, problem, remedy))
    });
    differing.collect()
}

fn sickness(peer: &Peer, evidence: &Evidence) -> Option<Shared> {
    let fault = peer.fault.as_ref()?;
    let is_at_fault = match fault.kind {
        _ if fault.place != Place::Here => false,
        Kind::Slow => !evidence.is_sending_bulk,
        _ => evidence.is_backed_up || !waits_here(peer),
    };
    let check = match fault.kind {
        Kind::Mtu => "mtu",
        _ => "peers",
    };
    let problem = format!("{} ({}):", fault.kind, fault.place);
    let severity = Severity::warning_if(is_at_fault);
    Some((severity, check, problem, fault.remedy.clone()))
}

pub(super) fn check(facts: &Facts) -> Result<Vec<Finding>> {
    let Some(state) = &facts.state else {
        return Ok(Vec::new());
    };
    let history: Vec<Event> = state::list(facts.node, "history")?;
    let mut groups = BTreeMap::<Shared, BTreeSet<&str>>::new();
    for ours in &state.interfaces {
        let peers = state.peers.iter().filter(|peer| peer.local == ours.nid);
        let peers: Vec<_> = peers.collect();
        let evidence = Evidence::of(facts, ours, &peers);
        for peer in peers {
            let differing = disagreements(peer, ours, &evidence).into_iter();
            for finding in differing.chain(sickness(peer, &evidence)) {
                groups.entry(finding).or_default().insert(&peer.nid);
            }
        }
    }
    let now = facts.node.now()?;
    let refusals = history.iter().filter(|event| event.cause == "refused");
    for event in refusals.filter(|event| now - event.time < RECENT) {
        if let Some(remedy) = event.remedy.clone() {
            let problem = "this node refused".into();
            let finding = (Severity::Notice, "settings", problem, remedy);
            groups.entry(finding).or_default().insert(&event.peer);
        }
    }
    let findings = groups.into_iter().map(|(shared, nids)| {
        let (severity, check, problem, remedy) = shared;
        severity.of(check, format!("{problem} {}", some_of(&nids)), &remedy)
    });
    Ok(findings.collect())
}
