// SPDX-License-Identifier: GPL-2.0

//! The module's parameters, exactly as the administrator set them. Any context.

use crate::bindings as c;
use core::ffi::CStr;
use core::ptr::addr_of;

macro_rules! numbers {
    ($($name:ident: $type:ty),* $(,)?) => {$(
        pub(crate) fn $name() -> $type {
            // SAFETY: The field is static, and sysfs stores it whole. This is C's `READ_ONCE`.
            unsafe { addr_of!(c::o2ib_params.$name).read_volatile() }
        }
    )*};
}

macro_rules! strings {
    ($($name:ident),*) => {$(
        pub(crate) fn $name() -> &'static [u8] {
            // SAFETY: The parameter is read-only, so since before `init` it has pointed to a C
            // string, which is freed only with the module.
            unsafe { CStr::from_ptr(c::o2ib_params.$name.cast()) }.to_bytes()
        }
    )*};
}

numbers! {
    service: i32, cksum: i32, timeout: i32, nscheds: i32, conns_per_peer: u32, ntx: i32,
    credits: i32, peer_credits: i32, peer_credits_hiw: i32, peer_buffer_credits: i32,
    peer_timeout: i32, retry_count: i32, rnr_retry_count: i32, keepalive: i32, ib_mtu: i32,
    concurrent_sends: i32, use_fastreg_gaps: i32, map_on_demand: i32, fmr_pool_size: i32,
    fmr_flush_trigger: i32, fmr_cache: i32, dev_failover: i32, require_privileged_port: i32,
    use_privileged_port: i32, wrq_sge: u32, tos: i32, use_srq: i32, busy_poll: u32,
    direct_get: i32, max_connections: u32, max_handshakes: u32, max_peer_connections: u32,
    max_peer_handshakes: u32, features: u32, max_eager: u32, echo_timeout: u32,
    resume_timeout: i32,
}

strings!(ipif_name, persistent_peers, version, commit);
