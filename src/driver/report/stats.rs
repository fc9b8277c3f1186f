// SPDX-License-Identifier: GPL-2.0

//! Counts of what the driver has done.

use crate::base::time::Duration;
use crate::proto::reason::CAUSES;
use core::sync::atomic::{AtomicU64, Ordering::Relaxed};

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

/// Durations, from a message being queued on a connection to its end.
#[derive(Default)]
pub(crate) struct Histogram {
    buckets: [AtomicU64; BUCKETS],
    nanos: AtomicU64,
}

impl Histogram {
    pub(crate) fn record(&self, time: Duration) {
        let bucket = time.0.div_ceil(1_000).next_power_of_two().trailing_zeros() as usize;
        if let Some(bucket) = self.buckets.get(bucket).or(self.buckets.last()) {
            bucket.fetch_add(1, Relaxed);
        }
        self.nanos.fetch_add(time.0, Relaxed);
    }
}

/// The sum of some histograms.
#[derive(Default)]
pub(crate) struct Distribution {
    buckets: [u64; BUCKETS],
    pub(crate) sum: Duration,
}

impl Distribution {
    pub(crate) fn plus(mut self, histogram: &Histogram) -> Self {
        for (total, bucket) in self.buckets.iter_mut().zip(&histogram.buckets) {
            *total = total.wrapping_add(bucket.load(Relaxed));
        }
        self.sum = self.sum.plus(Duration(histogram.nanos.load(Relaxed)));
        self
    }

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

/// A net's counts on one CPU partition.
#[derive(Default)]
pub(crate) struct Counters {
    counts: [AtomicU64; COUNTS.len()],
    /// The latency of messages that travel inside a SEND.
    pub(crate) sends: Histogram,
    /// The latency of messages that move by RDMA.
    pub(crate) bulk: Histogram,
}

impl Counters {
    pub(crate) fn add(&self, count: Count, amount: u64) {
        if let Some(total) = self.counts.get(count as usize) {
            total.fetch_add(amount, Relaxed);
        }
    }

    pub(crate) fn get(&self, count: Count) -> u64 {
        self.counts
            .get(count as usize)
            .map_or(0, |total| total.load(Relaxed))
    }
}

/// Closes and rejects, by cause.
#[derive(Default)]
pub(crate) struct Closes([AtomicU64; CAUSES.len()]);

impl Closes {
    pub(crate) fn add(&self, cause_index: usize) {
        if let Some(total) = self.0.get(cause_index) {
            total.fetch_add(1, Relaxed);
        }
    }

    pub(crate) fn named(&self) -> impl Iterator<Item = (&'static str, u64)> + '_ {
        CAUSES
            .into_iter()
            .zip(self.0.iter().map(|total| total.load(Relaxed)))
    }
}
