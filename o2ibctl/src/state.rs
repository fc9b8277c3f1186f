// SPDX-License-Identifier: GPL-2.0

//! The driver's files, parsed. `Documentation/observability.md` explains the fields.
//!
//! A field that release 693f883 lacks must be optional, so that its module and reports can be read.

use crate::fault::{self, Fault};
use crate::node::{Node, DEBUGFS};
use anyhow::{Context, Result};
use o2ibctl::features::has_feature;
use o2ibctl::{lnet, nid};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use std::collections::{HashMap, HashSet};

/// For how many seconds a measurement counts.
const FRESH: f64 = 20.0;

#[derive(
    Clone,
    Copy,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Deserialize,
    Serialize,
    clap::ValueEnum,
    strum::Display,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
#[value(rename_all = "snake_case")]
pub enum PeerState {
    Connected,
    Idle,
    Connecting,
    BackingOff,
    Held,
}

#[derive(Clone, Deserialize, Serialize)]
pub struct Peer {
    pub nid: String,
    pub local: String,
    pub state: PeerState,
    pub held_seconds: Option<f64>,
    pub down: bool,
    pub connections: u64,
    pub attempts: u64,
    pub reconnects: u64,
    pub errors: u64,
    pub last_cause: Option<String>,
    pub last_reason: Option<String>,
    pub last_remedy: Option<String>,
    pub loss_cause: Option<String>,
    pub loss_reason: Option<String>,
    pub loss_remedy: Option<String>,
    pub loss_seconds: Option<f64>,
    pub queue_depth: u64,
    pub credits_held: u64,
    pub sends_queued: u64,
    pub sends_active: u64,
    pub sends_unconnected: u64,
    pub oldest_seconds: f64,
    pub oldest_kind: Option<String>,
    pub oldest_waits_for: Option<String>,
    pub credit_wait_seconds: f64,
    pub mtu: Option<u64>,
    pub closed_mtu: Option<u64>,
    pub features: Option<String>,
    pub qp: Option<u32>,
    pub its_qp: Option<u32>,
    pub its_gid: Option<String>,
    pub its_lid: Option<u32>,
    pub announced_port_mtu: Option<u64>,
    pub its_port_mtu: Option<u64>,
    pub its_timeout: Option<u64>,
    pub its_peer_credits: Option<u64>,
    pub silence_seconds: Option<f64>,
    pub echo_acknowledged: Option<bool>,
    pub rtt_seconds: Option<f64>,
    pub latency_local_seconds: Option<f64>,
    pub latency_fabric_seconds: Option<f64>,
    pub latency_fabric_min_seconds: Option<f64>,
    pub latency_fabric_max_seconds: Option<f64>,
    pub late_sends: u64,
    pub its_late_sends: u64,
    pub latency_peer_seconds: Option<f64>,
    pub latency_age_seconds: Option<f64>,
    pub bytes_sent: u64,
    pub bytes_received: u64,
    pub messages_failed: u64,
    /// The age of the latest break that this node saw only as a disconnect, from the history.
    #[serde(skip_deserializing)]
    pub disconnect_seconds: Option<f64>,
    #[serde(skip_deserializing)]
    pub fault: Option<Fault>,
}

impl Peer {
    /// A key that sorts peers by their NIDs, as numbers.
    pub fn order(&self) -> impl Ord + '_ {
        (nid::order(&self.nid), nid::order(&self.local))
    }

    /// The parts of its latency: here, in the fabric and in its LNet.
    pub fn latencies(&self) -> [Option<f64>; 3] {
        [
            self.latency_local_seconds,
            self.latency_fabric_seconds,
            self.latency_peer_seconds,
        ]
    }

    /// Whether its latency is that of the present.
    pub fn is_measured(&self) -> bool {
        self.connections > 0 && self.latency_age_seconds.is_some_and(|age| age < FRESH)
    }

    /// Whether its oldest transfer is bulk data that this node's adapter is sending.
    pub fn is_sending_bulk(&self) -> bool {
        let kind = self.oldest_kind.as_deref();
        matches!(kind, Some("put_source" | "get_source" | "pull_source"))
            && self.oldest_waits_for.as_deref() == Some("completion")
    }

    /// Its port's MTU, which only a handshake tells. If ours has changed since, then so may its.
    pub fn port_mtu(&self, ours: &Interface) -> Option<u64> {
        let is_current = (self.announced_port_mtu).is_none_or(|then| then == ours.port_mtu);
        self.its_port_mtu.filter(|_| is_current)
    }

    pub fn latency(&self) -> f64 {
        self.latencies().iter().flatten().sum()
    }
}

#[derive(Deserialize, Serialize)]
pub struct Interface {
    pub nid: String,
    pub interface: String,
    pub state: String,
    pub adapter: Option<String>,
    pub port: Option<u64>,
    pub port_mtu: u64,
    pub queue_depth: u64,
    pub timeout: u64,
    pub broken_invariants: u64,
    pub breaks_resumed: Option<u64>,
    pub messages_resent: Option<u64>,
    pub holds_expired: Option<u64>,
}

impl Interface {
    pub fn is_up(&self) -> bool {
        self.state == "up"
    }

