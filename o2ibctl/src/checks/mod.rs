// SPDX-License-Identifier: GPL-2.0

//! What `doctor` looks at. `Documentation/doctor.md` lists every finding.
//!
//! Sites drain nodes by the verdict, so a warning or an error needs evidence against this node.
//! Whatever one peer, a routine update or a passing event can cause is a notice.
//!
//! A finding holds nothing that differs between nodes with the same fault.

mod arp;
mod counters;
mod flow_control;
mod health;
mod lnet_conf;
pub mod load_log;
mod module;
mod neighbours;
mod peers;
mod ports;
mod rails;
mod rate;
mod routes;
mod settings;

use crate::lnet::{self, Net};
use crate::node::{Implementation, Node, Query};
use crate::state::State;
use anyhow::Result;
use o2ibctl::nid;
use rails::Rail;
use serde::{Deserialize, Serialize};
use std::collections::{BTreeSet, HashSet};

const MOST_NAMED: usize = 3;

/// The commands that the checks run on every node, beside `lnet::QUERIES`. A report saves them.
pub const QUERIES: &[Query] = &[
    Query::DRIVER,
    Query::LNET,
    Query::ADDRESSES,
    Query::KERNEL_LOG,
    neighbours::QUERY,
    routes::ROUTES,
];

/// The commands that they run for this node's ports and packages. A report saves these too.
pub fn node_queries(node: &Node) -> Vec<Query> {
    let mut queries = module::queries(node);
    for port in rails::ports(node) {
        queries.extend(rate::query(node, &port));
        queries.extend(flow_control::queries(node, &port).into_iter().flatten());
    }
    queries
}

/// A command that names a port or a file. There are few, so their text is never freed.
fn query(saved: &str, line: String) -> Query {
    Query(format!("commands/{saved}").leak(), line.leak())
}

/// The files that the checks read, apart from the driver's own in debugfs. A report saves them.
pub fn files(node: &Node) -> Vec<String> {
    let mut files = [module::FILES, lnet_conf::FILES]
        .concat()
        .into_iter()
        .map(String::from)
        .collect::<Vec<_>>();
    files.extend(arp::files(node));
    files.extend(rails::files(node));
    files.extend(settings::files(node));
    for port in rails::ports(node) {
        files.extend(rate::files(&port));
        files.extend(counters::files(node, &port));
    }
    // Most nodes lack some of them, which is not worth a line in the report.
    files.retain(|file| node.read(file).is_ok());
    files
}

/// The least grave first.
#[derive(
    Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Deserialize, Serialize, strum::Display,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Severity {
    /// Worth knowing, but this node is fit for work.
    Notice,
    /// Too little could be read to tell whether it is.
    Unknown,
    /// This node is at fault.
    Warning,
    /// One of its o2ib interfaces cannot work at all, or it has none.
    Error,
}

#[derive(Clone, PartialEq, Eq, Hash, Serialize)]
pub struct Finding {
    pub severity: Severity,
    pub check: &'static str,
    pub problem: String,
    pub remedy: String,
}

impl Severity {
    /// The exit status, as Nagios has it.
    pub fn status(self) -> u8 {
        match self {
            Self::Notice => 0,
            Self::Warning => 1,
            Self::Error => 2,
            Self::Unknown => 3,
        }
    }

    fn warning_if(is_at_fault: bool) -> Self {
        match is_at_fault {
            true => Self::Warning,
            false => Self::Notice,
        }
    }

    fn of(self, check: &'static str, problem: String, remedy: &str) -> Finding {
        Finding {
            severity: self,
            check,
            problem,
            remedy: remedy.into(),
        }
    }
}

/// The first few of some NIDs.
fn some_of(nids: &BTreeSet<&str>) -> String {
    let mut named = Vec::from_iter(nids.iter().copied());
    named.sort_by_cached_key(|nid| nid::order(nid));
    named.truncate(MOST_NAMED);
    let others = if nids.len() > MOST_NAMED {
        " and others"
    } else {
        ""
    };
    named.join(", ") + others
}

/// What several checks need, read once.
struct Facts<'a> {
    node: &'a Node,
    /// Only with this driver.
    state: Option<State>,
    /// LNet's o2ib nets, or why it did not tell them.
    nets: Result<Vec<Net>>,
    rails: Vec<Rail>,
}

impl<'a> Facts<'a> {
    fn read(node: &'a Node, slow: f64) -> Result<Self> {
        let is_ours = node.implementation() == Some(Implementation::Rust);
        let state = is_ours.then(|| State::read(node, slow));
        let state = state.transpose()?;
        let nets = lnet::nets(node).map(|nets| nets.into_iter().filter(Net::is_o2ib).collect());
        let mut facts = Self {
            node,
            state,
            nets,
            rails: Vec::new(),
        };
        facts.rails = rails::find(node, facts.state.as_ref(), facts.nets());
        Ok(facts)
    }

    fn nets(&self) -> &[Net] {
        self.nets.as_deref().unwrap_or_default()
    }
}

/// The findings of a check, or else a notice that it could not be made.
fn or_notice(check: &'static str, remedy: &str, findings: Result<Vec<Finding>>) -> Vec<Finding> {
    findings.unwrap_or_else(|error| {
        vec![Severity::Notice.of(check, format!("not checked: {error:#}"), remedy)]
    })
}

/// The gravest first.
pub fn all(node: &Node, slow: f64) -> Result<Vec<Finding>> {
    all_expecting(node, slow, None)
}

/// As `all`, where each port in use must run at `gigabits` per second or more.
pub fn all_expecting(node: &Node, slow: f64, gigabits: Option<u32>) -> Result<Vec<Finding>> {
    let facts = Facts::read(node, slow)?;
    let (tools, lnetctl) = ("install kmod and iproute2", "try it with lnetctl, as root");
    let mut found = ports::check(&facts)?;
    found.extend(or_notice("module", tools, module::check(&facts)));
    found.extend(or_notice("arp", tools, arp::check(node, &facts.rails)));
    found.extend(peers::check(&facts)?);
    found.extend(settings::check(&facts));
    found.extend(or_notice("health", lnetctl, health::check(&facts)));
    if !facts.nets().is_empty() {
        let routes = routes::read(node);
        let remedy = "correct the file, which lnetctl import reads as YAML";
        let differences = lnet_conf::check(&facts, routes.as_deref().ok());
        found.extend(or_notice("lnet.conf", remedy, differences));
        let down = routes.map(|routes| routes::check(&routes));
        found.extend(or_notice("routes", lnetctl, down));
    }
    found.extend(rate::check(node, &facts.rails, gigabits));
    found.extend(flow_control::check(&facts));
    found.extend(counters::check(node, &facts.rails));
    let mut seen = HashSet::new();
    found.retain(|finding| seen.insert(finding.clone()));
    found.sort_by_key(|finding| std::cmp::Reverse(finding.severity));
    Ok(found)
}
