// SPDX-License-Identifier: GPL-2.0

//! Where a connection's messages spend their time: here, in the fabric, or in the peer's LNet.
//!
//! Like TCP, it times one send and one answer at a time, so transfers need no timestamps of their
//! own for this.

use super::slots::Index;
use crate::base::time::{Duration, Instant};

/// The minimum and maximum times cover the last one or two periods of this length that had traffic.
const PERIOD: Duration = Duration::secs(4);
/// A SEND that takes this much longer than the minimum has probably been retransmitted.
const LATE: Duration = Duration::millis(200);

/// Recent averages. A part that has never been measured is `None`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Latency {
    /// From a request being queued to its being posted.
    pub local: Option<Duration>,
    /// From a SEND being posted to the peer's adapter acknowledging it.
    pub fabric: Option<Duration>,
    /// The minimum and maximum of the `fabric` samples.
    pub fabric_range: Option<(Duration, Duration)>,
    /// How many `fabric` samples were [`LATE`], and the same count as last reported by the peer.
    pub late: u16,
    pub its_late: u16,
    /// How long the peer's LNet takes to accept a request.
    pub peer: Option<Duration>,
    /// From an ECHO_REQ to its answer.
    pub round_trip: Option<Duration>,
    /// When `fabric` was last sampled.
    pub measured: Option<Instant>,
}

impl Latency {
    /// Combines two sets of averages, taking the larger of each field.
    pub fn worst(self, other: Self) -> Self {
        Self {
            local: self.local.max(other.local),
            fabric: self.fabric.max(other.fabric),
            fabric_range: self.fabric_range.max(other.fabric_range),
            late: self.late.max(other.late),
            its_late: self.its_late.max(other.its_late),
            peer: self.peer.max(other.peer),
            round_trip: self.round_trip.max(other.round_trip),
            measured: self.measured.max(other.measured),
        }
    }
}

/// Updates a moving average, in which the new sample has a weight of 1 / 2^`shift`.
#[inline(always)]
fn blend(average: &mut Option<Duration>, Duration(sample): Duration, shift: u32) {
    match average {
        Some(Duration(old)) => {
            *old = old
                .wrapping_sub(*old >> shift)
                .wrapping_add(sample >> shift)
        }
        None => *average = Some(Duration(sample)),
    }
}

/// The least and the most time that a SEND took in one [`PERIOD`], and how many were [`LATE`].
#[derive(Clone, Copy)]
struct Period {
    least: Duration,
    most: Duration,
    late: u16,
}

impl Period {
    const EMPTY: Self = Self {
        least: Duration(u64::MAX),
        most: Duration(0),
        late: 0,
    };
}

pub(super) struct Timing {
    /// The averages. Its other fields are unused.
    averages: Latency,
    /// The period that ends at `period_end`, and the one before.
    period: Period,
    earlier: Period,
    period_end: Instant,
    /// When the SEND that is being timed was posted, and how many completions are to come, counting
    /// its own. That is 0 if none is being timed.
    posted: Instant,
    completions_left: u16,
    measured: Instant,
    /// The transfer whose answer is being timed, if any, and since when.
    answer: (Index, Instant),
    /// How many of the peer's requests our LNet is holding, and has released since the last
    /// ECHO_REP.
    holding: u64,
    releases: u64,
    /// The sum, modulo 2^64, of the times of those releases, less the times at which LNet was given
    /// the requests. Adding the present time for each of `holding` gives the total time held.
    held: u64,
}

impl Timing {
    pub(super) fn new(now: Instant) -> Self {
        Self {
            averages: Latency::default(),
            period: Period::EMPTY,
            earlier: Period::EMPTY,
            period_end: now,
            posted: now,
            completions_left: 0,
            measured: now,
            answer: (Index::NONE, now),
            holding: 0,
            releases: 0,
            held: 0,
        }
    }

