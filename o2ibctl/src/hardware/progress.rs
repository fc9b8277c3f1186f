// SPDX-License-Identifier: GPL-2.0

//! Running the steps of the check: whether one may begin, and showing and keeping its outcome.

use super::report::{Outcome, Report, ReportFile};
use crate::output::Output;
use anyhow::Result;
use std::fmt;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::Arc;
use std::time::{Duration, Instant};

/// The end of the time limit, kept for the step under way, unloading LNet and reading the logs.
const RESERVE: Duration = Duration::from_secs(20);

/// The error of a step that cannot run, with the reason.
#[derive(Debug)]
pub struct Skip(pub String);

impl fmt::Display for Skip {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Skip {}

pub struct Progress<'a> {
    pub report: Report,
    file: ReportFile,
    out: &'a Output,
    began: Instant,
    limit: Option<Duration>,
    interrupted: Arc<AtomicBool>,
    /// The failed step without which no other can run.
    blocked_by: Option<String>,
}

impl<'a> Progress<'a> {
    pub fn new(
        report: Report,
        file: ReportFile,
        out: &'a Output,
        began: Instant,
        limit: Option<Duration>,
        interrupted: Arc<AtomicBool>,
    ) -> Self {
        Self {
            report,
            file,
            out,
            began,
            limit,
            interrupted,
            blocked_by: None,
        }
    }

    pub fn is_interrupted(&self) -> bool {
        self.interrupted.load(Relaxed)
    }

    pub fn has_time_for(&self, work: Duration) -> bool {
        (self.limit).is_none_or(|limit| self.began.elapsed() + work + RESERVE <= limit)
    }

    /// Why no step may begin now.
    pub fn obstacle(&self) -> Option<String> {
        if self.is_interrupted() {
            Some("interrupted".into())
        } else if let Some(step) = &self.blocked_by {
            Some(format!("\"{step}\" failed"))
        } else if !self.has_time_for(Duration::ZERO) {
            Some("out of time; --rounds lifts the limit".into())
        } else {
            None
        }
    }

    fn record(&mut self, name: &str, outcome: Outcome, note: Option<String>) {
        let (word, detail) = match &outcome {
            Outcome::Passed => ("ok", note.as_ref()),
            Outcome::Failed(error) => ("FAIL", Some(error)),
            Outcome::Skipped(reason) => ("skip", Some(reason)),
        };
        let detail = detail.map(|it| format!(": {it}")).unwrap_or_default();
        let seconds = self.began.elapsed().as_secs();
        let clock = format!("{:2}:{:02}", seconds / 60, seconds % 60);
        (self.out).progress(|text| text.line(format!("{clock}  {word:4}  {name}{detail}")));
        self.report.results.insert(name.into(), outcome);
        self.report.notes.extend(note.map(|it| (name.into(), it)));
    }

    pub fn pass(&mut self, name: &str, note: Option<String>) {
        self.record(name, Outcome::Passed, note);
    }

    pub fn skip(&mut self, name: &str, reason: &str) {
        self.record(name, Outcome::Skipped(reason.into()), None);
    }

    fn fail(&mut self, name: &str, error: &anyhow::Error) {
        match error.downcast_ref() {
            Some(Skip(reason)) => self.skip(name, reason),
            None => self.record(name, Outcome::Failed(format!("{error:#}")), None),
        }
    }

    /// Records the outcome of a step that has run.
    pub fn conclude(&mut self, name: &str, outcome: Result<()>) {
        match outcome {
            Ok(()) => self.pass(name, None),
            Err(error) => self.fail(name, &error),
        }
    }

    fn save(&mut self, running: Option<&str>) -> Result<()> {
        self.report.running = running.map(String::from);
        self.report.elapsed_seconds = self.began.elapsed().as_secs();
        self.file.save(&self.report)
    }

    /// Runs a step if it may begin. If that gives a value, the caller is left to call `pass`.
    pub fn attempt<T>(&mut self, name: &str, action: impl FnOnce() -> Result<T>) -> Option<T> {
        if let Some(reason) = self.obstacle() {
            self.skip(name, &reason);
            return None;
        }
        // Only the last save has to succeed.
        let _ = self.save(Some(name));
        action().inspect_err(|error| self.fail(name, error)).ok()
    }

    pub fn step(&mut self, name: &str, action: impl FnOnce() -> Result<()>) {
        if self.attempt(name, action).is_some() {
            self.pass(name, None);
        }
    }

    /// A step that tells what it saw.
    pub fn noted_step(&mut self, name: &str, action: impl FnOnce() -> Result<String>) {
        if let Some(note) = self.attempt(name, action) {
            self.pass(name, Some(note));
        }
    }

    fn block_if_failed(&mut self, name: &str) {
        if let Some(Outcome::Failed(_)) = self.report.results.get(name) {
            self.blocked_by = Some(name.into());
        }
    }

    /// A step whose failure skips all others, up to the next `clean_up`.
    pub fn prerequisite(&mut self, name: &str, action: impl FnOnce() -> Result<()>) {
        self.step(name, action);
        self.block_if_failed(name);
    }

    /// A step that runs whatever has happened. Nothing can follow its failure.
    pub fn clean_up(&mut self, name: &str, action: impl FnOnce() -> Result<()>) {
        let _ = self.save(Some(name));
        self.conclude(name, action());
        self.blocked_by = None;
        self.block_if_failed(name);
    }

    /// Gives the report with its verdict, and whether it was written.
    pub fn finish(mut self) -> (Report, Result<()>) {
        self.report.give_verdict();
        let saved = self.save(None);
        (self.report, saved)
    }
}
