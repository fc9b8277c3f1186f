// SPDX-License-Identifier: GPL-2.0

//! The hosts that Linux has asked for by ARP, without an answer.
//!
//! rdma_cm resolves a peer's address before each connection, on IPoIB and on RoCE. A host that has
//! only stopped LNet still answers. One that is off, or that this node cannot reach, does not.

use crate::node::{Node, Query};
use anyhow::{Context, Result};
use o2ibctl::nid;
use serde::Deserialize;
use std::collections::HashSet;
use std::net::Ipv4Addr;

pub(super) const QUERY: Query = Query("commands/ip-neigh", "ip -json -statistics -4 neigh");
/// Linux may keep a failed entry for ever. After so many seconds it says nothing of the present.
const FRESH: u64 = 600;

#[derive(Deserialize)]
struct Entry {
    dst: Ipv4Addr,
    #[serde(default)]
    state: Vec<String>,
    /// The seconds since it entered that state.
    #[serde(default)]
    updated: u64,
}

#[derive(Default)]
pub(super) struct Neighbours {
    silent: HashSet<Ipv4Addr>,
    just_asked: HashSet<Ipv4Addr>,
}

impl Neighbours {
    pub(super) fn read(node: &Node) -> Result<Self> {
        let entries: Vec<Entry> = serde_json::from_str(&node.ask(QUERY)?)
            .with_context(|| format!("cannot parse the answer of {}", QUERY.1))?;
        let (mut table, mut answered) = (Self::default(), HashSet::new());
        for entry in entries {
            let set = match (entry.state.first().map(String::as_str), entry.updated) {
                (Some("INCOMPLETE"), 0) => &mut table.just_asked,
                (Some("INCOMPLETE" | "FAILED"), ..FRESH) => &mut table.silent,
                (Some("INCOMPLETE" | "FAILED"), _) => continue,
                _ => &mut answered,
            };
            set.insert(entry.dst);
        }
        // A host has an entry for each interface that it was sought on.
        table.silent.retain(|host| !answered.contains(host));
        table.just_asked.retain(|host| !answered.contains(host));
        Ok(table)
    }

    /// Whether the NID's host has left a request unanswered for a second or more.
    pub(super) fn is_silent(&self, nid: &str) -> bool {
        nid::ipv4(nid).is_some_and(|host| self.silent.contains(&host))
    }

    /// As `is_silent`, or the request is newer. Each attempt to reach a silent host sends one.
    pub(super) fn is_unresolved(&self, nid: &str) -> bool {
        self.is_silent(nid) || nid::ipv4(nid).is_some_and(|host| self.just_asked.contains(&host))
    }
}
