// SPDX-License-Identifier: GPL-2.0

//! Version 1: there are no spare buffers, so a NOOP costs a credit and the last is kept for one.

use super::Credits;

pub(super) fn mark(depth: u16) -> u16 {
    depth.saturating_sub(1)
}

pub(super) fn may_spend(credits: &Credits) -> bool {
    credits.held > 1
}

/// The last credit may be spent only on a NOOP that returns credits. Otherwise both sides could run
/// out.
pub(super) fn may_noop(credits: &Credits, noops: u8) -> bool {
    noops == 0 && (credits.held > 1 || (credits.held == 1 && credits.owed > 0))
}
