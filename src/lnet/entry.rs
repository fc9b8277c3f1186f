// SPDX-License-Identifier: GPL-2.0

//! The registration with LNet, and the functions through which the shim calls the driver.
//!
//! [`super::export!`] gives them their C names.
//! `bindings/lnet_shim.h` states what each caller promises; that is each function's contract.

#![allow(clippy::missing_safety_doc)]

use super::{tunables, Exported, Msg, Ni, NiRequest, Outbound, Startup};
use crate::base::errno::Errno;
use crate::bindings::{self as c, ffi::c_void};
use crate::os::netdev::Namespace;
use crate::os::{alloc, check, reclaim, Arc, Foreign, KBox, Result, UserCount};
use crate::proto::nid::Nid;
use crate::proto::wire::{LnetHeader, LnetType};
use core::ffi::CStr;
use core::marker::PhantomData;
use core::mem::ManuallyDrop;
use core::ptr::{self, NonNull};
use core::sync::atomic::{AtomicPtr, Ordering::SeqCst};

/// A reference to the registered driver, from `Arc::into_raw`.
static DRIVER: AtomicPtr<c_void> = AtomicPtr::new(ptr::null_mut());

/// The driver's registration with LNet, which lasts until this is dropped.
pub(crate) struct Registration<D: Exported>(PhantomData<Arc<D>>);

impl<D: Exported> Registration<D> {
    /// Sleeps.
    pub(crate) fn new(driver: Arc<D>) -> Result<Self> {
        let driver = driver.into_raw().cast_mut();
        let claimed = DRIVER.compare_exchange(ptr::null_mut(), driver.cast(), SeqCst, SeqCst);
        let registered = claimed.map_err(|_| Errno::EINVAL).and_then(|_| {
            // SAFETY: This is the only registration, and the driver is ready for calls.
            check(unsafe { c::o2ib_shim_register() })
                .inspect_err(|_| DRIVER.store(ptr::null_mut(), SeqCst))
        });
        registered
            .map(|()| Self(PhantomData))
            // SAFETY: The reference is still ours alone.
            .inspect_err(|_| drop(unsafe { Arc::from_raw(driver) }))
    }
}

impl<D: Exported> Drop for Registration<D> {
    fn drop(&mut self) {
        // SAFETY: `new` registered the driver. An interface pins the module, so no interface
        // exists.
        unsafe { c::o2ib_shim_unregister() };
        // LNet does not pin the module during a send, and a sender that has let a shutdown finish
        // may still be running our code.
        crate::os::wait_for_running_tasks();
        // SAFETY: `new` stored the reference, and no call is left to use it.
        drop(unsafe { Arc::from_raw(DRIVER.swap(ptr::null_mut(), SeqCst).cast::<D>()) });
    }
}

/// What LNet keeps for a started interface.
struct Started<D: Exported> {
    driver: Arc<D>,
    net: Arc<D::Net>,
    users: Arc<UserCount>,
}

/// # Safety
///
/// `data` is from [`startup`], and its shutdown does not begin during `'a`.
unsafe fn net<'a, D: Exported>(data: *mut c_void) -> &'a Arc<D::Net> {
    // SAFETY: `data` is the boxed `Started` from `startup`, and only `shutdown` frees it, which the
    // caller guarantees does not begin during `'a`.
    unsafe { &(*data.cast::<Started<D>>()).net }
}

fn status(result: Result) -> i32 {
    result.map_or_else(Errno::status, |()| 0)
}

fn start<D: Exported>(
    driver: &Arc<D>,
    startup: &Startup<'_>,
    request: NiRequest<'_>,
) -> Result<KBox<Started<D>>> {
    let (room, users) = (alloc::box_for()?, UserCount::new()?);
    let ni = Ni {
        raw: startup.0,
        _user: UserCount::enter(&users).ok_or(Errno::EINVAL)?,
    };
    let net = D::startup(driver, startup, ni, request).inspect_err(|_| {
        users.drain();
        driver.clean_up();
    })?;
    Ok(KBox::write(
        room,
        Started {
            driver: driver.clone(),
            net,
            users,
        },
    ))
}

pub(crate) unsafe fn startup<D: Exported>(
    ni: NonNull<c::o2ib_ni>,
    request: &c::o2ib_ni_request,
    data: &mut *mut c_void,
) -> i32 {
    // SAFETY: The shim calls only while we are registered.
    let driver = ManuallyDrop::new(unsafe { Arc::from_raw(DRIVER.load(SeqCst).cast::<D>()) });
    let Some(namespace) = NonNull::new(request.ns) else {
        return Errno::EINVAL.status();
    };
    let request = NiRequest {
        // SAFETY: The interface holds a reference to its namespace.
        namespace: unsafe { Namespace::get(namespace) },
        interface: (!request.interface.is_null())
            // SAFETY: It is a C string that outlasts this call.
            .then(|| unsafe { CStr::from_ptr(request.interface.cast()) }.to_bytes()),
        net: request.net,
        addr: (request.addr != 0).then(|| request.addr.into()),
        large_nid: request.large_nid,
        tunables: tunables::from_c(&request.tunables),
        lnd_tunables_set: request.lnd_tunables_set,
    };
    let started = start::<D>(&driver, &Startup(ni, PhantomData), request);
    status(started.map(|started| *data = KBox::into_raw(started).cast()))
}

