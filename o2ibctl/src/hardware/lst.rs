// SPDX-License-Identifier: GPL-2.0

//! Sessions of `lnet_selftest`, with this node as their console.

use super::pair::{End, Pair};
use super::sample::{Sample, READING};
use super::shell::quote;
use super::workload::Workload;
use anyhow::{ensure, Result};
use std::time::Duration;

/// LNet is ours alone, so any key will do.
const KEY: &str = "export LST_SESSION=1";
const WARM_UP_SECONDS: f64 = 0.5;

/// Judges the output of `lst show_error` for the two groups.
pub fn no_errors(output: &str) -> Result<()> {
    let clean = |line: &&str| line.starts_with("Total 0 error nodes");
    let others = (output.lines()).filter(|line| !clean(line) && !line.ends_with(':'));
    ensure!(
        output.lines().filter(clean).count() == 2,
        "lst reports: {}",
        others.collect::<Vec<_>>().join("; ")
    );
    Ok(())
}

/// Runs lines of `lst` commands in the session.
pub(super) fn lst(pair: &mut Pair, script: &str) -> Result<String> {
    pair.here.sh(&format!("{KEY}\n{script}"))
}

/// Calls `body` in a new session, in which the batch `load` is ready to run.
pub(super) fn session<T>(
    pair: &mut Pair,
    client: End,
    workloads: &[Workload],
    verify: bool,
    body: impl FnOnce(&mut Pair) -> Result<T>,
) -> Result<T> {
    let [client, server] = pair.starting_with(client);
    let mut script = format!(
        "lst add_group client {}\nlst add_group server {}\nlst add_batch load\n",
        quote(&client.nid)?,
        quote(&server.nid)?
    );
    for workload in workloads {
        script += &format!(
            "lst add_test --batch load --concurrency {} --from client --to server {}\n",
            workload.concurrency,
            workload.arguments(verify)
        );
    }
    lst(pair, "lst new_session --force --timeout 300 o2ibctl")?;
    let quiet = format!("exec >/dev/null\n{script}");
    let outcome = lst(pair, &quiet).and_then(|_| body(pair));
    if outcome.is_err() {
        // lnet_selftest 2.17.0 deadlocks if a session ends with its batch running.
        let _ = lst(pair, "lst stop --force load");
    }
    let ended = lst(pair, "lst end_session");
    if outcome.is_err() {
        let _ = forget_errors(pair);
    }
    outcome.and_then(|value| ended.and(Ok(value)))
}

/// The counts of failed RPCs last as long as the module, and would fail every later workload.
pub(super) fn forget_errors(pair: &mut Pair) -> Result<()> {
    let reload = "rmmod lnet_selftest; modprobe lnet_selftest";
    pair.here.sh_with(&mut pair.peer, reload).map(drop)
}

/// Lets the RPCs in flight finish, and requires that none has failed.
fn stop(pair: &mut Pair) -> Result<()> {
    let script = "lst stop load >/dev/null; lst show_error client server";
    no_errors(&lst(pair, script)?)
}

/// Runs workloads together, with every byte checked.
pub(super) fn verify(pair: &mut Pair, client: End, workloads: &[Workload]) -> Result<()> {
    verify_during(pair, client, workloads, |pair| {
        std::thread::sleep(Duration::from_secs(pair.seconds));
        Ok(())
    })
}

/// Runs workloads together for as long as `body` takes, with every byte checked.
pub(super) fn verify_during<T>(
    pair: &mut Pair,
    client: End,
    workloads: &[Workload],
    body: impl FnOnce(&mut Pair) -> Result<T>,
) -> Result<T> {
    session(pair, client, workloads, true, |pair| {
        let read = |pair: &mut Pair| pair.node(client).sh(READING);
        let before = read(pair)?;
        lst(pair, "lst run load")?;
        let value = body(pair)?;
        stop(pair)?;
        let sample = Sample::parse(&format!("{before}\n{}", read(pair)?))?;
        ensure!(sample.covers(workloads), "too little was moved: {sample:?}");
        Ok(value)
    })
}

/// Runs a workload from this node to the peer, and gives each one's sample of it.
pub(super) fn measure(pair: &mut Pair, workload: Workload) -> Result<[Sample; 2]> {
    session(pair, End::Here, &[workload], false, |pair| {
        lst(pair, &format!("lst run load; sleep {WARM_UP_SECONDS}"))?;
        let script = format!("{READING}; sleep {}; {READING}", pair.seconds);
        let [ours, theirs] = pair.here.sh_with(&mut pair.peer, &script)?;
        stop(pair)?;
        let samples = [Sample::parse(&ours)?, Sample::parse(&theirs)?];
        ensure!(samples[0].rate(&workload) > 0.0, "nothing was moved");
        Ok(samples)
    })
}
