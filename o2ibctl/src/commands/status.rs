// SPDX-License-Identifier: GPL-2.0

//! The node on one screen.

use crate::node::Node;
use crate::output::{Output, Text};
use crate::state::{self, PeerState, State};
use anyhow::Result;
use serde_json::json;
use std::collections::BTreeMap;

const MOST_SICK: usize = 8;
const MOST_INTERFACES: usize = 8;

fn more(text: &mut Text, count: usize, shown: usize, where_to_look: &str) {
    if count > shown {
        text.line(format!("and {} more: {where_to_look}", count - shown));
    }
}

pub fn status(node: &Node, slow: f64, out: &Output) -> Result<()> {
    let state = State::read(node, slow)?;
    let (build, sick) = (state::build(node)?, state.sick());
    let mut counts = BTreeMap::<PeerState, usize>::new();
    for peer in &state.peers {
        *counts.entry(peer.state).or_default() += 1;
    }
    let value = json!({
        "driver": build,
        "interfaces": state.interfaces,
        "peers": counts,
        "sick": sick.iter().map(|(peer, _)| peer).collect::<Vec<_>>(),
    });
    out.show(&value, |text| {
        text.line(format!(
            "ko2iblnd {}, commit {}",
            build.version, build.commit
        ));
        for interface in state.interfaces.iter().take(MOST_INTERFACES) {
            text.row([
                interface.name(),
                interface.state.clone(),
                interface.adapter.clone().unwrap_or("no adapter".into()),
                format!("MTU {}", interface.port_mtu),
                format!("{} credits", interface.queue_depth),
            ]);
        }
        more(text, state.interfaces.len(), MOST_INTERFACES, "--json");
        let counts = counts.iter().map(|(state, n)| format!("{n} {state}, "));
        let counts: String = counts.collect();
        text.line(format!("peers: {counts}{} sick", sick.len()));
        for (peer, fault) in sick.iter().take(MOST_SICK) {
            text.row([
                peer.nid.clone(),
                format!("{} ({})", fault.kind, fault.place),
                fault.remedy.clone(),
            ]);
        }
        more(text, sick.len(), MOST_SICK, "o2ibctl peers --sick");
    })
}
