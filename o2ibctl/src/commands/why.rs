// SPDX-License-Identifier: GPL-2.0

//! One peer's story.

use crate::node::Node;
use crate::output::{time, Output, Text};
use crate::state::{self, Event, Peer, State};
use anyhow::{bail, Result};
use serde_json::json;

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

pub fn why(node: &Node, slow: f64, nid: &str, out: &Output) -> Result<()> {
    // The driver leaves out the number of net 0, which LNet's tools also accept.
    let wanted = nid.strip_suffix("@o2ib0").map(|ip| format!("{ip}@o2ib"));
    let wanted = wanted.as_deref().unwrap_or(nid);
    let is_it = |nid: &str| nid == wanted || nid.split('@').next() == Some(wanted);
    let state = State::read(node, slow)?;
    let (breaks, mut peers) = (state.breaks(), state.peers);
    let mut history: Vec<Event> = state::list(node, "history")?;
    peers.retain(|peer| is_it(&peer.nid));
    history.retain(|event| is_it(&event.peer));
    if peers.is_empty() && history.is_empty() {
        bail!("the driver knows nothing of {nid}");
    }
    let now = node.now()?;
    out.show(&json!({ "peers": peers, "history": history }), |text| {
        if peers.is_empty() {
            text.line(format!("{wanted} has no connection, and none is wanted"));
        }
        for peer in &peers {
            verdict(text, peer);
            if !out.fold {
                facts(text, peer);
            }
        }
        if let Some(breaks) = breaks.filter(|_| !out.fold) {
            text.line(format!("this node, with all its peers: {breaks}"));
        }
        if out.fold || history.is_empty() {
            return;
        }
        text.line("history, oldest first");
        for event in &history {
            let remedy = event.remedy.as_ref().map(|remedy| format!("; {remedy}"));
            text.row([
                format!("  {:.0}s ago", (now - event.time).max(0.0)),
                format!("{}x {}", event.count, event.cause),
                format!("{}{}", event.reason, remedy.unwrap_or_default()),
            ]);
        }
    })
}
