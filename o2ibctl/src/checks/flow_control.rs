// SPDX-License-Identifier: GPL-2.0

//! Whether RoCE packets travel in a class with flow control. Some sites run without it on purpose,
//! so these are notices.

use super::rails::{ports_of, Port};
use super::{query, settings, Facts, Finding, Severity};
use crate::node::{Node, Query};

/// The commands that show a RoCE port's PFC, its priority for each DSCP, and its global pause.
pub(super) fn queries(node: &Node, port: &Port) -> Option<[Query; 3]> {
    let netdev = port.ethernet(node)?;
    let of = |name: &str, line| query(&format!("{name}-{netdev}"), line);
    Some([
        of("dcb-pfc", format!("dcb pfc show dev {netdev} prio-pfc")),
        of("dcb-app", format!("dcb -N app show dev {netdev} dscp-prio")),
        of("ethtool-pause", format!("ethtool --show-pause {netdev}")),
    ])
}

/// The pairs of a line such as `prio-pfc 0:off 1:on`.
fn pairs(text: &str) -> impl Iterator<Item = (i64, &str)> {
    let words = text.split_whitespace().filter_map(|it| it.split_once(':'));
    words.filter_map(|(key, value)| Some((key.parse().ok()?, value)))
}

/// An adapter without DCB, or a node without these tools, is not judged.
fn problem(node: &Node, port: &Port) -> Option<(String, &'static str)> {
    let [pfc, priorities, pause] = queries(node, port)?;
    let pfc = node.ask(pfc).ok()?;
    let lossless: Vec<_> = pairs(&pfc).filter(|(_, is)| *is == "on").collect();
    if lossless.is_empty() {
        let is_on = |line: &str| line.split_whitespace().eq(["RX:", "on"]);
        let problem = format!("{port} has neither priority flow control nor global pause");
        let remedy = "unless the fabric is meant to be lossy, turn one on here and on the switch";
        return (!node.ask(pause).ok()?.lines().any(is_on)).then_some((problem, remedy));
    }
    let tos = settings::parameter(node, "tos").filter(|tos| *tos >= 0)?;
    let priorities = node.ask(priorities).ok()?;
    let (_, priority) = pairs(&priorities).find(|(dscp, _)| *dscp == tos / 4)?;
    let priority: i64 = priority.parse().ok()?;
    let problem = format!("tos {tos} has priority {priority} on {port}, without flow control");
    let remedy = "set tos to four times a DSCP of the lossless class; see dcb app and dcb pfc";
    (lossless.iter().all(|(it, _)| *it != priority)).then_some((problem, remedy))
}

pub(super) fn check(facts: &Facts) -> Vec<Finding> {
    let ports = ports_of(&facts.rails).into_iter();
    let problems = ports.filter_map(|port| problem(facts.node, port));
    let finding = |(problem, remedy)| Severity::Notice.of("flow-control", problem, remedy);
    problems.map(finding).collect()
}
