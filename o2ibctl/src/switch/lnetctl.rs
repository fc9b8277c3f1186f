// SPDX-License-Identifier: GPL-2.0

//! The `lnetctl` commands that put a configuration back, for each release of Lustre.

use super::config::{Ni, Peer, Route, Tunables};
use super::host::{Command, Host};
use super::module::Parameters;
use anyhow::{ensure, Result};
use serde::{Deserialize, Serialize};

/// No one command gives an interface all its tunables in every release.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Release {
    /// `net add` loses `concurrent_sends`. `import` takes one set of tunables for a net.
    V2_15,
    /// `net add --cpt` crashes. `import` passes everything on.
    V2_16,
    /// `import` refuses what `export` writes, and passes on no more than `net add`.
    V2_17,
}

impl Release {
    pub fn read(host: &Host) -> Result<Self> {
        Ok(match host.run(&Command::new("lnetctl --version")) {
            Ok(said) if said.contains(" 2.15.") => Self::V2_15,
            Ok(said) if said.contains(" 2.16.") => Self::V2_16,
            Ok(_) => Self::V2_17,
            // The option is new in 2.16.
            Err(error) if format!("{error:#}").contains("as argument") => Self::V2_15,
            Err(error) => return Err(error),
        })
    }

    /// The LND tunables that an interface can get only from the module's parameters.
    pub fn module_only(self) -> &'static [&'static str] {
        match self {
            Self::V2_15 => &["peercredits_hiw"],
            Self::V2_16 => &[],
            Self::V2_17 => &[
                "peercredits_hiw",
                "concurrent_sends",
                "fmr_pool_size",
                "fmr_flush_trigger",
                "fmr_cache",
                "ntx",
            ],
        }
    }

    pub fn add_ni(self, net: &str, ni: &Ni, module: &Parameters) -> Command {
        match self {
            Self::V2_15 => Command::new("lnetctl import").input(yaml_2_15(net, ni, module)),
            Self::V2_16 => Command::new("lnetctl import").input(yaml_2_16(net, ni)),
            Self::V2_17 => net_add(net, ni),
        }
    }
}

/// lnetctl splits, expands or crashes on other characters, wherever it is given them.
pub fn require_plain(name: &str) -> Result<()> {
    let is_plain = |it: char| it.is_ascii_alphanumeric() || "_-.:@".contains(it);
    ensure!(
        name.starts_with(|it: char| it != '-') && name.chars().all(is_plain),
        "lnetctl cannot be given the name {name:?}, so it could not be put back"
    );
    Ok(())
}

fn cpt_list(ni: &Ni) -> Option<String> {
    let numbers: Vec<_> = ni.cpts.as_ref()?.iter().map(u32::to_string).collect();
    Some(format!("[{}]", numbers.join(",")))
}

fn yaml_map(indent: usize, name: &str, tunables: &Tunables) -> String {
    let line = |(key, value)| format!("{:indent$}    {key}: {value}\n", "");
    let lines: String = tunables.iter().map(line).collect();
    format!("{:indent$}{name}:\n{lines}", "")
}

fn yaml_head(net: &str, interface: &str) -> String {
    format!(
        "net:\n    - net type: {net}\n      local NI(s):\n        - interfaces:\n              \
         0: {interface}\n"
    )
}

fn yaml_2_15(net: &str, ni: &Ni, module: &Parameters) -> String {
    let mut tunables = ni.tunables.clone();
    // LNet takes 0 for 180. With -1 the driver uses its parameter.
    if let Some(timeout @ 0) = tunables.get_mut("peer_timeout") {
        *timeout = -1;
    }
    let mut lnd_tunables = ni.lnd_tunables.clone();
    let on_demand = module.get("map_on_demand").and_then(|it| it.parse().ok());
    lnd_tunables.extend(on_demand.map(|value| ("map_on_demand".into(), value)));
    yaml_head(
        net,
        &(ni.interface.clone() + &cpt_list(ni).unwrap_or_default()),
    ) + &yaml_map(10, "tunables", &tunables)
        + &yaml_map(10, "lnd tunables", &lnd_tunables)
}

