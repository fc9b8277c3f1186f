// SPDX-License-Identifier: GPL-2.0

//! The connection manager's identifier for one connection.

use super::{DeviceRef, Plain, CM_IDS};
use crate::base::cm::{CmEvent, Event, Rejection};
use crate::base::errno::Errno;
use crate::base::time::Duration;
use crate::bindings::{self as c, ffi::c_void};
use crate::os::netdev::Namespace;
use crate::os::{alloc, check, check_ptr, fault, reclaim, Arc, Counted, Result};
use core::marker::PhantomData;
use core::mem::ManuallyDrop;
use core::net::SocketAddrV4;
use core::ptr::{self, NonNull};

/// Hears a connection's events, one at a time, in thread context.
pub(crate) trait Handler: Send + Sync + Sized + 'static {
    /// Must not drop the last reference to the identifier, whose destruction waits for this.
    fn event(this: &Arc<Self>, id: &Locked<'_>, cm_event: CmEvent<'_>);
}

/// # Safety
///
/// The arguments are those of a handler call that lasts for `'a`.
pub(super) unsafe fn read_event<'a>(
    id: *mut c::rdma_cm_id,
    event: *const c::rdma_cm_event,
) -> CmEvent<'a> {
    // SAFETY: By the contract. A connected identifier's events use `conn`, or leave it zero.
    let (event, conn, device) = unsafe { (&*event, &(*event).param.conn, (*id).device) };
    let data = match conn.private_data.cast::<u8>() {
        data if data.is_null() => &[][..],
        // SAFETY: The core keeps that many bytes there for the call.
        data => unsafe { core::slice::from_raw_parts(data, conn.private_data_len.into()) },
    };
    // SAFETY: An identifier keeps its device registered.
    let iwarp = !device.is_null() && unsafe { c::o2ib_ib_is_iwarp(device) };
    // iWARP gives an error number where the others give a reason.
    let rejection = match event.status as u32 {
        _ if iwarp && data.is_empty() => Rejection::NoListener,
        _ if iwarp => Rejection::Consumer,
        c::IB_CM_REJ_INVALID_SERVICE_ID => Rejection::NoListener,
        c::IB_CM_REJ_STALE_CONN => Rejection::StaleConnection,
        c::IB_CM_REJ_CONSUMER_DEFINED => Rejection::Consumer,
        _ => Rejection::Other,
    };
    CmEvent {
        event: Event::from_code(event.event),
        status: event.status,
        data,
        rejection,
    }
}

pub(super) fn socket_address(address: SocketAddrV4) -> c::sockaddr_in {
    let mut raw = c::sockaddr_in::zero();
    raw.sin_family = c::AF_INET as u16;
    raw.sin_port = address.port().to_be();
    raw.sin_addr.s_addr = u32::from(*address.ip()).to_be();
    raw
}

fn millis(duration: Duration) -> usize {
    (duration.0 / 1_000_000) as usize
}

/// # Safety
///
/// Only for the core to call, for an identifier whose context is a `CmId<H>`'s reference.
pub(super) unsafe extern "C" fn dispatch<H: Handler>(
    id: *mut c::rdma_cm_id,
    event: *mut c::rdma_cm_event,
) -> i32 {
    // SAFETY: The reference is released only after the identifier is destroyed.
    let handler = ManuallyDrop::new(unsafe { Arc::from_raw((*id).context.cast::<H>()) });
    // SAFETY: This is a handler call, so the core holds the handler's lock.
    let (locked, cm_event) = unsafe { (Locked::new(id), read_event(id, event)) };
    reclaim::without_io(|| H::event(&handler, &locked, cm_event));
    // Anything else would have the core destroy an identifier that has an owner.
    0
}

/// Dropping it sleeps until any running handler has returned.
///
/// # Invariants
///
/// We own `raw`, whose handler is `dispatch::<H>` and whose context is a reference to an `H`.
pub(crate) struct CmId<H: Handler> {
    raw: NonNull<c::rdma_cm_id>,
    _counted: Counted,
    _handler: PhantomData<Arc<H>>,
}

// SAFETY: Any thread may use and destroy an identifier.
unsafe impl<H: Handler> Send for CmId<H> {}
// SAFETY: The `&self` methods take the handler's lock, or rely on the core's own locks.
unsafe impl<H: Handler> Sync for CmId<H> {}

impl<H: Handler> CmId<H> {
    /// May sleep.
    pub(crate) fn new(namespace: &Namespace, handler: &Arc<H>) -> Result<Arc<Self>> {
        let room = alloc::arc_for()?;
        fault::point()?;
        // SAFETY: The namespace is live. An idle identifier has no events, so needs no context.
        let raw = check_ptr(unsafe {
            c::o2ib_rdma_create_id(namespace.as_ptr(), None, ptr::null_mut())
        })?;
        // SAFETY: It is ours, and idle.
        Ok(room.write(unsafe { Self::adopt(raw, handler) }).into())
    }

