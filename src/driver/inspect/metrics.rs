// SPDX-License-Identifier: GPL-2.0

//! The metrics, in Prometheus's text format. No label names a peer, so their number is bounded.

use crate::base::text::Quoted;
use crate::base::time::Duration;
use crate::driver::monitor::Monitor;
use crate::driver::net::Net;
use crate::driver::report::stats::COUNTS;
use crate::proto::peer::STATES;
use core::fmt::{self, Display, Result, Write};

struct Labels<'a>(&'a Net);

impl Display for Labels<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> Result {
        write!(
            f,
            "nid={},interface={}",
            Quoted(self.0.local.nid),
            Quoted(self.0.interface)
        )
    }
}

fn family(out: &mut dyn Write, name: impl Display, kind: &str, help: &str) -> Result {
    writeln!(
        out,
        "# HELP ko2iblnd_{name} {help}\n# TYPE ko2iblnd_{name} {kind}"
    )
}

/// A family with one series for each net.
fn per_net<V: Display>(
    monitor: &Monitor,
    out: &mut dyn Write,
    name: impl Display,
    kind: &str,
    help: &str,
    value: impl Fn(&Net) -> V,
) -> Result {
    family(out, &name, kind, help)?;
    monitor
        .nets()
        .try_for_each(|net| writeln!(out, "ko2iblnd_{name}{{{}}} {}", Labels(&net), value(&net)))
}

/// How many of a net's connections have an operation waiting for `what`, as their most urgent.
fn waiting(net: &Net, what: crate::proto::channel::Wait) -> usize {
    let urgent = net
        .conns
        .iter()
        .filter_map(|conn| conn.status().flow?.oldest);
    urgent.filter(|pending| pending.wait == what).count()
}

pub(super) fn show(monitor: &Monitor, out: &mut dyn Write) -> Result {
    let (version, commit) = super::build();
    family(
        out,
        "build_info",
        "gauge",
        "The driver's version and commit.",
    )?;
    writeln!(
        out,
        "ko2iblnd_build_info{{version={},commit={}}} 1",
        Quoted(version),
        Quoted(commit)
    )?;
    per_net(
        monitor,
        out,
        "up",
        "gauge",
        "Whether the interface's link and adapter are usable.",
        |net| u8::from(!net.is_down()),
    )?;
    per_net(
        monitor,
        out,
        "connections",
        "gauge",
        "Connections in any state.",
        |net| net.connections.get(),
    )?;
    per_net(
        monitor,
        out,
        "handshakes",
        "gauge",
        "Accepted requests that are not yet established.",
        |net| net.handshakes.get(),
    )?;
    let help = "Connections whose oldest send is waiting for credits.";
    per_net(monitor, out, "starved_connections", "gauge", help, |net| {
        waiting(net, crate::proto::channel::Wait::Credit)
    })?;
    peers(monitor, out)?;
    for &(count, name, help) in COUNTS {
        per_net(
            monitor,
            out,
            format_args!("{name}_total"),
            "counter",
            help,
            |net| net.counters.get(count),
        )?;
    }

    family(
        out,
        "closes_total",
        "counter",
        "Connections, attempts and requests that have ended, by cause.",
    )?;
    for net in monitor.nets() {
        for (cause, count) in net.counters.closes() {
            writeln!(
                out,
                "ko2iblnd_closes_total{{{},cause=\"{cause}\"}} {count}",
                Labels(&net)
            )?;
        }
    }
    latency(monitor, out)?;
    super::resources(monitor).try_for_each(|(name, count)| {
        family(
            out,
            format_args!("held_{name}"),
            "gauge",
            "What the driver holds now, over all adapters.",
        )?;
        writeln!(out, "ko2iblnd_held_{name} {count}")
    })
}

fn peers(monitor: &Monitor, out: &mut dyn Write) -> Result {
    family(out, "peers", "gauge", "Peers, by state.")?;
    for net in monitor.nets() {
        let mut counts = STATES.map(|state| (state, 0usize));
        for state in net.peer_timers.iter().map(|peer| peer.summary().state()) {
            let its = counts.iter_mut().filter(|(other, _)| *other == state);
            its.for_each(|(_, count)| *count = count.saturating_add(1));
        }
        for (state, count) in counts {
            writeln!(
                out,
                "ko2iblnd_peers{{{},state=\"{state}\"}} {count}",
                Labels(&net)
            )?;
        }
    }
    let help = "Peers that have no connection because of an error.";
    per_net(monitor, out, "peers_down", "gauge", help, |net| {
        let peers = net.peer_timers.iter();
        peers.filter(|peer| peer.summary().is_down()).count()
    })
}

fn latency(monitor: &Monitor, out: &mut dyn Write) -> Result {
    const NAME: &str = "ko2iblnd_latency_seconds";
    family(
        out,
        "latency_seconds",
        "histogram",
        "Time from a message being queued on a connection to its success.",
    )?;
    for net in monitor.nets() {
        let labels = Labels(&net);
        for (kind, distribution) in super::latencies(&net) {
            let mut total = 0u64;
            for (bound, count) in distribution.buckets() {
                total = total.wrapping_add(count);
                write!(out, "{NAME}_bucket{{{labels},kind=\"{kind}\",le=")?;
                match bound {
                    Some(micros) => writeln!(out, "\"{:#}\"}} {total}", Duration::micros(micros))?,
                    None => writeln!(out, "\"+Inf\"}} {total}")?,
                }
            }
            writeln!(
                out,
                "{NAME}_sum{{{labels},kind=\"{kind}\"}} {:#}",
                distribution.sum
            )?;
            writeln!(out, "{NAME}_count{{{labels},kind=\"{kind}\"}} {total}")?;
        }
    }
    Ok(())
}
