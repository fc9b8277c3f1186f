// SPDX-License-Identifier: GPL-2.0

//! The detached process that changes the node.
//!
//! Its standard input is a pipe from the supervisor. When that closes, because the supervisor was
//! interrupted or killed, the worker undoes the switch. It prints each `Message` as JSON.

use super::change::Change;
use super::host::Host;
use super::journal;
use super::module::Loaded;
use super::options::Options;
use super::report::{Outcome, Report};
use anyhow::Result;
use serde::{Deserialize, Serialize};
use signal_hook::consts::{SIGHUP, SIGINT, SIGQUIT, SIGTERM};
use std::io::{self, Read, Write};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::Arc;

pub fn catch_signals() -> Result<Arc<AtomicBool>> {
    let caught = Arc::new(AtomicBool::new(false));
    for signal in [SIGHUP, SIGINT, SIGQUIT, SIGTERM] {
        signal_hook::flag::register(signal, caught.clone())?;
    }
    Ok(caught)
}

#[derive(Serialize, Deserialize)]
pub enum Message {
    /// A command cannot be killed. The worker lives on, and undoes the switch when it ends.
    Stuck(String),
    Done(Report),
}

fn send(message: &Message) {
    // The supervisor may have gone.
    if let Ok(line) = serde_json::to_string(message) {
        let _ = writeln!(io::stdout(), "{line}");
    }
}

pub fn run(mut host: Host, options: &Options) -> Result<()> {
    let signalled = catch_signals()?;
    rustix::process::setsid()?;
    rustix::io::ioctl_fionbio(io::stdin(), true)?;
    let is_stopped = || signalled.load(Ordering::Relaxed) || io::stdin().read(&mut [0]).is_ok();
    // A client whose net is down cannot write back, and may run short of memory.
    let _ = std::fs::write(host.path("proc/self/oom_score_adj"), "-1000");
    host.on_stuck = Box::new(|what| send(&Message::Stuck(what.into())));
    let _commands = journal::lock_commands(&host)?;

    let plan = journal::begin(&host)?;
    let mut change = Change::new(&host, &plan);
    let mut report = Report::new(Outcome::Restored, None);
    if !options.restore {
        let result = change.switch(&is_stopped);
        report.outcome = match result {
            Ok(()) => Outcome::Switched,
            Err(_) if is_stopped() => Outcome::Interrupted,
            Err(_) => Outcome::RolledBack,
        };
        report.error = result.err().map(|error| format!("{error:#}"));
    }
    if report.outcome == Outcome::Switched {
        report.notes.clone_from(&plan.notes);
    } else {
        let why = report
            .error
            .as_deref()
            .unwrap_or("the switch did not finish");
        host.log.write(&format!("restoring the node: {why}"));
        if let Err(error) = change.restore() {
            report.outcome = Outcome::Unfinished;
            report.restore_error = Some(format!("{error:#}; try 'o2ibctl switch --restore'"));
        }
    }
    if report.outcome != Outcome::Unfinished {
        journal::clear(&host);
    }
    report.driver = Loaded::read(&host).ok().flatten().map(|it| it.driver);
    report.module = Some(plan.new.source.clone());
    report.down_seconds = change.down.map(|it| it.as_secs_f64());
    let summary = report.summary();
    host.log.write(&summary);
    let kernel_log = std::fs::File::options()
        .append(true)
        .open(host.path("dev/kmsg"));
    let line = format!("<5>o2ibctl switch: {summary}\n");
    let _ = kernel_log.and_then(|mut log| log.write_all(line.as_bytes()));
    send(&Message::Done(report));
    Ok(())
}
