// SPDX-License-Identifier: GPL-2.0

//! Counts of what the driver has done.

use crate::base::time::Duration;
use crate::os::{PerCpu, Result};
use crate::proto::reason::CAUSES;

macro_rules! counts {
    ($($variant:ident $name:literal $help:literal,)*) => {
        #[derive(Clone, Copy)]
        pub(crate) enum Count {
            $($variant,)*
        }

        /// Each count, its name and its meaning.
        pub(crate) const COUNTS: &[(Count, &str, &str)] = &[$((Count::$variant, $name, $help),)*];
    };
}

counts! {
    MessagesSent "messages_sent" "LNet messages sent.",
    MessagesReceived "messages_received" "LNet messages received.",
    BytesSent "bytes_sent" "Payload bytes sent.",
    BytesReceived "bytes_received" "Payload bytes received.",
    MessagesFailed "messages_failed" "Sends and bulk transfers that ended in an error.",
    NoopsSent "noops_sent" "Messages sent only to return credits or to keep a connection alive.",
    EagerSent "eager_sent" "Messages sent that were larger than the C driver's.",
    PullsSent "pulls_sent" "Messages whose data the peer was asked to read.",
    EchoesSent "echoes_sent" "Requests for an echo.",
    WorkRequests "work_requests" "Requests posted to send queues.",
    Doorbells "doorbells" "Calls that posted to a send queue.",
    Completions "completions" "Completions polled.",
    Wakeups "wakeups" "Times that an idle connection was given to a scheduler.",
    CreditStalls "credit_stalls" "Times that sends began to wait for credits.",
    Connects "connects" "Connections established.",
    BreaksResumed "breaks_resumed" "Broken connections whose messages went on over a new one.",
    MessagesResent "messages_resent" "Messages and bulk transfers that a break made this node repeat.",
    HoldsExpired "holds_expired" "Broken connections that were held, but could not be resumed.",
    BrokenInvariants "broken_invariants" "Times that the driver has noticed a bug of its own.",
}

/// How many of [`COUNTS`], from the first, are also kept for each connection and peer.
const TRAFFIC_COUNTS: usize = Count::MessagesFailed as usize + 1;

/// The traffic counters of one connection, or the sum over several.
#[derive(Clone, Copy, Default)]
pub(crate) struct TrafficStats {
    counts: [u64; TRAFFIC_COUNTS],
    /// Time spent with sends waiting for credits.
    pub(crate) starved: Duration,
}

impl TrafficStats {
    pub(crate) fn count(&mut self, count: Count, amount: u64) {
        if let Some(total) = self.counts.get_mut(count as usize) {
            *total = total.wrapping_add(amount);
        }
    }

    pub(crate) fn add(&mut self, other: &Self) {
        for (total, amount) in self.counts.iter_mut().zip(other.counts) {
            *total = total.wrapping_add(amount);
        }
        self.starved = self.starved.plus(other.starved);
    }

    pub(crate) fn named(&self) -> impl Iterator<Item = (&'static str, u64)> {
        COUNTS.iter().map(|(_, name, _)| *name).zip(self.counts)
    }
}

/// Buckets double from 1 microsecond to about a minute, and the last has no bound.
pub(crate) const BUCKETS: usize = 28;

/// What a latency histogram times: from a message being queued on a connection to its end.
#[derive(Clone, Copy)]
pub(crate) enum Latency {
    /// Messages that travel inside a SEND.
    Send,
    /// Messages that move by RDMA.
    Bulk,
}

/// A latency histogram.
pub(crate) struct Distribution {
    buckets: [u64; BUCKETS],
    pub(crate) sum: Duration,
}

impl Distribution {
    pub(crate) fn count(&self) -> u64 {
        self.buckets
            .iter()
            .fold(0, |sum, count| sum.wrapping_add(*count))
    }

    /// Each bucket's upper bound in microseconds, and its own count.
    pub(crate) fn buckets(&self) -> impl Iterator<Item = (Option<u64>, u64)> {
        (0..BUCKETS - 1)
            .map(|bucket| Some(1 << bucket))
            .chain([None])
            .zip(self.buckets)
    }
}

/// Where each part of [`Counters`] begins. A histogram is its buckets and then their sum.
const CLOSES_AT: usize = COUNTS.len();
const SENDS_AT: usize = CLOSES_AT + CAUSES.len();
const BULK_AT: usize = SENDS_AT + BUCKETS + 1;

impl Latency {
    fn index(self, bucket: usize) -> usize {
        bucket.wrapping_add(match self {
            Self::Send => SENDS_AT,
            Self::Bulk => BULK_AT,
        })
    }
}

/// A net's [`COUNTS`], its closes and rejects by cause, and its latency histograms. Clones share
/// them. Any context.
#[derive(Clone)]
pub(crate) struct Counters(PerCpu<{ BULK_AT + BUCKETS + 1 }>);

impl Counters {
    /// May sleep.
    pub(crate) fn new() -> Result<Self> {
        PerCpu::new().map(Self)
    }

    #[inline(always)]
    pub(crate) fn add(&self, count: Count, amount: u64) {
        self.0.add(count as usize, amount);
    }

    pub(crate) fn get(&self, count: Count) -> u64 {
        self.0.get(count as usize)
    }

    pub(crate) fn add_close(&self, cause_index: usize) {
        self.0.add(CLOSES_AT.saturating_add(cause_index), 1);
    }

    pub(crate) fn closes(&self) -> impl Iterator<Item = (&'static str, u64)> + '_ {
        CAUSES
            .into_iter()
            .zip((CLOSES_AT..SENDS_AT).map(|index| self.0.get(index)))
    }

    #[inline(always)]
    pub(crate) fn record(&self, kind: Latency, Duration(nanos): Duration) {
        let bucket = (nanos.saturating_sub(1) / 1_000).checked_ilog2();
        let bucket = bucket.map_or(0, |log| (log as usize).wrapping_add(1).min(BUCKETS - 1));
        self.0.add(kind.index(bucket), 1);
        self.0.add(kind.index(BUCKETS), nanos);
    }

    pub(crate) fn distribution(&self, kind: Latency) -> Distribution {
        Distribution {
            buckets: core::array::from_fn(|bucket| self.0.get(kind.index(bucket))),
            sum: Duration(self.0.get(kind.index(BUCKETS))),
        }
    }
}
