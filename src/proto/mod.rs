// SPDX-License-Identifier: GPL-2.0

//! Protocol decisions, free of I/O, clocks, locks and allocation.
//!
//! Callers pass in the time and any storage, and act on what comes back. The same files are
//! compiled into the module and into the host tests.

#![forbid(unsafe_code)]
#![deny(clippy::arithmetic_side_effects, clippy::indexing_slicing)]

pub mod admit;
pub mod channel;
pub mod conn;
pub mod credits;
pub mod dial;
pub mod handshake;
pub mod invariant;
pub mod negotiated;
pub mod nid;
pub mod outcome;
pub mod peer;
pub mod phase;
pub mod reason;
pub mod resume;
pub mod route;
pub mod sizing;
pub mod tunables;
pub mod wire;
