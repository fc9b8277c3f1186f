// SPDX-License-Identifier: GPL-2.0

//! Tables of peers: once, with totals, or live, with rates.

use super::named::{self, Named};
use super::select;
use crate::cli::{Choice, Key, Top};
use crate::node::Node;
use crate::output::{time, Output, Text};
use crate::state::{Peer, State};
use anyhow::Result;
use console::Term;
use o2ibctl::names::Names;
use o2ibctl::pattern;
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

struct Row<'a> {
    peer: &'a Peer,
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
}

/// A row that has been chosen, and so is worth the look-up of its names.
#[derive(Serialize)]
struct Shown<'a> {
    #[serde(flatten)]
    named: Named<'a>,
    #[serde(flatten)]
    counts: Counts,
}

#[derive(Clone, Copy)]
enum Columns {
    Folded,
    Fabric,
    /// With what follows the headings of the counts.
    Measurements(&'static str),
}

impl Columns {
    fn new(choice: &Choice, per: &'static str, out: &Output) -> Self {
        match (out.fold, choice.fabric) {
            (true, _) => Self::Folded,
            (_, true) => Self::Fabric,
            _ => Self::Measurements(per),
        }
    }

    fn headings(self) -> String {
        match self {
            Self::Folded => "NID STATE FAULT".into(),
            Self::Fabric => "NID HOST STATE FAULT QP ITS-QP LID GID LOCAL PRIMARY".into(),
            Self::Measurements(per) => format!(
                "NID HOST STATE FAULT RTT HERE FABRIC PEER CREDIT-WAIT{per} FAILURES{per} MiB{per} \
                 LOCAL PRIMARY"
            ),
        }
    }

    fn cells(self, Shown { named, counts }: &Shown<'_>) -> Vec<String> {
        let Named { peer, identity } = named;
        let fault = peer.fault.as_ref();
        let fault = or_dash(fault.map(|it| format!("{} ({})", it.kind, it.place)));
        let (nid, state) = (peer.nid.clone(), peer.state.to_string());
        let middle = match self {
            Self::Folded => return vec![nid, state, fault],
            Self::Fabric => {
                let numbers = [peer.qp, peer.its_qp, peer.its_lid].map(or_dash);
                [&numbers[..], &[or_dash(peer.its_gid.as_ref())]].concat()
            }
            Self::Measurements(_) => {
                let mut cells = vec![time(peer.rtt_seconds)];
                cells.extend(peer.latencies().map(time));
                cells.extend([
                    time(Some(counts.credit_wait)),
                    format!("{}", counts.failures.ceil()),
                    format!("{:.1}", counts.traffic / MIB),
                ]);
                cells
            }
        };
        let first = vec![nid, or_dash(identity.host.as_ref()), state, fault];
        let last = vec![peer.local.clone(), or_dash(identity.primary_nid.as_ref())];
        [first, middle, last].concat()
    }
}

fn or_dash(value: Option<impl ToString>) -> String {
    value.map_or("-".into(), |it| it.to_string())
}

fn choose<'a>(rows: impl Iterator<Item = Row<'a>>, choice: &Choice, usual: Key) -> Vec<Row<'a>> {
    let mut rows: Vec<_> = rows.filter(|row| row.is_chosen(choice)).collect();
    let key = choice.sort.unwrap_or(usual);
    rows.sort_by(|one, other| {
        let order = other.value(key).total_cmp(&one.value(key));
        order.then_with(|| one.peer.order().cmp(&other.peer.order()))
    });
    rows.truncate(choice.limit.unwrap_or(usize::MAX));
    rows
}

fn with_names<'a>(rows: &[Row<'a>], names: &mut Names<'_>) -> Vec<Shown<'a>> {
    let named = Named::all(names, rows.iter().map(|row| row.peer));
    let rows = named.into_iter().zip(rows.iter().map(|row| row.counts));
    rows.map(|(named, counts)| Shown { named, counts })
        .collect()
}

/// Prints a table, after `heading` if there is one.
fn show(rows: &[Shown<'_>], columns: Columns, heading: Option<String>, out: &Output) -> Result<()> {
    let table = |text: &mut Text| {
        heading.iter().for_each(|line| text.line(line));
        text.row(columns.headings().split(' '));
        rows.iter().for_each(|row| text.row(columns.cells(row)));
    };
    match out.fold {
        true => out.show(
            &Vec::from_iter(rows.iter().map(|it| it.named.folded())),
            table,
        ),
        false => out.show(&rows, table),
    }
}

fn nids(state: &State) -> Vec<&str> {
    state.peers.iter().map(|peer| &*peer.nid).collect()
}

pub fn peers(node: &Node, slow: f64, choice: &Choice, out: &Output) -> Result<()> {
    let patterns = pattern::parse(&choice.peers)?;
    let state = State::read(node, slow)?;
    let mut names = named::names(node, out);
    let wanted = select::known(&mut names, &patterns, &nids(&state), out)?;
    let peers = state.peers.iter();
    let rows = peers.filter(|peer| names.selects(&wanted, &peer.nid));
    let rows = rows.map(|peer| Row {
        peer,
        counts: Counts::of(peer),
    });
    let rows = choose(rows, choice, Key::State);
    let rows = with_names(&rows, &mut names);
    show(&rows, Columns::new(choice, "", out), None, out)
}

fn summary(state: &State, out: &Output) -> String {
    let (peers, sick) = (state.peers.len(), state.sick().len());
    let breaks = state.breaks().filter(|_| !out.fold);
    let breaks = breaks.map(|it| format!("; in all {it}"));
    format!("{peers} peers, {sick} sick{}", breaks.unwrap_or_default())
}

pub fn top(node: &Node, slow: f64, options: &Top, out: &Output) -> Result<()> {
    let (terminal, choice) = (Term::stdout(), &options.choice);
    let patterns = pattern::parse(&choice.peers)?;
    let (mut before, mut then) = (State::read(node, slow)?, Instant::now());
    let mut names = named::names(node, out);
    // A peer that the driver does not know yet may still come.
    let wanted = patterns.iter().map(|it| names.selector(it, &nids(&before)));
    let wanted = wanted.collect::<Result<Vec<_>>>()?;
    for _ in 0..options.count.unwrap_or(u64::MAX) {
        std::thread::sleep(options.interval);
        let (state, now) = (State::read(node, slow)?, Instant::now());
        let earlier: HashMap<_, _> = (before.peers.iter())
            .map(|peer| ((&peer.nid, &peer.local), Counts::of(peer)))
            .collect();
        let earlier = |peer: &Peer| earlier.get(&(&peer.nid, &peer.local)).copied();
        if state.peers.iter().any(|peer| earlier(peer).is_none()) {
            // The screen would wipe a warning.
            let _ = names.ask_lnet();
        }
        let peers = state.peers.iter();
        let rows = peers.filter(|peer| names.selects(&wanted, &peer.nid));
        let rows = rows.map(|peer| {
            let seconds = (now - then).as_secs_f64();
            let counts = Counts::of(peer).rate(earlier(peer).unwrap_or_default(), seconds);
            Row { peer, counts }
        });
        let mut rows = choose(rows, choice, Key::Traffic);
        let screen = terminal.size_checked().filter(|_| !out.json);
        rows.truncate(screen.map_or(usize::MAX, |(lines, _)| lines.saturating_sub(3).into()));
        let rows = with_names(&rows, &mut names);
        if screen.is_some() {
            terminal.clear_screen()?;
        }
        let columns = Columns::new(choice, "/s", out);
        show(&rows, columns, Some(summary(&state, out)), out)?;
        (before, then) = (state, now);
    }
    Ok(())
}
