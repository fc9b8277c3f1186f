// SPDX-License-Identifier: GPL-2.0

//! Binding the shim's calls to one driver, which this layer cannot name.

/// Defines the `o2ib_drv_*` functions of `bindings/lnet_shim.h` for a driver.
macro_rules! export {
    ($driver:ty) => {
        const _: () = {
            use core::ptr::NonNull;
            use $crate::bindings::{self as c, ffi::c_void};

            // SAFETY: This is `export!`, the only place that may implement the trait.
            unsafe impl $crate::lnet::Exported for $driver {}
            // SAFETY: The type is the `Rx` of the driver that was exported just above.
            unsafe impl $crate::lnet::ExportedRx for <$driver as $crate::lnet::Driver>::Rx {}

            $crate::lnet::export! { @forward $driver:
                o2ib_drv_startup = startup(
                    ni: NonNull<c::o2ib_ni>, request: &c::o2ib_ni_request, data: &mut *mut c_void
                ) -> i32;
                o2ib_drv_shutdown = shutdown(data: *mut c_void);
                o2ib_drv_send = send(
                    data: *mut c_void, msg: NonNull<c::o2ib_msg>, send: &c::o2ib_send
                ) -> i32;
                o2ib_drv_recv = recv(
                    rx: *mut c_void, msg: Option<NonNull<c::o2ib_msg>>, buf: &c::o2ib_buf, len: u32
                );
                o2ib_drv_peer_at = peer_at(
                    data: *mut c_void, index: u32, nid: &mut u64, refs: &mut u32
                ) -> i32;
                o2ib_drv_conn_at = conn_at(
                    data: *mut c_void, index: u32, nid: &mut u64, mtu: &mut u32
                ) -> i32;
                o2ib_drv_debug_peer = debug_peer(
                    data: *mut c_void, nid: u64, refs: &mut u32
                ) -> i32;
                o2ib_drv_disconnect = disconnect(data: *mut c_void, nid: u64) -> i32;
                o2ib_drv_del_peer = del_peer(data: *mut c_void, nid: u64) -> i32;
                o2ib_drv_dev_prio = dev_prio(data: *mut c_void, gpu: u32) -> u32;
                o2ib_drv_timeout = timeout() -> i32;
                o2ib_drv_default_tunables = default_tunables(raw: &mut c::o2ib_tunables);
                o2ib_drv_set_tunable = set_tunable(
                    raw: &mut c::o2ib_tunables, key: u32, value: i64
                ) -> i32;
            }
        };
    };
    (@forward $driver:ty: $($symbol:ident = $entry:ident($($arg:ident: $type:ty),*) $(-> $out:ty)?;)*) => {$(
        /// # Safety
        ///
        /// Only for the shim to call.
        #[no_mangle]
        #[allow(unused_unsafe)]
        unsafe extern "C" fn $symbol($($arg: $type),*) $(-> $out)? {
            // SAFETY: Only the shim calls this, with arguments as `bindings/lnet_shim.h` describes
            // them, which is what the entry function requires.
            unsafe { $crate::lnet::entry::$entry::<$driver>($($arg),*) }
        }
    )*};
}

pub(crate) use export;
