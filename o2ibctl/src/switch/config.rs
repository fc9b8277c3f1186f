// SPDX-License-Identifier: GPL-2.0

//! LNet's configuration, as `lnetctl` shows it in Lustre 2.15 and later.

use super::host::{Command, Host};
use crate::lnet;
use anyhow::{Context, Result};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_norway::Value;
use std::collections::{BTreeMap, BTreeSet};

/// Bits of a peer's state.
const MULTI_RAIL: u32 = 1 << 0;
const CONFIGURED: u32 = 1 << 3;
const DISCOVERED: u32 = 1 << 4;
const LOCK_PRIMARY: u32 = 1 << 20;

pub type Tunables = BTreeMap<String, i64>;

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Net {
    pub name: String,
    pub nis: Vec<Ni>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Ni {
    pub nid: String,
    pub interface: String,
    /// Its CPU partitions, unless it has all.
    pub cpts: Option<Vec<u32>>,
    pub tunables: Tunables,
    pub lnd_tunables: Tunables,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Route {
    pub net: String,
    pub gateway: String,
    pub hop: i64,
    pub priority: i64,
    /// Lustre 2.17 has none.
    pub health_sensitivity: Option<i64>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Peer {
    pub primary: String,
    pub others: Vec<String>,
    state: u32,
}

impl Peer {
    /// Whether `lnetctl peer add` made it.
    pub fn is_configured(&self) -> bool {
        self.state & CONFIGURED != 0
    }

    pub fn is_multi_rail(&self) -> bool {
        self.state & MULTI_RAIL != 0
    }

    pub fn is_locked(&self) -> bool {
        self.state & LOCK_PRIMARY != 0
    }

    /// Whether Lustre has locked its primary NID, which discovery alone might not choose again.
    ///
    /// Lustre locks the NID by which it first knew a server, and matches replies by that NID. If
    /// LNet comes to know the server by another, the mount hangs for good.
    pub fn needs_lock(&self) -> bool {
        let has_one_nid = self.others.is_empty() && self.state & DISCOVERED != 0;
        self.is_locked() && !self.is_configured() && !has_one_nid
    }

    /// The state that Lustre gave it, before discovery.
    pub fn initial_state(&self) -> u32 {
        self.state & (MULTI_RAIL | LOCK_PRIMARY)
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Config {
    /// In LNet's order, without the loopback net. The first NID is the node's primary one.
    pub nets: Vec<Net>,
    pub routes: Vec<Route>,
    pub peers: Vec<Peer>,
    /// Forwarding, router buffers and selection policies, which outlast a net.
    pub lasting: Vec<String>,
}

#[derive(Deserialize)]
struct ShownNet {
    #[serde(rename = "net type")]
    name: String,
    #[serde(rename = "local NI(s)")]
    nis: Vec<ShownNi>,
}

#[derive(Deserialize)]
struct ShownNi {
    nid: String,
    #[serde(default)]
    interfaces: BTreeMap<u32, String>,
    #[serde(rename = "CPT")]
    cpts: String,
    tunables: Tunables,
    #[serde(rename = "lnd tunables")]
    lnd_tunables: Option<BTreeMap<String, Value>>,
}

#[derive(Deserialize)]
struct ShownPeer {
    #[serde(rename = "primary nid")]
    primary: String,
    #[serde(rename = "peer state")]
    state: u32,
    #[serde(rename = "peer ni")]
    nis: Vec<ShownPeerNi>,
}

#[derive(Deserialize)]
struct ShownPeerNi {
    nid: String,
}

/// The list that `lnetctl <what> show` prints under the key `what`. It may print nothing.
fn show<T: DeserializeOwned>(host: &Host, what: &str, verbosity: &str) -> Result<Vec<T>> {
    let command = Command::new(&format!("lnetctl {what} show {verbosity}"));
    // A peer that discovery merges meanwhile fails the listing.
    let text = host.run(&command).or_else(|_| host.run(&command))?;
    lnet::parse(&text, what).with_context(|| format!("cannot understand the output of {command}"))
}

pub fn read_nets(host: &Host) -> Result<Vec<Net>> {
    let shown: Vec<ShownNet> = show(host, "net", "-v")?;
    let (loopback, others): (Vec<_>, _) = shown.into_iter().partition(|net| net.name == "lo");
    let loopback = loopback.iter().flat_map(|net| &net.nis).next();
    let all_cpts = &loopback.context("LNet is not configured")?.cpts;
    let ni = |ni: ShownNi| -> Result<Ni> {
        // `timeout` only mirrors the module's parameter, and `map_on_demand` is obsolete.
        let lnd_tunables = (ni.lnd_tunables.into_iter().flatten())
            .filter(|(key, _)| key != "timeout" && key != "map_on_demand")
            .filter_map(|(key, value)| Some((key, value.as_i64()?)));
        let cpts = (ni.cpts != *all_cpts).then(|| serde_norway::from_str(&ni.cpts));
        Ok(Ni {
            cpts: (cpts.transpose()).with_context(|| format!("{} has odd CPTs", ni.nid))?,
            nid: ni.nid,
            interface: Vec::from_iter(ni.interfaces.into_values()).join(","),
            tunables: ni.tunables,
            lnd_tunables: lnd_tunables.collect(),
        })
    };
    let net = |net: ShownNet| {
        Ok(Net {
            name: net.name,
            nis: net.nis.into_iter().map(ni).collect::<Result<_>>()?,
        })
    };
    others.into_iter().map(net).collect()
}

pub fn read_routes(host: &Host) -> Result<Vec<Route>> {
    show(host, "route", "-v")
}

/// The peers that are configured or locked. LNet finds the others again by itself.
pub fn read_peers(host: &Host) -> Result<Vec<Peer>> {
    let shown: Vec<ShownPeer> = show(host, "peer", "-v 3")?;
    let peer = |peer: ShownPeer| Peer {
        others: (peer.nis.into_iter().map(|ni| ni.nid))
            .filter(|nid| *nid != peer.primary)
            .collect(),
        primary: peer.primary,
        state: peer.state,
    };
    let matters = |peer: &Peer| peer.is_configured() || peer.is_locked();
    Ok(shown.into_iter().map(peer).filter(matters).collect())
}

fn read_lasting(host: &Host) -> Result<Vec<String>> {
    let words = |text: &str| text.split_whitespace().collect::<Vec<_>>().join(" ");
    let routing = host.run(&Command::new("lnetctl routing show"))?;
    // The counts of free buffers change with the traffic.
    let settings = routing.lines().filter(|line| !line.contains("credits"));
    // Since 2.17, forwarding takes some seconds to start (3) or to stop (2).
    let routing = words(&settings.collect::<Vec<_>>().join(" "))
        .replace("enable: 3", "enable: 1")
        .replace("enable: 2", "enable: 0");
    let policies = words(&host.run(&Command::new("lnetctl udsp show"))?);
    Ok(vec![routing, policies])
}

impl Config {
    pub fn read(host: &Host) -> Result<Self> {
        Ok(Self {
            nets: read_nets(host)?,
            routes: read_routes(host)?,
            peers: read_peers(host)?,
            lasting: read_lasting(host)?,
        })
    }

    /// One line for each setting that a switch must keep.
    pub fn settings(&self) -> BTreeSet<String> {
        let mut lines = BTreeSet::from_iter(self.lasting.iter().cloned());
        let nis = || self.nets.iter().flat_map(|net| &net.nis);
        let nids: Vec<_> = nis().map(|ni| ni.nid.as_str()).collect();
        lines.insert(format!("NIDs [{}]", nids.join(" ")));
        for ni in nis() {
            let nid = &ni.nid;
            lines.insert(format!("{nid} on {}", ni.interface));
            lines.extend(ni.cpts.iter().map(|cpts| format!("{nid} CPT {cpts:?}")));
            let tunables = ni.tunables.iter().chain(&ni.lnd_tunables);
            lines.extend(tunables.map(|(key, value)| format!("{nid} {key}={value}")));
        }
        lines.extend(
            self.routes
                .iter()
                .map(|it| format!("route ({})", it.fields().join(", "))),
        );
        for peer in self.peers.iter().filter(|it| it.is_configured()) {
            let kind = if peer.is_multi_rail() {
                "peer"
            } else {
                "non-MR peer"
            };
            let nids = std::iter::once(&peer.primary).chain(&peer.others);
            lines.extend(nids.map(|nid| format!("{kind} {} with {nid}", peer.primary)));
        }
        lines
    }
}

impl Route {
    /// Its keys and values, as `lnetctl import` takes them.
    pub fn fields(&self) -> Vec<String> {
        let mut fields = vec![
            format!("net: {}", self.net),
            format!("gateway: {}", self.gateway),
            format!("hop: {}", self.hop),
            format!("priority: {}", self.priority),
        ];
        let sensitivity = self.health_sensitivity;
        fields.extend(sensitivity.map(|it| format!("health_sensitivity: {it}")));
        fields
    }
}
