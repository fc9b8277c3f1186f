// SPDX-License-Identifier: GPL-2.0

//! The error counters of the ports in use. They count from boot, so only a rise is a warning.

use super::{Finding, Severity};
use crate::node::Node;
use crate::state::Interface;
use std::collections::BTreeMap;
use std::time::{Duration, Instant};

pub const DEVICES: &str = "sys/class/infiniband";
/// The least time over which a rise is looked for.
const WATCH: Duration = Duration::from_millis(300);

/// A remedy, with the counters that call for it under the names of InfiniBand and of the adapters.
const ERRORS: [(&str, &str); 3] = [
    (
        "reseat or replace the cable, and check the switch's port",
        "symbol_error link_error_recovery link_downed port_rcv_errors \
         local_link_integrity_errors rx_icrc_encapsulated",
    ),
    (
        "packets are lost: find the peer with o2ibctl peers --sick; on RoCE, check flow control",
        "port_xmit_discards excessive_buffer_overrun_errors out_of_sequence packet_seq_err \
         local_ack_timeout_err implied_nak_seq_err rcvd_seq_err out_of_seq_request \
         retry_exceeded_err completer_retry_err to_retransmits seq_err_naks_rcvd",
    ),
    (
        "this node ran out of receive buffers: check its load and its free memory",
        "out_of_buffer send_rnr_err",
    ),
];

/// Every directory of counters.
pub fn directories(node: &Node) -> Vec<String> {
    let mut found = Vec::new();
    for device in node.list(DEVICES) {
        for port in node.list(&format!("{DEVICES}/{device}/ports")) {
            let port = format!("{DEVICES}/{device}/ports/{port}");
            found.extend(["counters", "hw_counters"].map(|kind| format!("{port}/{kind}")));
        }
    }
    found
}

pub(super) struct Sample {
    taken: Instant,
    /// By directory and name.
    counts: BTreeMap<(String, &'static str), u64>,
}

impl Sample {
    pub(super) fn take(node: &Node) -> Self {
        let mut counts = BTreeMap::new();
        for directory in directories(node) {
            for name in ERRORS.iter().flat_map(|(_, names)| names.split(' ')) {
                if let Some(count) = node.number(&format!("{directory}/{name}")) {
                    counts.insert((directory.clone(), name), count);
                }
            }
        }
        let taken = Instant::now();
        Self { taken, counts }
    }

    /// Takes a second sample, and compares.
    pub(super) fn check(&self, node: &Node, interfaces: &[Interface]) -> Vec<Finding> {
        if node.is_live() {
            std::thread::sleep(WATCH.saturating_sub(self.taken.elapsed()));
        }
        let later = Self::take(node).counts;
        let ports = interfaces
            .iter()
            .filter_map(|it| it.adapter.as_ref().zip(it.port));
        let mut found = Vec::new();
        for (adapter, port) in ports {
            let prefix = format!("{DEVICES}/{adapter}/ports/{port}/");
            for (remedy, names) in ERRORS {
                let counted: Vec<_> = (later.iter())
                    .filter(|((directory, _), count)| directory.starts_with(&prefix) && **count > 0)
                    .filter(|((_, name), _)| names.split(' ').any(|known| known == *name))
                    .collect();
                let rose = counted
                    .iter()
                    .any(|(key, now)| self.counts.get(key) < Some(now));
                let (severity, verb) = match rose {
                    true => (Severity::Warning, "is counting"),
                    false => (Severity::Notice, "has counted"),
                };
                let names: Vec<_> = counted.iter().map(|((_, name), _)| *name).collect();
                let problem = format!("{adapter} port {port} {verb} {}", names.join(", "));
                found.extend((!names.is_empty()).then(|| severity.of("counters", problem, remedy)));
            }
        }
        found
    }
}
