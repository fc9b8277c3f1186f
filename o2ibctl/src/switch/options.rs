// SPDX-License-Identifier: GPL-2.0

//! The command line of `o2ibctl switch`.

use super::module::Driver;
use clap::Args;
use std::path::PathBuf;
use std::time::Duration;

const STATUSES: &str = "Exit status: 0 if the node has the driver that was asked for, 1 if the \
    switch failed and the node is as it began, 2 if the node is not as it began, 3 if the switch \
    was refused and nothing was changed, and 130 if it was interrupted and undone.";

#[derive(Args)]
#[command(after_help = STATUSES)]
pub struct Options {
    /// The driver to change to
    #[arg(ignore_case = true, required_unless_present_any = ["restore", "worker"])]
    pub driver: Option<Driver>,

    /// Make every check and show the plan, but change nothing
    #[arg(short = 'n', long)]
    pub dry_run: bool,

    /// The Rust module, if it is not installed
    #[arg(long, value_name = "KO")]
    pub rust: Option<PathBuf>,

    /// The C module, if it is not installed
    #[arg(long, value_name = "KO")]
    pub c: Option<PathBuf>,

    /// Also restart the tcp nets that were added after an o2ib net, so that the node's NIDs keep
    /// their order
    #[arg(long)]
    pub restart_tcp: bool,

    /// Go on although the node's primary NID will change
    #[arg(long)]
    pub allow_new_primary: bool,

    /// Go on although a failure might not be undone: the running driver's file is gone, or a link
    /// is down
    #[arg(long)]
    pub force: bool,

    /// How long one command may take, and how long a peer has to answer the new driver
    #[arg(long, value_name = "TIME", default_value = "2m")]
    #[arg(value_parser = crate::units::duration)]
    pub timeout: Duration,

    /// Put the node back as it was before a switch that did not finish
    #[arg(long, conflicts_with_all = ["driver", "dry_run"])]
    pub restore: bool,

    /// Be the detached process that changes the node
    #[arg(long, hide = true)]
    pub worker: bool,

    /// Where /sys, /proc, /run, /var, /lib/modules and /usr/sbin are, for tests with mock commands
    #[arg(long, hide = true, default_value = "/")]
    pub sysroot: PathBuf,
}
