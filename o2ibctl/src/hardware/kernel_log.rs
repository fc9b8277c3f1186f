// SPDX-License-Identifier: GPL-2.0

//! What a node's kernel logs during the check.

use super::node::Node;
use super::progress::Progress;
use anyhow::{ensure, Result};
use regex_lite::Regex;
use std::collections::HashSet;

const WARNING: &str = r"WARNING:|\bBUG:|Oops|LBUG|DMAR:.*fault|IO_PAGE_FAULT|blocked for more";
/// How many warnings a failure quotes. The report has every line.
const QUOTED: usize = 5;

/// The lines that were there at the start. Their timestamps tell them from later ones.
pub struct KernelLog(HashSet<String>);

pub fn no_warnings(lines: &[String]) -> Result<()> {
    let pattern = Regex::new(WARNING)?;
    let warnings = lines.iter().filter(|line| pattern.is_match(line));
    let warnings: Vec<_> = warnings.take(QUOTED).map(String::as_str).collect();
    ensure!(warnings.is_empty(), "{}", warnings.join("; "));
    Ok(())
}

impl KernelLog {
    pub fn new(log: &str) -> Self {
        Self(log.lines().map(String::from).collect())
    }

    pub fn added_in(&self, log: &str) -> Vec<String> {
        let added = log.lines().filter(|line| !self.0.contains(*line));
        added.map(String::from).collect()
    }

    pub(super) fn mark(node: &mut Node) -> Result<Self> {
        Ok(Self::new(&node.sh("dmesg")?))
    }

    /// Adds the new lines to the report, and fails if one of them is a warning.
    pub(super) fn check(&self, node: &mut Node, progress: &mut Progress) {
        let outcome = node.sh("dmesg").and_then(|log| {
            let logs = &mut progress.report.kernel_logs;
            no_warnings(logs.entry(node.name.clone()).or_insert(self.added_in(&log)))
        });
        progress.conclude(&format!("no kernel warning on {}", node.name), outcome);
    }
}
