// SPDX-License-Identifier: GPL-2.0

//! The parts of `o2ibctl` that are also tested without its command line.

#![forbid(unsafe_code)]

pub mod archive;
pub mod checksums;
pub mod features;
pub mod hardware;
pub mod hosts;
pub mod lnet;
pub mod names;
pub mod nid;
pub mod node;
pub mod output;
pub mod output_file;
pub mod pattern;
pub mod process;
pub mod ranges;
pub mod saved;
pub mod switch;
pub mod units;
