// SPDX-License-Identifier: GPL-2.0

//! The results, their verdict, and the file that holds them.

use crate::output::Text;
use anyhow::{Context, Result};
use indexmap::IndexMap;
use serde::{Serialize, Serializer};
use std::fs::File;
use std::io::{Seek, Write};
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

pub struct ReportFile {
    file: File,
    path: PathBuf,
    /// Whether it can be written more than once, unlike a pipe.
    is_regular: bool,
}

impl ReportFile {
    pub fn create(path: &Path) -> Result<Self> {
        let file = File::create(path).with_context(|| cannot_write(path))?;
        let (path, is_regular) = (path.into(), file.metadata()?.is_file());
        Ok(Self {
            file,
            path,
            is_regular,
        })
    }

    /// Puts the report on disk, in place of the last.
    pub fn save(&mut self, report: &Report) -> Result<()> {
        let json = serde_json::to_string_pretty(report)? + "\n";
        let saved = match report.verdict {
            _ if self.is_regular => self.replace(&json),
            Verdict::Unfinished => Ok(()),
            _ => self.file.write_all(json.as_bytes()),
        };
        saved.with_context(|| cannot_write(&self.path))
    }

    fn replace(&mut self, json: &str) -> std::io::Result<()> {
        self.file.rewind()?;
        self.file.write_all(json.as_bytes())?;
        self.file.set_len(json.len() as u64)?;
        self.file.sync_data()
    }
}

fn cannot_write(path: &Path) -> String {
    format!("cannot write {}", path.display())
}
