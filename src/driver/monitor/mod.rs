// SPDX-License-Identifier: GPL-2.0

//! The list of IP addresses in use, and of the nets on each.
//!
//! `listener.rs` keeps an address's listener and adapter, and `link.rs` its link state. Both change
//! them under the `Address::binding` mutex.

mod link;
mod listener;

use super::dev::Dev;
use super::net::{Net, Shared};
use super::transfer::Quota;
use crate::os::netdev::{Namespace, Watcher};
use crate::os::{
    alloc, new_mutex, new_spinlock, pin_data, pin_init, Arc, Broadcast, Fifo, Mutex, Node, Queue,
    Result, SpinLock, UserCount,
};
use crate::rdma::{Client, DeviceWatcher, Listener};
use core::net::Ipv4Addr;

/// Iterates over a short list, dropping its lock between members.
fn each<T>(list: &SpinLock<Queue<Arc<T>>>) -> impl Iterator<Item = Arc<T>> + '_ {
    (0..).map_while(|index| list.lock().iter().nth(index).cloned())
}

#[pin_data]
struct Addresses {
    #[pin]
    list: SpinLock<Queue<Arc<Address>>>,
    /// Counts the threads that are handling an adapter's removal. Each may hold a reference to an
    /// address, and through it to the [`Monitor`].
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
            // Search from the start each time, because the list may change while it is unlocked.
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

/// The root through which every adapter, address and net is found.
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

    /// Waits for threads that are handling an adapter's removal, and ignores later removals, so
    /// that none of them drops the last reference to the monitor. Call it once no address is left.
    /// Sleeps.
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
        // This keeps the type above out of its users' symbols, which the kernel limits to 512
        // bytes.
        core::iter::from_fn(move || nets.next())
    }

    /// Finds an address, or adds it with `quota`. The caller must exclude other start-ups and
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
    /// The adapter has had a fatal error, and its connections have been closed for that.
    failed: bool,
    /// Whether the adapter's port was active, and its MTU, at the last successful query.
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
}
