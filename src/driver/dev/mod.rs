// SPDX-License-Identifier: GPL-2.0

//! One IP address, and the RDMA adapter that is behind it at present.

mod adapter;

pub(crate) use adapter::Adapter;

use crate::lnet;
use crate::os::netdev::Namespace;
use crate::os::{alloc, new_spinlock, pin_data, pin_init, Arc, Result, SpinLock};
use core::net::Ipv4Addr;
use core::sync::atomic::AtomicU32;

/// An IP address and its present adapter. Several nets can share one. None of its methods but `new`
/// sleeps.
#[pin_data]
pub(crate) struct Dev {
    pub(crate) namespace: Namespace,
    pub(crate) addr: Ipv4Addr,
    /// The MTU of the adapter's port when it was last queried, or 0. On RoCE it is no more than the
    /// address's network device allows.
    pub(crate) port_mtu: AtomicU32,
    #[pin]
    adapter: SpinLock<Option<Arc<Adapter>>>,
}

impl Dev {
    pub(crate) fn new(namespace: Namespace, addr: Ipv4Addr) -> Result<Arc<Self>> {
        alloc::shared(pin_init!(Self {
            namespace,
            addr,
            port_mtu: AtomicU32::new(0),
            adapter <- new_spinlock!(None, "ko2iblnd::adapter"),
        }))
    }

    /// The present adapter. There is none between a device's removal and its return.
    pub(crate) fn adapter(&self) -> Option<Arc<Adapter>> {
        self.adapter.lock().clone()
    }

    /// Whether it has an adapter that is being removed.
    pub(crate) fn is_being_removed(&self) -> bool {
        let adapter = self.adapter.lock();
        adapter
            .as_ref()
            .is_some_and(|adapter| adapter.pd.device().is_being_removed())
    }

    /// Returns the old adapter, since dropping it may sleep.
    pub(crate) fn replace_adapter(&self, new: Option<Arc<Adapter>>) -> Option<Arc<Adapter>> {
        core::mem::replace(&mut self.adapter.lock(), new)
    }

    pub(crate) fn device_priority(&self, gpu: u32) -> u32 {
        lnet::device_priority(
            self.adapter.lock().as_ref().map(|adapter| &adapter.pd.open),
            gpu,
        )
    }
}
