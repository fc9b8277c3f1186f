// SPDX-License-Identifier: GPL-2.0

//! LNet's own view of its nets and peers, from the YAML that `lnetctl` prints.
//!
//! It is the same with either driver, and with Lustre 2.15 to 2.17. Each function fails if LNet
//! is not loaded or not configured, or if a report was saved without the answer.

use crate::nid;
use crate::node::{Node, Query};
use anyhow::{ensure, Context, Result};
use serde::de::DeserializeOwned;
use serde::Deserialize;
use std::collections::BTreeMap;

pub const MODULE: &str = "sys/module/lnet";

// Health comes with the second level of detail.
const NETS: Query = Query("commands/lnetctl-net", "lnetctl net show -v 2");
pub const PEERS: Query = Query("commands/lnetctl-peer", "lnetctl peer show");
const PEER_HEALTH: Query = Query("commands/lnetctl-peer-health", "lnetctl peer show -v 2");
/// What a report must save for this module.
pub const QUERIES: [Query; 3] = [NETS, PEERS, PEER_HEALTH];

#[derive(Deserialize)]
pub struct Net {
    /// Such as `o2ib`, `o2ib1`, `tcp` or `lo`.
    #[serde(rename = "net type")]
    pub name: String,
    #[serde(rename = "local NI(s)", default)]
    pub nis: Vec<LocalNi>,
}

impl Net {
    pub fn is_o2ib(&self) -> bool {
        nid::is_o2ib(&self.name)
    }
}

#[derive(Deserialize)]
pub struct LocalNi {
    pub nid: String,
    /// `up` or `down`.
    #[serde(default)]
    pub status: String,
    #[serde(default)]
    interfaces: Option<Interfaces>,
    pub tunables: Option<Tunables>,
    #[serde(rename = "health stats")]
    pub health: Option<Health>,
}

impl LocalNi {
    /// Its network interface. The loopback NI has none.
    pub fn interface(&self) -> Option<&str> {
        self.interfaces.as_ref()?.first.as_deref()
    }
}

#[derive(Deserialize)]
struct Interfaces {
    #[serde(rename = "0")]
    first: Option<String>,
}

#[derive(Deserialize)]
pub struct Tunables {
    pub peer_timeout: Option<i64>,
    pub peer_credits: Option<i64>,
    pub peer_buffer_credits: Option<i64>,
    pub credits: Option<i64>,
}

#[derive(Deserialize)]
pub struct Health {
    /// From 0 to 1000, which is healthy.
    #[serde(rename = "health value")]
    pub value: i64,
    /// Not 0 while the driver says that a local NI's link is down.
    #[serde(default)]
    pub fatal_error: i64,
}

/// Another node, with all its NIDs if it is multi-rail.
#[derive(Deserialize)]
pub struct Peer {
    /// The NID by which Lustre knows the node.
    #[serde(rename = "primary nid")]
    pub primary_nid: String,
    #[serde(rename = "peer ni", default)]
    pub nis: Vec<PeerNi>,
}

#[derive(Deserialize)]
pub struct PeerNi {
    pub nid: String,
    /// `up` or `down` where LNet tracks that, as for a router, and otherwise `NA`.
    #[serde(default)]
    pub state: String,
    /// Only from `peers_with_health`.
    #[serde(rename = "health stats")]
    pub health: Option<Health>,
}

/// A report knows for itself why it lacks an answer.
pub fn require(node: &Node) -> Result<()> {
    ensure!(!node.is_live() || node.exists(MODULE), "LNet is not loaded");
    Ok(())
}

/// Parses what `lnetctl <what> show` printed: a list under the key `what`, or nothing.
pub fn parse<T: DeserializeOwned>(text: &str, what: &str) -> Result<Vec<T>> {
    let lists: Option<BTreeMap<String, Option<Vec<T>>>> = serde_norway::from_str(text)?;
    let mut lists = lists.unwrap_or_default();
    let list = lists.remove(what).flatten().unwrap_or_default();
    ensure!(lists.is_empty(), "it has more than a list named {what}");
    Ok(list)
}

pub fn ask<T: DeserializeOwned>(node: &Node, query: Query, what: &str) -> Result<Vec<T>> {
    require(node)?;
    parse(&node.ask(query)?, what)
        .with_context(|| format!("cannot parse the answer of {}", query.1))
}

pub fn nets(node: &Node) -> Result<Vec<Net>> {
    ask(node, NETS, "net")
}

pub fn peers(node: &Node) -> Result<Vec<Peer>> {
    ask(node, PEERS, "peer")
}

/// As `peers`, at about ten times the cost.
pub fn peers_with_health(node: &Node) -> Result<Vec<Peer>> {
    ask(node, PEER_HEALTH, "peer")
}
