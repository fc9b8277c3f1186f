// SPDX-License-Identifier: GPL-2.0

//! The node on one screen.

use super::named::{self, Named};
use super::status_lnet;
use crate::node::Node;
use crate::output::{Output, Text};
use crate::state::{self, Interface, PeerState, State};
use anyhow::Result;
use serde_json::{json, Value};
use std::collections::BTreeMap;
use std::process::ExitCode;

/// How many sick peers are listed, and how many interfaces.
pub(super) const MOST: usize = 8;

pub(super) fn more(text: &mut Text, count: usize, where_to_look: &str) {
    if count > MOST {
        text.line(format!("and {} more: {where_to_look}", count - MOST));
    }
}

fn folded(interface: &Interface) -> Value {
    json!({
        "interface": interface.interface,
        "net": o2ibctl::nid::net_of(&interface.nid),
        "state": interface.state,
        "adapter": interface.adapter,
        "port_mtu": interface.port_mtu,
        "queue_depth": interface.queue_depth,
    })
}

pub fn status(node: &Node, slow: f64, out: &Output) -> Result<ExitCode> {
    if let Err(error) = node.require_driver() {
        return status_lnet::status(node, &error, out);
    }
    let state = State::read(node, slow)?;
    let (build, sick) = (state::build(node)?, state.sick());
    let sick = match sick.is_empty() {
        true => Vec::new(),
        false => Named::all(&mut named::names(node, out), sick.iter().map(|it| it.0)),
    };
    let mut counts = BTreeMap::<PeerState, usize>::new();
    for peer in &state.peers {
        *counts.entry(peer.state).or_default() += 1;
    }
    let (interfaces, listed) = match out.fold {
        true => (
            state.interfaces.iter().map(folded).collect(),
            sick.iter().map(Named::folded).collect(),
        ),
        false => (json!(state.interfaces), json!(sick)),
    };
    let value = json!({
        "implementation": node.implementation(),
        "driver": build,
        "interfaces": interfaces,
        "peers": counts,
        "sick": listed,
    });
    out.show(&value, |text| {
        text.line(format!(
            "ko2iblnd {}, commit {}",
            build.version, build.commit
        ));
        for interface in state.interfaces.iter().take(MOST) {
            text.row([
                interface.name(),
                interface.state.clone(),
                interface.adapter.clone().unwrap_or("no adapter".into()),
                format!("MTU {}", interface.port_mtu),
                format!("{} credits", interface.queue_depth),
            ]);
        }
        more(text, state.interfaces.len(), "--json");
        let counts = counts.iter().map(|(state, n)| format!("{n} {state}, "));
        let counts: String = counts.collect();
        text.line(format!("peers: {counts}{} sick", sick.len()));
        for Named { peer, identity } in sick.iter().take(MOST) {
            let Some(fault) = &peer.fault else { continue };
            text.row([
                named::label(&peer.nid, identity),
                format!("{} ({})", fault.kind, fault.place),
                fault.remedy.clone(),
            ]);
        }
        more(text, sick.len(), "o2ibctl peers --sick");
    })?;
    Ok(ExitCode::SUCCESS)
}
