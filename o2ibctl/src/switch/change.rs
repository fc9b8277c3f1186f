// SPDX-License-Identifier: GPL-2.0

//! Carrying a plan out, and undoing it from wherever it stopped.

use super::config::{read_nets, read_peers, read_routes, Config, Net, Peer};
use super::host::{Command, Host};
use super::lnetctl;
use super::module::{Driver, Loaded, Parameters};
use super::plan::{Load, Plan, Restart};
use anyhow::{bail, ensure, Context, Result};
use std::collections::HashSet;
use std::thread::sleep;
use std::time::{Duration, Instant};

const RESTORE_ATTEMPTS: u32 = 3;
/// A `--timeout` that was too short for the switch must not fail its undoing too.
const LEAST_RESTORE_TIMEOUT: Duration = Duration::from_secs(120);
/// A reader of the Rust driver's files in debugfs holds the module for a moment.
const UNLOAD_ATTEMPTS: u32 = 10;
const PAUSE: Duration = Duration::from_millis(100);
/// How many differences an error names. The log has all.
const NAMED_DIFFERENCES: usize = 8;

/// The primary NIDs that are locked as Lustre locks them.
fn locked_nids(peers: &[Peer]) -> HashSet<&str> {
    let locked = peers
        .iter()
        .filter(|it| it.is_locked() && !it.is_configured());
    locked.map(|it| it.primary.as_str()).collect()
}

pub struct Change<'a> {
    host: &'a Host,
    plan: &'a Plan,
    /// Asked between the commands of a switch, and never while one is undone.
    is_stopped: Option<&'a dyn Fn() -> bool>,
    down_since: Option<Instant>,
    /// How long the nets have been down, in all.
    pub down: Option<Duration>,
}

impl<'a> Change<'a> {
    pub fn new(host: &'a Host, plan: &'a Plan) -> Self {
        Self {
            host,
            plan,
            is_stopped: None,
            down_since: None,
            down: None,
        }
    }

    pub fn switch(&mut self, is_stopped: &'a dyn Fn() -> bool) -> Result<()> {
        self.is_stopped = Some(is_stopped);
        let plan = self.plan;
        self.run_all(&plan.prepare)?;
        self.delete(plan.restarts.iter())?;
        self.load(&plan.new)?;
        self.add(&plan.restarts)?;
        self.compare(plan.new.driver, &plan.new.parameters, &plan.after())?;
        plan.restarts.iter().try_for_each(|it| self.ping(it))?;
        self.go_on()
    }

    pub fn restore(&mut self) -> Result<()> {
        self.is_stopped = None;
        let timeout = &self.host.timeout;
        timeout.set(timeout.get().max(LEAST_RESTORE_TIMEOUT));
        let plan = self.plan;
        if (self.compare(plan.from, &plan.parameters_before, &plan.before)).is_ok() {
            return Ok(());
        }
        let mut result = self.restore_once();
        for _ in 1..RESTORE_ATTEMPTS {
            result = result.or_else(|_| {
                sleep(PAUSE);
                self.restore_once()
            });
        }
        result.inspect_err(|_| self.salvage())
    }

    fn restore_once(&mut self) -> Result<()> {
        let plan = self.plan;
        let wanted = (plan.old.as_ref()).map_or(&plan.parameters_before, |old| &old.parameters);
        let is_loaded = Loaded::read(self.host)?.is_some_and(|now| {
            let is_same = |(name, value)| now.parameters.get(name) == Some(value);
            now.driver == plan.from && wanted.iter().all(is_same)
        });
        let nets = self.restarted_nets()?;
        // Nets are deleted last first, so those that are left may be kept.
        let intact = (plan.restarts.iter().zip(&nets))
            .take_while(|(restart, net)| is_loaded && restart.net == **net)
            .count();
        let rest = plan.restarts.get(intact..).unwrap_or_default();
        let old = plan.old.as_ref().filter(|_| !is_loaded);
        ensure!(
            is_loaded || old.is_some(),
            "the {} driver's file is gone",
            plan.from
        );

        let is_there = |restart: &&Restart| nets.iter().any(|it| it.name == restart.net.name);
        self.delete(rest.iter().filter(is_there))?;
        old.map_or(Ok(()), |old| self.load(old))?;
        self.add(rest)?;
        // Nets that were kept have also kept their place among the others.
        let mut expected = plan.before.clone();
        (expected.nets).sort_by_key(|net| rest.iter().any(|it| it.net.name == net.name));
        self.compare(plan.from, wanted, &expected)
    }

    /// Gives a node that cannot be restored as much of its nets as it will take, on either driver.
    fn salvage(&mut self) {
        let (host, plan) = (self.host, self.plan);
        host.log.write("bringing up whatever will come up");
        let is_loaded = || Loaded::read(host).is_ok_and(|it| it.is_some());
        for load in plan.old.iter().chain([&plan.new]) {
            if !is_loaded() {
                let _ = host.run(&load.insmod());
            }
        }
        let _ = self.run_all(&plan.add_peers);
        let _ = self.lock_peers();
        let nets = self.restarted_nets().unwrap_or_default();
        let is_there = |nid: &str| nets.iter().flat_map(|it| &it.nis).any(|it| it.nid == nid);
        for Restart { net, add, .. } in &plan.restarts {
            for (ni, add) in net.nis.iter().zip(add).filter(|(ni, _)| !is_there(&ni.nid)) {
                let _ = (host.run(add)).or_else(|_| host.run(&lnetctl::add_untuned(&net.name, ni)));
            }
        }
        // One at a time, so that a route that fails holds up no other.
        for route in &plan.before.routes {
            let _ = self.run_all(&lnetctl::add_routes([route].into_iter()));
        }
    }

