// SPDX-License-Identifier: GPL-2.0

//! The command line. The manual page and the completions are made from it.

use crate::fault::Kind;
use crate::hardware;
use crate::state::PeerState;
use clap::{Args, CommandFactory, FromArgMatches, Parser, Subcommand, ValueEnum};
use humantime::parse_duration;
use std::path::PathBuf;
use std::time::Duration;

const STATUSES: &str = "Exit status: 0 if all is well, and 3 if the driver cannot be examined. \
    doctor gives 1 for a warning and 2 for an error. check gives 1 for a failure.";
const CHECK_STATUSES: &str = "Exit status: 0 if nothing failed, 1 if something did, 3 if the \
    check could not start or write its report, and 130 if it was interrupted.";

/// Show the state of ko2iblnd, Lustre's InfiniBand and RoCE driver, and find sick peers
#[derive(Parser)]
#[command(version, after_help = STATUSES)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,

    /// Print JSON
    #[arg(long)]
    pub json: bool,

    /// Leave out measurements and local addresses, so that `clush -b` can fold like nodes.
    /// status and doctor always do
    #[arg(long, global = true)]
    pub fold: bool,

    /// The least delay in the fabric that makes a peer slow
    #[arg(long, global = true, env = "O2IBCTL_SLOW", value_name = "TIME")]
    #[arg(default_value = "25ms", value_parser = parse_duration)]
    pub slow: Duration,

    /// Examine an unpacked report in place of this node
    #[arg(long, global = true, value_name = "DIRECTORY", default_value = "/")]
    pub root: PathBuf,
}

impl Cli {
    /// `--json` may also follow any command but `check`, whose own `--json` names a file.
    pub fn definition() -> clap::Command {
        let cli = Self::command();
        let json = cli.get_arguments().filter(|it| it.get_id() == "json");
        let json: Vec<_> = json.cloned().collect();
        cli.mut_subcommands(|command| match command.get_name() {
            "check" => command,
            _ => command.args(&json),
        })
    }

    pub fn from_arguments() -> Result<Self, clap::Error> {
        let matches = Self::definition().try_get_matches()?;
        let mut cli = Self::from_arg_matches(&matches)?;
        if let Some((_, own)) = matches.subcommand() {
            cli.json |= matches!(own.try_get_one("json"), Ok(Some(true)));
        }
        Ok(cli)
    }
}

#[derive(Subcommand)]
pub enum Command {
    /// Show the driver, its interfaces and its sick peers on one screen
    Status,
    /// List peers, the sick ones first
    Peers(Choice),
    /// Show peers live, with their traffic, failures and credit wait per second
    Top(Top),
    /// Tell one peer's story
    Why {
        /// The peer's NID, or its address
        nid: String,
    },
    /// Check what sites get wrong, and give remedies
    Doctor,
    /// Bundle all that a bug report needs. It holds addresses and the kernel's log
    Report {
        #[arg(short, long, value_name = "FILE")]
        #[arg(default_value = "o2ibctl-report.tar.gz")]
        /// The archive to write
        output: PathBuf,
    },
    /// Give metrics for Prometheus, with the worst peers by name
    Metrics(Metrics),
    /// Check this driver on real adapters, beside Lustre's C driver, between two idle nodes
    ///
    /// Run it as root, with LNet stopped on both nodes. Both need Lustre (lnetctl, lctl, lst and
    /// lnet_selftest.ko) and both drivers. It loads each pairing of the drivers in turn, moves
    /// verified data, compares rates and CPU time, and leaves LNet unloaded. By default it takes
    /// up to five minutes. Its report holds addresses, and what the kernels logged meanwhile.
    #[command(after_help = CHECK_STATUSES)]
    Check(hardware::Options),
    /// Change to the other driver while the file system stays mounted
    Switch(o2ibctl::switch::Options),
    /// Write the manual pages and the shells' completions
    #[command(hide = true)]
    Manual { directory: PathBuf },
}

/// What peers can be sorted and filtered by.
#[derive(Clone, Copy, ValueEnum)]
pub enum Key {
    /// Sick, and then not connected
    State,
    /// Failed messages, connections and attempts
    Failures,
    /// Round-trip time, in seconds
    Rtt,
    /// Seconds here, in the fabric and in the peer's LNet together
    Latency,
    /// Bytes sent and received
    Traffic,
    /// Seconds spent without credits
    CreditWait,
}

#[derive(Args)]
pub struct Choice {
    /// Put the greatest first [default: state; for top, traffic]
    #[arg(long, value_name = "KEY")]
    pub sort: Option<Key>,

    /// Only peers with a fault
    #[arg(long)]
    pub sick: bool,

    /// Only peers with one of these faults
    #[arg(long, value_delimiter = ',')]
    pub fault: Vec<Kind>,

    /// Only peers in one of these states
    #[arg(long, value_delimiter = ',')]
    pub state: Vec<PeerState>,

    /// Only peers with more than this, such as rtt=0.005. The keys are those of --sort
    #[arg(long, value_name = "KEY=NUMBER", value_parser = threshold)]
    pub over: Vec<(Key, f64)>,

    /// At most so many
    #[arg(short = 'n', long, value_name = "COUNT")]
    pub limit: Option<usize>,
}

#[derive(Args)]
pub struct Top {
    #[command(flatten)]
    pub choice: Choice,

    /// The time between screens
    #[arg(long, value_name = "TIME", default_value = "2s", value_parser = parse_duration)]
    pub interval: Duration,

    /// Stop after so many screens
    #[arg(long)]
    pub count: Option<u64>,
}

#[derive(Args)]
pub struct Metrics {
    /// Replace this file at once, even if the driver is gone, instead of printing
    #[arg(short, long, value_name = "FILE")]
    pub output: Option<PathBuf>,

    /// How many sick peers to name, and how many of the slowest
    #[arg(long, value_name = "COUNT", default_value_t = 5)]
    pub worst: usize,
}

fn threshold(text: &str) -> Result<(Key, f64), String> {
    let (key, number) = text.split_once('=').ok_or("expected KEY=NUMBER")?;
    let number = number.parse().map_err(|error| format!("{error}"))?;
    Ok((Key::from_str(key, false)?, number))
}
