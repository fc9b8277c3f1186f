// SPDX-License-Identifier: GPL-2.0

//! The YAML files, and the table of peers.

use super::record::{list, table, Record};
use crate::base::folding::Folded;
use crate::base::text::Quoted;
use crate::base::time::Duration;
use crate::driver::monitor::Monitor;
use crate::driver::net::{Conn, Net, Peer};
use crate::driver::report::flow::{Flow, PathInfo};
use crate::driver::report::history::Entry;
use crate::driver::report::stats::{Count, TrafficStats, COUNTS};
use crate::driver::settings;
use crate::os::{self, Arc, Timers};
use crate::proto::channel::Role;
use crate::proto::reason::Reason;
use crate::rdma::{Device, DeviceRef};
use core::fmt::{Result, Write};
use core::sync::atomic::Ordering::Relaxed;

fn show_flow(item: &mut Record<'_>, flow: &Flow) -> Result {
    item.fields([
        ("credits_held", flow.held),
        ("credits_reserved", flow.reserved),
        ("credits_owed", flow.owed),
    ])?;
    item.fields([("sends_queued", flow.queued), ("sends_active", flow.active)])?;
    let age = flow.oldest.map(|oldest| os::now().since(oldest.began));
    item.field("oldest_seconds", age.unwrap_or_default())?;
    let kind = flow
        .oldest
        .map(|oldest| oldest.role.map_or("noop", Role::name));
    item.maybe("oldest_kind", kind)?;
    item.maybe(
        "oldest_waits_for",
        flow.oldest.map(|oldest| oldest.wait.name()),
    )?;
    item.field("credit_wait_seconds", flow.traffic.starved)
}

fn show_path(item: &mut Record<'_>, path: Option<&PathInfo>) -> Result {
    let latency = path.map(|path| path.latency).unwrap_or_default();
    let (least, most) = latency.fabric_range.unzip();
    item.maybe(
        "features",
        path.map(|path| Quoted(path.negotiated.features)),
    )?;
    item.maybe("max_inbound", path.map(|path| path.negotiated.max_inbound))?;
    item.maybe(
        "max_outbound",
        path.map(|path| path.negotiated.max_outbound),
    )?;
    let theirs = path.map(|path| path.theirs).unwrap_or_default();
    let ids = path.map(|path| path.ids).unwrap_or_default();
    item.maybe("qp", ids.qp)?;
    item.maybe("its_qp", ids.peer_qp)?;
    item.maybe("its_gid", ids.peer_gid.map(Quoted))?;
    item.maybe("its_lid", ids.peer_lid)?;
    for (key, value) in [
        (
            "announced_port_mtu",
            path.map_or(0, |path| path.announced_mtu),
        ),
        ("its_port_mtu", theirs.port_mtu),
        ("its_timeout", theirs.timeout),
        ("its_peer_credits", theirs.peer_credits),
    ] {
        item.maybe(key, (value != 0).then_some(value))?;
    }
    item.maybe("silence_seconds", path.map(|path| path.silence))?;
    item.maybe("echo_acknowledged", path.map(|path| path.acknowledged))?;
    item.micros("rtt_seconds", latency.round_trip.or(least))?;
    item.micros("latency_local_seconds", latency.local)?;
    item.micros("latency_fabric_seconds", latency.fabric)?;
    item.micros("latency_fabric_min_seconds", least)?;
    item.micros("latency_fabric_max_seconds", most)?;
    item.fields([
        ("late_sends", latency.late),
        ("its_late_sends", latency.its_late),
    ])?;
    item.micros("latency_peer_seconds", latency.peer)?;
    let age = latency.measured.map(|then| os::now().since(then));
    item.maybe("latency_age_seconds", age)
}

/// A net's peers or connections, each with the net.
fn members<T>(
    net: Arc<Net>,
    list: fn(&Net) -> &Timers<T>,
) -> impl Iterator<Item = (Arc<Net>, Arc<T>)> {
    let mut position = 0;
    core::iter::from_fn(move || Some((net.clone(), list(&net).next(&mut position)?)))
}

fn total_flow(conns: impl Iterator<Item = Arc<Conn>>) -> Flow {
    let mut total = Flow::default();
    for conn in conns {
        conn.status().flow.inspect(|flow| total.add(flow));
    }
    total
}

