// SPDX-License-Identifier: GPL-2.0

//! The addresses in use: each one's listener and nets, kept right as links and devices change.
//!
//! Events only prompt a look at how things stand, so none can be missed or taken out of order.

use super::dev::{Adapter, Dev, Quota};
use super::net::{Net, Shared};
use super::settings;
use crate::base::errno::Errno;
use crate::base::interface::Interface;
use crate::lnet::log::log;
use crate::os::netdev::{Namespace, Watcher};
use crate::os::{alloc, new_mutex, new_spinlock, params, pin_data, pin_init};
use crate::os::{Arc, Broadcast, Fifo, Mutex, Node, Queue, Result, SpinLock, UserCount};
use crate::proto::reason::Reason;
use crate::rdma::{Client, DeviceWatcher, Listener, Location};
use core::net::{Ipv4Addr, SocketAddrV4};
use core::sync::atomic::Ordering::Relaxed;

/// Each member of a short list in turn, with the lock dropped in between.
fn each<T>(list: &SpinLock<Queue<Arc<T>>>) -> impl Iterator<Item = Arc<T>> + '_ {
    (0..).map_while(|index| list.lock().iter().nth(index).cloned())
}

#[pin_data]
struct Addresses {
    #[pin]
    list: SpinLock<Queue<Arc<Address>>>,
    /// Held by an adapter's remover while it has an address, and so the [`Monitor`].
    removers: Arc<UserCount>,
    changed: Arc<Broadcast>,
}

impl Watcher for Addresses {
    fn changed(&self) {
        self.changed.wake();
    }
}

impl DeviceWatcher for Addresses {
    fn removing(&self) {
        if let Some(_user) = UserCount::enter(&self.removers) {
            // From the start each time, because the list may shift meanwhile.
            let next = || {
                self.list
                    .lock()
                    .iter()
                    .find(|address| address.dev.is_being_removed())
                    .cloned()
            };
            while let Some(address) = next() {
                address.release_if_removed(&mut address.binding.lock());
            }
            self.changed.wake();
        }
    }
}

/// The way to every adapter, address and net.
pub(super) struct Monitor {
    pub(super) client: Client,
    addresses: Arc<Addresses>,
    pub(super) shared: Arc<Shared>,
}

impl Monitor {
    pub(super) fn new(shared: Arc<Shared>) -> Result<Arc<Self>> {
        let (removers, changed) = (UserCount::new()?, shared.monitor.clone());
        let addresses = alloc::shared(pin_init!(Addresses {
            list <- new_spinlock!(Queue::default(), "ko2iblnd::addresses"),
            removers,
            changed,
        }))?;
        alloc::arc(Self {
            client: Client::register(addresses.clone())?,
            addresses,
            shared,
        })
    }

    /// Makes sure that no remover of an adapter is left to drop this. For when no address is. Sleeps.
    pub(super) fn ignore_removals(&self) {
        self.addresses.removers.drain();
    }

    pub(super) fn addresses(&self) -> impl Iterator<Item = Arc<Address>> + '_ {
        each(&self.addresses.list)
    }

    pub(super) fn nets(&self) -> impl Iterator<Item = Arc<Net>> + '_ {
        let mut nets = self
            .addresses()
            .flat_map(|address| (0..).map_while(move |index| address.net_at(index)));
        // This keeps the type above out of its users' symbols, which the kernel limits to 512 bytes.
        core::iter::from_fn(move || nets.next())
    }

    /// Finds an address, or lists it with `quota`. The caller excludes other start-ups and
    /// shutdowns.
    pub(super) fn address(
        this: &Arc<Self>,
        namespace: &Namespace,
        addr: Ipv4Addr,
        quota: Quota,
    ) -> Result<Arc<Address>> {
        let is_it =
            |other: &Arc<Address>| other.dev.addr == addr && other.dev.namespace == *namespace;
        if let Some(address) = this.addresses().find(is_it) {
            return Ok(address);
        }
        let address = Address::new(this, Dev::new(namespace.clone(), addr)?, quota)?;
        let node = Node::with(|| address.clone())?;
        this.addresses.list.lock().push(node);
        Ok(address)
    }

    pub(super) fn forget_if_unused(&self, address: &Arc<Address>) {
        if address.close_if_unused() {
            self.addresses
                .list
                .lock()
                .remove(|other| Arc::ptr_eq(other, address));
        }
    }
}

