// SPDX-License-Identifier: GPL-2.0

//! The RNR timer: how long a sender is told to wait when it finds the shared receive queue empty.
//!
//! An RDMA stack can overwrite it on one side only, so each node is asked in both roles.

use super::debugfs::{self, Connection};
use super::pair::{End, Pair};
use super::progress::{Progress, Skip};
use anyhow::{bail, Result};

/// The code that the driver asks for.
const WANTED: u8 = 12;

/// The time that a code stands for: after 0.01 ms it doubles with every second code, and 0 is last.
pub fn milliseconds(code: u8) -> Option<f64> {
    let rank = match code {
        0 => 32,
        1 => return Some(0.01),
        2..=31 => i32::from(code),
        _ => return None,
    };
    Some(f64::from(2 + rank % 2) * 2f64.powi(rank / 2 - 1) / 100.0)
}

fn describe(code: u8) -> String {
    match milliseconds(code) {
        Some(time) => format!("{time} ms (code {code})"),
        None => format!("the unknown code {code}"),
    }
}

/// Requires the wanted timer of each established connection on one `side`.
pub fn judge(connections: &[Connection], side: &str) -> Result<String> {
    let ours = (connections.iter()).filter(|it| it.is_established() && it.side == side);
    let timers: Vec<_> = ours.map(|it| it.rnr_timer).collect();
    if let Some(&code) = timers.iter().flatten().find(|code| **code != WANTED) {
        let (found, wanted) = (describe(code), describe(WANTED));
        bail!("{found}, not {wanted}: a burst can stall its senders for that long");
    }
    if timers.is_empty() {
        bail!(Skip(format!("it has no {side} connection")));
    }
    if timers.contains(&None) {
        bail!(Skip(
            "no rnr_timer is shown: the adapter or the driver does not say, \
             or the connection has a private receive queue"
                .into()
        ));
    }
    Ok(describe(WANTED))
}

/// Examines both ends of the connection that `dialler` has just made.
pub(super) fn run(pair: &mut Pair, progress: &mut Progress, dialler: End) {
    for (end, side) in [(dialler, "dialled"), (dialler.other(), "accepted")] {
        let [node, other] = pair.starting_with(end);
        progress.noted_step(&format!("RNR timer where {end} has {side}"), || {
            judge(&debugfs::connections(node, other)?, side)
        });
    }
}
