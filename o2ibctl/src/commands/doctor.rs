// SPDX-License-Identifier: GPL-2.0

//! The findings of all checks, and the exit status that they make.

use crate::checks::{self, Severity};
use crate::node::Node;
use crate::output::Output;
use anyhow::{anyhow, Result};
use o2ibctl::units;
use std::process::{self, ExitCode};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

#[derive(clap::Args)]
pub struct DoctorOptions {
    /// Warn of a port in use that runs at fewer gigabits per second than this
    #[arg(long, value_name = "GBPS")]
    pub link_rate: Option<u32>,

    /// Give up after this time, with status 3
    #[arg(long, value_name = "TIME", default_value = "40s", value_parser = units::duration)]
    pub timeout: Duration,
}

/// Runs `work`, but ends the program if that takes too long. Each command that the checks run has
/// its own limit, but reading a counter waits for the adapter's firmware.
fn within<T>(limit: Duration, out: &Output, work: impl FnOnce() -> Result<T>) -> Result<T> {
    thread::scope(|scope| {
        let (_working, ended) = mpsc::channel::<()>();
        thread::Builder::new().spawn_scoped(scope, move || {
            if ended.recv_timeout(limit) == Err(RecvTimeoutError::Timeout) {
                let limit = humantime::format_duration(limit);
                out.error(&anyhow!("the checks did not end within {limit}"));
                process::exit(Severity::Unknown.status().into());
            }
        })?;
        work()
    })
}

pub fn doctor(node: &Node, slow: f64, options: &DoctorOptions, out: &Output) -> Result<ExitCode> {
    let check = || checks::all_expecting(node, slow, options.link_rate);
    let findings = within(options.timeout, out, check)?;
    let shown = out.show(&findings, |text| {
        if findings.is_empty() {
            text.line("no findings");
        }
        for it in &findings {
            text.line(format!("{}: {}: {}", it.severity, it.check, it.problem));
            text.line(format!("  remedy: {}", it.remedy));
        }
    });
    let worst = findings.iter().map(|finding| finding.severity).max();
    match worst.map_or(0, Severity::status) {
        0 => shown.map(|()| ExitCode::SUCCESS),
        // A reader that stops early, such as `head`, must not turn a fault into a pass.
        status => Ok(ExitCode::from(status)),
    }
}
