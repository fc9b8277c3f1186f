// SPDX-License-Identifier: GPL-2.0

//! Whether the module that would be loaded next is the one that runs, and fits the kernel and Lustre.

use super::{Finding, Severity};
use crate::node::{Node, Query};
use crate::state;
use anyhow::Result;

/// A field of what `modinfo` has printed.
fn field<'a>(info: &'a str, name: &str) -> &'a str {
    let mut fields = info.lines().filter_map(|line| line.split_once(':'));
    let found = fields.find(|(key, _)| *key == name);
    found.unwrap_or_default().1.trim()
}

pub(super) fn check(node: &Node) -> Result<Vec<Finding>> {
    let (driver, lnet) = (node.ask(Query::DRIVER)?, node.ask(Query::LNET)?);
    let one = |severity: Severity, problem: &str, remedy| {
        Ok(vec![severity.of("module", problem.into(), remedy)])
    };
    if field(&driver, "implementation") != "rust" {
        let remedy = "install this driver for the running kernel, unless you are rolling back";
        return one(
            Severity::Warning,
            "the next load takes the C driver",
            remedy,
        );
    }
    let rebuild = "rebuild the driver, or install the package for this kernel and Lustre";
    let built_for = field(&driver, "lnet_srcversion");
    if !built_for.is_empty() && built_for != field(&lnet, "srcversion") {
        let version = field(&driver, "lustre_version");
        let problem = format!("the installed driver is for another build of Lustre ({version})");
        return one(Severity::Error, &problem, rebuild);
    }
    // A module for another release of the same kernel ABI is linked into weak-updates.
    let kernel = field(&driver, "vermagic").split(' ').next();
    let is_weak = field(&driver, "filename").contains("/weak-updates/");
    if !is_weak && kernel != Some(node.read("proc/sys/kernel/osrelease")?.trim()) {
        let problem = format!("the installed driver is for {}", kernel.unwrap_or_default());
        return one(Severity::Error, &problem, rebuild);
    }
    let (runs, installed) = (state::build(node)?.commit, field(&driver, "driver_commit"));
    if runs != installed {
        let problem = format!("commit {runs} runs, but {installed} is installed");
        let remedy = "reload the driver when the node can spare LNet";
        return one(Severity::Notice, &problem, remedy);
    }
    Ok(Vec::new())
}
