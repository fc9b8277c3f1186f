// SPDX-License-Identifier: GPL-2.0

//! What a switch will do, and how it is undone. Making a plan changes nothing.

use super::config::{Config, Net, Ni, Peer};
use super::host::{Command, Host};
use super::interfaces::Links;
use super::lnetctl::{self, Release};
use super::module::{Driver, Loaded, Module, Parameters};
use super::options::Options;
use super::parameters;
use crate::nid::{is_o2ib, net_of};
use anyhow::{bail, ensure, Context, Result};
use serde::{Deserialize, Serialize};
use std::fs;
use std::path::PathBuf;

/// How many of a net's connected peers are asked whether the new driver works.
const PEERS_TO_PING: usize = 5;

/// One driver, ready to be loaded.
#[derive(Serialize, Deserialize)]
pub struct Load {
    pub driver: Driver,
    pub source: PathBuf,
    /// A copy in `/run`, which neither Lustre nor a package manager can take away.
    pub copy: PathBuf,
    pub parameters: Parameters,
}

/// A net that is deleted and added again.
#[derive(Serialize, Deserialize)]
pub struct Restart {
    pub net: Net,
    /// One for each interface.
    pub add: Vec<Command>,
    /// At least one of these must be answered. There are none for a net without connections.
    pub pings: Vec<Command>,
}

#[derive(Serialize, Deserialize)]
pub struct Plan {
    pub from: Driver,
    pub loaded_as: String,
    pub parameters_before: Parameters,
    pub before: Config,
    /// With `--force` there may be no way back.
    pub old: Option<Load>,
    pub new: Load,
    /// Modules that the new driver needs first.
    pub prepare: Option<Command>,
    pub restarts: Vec<Restart>,
    pub add_peers: Option<Command>,
    pub notes: Vec<String>,
}

impl Load {
    fn new(host: &Host, driver: Driver, module: &Module, parameters: Parameters) -> Self {
        // The name tells insmod how the file is compressed.
        let name = module
            .path
            .file_name()
            .unwrap_or_default()
            .to_string_lossy();
        Self {
            driver,
            source: module.path.clone(),
            copy: host.state("modules").join(format!("{driver}-{name}")),
            parameters,
        }
    }

    pub fn insmod(&self) -> Command {
        parameters::insmod(&self.copy.to_string_lossy(), &self.parameters)
    }
}

impl Plan {
    pub fn make(host: &Host, options: &Options, now: &Loaded, to: Driver) -> Result<Self> {
        for program in ["lnetctl", "insmod", "rmmod"] {
            host.require_local(program)?;
        }
        let holders = fs::read_dir(host.path(&format!("sys/module/{}/holders", now.name)));
        if let Some(holder) = holders.into_iter().flatten().flatten().next() {
            bail!("the module {:?} uses the driver", holder.file_name());
        }
        let mut notes = Vec::new();
        let (old, new) = find_modules(host, options, now, to, &mut notes)?;
        let (release, before) = (Release::read(host)?, Config::read(host)?);
        let nets = nets_to_restart(&before, options, &mut notes)?;

        let nis: Vec<_> = (nets
            .iter()
            .filter(|it| is_o2ib(&it.name))
            .flat_map(|it| &it.nis))
        .collect();
        let mut running = now.parameters.clone();
        for (name, value) in parameters::for_tunables(release, &nis, &running)? {
            notes.push(format!(
                "the module gets {name}={value}, which is in force now"
            ));
            running.insert(name, value);
        }
        let links = Links::read(host)?;
        let mut restarts = Vec::new();
        for net in &nets {
            (net.nis.iter()).try_for_each(|ni| links.check(ni, options.force))?;
            let add = |ni| release.add_ni(&net.name, ni, &running);
            restarts.push(Restart {
                net: (*net).clone(),
                add: net.nis.iter().map(add).collect(),
                pings: pings(host, net)?,
            });
        }

        // A peer goes with the net of its primary NID, and otherwise loses its NIDs on that net.
        let goes = |nid: &String| nets.iter().any(|net| net.name == net_of(nid));
        let peers = (before.peers.iter())
            .filter(|it| it.is_configured())
            .filter(|it| goes(&it.primary) || it.others.iter().any(goes));
        let site = parameters::configured(host)?;
        let load = |driver, module: &Module| {
            Load::new(
                host,
                driver,
                module,
                parameters::for_module(module, &running, &site),
            )
        };
        let missing = new.missing_dependencies(host);
        Ok(Self {
            from: now.driver,
            loaded_as: now.name.into(),
            parameters_before: now.parameters.clone(),
            old: old.map(|module| load(now.driver, &module)),
            new: load(to, &new),
            prepare: (!missing.is_empty()).then(|| {
                missing
                    .iter()
                    .fold(Command::new("modprobe -a --"), Command::arg)
            }),
            restarts,
            add_peers: lnetctl::add_peers(peers),
            before,
            notes,
        })
    }

    pub fn copy_modules(&self, host: &Host) -> Result<()> {
        fs::create_dir_all(host.state("modules"))?;
        for load in self.old.iter().chain([&self.new]) {
            let (from, to) = (load.source.display(), load.copy.display());
            fs::copy(&load.source, &load.copy)
                .with_context(|| format!("cannot copy {from} to {to}"))?;
        }
        Ok(())
    }

