// SPDX-License-Identifier: GPL-2.0

//! Invariants that only a bug in this driver can break. Nothing that a peer sends may break one.
//!
//! A panic would take the node down, and carrying on would hide the bug behind a timeout that
//! blames the network. So a broken invariant is a reason to close its connection, and the driver
//! warns of it and counts it.

use crate::base::unlikely;
use core::fmt;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Invariant {
    CreditsHeld,
    CreditsOwed,
    CreditsReserved,
    Slots,
    Completions,
    WorkRequest,
    Membership,
    Batches,
}

impl Invariant {
    /// Decrements `count`. Fails with this invariant if it is already zero.
    pub fn decrement<N>(self, count: &mut N) -> Result<(), Self>
    where
        N: Copy + Into<u64> + TryFrom<u64>,
    {
        let less = (*count).into().checked_sub(1).ok_or(self)?;
        *count = less.try_into().map_err(|_| self)?;
        Ok(())
    }

    /// Describes the bug, for the log.
    pub fn text(self) -> &'static str {
        match self {
            Self::CreditsHeld => "a request left without a credit",
            Self::CreditsOwed => "a credit is owed that the peer never spent",
            Self::CreditsReserved => "a reserved credit came back twice",
            Self::Slots => "the table of transfers disagrees with its counts",
            Self::Completions => "an operation completed that was not posted",
            Self::WorkRequest => "a work request can never be posted",
            Self::Membership => "a peer does not know its connection",
            Self::Batches => "a batch of completions ended twice",
        }
    }
}

impl fmt::Display for Invariant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.text())
    }
}

/// Holds the first invariant to break, until a caller that can close the connection checks it.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Latch(Option<Invariant>);

impl Latch {
    pub(super) fn note(&mut self, result: Result<(), Invariant>) {
        if let Err(broken) = result {
            unlikely();
            self.0.get_or_insert(broken);
        }
    }

    pub(super) fn check(self) -> Result<(), Invariant> {
        self.0.map_or(Ok(()), Err)
    }
}