#[derive(Default)]
struct Binding {
    listener: Option<Listener<Address>>,
    /// The adapter's fatal error has been acted on.
    failed: bool,
    /// Whether the adapter's port was active, and its MTU, when it last answered.
    port: (bool, u32),
    /// The last net has gone.
    closed: bool,
}

/// One IP address in one namespace, and the nets that share it.
#[pin_data]
pub(super) struct Address {
    pub(super) dev: Arc<Dev>,
    quota: Quota,
    /// Held while the listener, the adapter or the nets' link state change.
    #[pin]
    binding: Mutex<Binding>,
    #[pin]
    nets: SpinLock<Queue<Arc<Net>>>,
    pub(super) monitor: Arc<Monitor>,
}

impl Address {
    fn new(monitor: &Arc<Monitor>, dev: Arc<Dev>, quota: Quota) -> Result<Arc<Self>> {
        alloc::shared(pin_init!(Self {
            dev,
            quota,
            binding <- new_mutex!(Binding::default(), "ko2iblnd::binding"),
            nets <- new_spinlock!(Queue::default(), "ko2iblnd::nets"),
            monitor: monitor.clone(),
        }))
    }

    pub(super) fn nets(&self) -> impl Iterator<Item = Arc<Net>> + '_ {
        each(&self.nets)
    }

    fn net_at(&self, index: usize) -> Option<Arc<Net>> {
        self.nets.lock().iter().nth(index).cloned()
    }

    pub(super) fn add(&self, net: Node<Arc<Net>>) {
        let _binding = self.binding.lock();
        self.nets.lock().push(net);
    }

    pub(super) fn remove(&self, net: &Arc<Net>) {
        let _binding = self.binding.lock();
        self.nets.lock().remove(|other| Arc::ptr_eq(other, net));
    }

    /// Lets go of the listener and the adapter for good if no net is left, and says so.
    fn close_if_unused(&self) -> bool {
        let mut binding = self.binding.lock();
        binding.closed = self.nets.lock().is_empty();
        if binding.closed {
            self.detach(&mut binding);
        }
        binding.closed
    }

    /// Makes sure that there is a listener, and gives its adapter. Sleeps.
    pub(super) fn listen(this: &Arc<Self>) -> Result<Arc<Adapter>> {
        Self::attach(this, &mut this.binding.lock())?;
        this.dev.adapter().ok_or(Errno::ENODEV)
    }

    fn bind(this: &Arc<Self>, port: u16) -> Result<(Listener<Self>, Location)> {
        Listener::bind(
            &this.monitor.client,
            &this.dev.namespace,
            SocketAddrV4::new(this.dev.addr, port),
            this,
        )
    }

    fn is_at(&self, location: &Location) -> bool {
        self.dev.adapter().is_some_and(|adapter| {
            Arc::ptr_eq(adapter.pd.open.device(), &location.device) && adapter.port == location.port
        })
    }

    fn attach(this: &Arc<Self>, binding: &mut Binding) -> Result {
        if binding.listener.is_some() {
            return Ok(());
        }
        let (mut listener, location) = Self::bind(this, settings::service())?;
        if !this.is_at(&location) {
            this.detach(binding);
            let adapter = Adapter::open(&location, this.quota)?;
            this.dev.replace_adapter(Some(adapter));
            // Its remover may have looked just too soon.
            if this.release_if_removed(binding) {
                return Err(Errno::ENODEV);
            }
        }
        listener.listen()?;
        binding.listener = Some(listener);
        Ok(())
    }

    fn detach(&self, binding: &mut Binding) {
        (binding.listener, binding.port) = (None, (false, 0));
        let adapter = self.dev.replace_adapter(None);
        self.close_connections();
        drop(adapter);
    }

    fn close_connections(&self) {
        for net in self.nets() {
            net.conns
                .iter()
                .for_each(|conn| conn.close(Reason::DeviceGone));
        }
    }

    /// Lets go of an adapter that is being removed, and says so. Nothing takes RTNL with `binding`
    /// locked, since the remover may hold it.
    fn release_if_removed(&self, binding: &mut Binding) -> bool {
        if !self.dev.is_being_removed() {
            return false;
        }
        // LNet announces the change to its peers. Were that to leave on a connection that is about
        // to close, LNet would hold its configuration lock until the answer timed out.
        let adapter = self.dev.replace_adapter(None);
        self.close_connections();
        self.nets()
            .for_each(|net| net.set_link(Err("its RDMA device is being removed")));
        self.detach(binding);
        drop(adapter);
        true
    }

    /// Whether the address may move to another adapter while its listener lives.
    fn may_move(interface: &Interface) -> bool {
        params::dev_failover() > 1 || (params::dev_failover() == 1 && interface.bond)
    }

    /// Brings the listener, the adapter and the nets' link state up to date. Says whether it should
    /// be called again soon, because there is no listener or the port did not answer. Sleeps, and takes RTNL.
    pub(super) fn refresh(this: &Arc<Self>) -> bool {
        let mut interface = None;
        this.dev.namespace.interfaces(|candidate| {
            if candidate.addr == Some(this.dev.addr)
                && !interface.is_some_and(|best: Interface| best.running)
            {
                interface = Some(candidate);
            }
        });

        let mut binding = this.binding.lock();
        if binding.closed {
            return false;
        }
        if this
            .dev
            .adapter()
            .is_some_and(|adapter| adapter.pd.is_sealed())
        {
            this.detach(&mut binding);
        }
        match &interface {
            // It may come back on another network device, which this listener would not hear.
            None => binding.listener = None,
            Some(interface) => {
                if Self::may_move(interface)
                    && Self::bind(this, 0).is_ok_and(|(_, location)| !this.is_at(&location))
                {
                    log!(
                        Warning,
                        "{}: the address has moved to another RDMA port",
                        this.dev.addr
                    );
                    this.detach(&mut binding);
                }
                // A failure shows in the link state, and is tried again.
                let _ = Self::attach(this, &mut binding);
            }
        }

        drop(binding);

        // Some adapters take RTNL to answer.
        let ask = |adapter: Arc<Adapter>| adapter.pd.open.port(adapter.port);
        let answer = this.dev.adapter().map(ask);

        let mut binding = this.binding.lock();
        // A query can fail for want of memory, and then says nothing about the port.
        if let Some(Ok(port)) = answer {
            binding.port = port;
        }
        let (active, mtu) = binding.port;
        this.dev.port_mtu.store(mtu, Relaxed);
        let adapter = this.dev.adapter();
        let failed = adapter
            .as_ref()
            .is_some_and(|adapter| adapter.device().has_failed());
        let link = match (interface, adapter) {
            (None, _) => Err("its address is gone"),
            (Some(interface), _) if !interface.enabled => Err("its interface is down"),
            (Some(interface), _) if !interface.running => Err("its interface has no carrier"),
            (_, None) => Err("it has no RDMA device"),
            _ if failed => Err("its RDMA device has failed"),
            _ if !active => Err("its RDMA port is down"),
            _ if binding.listener.is_none() => Err("it cannot listen"),
            _ => Ok(()),
        };
        this.nets().for_each(|net| net.set_link(link));
        if !core::mem::replace(&mut binding.failed, failed) && failed {
            this.close_connections();
        }
        (interface.is_some() && binding.listener.is_none()) || matches!(answer, Some(Err(_)))
    }

    #[cfg(o2ib_faults)]
    pub(super) fn inject(&self, code: u32) {
        self.binding
            .lock()
            .listener
            .as_ref()
            .inspect(|listener| listener.inject(code));
    }
}
