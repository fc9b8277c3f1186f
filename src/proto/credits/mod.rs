// SPDX-License-Identifier: GPL-2.0

//! Flow control: nobody sends a message for which the other side has posted no buffer.
//!
//! Each side has `depth` credits for its requests, and `depth` reserved credits for the buffers
//! that their answers will land in. The versions differ only in how NOOPs travel.

mod v1;
mod v2;

use super::invariant::Invariant;
use super::wire::Version;

/// The receive buffers posted beyond twice the queue depth. This is also the most NOOPs in flight.
pub const SPARE_BUFFERS: u8 = 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Credits {
    version: Version,
    depth: u16,
    mark: u16,
    held: u16,
    reserved: u16,
    owed: u16,
    /// The most credits that the peer can hold, counting those still on their way to it.
    granted: u16,
}

/// How the peer violated flow control.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CreditViolation {
    /// The peer spent a credit that it did not have.
    Overspent,
    /// The peer returned more credits than we had spent.
    Overpaid { held: u16, returned: u8, depth: u16 },
}

impl Credits {
    /// `mark` is the number of owed credits at which a NOOP is sent to return them.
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

    pub fn granted(&self) -> u16 {
        self.granted
    }

    /// Takes over the peer's count of the credits that it has `granted` us, after messages were lost
    /// in either direction. That count includes those that the lost messages spent or returned.
    pub fn resume(&mut self, granted: u16) {
        self.held = granted.min(self.depth);
    }

    /// Whether a credit is available for a request.
    pub fn may_spend(&self) -> bool {
        match self.version {
            Version::V1 => v1::may_spend(self),
            Version::V2 => v2::may_spend(self),
        }
    }

    /// Whether so many credits are owed that a NOOP should return them, without waiting for other
    /// traffic.
    pub fn is_return_due(&self) -> bool {
        self.owed >= self.mark
    }

    /// Whether to send a NOOP when no other message can be sent. `prompted` asks for one even if
    /// few credits are owed, and `noops` are posted and not yet completed.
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

    /// The number of credits that the next message returns.
    pub fn to_return(self) -> u8 {
        self.owed.try_into().unwrap_or(u8::MAX)
    }

    /// Accounts for a posted message, which returned [`Self::to_return`] credits and spent one if
    /// `credited`.
    pub fn sent(&mut self, credited: bool) -> Result<(), Invariant> {
        let returned = self.to_return().into();
        self.owed = self.owed.saturating_sub(returned);
        self.granted = self.granted.saturating_add(returned);
        if credited {
            Invariant::CreditsHeld.decrement(&mut self.held)?;
        }
        Ok(())
    }

    /// Accounts for a received message, which returned `returned` credits and cost the peer one if
    /// `credited`.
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

    /// Records that the buffer of a message that cost a credit has been reposted, so the peer is
    /// owed that credit.
    pub fn owe(&mut self) -> Result<(), Invariant> {
        if self.owed.saturating_add(self.granted) >= self.depth {
            return Err(Invariant::CreditsOwed);
        }
        self.owed = self.owed.saturating_add(1);
        Ok(())
    }

    /// Takes a reserved credit, which stands for the receive buffer of a request's answer. Returns
    /// `false` if none is left.
    pub fn reserve(&mut self) -> bool {
        let free = self.reserved > 0;
        self.reserved = self.reserved.saturating_sub(1);
        free
    }

    /// Gives back a reserved credit, once the answer's buffer has been reposted.
    pub fn unreserve(&mut self) -> Result<(), Invariant> {
        if self.reserved >= self.depth {
            return Err(Invariant::CreditsReserved);
        }
        self.reserved = self.reserved.saturating_add(1);
        Ok(())
    }
}
