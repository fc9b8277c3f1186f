// SPDX-License-Identifier: GPL-2.0

//! Starting and stopping a net.

use super::monitor::{Address, Monitor};
use super::net::Net;
use super::settings;
use super::threads::Threads;
use crate::base::errno::Errno;
use crate::base::interface::{Missing, Name, Search};
use crate::base::text::Printable;
use crate::driver::transfer::Quota;
use crate::lnet::log::log;
use crate::lnet::{Ni, NiRequest, Startup};
use crate::os::{params, Arc, Mutex, Node, Result, PAGE_SIZE};
use crate::proto::nid::Nid;
use crate::proto::tunables::{self, BadValue, Tunables};
use crate::proto::wire::MAX_PAYLOAD;
use core::fmt;
use core::net::Ipv4Addr;

/// Why a net cannot start.
enum StartupError {
    LargeNid,
    Value(BadValue),
    PersistentPeer(Printable<'static>),
    Missing(Missing),
    Listen(Ipv4Addr, Errno),
    WeakAdapter,
    Exists(Nid),
    Failed(Errno),
}

impl From<Errno> for StartupError {
    fn from(errno: Errno) -> Self {
        Self::Failed(errno)
    }
}

impl fmt::Display for StartupError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let port = settings::service();
        match self {
            Self::LargeNid => {
                f.write_str("the o2ib protocol cannot carry an IPv6 NID; use an IPv4 address")
            }
            Self::Value(bad) => bad.fmt(f),
            Self::PersistentPeer(word) => write!(
                f,
                "invalid persistent_peers entry '{word}': expected NIDs such as 192.0.2.1@o2ib"
            ),
            Self::Missing(missing) => missing.fmt(f),
            Self::Listen(addr, Errno::ENODEV) => {
                write!(f, "no RDMA device has the address {addr}; see 'rdma link'")
            }
            Self::Listen(addr, Errno::EADDRINUSE) => write!(
                f,
                "port {port} is in use on {addr}; see the service parameter"
            ),
            Self::Listen(addr, errno) => write!(f, "cannot listen on {addr}:{port} ({errno})"),
            Self::WeakAdapter => {
                f.write_str("the RDMA device lacks gather lists or fast registration of 1 MiB")
            }
            Self::Exists(nid) => write!(f, "{nid} is already up"),
            Self::Failed(errno) => write!(f, "out of resources ({errno})"),
        }
    }
}

/// The interface, NID and tunables that a start-up request resolves to.
struct Plan {
    name: Name,
    nid: Nid,
    tunables: Tunables,
}

fn plan(
    request: &NiRequest<'_>,
    interface: Option<&[u8]>,
) -> core::result::Result<Plan, StartupError> {
    if request.large_nid {
        return Err(StartupError::LargeNid);
    }
    let module = settings::module_tunables();
    let given = if request.lnd_tunables_set {
        request.tunables
    } else {
        request.tunables.with_defaults(&module)
    };
    let tunables = given.resolve(&module).map_err(StartupError::Value)?;
    tunables::check_mtu(params::ib_mtu()).map_err(StartupError::Value)?;
    if let Some(word) = settings::persistent_peers().find_map(|word| word.err()) {
        return Err(StartupError::PersistentPeer(word));
    }

    let name =
        interface.map(|name| Name::new(name).ok_or(StartupError::Missing(Missing::Interface)));
    let mut search = Search::new(name.transpose()?, request.addr);
    request
        .namespace
        .interfaces(|candidate| search.consider(candidate));
    let (interface, addr) = search.finish().map_err(StartupError::Missing)?;
    Ok(Plan {
        name: interface.name,
        nid: Nid::new(request.net, addr),
        tunables,
    })
}

/// Starts a net. Every failure is returned as `ENETDOWN`, and the log says why.
pub(super) fn start(
    monitor: &Arc<Monitor>,
    threads: &Mutex<Option<Threads>>,
    startup: &Startup<'_>,
    ni: Ni,
    request: NiRequest<'_>,
) -> Result<Arc<Net>> {
    let unnamed = request.addr.is_none() && !request.large_nid;
    let interface = request.interface.or(unnamed.then(params::ipif_name));
    let started = plan(&request, interface).and_then(|plan| {
        let mut threads = threads.lock();
        // LNet notices a duplicate only once its driver has started it, and then frees it twice.
        if monitor.nets().any(|net| net.local.nid == plan.nid) {
            return Err(StartupError::Exists(plan.nid));
        }
        let quota = Quota {
            transfers: plan.tunables.ntx.into(),
            regions: plan.tunables.fmr_pool_size.min(u16::MAX.into()) as usize,
        };
        let address = Monitor::address(monitor, &request.namespace, plan.nid.addr(), quota)?;
        let net = open(&address, &mut threads, startup, ni, &plan)
            .inspect_err(|_| monitor.forget_if_unused(&address))?;
        Ok((address, net))
    });
    let (address, net) = started.map_err(|error| {
        let interface = Printable(interface.unwrap_or(b"that address"));
        log!(
            Error,
            "cannot start o2ib{} on {interface}: {error}",
            request.net as u16
        );
        Errno::ENETDOWN
    })?;

    Address::refresh(&address);
    // Have the link thread refresh again: it may have handled a newer change before the refresh
    // above applied its older result.
    monitor.shared.monitor.wake();
    if let Err(errno) = net.keep_persistent_peers() {
        log!(
            Error,
            "{}: cannot keep persistent_peers ({errno})",
            net.local.nid
        );
        stop(monitor, threads, &net);
        return Err(Errno::ENETDOWN);
    }
    Ok(net)
}

fn open(
    address: &Arc<Address>,
    threads: &mut Option<Threads>,
    startup: &Startup<'_>,
    ni: Ni,
    plan: &Plan,
) -> core::result::Result<Arc<Net>, StartupError> {
    let Plan {
        name,
        nid,
        tunables,
    } = plan;
    let adapter =
        Address::listen(address).map_err(|errno| StartupError::Listen(address.dev.addr, errno))?;
    let attrs = &adapter.device().attrs;
    let largest_sink = (attrs.max_region_pages as usize).saturating_mul(PAGE_SIZE);
    if !attrs.fast_registration || largest_sink < MAX_PAYLOAD as usize || attrs.limits.max_sge < 2 {
        return Err(StartupError::WeakAdapter);
    }
    startup.configure(address.dev.addr, name, attrs.node, tunables)?;

    let threads = match threads {
        Some(threads) => threads,
        None => threads.insert(Threads::new(&address.monitor)?),
    };
    let workers = threads.workers(address, &ni)?;
    let net = Net::new(
        &address.monitor.shared,
        &address.dev,
        ni,
        *nid,
        *name,
        *tunables,
        workers,
    )?;
    address.add(Node::with(|| net.clone())?);

    let depth = net.max_depth(Some(&adapter));
    if depth < tunables.depth() {
        log!(
            Warning,
            "{nid}: queue depth reduced from {} to {depth} to fit the RDMA device",
            tunables.depth()
        );
    }
    Ok(net)
}

/// Removes the net from its address, and begins to close its connections. The caller waits for the
/// last reference to the net to be dropped.
pub(super) fn stop(monitor: &Monitor, threads: &Mutex<Option<Threads>>, net: &Arc<Net>) {
    let threads = threads.lock();
    let is_its = |address: &Arc<Address>| Arc::ptr_eq(&address.dev, &net.dev);
    if let Some(address) = monitor.addresses().find(is_its) {
        address.remove(net);
        monitor.forget_if_unused(&address);
    }
    drop(threads);
    net.close();
}
