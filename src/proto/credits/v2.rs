// SPDX-License-Identifier: GPL-2.0

//! Version 2: a NOOP costs no credit, and lands in one of two spare receive buffers.

use super::Credits;

pub(super) fn may_spend(credits: &Credits) -> bool {
    credits.held > 0
}

pub(super) fn may_noop(noops: u8) -> bool {
    noops < super::SPARE_BUFFERS
}