pub(crate) unsafe fn shutdown<D: Exported>(data: *mut c_void) {
    // SAFETY: It is the box from start-up, and no other call uses it now or later.
    let started = unsafe { KBox::from_raw(data.cast::<Started<D>>()) };
    let Started { driver, net, users } = KBox::into_inner(started);
    driver.shutdown(net);
    users.drain();
    driver.clean_up();
}

#[inline(always)]
pub(crate) unsafe fn send<D: Exported>(
    data: *mut c_void,
    msg: NonNull<c::o2ib_msg>,
    send: &c::o2ib_send,
) -> i32 {
    reclaim::without_io(|| {
        // SAFETY: The message holds a reference to the interface, and is not finalised before this
        // borrow ends, so the shutdown cannot begin.
        let route = D::route(unsafe { net::<D>(data) }, Nid(send.target));
        let may_reply = !send.routed && LnetHeader(&send.hdr).kind() == Some(LnetType::Get);
        let outbound = Outbound {
            header: &send.hdr,
            routed: send.routed,
            vmflush: send.vmflush,
            // SAFETY: We return 0, so the message is ours to finalise, and `buf` describes it.
            msg: unsafe { Msg::new(msg, &send.buf, may_reply) },
        };
        D::send(route, outbound);
    });
    0
}

#[inline(always)]
pub(crate) unsafe fn recv<D: Exported>(
    rx: *mut c_void,
    msg: Option<NonNull<c::o2ib_msg>>,
    buf: &c::o2ib_buf,
    _len: u32,
) {
    // SAFETY: `Ni::parse` gave LNet the pointer, and it comes back once.
    let rx = unsafe { D::Rx::from_foreign(rx) };
    // SAFETY: The message is ours to finalise, and `buf` describes it.
    let msg = msg.map(|msg| unsafe { Msg::new(msg, buf, false) });
    reclaim::without_io(|| D::receive(rx, msg));
}

pub(crate) unsafe fn peer_at<D: Exported>(
    data: *mut c_void,
    index: u32,
    nid: &mut u64,
    refs: &mut u32,
) -> i32 {
    // SAFETY: `data` is from `startup`, and LNet does not shut the interface down during this call.
    status(D::peer_at(unsafe { net::<D>(data) }, index).map(|found| (Nid(*nid), *refs) = found))
}

pub(crate) unsafe fn conn_at<D: Exported>(
    data: *mut c_void,
    index: u32,
    nid: &mut u64,
    mtu: &mut u32,
) -> i32 {
    // SAFETY: `data` is from `startup`, and LNet does not shut the interface down during this call.
    status(D::conn_at(unsafe { net::<D>(data) }, index).map(|found| (Nid(*nid), *mtu) = found))
}

pub(crate) unsafe fn debug_peer<D: Exported>(data: *mut c_void, nid: u64, refs: &mut u32) -> i32 {
    // SAFETY: `data` is from `startup`, and LNet does not shut the interface down during this call.
    status(D::debug_peer(unsafe { net::<D>(data) }, Nid(nid)).map(|count| *refs = count))
}

pub(crate) unsafe fn disconnect<D: Exported>(data: *mut c_void, nid: u64) -> i32 {
    // SAFETY: `data` is from `startup`, and LNet does not shut the interface down during this call.
    status(D::disconnect(unsafe { net::<D>(data) }, Nid(nid)))
}

pub(crate) unsafe fn del_peer<D: Exported>(data: *mut c_void, nid: u64) -> i32 {
    // SAFETY: `data` is from `startup`, and LNet does not shut the interface down during this call.
    status(D::delete_peer(unsafe { net::<D>(data) }, Nid(nid)))
}

pub(crate) unsafe fn dev_prio<D: Exported>(data: *mut c_void, gpu: u32) -> u32 {
    // SAFETY: `data` is from `startup`, and LNet does not shut the interface down during this call.
    D::device_priority(unsafe { net::<D>(data) }, gpu)
}

pub(crate) fn timeout<D: Exported>() -> i32 {
    D::timeout().try_into().unwrap_or(i32::MAX)
}

pub(crate) fn default_tunables<D: Exported>(raw: &mut c::o2ib_tunables) {
    *raw = tunables::to_c(&D::default_tunables(tunables::from_c(raw)));
}

pub(crate) fn set_tunable<D: Exported>(raw: &mut c::o2ib_tunables, key: u32, value: i64) -> i32 {
    let mut changed = tunables::from_c(raw);
    let set = tunables::key(key).map_or(Ok(()), |key| D::set_tunable(&mut changed, key, value));
    status(set.map(|()| *raw = tunables::to_c(&changed)))
}
