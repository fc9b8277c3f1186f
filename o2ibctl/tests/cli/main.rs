// SPDX-License-Identifier: GPL-2.0

//! `o2ibctl` as its user sees it, on made-up nodes.

mod check;
mod commands;
mod doctor;
mod faults;
mod holds;
mod lnet;
mod metrics;
mod migration;
mod naming;
mod options;
mod output_files;
mod release;
mod reports;
mod resolver;
mod site;
