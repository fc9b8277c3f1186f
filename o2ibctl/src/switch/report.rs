// SPDX-License-Identifier: GPL-2.0

//! How a switch ended, as text, JSON and an exit status.

use super::host::Command;
use super::module::Driver;
use super::plan::Plan;
use crate::output::Text;
use serde::{Deserialize, Serialize};
use std::path::PathBuf;

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    Switched,
    /// The node already had the driver, or had nothing to restore.
    Unchanged,
    /// A dry run.
    Planned,
    /// `--restore` did so.
    Restored,
    /// The switch failed, and the node is as it began.
    RolledBack,
    /// The switch was stopped, and the node is as it began.
    Interrupted,
    /// The node is not as it began.
    Unfinished,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Report {
    pub outcome: Outcome,
    /// The driver that is loaded now.
    pub driver: Option<Driver>,
    /// The file of the driver that was asked for.
    pub module: Option<PathBuf>,
    /// From the first `net del` until the last route was back.
    pub down_seconds: Option<f64>,
    /// Why the switch failed.
    pub error: Option<String>,
    /// Why it could not be undone.
    pub restore_error: Option<String>,
    pub notes: Vec<String>,
    /// What a dry run would have run.
    pub commands: Vec<Command>,
    pub log: Option<PathBuf>,
}

impl Report {
    pub fn new(outcome: Outcome, driver: Option<Driver>) -> Self {
        Self {
            outcome,
            driver,
            module: None,
            down_seconds: None,
            error: None,
            restore_error: None,
            notes: Vec::new(),
            commands: Vec::new(),
            log: None,
        }
    }

    pub fn planned(plan: &Plan) -> Self {
        Self {
            module: Some(plan.new.source.clone()),
            notes: plan.notes.clone(),
            commands: plan.commands(),
            ..Self::new(Outcome::Planned, Some(plan.from))
        }
    }

    pub fn status(&self) -> u8 {
        match self.outcome {
            Outcome::Switched | Outcome::Unchanged | Outcome::Planned | Outcome::Restored => 0,
            Outcome::RolledBack => 1,
            Outcome::Unfinished => 2,
            Outcome::Interrupted => 130,
        }
    }

    pub fn summary(&self) -> String {
        let driver = (self.driver).map_or("no driver".into(), |it| format!("the {it} driver"));
        match self.outcome {
            Outcome::Switched => format!("switched to {driver}"),
            Outcome::Unchanged => format!("nothing to do: the node has {driver}"),
            Outcome::Planned => format!("nothing was changed: the node has {driver}"),
            Outcome::Restored | Outcome::RolledBack | Outcome::Interrupted => {
                format!("the node is as it began, with {driver}")
            }
            Outcome::Unfinished => format!("the node is NOT as it began, and has {driver}"),
        }
    }

    /// With `fold`, nodes that fared alike print the same.
    pub fn write(&self, text: &mut Text, fold: bool) {
        if let (Outcome::Planned, Some(module)) = (self.outcome, &self.module) {
            text.line(format!("{} fits; the switch would run:", module.display()));
        }
        for command in &self.commands {
            text.line(format!("  {command}"));
            (command.input.lines()).for_each(|line| text.line(format!("      {line}")));
        }
        let labelled = (self.notes.iter().map(|note| ("note", note)))
            .chain(self.error.iter().map(|error| ("failed", error)))
            .chain(self.restore_error.iter().map(|error| ("not undone", error)));
        labelled.for_each(|(label, what)| text.line(format!("{label}: {what}")));
        if let Some(log) = self.log.as_ref().filter(|_| self.status() != 0) {
            text.line(format!("the log is {}", log.display()));
        }
        let down = self.down_seconds.filter(|_| !fold);
        let down = down.map(|seconds| format!("; the net was down for {seconds:.2} s"));
        text.line(self.summary() + &down.unwrap_or_default());
    }
}
