// SPDX-License-Identifier: GPL-2.0

//! One file for each command.

mod doctor;
mod manual;
mod metrics;
mod named;
mod peers;
mod report;
mod select;
mod status;
mod status_lnet;
mod why;

pub use doctor::{doctor, DoctorOptions};
pub use manual::manual;
pub use metrics::metrics;
pub use peers::{peers, top};
pub use report::report;
pub use status::status;
pub use why::why;
