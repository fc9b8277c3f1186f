// SPDX-License-Identifier: GPL-2.0

//! Settings that disagree with a peer's, and sick peers. Peers with the same finding share one.

use super::{Finding, Severity};
use crate::fault::{Kind, Place};
use crate::node::Node;
use crate::state::{self, Event, Interface, Peer, State};
use anyhow::Result;
use std::collections::{BTreeMap, BTreeSet, HashMap};

/// For how many seconds a refusal counts.
const RECENT: f64 = 600.0;
const MOST_NAMED: usize = 3;

/// A finding's severity, check, problem and remedy.
type Shared = (Severity, &'static str, String, String);

fn disagreements(peer: &Peer, ours: &Interface) -> impl Iterator<Item = Shared> {
    // All that the C driver tells of its credits is the depth that it agrees to.
    let agreed = (peer.connections > 0).then_some(peer.queue_depth);
    let credits = peer.its_peer_credits.or(agreed);
    [
        (
            Severity::Warning,
            "mtu",
            "the port's MTU",
            peer.its_port_mtu,
            ours.port_mtu,
        ),
        (
            Severity::Notice,
            "settings",
            "timeout",
            peer.its_timeout,
            ours.timeout,
        ),
        (
            Severity::Notice,
            "settings",
            "peer_credits",
            credits,
            ours.queue_depth,
        ),
    ]
    .into_iter()
    .filter_map(|(severity, check, name, theirs, ours)| {
        let theirs = theirs.filter(|theirs| *theirs != ours && ours != 0)?;
        let problem = format!("{name} is {ours} here, but {theirs} on");
        Some((
            severity,
            check,
            problem,
            format!("make {name} the same on all nodes"),
        ))
    })
}

fn sickness(peer: &Peer) -> Option<Shared> {
    let fault = peer.fault.as_ref()?;
    let severity = match fault.place {
        Place::Here => Severity::Warning,
        _ => Severity::Notice,
    };
    let check = if fault.kind == Kind::Mtu {
        "mtu"
    } else {
        "peers"
    };
    let problem = format!("{} ({}):", fault.kind, fault.place);
    Some((severity, check, problem, fault.remedy.clone()))
}

pub(super) fn check(node: &Node, state: &State) -> Result<Vec<Finding>> {
    let history: Vec<Event> = state::list(node, "history")?;
    let interfaces: HashMap<_, _> = state.interfaces.iter().map(|it| (&it.nid, it)).collect();
    let mut groups = BTreeMap::<Shared, BTreeSet<&str>>::new();
    for peer in &state.peers {
        let ours = interfaces.get(&peer.local).filter(|_| peer.connections > 0);
        let differing = ours.into_iter().flat_map(|ours| disagreements(peer, ours));
        for finding in differing.chain(sickness(peer)) {
            groups.entry(finding).or_default().insert(&peer.nid);
        }
    }
    let now = node.now()?;
    for event in history
        .iter()
        .filter(|it| it.cause == "refused" && now - it.time < RECENT)
    {
        if let Some(remedy) = event.remedy.clone() {
            let finding = (
                Severity::Notice,
                "settings",
                "this node refused".into(),
                remedy,
            );
            groups.entry(finding).or_default().insert(&event.peer);
        }
    }
    let findings = groups
        .into_iter()
        .map(|((severity, check, problem, remedy), nids)| {
            let named = nids
                .iter()
                .take(MOST_NAMED)
                .copied()
                .collect::<Vec<_>>()
                .join(", ");
            let others = if nids.len() > MOST_NAMED {
                " and others"
            } else {
                ""
            };
            severity.of(check, format!("{problem} {named}{others}"), &remedy)
        });
    Ok(findings.collect())
}
