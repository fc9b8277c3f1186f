// SPDX-License-Identifier: GPL-2.0

//! Our `ib_client`, through which the RDMA core reports devices being added and removed.

use super::attrs::attrs;
use super::{Device, DeviceWatcher, Resources};
use crate::base::errno::Errno;
use crate::bindings::{self as c, ffi::c_void};
use crate::os::alloc;
use crate::os::{
    check, new_spinlock, pin_data, pin_init, Arc, Fifo, Node, Opaque, Queue, Result, SpinLock,
    UserCount,
};
use crate::rdma::Plain;
use core::ptr::{self, NonNull};
use core::sync::atomic::{AtomicBool, AtomicPtr, Ordering};

#[pin_data]
struct Registry {
    #[pin]
    client: Opaque<c::ib_client>,
    #[pin]
    devices: SpinLock<Queue<Arc<Device>>>,
    watcher: Arc<dyn DeviceWatcher>,
}

/// The registry of the one [`Client`]; the core's callbacks carry no context.
static REGISTRY: AtomicPtr<Registry> = AtomicPtr::new(ptr::null_mut());

/// Our registration with the RDMA core. Dropping it waits until no adapter is open.
///
/// # Invariants
///
/// `client` is registered, and [`REGISTRY`] points to the registry.
pub(crate) struct Client(core::pin::Pin<crate::os::KBox<Registry>>);

// SAFETY: Only the RDMA core touches `client`, under its own locks.
unsafe impl Send for Client {}
// SAFETY: No `&self` method touches `client`, and the list of devices has a lock.
unsafe impl Sync for Client {}

impl Client {
    /// Registers the client. `watcher` is told whenever an adapter is added, reports an event or is
    /// being removed.
    pub(crate) fn register(watcher: Arc<dyn DeviceWatcher>) -> Result<Self> {
        let mut client = c::ib_client::zero();
        client.name = c"ko2iblnd".as_ptr().cast();
        client.add = Some(add);
        client.remove = Some(remove);
        let registry = alloc::pinned(pin_init!(Registry {
            client: Opaque::new(client),
            devices <- new_spinlock!(Queue::default(), "ko2iblnd::devices"),
            watcher,
        }))?;

        let pointer = ptr::from_ref::<Registry>(&registry).cast_mut();
        let claim =
            REGISTRY.compare_exchange(ptr::null_mut(), pointer, Ordering::SeqCst, Ordering::SeqCst);
        claim.map_err(|_| Errno::EINVAL)?;
        // SAFETY: The client is pinned until `drop` has unregistered it.
        let registered = check(unsafe { c::ib_register_client(registry.client.get()) });
        registered.inspect_err(|_| REGISTRY.store(ptr::null_mut(), Ordering::SeqCst))?;
        Ok(Self(registry))
    }

    /// Every adapter, one at a time, with no lock held in between.
    pub(crate) fn devices(&self) -> impl Iterator<Item = Arc<Device>> + '_ {
        (0..).map_while(|index| self.0.devices.lock().iter().nth(index).cloned())
    }

    pub(in crate::rdma) fn find(&self, raw: *mut c::ib_device) -> Option<Arc<Device>> {
        self.0
            .devices
            .lock()
            .iter()
            .find(|device| device.raw.as_ptr() == raw)
            .cloned()
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        // SAFETY: `register` registered the client. This calls `remove` for every adapter before it
        // returns.
        unsafe { c::ib_unregister_client(self.0.client.get()) };
        REGISTRY.store(ptr::null_mut(), Ordering::SeqCst);
    }
}

impl Registry {
    /// # Safety
    ///
    /// `raw` stays registered until [`remove`] has run for it.
    unsafe fn add(&self, raw: NonNull<c::ib_device>) -> Result {
        let mut events = c::ib_event_handler::zero();
        events.device = raw.as_ptr();
        events.handler = Some(event);
        let device: Arc<Device> = alloc::arc(Device {
            events: Opaque::new(events),
            raw,
            users: UserCount::new()?,
            watcher: self.watcher.clone(),
            failed: AtomicBool::new(false),
            // SAFETY: The caller guarantees that `raw` is registered, and so live.
            attrs: unsafe { attrs(raw.as_ptr()) },
            resources: Resources::default(),
        })?;
        let node = Node::with(|| device.clone())?;
        // SAFETY: The list keeps the handler in place until `remove` has unregistered it.
        unsafe { c::ib_register_event_handler(device.events.get()) };
        self.devices.lock().push(node);
        self.watcher.changed();
        Ok(())
    }
}

/// # Safety
///
/// Only for the RDMA core to call, as the registered client's `add`.
unsafe extern "C" fn add(raw: *mut c::ib_device) -> i32 {
    // SAFETY: `REGISTRY` points to a live registry from before the client is registered until after
    // it is unregistered, and the core calls this only in between.
    let registry = unsafe { &*REGISTRY.load(Ordering::SeqCst) };
    let added = NonNull::new(raw)
        .ok_or(Errno::ENODEV)
        // SAFETY: The core calls `remove` for every device whose `add` succeeded.
        .and_then(|raw| unsafe { registry.add(raw) });
    added.map_or_else(Errno::status, |()| 0)
}

/// # Safety
///
/// Only for the RDMA core to call, as the registered client's `remove`.
unsafe extern "C" fn remove(raw: *mut c::ib_device, _: *mut c_void) {
    // SAFETY: `REGISTRY` points to a live registry from before the client is registered until after
    // it is unregistered, and the core calls this only in between.
    let registry = unsafe { &*REGISTRY.load(Ordering::SeqCst) };
    let is_it = |device: &Arc<Device>| device.raw.as_ptr() == raw;
    let Some(device) = registry
        .devices
        .lock()
        .iter()
        .find(|device| is_it(device))
        .cloned()
    else {
        return;
    };
    device.users.close();
    registry.watcher.removing();
    device.users.drain();
    // SAFETY: `add` registered it. This waits for a running call.
    unsafe { c::ib_unregister_event_handler(device.events.get()) };
    registry.devices.lock().remove(is_it);
}

/// # Safety
///
/// Only for the RDMA core to call, with the `events` of a listed device.
unsafe extern "C" fn event(handler: *mut c::ib_event_handler, event: *mut c::ib_event) {
    // SAFETY: `handler` is the first field of a `Device`, which the registry's list keeps alive
    // while the handler is registered. The core passes a valid event.
    let (device, code) = unsafe { (&*handler.cast::<Device>(), (*event).event) };
    device.notice(code);
}
