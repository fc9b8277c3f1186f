// SPDX-License-Identifier: GPL-2.0

//! Where a connection's messages spend their time: here, in the fabric, or in the peer's LNet.
//!
//! As TCP does, it times one send and one answer at a time, so a transfer needs no room for that.

use super::slots::Index;
use crate::base::time::{Duration, Instant};

/// The least and the greatest time are those of the last one or two such periods with traffic.
const PERIOD: Duration = Duration::secs(4);
/// A SEND that takes this much longer than the least has probably been sent again.
const LATE: Duration = Duration::millis(200);

/// Recent averages. A part that has never been measured is `None`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Latency {
    /// From a request being queued to its being posted.
    pub local: Option<Duration>,
    /// From a SEND being posted to the peer's adapter acknowledging it.
    pub fabric: Option<Duration>,
    /// The least and the greatest of those.
    pub fabric_range: Option<(Duration, Duration)>,
    /// How many of those were [`LATE`], and how many of its own the peer last said were.
    pub late: u16,
    pub its_late: u16,
    /// What the peer's LNet takes to accept a request.
    pub peer: Option<Duration>,
    /// From an ECHO_REQ to its answer.
    pub round_trip: Option<Duration>,
    /// When the fabric's part was last measured.
    pub measured: Option<Instant>,
}

impl Latency {
    /// The worse of each part.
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

/// Gives a new sample one part in 2 to the power of `shift`.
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
    /// Its range and its count are those of the period which ends at `period_end`.
    latency: Latency,
    earlier_range: Option<(Duration, Duration)>,
    earlier_late: u16,
    period_end: Instant,
    /// The SEND that is being timed, and the request whose answer is.
    send: Option<(Index, Instant)>,
    answer: Option<(Index, Instant)>,
    /// The peer's requests that our LNet has, and when that number last changed.
    holding: u16,
    changed: Instant,
    /// The time that it has had them in all since the last report, and how many it has let go.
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

    /// A transfer has posted a SEND. If that is its request, it has `waited` so long.
    pub(super) fn posted(&mut self, index: Index, waited: Option<Duration>, now: Instant) {
        if let Some(waited) = waited {
            blend(&mut self.latency.local, waited, 3);
        }
        self.send.get_or_insert((index, now));
    }

    /// A transfer's SEND has completed. `awaits` says that the time to its answer is wanted.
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

    /// Echoes are seconds apart, so each counts for much.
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

    /// A request of the peer's goes to our LNet.
    pub(super) fn given_to_lnet(&mut self, now: Instant) {
        (self.held, self.changed) = (self.held_until(now), now);
        self.holding = self.holding.saturating_add(1);
    }

    pub(super) fn released(&mut self, now: Instant) {
        (self.held, self.changed) = (self.held_until(now), now);
        self.holding = self.holding.saturating_sub(1);
        self.releases = self.releases.saturating_add(1);
    }

    /// How long our LNet has held the average request since the last report.
    pub(super) fn held(&self, now: Instant) -> Duration {
        let requests = self.releases.max(self.holding.into());
        Duration(self.held_until(now).0.checked_div(requests).unwrap_or(0))
    }

    /// While LNet lets nothing go, the time goes on growing from one report to the next.
    pub(super) fn reported(&mut self, now: Instant) {
        if self.releases > 0 {
            (self.held, self.changed, self.releases) = (Duration(0), now, 0);
        }
    }
}