    /// Stops timing the SEND and the answer that a break has interrupted.
    pub(super) fn restart(&mut self) {
        (self.completions_left, self.answer.0) = (0, Index::NONE);
    }

    fn least(&self) -> Duration {
        self.period.least.min(self.earlier.least)
    }

    pub(super) fn latency(&self) -> Latency {
        let (most, sampled) = (
            self.period.most.max(self.earlier.most),
            self.averages.fabric,
        );
        Latency {
            fabric_range: sampled.map(|_| (self.least(), most)),
            late: self.period.late.saturating_add(self.earlier.late),
            measured: sampled.map(|_| self.measured),
            ..self.averages
        }
    }

    /// Records that a transfer has posted a SEND, which makes `sends` uncompleted ones. If that is
    /// its request, `began` is when it was queued.
    #[inline(always)]
    pub(super) fn posted(&mut self, sends: u16, began: Option<Instant>, now: Instant) {
        if let Some(began) = began {
            blend(&mut self.averages.local, now.since(began), 3);
        }
        if self.completions_left == 0 {
            (self.posted, self.completions_left) = (now, sends);
        }
    }

    /// Records that a transfer's SEND has completed. Unless `awaiting` is [`Index::NONE`], the
    /// peer's answer to the transfer in that slot may be timed.
    #[inline(always)]
    pub(super) fn completed(&mut self, awaiting: Index, now: Instant) {
        let left = self.completions_left;
        self.completions_left = left.saturating_sub(1);
        if left != 1 {
            return;
        }
        let took = now.since(self.posted);
        self.measured = now;
        blend(&mut self.averages.fabric, took, 3);
        if now >= self.period_end {
            self.earlier = core::mem::replace(&mut self.period, Period::EMPTY);
            self.period_end = now.after(PERIOD);
        }
        self.period.least = self.period.least.min(took);
        self.period.most = self.period.most.max(took);
        if took >= LATE && took >= self.least().plus(LATE) {
            self.period.late = self.period.late.saturating_add(1);
        }
        if awaiting != Index::NONE && self.answer.0 == Index::NONE {
            self.answer = (awaiting, now);
        }
    }

    pub(super) fn answered(&mut self, index: Index, now: Instant) {
        if self.answer.0 == index {
            self.answer.0 = Index::NONE;
            blend(&mut self.averages.peer, now.since(self.answer.1), 3);
        }
    }

    /// Records an ECHO_REP. Echoes are seconds apart, so each sample gets half of the weight.
    pub(super) fn echoed(&mut self, round_trip: Duration, held: Duration, its_late: u16) {
        self.averages.its_late = its_late;
        blend(&mut self.averages.round_trip, round_trip, 1);
        blend(&mut self.averages.peer, held, 1);
    }

    /// Records that one of the peer's requests has been given to our LNet.
    pub(super) fn given_to_lnet(&mut self, now: Instant) {
        self.held = self.held.wrapping_sub(now.0);
        self.holding = self.holding.wrapping_add(1);
    }

    pub(super) fn released(&mut self, now: Instant) {
        self.held = self.held.wrapping_add(now.0);
        self.holding = self.holding.wrapping_sub(1);
        self.releases = self.releases.wrapping_add(1);
    }

    /// The average time that our LNet has held a request since the last ECHO_REP.
    pub(super) fn held(&self, now: Instant) -> Duration {
        let total = self.held.wrapping_add(self.holding.wrapping_mul(now.0));
        Duration(
            total
                .checked_div(self.releases.max(self.holding))
                .unwrap_or(0),
        )
    }

    /// Starts a new period after an ECHO_REP. If LNet has released no request, the held time is
    /// kept, so that it grows from one report to the next.
    pub(super) fn reported(&mut self, now: Instant) {
        if self.releases > 0 {
            (self.held, self.releases) = (self.holding.wrapping_mul(now.0).wrapping_neg(), 0);
        }
    }
}