    pub fn restarts_net(&self, name: &str) -> bool {
        self.restarts.iter().any(|it| it.net.name == name)
    }

    /// The peers whose locked primary NID goes with a net.
    pub fn locked_peers(&self) -> impl Iterator<Item = &Peer> {
        // Lustre reaches the node's own targets through the loopback NID.
        let nis = || self.before.nets.iter().flat_map(|net| &net.nis);
        (self.before.peers.iter())
            .filter(|it| it.needs_lock() && self.restarts_net(net_of(&it.primary)))
            .filter(move |it| nis().all(|ni| ni.nid != it.primary))
    }

    /// The configuration once the nets have been added again, which puts them last.
    pub fn after(&self) -> Config {
        let mut after = self.before.clone();
        after.nets.sort_by_key(|net| self.restarts_net(&net.name));
        after
    }

    /// The commands of a switch in which nothing fails, but for those that only read.
    pub fn commands(&self) -> Vec<Command> {
        let mut all = Vec::from_iter(self.prepare.clone());
        let restarts = || self.restarts.iter();
        all.extend(restarts().rev().map(|it| lnetctl::delete_net(&it.net.name)));
        all.extend([
            Command::new("rmmod").arg(&self.loaded_as),
            self.new.insmod(),
        ]);
        all.extend(self.add_peers.clone());
        all.extend(lnetctl::lock_peers(self.locked_peers()));
        all.extend(restarts().flat_map(|it| it.add.clone()));
        let routes = self.before.routes.iter();
        all.extend(lnetctl::add_routes(
            routes.filter(|it| self.restarts_net(net_of(&it.gateway))),
        ));
        all.extend(restarts().filter_map(|it| it.pings.first().cloned()));
        all
    }
}

/// The running driver's file, and the new one's.
fn find_modules(
    host: &Host,
    options: &Options,
    now: &Loaded,
    to: Driver,
    notes: &mut Vec<String>,
) -> Result<(Option<Module>, Module)> {
    let find = |driver| {
        let given = match driver {
            Driver::Rust => &options.rust,
            Driver::C => &options.c,
        };
        Module::find(host, driver, given.as_deref(), now)
    };
    let new = find(to)?;
    let old = match find(now.driver) {
        Ok(old) => Some(old),
        Err(error) if options.force => {
            notes.push(format!("there is no way back: {error:#}"));
            None
        }
        Err(error) => bail!("there would be no way back: {error:#} (--force goes on regardless)"),
    };
    if let Some(old) = &old {
        new.agrees_with(host, old)?;
    }
    let indexed = host.run(&Command::new("modinfo -F implementation ko2iblnd"));
    if indexed.is_ok_and(|it| (it.trim() == "rust") != (to == Driver::Rust)) {
        let from = now.driver;
        notes.push(format!(
            "modprobe prefers the {from} driver, so a reboot brings that back"
        ));
    }
    Ok((old, new))
}

/// LNet adds a net after all others, and the first NID is the one by which peers know the node.
fn nets_to_restart<'a>(
    config: &'a Config,
    options: &Options,
    notes: &mut Vec<String>,
) -> Result<Vec<&'a Net>> {
    let (restarted, passed): (Vec<_>, Vec<_>) = (config.nets.iter())
        .skip_while(|net| !is_o2ib(&net.name))
        .partition(|net| is_o2ib(&net.name) || options.restart_tcp && net.name.starts_with("tcp"));
    if let Some(next) = passed.first() {
        let name = &next.name;
        let has_primary = config.nets.first().is_some_and(|net| is_o2ib(&net.name));
        ensure!(
            !has_primary || options.allow_new_primary,
            "the node's primary NID would move to {name}, because a net that is added again comes \
             last; give {}--allow-new-primary",
            if name.starts_with("tcp") {
                "--restart-tcp, or "
            } else {
                ""
            }
        );
        notes.push(match has_primary {
            true => format!("the node's primary NID moves to {name}"),
            false => format!("the o2ib NIDs will come after those of {name}"),
        });
    }
    Ok(restarted)
}

fn pings(host: &Host, net: &Net) -> Result<Vec<Command>> {
    let Some(first) = net.nis.first().filter(|_| is_o2ib(&net.name)) else {
        return Ok(Vec::new());
    };
    let listed = host.run(&Command::new("lctl --net").arg(&net.name).arg("conn_list"))?;
    let peers: indexmap::IndexSet<_> = (listed.lines())
        .filter_map(|line| line.split_whitespace().next())
        .filter(|nid| net_of(nid) == net.name && net.nis.iter().all(|ni| ni.nid != *nid))
        .collect();
    // Rails on separate subnets reach separate peers, so take the address that is most alike.
    let ping = |peer: &str| {
        let alike = |ni: &&Ni| {
            ni.nid
                .bytes()
                .zip(peer.bytes())
                .take_while(|(a, b)| a == b)
                .count()
        };
        lnetctl::ping(&net.nis.iter().max_by_key(alike).unwrap_or(first).nid, peer)
    };
    Ok(peers.into_iter().take(PEERS_TO_PING).map(ping).collect())
}
