// SPDX-License-Identifier: GPL-2.0

//! Tables of peers: once, with totals, or live, with rates.

use crate::cli::{Choice, Key, Top};
use crate::node::Node;
use crate::output::{time, Output, Text};
use crate::state::{Peer, State};
use anyhow::Result;
use console::Term;
use serde::Serialize;
use std::collections::HashMap;
use std::time::Instant;

const MIB: f64 = 1_048_576.0;

/// A peer's totals, or how fast they grow.
#[derive(Clone, Copy, Default, Serialize)]
struct Counts {
    failures: f64,
    traffic: f64,
    credit_wait: f64,
}

impl Counts {
    fn of(peer: &Peer) -> Self {
        Self {
            failures: peer.messages_failed as f64 + peer.errors as f64,
            traffic: peer.bytes_sent as f64 + peer.bytes_received as f64,
            credit_wait: peer.credit_wait_seconds,
        }
    }

    /// A peer that was forgotten and is back has begun again at 0.
    fn rate(self, before: Self, seconds: f64) -> Self {
        let rate = |now: f64, before: f64| (now - before).max(0.0) / seconds;
        Self {
            failures: rate(self.failures, before.failures),
            traffic: rate(self.traffic, before.traffic),
            credit_wait: rate(self.credit_wait, before.credit_wait),
        }
    }
}

#[derive(Serialize)]
struct Row<'a> {
    #[serde(flatten)]
    peer: &'a Peer,
    #[serde(flatten)]
    counts: Counts,
}

impl Row<'_> {
    fn value(&self, key: Key) -> f64 {
        let peer = self.peer;
        match key {
            Key::State => match &peer.fault {
                Some(fault) => f64::from(u8::MAX - fault.kind as u8),
                None => f64::from(peer.state as u8),
            },
            Key::Failures => self.counts.failures,
            Key::Rtt => peer.rtt_seconds.unwrap_or_default(),
            Key::Latency => peer.latency(),
            Key::Traffic => self.counts.traffic,
            Key::CreditWait => self.counts.credit_wait,
        }
    }

    fn is_chosen(&self, choice: &Choice) -> bool {
        let kind = self.peer.fault.as_ref().map(|fault| fault.kind);
        (!choice.sick || kind.is_some())
            && (choice.fault.is_empty() || kind.is_some_and(|kind| choice.fault.contains(&kind)))
            && (choice.state.is_empty() || choice.state.contains(&self.peer.state))
            && (choice.over.iter()).all(|(key, least)| self.value(*key) > *least)
    }

    fn cells(&self, fold: bool) -> Vec<String> {
        let (peer, counts) = (self.peer, self.counts);
        let fault = peer.fault.as_ref();
        let mut cells = vec![
            peer.nid.clone(),
            peer.state.to_string(),
            fault.map_or("-".into(), |it| format!("{} ({})", it.kind, it.place)),
        ];
        if !fold {
            cells.push(time(peer.rtt_seconds));
            cells.extend(peer.latencies().map(time));
            cells.extend([
                time(Some(counts.credit_wait)),
                format!("{}", counts.failures.ceil()),
                format!("{:.1}", counts.traffic / MIB),
                peer.local.clone(),
            ]);
        }
        cells
    }
}

fn choose<'a>(rows: impl Iterator<Item = Row<'a>>, choice: &Choice, usual: Key) -> Vec<Row<'a>> {
    let mut rows: Vec<_> = rows.filter(|row| row.is_chosen(choice)).collect();
    let key = choice.sort.unwrap_or(usual);
    rows.sort_by(|one, other| {
        let order = other.value(key).total_cmp(&one.value(key));
        order.then_with(|| one.peer.nid.cmp(&other.peer.nid))
    });
    rows.truncate(choice.limit.unwrap_or(usize::MAX));
    rows
}

/// `per` follows the headings of the counts.
fn table(text: &mut Text, rows: &[Row<'_>], per: &str, fold: bool) {
    let headings = format!(
        "NID STATE FAULT RTT HERE FABRIC PEER CREDIT-WAIT{per} FAILURES{per} MiB{per} LOCAL"
    );
    text.row(headings.split(' ').take(if fold { 3 } else { usize::MAX }));
    rows.iter().for_each(|row| text.row(row.cells(fold)));
}

pub fn peers(node: &Node, slow: f64, choice: &Choice, out: &Output) -> Result<()> {
    let state = State::read(node, slow)?;
    let rows = state.peers.iter().map(|peer| Row {
        peer,
        counts: Counts::of(peer),
    });
    let rows = choose(rows, choice, Key::State);
    out.show(&rows, |text| table(text, &rows, "", out.fold))
}

pub fn top(node: &Node, slow: f64, options: &Top, out: &Output) -> Result<()> {
    let terminal = Term::stdout();
    let (mut before, mut then) = (State::read(node, slow)?, Instant::now());
    for _ in 0..options.count.unwrap_or(u64::MAX) {
        std::thread::sleep(options.interval);
        let (state, now) = (State::read(node, slow)?, Instant::now());
        let earlier: HashMap<_, _> = (before.peers.iter())
            .map(|peer| ((&peer.nid, &peer.local), Counts::of(peer)))
            .collect();
        let rows = state.peers.iter().map(|peer| {
            let earlier = earlier.get(&(&peer.nid, &peer.local)).copied();
            let seconds = (now - then).as_secs_f64();
            let counts = Counts::of(peer).rate(earlier.unwrap_or_default(), seconds);
            Row { peer, counts }
        });
        let mut rows = choose(rows, &options.choice, Key::Traffic);
        if let Some((lines, _)) = terminal.size_checked().filter(|_| !out.json) {
            rows.truncate(lines.saturating_sub(3).into());
            terminal.clear_screen()?;
        }
        out.show(&rows, |text| {
            let (peers, sick) = (state.peers.len(), state.sick().len());
            let breaks = state.breaks().filter(|_| !out.fold);
            let breaks = breaks
                .map(|it| format!("; in all {it}"))
                .unwrap_or_default();
            text.line(format!("{peers} peers, {sick} sick{breaks}"));
            table(text, &rows, "/s", out.fold);
        })?;
        (before, then) = (state, now);
    }
    Ok(())
}