    /// # Safety
    ///
    /// The caller owns `raw`, and no other thread can be delivering an event to it.
    pub(super) unsafe fn adopt(raw: NonNull<c::rdma_cm_id>, handler: &Arc<H>) -> Self {
        // SAFETY: By the contract.
        unsafe {
            (*raw.as_ptr()).context = handler.clone().into_raw().cast::<c_void>().cast_mut();
            (*raw.as_ptr()).event_handler = Some(dispatch::<H>);
        }
        Self {
            raw,
            _counted: CM_IDS.count(),
            _handler: PhantomData,
        }
    }

    pub(super) fn raw(&self) -> *mut c::rdma_cm_id {
        self.raw.as_ptr()
    }

    /// Waits out any running handler, and holds off others during `work`. Sleeps.
    pub(crate) fn locked<R>(&self, work: impl FnOnce(&Locked<'_>) -> R) -> R {
        // SAFETY: We own the identifier.
        unsafe { c::rdma_lock_handler(self.raw()) };
        // SAFETY: We hold the lock until `work` has returned.
        let result = work(&unsafe { Locked::new(self.raw()) });
        // SAFETY: We took it above.
        unsafe { c::rdma_unlock_handler(self.raw()) };
        result
    }

    /// Tells the core that data has overtaken the last packet of the handshake.
    ///
    /// Does not sleep, but is not for interrupts: under the lock that it takes, the core takes
    /// others that leave them enabled.
    ///
    /// Says whether the core now counts the handshake as complete. Its event may be yet to come.
    pub(crate) fn notify_established(&self) -> bool {
        // SAFETY: We own the identifier. The core ignores this in any other state.
        let status = unsafe { c::rdma_notify(self.raw(), c::IB_EVENT_COMM_EST) };
        matches!(check(status), Ok(()) | Err(Errno::EISCONN))
    }

    /// Delivers an event that did not happen.
    #[cfg(o2ib_faults)]
    pub(crate) fn inject(&self, code: u32) {
        let mut event = c::rdma_cm_event::zero();
        event.event = code;
        // SAFETY: By the invariant, and we hold the handler's lock as the core would.
        self.locked(|_| unsafe { dispatch::<H>(self.raw(), &mut event) });
    }
}

impl<H: Handler> Drop for CmId<H> {
    fn drop(&mut self) {
        // SAFETY: We own the identifier, and only `adopt` writes this.
        let context = unsafe { (*self.raw()).context };
        // SAFETY: We own it, and a queue pair would hold a reference to us.
        unsafe { c::rdma_destroy_id(self.raw()) };
        // SAFETY: By the invariant, and no handler is left to use it.
        drop(unsafe { Arc::from_raw(context.cast::<H>()) });
    }
}

/// An identifier whose handler's lock is held. Its methods may sleep.
///
/// # Invariants
///
/// The identifier is live, and this thread holds that lock, for `'a`.
pub(crate) struct Locked<'a>(*mut c::rdma_cm_id, PhantomData<&'a ()>);

impl Locked<'_> {
    /// # Safety
    ///
    /// The invariant holds.
    pub(super) unsafe fn new(raw: *mut c::rdma_cm_id) -> Self {
        Self(raw, PhantomData)
    }

    pub(super) fn raw(&self) -> *mut c::rdma_cm_id {
        self.0
    }

    pub(crate) fn is_on(&self, open: &DeviceRef) -> bool {
        // SAFETY: By the invariant.
        unsafe { (*self.0).device == open.raw() }
    }

    /// Lets the source port be shared with our other connections.
    pub(crate) fn reuse_address(&self) -> Result {
        // SAFETY: By the invariant.
        check(unsafe { c::rdma_set_reuseaddr(self.0, 1) })
    }

    pub(crate) fn set_service_type(&self, tos: u8) {
        // SAFETY: By the invariant.
        unsafe { c::rdma_set_service_type(self.0, tos.into()) };
    }

    pub(crate) fn resolve_address(
        &self,
        from: SocketAddrV4,
        to: SocketAddrV4,
        limit: Duration,
    ) -> Result {
        let (mut from, to) = (socket_address(from), socket_address(to));
        fault::point()?;
        // SAFETY: By the invariant. The addresses are copied.
        check(unsafe {
            c::rdma_resolve_addr(
                self.0,
                ptr::from_mut(&mut from).cast(),
                ptr::from_ref(&to).cast(),
                millis(limit),
            )
        })
    }

    pub(crate) fn resolve_route(&self, limit: Duration) -> Result {
        fault::point()?;
        // SAFETY: By the invariant. The core checks the state.
        check(unsafe { c::rdma_resolve_route(self.0, millis(limit)) })
    }

    /// Turns a request down. If that fails, destroying the identifier still does.
    pub(crate) fn reject(&self, data: &[u8; 24]) {
        // SAFETY: By the invariant. The data is copied.
        unsafe {
            c::rdma_reject(
                self.0,
                data.as_ptr().cast(),
                data.len() as u8,
                c::IB_CM_REJ_CONSUMER_DEFINED as u8,
            )
        };
    }

    /// Stops the queue pair and tells the peer, without waiting for its answer.
    pub(crate) fn disconnect(&self) {
        // SAFETY: By the invariant. The core checks the state.
        unsafe { c::rdma_disconnect(self.0) };
    }
}
