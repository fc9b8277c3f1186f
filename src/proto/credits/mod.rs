// SPDX-License-Identifier: GPL-2.0

//! Flow control: nobody sends a message for which the other side has posted no buffer.
//!
//! Each side has `depth` credits for its requests, and `depth` reserved credits for the buffers
//! that their answers will land in. The versions differ only in how NOOPs travel.

mod v1;
mod v2;

use super::invariant::Invariant;
use super::wire::Version;

/// Receive buffers beyond twice the depth, and so the most NOOPs in flight.
pub const SPARE_BUFFERS: u8 = 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Credits {
    version: Version,
    depth: u16,
    mark: u16,
    held: u16,
    reserved: u16,
    owed: u16,
    /// The most that the peer can hold, counting credits still on their way to it.
    granted: u16,
}

/// The peer broke the accounting.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CreditViolation {
    /// It spent a credit that it did not have.
    Overspent,
    /// It returned more than we had spent.
    Overpaid { held: u16, returned: u8, depth: u16 },
}

impl Credits {
    /// `mark` is how many owed credits make a NOOP due.
    pub fn new(version: Version, depth: u16, mark: u16) -> Self {
        let mark = match version {
            Version::V1 => v1::mark(depth),
            Version::V2 => mark.min(depth.saturating_sub(1)),
        };
        let mark = mark.max(1);
        Self {
            version,
            depth,
            mark,
            held: depth,
            reserved: depth,
            owed: 0,
            granted: depth,
        }
    }

    pub fn held(&self) -> u16 {
        self.held
    }

    pub fn reserved(&self) -> u16 {
        self.reserved
    }

    pub fn owed(&self) -> u16 {
        self.owed
    }

    /// Whether a request may leave now.
    pub fn may_spend(&self) -> bool {
        match self.version {
            Version::V1 => v1::may_spend(self),
            Version::V2 => v2::may_spend(self),
        }
    }

    /// Whether so much is owed that it should not wait for traffic.
    pub fn is_return_due(&self) -> bool {
        self.owed >= self.mark
    }

    /// Whether a NOOP should leave, given that nothing else can and `noops` are uncompleted.
    pub fn noop_due(&self, prompted: bool, noops: u8) -> bool {
        (prompted || self.is_return_due())
            && match self.version {
                Version::V1 => v1::may_noop(self, noops),
                Version::V2 => v2::may_noop(noops),
            }
    }

    /// Whether a NOOP costs its sender a credit.
    pub fn noop_is_credited(&self) -> bool {
        self.version == Version::V1
    }

    /// What the next message hands back.
    pub fn to_return(self) -> u8 {
        self.owed.try_into().unwrap_or(u8::MAX)
    }

    /// A message has left carrying [`Self::to_return`].
    pub fn sent(&mut self, credited: bool) -> Result<(), Invariant> {
        let returned = self.to_return().into();
        self.owed = self.owed.saturating_sub(returned);
        self.granted = self.granted.saturating_add(returned);
        if credited {
            Invariant::CreditsHeld.decrement(&mut self.held)?;
        }
        Ok(())
    }

    /// A message has arrived carrying `returned`.
    pub fn received(&mut self, returned: u8, credited: bool) -> Result<(), CreditViolation> {
        let held = self.held.saturating_add(returned.into());
        if held > self.depth {
            return Err(CreditViolation::Overpaid {
                held: self.held,
                returned,
                depth: self.depth,
            });
        }
        self.granted = self
            .granted
            .checked_sub(credited.into())
            .ok_or(CreditViolation::Overspent)?;
        self.held = held;
        Ok(())
    }

    /// A credited message's buffer is posted again.
    pub fn owe(&mut self) -> Result<(), Invariant> {
        if self.owed.saturating_add(self.granted) >= self.depth {
            return Err(Invariant::CreditsOwed);
        }
        self.owed = self.owed.saturating_add(1);
        Ok(())
    }

    /// Sets a buffer aside for a request's answer, if one is free.
    pub fn reserve(&mut self) -> bool {
        let free = self.reserved > 0;
        self.reserved = self.reserved.saturating_sub(1);
        free
    }

    /// An answer's buffer is posted again.
    pub fn unreserve(&mut self) -> Result<(), Invariant> {
        if self.reserved >= self.depth {
            return Err(Invariant::CreditsReserved);
        }
        self.reserved = self.reserved.saturating_add(1);
        Ok(())
    }
}
