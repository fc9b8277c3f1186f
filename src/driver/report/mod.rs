// SPDX-License-Identifier: GPL-2.0

//! The history and counters that the driver keeps for its administrator.

pub(crate) mod flow;
pub(crate) mod history;
pub(crate) mod stats;
