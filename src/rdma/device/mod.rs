// SPDX-License-Identifier: GPL-2.0

//! An RDMA device, the references that delay its removal, and counts of what we hold on it.

mod attrs;
mod client;

pub(crate) use attrs::DeviceAttrs;
pub(crate) use client::Client;

use super::Plain;
use crate::base::adapter::mtu_bytes;
use crate::base::text::Printable;
use crate::bindings as c;
use crate::os::netdev::Watcher;
use crate::os::{check, Arc, Gauge, Opaque, Result, UserCount, UserRef};
use core::ptr::NonNull;
use core::sync::atomic::{AtomicBool, Ordering};

/// Counts of the objects that we hold on an adapter.
#[derive(Default)]
pub(crate) struct Resources {
    pub(crate) protection_domains: Gauge,
    pub(crate) queue_pairs: Gauge,
    pub(crate) completion_queues: Gauge,
    pub(crate) shared_receive_queues: Gauge,
    pub(crate) regions: Gauge,
    /// Message buffers, and payload pages while they are mapped.
    pub(crate) pinned_bytes: Gauge,
}

impl Resources {
    pub(crate) fn list(&self) -> [(&'static str, usize); 6] {
        [
            ("protection_domains", self.protection_domains.get()),
            ("queue_pairs", self.queue_pairs.get()),
            ("completion_queues", self.completion_queues.get()),
            ("shared_receive_queues", self.shared_receive_queues.get()),
            ("regions", self.regions.get()),
            ("pinned_bytes", self.pinned_bytes.get()),
        ]
    }
}

/// The count of `rdma_cm_id`s. It is global because they need not be bound to any adapter.
pub(crate) static CM_IDS: Gauge = Gauge::new();

/// Is told when an adapter is added, reports an event, or is being removed.
pub(crate) trait DeviceWatcher: Watcher {
    /// Called once an adapter [`Device::is_being_removed`]. The caller may hold RTNL, and next
    /// waits for every [`DeviceRef`], so releasing those must not depend on any thread that takes
    /// RTNL. The exception is [`DeviceRef::port`] on that adapter: a driver that takes RTNL for it
    /// cannot hold RTNL here, or the core's own queries would deadlock. May sleep.
    fn removing(&self);
}

/// An adapter, which may since have been removed.
///
/// # Invariants
///
/// `raw` is a registered device while a [`UserRef`] from `users` exists.
#[repr(C)]
pub(crate) struct Device {
    /// The first field, so that a pointer to it is also a pointer to the `Device`.
    events: Opaque<c::ib_event_handler>,
    raw: NonNull<c::ib_device>,
    users: Arc<UserCount>,
    watcher: Arc<dyn DeviceWatcher>,
    failed: AtomicBool,
    pub(crate) attrs: DeviceAttrs,
    pub(crate) resources: Resources,
}

// SAFETY: Verbs may be called from any thread, and only the RDMA core touches `events`.
unsafe impl Send for Device {}
// SAFETY: Verbs may be called concurrently, only the RDMA core touches `events`, and the other
// fields are constant or have their own synchronisation.
unsafe impl Sync for Device {}

/// A reference to a registered adapter. The adapter's removal waits until this is dropped.
///
/// # Invariants
///
/// `_user` is counted in `device.users`.
pub(crate) struct DeviceRef {
    device: Arc<Device>,
    _user: UserRef,
}

impl Device {
    /// Gives `None` once removal has begun. Any context.
    pub(crate) fn open(this: &Arc<Self>) -> Option<DeviceRef> {
        Some(DeviceRef {
            _user: UserCount::enter(&this.users)?,
            device: this.clone(),
        })
    }

    /// Whether the adapter is being removed, and is waiting for our references to be dropped.
    pub(crate) fn is_being_removed(&self) -> bool {
        self.users.is_closed()
    }

    /// Whether it has reported a fatal error, and no port has become active since.
    pub(crate) fn has_failed(&self) -> bool {
        self.failed.load(Ordering::SeqCst)
    }

    /// Handles an asynchronous `enum ib_event_type`. Events can be lost or reordered, so a port's
    /// state is never inferred from them.
    pub(crate) fn notice(&self, event: u32) {
        match event {
            c::IB_EVENT_DEVICE_FATAL => self.failed.store(true, Ordering::SeqCst),
            c::IB_EVENT_PORT_ACTIVE => self.failed.store(false, Ordering::SeqCst),
            _ => {}
        }
        self.watcher.changed();
    }
}

impl DeviceRef {
    pub(crate) fn device(&self) -> &Arc<Device> {
        &self.device
    }

    pub(super) fn raw(&self) -> *mut c::ib_device {
        self.device.raw.as_ptr()
    }

    /// Calls `show` with the adapter's present name.
    pub(crate) fn name<R>(&self, show: impl FnOnce(Printable<'_>) -> R) -> R {
        // SAFETY: The device is registered, and its name is an array of 64 bytes. A rename can
        // tear the copy, which is harmless.
        let name = unsafe {
            c::o2ib_ib_name(self.raw())
                .cast::<[u8; 64]>()
                .read_volatile()
        };
        show(Printable(
            name.split(|byte| *byte == 0).next().unwrap_or_default(),
        ))
    }

    /// Whether a port, counted from 1, is active, and its MTU. May sleep.
    pub(crate) fn port(&self, number: u32) -> Result<(bool, u32)> {
        let mut attr = c::ib_port_attr::zero();
        // SAFETY: The device is registered, and the core checks the number.
        check(unsafe { c::ib_query_port(self.raw(), number as _, &mut attr) })?;
        Ok((attr.state == c::IB_PORT_ACTIVE, mtu_bytes(attr.active_mtu)))
    }

    /// The largest path MTU that fits a network device with `netdev_mtu`, if the port is a RoCE port.
    pub(crate) fn roce_mtu(&self, number: u32, netdev_mtu: u32) -> Option<u32> {
        // SAFETY: The device is registered, and the helper checks the number.
        let is_roce = unsafe { c::o2ib_ib_is_roce(self.raw(), number) };
        // SAFETY: The helper only does arithmetic.
        let code = unsafe { c::o2ib_iboe_get_mtu(netdev_mtu.try_into().ok()?) };
        is_roce.then(|| mtu_bytes(code))
    }
}

// SAFETY: A registered adapter keeps its parent device.
unsafe impl crate::os::DmaDevice for DeviceRef {
    fn as_ptr(&self) -> *mut c::device {
        // SAFETY: The device is registered.
        unsafe { c::o2ib_ib_dma_device(self.raw()) }
    }
}
