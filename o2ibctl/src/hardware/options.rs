// SPDX-License-Identifier: GPL-2.0

//! The command line of `o2ibctl check`.

use crate::units;
use clap::Args;
use std::path::PathBuf;
use std::time::Duration;

#[derive(Args)]
pub struct Options {
    /// This node's IPoIB or RoCE interface
    pub interface: String,

    /// The other node, as ssh knows it. It must admit root without a prompt
    #[arg(value_parser = host)]
    pub peer: String,

    /// The peer's interface, if its name differs
    #[arg(long, value_name = "NAME")]
    pub peer_interface: Option<String>,

    /// The LNet network to use
    #[arg(long, default_value = "o2ib0", value_parser = net)]
    pub net: String,

    /// Module options for both drivers, in place of the site's own
    #[arg(long, default_value = "peer_credits=32")]
    pub options: String,

    /// Rounds of the comparison; 0 skips it. Lifts the limit of five minutes [default: as many as
    /// fit, up to 5]
    #[arg(long)]
    pub rounds: Option<u32>,

    /// How long each workload runs. Lifts the limit of five minutes [default: 1s]
    #[arg(long, value_name = "TIME", value_parser = seconds)]
    pub seconds: Option<u64>,

    /// The Rust module on both nodes, if it is not installed
    #[arg(long, value_name = "KO")]
    pub rust: Option<String>,

    /// The C module on both nodes, if it is not installed
    #[arg(long, value_name = "KO")]
    pub c: Option<String>,

    /// The remote shell. It must pass its standard input on
    #[arg(long, value_name = "COMMAND", default_value = "ssh -o BatchMode=yes")]
    #[arg(value_parser = words)]
    // The full path keeps clap from taking it for a repeated option.
    pub ssh: std::vec::Vec<String>,

    /// The report to write, with every result and sample
    #[arg(
        long = "json",
        value_name = "FILE",
        default_value = "o2ibctl-check.json"
    )]
    pub report: PathBuf,
}

impl Options {
    pub fn sample_seconds(&self) -> u64 {
        self.seconds.unwrap_or(1)
    }

    /// Whoever chooses the amount of work gets all of it.
    pub fn time_limit(&self) -> Option<Duration> {
        (self.rounds.is_none() && self.seconds.is_none()).then_some(Duration::from_secs(300))
    }
}

fn host(text: &str) -> Result<String, &'static str> {
    if text.is_empty() || text.starts_with('-') {
        return Err("expected a host's name or address");
    }
    Ok(text.into())
}

fn seconds(text: &str) -> Result<u64, &'static str> {
    match units::duration(text)? {
        time if time.subsec_nanos() == 0 && (1..=60).contains(&time.as_secs()) => {
            Ok(time.as_secs())
        }
        _ => Err("expected whole seconds, from 1s to 60s"),
    }
}

fn net(text: &str) -> Result<String, &'static str> {
    let text = text.trim().to_lowercase();
    match text.strip_prefix("o2ib") {
        Some(number) if number.bytes().all(|byte| byte.is_ascii_digit()) => Ok(text),
        _ => Err("expected o2ib, o2ib0, o2ib1 and so on"),
    }
}

fn words(text: &str) -> Result<Vec<String>, &'static str> {
    let words = shlex::split(text).filter(|words| !words.is_empty());
    words.ok_or("expected a command, with its quotes closed")
}
