// SPDX-License-Identifier: GPL-2.0

//! When to connect to a peer, and with what offer.

use super::handshake::{Offer, Reaction};
use crate::base::time::{Duration, Instant};

const FIRST_DELAY: Duration = Duration::millis(125);
/// The longest back-off while a message is waiting for the peer.
const DEMAND_CAP: Duration = Duration::secs(1);
/// The longest back-off while no message is waiting.
const BACKGROUND_CAP: Duration = Duration::secs(30);
/// A connection that fails sooner than this counts as a failed attempt.
const STABLE: Duration = Duration::secs(2);
/// The usual limit for each of address and route resolution.
pub const RESOLVE_TIMEOUT: Duration = Duration::secs(5);
/// The least time allowed for a handshake. On InfiniBand, NVIDIA's stack first resends a connection
/// request after 18.4 s.
const MIN_HANDSHAKE: Duration = Duration::secs(20);

/// The timeout for each of address and route resolution. `lnets` is LNet's LND timeout, if the
/// driver is set to use that. It is by default with Lustre 2.15, whose C driver allows resolution
/// that long.
pub fn resolve_timeout(lnets: Option<Duration>) -> Duration {
    lnets.map_or(RESOLVE_TIMEOUT, |lnets| {
        lnets.min(MIN_HANDSHAKE).max(RESOLVE_TIMEOUT)
    })
}

/// How long a connection request may go unanswered. The C driver's limit is a quarter of `timeout`,
/// but it checks only four times in `timeout`, so its attempts can last twice that.
pub fn connect_timeout(timeout: Duration) -> Duration {
    Duration(timeout.0 / 2).max(MIN_HANDSHAKE)
}

/// How long an accepted connection may take to become established. For the same `timeout` it is
/// at least the peer's [`connect_timeout`].
pub fn accept_timeout(timeout: Duration) -> Duration {
    timeout.max(MIN_HANDSHAKE)
}

/// How long a message may wait for a connection.
pub fn waiting_timeout(timeout: Duration) -> Duration {
    RESOLVE_TIMEOUT
        .plus(RESOLVE_TIMEOUT)
        .plus(connect_timeout(timeout))
}

/// Why a connection is wanted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Need {
    /// A message is waiting.
    Demand,
    /// The peer is persistent.
    Background,
}

/// The state of our attempts to connect to one peer, and their back-off.
#[derive(Clone, Copy, Debug, Default)]
pub struct Dialler {
    /// The offer to make next, as adjusted by the peer's rejects.
    learned: Option<Offer>,
    /// Attempts to start at once.
    ready: u16,
    /// Attempts under way.
    active: u16,
    failures: u32,
    demand_at: Instant,
    background_at: Instant,
}

impl Dialler {
    /// Whether an attempt is under way or about to be.
    pub fn is_busy(&self) -> bool {
        self.ready > 0 || self.active > 0
    }

    pub fn failures(&self) -> u32 {
        self.failures
    }

    /// When [`Self::next`] will return an offer. `need` is `None` while there is a connection.
    pub fn due(&self, need: Option<Need>) -> Option<Instant> {
        match need {
            _ if self.ready > 0 => Some(Instant::PAST),
            _ if self.active > 0 => None,
            Some(Need::Demand) => Some(self.demand_at),
            Some(Need::Background) => Some(self.background_at),
            None => None,
        }
    }

    /// Returns the offer for a new attempt, if one is due. Each round makes `width` attempts, which
    /// offer the queue depth `depth` unless a reject has changed it.
    pub fn next(
        &mut self,
        need: Option<Need>,
        width: u16,
        depth: u16,
        now: Instant,
    ) -> Option<Offer> {
        if self.due(need)? > now {
            return None;
        }
        let ready = if self.ready > 0 { self.ready } else { width };
        self.ready = ready.saturating_sub(1);
        self.active = self.active.saturating_add(1);
        Some(self.learned.unwrap_or(Offer::new(depth)))
    }

    /// An attempt became a connection.
    pub fn succeeded(&mut self) {
        self.active = self.active.saturating_sub(1);
    }

    /// Records a failed attempt. Returns `true` if no retry will follow, so that waiting messages
    /// should fail.
    pub fn failed(&mut self, reaction: Reaction, now: Instant, random: u32) -> bool {
        self.active = self.active.saturating_sub(1);
        if let Reaction::Lower(offer) | Reaction::Retry(offer) = reaction {
            self.learned = Some(offer);
        }
        if let Reaction::Lower(_) = reaction {
            self.ready = self.ready.saturating_add(1);
        }
        if self.is_busy() {
            return false;
        }
        self.back_off(now, random);
        let gave_up = reaction == Reaction::GiveUp;
        if gave_up {
            self.learned = None;
        }
        gave_up
    }

    /// Records that the peer's last connection has closed, after being established for `lived`.
    pub fn lost(&mut self, lived: Duration, in_error: bool, now: Instant, random: u32) {
        // The peer may come back restarted, and configured otherwise.
        self.learned = None;
        if lived >= STABLE {
            self.failures = 0;
        }
        self.back_off(now, random);
        if !in_error {
            self.demand_at = now;
        }
    }

    /// Sets the time of the next attempt. There is no delay after the first failure. Each later
    /// delay is doubled, and then randomised to between half and all of that.
    fn back_off(&mut self, now: Instant, random: u32) {
        let delay = match self.failures.checked_sub(1) {
            None => Duration(0),
            Some(doublings) => Duration(FIRST_DELAY.0 << doublings.min(16)),
        };
        let jittered = |cap: Duration| {
            let half = delay.min(cap).0 / 2;
            let extra = (half / 1024).saturating_mul((random % 1024).into());
            now.after(Duration(half.saturating_add(extra)))
        };
        self.demand_at = jittered(DEMAND_CAP);
        self.background_at = jittered(BACKGROUND_CAP);
        self.failures = self.failures.saturating_add(1);
    }
}
