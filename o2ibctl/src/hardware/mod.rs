// SPDX-License-Identifier: GPL-2.0

//! `o2ibctl check`: this driver and Lustre's C driver on the adapters of two idle nodes.
//!
//! `Documentation/hardware-check.md` says what each part shows.

pub mod compare;
pub mod debugfs;
pub mod interop;
pub mod kernel_log;
pub mod lst;
mod node;
mod options;
mod pair;
pub mod progress;
pub mod report;
pub mod resume;
pub mod rnr;
pub mod sample;
mod scale;
pub mod shell;
pub mod workload;

pub use options::Options;

use crate::output::Output;
use crate::output_file;
use anyhow::Result;
use kernel_log::KernelLog;
use pair::Pair;
use progress::Progress;
use report::{Report, ReportFile};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use std::process::ExitCode;
use std::sync::{atomic::AtomicBool, Arc};

const INTERRUPTED: u8 = 130;

/// The first signal sets the flag, which leaves time to unload LNet. The second ends the program.
fn catch_signals() -> Result<Arc<AtomicBool>> {
    let caught = Arc::new(AtomicBool::new(false));
    for signal in [SIGINT, SIGTERM] {
        let status = INTERRUPTED.into();
        signal_hook::flag::register_conditional_shutdown(signal, status, caught.clone())?;
    }
    // A terminal that goes away can send more than one SIGHUP.
    for signal in [SIGINT, SIGTERM, SIGHUP] {
        signal_hook::flag::register(signal, caught.clone())?;
    }
    Ok(caught)
}

pub fn check(options: &Options, out: &Output) -> Result<ExitCode> {
    // A report on standard output must not be mixed with the text.
    let out = &Output {
        json: out.json || output_file::is_stdout(&options.report),
        ..*out
    };
    let began = std::time::Instant::now();
    let mut pair = Pair::survey(options)?;
    let [here, peer] = pair.nodes();
    let logs = [KernelLog::mark(here)?, KernelLog::mark(peer)?];
    let mut report = Report::new(&options.options, options.sample_seconds());
    for node in pair.nodes() {
        report.nodes.insert(node.name.clone(), node.facts()?);
    }
    let file = ReportFile::create(&options.report)?;
    out.progress(|text| report.describe_nodes(text));

    let limit = options.time_limit();
    let mut progress = Progress::new(report, file, out, began, limit, catch_signals()?);
    interop::run(&mut pair, &mut progress);
    scale::run(&mut pair, &mut progress);
    compare::run(&mut pair, &mut progress, options.rounds);
    for (log, node) in logs.iter().zip(pair.nodes()) {
        log.check(node, &mut progress);
    }

    let interrupted = progress.is_interrupted();
    let (report, saved) = progress.finish();
    out.wrote(&options.report, &report, |text| {
        compare::tables(&report, text);
        text.line("");
        if saved.is_ok() {
            text.line(format!("wrote {}", options.report.display()));
        }
        text.line(report.summary());
    })
    // A reader that has gone must not hide a failure from the exit status.
    .ok();
    saved?;
    Ok(ExitCode::from(match report.verdict {
        _ if interrupted => INTERRUPTED,
        report::Verdict::Failed => 1,
        _ => 0,
    }))
}
