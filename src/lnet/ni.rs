// SPDX-License-Identifier: GPL-2.0

//! One of LNet's network interfaces.

use super::cpt::Cpt;
use super::{tunables, ExportedRx};
use crate::base::errno::Errno;
use crate::base::interface::Name;
use crate::base::time::Instant;
use crate::bindings as c;
use crate::os::alloc::NumaNode;
use crate::os::netdev::Namespace;
use crate::os::{check, DmaDevice, Result, UserRef};
use crate::proto::nid::Nid;
use crate::proto::tunables::Tunables;
use crate::proto::wire::LNET_HEADER_SIZE;
use core::marker::PhantomData;
use core::net::Ipv4Addr;
use core::ptr::{self, NonNull};

/// The configuration that the administrator gave for a new interface.
pub(crate) struct NiRequest<'a> {
    pub(crate) namespace: Namespace,
    pub(crate) interface: Option<&'a [u8]>,
    /// The upper half of the NID.
    pub(crate) net: u32,
    pub(crate) addr: Option<Ipv4Addr>,
    /// The address does not fit a 64-bit NID.
    pub(crate) large_nid: bool,
    pub(crate) tunables: Tunables,
    /// Whether LND tunables were given. If not, only the common fields of `tunables` are valid.
    pub(crate) lnd_tunables_set: bool,
}

/// An interface that is starting, and so can still be changed.
///
/// # Invariants
///
/// LNet is in its start-up call for the interface, on this thread, for `'a`.
pub(crate) struct Startup<'a>(
    pub(super) NonNull<c::o2ib_ni>,
    pub(super) PhantomData<&'a ()>,
);

impl Startup<'_> {
    /// Stores the chosen address, interface name, NUMA node and tunables in the interface. Its CPU
    /// partitions are final only after this. May sleep.
    pub(crate) fn configure(
        &self,
        addr: Ipv4Addr,
        name: &Name,
        node: NumaNode,
        resolved: &Tunables,
    ) -> Result {
        let (name, resolved) = (name.terminated().as_ptr(), tunables::to_c(resolved));
        // SAFETY: LNet is in its start-up call for the interface, on this thread. The name ends in
        // a NUL, and both it and the tunables are copied.
        check(unsafe {
            c::o2ib_shim_ni_configure(self.0.as_ptr(), addr.into(), name, node.number(), &resolved)
        })
    }
}

/// An LNet network interface. LNet frees it only after this has been dropped.
///
/// # Invariants
///
/// Neither a failed start-up nor a shutdown returns while `_user` exists.
pub(crate) struct Ni {
    pub(super) raw: NonNull<c::o2ib_ni>,
    pub(super) _user: UserRef,
}

// SAFETY: The pointer belongs to no thread, and LNet locks its interfaces itself.
unsafe impl Send for Ni {}
// SAFETY: The `&self` methods only call the shim, and LNet locks its interfaces itself.
unsafe impl Sync for Ni {}

impl Ni {
    pub(super) fn raw(&self) -> *mut c::o2ib_ni {
        self.raw.as_ptr()
    }

    /// Whether LNet has finished starting it, and not begun to remove it. Any context.
    pub(crate) fn is_active(&self) -> bool {
        // SAFETY: The interface is live.
        unsafe { c::o2ib_shim_ni_active(self.raw()) }
    }

    /// The present value, which `lnetctl` can change. Any context.
    pub(crate) fn conns_per_peer(&self) -> u32 {
        // SAFETY: The interface is live.
        unsafe { c::o2ib_shim_ni_conns_per_peer(self.raw()) }
    }

    /// Any context.
    pub(crate) fn uses(&self, cpt: Cpt) -> bool {
        // SAFETY: The interface is live, and the partition exists.
        unsafe { c::o2ib_shim_ni_has_cpt(self.raw(), cpt.number()) }
    }

    /// The partition that LNet accounts for `nid` on. Takes LNet's net lock.
    pub(crate) fn cpt_of(&self, nid: Nid) -> u32 {
        // SAFETY: The interface is live.
        unsafe { c::o2ib_shim_cpt_of(self.raw(), nid.0) }
    }

    /// Steers traffic away from the interface, or back to it. May sleep.
    pub(crate) fn set_fatal(&self, fatal: bool) {
        // SAFETY: The interface is live.
        unsafe { c::o2ib_shim_ni_set_fatal(self.raw(), fatal) };
    }

    /// May sleep, and may call the driver.
    pub(crate) fn peer_down(&self, nid: Nid, last_alive: Instant) {
        // SAFETY: It has no preconditions.
        let now = unsafe { c::ktime_get_seconds() };
        // LNet ignores a report from the future, and its clock lags ours by up to a tick.
        let seconds = now.min(last_alive.since(Instant::PAST).as_secs() as i64);
        // SAFETY: The interface is live.
        unsafe { c::o2ib_shim_peer_down(self.raw(), nid.0, seconds) };
    }

    /// Gives LNet a message. `rx` comes back here on failure, and otherwise through
    /// [`super::Driver::receive`], perhaps before this returns. May sleep.
    #[inline(always)]
    pub(crate) fn parse<Rx: ExportedRx>(
        &self,
        header: &[u8; LNET_HEADER_SIZE],
        from: Nid,
        rdma: bool,
        rx: Rx,
    ) -> core::result::Result<(), (Rx, Errno)> {
        let rx = rx.into_foreign();
        let parsed =
            // SAFETY: The interface is live, and the header is copied.
            check(unsafe { c::o2ib_shim_parse(self.raw(), header.as_ptr(), from.0, rx, rdma) });
        // SAFETY: After a failure LNet has forgotten the pointer.
        parsed.map_err(|errno| (unsafe { Rx::from_foreign(rx) }, errno))
    }
}

/// How near `device` is to the GPU numbered `gpu`; lower is nearer. Any context.
pub(crate) fn device_priority(device: Option<&impl DmaDevice>, gpu: u32) -> u32 {
    // SAFETY: The device is live or null.
    unsafe { c::o2ib_shim_dev_prio(device.map_or(ptr::null_mut(), DmaDevice::as_ptr), gpu) }
}
