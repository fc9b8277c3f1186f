// SPDX-License-Identifier: GPL-2.0

//! Network namespaces, their IPv4 interfaces, and notifiers for changes to them.

use super::{alloc, check, fault, Arc, KBox, Result};
use crate::base::interface::{Interface, Name};
use crate::bindings::{self as c, ffi::c_void};
use core::ffi::CStr;
use core::ptr::NonNull;

/// # Invariants
///
/// We hold a reference to the namespace.
#[derive(PartialEq, Eq)]
pub(crate) struct Namespace(NonNull<c::net>);

// SAFETY: The reference belongs to no thread.
unsafe impl Send for Namespace {}
// SAFETY: All that we do with it has its own locking.
unsafe impl Sync for Namespace {}

impl Namespace {
    /// # Safety
    ///
    /// The caller holds a reference to `net`.
    pub(crate) unsafe fn get(net: NonNull<c::net>) -> Self {
        // SAFETY: The caller holds a reference to `net`, so it is live.
        unsafe { c::o2ib_get_net(net.as_ptr()) };
        Self(net)
    }

    pub(crate) fn as_ptr(&self) -> *mut c::net {
        self.0.as_ptr()
    }

    /// Visits each IPv4 address, and each device that has none. Sleeps, and holds RTNL.
    pub(crate) fn interfaces(&self, mut visit: impl FnMut(Interface)) {
        // SAFETY: The call only requires a context that may sleep, as this function does.
        unsafe { c::rtnl_lock() };
        // SAFETY: We hold a reference to the namespace, and RTNL keeps its list of devices from
        // changing.
        let mut device = unsafe { c::o2ib_first_net_device(self.as_ptr()) };
        while !device.is_null() {
            // SAFETY: RTNL keeps the device registered.
            unsafe { describe(device, &mut visit) };
            // SAFETY: We hold RTNL, so `device` is still on the namespace's list.
            device = unsafe { c::o2ib_next_net_device(device) };
        }
        // SAFETY: This thread took RTNL above.
        unsafe { c::rtnl_unlock() };
    }
}

/// # Safety
///
/// The caller holds RTNL, and `device` is registered.
unsafe fn describe(device: *mut c::net_device, visit: &mut impl FnMut(Interface)) {
    // SAFETY: The caller holds RTNL, and `device` is registered. These calls only read it.
    let (enabled, running, bond, mtu, mut address) = unsafe {
        (
            c::o2ib_netif_running(device),
            c::o2ib_netif_oper_up(device) && c::o2ib_netif_carrier_ok(device),
            c::o2ib_netif_is_bond_master(device),
            c::o2ib_netdev_mtu(device),
            c::o2ib_first_ifaddr(device),
        )
    };
    let mut emit = |name: *const u8, addr| {
        // SAFETY: Names and labels are C strings that change only under RTNL.
        if let Some(name) = Name::new(unsafe { CStr::from_ptr(name.cast()) }.to_bytes()) {
            visit(Interface {
                name,
                addr,
                enabled,
                running,
                bond,
                mtu,
            });
        }
    };
    if address.is_null() {
        // SAFETY: The caller holds RTNL, and `device` is registered.
        emit(unsafe { c::o2ib_netdev_name(device) }, None);
    }
    while !address.is_null() {
        // SAFETY: The caller holds RTNL, which keeps the device's list of addresses from changing.
        let (label, local, next) = unsafe {
            (
                c::o2ib_ifaddr_label(address),
                c::o2ib_ifaddr_local(address),
                c::o2ib_next_ifaddr(address),
            )
        };
        emit(label, Some(local.into()));
        address = next;
    }
}

impl Clone for Namespace {
    fn clone(&self) -> Self {
        // SAFETY: `self` holds a reference to the namespace.
        unsafe { Self::get(self.0) }
    }
}

impl Drop for Namespace {
    fn drop(&mut self) {
        // SAFETY: `self` holds a reference to the namespace, which this releases.
        unsafe { c::o2ib_put_net(self.as_ptr()) };
    }
}

/// Is told that a link, an address or an adapter may have changed. It must query the new state
/// itself, later.
pub(crate) trait Watcher: Send + Sync + 'static {
    /// Called in any context.
    fn changed(&self);
}

#[repr(C)]
struct NotifierBlock {
    /// The first field, so that a pointer to it is also a pointer to the `NotifierBlock`.
    block: c::notifier_block,
    watcher: Arc<dyn Watcher>,
}

type Chain = unsafe extern "C" fn(*mut c::notifier_block) -> i32;

/// A registration on a notifier chain. Dropping it waits for a running call.
///
/// # Invariants
///
/// `notifier` is a box that we own, and is registered on the chain that `unregister` removes it
/// from.
pub(crate) struct Notifier {
    notifier: *mut NotifierBlock,
    unregister: Chain,
}

// SAFETY: Any thread may unregister, and the watcher is `Send`.
unsafe impl Send for Notifier {}
// SAFETY: It has no `&self` methods.
unsafe impl Sync for Notifier {}

impl Notifier {
    /// Watches every namespace's devices and their IPv4 addresses. Sleeps, and takes RTNL.
    pub(crate) fn links_and_addresses(watcher: Arc<dyn Watcher>) -> Result<[Self; 2]> {
        Ok([
            Self::new(
                watcher.clone(),
                c::register_netdevice_notifier,
                c::unregister_netdevice_notifier,
            )?,
            Self::new(
                watcher,
                c::register_inetaddr_notifier,
                c::unregister_inetaddr_notifier,
            )?,
        ])
    }

    fn new(watcher: Arc<dyn Watcher>, register: Chain, unregister: Chain) -> Result<Self> {
        /// # Safety
        ///
        /// `block` is that of a registered [`NotifierBlock`].
        unsafe extern "C" fn call(block: *mut c::notifier_block, _: usize, _: *mut c_void) -> i32 {
            // SAFETY: `block` is the first field of a registered, and so live, `NotifierBlock`. The
            // chain writes only that field.
            unsafe { &(*block.cast::<NotifierBlock>()).watcher }.changed();
            c::NOTIFY_DONE as i32
        }

        fault::point()?;
        let block = c::notifier_block {
            notifier_call: Some(call),
            ..Default::default()
        };
        let notifier = KBox::into_raw(alloc::boxed(NotifierBlock { block, watcher })?);
        // SAFETY: The box begins with a `notifier_block`, and stays in place until `drop` has
        // unregistered it.
        if let Err(errno) = check(unsafe { register(notifier.cast()) }) {
            // SAFETY: It is our box, and was not registered.
            drop(unsafe { KBox::from_raw(notifier) });
            return Err(errno);
        }
        Ok(Self {
            notifier,
            unregister,
        })
    }
}

impl Drop for Notifier {
    fn drop(&mut self) {
        // SAFETY: `new` registered the block on the chain that `unregister` belongs to.
        unsafe { (self.unregister)(self.notifier.cast()) };
        // SAFETY: It is our box, and no call is running.
        drop(unsafe { KBox::from_raw(self.notifier) });
    }
}
