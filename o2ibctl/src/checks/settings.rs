// SPDX-License-Identifier: GPL-2.0

//! Module parameters, of either driver, whose values do harm.

use super::rails::attribute;
use super::Severity::{self, Notice, Warning};
use super::{Facts, Finding};
use crate::node::{Node, IN_KERNEL_MODULE, MODULE};
use std::ops::RangeInclusive;

const MODULES: [&str; 2] = [MODULE, IN_KERNEL_MODULE];
const LNET: &str = "sys/module/lnet/parameters";

/// A parameter, its harmful values, their harm, and the advice.
type Rule = (
    &'static str,
    RangeInclusive<i64>,
    Severity,
    &'static str,
    &'static str,
);

const RULES: [Rule; 8] = [
    (
        "timeout",
        1..=4,
        Warning,
        "a short stall of the fabric or of a peer closes connections",
        "set timeout to 50, or to 0 for LNet's own figure",
    ),
    (
        "timeout",
        5..=9,
        Notice,
        "connections can close while the adapter is still retrying",
        "set timeout to 50, or to 0 for LNet's own figure",
    ),
    (
        "retry_count",
        0..=0,
        Warning,
        "one lost packet breaks a connection",
        "set retry_count to 5, the default",
    ),
    (
        "retry_count",
        1..=2,
        Notice,
        "a short burst of loss breaks a connection",
        "set retry_count to 5, the default",
    ),
    (
        "rnr_retry_count",
        0..=0,
        Notice,
        "a connection can break if a receive buffer is late",
        "set rnr_retry_count to 6, the default",
    ),
    (
        "keepalive",
        0..=0,
        Notice,
        "an idle connection to a dead peer stays open",
        "set keepalive to 100, the default",
    ),
    (
        "cksum",
        1..=i64::MAX,
        Notice,
        "it costs CPU time, leaves out bulk data, and is summed wrongly by the C driver",
        "set cksum to 0, and rely on Lustre's checksums",
    ),
    (
        "echo_timeout",
        1..=4,
        Notice,
        "a peer that stalls for that long loses its messages",
        "set echo_timeout to 0, unless this node has a second rail",
    ),
];

pub(super) fn files(node: &Node) -> Vec<String> {
    let directories = MODULES.map(|module| format!("{module}/parameters"));
    let mut files = Vec::new();
    for directory in directories.iter().map(String::as_str).chain([LNET]) {
        let names = node.list(directory);
        files.extend(names.iter().map(|name| format!("{directory}/{name}")));
    }
    files
}

pub(super) fn parameter(node: &Node, name: &str) -> Option<i64> {
    let read = |module: &&str| attribute(node, &format!("{module}/parameters/{name}"));
    MODULES.iter().find_map(read)?.parse().ok()
}

/// Settings that do harm only beside another.
fn combinations(facts: &Facts) -> Vec<Finding> {
    let value = |name| parameter(facts.node, name);
    let mut found = Vec::new();
    let mut add = |severity: Severity, problem: &str, remedy| {
        found.push(severity.of("settings", problem.into(), remedy));
    };
    if value("require_privileged_port") > Some(0) && value("use_privileged_port") == Some(0) {
        let problem = "require_privileged_port is set and use_privileged_port is not, \
            so nodes with these settings refuse each other";
        add(Notice, problem, "set use_privileged_port to 1");
    }
    let forced = value("ib_mtu").and_then(|mtu| u64::try_from(mtu).ok());
    for interface in facts.state.iter().flat_map(|state| &state.interfaces) {
        let (name, port) = (interface.name(), interface.port_mtu);
        if let Some(forced) = forced.filter(|forced| port > 0 && *forced > port) {
            let problem = format!("ib_mtu is {forced}, but the MTU of {name} is {port}");
            add(Warning, &problem, "set ib_mtu to 0, or raise the MTU");
        }
    }
    let sensitivity = (facts.node).number(&format!("{LNET}/lnet_health_sensitivity"));
    if sensitivity == Some(0) && facts.nets().iter().any(|net| net.nis.len() > 1) {
        let problem = "LNet's health_sensitivity is 0, so it keeps using a rail that fails";
        add(Notice, problem, "run lnetctl set health_sensitivity 100");
    }
    found
}

pub(super) fn check(facts: &Facts) -> Vec<Finding> {
    // With `timeout=0`, the value in force is LNet's, which this driver shows.
    let interfaces = facts.state.iter().flat_map(|state| &state.interfaces);
    let timeout = interfaces.filter_map(|it| i64::try_from(it.timeout).ok());
    let timeout = timeout.min();
    let mut found = Vec::new();
    for (name, harmful, severity, harm, remedy) in RULES {
        let value = match (name, parameter(facts.node, name)) {
            ("timeout", None | Some(..=0)) => timeout,
            (_, value) => value,
        };
        if let Some(value) = value.filter(|value| harmful.contains(value)) {
            found.push(severity.of("settings", format!("{name} is {value}: {harm}"), remedy));
        }
    }
    found.extend(combinations(facts));
    found
}