    /// Its name without its address, which is the same on like nodes.
    pub fn name(&self) -> String {
        let (_, net) = self.nid.split_once('@').unwrap_or_default();
        format!("{net} on {}", self.interface)
    }
}

#[derive(Deserialize)]
pub struct Adapter {
    pub name: String,
    pub failed: bool,
}

/// A close or a reject, with its repeats.
#[derive(Deserialize, Serialize)]
pub struct Event {
    pub time: f64,
    pub count: u64,
    pub peer: String,
    pub local: String,
    pub stage: String,
    pub cause: String,
    pub peer_cause: Option<String>,
    pub reason: String,
    pub remedy: Option<String>,
}

impl Event {
    /// Whether the peer left an established connection without a goodbye.
    fn is_bare_disconnect(&self) -> bool {
        self.stage == "established" && self.cause == "peer_closed" && self.peer_cause.is_none()
    }
}

#[derive(Deserialize, Serialize)]
pub struct Build {
    pub version: String,
    pub commit: String,
}

fn parse<T: DeserializeOwned>(node: &Node, name: &str) -> Result<T> {
    let text = node.read(&format!("{DEBUGFS}/{name}"))?;
    serde_norway::from_str(&text).with_context(|| format!("cannot parse {name}"))
}

/// The list that a YAML file holds under its own name.
pub fn list<T: DeserializeOwned>(node: &Node, name: &str) -> Result<Vec<T>> {
    let mut file: HashMap<String, Vec<T>> = parse(node, name)?;
    Ok(file.remove(name).unwrap_or_default())
}

pub fn build(node: &Node) -> Result<Build> {
    parse(node, "version")
}

/// Sets `disconnect_seconds`. If a peer says goodbye when it means to close, a bare disconnect is a
/// break at its end. The driver does not count that as an error.
fn note_disconnects(node: &Node, peers: &mut [Peer]) -> Result<()> {
    let says_goodbye = |peer: &Peer| has_feature(peer.features.as_deref(), "goodbye");
    if !peers.iter().any(says_goodbye) {
        return Ok(());
    }
    let (history, now): (Vec<Event>, _) = (list(node, "history")?, node.now()?);
    let mut latest = HashMap::new();
    for event in history.iter().filter(|event| event.is_bare_disconnect()) {
        let time = latest.entry((&*event.peer, &*event.local)).or_insert(0.0);
        *time = event.time.max(*time);
    }
    for peer in peers.iter_mut().filter(|peer| says_goodbye(peer)) {
        let time = latest.get(&(&*peer.nid, &*peer.local)).copied();
        peer.disconnect_seconds = time.map(|time| (now - time).max(0.0));
    }
    Ok(())
}

/// How many nodes these NIDs belong to. A NID that LNet does not list is a node of its own.
fn count_nodes(node: &Node, nids: &[&str]) -> Option<usize> {
    let peers = lnet::peers(node).ok()?;
    let primaries: HashMap<&str, &str> = (peers.iter())
        .flat_map(|peer| peer.nis.iter().map(|ni| (&*ni.nid, &*peer.primary_nid)))
        .collect();
    let nodes = nids.iter().map(|nid| *primaries.get(nid).unwrap_or(nid));
    Some(nodes.collect::<HashSet<_>>().len())
}

/// The interfaces, and every peer with its fault.
pub struct State {
    pub interfaces: Vec<Interface>,
    pub peers: Vec<Peer>,
}

impl State {
    /// `slow` is the least delay in the fabric that counts as a fault, or 0 for the default.
    pub fn read(node: &Node, slow: f64) -> Result<Self> {
        node.require_driver()?;
        let interfaces = list(node, "interfaces")?;
        let table = node.read(&format!("{DEBUGFS}/peer_table"))?;
        let mut peers: Vec<Peer> = csv::ReaderBuilder::new()
            .delimiter(b'\t')
            .escape(Some(b'\\'))
            .from_reader(table.as_bytes())
            .deserialize()
            .collect::<Result<_, _>>()
            .context("cannot parse peer_table")?;
        note_disconnects(node, &mut peers)?;
        let nodes = |nids: &[&str]| count_nodes(node, nids);
        fault::diagnose(&mut peers, &interfaces, slow, &nodes);
        Ok(Self { interfaces, peers })
    }

    /// The counters of resuming, summed over the interfaces, if the driver has them.
    pub fn breaks(&self) -> Option<String> {
        let sum = |counter: fn(&Interface) -> Option<u64>| {
            (self.interfaces.iter().filter_map(counter)).reduce(u64::saturating_add)
        };
        Some(format!(
            "{} breaks resumed, {} messages resent, {} holds expired",
            sum(|it| it.breaks_resumed)?,
            sum(|it| it.messages_resent)?,
            sum(|it| it.holds_expired)?
        ))
    }

    /// The peers that have a fault, the gravest first.
    pub fn sick(&self) -> Vec<(&Peer, &Fault)> {
        let mut sick: Vec<_> = (self.peers.iter())
            .filter_map(|peer| Some((peer, peer.fault.as_ref()?)))
            .collect();
        sick.sort_by_key(|(peer, fault)| (fault.kind, peer.order()));
        sick
    }
}
