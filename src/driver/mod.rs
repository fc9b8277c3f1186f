// SPDX-License-Identifier: GPL-2.0

//! The driver proper: interfaces, peers, connections and the threads that serve them.
//!
//! Its modules import only those that follow them: `startup`, `threads`, `inspect`, `accept`,
//! `monitor`, `net`, `scheduler`, `dev`, `transfer`, `report`, `settings`.
//!
//! # Lock order
//!
//! 1. `Lnd::threads`, then `Address::binding`, then a `cm_id`'s handler lock, then `NetCpt::cqs`.
//!    These are mutexes.
//! 2. A shard of `Net::peers`, then `Peer::state`, then `Conn::state`, then a completion queue, a queue pair's
//!    `QpCompletions` and a shared receive queue.
//! 3. Every other lock is a leaf. Only that of a `RunQueue` is taken in interrupts.
//!
//! No spinlock is held while a message is given to LNet, and none while the last reference to
//! anything is dropped.

#![forbid(unsafe_code)]

mod accept;
mod dev;
mod inspect;
mod monitor;
mod net;
mod report;
mod scheduler;
mod settings;
mod startup;
mod threads;
mod transfer;

use crate::base::errno::Errno;
use crate::lnet::log::log;
use crate::lnet::{self, Msg, Ni, NiRequest, Outbound, Startup};
use crate::os::netdev::Notifier;
use crate::os::{self, alloc, debugfs, new_mutex, pin_data, pin_init, Arc, Mutex, Result};
use crate::proto::nid::Nid;
use crate::proto::tunables::{Key, Tunables};
use inspect::lctl;
use monitor::Monitor;
use net::{Conn, Net, Route, Rx, Shared};
use threads::Threads;

/// The driver, as LNet knows it.
#[pin_data]
pub(crate) struct Lnd {
    /// The threads, while there is an interface. Its lock also orders start-ups and shutdowns.
    #[pin]
    threads: Mutex<Option<Threads>>,
    monitor: Arc<Monitor>,
}

/// The driver and its hooks into the kernel, for as long as the module is loaded.
pub(crate) struct Loaded {
    _files: debugfs::Dir,
    _notifiers: [Notifier; 2],
    pub(crate) lnd: Arc<Lnd>,
}

impl Loaded {
    pub(crate) fn new() -> Result<Self> {
        settings::check_at_load()?;
        let shared = Shared::new()?;
        let notifiers = Notifier::links_and_addresses(shared.monitor.clone())?;
        let monitor = Monitor::new(shared)?;
        let lnd = alloc::shared(pin_init!(Lnd {
            threads <- new_mutex!(None, "ko2iblnd::threads"),
            monitor,
        }))?;
        let (version, commit) = inspect::build();
        os::print_info(format_args!("version {version} in Rust, commit {commit}"));
        Ok(Self {
            _files: inspect::publish(&lnd.monitor)?,
            _notifiers: notifiers,
            lnd,
        })
    }
}

impl Drop for Loaded {
    fn drop(&mut self) {
        self.lnd.monitor.ignore_removals();
        for (name, count) in inspect::resources(&self.lnd.monitor).filter(|(_, count)| *count != 0)
        {
            log!(Error, "BUG: {count} {name} are left at unload");
        }
    }
}

impl lnet::Driver for Lnd {
    type Net = Net;
    type Route = Route;
    type Rx = Rx;

    fn startup(
        this: &Arc<Self>,
        startup: &Startup<'_>,
        ni: Ni,
        request: NiRequest<'_>,
    ) -> Result<Arc<Net>> {
        startup::start(&this.monitor, &this.threads, startup, ni, request)
    }

    fn shutdown(&self, net: Arc<Net>) {
        startup::stop(&self.monitor, &self.threads, &net);
    }

    fn clean_up(&self) {
        let mut threads = self.threads.lock();
        if self.monitor.addresses().next().is_none() {
            *threads = None;
        }
        threads.iter_mut().for_each(Threads::stop_unused);
    }

    #[inline(always)]
    fn route(net: &Arc<Net>, target: Nid) -> Route {
        Route::new(net, target)
    }

    #[inline(always)]
    fn send(route: Route, outbound: Outbound<'_>) {
        route.send(outbound);
    }

    #[inline(always)]
    fn receive(rx: Rx, msg: Option<Msg>) {
        Conn::receive(rx, msg);
    }

    fn peer_at(net: &Net, index: u32) -> Result<(Nid, u32)> {
        lctl::peer_at(net, index)
    }

    fn conn_at(net: &Net, index: u32) -> Result<(Nid, u32)> {
        lctl::conn_at(net, index)
    }

    fn debug_peer(net: &Net, nid: Nid) -> Result<u32> {
        lctl::debug_peer(net, nid)
    }

    fn disconnect(net: &Net, nid: Nid) -> Result {
        let found = lctl::disconnect(net, nid);
        (found || nid == Nid::ANY)
            .then_some(())
            .ok_or(Errno::ENOENT)
    }

    fn delete_peer(net: &Net, nid: Nid) -> Result {
        lctl::delete_peer(net, nid)
            .then_some(())
            .ok_or(Errno::ENOENT)
    }

    fn device_priority(net: &Net, gpu: u32) -> u32 {
        net.dev.device_priority(gpu)
    }

    fn timeout() -> u32 {
        settings::timeout_seconds()
    }

    fn default_tunables(given: Tunables) -> Tunables {
        given.with_defaults(&settings::module_tunables())
    }

    fn set_tunable(tunables: &mut Tunables, key: Key, value: i64) -> Result {
        tunables.set(key, value).map_err(settings::log_bad_value)
    }
}
