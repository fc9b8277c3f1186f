// SPDX-License-Identifier: GPL-2.0

//! The parts of `o2ibctl` that are also tested without its command line.

#![forbid(unsafe_code)]

pub mod features;
pub mod hardware;
pub mod lnet;
pub mod node;
pub mod output;
pub mod output_file;
pub mod process;
pub mod switch;