fn yaml_2_16(net: &str, ni: &Ni) -> String {
    let cpts = cpt_list(ni).map(|list| format!("{:10}CPT: {list}\n", ""));
    yaml_head(net, &ni.interface)
        + &yaml_map(10, "tunables", &ni.tunables)
        + &yaml_map(10, "lnd tunables", &ni.lnd_tunables)
        + &cpts.unwrap_or_default()
}

fn net_add(net: &str, ni: &Ni) -> Command {
    let mut command = add_untuned(net, ni);
    let per_ni = |(key, _): &(&String, _)| ["conns_per_peer", "tos"].contains(&key.as_str());
    for (key, value) in ni
        .tunables
        .iter()
        .chain(ni.lnd_tunables.iter().filter(per_ni))
    {
        if *value >= 0 {
            command = command
                .arg(format!("--{}", key.replace('_', "-")))
                .arg(value);
        }
    }
    match cpt_list(ni) {
        Some(list) => command.arg("--cpt").arg(list),
        None => command,
    }
}

/// The simplest way to add an interface, which every release has. Linux's routes are left alone.
pub fn add_untuned(net: &str, ni: &Ni) -> Command {
    let command = Command::new("lnetctl net add --skip-mr-route-setup --net").arg(net);
    command.arg("--if").arg(&ni.interface)
}

pub fn delete_net(net: &str) -> Command {
    Command::new("lnetctl net del --net").arg(net)
}

pub fn add_routes<'a>(routes: impl Iterator<Item = &'a Route>) -> Option<Command> {
    let entry = |route: &Route| format!("    - {}\n", route.fields().join("\n      "));
    let entries: String = routes.map(entry).collect();
    (!entries.is_empty())
        .then(|| Command::new("lnetctl import").input(format!("route:\n{entries}")))
}

/// One lnetctl runs all the lines, since a server may have thousands. It stops at a failure.
fn script(lines: impl Iterator<Item = String>) -> Option<Command> {
    let text: String = lines.map(|line| line + "\n").collect();
    (!text.is_empty()).then(|| Command::new("lnetctl").input(text))
}

/// The lines of a script as separate commands, if its output shows that lnetctl skipped some.
///
/// Since 2.16, each line overwrites part of lnetctl's table of commands. A later line whose command
/// has gone gets a usage message, and counts as a success. `peer` survives in 2.16 and 2.17.
pub fn skipped_lines(command: &Command, output: &str) -> Vec<Command> {
    let is_skipped = command.words == ["lnetctl"] && output.contains("usage: ");
    let lines = command.input.lines().filter(|_| is_skipped);
    lines
        .map(|line| Command::new(&format!("lnetctl {line}")))
        .collect()
}

/// Adding a peer that is there, or partly there, is no error.
pub fn add_peers<'a>(peers: impl Iterator<Item = &'a Peer>) -> Option<Command> {
    script(peers.map(|peer| {
        let mut line = format!("peer add --prim_nid {}", peer.primary);
        if !peer.others.is_empty() {
            line += &format!(" --nid {}", peer.others.join(","));
        }
        if !peer.is_multi_rail() {
            line += " --non_mr";
        }
        if peer.is_locked() {
            line += " --lock_prim";
        }
        line
    }))
}

/// Only a configured peer can be given a locked primary NID. Setting its state then hands it back
/// to discovery. This fails for a peer that is already locked.
pub fn lock_peers<'a>(peers: impl Iterator<Item = &'a Peer>) -> Option<Command> {
    script(peers.map(|peer| {
        let (nid, state) = (&peer.primary, peer.initial_state());
        format!("peer add --prim_nid {nid} --lock_prim\npeer set --nid {nid} --state {state}")
    }))
}

/// Lustre 2.16 takes `--timeout` only with `--source`, which also keeps the ping on this net.
pub fn ping(from: &str, to: &str) -> Command {
    Command::new("lnetctl ping --timeout 3 --source")
        .arg(from)
        .arg(to)
}
