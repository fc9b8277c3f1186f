// SPDX-License-Identifier: GPL-2.0

//! `o2ibctl`: what the driver's files in debugfs mean.

#![forbid(unsafe_code)]

mod checks;
mod cli;
mod commands;
mod fault;
mod state;

use cli::{Cli, Command};
use node::Node;
use o2ibctl::{hardware, lnet, node, output, output_file};
use output::Output;
use std::io::{ErrorKind, Write};
use std::process::ExitCode;

/// The status when the driver cannot be examined. With those of `doctor`, it is as Nagios has it.
const UNKNOWN: u8 = 3;

/// Says so if a report may not give the answers that its node gave.
fn warn_of_changes(node: &Node, out: &Output) {
    if node.has_lost_its_time() {
        out.warn(
            "this report keeps its time only as its files' dates, which have changed; \
             ages are too great, and recent faults may be missed. Use the original .tar.gz",
        );
    }
    if let [first, others @ ..] = &o2ibctl::checksums::changed(node)[..] {
        let others = match others.len() {
            0 => String::new(),
            count => format!(", as were {count} other files"),
        };
        out.warn(&format!(
            "{first} was changed or removed after the report was saved{others}"
        ));
    }
}

fn run(cli: &Cli, out: &Output) -> anyhow::Result<ExitCode> {
    let node = Node::open(&cli.root)?;
    warn_of_changes(&node, out);
    let slow = cli.slow.as_secs_f64();
    match &cli.command {
        Command::Status => return commands::status(&node, slow, out),
        Command::Peers(choice) => commands::peers(&node, slow, choice, out)?,
        Command::Top(options) => commands::top(&node, slow, options, out)?,
        Command::Why { peers } => commands::why(&node, slow, peers, out)?,
        Command::Doctor(options) => return commands::doctor(&node, slow, options, out),
        Command::Report { output } => commands::report(&node, slow, output.as_deref(), out)?,
        Command::Metrics(options) => commands::metrics(&node, slow, options, out)?,
        Command::Check(options) => {
            anyhow::ensure!(
                node.is_live(),
                "check runs on this node, so it takes no --root"
            );
            return hardware::check(options, out);
        }
        Command::Switch(options) => {
            anyhow::ensure!(
                node.is_live(),
                "switch runs on this node, so it takes no --root"
            );
            return o2ibctl::switch::run(options, out);
        }
        Command::Manual { directory } => commands::manual(directory)?,
    }
    Ok(ExitCode::SUCCESS)
}

/// Prints help, the version or a mistake in the arguments.
fn usage(error: &clap::Error) -> ExitCode {
    if !error.use_stderr() {
        let _ = error.print();
        return ExitCode::SUCCESS;
    }
    // The error quotes the argument, which may hold control characters.
    let text = error.render().to_string();
    let mut lines = text.lines().map(output::printable);
    if cli::wants_json() {
        let problem = lines.take_while(|line| !line.is_empty());
        let problem: Vec<_> = problem.map(|line| line.trim().to_owned()).collect();
        let problem = problem.join(" ").replacen("error: ", "", 1);
        let out = Output {
            json: true,
            ..Output::default()
        };
        out.error(&anyhow::anyhow!(problem));
    } else {
        let _ = lines.try_for_each(|line| writeln!(std::io::stderr(), "{line}"));
    }
    // Clap's own status for bad usage would pass for a finding.
    ExitCode::from(UNKNOWN)
}

fn main() -> ExitCode {
    let cli = match Cli::from_arguments() {
        Ok(cli) => cli,
        Err(error) => return usage(&error),
    };
    let out = Output {
        json: cli.json,
        fold: cli.fold,
        numeric: cli.numeric,
    };
    run(&cli, &out).unwrap_or_else(|error| {
        let kind = error.downcast_ref().map(std::io::Error::kind);
        if kind == Some(ErrorKind::BrokenPipe) {
            return ExitCode::SUCCESS;
        }
        out.error(&error);
        ExitCode::from(UNKNOWN)
    })
}