    fn go_on(&self) -> Result<()> {
        ensure!(!self.is_stopped.is_some_and(|it| it()), "interrupted");
        Ok(())
    }

    fn run(&self, command: &Command) -> Result<()> {
        self.go_on()?;
        let output = self.host.run(command)?;
        self.run_all(&lnetctl::skipped_lines(command, &output))
    }

    fn run_all<'c>(&self, commands: impl IntoIterator<Item = &'c Command>) -> Result<()> {
        commands.into_iter().try_for_each(|it| self.run(it))
    }

    fn restarted_nets(&self) -> Result<Vec<Net>> {
        let mut nets = read_nets(self.host)?;
        nets.retain(|net| self.plan.restarts_net(&net.name));
        Ok(nets)
    }

    /// The first net goes last, so that peers never hear of another primary NID.
    fn delete(&mut self, restarts: impl DoubleEndedIterator<Item = &'a Restart>) -> Result<()> {
        for restart in restarts.rev() {
            self.down_since.get_or_insert_with(Instant::now);
            self.run(&lnetctl::delete_net(&restart.net.name))?;
        }
        Ok(())
    }

    fn load(&self, load: &Load) -> Result<()> {
        if let Some(now) = Loaded::read(self.host)? {
            let rmmod = Command::new("rmmod").arg(now.name);
            let mut attempts = 1..UNLOAD_ATTEMPTS;
            while let Err(error) = self.run(&rmmod) {
                if !format!("{error:#}").contains("in use") || attempts.next().is_none() {
                    return Err(error);
                }
                sleep(PAUSE);
            }
        }
        self.run(&load.insmod())
    }

    fn add(&mut self, restarts: &[Restart]) -> Result<()> {
        // Peers come first, so that the first message from each is known to be from it.
        self.run_all(&self.plan.add_peers)?;
        self.lock_peers()?;
        self.run_all(restarts.iter().flat_map(|it| &it.add))?;
        // A gateway that had a NID on a deleted net has lost its routes through other nets too.
        let routes = &self.plan.before.routes;
        if !routes.is_empty() {
            let left = read_routes(self.host)?;
            let missing = routes.iter().filter(|route| !left.contains(route));
            self.run_all(&lnetctl::add_routes(missing))?;
        }
        if let Some(since) = self.down_since.take() {
            self.down = Some(self.down.unwrap_or_default() + since.elapsed());
        }
        Ok(())
    }

    fn lock_peers(&self) -> Result<()> {
        if self.plan.locked_peers().next().is_none() {
            return Ok(());
        }
        let peers = read_peers(self.host)?;
        let locked = locked_nids(&peers);
        let missing = (self.plan.locked_peers()).filter(|it| !locked.contains(&*it.primary));
        self.run_all(&lnetctl::lock_peers(missing))
    }

    fn compare(&self, driver: Driver, parameters: &Parameters, config: &Config) -> Result<()> {
        let now = Loaded::read(self.host)?.context("no driver is loaded")?;
        ensure!(now.driver == driver, "the {} driver is loaded", now.driver);
        let current = Config::read(self.host)?;
        let (mut wanted, mut found) = (config.settings(), current.settings());
        // Lustre may lock more peers at any time, and discovery may merge those with one NID.
        let locked = locked_nids(&current.peers);
        let unlocked = (self.plan.locked_peers())
            .filter(|it| !it.others.is_empty() && !locked.contains(&*it.primary));
        wanted.extend(unlocked.map(|it| format!("the lock on primary NID {}", it.primary)));
        // A value from modprobe.d may be spelled otherwise in sysfs, so only carried ones count.
        let carried = |(name, _): &(&String, _)| self.plan.parameters_before.contains_key(*name);
        for (name, value) in parameters.iter().filter(carried) {
            wanted.insert(format!("parameter {name}={value}"));
            found.extend(
                now.parameters
                    .get(name)
                    .map(|it| format!("parameter {name}={it}")),
            );
        }
        let lost = wanted.difference(&found).map(|it| format!("lost {it}"));
        let gained = found.difference(&wanted).map(|it| format!("gained {it}"));
        let mut differences: Vec<_> = lost.chain(gained).collect();
        self.host.log.write(&differences.join("\n"));
        let count = differences.len();
        differences.truncate(NAMED_DIFFERENCES);
        ensure!(
            count == 0,
            "{count} settings differ: {}",
            differences.join("; ")
        );
        Ok(())
    }

    fn ping(&self, restart: &Restart) -> Result<()> {
        let began = Instant::now();
        for ping in restart.pings.iter().cycle() {
            self.go_on()?;
            // Some releases exit with 0 after printing the error.
            if (self.host.run(ping)).is_ok_and(|it| it.contains("nid:") && !it.contains("errno")) {
                break;
            }
            if began.elapsed() > self.host.timeout.get() {
                bail!("no peer on {} answers the new driver", restart.net.name);
            }
            sleep(PAUSE);
        }
        Ok(())
    }
}
