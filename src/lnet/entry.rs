// SPDX-License-Identifier: GPL-2.0

//! The registration with LNet, and the functions through which the shim calls the driver.
//!
//! `bindings/lnet_shim.h` states what each caller promises; that is each function's contract.

#![allow(clippy::missing_safety_doc)]

use super::{tunables, Driver, Msg, Ni, NiRequest, Outbound, Startup};
use crate::bindings::{self as c, ffi::c_void};
use crate::os::netdev::Namespace;
use crate::os::{alloc, check, Arc, Foreign, Gate, KBox, Result};
use crate::proto::nid::Nid;
use crate::proto::outcome::Errno;
use crate::proto::wire::{LnetHeader, LnetType};
use crate::Lnd;
use core::ffi::CStr;
use core::marker::PhantomData;
use core::mem::ManuallyDrop;
use core::ptr::{self, NonNull};
use core::sync::atomic::{AtomicPtr, Ordering::SeqCst};

type Net = <Lnd as Driver>::Net;
pub(super) type Rx = <Lnd as Driver>::Rx;

/// A reference to the registered driver, from `Arc::into_raw`.
static DRIVER: AtomicPtr<Lnd> = AtomicPtr::new(ptr::null_mut());

/// LNet knows the driver for as long as this lives.
pub(crate) struct Registration(());

impl Registration {
    /// Sleeps.
    pub(crate) fn new(driver: Arc<Lnd>) -> Result<Self> {
        let driver = driver.into_raw().cast_mut();
        let claimed = DRIVER.compare_exchange(ptr::null_mut(), driver, SeqCst, SeqCst);
        let registered = claimed.map_err(|_| Errno::EINVAL).and_then(|_| {
            // SAFETY: This is the only registration, and the driver is ready for calls.
            check(unsafe { c::o2ib_shim_register() })
                .inspect_err(|_| DRIVER.store(ptr::null_mut(), SeqCst))
        });
        registered
            .map(Self)
            // SAFETY: The reference is still ours alone.
            .inspect_err(|_| drop(unsafe { Arc::from_raw(driver) }))
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        // SAFETY: We registered. An interface pins the module, so there is none.
        unsafe { c::o2ib_shim_unregister() };
        // SAFETY: `new` stored the reference, and no call is left to use it.
        drop(unsafe { Arc::from_raw(DRIVER.swap(ptr::null_mut(), SeqCst)) });
    }
}

/// What LNet keeps for a started interface.
struct Started {
    driver: Arc<Lnd>,
    net: Arc<Net>,
    gate: Arc<Gate>,
}

/// # Safety
///
/// `data` is from [`o2ib_drv_startup`], and its shutdown does not begin during `'a`.
unsafe fn net<'a>(data: *mut c_void) -> &'a Arc<Net> {
    // SAFETY: By the contract.
    unsafe { &(*data.cast::<Started>()).net }
}

fn status(result: Result) -> i32 {
    result.map_or_else(Errno::status, |()| 0)
}

fn start(
    driver: &Arc<Lnd>,
    startup: &Startup<'_>,
    request: NiRequest<'_>,
) -> Result<KBox<Started>> {
    let (room, gate) = (alloc::box_for()?, Gate::new()?);
    let ni = Ni {
        raw: startup.0,
        _pass: Gate::enter(&gate).ok_or(Errno::EINVAL)?,
    };
    let net = Lnd::startup(driver, startup, ni, request).inspect_err(|_| {
        gate.drain();
        driver.tidy();
    })?;
    Ok(KBox::write(
        room,
        Started {
            driver: driver.clone(),
            net,
            gate,
        },
    ))
}

#[no_mangle]
unsafe extern "C" fn o2ib_drv_startup(
    ni: NonNull<c::o2ib_ni>,
    request: &c::o2ib_ni_request,
    data: &mut *mut c_void,
) -> i32 {
    // SAFETY: The shim calls only while we are registered.
    let driver = ManuallyDrop::new(unsafe { Arc::from_raw(DRIVER.load(SeqCst)) });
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
    let started = start(&driver, &Startup(ni, PhantomData), request);
    status(started.map(|started| *data = KBox::into_raw(started).cast()))
}

#[no_mangle]
unsafe extern "C" fn o2ib_drv_shutdown(data: *mut c_void) {
    // SAFETY: It is the box from start-up, and no other call uses it now or later.
    let Started { driver, net, gate } = KBox::into_inner(unsafe { KBox::from_raw(data.cast()) });
    driver.shutdown(net);
    gate.drain();
    driver.tidy();
}

