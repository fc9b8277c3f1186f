// SPDX-License-Identifier: GPL-2.0

//! What `lctl` asks, and the files in debugfs, which `Documentation/observability.md` describes.
//!
//! Each file takes one object's lock at a time, copies what it needs, and formats it afterwards.

mod cut;
#[cfg(o2ib_faults)]
mod inject;
pub(super) mod lctl;
mod metrics;
mod record;
mod yaml;

use super::monitor::Monitor;
use super::net::{Net, CONNECTIONS, PEERS};
use super::transfer;
use crate::base::text::Printable;
use crate::driver::report::stats::{Distribution, Latency};
use crate::os::debugfs::{Dir, File};
use crate::os::{params, Arc, Result};
use crate::rdma::{Resources, CM_IDS};
use core::fmt;

type Show = fn(&Monitor, &mut dyn fmt::Write) -> fmt::Result;

const FILES: [(&str, Show); 10] = [
    ("version", yaml::version),
    ("adapters", yaml::adapters),
    ("interfaces", yaml::interfaces),
    ("peers", yaml::peers),
    ("peer_table", yaml::peer_table),
    ("connections", yaml::connections),
    ("history", yaml::history),
    ("latency", yaml::latency),
    ("resources", yaml::resources),
    ("metrics", metrics::show),
];

struct View(Arc<Monitor>, Show);

impl File for View {
    fn show(&self, out: &mut dyn fmt::Write) -> fmt::Result {
        (self.1)(&self.0, out)
    }
}

pub(super) fn publish(monitor: &Arc<Monitor>) -> Result<Dir> {
    let mut dir = Dir::new("ko2iblnd");
    for (name, show) in FILES {
        dir.add(name, false, View(monitor.clone(), show))?;
    }
    dir.add("cut", true, cut::Cut(monitor.clone()))?;
    #[cfg(o2ib_faults)]
    dir.add("inject", true, inject::Inject(monitor.clone()))?;
    Ok(dir)
}

/// The driver's own version, and the commit that it was built from.
pub(super) fn build() -> (Printable<'static>, Printable<'static>) {
    (Printable(params::version()), Printable(params::commit()))
}

/// Everything that the driver holds. It is all zero when there is no interface.
pub(super) fn resources(monitor: &Monitor) -> impl Iterator<Item = (&'static str, usize)> {
    let mut totals = Resources::default().list();
    for device in monitor.client.devices() {
        for ((_, total), (_, count)) in totals.iter_mut().zip(device.resources.list()) {
            *total = total.saturating_add(count);
        }
    }
    totals.into_iter().chain([
        ("cm_ids", CM_IDS.get()),
        ("connections", CONNECTIONS.get()),
        ("peers", PEERS.get()),
        ("transfers", transfer::in_use()),
    ])
}

/// A net's latency histograms, by kind of transfer.
fn latencies(net: &Net) -> [(&'static str, Distribution); 2] {
    [("send", Latency::Send), ("bulk", Latency::Bulk)]
        .map(|(name, kind)| (name, net.counters.distribution(kind)))
}