pub(super) fn adapters(monitor: &Monitor, out: &mut dyn Write) -> Result {
    let open = monitor
        .client
        .devices()
        .filter_map(|device| Device::open(&device));
    list(out, "adapters", open, |item, open: DeviceRef| {
        let (device, attrs) = (open.device(), &open.device().attrs);
        open.name(|name| item.text("name", name))?;
        item.field(
            "transport",
            if attrs.iwarp { "iwarp" } else { "infiniband" },
        )?;
        item.field("failed", device.has_failed())?;
        item.field("numa_node", attrs.node.number())?;
        item.nest("ports")?;
        for number in 1..=attrs.ports {
            let (active, mtu) = open.port(number).unwrap_or_default();
            let state = if active { "active" } else { "down" };
            item.inner(format_args!(
                "- {{port: {number}, state: {state}, mtu: {mtu}}}"
            ))?;
        }
        item.fields([
            ("max_work_requests", attrs.limits.max_wr),
            ("max_completions", attrs.limits.max_cqe),
            ("max_gather_entries", attrs.limits.max_sge),
            ("max_shared_receives", attrs.max_srq_wr),
            ("max_region_pages", attrs.max_region_pages),
            ("completion_vectors", attrs.vectors),
        ])?;
        item.field("gap_support", attrs.gaps)?;
        item.fields(device.resources.list())
    })
}

pub(super) fn interfaces(monitor: &Monitor, out: &mut dyn Write) -> Result {
    list(out, "interfaces", monitor.nets(), |item, net| {
        item.text("nid", net.local.nid)?;
        item.text("interface", net.interface)?;
        item.field("state", if net.is_down() { "down" } else { "up" })?;
        let adapter = net.dev.adapter();
        if let Some(adapter) = &adapter {
            adapter.pd.open.name(|name| item.text("adapter", name))?;
            item.field("port", adapter.port)?;
        }
        item.field("queue_depth", net.max_depth(adapter.as_deref()))?;
        drop(adapter);
        item.field("timeout", settings::timeout_seconds())?;
        item.field("port_mtu", net.dev.port_mtu.load(Relaxed))?;
        let counts = net.cpts.iter().map(|net_cpt| net_cpt.queue_counts());
        let (cqs, receives) = counts.fold((0usize, 0usize), |sum, (cqs, receives)| {
            (sum.0.saturating_add(cqs), sum.1.saturating_add(receives))
        });
        item.fields([("completion_queues", cqs), ("shared_receives", receives)])?;

        let mut flow = total_flow(net.conns.iter());
        let (mut peers, mut waiting, mut reconnects) = (0usize, 0usize, 0u64);
        for peer in net.peer_timers.iter() {
            let summary = peer.summary();
            peers = peers.saturating_add(summary.is_listed().into());
            waiting = waiting.saturating_add(summary.waiting);
            reconnects = reconnects.saturating_add(summary.reconnects);
            flow.traffic.add(&peer.past_traffic());
        }
        item.fields([
            ("peers", peers),
            ("connections", net.connections.get()),
            ("handshakes", net.handshakes.get()),
            ("sends_unconnected", waiting),
        ])?;
        item.field("reconnects", reconnects)?;
        show_flow(item, &flow)?;
        item.fields(
            COUNTS
                .iter()
                .map(|&(count, name, _): &(Count, _, _)| (name, net.counters.get(count))),
        )
    })
}

fn all_peers(monitor: &Monitor) -> impl Iterator<Item = (Arc<Net>, Arc<Peer>)> + '_ {
    monitor
        .nets()
        .flat_map(|net| members(net, |net| &net.peer_timers))
}

fn show_reason(item: &mut Record<'_>, keys: [&str; 3], reason: Option<Reason>) -> Result {
    let [cause, text, remedy] = keys;
    item.maybe(cause, reason.map(Reason::cause))?;
    item.maybe(text, reason.map(Quoted))?;
    item.maybe(remedy, reason.and_then(Reason::remedy).map(Quoted))
}

fn show_peer(item: &mut Record<'_>, (net, peer): &(Arc<Net>, Arc<Peer>)) -> Result {
    let conns = peer.conns();
    let mut flow = total_flow(
        conns
            .as_deref()
            .unwrap_or_default()
            .iter()
            .flatten()
            .cloned(),
    );
    let summary = peer.summary();
    flow.traffic.add(&peer.past_traffic());
    item.text("nid", peer.nid)?;
    item.text("local", net.local.nid)?;
    item.field("state", summary.state())?;
    item.maybe(
        "held_seconds",
        peer.broke_at().map(|at| os::now().since(at)),
    )?;
    item.fields([
        ("down", summary.is_down()),
        ("persistent", summary.persistent),
    ])?;
    item.fields([
        ("connections", summary.connections),
        ("attempts", summary.attempts),
        ("sends_unconnected", summary.waiting),
    ])?;
    item.field("unconnected_seconds", summary.oldest)?;
    item.fields([
        ("reconnects", summary.reconnects),
        ("recent_failures", summary.failures.into()),
        ("errors", summary.errors),
    ])?;
    show_reason(
        item,
        ["last_cause", "last_reason", "last_remedy"],
        summary.last_reason,
    )?;
    let (loss, age) = summary.last_loss.unzip();
    show_reason(item, ["loss_cause", "loss_reason", "loss_remedy"], loss)?;
    item.maybe("loss_seconds", age)?;
    item.field("queue_depth", flow.depth)?;
    show_flow(item, &flow)?;
    let closed = peer.last_path();
    let path = flow.path.or(closed);
    item.maybe("mtu", path.map(|path| path.mtu))?;
    item.maybe("closed_mtu", closed.map(|path| path.mtu))?;
    show_path(item, path.as_ref())?;
    item.fields(TrafficStats::named(&flow.traffic))
}

