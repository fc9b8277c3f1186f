// SPDX-License-Identifier: GPL-2.0

//! A peer's fault, measurements and history.

use super::named::{self, Named};
use super::select;
use crate::node::Node;
use crate::output::{time, Output, Text};
use crate::state::{self, Event, Peer, State};
use anyhow::Result;
use o2ibctl::{nid, pattern};
use serde_json::json;
use std::collections::HashMap;

fn verdict(text: &mut Text, peer: &Peer) {
    let Peer { nid, state, .. } = peer;
    match &peer.fault {
        Some(fault) => {
            text.line(format!(
                "{nid} is {state}: {} ({})",
                fault.kind, fault.place
            ));
            text.row(["  remedy", &fault.remedy]);
        }
        None => text.line(format!("{nid} is {state}: no fault")),
    }
}

/// What other tools call the peer.
fn other_names(text: &mut Text, Named { peer, identity }: &Named<'_>) {
    let lid = peer.its_lid.map(|lid| format!("{lid} ({lid:#x})"));
    let there = peer.its_qp.map(|qp| format!(", {qp} ({qp:#x}) there"));
    let here = |qp| format!("{qp} ({qp:#x}) here{}", there.unwrap_or_default());
    for (name, value) in [
        ("  host", &identity.host),
        ("  primary NID", &identity.primary_nid),
        ("  its GID", &peer.its_gid),
        ("  its LID", &lid),
        ("  queue pair", &peer.qp.map(here)),
    ] {
        value.iter().for_each(|value| text.row([name, value]));
    }
}

fn facts(text: &mut Text, peer: &Peer) {
    let mut fact = |name: &str, value: String| text.row([format!("  {name}"), value]);
    fact("local NID", peer.local.clone());
    if peer.held_seconds.is_some() {
        let age = time(peer.held_seconds);
        fact(
            "held",
            format!("for {age}, with what was in flight at the break"),
        );
    }
    if let Some(reason) = peer.last_reason.as_ref().filter(|_| peer.down) {
        fact("last attempt", reason.clone());
    }
    if let Some(reason) = &peer.loss_reason {
        fact(
            "last loss",
            format!("{} ago: {reason}", time(peer.loss_seconds)),
        );
    }
    if let Some(mtu) = peer.mtu {
        let port = peer.its_port_mtu.map(|mtu| format!(", its port's {mtu}"));
        fact("MTU", format!("{mtu}{}", port.unwrap_or_default()));
        let none = "none: the C driver, or masked";
        fact("extensions", peer.features.clone().unwrap_or(none.into()));
        let [here, fabric, lnet] = peer.latencies().map(time);
        let least = time(peer.latency_fabric_min_seconds);
        let most = time(peer.latency_fabric_max_seconds);
        fact("round trip", time(peer.rtt_seconds));
        let parts = format!("{here} here, {fabric} in the fabric, {lnet} in its LNet");
        fact("latency", parts);
        let (ours, its) = (peer.late_sends, peer.its_late_sends);
        fact(
            "fabric",
            format!("{least} to {most} lately; {ours} of our sends late, {its} of its"),
        );
    }
    let (held, depth) = (peer.credits_held, peer.queue_depth);
    let waited = time(Some(peer.credit_wait_seconds));
    fact("credits", format!("{held} of {depth}; {waited} without"));
    let (queued, active) = (peer.sends_queued, peer.sends_active);
    let unconnected = peer.sends_unconnected;
    let sends = format!("{active} active, {queued} queued, {unconnected} without a connection");
    fact("sends", sends);
    if let Some(what) = &peer.oldest_waits_for {
        let age = time(Some(peer.oldest_seconds));
        fact("oldest", format!("has waited {age} for {what}"));
    }
    let (sent, received) = (peer.bytes_sent, peer.bytes_received);
    fact("bytes", format!("{sent} sent, {received} received"));
    let (messages, errors) = (peer.messages_failed, peer.errors);
    let failures = format!("{messages} messages, {errors} connections or attempts");
    fact("failures", failures);
}

fn history(text: &mut Text, events: &[&Event], now: f64) {
    if !events.is_empty() {
        text.line("history, oldest first");
    }
    for event in events {
        let remedy = event.remedy.as_ref().map(|remedy| format!("; {remedy}"));
        text.row([
            format!("  {:.0}s ago", (now - event.time).max(0.0)),
            format!("{}x {}", event.count, event.cause),
            format!("{}{}", event.reason, remedy.unwrap_or_default()),
        ]);
    }
}

pub fn why(node: &Node, slow: f64, typed: &[String], out: &Output) -> Result<()> {
    let patterns = pattern::parse(typed)?;
    let state = State::read(node, slow)?;
    let events: Vec<Event> = state::list(node, "history")?;
    let now = node.now()?;

    let nids = state.peers.iter().map(|peer| &*peer.nid);
    let mut nids: Vec<_> = nids.chain(events.iter().map(|it| &*it.peer)).collect();
    nids.sort_by_key(|it| nid::order(it));
    nids.dedup();
    let mut names = named::names(node, out);
    let wanted = select::known(&mut names, &patterns, &nids, out)?;
    let is_wanted = |nid: &str| names.selects(&wanted, nid);
    nids.retain(|nid| is_wanted(nid));
    let events: Vec<_> = events.iter().filter(|it| is_wanted(&it.peer)).collect();
    let mut peers: Vec<_> = state.peers.iter().filter(|it| is_wanted(&it.nid)).collect();
    peers.sort_by_key(|peer| peer.order());
    let peers = Named::all(&mut names, peers);

    let value = match out.fold {
        true => json!({ "peers": Vec::from_iter(peers.iter().map(Named::folded)) }),
        false => json!({ "peers": peers, "history": events }),
    };
    let mut rows = HashMap::<&str, Vec<_>>::new();
    for named in &peers {
        rows.entry(&named.peer.nid).or_default().push(named);
    }
    out.show(&value, |text| {
        for nid in nids {
            let own = rows.remove(nid).unwrap_or_default();
            if own.is_empty() {
                let label = named::label(nid, &names.identity(nid));
                text.line(format!("{label} has no connection, and none is wanted"));
            }
            for named in own {
                verdict(text, named.peer);
                if !out.fold {
                    other_names(text, named);
                    facts(text, named.peer);
                }
            }
            let own = events.iter().copied().filter(|it| it.peer == nid);
            history(text, &Vec::from_iter(own.filter(|_| !out.fold)), now);
        }
        if let Some(breaks) = state.breaks().filter(|_| !out.fold) {
            text.line(format!("this node, with all its peers: {breaks}"));
        }
    })
}
