// SPDX-License-Identifier: GPL-2.0

//! The RDMA connection manager (CM) identifier, `rdma_cm_id`, of one connection.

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

/// Handles a connection's RDMA CM events, one at a time, in thread context.
pub(crate) trait Handler: Send + Sync + Sized + 'static {
    /// Must not drop the last reference to the [`CmId`], because `rdma_destroy_id` waits for this
    /// call.
    fn event(this: &Arc<Self>, id: &Locked<'_>, cm_event: CmEvent<'_>);
}

/// # Safety
///
/// The arguments are those of a handler call that lasts for `'a`.
pub(super) unsafe fn read_event<'a>(
    id: *mut c::rdma_cm_id,
    event: *const c::rdma_cm_event,
) -> CmEvent<'a> {
    // SAFETY: The core keeps `id` and `event` valid during the handler call. Events of a connected
    // identifier use the `conn` member of the union, or leave it zero.
    let (event, conn, device) = unsafe { (&*event, &(*event).param.conn, (*id).device) };
    let data = match conn.private_data.cast::<u8>() {
        data if data.is_null() => &[][..],
        // SAFETY: The core keeps that many bytes there for the call.
        data => unsafe { core::slice::from_raw_parts(data, conn.private_data_len.into()) },
    };
    // SAFETY: An identifier keeps its device registered.
    let iwarp = !device.is_null() && unsafe { c::o2ib_ib_is_iwarp(device) };
    // On iWARP the status is an error number. On InfiniBand and RoCE it is the CM's reject reason.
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
    // A non-zero result would make the core destroy the identifier, which its `CmId` owns.
    0
}

/// An owned `rdma_cm_id`. Dropping it sleeps until any running handler has returned.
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
        // SAFETY: The caller owns `raw`, and guarantees that no other thread is reading these
        // fields to deliver an event.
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

    /// Runs `work` with the handler's lock held, so after any running handler and before the next.
    /// Sleeps.
    pub(crate) fn locked<R>(&self, work: impl FnOnce(&Locked<'_>) -> R) -> R {
        // SAFETY: We own the identifier.
        unsafe { c::rdma_lock_handler(self.raw()) };
        // SAFETY: We hold the lock until `work` has returned.
        let result = work(&unsafe { Locked::new(self.raw()) });
        // SAFETY: We took it above.
        unsafe { c::rdma_unlock_handler(self.raw()) };
        result
    }

    /// Tells the RDMA CM that a message has arrived before the last packet of the handshake.
    ///
    /// Does not sleep, but must not be called from an interrupt: inside the lock that this takes,
    /// the core takes others with interrupts enabled.
    ///
    /// Returns whether the core now counts the handshake as complete. The ESTABLISHED event may be
    /// yet to come.
    pub(crate) fn notify_established(&self) -> bool {
        // SAFETY: We own the identifier. The core ignores this in any other state.
        let status = unsafe { c::rdma_notify(self.raw(), c::IB_EVENT_COMM_EST) };
        matches!(check(status), Ok(()) | Err(Errno::EISCONN))
    }

    /// Delivers a fake event, for tests.
    #[cfg(o2ib_faults)]
    pub(crate) fn inject(&self, code: u32) {
        let mut event = c::rdma_cm_event::zero();
        event.event = code;
        // SAFETY: The identifier's context is a reference to an `H`, `event` outlives the call, and
        // we hold the handler's lock as the core would.
        self.locked(|_| unsafe { dispatch::<H>(self.raw(), &mut event) });
    }
}

impl<H: Handler> Drop for CmId<H> {
    fn drop(&mut self) {
        // SAFETY: We own the identifier, and only `adopt` writes this.
        let context = unsafe { (*self.raw()).context };
        // SAFETY: We own it, and a queue pair would hold a reference to us.
        unsafe { c::rdma_destroy_id(self.raw()) };
        // SAFETY: `adopt` made the context with `Arc::into_raw`, and no handler can run after
        // `rdma_destroy_id`.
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
    /// `raw` is live, and this thread holds its handler's lock, for as long as the result lives.
    pub(super) unsafe fn new(raw: *mut c::rdma_cm_id) -> Self {
        Self(raw, PhantomData)
    }

    pub(super) fn raw(&self) -> *mut c::rdma_cm_id {
        self.0
    }

    pub(crate) fn is_on(&self, open: &DeviceRef) -> bool {
        // SAFETY: The identifier is live, and we hold its handler's lock.
        unsafe { (*self.0).device == open.raw() }
    }

    /// Lets the source port be shared with our other connections.
    pub(crate) fn reuse_address(&self) -> Result {
        // SAFETY: The identifier is live, and we hold its handler's lock.
        check(unsafe { c::rdma_set_reuseaddr(self.0, 1) })
    }

    pub(crate) fn set_service_type(&self, tos: u8) {
        // SAFETY: The identifier is live, and we hold its handler's lock.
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
        // SAFETY: The identifier is live, and we hold its handler's lock. The addresses are copied.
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
        // SAFETY: The identifier is live, and we hold its handler's lock. The core checks its
        // state.
        check(unsafe { c::rdma_resolve_route(self.0, millis(limit)) })
    }

    /// Rejects a connection request. If that fails, destroying the identifier still rejects it,
    /// without `data`.
    pub(crate) fn reject(&self, data: &[u8; 24]) {
        // SAFETY: The identifier is live, and we hold its handler's lock. The data is copied.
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
        // SAFETY: The identifier is live, and we hold its handler's lock. The core checks its
        // state.
        unsafe { c::rdma_disconnect(self.0) };
    }
}
