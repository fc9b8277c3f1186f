// SPDX-License-Identifier: GPL-2.0

//! Resuming: each node in turn fails its queue pairs under verified traffic, and no message may fail.

use super::debugfs::{self, DIRECTORY};
use super::lst;
use super::node::Node;
use super::pair::{End, Pair};
use super::progress::Skip;
use super::shell::quote;
use super::workload::{Kind, Workload, KIB, MIB};
use crate::features::has_feature;
use crate::output::time;
use anyhow::{bail, ensure, Context, Result};
use serde::Deserialize;
use std::time::{Duration, Instant};

/// Small, eager and bulk messages, each way.
const LOAD: [Workload; 5] = [
    Workload::ping(4),
    Workload::bulk(Kind::Read, 16 * KIB, 4),
    Workload::bulk(Kind::Write, 16 * KIB, 4),
    Workload::bulk(Kind::Read, MIB, 2),
    Workload::bulk(Kind::Write, MIB, 2),
];
/// In a round each node cuts once. After `BUDGET` no further round begins.
const ROUNDS: usize = 5;
const BUDGET: Duration = Duration::from_secs(5);
/// More than the default hold, so that a hold that expires is reported as that.
const PATIENCE: Duration = Duration::from_secs(15);
const POLL: Duration = Duration::from_millis(5);
const PARAMETER: &str = "/sys/module/ko2iblnd/parameters/resume_timeout";

/// A node's only interface at one moment.
#[derive(Clone, Copy, Default, Deserialize)]
pub struct Reading {
    pub breaks_resumed: u64,
    pub messages_resent: u64,
    pub holds_expired: u64,
    pub messages_failed: u64,
    pub messages_received: u64,
    pub oldest_seconds: f64,
}

impl Reading {
    fn take(node: &mut Node) -> Result<Self> {
        let interface = debugfs::read(node, "interfaces")?.pop();
        interface.with_context(|| format!("{} has no interface", node.name))
    }

    /// Requires that no message has failed since `before`. Of several connections, an idle one is
    /// not resumed, so a hold that expires is no loss by itself.
    pub fn require_no_loss(&self, before: &Self) -> Result<()> {
        let expired = self.holds_expired.saturating_sub(before.holds_expired);
        let failed = self.messages_failed.saturating_sub(before.messages_failed);
        ensure!(
            failed == 0,
            "{expired} holds expired, and {failed} messages failed"
        );
        Ok(())
    }
}

#[derive(Deserialize)]
struct Adapter {
    name: String,
    transport: String,
}

#[derive(Deserialize)]
struct Interface {
    adapter: Option<String>,
}

/// Why a node offers no resuming, given its `resume_timeout`, which is empty if it has none.
pub fn obstacle(parameter: &str, is_iwarp: bool) -> Option<&'static str> {
    match parameter {
        _ if is_iwarp => Some("it is not offered on iWARP"),
        "" => Some("the driver is too old"),
        "0" => Some("it is off; add resume_timeout=-1 to --options"),
        _ => None,
    }
}

fn require_offer(node: &mut Node) -> Result<()> {
    let parameter = node.sh(&format!("[ ! -e {PARAMETER} ] || cat {PARAMETER}"))?;
    let interfaces: Vec<Interface> = debugfs::read(node, "interfaces")?;
    let adapters: Vec<Adapter> = debugfs::read(node, "adapters")?;
    let is_used = |name| {
        interfaces
            .iter()
            .any(|it| it.adapter.as_ref() == Some(name))
    };
    let is_iwarp = (adapters.iter()).any(|it| it.transport == "iwarp" && is_used(&it.name));
    match obstacle(&parameter, is_iwarp) {
        Some(reason) => bail!(Skip(format!("{}: {reason}", node.name))),
        None => Ok(()),
    }
}

fn require_agreement(pair: &mut Pair) -> Result<()> {
    let [node, other] = pair.nodes();
    let mut connections = debugfs::connections(node, other)?;
    connections.retain(|it| it.is_established());
    ensure!(!connections.is_empty(), "there is no connection");
    if !(connections.iter()).all(|it| has_feature(it.features.as_deref(), "resume")) {
        bail!(Skip("the parameter features turns it off".into()));
    }
    Ok(())
}

/// Waits until `done` holds for a reading of `end`, and gives that. `start` is an earlier one.
fn wait(
    pair: &mut Pair,
    end: End,
    start: &Reading,
    fault: &str,
    done: impl Fn(&Reading) -> bool,
) -> Result<Reading> {
    let began = Instant::now();
    loop {
        let now = Reading::take(pair.node(end))?;
        now.require_no_loss(start).context(end)?;
        if done(&now) {
            return Ok(now);
        }
        ensure!(
            began.elapsed() < PATIENCE,
            "{end}: {fault} after {PATIENCE:?}"
        );
        std::thread::sleep(POLL);
    }
}

/// Fails the queue pairs at `cutter`, and gives the time until it had resumed.
fn cut(pair: &mut Pair, cutter: End) -> Result<Duration> {
    let [node, other] = pair.starting_with(cutter);
    let script = format!("echo {} >{DIRECTORY}/cut", quote(&other.nid)?);
    let before = [Reading::take(node)?, Reading::take(other)?];
    let began = Instant::now();
    pair.node(cutter).sh(&script)?;
    let mut took = None;
    for (end, before) in [cutter, cutter.other()].into_iter().zip(&before) {
        let resumed = wait(pair, end, before, "not resumed", |now| {
            now.breaks_resumed > before.breaks_resumed
        })?;
        took.get_or_insert(began.elapsed());
        // The driver gives up on a message that meets one break after another, so let those end.
        let since = Instant::now();
        wait(pair, end, before, "traffic has not gone on", |now| {
            now.messages_received > resumed.messages_received
                && now.oldest_seconds <= since.elapsed().as_secs_f64()
        })?;
    }
    Ok(took.unwrap_or_default())
}

pub(super) fn run(pair: &mut Pair) -> Result<String> {
    pair.nodes().into_iter().try_for_each(require_offer)?;
    pair.ping(End::Here)?;
    require_agreement(pair)?;
    let ends = [End::Here, End::Peer];
    let [ours, theirs] = pair.nodes().map(Reading::take);
    let before = [ours?, theirs?];

    let mut times = lst::verify_during(pair, End::Here, &LOAD, |pair| {
        let (began, mut times) = (Instant::now(), Vec::new());
        for _ in 0..ROUNDS {
            for end in ends {
                times.push(cut(pair, end).with_context(|| format!("a cut at {end}"))?);
            }
            if began.elapsed() > BUDGET {
                break;
            }
        }
        Ok(times)
    })?;

    let mut resent = 0;
    for (end, before) in ends.into_iter().zip(&before) {
        let now = Reading::take(pair.node(end))?;
        now.require_no_loss(before).context(end)?;
        resent += now.messages_resent.saturating_sub(before.messages_resent);
    }
    times.sort();
    let [median, longest] =
        [times.get(times.len() / 2), times.last()].map(|it| time(it.map(Duration::as_secs_f64)));
    Ok(format!(
        "{} cuts, resumed within {median} (median) and {longest} (longest); \
         {resent} messages resent, and none failed",
        times.len()
    ))
}