pub(super) fn peers(monitor: &Monitor, out: &mut dyn Write) -> Result {
    list(out, "peers", all_peers(monitor), |item, peer| {
        show_peer(item, &peer)
    })
}

/// The fields of `peers` as a table, in a fifth of the bytes, for programs that must read many
/// peers quickly.
pub(super) fn peer_table(monitor: &Monitor, out: &mut dyn Write) -> Result {
    table(out, all_peers(monitor), show_peer)
}

pub(super) fn connections(monitor: &Monitor, out: &mut dyn Write) -> Result {
    let conns = monitor
        .nets()
        .flat_map(|net| members(net, |net| &net.conns));
    list(
        out,
        "connections",
        conns,
        |item, (net, conn): (_, Arc<Conn>)| {
            let status = conn.status();
            let flow = status.flow.unwrap_or_default();
            item.field("id", conn.number)?;
            item.text("peer", conn.peer.nid)?;
            item.text("local", net.local.nid)?;
            item.field("side", conn.side.name())?;
            item.field("state", status.phase.name())?;
            item.field("state_seconds", status.age)?;
            if let Some(version) = status.version {
                item.field("version", format_args!("{:#x}", version as u16))?;
            }
            item.fields([
                ("cpt", conn.peer.net_cpt.cpt.number()),
                ("mtu", status.mtu),
                ("queue_depth", flow.depth.into()),
            ])?;
            item.maybe("rnr_timer", status.rnr_timer)?;
            show_flow(item, &flow)?;
            show_path(item, flow.path.as_ref())?;
            let (sent, received) = status.numbers;
            item.fields([("sequence_sent", sent), ("sequence_received", received)])?;
            item.fields(flow.traffic.named())
        },
    )
}

pub(super) fn history(monitor: &Monitor, out: &mut dyn Write) -> Result {
    list(
        out,
        "history",
        monitor.shared.history.entries(),
        |item,
         Folded {
             first,
             latest,
             count,
             ..
         }| {
            let Entry {
                time,
                local,
                record,
            } = latest;
            item.micros("time", Some(Duration::micros(time)))?;
            item.field("count", count)?;
            item.micros("first_time", Some(Duration::micros(first.time)))?;
            item.text("peer", record.peer)?;
            item.text("local", local)?;
            item.field("id", record.conn)?;
            item.field("side", record.side.name())?;
            item.field("stage", record.stage.name())?;
            item.field("stage_seconds", record.after)?;
            item.field("cause", record.cause())?;
            item.maybe("peer_cause", record.reason.peer_cause())?;
            item.text("reason", record.reason)?;
            let remedy = record.reason.remedy().filter(|_| !record.negotiation);
            item.maybe("remedy", remedy.map(Quoted))
        },
    )
}

pub(super) fn latency(monitor: &Monitor, out: &mut dyn Write) -> Result {
    let rows = monitor
        .nets()
        .flat_map(|net| super::latencies(&net).map(|row| (net.local.nid, row)));
    list(out, "latency", rows, |item, (nid, (kind, distribution))| {
        item.text("nid", nid)?;
        item.field("kind", kind)?;
        item.field("count", distribution.count())?;
        item.field("sum_seconds", format_args!("{:#}", distribution.sum))?;
        if distribution.count() == 0 {
            return item.field("up_to_microseconds", "{}");
        }
        item.nest("up_to_microseconds")?;
        for bucket in distribution.buckets() {
            match bucket {
                (_, 0) => {}
                (Some(bound), count) => item.inner(format_args!("{bound}: {count}"))?,
                (None, count) => item.inner(format_args!(".inf: {count}"))?,
            }
        }
        Ok(())
    })
}

pub(super) fn version(_: &Monitor, out: &mut dyn Write) -> Result {
    let (version, commit) = super::build();
    writeln!(out, "version: {}", Quoted(version))?;
    writeln!(out, "commit: {}", Quoted(commit))
}

pub(super) fn resources(monitor: &Monitor, out: &mut dyn Write) -> Result {
    writeln!(out, "resources:")?;
    super::resources(monitor).try_for_each(|(name, count)| writeln!(out, "  {name}: {count}"))
}
