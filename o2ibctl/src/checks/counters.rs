// SPDX-License-Identifier: GPL-2.0

//! The error counters of the ports in use.
//!
//! They count from boot, and every fabric loses a packet now and then, so only a steady rise means
//! much. A retransmission may be any peer's doing, so only damage on the link is this node's fault.

use super::rails::{ports_of, Port, Rail, NETDEVS};
use super::{Finding, Severity};
use crate::node::Node;
use o2ibctl::saved;
use serde::Deserialize;
use std::collections::BTreeMap;
use std::time::Duration;

const DIRECTORIES: [&str; 2] = ["counters", "hw_counters"];
/// A rise is steady if it shows in each of so many periods of this length.
const PERIODS: usize = 4;
const PERIOD: Duration = Duration::from_millis(300);
const STEADY: &str = "keeps counting";

struct Group {
    /// The counters, under the names of InfiniBand, of the adapters and of Ethernet.
    names: &'static str,
    is_link: bool,
    remedy: &'static str,
}

const GROUPS: [Group; 3] = [
    Group {
        names: "symbol_error link_error_recovery link_downed port_rcv_errors \
            local_link_integrity_errors rx_crc_errors",
        is_link: true,
        remedy: "reseat or replace the cable, and check the switch's port",
    },
    Group {
        names: "port_xmit_discards excessive_buffer_overrun_errors out_of_sequence packet_seq_err \
            local_ack_timeout_err implied_nak_seq_err rcvd_seq_err out_of_seq_request \
            retry_exceeded_err completer_retry_err to_retransmits seq_err_naks_rcvd \
            rx_icrc_encapsulated",
        is_link: false,
        remedy:
            "packets are lost: find the peer with o2ibctl peers --sick; on RoCE, check flow control",
    },
    Group {
        names: "out_of_buffer send_rnr_err",
        is_link: false,
        remedy: "this node runs out of receive buffers: check its load and its free memory",
    },
];

/// The files in which a port may have a group's counters, each with the counter's name.
fn sources(node: &Node, port: &Port, group: &Group) -> Vec<(&'static str, String)> {
    let mut directories = DIRECTORIES.map(|name| port.path(name)).to_vec();
    directories.extend((port.ethernet(node)).map(|it| format!("{NETDEVS}/{it}/statistics")));
    let mut found = Vec::new();
    for name in group.names.split_whitespace() {
        found.extend(directories.iter().map(|it| (name, format!("{it}/{name}"))));
    }
    found
}

/// Every counter of the port, since a bug report may need those that are not judged here.
pub(super) fn files(node: &Node, port: &Port) -> Vec<String> {
    let sources = GROUPS.iter().flat_map(|group| sources(node, port, group));
    let mut files = Vec::from_iter(sources.map(|(_, file)| file));
    for directory in DIRECTORIES.map(|name| port.path(name)) {
        let names = node.list(&directory).into_iter();
        files.extend(names.map(|name| format!("{directory}/{name}")));
    }
    files
}

/// The counters of one group on one port.
struct Watch<'a> {
    port: &'a Port,
    group: &'a Group,
    sources: Vec<(&'static str, String)>,
    counts: BTreeMap<&'static str, u64>,
    /// Whether some counter has risen in every period so far.
    is_rising: bool,
}

impl<'a> Watch<'a> {
    fn new(node: &Node, port: &'a Port, group: &'a Group) -> Self {
        let mut watch = Self {
            port,
            group,
            sources: sources(node, port, group),
            counts: BTreeMap::new(),
            is_rising: false,
        };
        watch.sample(node);
        watch.is_rising = node.is_live();
        watch
    }

    fn sample(&mut self, node: &Node) {
        let read = |(name, file): &(&'static str, String)| Some((*name, node.number(file)?));
        let counts = self.sources.iter().filter_map(read);
        let counts: BTreeMap<_, _> = counts.filter(|(_, count)| *count > 0).collect();
        self.is_rising &= (counts.iter()).any(|(name, now)| self.counts.get(name) < Some(now));
        self.counts = counts;
    }

    fn finding(&self) -> Option<Finding> {
        let Group {
            is_link, remedy, ..
        } = *self.group;
        let verb = match self.is_rising {
            true => STEADY,
            false if is_link && !self.counts.is_empty() => "has counted",
            false => return None,
        };
        let names: Vec<_> = self.counts.keys().copied().collect();
        let problem = format!("{} {verb} {}", self.port, names.join(", "));
        Some(Severity::warning_if(is_link && self.is_rising).of("counters", problem, remedy))
    }
}

/// A report has only one sample, but it also has what `doctor` found as it was saved.
fn saved_rises(node: &Node) -> Vec<Finding> {
    #[derive(Deserialize)]
    struct Saved {
        severity: Severity,
        check: String,
        problem: String,
        remedy: String,
    }
    let text = node.read(saved::FINDINGS).unwrap_or_default();
    let saved: Vec<Saved> = serde_json::from_str(&text).unwrap_or_default();
    (saved.into_iter())
        .filter(|it| it.check == "counters" && it.problem.contains(STEADY))
        .map(|it| it.severity.of("counters", it.problem, &it.remedy))
        .collect()
}

pub(super) fn check(node: &Node, rails: &[Rail]) -> Vec<Finding> {
    let mut watches = Vec::new();
    for port in ports_of(rails) {
        watches.extend(GROUPS.iter().map(|group| Watch::new(node, port, group)));
    }
    for _ in 0..PERIODS {
        if watches.iter().any(|watch| watch.is_rising) {
            std::thread::sleep(PERIOD);
        }
        let rising = watches.iter_mut().filter(|watch| watch.is_rising);
        rising.for_each(|watch| watch.sample(node));
    }
    let saved = match node.is_live() {
        true => Vec::new(),
        false => saved_rises(node),
    };
    let found = watches.iter().filter_map(|watch| {
        let start = format!("{} {STEADY}", watch.port);
        let is_it =
            |it: &&Finding| it.problem.starts_with(&start) && it.remedy == watch.group.remedy;
        saved
            .iter()
            .find(is_it)
            .cloned()
            .or_else(|| watch.finding())
    });
    found.collect()
}
