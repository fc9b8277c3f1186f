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
fn blend(average: &mut Option<Duration>, sample: Duration, shift: u32) {
    let Duration(old) = average.unwrap_or(sample);
    let kept = old.saturating_sub(old >> shift);
    *average = Some(Duration(kept.saturating_add(sample.0 >> shift)));
}

fn widen(
    range: Option<(Duration, Duration)>,
    (least, most): (Duration, Duration),
) -> (Duration, Duration) {
    range.map_or((least, most), |old| (old.0.min(least), old.1.max(most)))
}

pub(super) struct Timing {
    /// The averages. Its `fabric_range` and `late` cover only the period that ends at `period_end`.
    latency: Latency,
    earlier_range: Option<(Duration, Duration)>,
    earlier_late: u16,
    period_end: Instant,
    /// The transfer whose SEND is being timed, and the one whose answer is, each with its start
    /// time.
    send: Option<(Index, Instant)>,
    answer: Option<(Index, Instant)>,
    /// How many of the peer's requests our LNet is holding, and when that number last changed.
    holding: u16,
    changed: Instant,
    /// The total time that LNet has held requests since the last ECHO_REP, and how many it has
    /// released.
    held: Duration,
    releases: u64,
}

impl Timing {
    pub(super) fn new(now: Instant) -> Self {
        Self {
            latency: Latency::default(),
            earlier_range: None,
            earlier_late: 0,
            period_end: now,
            send: None,
            answer: None,
            holding: 0,
            changed: now,
            held: Duration(0),
            releases: 0,
        }
    }

    pub(super) fn latency(&self) -> Latency {
        let range = self.latency.fabric_range;
        Latency {
            fabric_range: range.map(|range| widen(self.earlier_range, range)),
            late: self.latency.late.saturating_add(self.earlier_late),
            ..self.latency
        }
    }

    /// Records that a transfer has posted a SEND. If that is its request, `waited` is the time that
    /// it was queued.
    pub(super) fn posted(&mut self, index: Index, waited: Option<Duration>, now: Instant) {
        if let Some(waited) = waited {
            blend(&mut self.latency.local, waited, 3);
        }
        self.send.get_or_insert((index, now));
    }

    /// Records that a transfer's SEND has completed. If `awaits`, starts timing the peer's answer.
    pub(super) fn completed(&mut self, index: Index, awaits: bool, now: Instant) {
        let Some((_, posted)) = self.send.filter(|(timed, _)| *timed == index) else {
            return;
        };
        let took = now.since(posted);
        (self.send, self.latency.measured) = (None, Some(now));
        blend(&mut self.latency.fabric, took, 3);
        if now >= self.period_end {
            self.earlier_range = self.latency.fabric_range.take();
            self.earlier_late = core::mem::take(&mut self.latency.late);
            self.period_end = now.after(PERIOD);
        }
        let range = widen(self.latency.fabric_range, (took, took));
        let is_late = took >= widen(self.earlier_range, range).0.plus(LATE);
        self.latency.late = self.latency.late.saturating_add(is_late.into());
        self.latency.fabric_range = Some(range);
        if awaits {
            self.answer.get_or_insert((index, now));
        }
    }

    pub(super) fn answered(&mut self, index: Index, now: Instant) {
        if let Some((_, arrived)) = self.answer.filter(|(timed, _)| *timed == index) {
            self.answer = None;
            blend(&mut self.latency.peer, now.since(arrived), 3);
        }
    }

    /// Records an ECHO_REP. Echoes are seconds apart, so each sample gets half of the weight.
    pub(super) fn echoed(&mut self, round_trip: Duration, held: Duration, its_late: u16) {
        self.latency.its_late = its_late;
        blend(&mut self.latency.round_trip, round_trip, 1);
        blend(&mut self.latency.peer, held, 1);
    }

    fn held_until(&self, now: Instant) -> Duration {
        let each = now.since(self.changed).0;
        self.held
            .plus(Duration(each.saturating_mul(self.holding.into())))
    }

    /// Records that one of the peer's requests has been given to our LNet.
    pub(super) fn given_to_lnet(&mut self, now: Instant) {
        (self.held, self.changed) = (self.held_until(now), now);
        self.holding = self.holding.saturating_add(1);
    }

    pub(super) fn released(&mut self, now: Instant) {
        (self.held, self.changed) = (self.held_until(now), now);
        self.holding = self.holding.saturating_sub(1);
        self.releases = self.releases.saturating_add(1);
    }

    /// The average time that our LNet has held a request since the last ECHO_REP.
    pub(super) fn held(&self, now: Instant) -> Duration {
        let requests = self.releases.max(self.holding.into());
        Duration(self.held_until(now).0.checked_div(requests).unwrap_or(0))
    }

    /// Starts a new period after an ECHO_REP. If LNet has released no request, the held time is
    /// kept, so that it grows from one report to the next.
    pub(super) fn reported(&mut self, now: Instant) {
        if self.releases > 0 {
            (self.held, self.changed, self.releases) = (Duration(0), now, 0);
        }
    }
}
