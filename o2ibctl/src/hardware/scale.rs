// SPDX-License-Identifier: GPL-2.0

//! Hundreds of connections between the two nodes: bursts over all of them, and closing them busy.

use super::debugfs::{self, Connection};
use super::lst::{self, lst};
use super::node::Node;
use super::pair::{Drivers, End, Pair};
use super::progress::{Progress, Skip};
use super::workload::{Kind, Workload, KIB};
use anyhow::{bail, ensure, Result};
use std::collections::HashMap;
use std::time::{Duration, Instant};

const CONNECTIONS: usize = 256;
/// There are too few privileged ports for so many.
const ANY_PORT: &str = "use_privileged_port=0 require_privileged_port=0";
/// As many pings as `lst` allows, and messages that take several buffers each.
const BURST: [Workload; 2] = [
    Workload::ping(1024),
    Workload::bulk(Kind::Read, 16 * KIB, 64),
];
/// Transfers that hold registered memory on both nodes.
const BUSY: [Workload; 2] = [
    Workload::bulk(Kind::Read, 64 * KIB, 128),
    Workload::bulk(Kind::Write, 64 * KIB, 128),
];
const PATIENCE: Duration = Duration::from_secs(30);
const POLL: Duration = Duration::from_millis(200);
/// Prints the adapters' counts of messages that found no buffer, as mlx5 and soft-RoCE name them.
const NO_BUFFER: &str = "cd /sys/class/infiniband
cat */ports/*/hw_counters/out_of_buffer */ports/*/hw_counters/send_rnr_err 2>/dev/null || :";

/// The connections of one end at one moment, by `id`.
type Census = HashMap<u64, Connection>;

fn census(pair: &mut Pair, end: End) -> Result<Census> {
    let [node, other] = pair.starting_with(end);
    let connections = debugfs::connections(node, other)?;
    Ok(connections.into_iter().map(|it| (it.id, it)).collect())
}

fn established(census: &Census) -> usize {
    census.values().filter(|it| it.is_established()).count()
}

/// Each connection that is still established, as it was and as it is.
fn survivors<'a>(
    before: &'a Census,
    after: &'a Census,
) -> impl Iterator<Item = (&'a Connection, &'a Connection)> {
    let both = (before.values()).filter_map(|old| Some((old, after.get(&old.id)?)));
    both.filter(|(_, new)| new.is_established())
}

/// How many connections have brought a message in between.
fn used(before: &Census, after: &Census) -> usize {
    let grew = survivors(before, after).filter(|(a, b)| b.messages_received > a.messages_received);
    grew.count()
}

/// Waits until `lacking` counts none among the connections of `end`, and gives those.
fn wait(
    pair: &mut Pair,
    end: End,
    fault: &str,
    lacking: impl Fn(&Census) -> usize,
) -> Result<Census> {
    let began = Instant::now();
    loop {
        let now = census(pair, end)?;
        match lacking(&now) {
            0 => return Ok(now),
            count if began.elapsed() > PATIENCE => {
                bail!("after {PATIENCE:?}, {count} connections of {end} are {fault}");
            }
            _ => std::thread::sleep(POLL),
        }
    }
}

/// Has the peer dial them all, unless they are there, and gives those of this node and of the peer.
fn open(pair: &mut Pair) -> Result<[Census; 2]> {
    if established(&census(pair, End::Peer)?) < CONNECTIONS {
        pair.dial(End::Peer)?;
    }
    let missing = |now: &Census| CONNECTIONS.saturating_sub(established(now));
    let theirs = wait(pair, End::Peer, "missing", missing)?;
    Ok([wait(pair, End::Here, "missing", missing)?, theirs])
}

fn without_buffer(node: &mut Node) -> Result<Option<u64>> {
    let counts = node.sh(NO_BUFFER)?;
    let counts = counts.lines().filter_map(|line| line.parse().ok());
    Ok(counts.reduce(u64::wrapping_add))
}

/// Sends from idle over every connection. No message and no connection may be lost.
fn burst(pair: &mut Pair, target: End) -> Result<String> {
    let [ours, theirs] = open(pair)?;
    let (at_target, at_source) = match target {
        End::Here => (ours, theirs),
        End::Peer => (theirs, ours),
    };
    let buffers = debugfs::shared_receives(pair.node(target))?;
    if buffers == 0 {
        bail!(Skip(format!("{target} has no shared receive queue")));
    }
    let refused = without_buffer(pair.node(target))?;
    lst::verify(pair, target.other(), &BURST)?;
    let grown = debugfs::shared_receives(pair.node(target))?;
    let refused = match refused.zip(without_buffer(pair.node(target))?) {
        Some((before, after)) => format!("found empty {} times", after.saturating_sub(before)),
        None => "the adapter does not count when it is empty".into(),
    };

    let after = census(pair, target)?;
    let lost = established(&at_target).saturating_sub(survivors(&at_target, &after).count());
    ensure!(lost == 0, "{lost} connections were lost");
    let used = used(&at_target, &after);
    ensure!(used >= CONNECTIONS, "only {used} connections were used");
    let late: u64 = survivors(&at_source, &census(pair, target.other())?)
        .map(|(old, new)| new.late_sends.saturating_sub(old.late_sends))
        .sum();
    Ok(format!(
        "the queue went from {buffers} to {grown} buffers; {refused}; {late} late sends"
    ))
}

/// Closes them all under load. Both nodes must let go of each, and then carry verified data.
fn close(pair: &mut Pair, closer: End) -> Result<String> {
    let before = open(pair)?;
    let took = lst::session(pair, End::Here, &BUSY, true, |pair| {
        lst(pair, "lst run load")?;
        let idle = |now: &Census| CONNECTIONS.saturating_sub(used(&before[0], now));
        wait(pair, End::Here, "idle", idle)?;
        let began = Instant::now();
        pair.lctl(closer, "disconnect")?;
        for (end, old) in [End::Here, End::Peer].into_iter().zip(&before) {
            let left = |now: &Census| now.keys().filter(|id| old.contains_key(id)).count();
            wait(pair, end, "still there", left)?;
        }
        let took = began.elapsed();
        // An RPC whose message was lost would wait out its timeout.
        lst(pair, "lst stop --force load")?;
        Ok(took)
    })?;
    lst::forget_errors(pair)?;
    lst::verify(pair, End::Here, &BUSY)?;
    Ok(format!("gone from both nodes within {took:.1?}"))
}

pub(super) fn run(pair: &mut Pair, progress: &mut Progress) {
    let name = format!("{CONNECTIONS} connections");
    // Not on this node, which would also make as many to itself.
    let dialler = format!("{ANY_PORT} conns_per_peer={CONNECTIONS}");
    let extra = [ANY_PORT, &dialler];
    pair.with_lnet(progress, &name, Drivers::RUST, extra, |pair, progress| {
        progress.prerequisite(&format!("{name}: the peer dials"), || open(pair).map(drop));
        for end in [End::Here, End::Peer] {
            progress.noted_step(&format!("{name}: a burst at {end}"), || burst(pair, end));
        }
        for end in [End::Here, End::Peer] {
            let step = format!("{name}: {end} closes them while busy");
            progress.noted_step(&step, || close(pair, end));
        }
    });
}
