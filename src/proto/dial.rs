// SPDX-License-Identifier: GPL-2.0

//! When to dial a peer, and with what offer.

use super::handshake::{Offer, Reaction};
use crate::base::time::{Duration, Instant};

const FIRST_DELAY: Duration = Duration::millis(125);
/// The longest that a waiting message is kept from a peer that may be back.
const DEMAND_CAP: Duration = Duration::secs(1);
/// The longest pause between attempts that nothing is waiting for.
const BACKGROUND_CAP: Duration = Duration::secs(30);
/// A connection that fails sooner than this counts as a failed attempt.
const STABLE: Duration = Duration::secs(2);
/// The usual limit for each of address and route resolution.
pub const RESOLVE_TIMEOUT: Duration = Duration::secs(5);
/// With NVIDIA's stack, InfiniBand first sends a request again after 18.4 s.
const MIN_HANDSHAKE: Duration = Duration::secs(20);

/// The limit for each of address and route resolution. `lnets` is LNet's figure for a timeout, if the
/// driver takes that. It does by default with Lustre 2.15, whose C driver gives resolution as much.
pub fn resolve_timeout(lnets: Option<Duration>) -> Duration {
    lnets.map_or(RESOLVE_TIMEOUT, |lnets| {
        lnets.min(MIN_HANDSHAKE).max(RESOLVE_TIMEOUT)
    })
}

/// How long a request may go unanswered. The C driver's limit is a quarter of `timeout`, but it looks
/// only four times in `timeout`, so its attempts can last twice that.
pub fn connect_timeout(timeout: Duration) -> Duration {
    Duration(timeout.0 / 2).max(MIN_HANDSHAKE)
}

/// How long an acceptance may go unconfirmed. It outlasts the dialler's patience.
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

/// The dialling side's memory of one peer.
#[derive(Clone, Copy, Debug, Default)]
pub struct Dialler {
    /// What the peer's refusals have taught us.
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

    /// When [`Self::next`] will give an offer. `need` is `None` while there is a connection.
    pub fn due(&self, need: Option<Need>) -> Option<Instant> {
        match need {
            _ if self.ready > 0 => Some(Instant::PAST),
            _ if self.active > 0 => None,
            Some(Need::Demand) => Some(self.demand_at),
            Some(Need::Background) => Some(self.background_at),
            None => None,
        }
    }

    /// Starts an attempt if one is due. A fresh round makes `width` of them, at `depth`.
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

    /// An attempt failed. Says whether that was the last hope of the messages that are waiting.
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

    /// The last connection closed, after living for `lived`.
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

    /// The first failure costs no pause. Jitter spreads each later one over its second half.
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
