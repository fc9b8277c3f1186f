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
use std::io::ErrorKind;
use std::process::ExitCode;

/// The status when the driver cannot be examined. With those of `doctor`, it is as Nagios has it.
const UNKNOWN: u8 = 3;

fn run(cli: &Cli, out: &Output) -> anyhow::Result<ExitCode> {
    let node = Node::new(&cli.root);
    let slow = cli.slow.as_secs_f64();
    match &cli.command {
        Command::Status => commands::status(&node, slow, out)?,
        Command::Peers(choice) => commands::peers(&node, slow, choice, out)?,
        Command::Top(options) => commands::top(&node, slow, options, out)?,
        Command::Why { nid } => commands::why(&node, slow, nid, out)?,
        Command::Doctor => return commands::doctor(&node, slow, out),
        Command::Report { output } => commands::report(&node, slow, output, out)?,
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

fn main() -> ExitCode {
    let cli = match Cli::from_arguments() {
        Ok(cli) => cli,
        Err(error) => {
            // Its own status for bad usage would pass for a finding.
            let _ = error.print();
            return ExitCode::from(if error.use_stderr() { UNKNOWN } else { 0 });
        }
    };
    let out = Output {
        json: cli.json,
        fold: cli.fold,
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
