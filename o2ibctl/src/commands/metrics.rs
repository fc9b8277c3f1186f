// SPDX-License-Identifier: GPL-2.0

//! The driver's metrics, and those that take a diagnosis. Only the worst few peers are named.

mod role;

use crate::cli::Metrics;
use crate::fault::Kind;
use crate::node::{Implementation, Node, DEBUGFS};
use crate::output::{printable, Output};
use crate::output_file::{self, Readers};
use crate::state::{Peer, State};
use anyhow::{anyhow, Result};
use clap::ValueEnum;
use role::Role;
use serde_json::json;
use std::collections::BTreeMap;
use std::io::{self, Write};
use std::path::Path;
use std::time::SystemTime;

const PARTS: [&str; 3] = ["here", "fabric", "peer"];

/// Text in Prometheus's format. The crates for that are either not for GPL-2.0, or do not escape.
#[derive(Default)]
struct Gauges {
    text: String,
    family: String,
}

impl Gauges {
    fn family(&mut self, name: &str, help: &str) {
        self.family = format!("ko2iblnd_{name}");
        self.text += &format!("# HELP {0} {help}\n# TYPE {0} gauge\n", self.family);
    }

    fn sample(&mut self, labels: &[(&str, &str)], value: f64) {
        // Without control characters, a JSON string is also a label's value.
        let label = |(name, text): &(&str, &str)| format!("{name}={}", json!(printable(text)));
        let labels = labels.iter().map(label).collect::<Vec<_>>().join(",");
        let labels = format!("{{{labels}}}");
        let labels = labels.trim_start_matches("{}");
        self.text += &format!("{}{labels} {value}\n", self.family);
    }

    fn diagnosis(&mut self, state: &State, worst: usize) {
        let sick = state.sick();
        self.family("sick_peers", "Peers with a fault, by its kind.");
        for kind in Kind::value_variants() {
            let count = sick.iter().filter(|(_, fault)| fault.kind == *kind).count();
            self.sample(&[("fault", &kind.to_string())], count as f64);
        }
        self.family("peer_fault", "1 for each of the sickest peers.");
        for (peer, fault) in sick.iter().take(worst) {
            let (kind, place) = (fault.kind.to_string(), fault.place.to_string());
            let [local, peer] = names(peer);
            self.sample(&[local, peer, ("fault", &kind), ("place", &place)], 1.0);
        }

        let help = "The latency of the slowest peers, by where it is spent.";
        self.family("peer_latency_seconds", help);
        let mut peers: Vec<_> = state.peers.iter().filter(|it| it.is_measured()).collect();
        peers.sort_by(|one, other| other.latency().total_cmp(&one.latency()));
        for peer in peers.iter().take(worst) {
            for (part, time) in PARTS.into_iter().zip(peer.latencies()) {
                let [local, peer] = names(peer);
                self.sample(&[local, peer, ("part", part)], time.unwrap_or_default());
            }
        }
    }

    /// The alert rules tell servers from clients by this.
    fn server_info(&mut self, node: &Node) {
        let Some(role) = Role::of(node) else { return };
        let help = "1 for each o2ib NID of a Lustre server or an LNet router.";
        self.family("server_info", help);
        for nid in role::o2ib_nids(node) {
            self.sample(&[("nid", &nid), ("role", &role.to_string())], 1.0);
        }
    }
}

fn names(peer: &Peer) -> [(&str, &str); 2] {
    [("nid", &peer.local), ("peer", &peer.nid)]
}

/// Writes the file for node_exporter.
fn write(path: &Path, text: &str) -> Result<()> {
    output_file::write(path, text.as_bytes(), Readers::Everyone).map_err(|error| {
        match error.downcast_ref().map(io::Error::kind) {
            // Making it would hide the mistake, since nothing would read the file.
            Some(io::ErrorKind::NotFound) => anyhow!(
                "cannot write {}: no such directory; name a file in node_exporter's textfile \
                 directory (for the timer, as O2IBCTL_METRICS in /etc/default/o2ibctl)",
                path.display()
            ),
            _ => error,
        }
    })
}

/// With `--output`, a node that does not run this driver has metrics too, which say so. A driver
/// that is loaded but cannot be read is an error, and the file is left as it was.
pub fn metrics(node: &Node, slow: f64, options: &Metrics, out: &Output) -> Result<()> {
    let mut gauges = Gauges::default();
    let loaded = node.implementation() == Some(Implementation::Rust);
    if loaded || options.output.is_none() {
        let state = State::read(node, slow)?;
        gauges.text = node.read(&format!("{DEBUGFS}/metrics"))?;
        gauges.diagnosis(&state, options.worst);
    }
    gauges.server_info(node);
    gauges.family("loaded", "Whether this driver is loaded.");
    gauges.sample(&[], loaded.into());
    gauges.family("read_timestamp_seconds", "When these were read.");
    gauges.sample(&[], SystemTime::UNIX_EPOCH.elapsed()?.as_secs_f64());
    let text = gauges.text;

    if let Some(path) = &options.output {
        write(path, &text)?;
        return out.wrote(path, &json!({ "metrics": path }), |_| {});
    }
    if !out.json {
        return Ok(io::stdout().write_all(text.as_bytes())?);
    }
    let samples = text.lines().filter(|line| !line.starts_with('#'));
    let series: BTreeMap<_, f64> = samples
        .filter_map(|line| line.rsplit_once(' '))
        .filter_map(|(series, value)| Some((series, value.parse().ok()?)))
        .collect();
    out.show(&series, |_| {})
}
