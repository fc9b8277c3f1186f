// SPDX-License-Identifier: GPL-2.0

//! The command line. The manual page and the completions are made from it.

use crate::fault::Kind;
use crate::hardware;
use crate::state::PeerState;
use clap::{Args, CommandFactory, FromArgMatches, Parser, Subcommand, ValueEnum};
use o2ibctl::units::{self, Keyword};
use std::path::PathBuf;
use std::time::Duration;

const STATUSES: &str = "Exit status: 0 if all is well, and 3 if the driver cannot be examined. \
    doctor gives 1 for a warning and 2 for an error. check gives 1 for a failure.";
const PEER_FORMS: &str = "A PEER is a NID, an address or a host name, in either case. It may be \
    as Lustre logs it (12345-192.0.2.2@o2ib:), a range (192.0.2.[2-9]@o2ib, 192.0.2.*, oss[01-04]) \
    or a list with commas. A primary NID stands for all of that peer's NIDs.";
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

    /// Leave out measurements, local addresses and host names, so that `clush -b` can fold like
    /// nodes
    #[arg(long, global = true)]
    pub fold: bool,

    /// Show no host names, and save none in a report
    #[arg(long, global = true)]
    pub numeric: bool,

    /// The least delay in the fabric that makes a peer slow. With 0 that is 25ms, or 2ms for a
    /// peer that takes 20 times as long as the median one
    #[arg(long, global = true, env = "O2IBCTL_SLOW", value_name = "TIME")]
    #[arg(default_value = "0", value_parser = units::duration)]
    pub slow: Duration,

    /// Examine a report in place of this node: its archive, or a directory that it was unpacked in
    #[arg(long, global = true, value_name = "REPORT", default_value = "/")]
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

/// Whether arguments that cannot be parsed ask for JSON.
pub fn wants_json() -> bool {
    let mut own = std::env::args_os().take_while(|word| word != "check" && word != "--");
    own.any(|word| word == "--json")
}

#[derive(Subcommand)]
pub enum Command {
    /// Show the driver, its interfaces and its sick peers on one screen
    ///
    /// With Lustre's C driver or with none, it shows the RDMA ports, LNet's view of its o2ib
    /// interfaces and peers, and the reason in the kernel's log if this driver did not load.
    Status,
    /// List peers, the sick ones first
    #[command(after_help = PEER_FORMS)]
    Peers(Choice),
    /// Show peers live, with their traffic, failures and credit wait per second
    #[command(after_help = PEER_FORMS)]
    Top(Top),
    /// Show a peer's fault, measurements and history
    #[command(after_help = PEER_FORMS)]
    Why {
        /// The peers to explain
        #[arg(value_name = "PEER", required = true)]
        peers: Vec<String>,
    },
    /// Tell whether this node is at fault, and give remedies
    Doctor(crate::commands::DoctorOptions),
    /// Save all that a bug report needs, with either driver or none
    ///
    /// The archive holds addresses, the peers' host names, LNet's settings and the kernel's log.
    Report {
        /// The archive to write, or - for standard output [default:
        /// o2ibctl-report-HOST-TIME.tar.gz]
        #[arg(short, long, value_name = "FILE")]
        output: Option<PathBuf>,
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
    /// Round-trip time
    Rtt,
    /// Time here, in the fabric and in the peer's LNet together
    Latency,
    /// Bytes sent and received
    Traffic,
    /// Time spent without credits
    CreditWait,
}

#[derive(Args)]
pub struct Choice {
    /// Only these peers
    #[arg(value_name = "PEER")]
    pub peers: Vec<String>,

    /// Put the greatest first [default: state; for top, traffic]
    #[arg(long, value_name = "KEY", value_parser = Keyword::<Key>::default())]
    pub sort: Option<Key>,

    /// Only peers with a fault
    #[arg(long)]
    pub sick: bool,

    /// Only peers with one of these faults
    #[arg(long, value_delimiter = ',', value_parser = Keyword::<Kind>::default())]
    pub fault: Vec<Kind>,

    /// Only peers in one of these states
    #[arg(long, value_delimiter = ',', value_parser = Keyword::<PeerState>::default())]
    pub state: Vec<PeerState>,

    /// Only peers with more than this, such as rtt=5ms or traffic=1G. The keys are those of --sort
    #[arg(long, value_name = "KEY=AMOUNT", value_parser = threshold)]
    pub over: Vec<(Key, f64)>,

    /// At most so many
    #[arg(short = 'n', long, value_name = "COUNT")]
    pub limit: Option<usize>,

    /// Show queue pairs, LIDs and GIDs in place of the measurements
    #[arg(long)]
    pub fabric: bool,
}

#[derive(Args)]
pub struct Top {
    #[command(flatten)]
    pub choice: Choice,

    /// The time between screens
    #[arg(long, value_name = "TIME", default_value = "2s", value_parser = units::duration)]
    pub interval: Duration,

    /// Stop after so many screens
    #[arg(long)]
    pub count: Option<u64>,
}

#[derive(Args)]
pub struct Metrics {
    /// Replace this file instead of printing. That also succeeds without this driver
    #[arg(short, long, value_name = "FILE")]
    pub output: Option<PathBuf>,

    /// How many sick peers to name, and how many of the slowest
    #[arg(long, value_name = "COUNT", default_value_t = 5)]
    pub worst: usize,
}

fn threshold(text: &str) -> Result<(Key, f64), String> {
    let (key, amount) = text
        .split_once('=')
        .ok_or("expected KEY=AMOUNT, such as rtt=5ms")?;
    // Clap's own error would not list the keys.
    let key = units::keyword(key).ok_or_else(|| {
        let keys = Key::value_variants()
            .iter()
            .filter_map(Key::to_possible_value);
        let keys: Vec<_> = keys.map(|it| it.get_name().to_owned()).collect();
        format!("the key must be one of {}", keys.join(", "))
    })?;
    // `top` compares rates.
    let amount = amount.trim_end().trim_end_matches("/s");
    let amount = match key {
        Key::Rtt | Key::Latency | Key::CreditWait => units::duration(amount)?.as_secs_f64(),
        Key::Traffic => units::size(amount)? as f64,
        Key::State | Key::Failures => units::number(amount)?,
    };
    Ok((key, amount))
}
