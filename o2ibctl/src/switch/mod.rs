// SPDX-License-Identifier: GPL-2.0

//! `o2ibctl switch`: changing the driver under a running LNet and a mounted file system.
//!
//! The process that is started makes a `plan`, saves it in the `journal`, and becomes the
//! `supervisor` of a detached `worker`, which makes the `change`. If either dies, the other sees to
//! it that the change is undone. `Documentation/switch.md` is the administrator's page.

mod change;
mod config;
mod host;
mod interfaces;
mod journal;
mod lnetctl;
mod log;
mod module;
mod mounts;
mod options;
mod parameters;
mod plan;
mod report;
mod supervisor;
mod worker;

pub use options::Options;

use crate::output::Output;
use anyhow::{ensure, Context, Result};
use host::Host;
use module::Loaded;
use plan::Plan;
use report::{Outcome, Report};
use std::process::ExitCode;

/// An error means that the switch was refused, and that nothing has changed.
fn switch(host: &Host, options: &Options) -> Result<Report> {
    supervisor::leave_lustre(host)?;
    let _lock = journal::lock_node(host)?;
    let now = Loaded::read(host)?;
    let unchanged = Report::new(Outcome::Unchanged, now.as_ref().map(|it| it.driver));
    let Some(to) = options.driver else {
        return match journal::is_unfinished(host) {
            true => supervisor::supervise(host, options),
            false => Ok(unchanged),
        };
    };
    ensure!(
        !journal::is_unfinished(host),
        "an earlier switch did not finish; run 'o2ibctl switch --restore', or keep the node as it \
         is and remove {}",
        host.state(journal::UNFINISHED).display()
    );
    let now = now.context("no ko2iblnd is loaded, so there is nothing to switch")?;
    if now.driver == to {
        return Ok(unchanged);
    }
    host.log.write(&format!(
        "switching from the {} driver to the {to} driver",
        now.driver
    ));
    let plan = Plan::make(host, options, &now, to)?;
    if options.dry_run {
        return Ok(Report::planned(&plan));
    }
    journal::save(host, &plan).inspect_err(|_| journal::clear(host))?;
    supervisor::supervise(host, options)
}

pub fn run(options: &Options, out: &Output) -> Result<ExitCode> {
    let host = Host::new(options)?;
    if options.worker {
        return worker::run(host, options).map(|()| ExitCode::SUCCESS);
    }
    let report = switch(&host, options)
        .inspect_err(|error| host.log.write(&format!("refused: {error:#}")))?;
    // A reader that has gone must not change the exit status.
    let _ = out.show(&report, |text| report.write(text, out.fold));
    Ok(ExitCode::from(report.status()))
}
