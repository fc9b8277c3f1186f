// SPDX-License-Identifier: GPL-2.0

//! Counts of live objects.

use core::sync::atomic::{AtomicUsize, Ordering::Relaxed};

#[derive(Default)]
pub(crate) struct Gauge(AtomicUsize);

impl Gauge {
    pub(crate) const fn new() -> Self {
        Self(AtomicUsize::new(0))
    }

    pub(crate) fn add(&self, amount: usize) {
        self.0.fetch_add(amount, Relaxed);
    }

    pub(crate) fn sub(&self, amount: usize) {
        self.0.fetch_sub(amount, Relaxed);
    }

    pub(crate) fn get(&self) -> usize {
        self.0.load(Relaxed)
    }

    pub(crate) fn count(&'static self) -> Counted {
        self.add(1);
        Counted(self)
    }
}

/// Counts as one in a gauge until it is dropped.
pub(crate) struct Counted(&'static Gauge);

impl Drop for Counted {
    fn drop(&mut self) {
        self.0.sub(1);
    }
}

/// A gauge that is changed for every message. It is kept in stripes that are a cache line apart, so
/// that CPU partitions do not contend for it.
pub(crate) struct StripedGauge([Stripe; 16]);

#[repr(align(128))]
struct Stripe(Gauge);

impl StripedGauge {
    pub(crate) const fn new() -> Self {
        Self([const { Stripe(Gauge::new()) }; 16])
    }

    /// The stripe for the CPU partition with this number.
    pub(crate) fn stripe(&self, partition: u32) -> &Gauge {
        let [first, ..] = &self.0;
        &self.0.get(partition as usize % 16).unwrap_or(first).0
    }

    pub(crate) fn get(&self) -> usize {
        self.0
            .iter()
            .map(|stripe| stripe.0.get())
            .fold(0, usize::wrapping_add)
    }
}
