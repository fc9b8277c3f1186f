// SPDX-License-Identifier: GPL-2.0

//! What `doctor` looks at. A finding holds nothing that differs between nodes with the same fault.

pub mod arp;
pub mod counters;
mod module;
mod peers;

use crate::node::{Node, Query, MODULE};
use crate::state::{self, Adapter, State};
use anyhow::Result;
use serde::Serialize;

/// The commands that the checks run. A report saves their output.
pub const QUERIES: &[Query] = &[
    Query::DRIVER,
    Query::LNET,
    Query::ADDRESSES,
    Query("commands/dmesg", "dmesg"),
];

/// The files that the checks read, apart from the driver's own in debugfs. A report saves them.
pub fn files(node: &Node) -> Vec<String> {
    let mut directories = counters::directories(node);
    directories.push(format!("{MODULE}/parameters"));
    let mut files = vec!["proc/sys/kernel/osrelease".to_owned()];
    for directory in directories {
        let names = node.list(&directory);
        files.extend(names.iter().map(|name| format!("{directory}/{name}")));
    }
    for interface in node.list(arp::SETTINGS) {
        files.extend(arp::WANTED.map(|(name, _)| format!("{}/{interface}/{name}", arp::SETTINGS)));
    }
    files
}

/// Its number is the exit status. A peer's own fault is a notice: this node is still fit for work.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, strum::Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Severity {
    Notice = 0,
    Warning = 1,
    Error = 2,
}

#[derive(PartialEq, Serialize)]
pub struct Finding {
    pub severity: Severity,
    pub check: &'static str,
    pub problem: String,
    pub remedy: String,
}

impl Severity {
    fn of(self, check: &'static str, problem: String, remedy: &str) -> Finding {
        Finding {
            severity: self,
            check,
            problem,
            remedy: remedy.into(),
        }
    }
}

/// The findings of a check, or else a notice that it could not be made.
fn or_notice(check: &'static str, findings: Result<Vec<Finding>>) -> Vec<Finding> {
    findings.unwrap_or_else(|error| {
        let problem = format!("not checked: {error:#}");
        vec![Severity::Notice.of(check, problem, "install kmod and iproute2")]
    })
}

fn ports(state: &State, adapters: &[Adapter]) -> Vec<Finding> {
    let mut found = Vec::new();
    let mut error = |check, problem, remedy| found.push(Severity::Error.of(check, problem, remedy));
    if state.interfaces.is_empty() {
        let remedy = "start LNet, or add the net with lnetctl";
        error("port", "LNet has no o2ib interface".into(), remedy);
    }
    for interface in &state.interfaces {
        let name = interface.name();
        if !interface.is_up() {
            let remedy = "the log says which part; check ip link, rdma link, the cable and switch";
            error("port", format!("{name} is down"), remedy);
        }
        if interface.broken_invariants > 0 {
            let problem = format!("the driver has noticed a bug of its own on {name}");
            error("driver", problem, "run o2ibctl report, and send that in");
        }
    }
    for adapter in adapters.iter().filter(|adapter| adapter.failed) {
        let problem = format!("the adapter {} has failed", adapter.name);
        error("port", problem, "reset it, or reboot");
    }
    found
}

/// The gravest first.
pub fn all(node: &Node, slow: f64) -> Result<Vec<Finding>> {
    let errors = counters::Sample::take(node);
    let state = State::read(node, slow)?;
    let mut found = ports(&state, &state::list(node, "adapters")?);
    found.extend(or_notice("module", module::check(node)));
    found.extend(or_notice("arp", arp::check(node, &state.interfaces)));
    found.extend(peers::check(node, &state)?);
    found.extend(errors.check(node, &state.interfaces));
    found.sort_by_key(|finding| std::cmp::Reverse(finding.severity));
    found.dedup();
    Ok(found)
}
