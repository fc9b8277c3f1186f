// SPDX-License-Identifier: GPL-2.0

//! The results, their verdict, and the file that holds them.

use crate::output::Text;
use crate::output_file::{self, Readers};
use anyhow::Result;
use indexmap::IndexMap;
use serde::{Serialize, Serializer};
use std::path::{Path, PathBuf};

/// Samples by workload, and then by pairing.
pub type Table = IndexMap<String, IndexMap<String, Vec<f64>>>;

#[derive(Debug, PartialEq)]
pub enum Outcome {
    Passed,
    Failed(String),
    Skipped(String),
}

impl Serialize for Outcome {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self {
            Self::Passed => serializer.serialize_str("ok"),
            Self::Failed(error) => serializer.collect_str(&format_args!("failed: {error}")),
            Self::Skipped(reason) => serializer.collect_str(&format_args!("skipped: {reason}")),
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "UPPERCASE")]
pub enum Verdict {
    #[default]
    Unfinished,
    Passed,
    /// Nothing failed, but something was skipped.
    Incomplete,
    Failed,
}

#[derive(Default, Serialize)]
pub struct Report {
    pub verdict: Verdict,
    /// The step under way, which is the one to suspect if this node crashed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub running: Option<String>,
    pub elapsed_seconds: u64,
    version: &'static str,
    options: String,
    sample_seconds: u64,
    pub nodes: IndexMap<String, IndexMap<&'static str, String>>,
    pub results: IndexMap<String, Outcome>,
    /// What steps that passed have seen.
    pub notes: IndexMap<String, String>,
    pub rates: Table,
    pub cpu_here: Table,
    pub cpu_peer: Table,
    pub kernel_logs: IndexMap<String, Vec<String>>,
}

impl Report {
    pub fn new(options: &str, sample_seconds: u64) -> Self {
        Self {
            version: env!("CARGO_PKG_VERSION"),
            options: options.into(),
            sample_seconds,
            ..Self::default()
        }
    }

    /// How many steps passed, failed and were skipped.
    fn counts(&self) -> (usize, usize, usize) {
        let count = |is: fn(&&Outcome) -> bool| self.results.values().filter(is).count();
        (
            count(|it| matches!(it, Outcome::Passed)),
            count(|it| matches!(it, Outcome::Failed(_))),
            count(|it| matches!(it, Outcome::Skipped(_))),
        )
    }

    pub fn give_verdict(&mut self) {
        self.verdict = match self.counts() {
            (_, 0, 0) => Verdict::Passed,
            (_, 0, _) => Verdict::Incomplete,
            _ => Verdict::Failed,
        };
    }

    pub fn summary(&self) -> String {
        let (passed, failed, skipped) = self.counts();
        let (verdict, seconds) = (self.verdict, self.elapsed_seconds);
        format!("{verdict}: {passed} passed, {failed} failed, {skipped} skipped, in {seconds} s")
    }

    pub fn describe_nodes(&self, text: &mut Text) {
        for (name, facts) in &self.nodes {
            text.line(format!("{name}:"));
            for (key, value) in facts {
                text.line(format!("  {key}: {value}"));
            }
            text.line("");
        }
    }
}

pub struct ReportFile(PathBuf);

impl ReportFile {
    pub fn create(path: &Path) -> Result<Self> {
        output_file::probe(path)?;
        Ok(Self(path.into()))
    }

    /// Puts the report on disk, in place of the last. A pipe gets only the finished one.
    pub fn save(&self, report: &Report) -> Result<()> {
        if report.verdict == Verdict::Unfinished && output_file::is_stream(&self.0) {
            return Ok(());
        }
        let json = serde_json::to_string_pretty(report)? + "\n";
        output_file::write(&self.0, json.as_bytes(), Readers::Everyone)
    }
}
