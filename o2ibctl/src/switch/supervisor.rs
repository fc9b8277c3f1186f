// SPDX-License-Identifier: GPL-2.0

//! The process that the administrator started: it runs the worker, and another if that one dies.

use super::host::Host;
use super::journal;
use super::module::Loaded;
use super::options::Options;
use super::report::{Outcome, Report};
use super::worker::{catch_signals, Message};
use anyhow::{anyhow, Context, Result};
use rustix::fs::{memfd_create, MemfdFlags};
use std::fs::File;
use std::io::{BufRead, BufReader};
use std::os::fd::AsRawFd;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

const SELF: &str = "/proc/self/exe";
/// `pkill o2ibctl` must not kill both processes, so the worker goes by another name.
const WORKER_NAME: &str = "ko2iblnd-switch";
const SIGNAL_POLL: Duration = Duration::from_millis(10);

/// If this program is on Lustre, runs it again from memory. Its pages are read on demand, and could
/// not be while the net is down.
pub fn leave_lustre(host: &Host) -> Result<()> {
    if !host.mounts.on_lustre(&std::fs::read_link(SELF)?) {
        return Ok(());
    }
    let again = || -> Result<()> {
        let mut copy = File::from(memfd_create("o2ibctl", MemfdFlags::CLOEXEC)?);
        std::io::copy(&mut File::open(SELF)?, &mut copy)?;
        let mut command = Command::new(format!("/proc/self/fd/{}", copy.as_raw_fd()));
        let command = command.arg0("o2ibctl").args(std::env::args_os().skip(1));
        Err(command.exec().into())
    };
    again().context("o2ibctl is on Lustre and cannot be run from memory; copy it to this node")
}

/// Runs a worker until it reports. It fails if the worker dies first.
fn attend(options: &Options, restore: bool, signalled: &AtomicBool) -> Result<Report> {
    let timeout = humantime::format_duration(options.timeout).to_string();
    let mut worker = Command::new(SELF)
        .arg0(WORKER_NAME)
        .args(["switch", "--worker", "--timeout", &timeout, "--sysroot"])
        .arg(&options.sysroot)
        .args(restore.then_some("--restore"))
        .current_dir("/")
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::null())
        .spawn()
        .context("cannot start the worker")?;
    let output = worker.stdout.take().context("the worker has no pipe")?;
    let (sender, first_line) = mpsc::channel();
    std::thread::Builder::new()
        .spawn(move || sender.send(BufReader::new(output).lines().next()))?;
    let line = loop {
        if signalled.load(Ordering::Relaxed) {
            worker.stdin = None;
        }
        match first_line.recv_timeout(SIGNAL_POLL) {
            Err(RecvTimeoutError::Timeout) => (),
            line => break line.ok().flatten().and_then(Result::ok),
        }
    };
    match line.and_then(|line| serde_json::from_str(&line).ok()) {
        Some(Message::Stuck(what)) => Ok(Report {
            error: Some(what),
            restore_error: Some("the switch will be undone as soon as that command ends".into()),
            ..Report::new(Outcome::Unfinished, None)
        }),
        // The node is locked until the worker has gone.
        Some(Message::Done(report)) => Ok(worker.wait().map(|_| report)?),
        None => Err(anyhow!("the worker ended early ({})", worker.wait()?)),
    }
}

/// Carries out the saved plan, or with `--restore` undoes it.
pub fn supervise(host: &Host, options: &Options) -> Result<Report> {
    let signalled = catch_signals()?;
    let mut report = attend(options, options.restore, &signalled).unwrap_or_else(|death| {
        host.log.write(&format!("{death:#}"));
        let mut report = Report::new(Outcome::RolledBack, None);
        if journal::is_unfinished(host) {
            report = attend(options, true, &signalled).unwrap_or_else(|error| Report {
                restore_error: Some(format!("{error:#}")),
                ..Report::new(Outcome::Unfinished, None)
            });
        }
        if report.outcome == Outcome::Restored && !options.restore {
            report.outcome = Outcome::RolledBack;
        }
        report.error = Some(format!("{death:#}"));
        report
    });
    report.driver = Loaded::read(host).ok().flatten().map(|it| it.driver);
    // The worker may have died between finishing and reporting.
    if report.outcome == Outcome::RolledBack && report.driver == options.driver {
        (report.outcome, report.error) = (Outcome::Switched, None);
    }
    report.log = host.log.path();
    Ok(report)
}
