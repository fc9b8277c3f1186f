// SPDX-License-Identifier: GPL-2.0

//! Host names: from `/etc/hosts` and then the resolver, or from a report.
//!
//! The resolver is asked through `getent`. That can be given up when a name server is slow, and it
//! follows `nsswitch.conf`, which a static program cannot.

use crate::node::{system_command, Node};
use crate::process::output_within;
use anyhow::{bail, Result};
use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::net::Ipv4Addr;
use std::path::PathBuf;
use std::sync::Mutex;
use std::thread;
use std::time::{Duration, Instant};

/// Where a report keeps its peers' names, in the form of `/etc/hosts`.
pub const SAVED: &str = "peer-hosts";
/// How long to wait for names that are only shown.
pub const BRIEFLY: Duration = Duration::from_millis(500);
/// How long to wait for names that are needed: those that were typed, and those for a report.
pub const PATIENTLY: Duration = Duration::from_secs(5);
/// How many `getent` run at once, and how many keys each is given at most.
const WORKERS: usize = 8;
const BATCH: usize = 32;

/// A line of `/etc/hosts` or of `getent`: an IPv4 address, and the words that follow it.
fn entry(line: &str) -> Option<(Ipv4Addr, impl Iterator<Item = &str>)> {
    let mut words = line.split('#').next()?.split_whitespace();
    Some((words.next()?.parse().ok()?, words))
}

pub struct Hosts {
    /// The names of each address, the canonical one first.
    names: BTreeMap<Ipv4Addr, Vec<String>>,
    /// The addresses for which the resolver has answered, with a name or without.
    asked: BTreeSet<Ipv4Addr>,
    /// The program `getent`, if it may be used.
    resolver: Option<PathBuf>,
}

impl Hosts {
    /// `table` has the form of `/etc/hosts`.
    pub fn new(table: &str, resolver: Option<PathBuf>) -> Self {
        let mut hosts = Self {
            names: BTreeMap::new(),
            asked: BTreeSet::new(),
            resolver,
        };
        hosts.add(table);
        hosts
    }

    /// A report's addresses belong to another site, so this machine's resolver is not asked.
    pub fn of(node: &Node) -> Self {
        let (table, resolver) = match node.is_live() {
            true => ("etc/hosts", Some("getent".into())),
            false => (SAVED, None),
        };
        Self::new(&node.read(table).unwrap_or_default(), resolver)
    }

    fn add(&mut self, table: &str) {
        for (address, names) in table.lines().filter_map(entry) {
            (self.names.entry(address).or_default()).extend(names.map(String::from));
        }
    }

    /// Asks for `keys` until `limit` has passed. Gives each batch that was begun, with its answer.
    fn ask<'a, K: ToString + Sync>(
        &self,
        database: &str,
        keys: &'a [K],
        limit: Duration,
    ) -> Vec<(&'a [K], io::Result<String>)> {
        let Some(resolver) = self.resolver.as_ref().filter(|_| !keys.is_empty()) else {
            return Vec::new();
        };
        let began = Instant::now();
        let batches = Mutex::new(keys.chunks(keys.len().div_ceil(WORKERS).min(BATCH)));
        let next = || {
            let left = limit.checked_sub(began.elapsed())?;
            let batch = batches.lock().ok()?.next()?;
            let mut command = system_command(resolver);
            command.arg(database).args(batch.iter().map(K::to_string));
            // Its status only says that some key is unknown.
            let done = output_within(&mut command, left);
            let answer = done.map(|it| String::from_utf8_lossy(&it.stdout).into_owned());
            Some((batch, answer))
        };
        let work = || std::iter::from_fn(next).collect::<Vec<_>>();
        thread::scope(|scope| {
            let start = |_| thread::Builder::new().spawn_scoped(scope, work).ok();
            let workers: Vec<_> = (0..WORKERS).filter_map(start).collect();
            let answers = workers.into_iter().filter_map(|it| it.join().ok());
            answers.flatten().collect()
        })
    }

    /// Learns the names of `addresses`, the earlier ones first. Tells whether `limit` was enough.
    pub fn learn(&mut self, addresses: impl Iterator<Item = Ipv4Addr>, limit: Duration) -> bool {
        let mut seen = self.asked.clone();
        let new = addresses.filter(|it| !self.names.contains_key(it) && seen.insert(*it));
        let new: Vec<_> = new.collect();
        for (batch, answer) in self.ask("hosts", &new, limit) {
            if !matches!(&answer, Err(error) if error.kind() == io::ErrorKind::TimedOut) {
                self.asked.extend(batch);
                self.add(&answer.unwrap_or_default());
            }
        }
        self.resolver.is_none() || new.iter().all(|it| self.asked.contains(it))
    }

    pub fn name(&self, address: Ipv4Addr) -> Option<&str> {
        Some(self.names.get(&address)?.first()?)
    }

    /// Each known name in lower case, both whole and without its domain, with its address.
    pub fn spellings(&self) -> impl Iterator<Item = (String, Ipv4Addr)> + '_ {
        self.names.iter().flat_map(|(address, names)| {
            let short = names.iter().filter_map(|it| Some(it.split_once('.')?.0));
            let all = names.iter().map(String::as_str).chain(short);
            all.map(|name| (name.to_lowercase(), *address))
        })
    }

    /// The addresses of those `names` that exist. It fails if the resolver leaves that open.
    pub fn addresses(
        &self,
        names: &BTreeSet<String>,
        limit: Duration,
    ) -> Result<BTreeSet<Ipv4Addr>> {
        let known = self.spellings().filter(|(name, _)| names.contains(name));
        let (known, mut found): (BTreeSet<_>, BTreeSet<_>) = known.unzip();
        let others: Vec<_> = names.difference(&known).collect();
        let mut answered = 0;
        for (batch, answer) in self.ask("ahostsv4", &others, limit) {
            match answer {
                Ok(answer) => found.extend(answer.lines().filter_map(entry).map(|it| it.0)),
                Err(error) if error.kind() == io::ErrorKind::TimedOut => continue,
                Err(error) => bail!("cannot run getent: {error}"),
            }
            answered += batch.len();
        }
        if self.resolver.is_some() && answered < others.len() {
            bail!("the resolver has not answered within {limit:?}");
        }
        Ok(found)
    }

    /// The lines that `new` needs to know the names of `addresses`.
    pub fn table(&self, addresses: &BTreeSet<Ipv4Addr>) -> String {
        let wanted = self.names.iter().filter(|it| addresses.contains(it.0));
        let lines = wanted.map(|(address, names)| format!("{address} {}\n", names.join(" ")));
        lines.collect::<Vec<_>>().concat()
    }
}