#[no_mangle]
unsafe extern "C" fn o2ib_drv_send(
    data: *mut c_void,
    msg: NonNull<c::o2ib_msg>,
    send: &c::o2ib_send,
) -> i32 {
    let may_reply = !send.routed && LnetHeader(&send.hdr).kind() == Some(LnetType::Get);
    // SAFETY: We return 0, so the message is ours to finalise, and `buf` describes it.
    let msg = unsafe { Msg::new(msg, &send.buf, may_reply) };
    let outbound = Outbound {
        header: send.hdr,
        target: Nid(send.target),
        routed: send.routed,
        msg,
    };
    // Once the message is finalised nothing holds off the shutdown, so take a reference.
    // SAFETY: Until then the message holds the interface.
    let net = unsafe { net(data) }.clone();
    alloc::without_io(|| Lnd::send(&net, outbound));
    0
}

#[no_mangle]
unsafe extern "C" fn o2ib_drv_recv(
    rx: *mut c_void,
    msg: Option<NonNull<c::o2ib_msg>>,
    buf: &c::o2ib_buf,
    _len: u32,
) {
    // SAFETY: `Ni::parse` gave LNet the pointer, and it comes back once.
    let rx = unsafe { Rx::from_foreign(rx) };
    // SAFETY: The message is ours to finalise, and `buf` describes it.
    let msg = msg.map(|msg| unsafe { Msg::new(msg, buf, false) });
    alloc::without_io(|| Lnd::receive(rx, msg));
}

#[no_mangle]
unsafe extern "C" fn o2ib_drv_eager_recv(rx: *mut c_void) {
    // SAFETY: LNet has the pointer to itself, and goes on owning it: the value is only borrowed.
    let rx = ManuallyDrop::new(unsafe { Rx::from_foreign(rx) });
    alloc::without_io(|| Lnd::park(&rx));
}

#[no_mangle]
unsafe extern "C" fn o2ib_drv_peer_at(
    data: *mut c_void,
    index: u32,
    nid: &mut u64,
    refs: &mut u32,
) -> i32 {
    // SAFETY: The caller holds the interface.
    status(Lnd::peer_at(unsafe { net(data) }, index).map(|found| (Nid(*nid), *refs) = found))
}

#[no_mangle]
unsafe extern "C" fn o2ib_drv_conn_at(
    data: *mut c_void,
    index: u32,
    nid: &mut u64,
    mtu: &mut u32,
) -> i32 {
    // SAFETY: The caller holds the interface.
    status(Lnd::conn_at(unsafe { net(data) }, index).map(|found| (Nid(*nid), *mtu) = found))
}

#[no_mangle]
unsafe extern "C" fn o2ib_drv_debug_peer(data: *mut c_void, nid: u64, refs: &mut u32) -> i32 {
    // SAFETY: The caller holds the interface.
    status(Lnd::debug_peer(unsafe { net(data) }, Nid(nid)).map(|count| *refs = count))
}

#[no_mangle]
unsafe extern "C" fn o2ib_drv_disconnect(data: *mut c_void, nid: u64) -> i32 {
    // SAFETY: The caller holds the interface.
    status(Lnd::disconnect(unsafe { net(data) }, Nid(nid)))
}

#[no_mangle]
unsafe extern "C" fn o2ib_drv_del_peer(data: *mut c_void, nid: u64) -> i32 {
    // SAFETY: The caller holds the interface.
    status(Lnd::delete_peer(unsafe { net(data) }, Nid(nid)))
}

#[no_mangle]
unsafe extern "C" fn o2ib_drv_dev_prio(data: *mut c_void, gpu: u32) -> u32 {
    // SAFETY: The caller holds the interface.
    Lnd::device_priority(unsafe { net(data) }, gpu)
}

#[no_mangle]
extern "C" fn o2ib_drv_timeout() -> i32 {
    Lnd::timeout().try_into().unwrap_or(i32::MAX)
}

#[no_mangle]
extern "C" fn o2ib_drv_default_tunables(raw: &mut c::o2ib_tunables) {
    *raw = tunables::to_c(&Lnd::default_tunables(tunables::from_c(raw)));
}

#[no_mangle]
extern "C" fn o2ib_drv_set_tunable(raw: &mut c::o2ib_tunables, key: u32, value: i64) -> i32 {
    let mut changed = tunables::from_c(raw);
    let set = tunables::key(key).map_or(Ok(()), |key| Lnd::set_tunable(&mut changed, key, value));
    status(set.map(|()| *raw = tunables::to_c(&changed)))
}
