// SPDX-License-Identifier: GPL-2.0

//! The back end for kernels without a usable `kernel` crate. It has as much of that crate's
//! interface as the driver uses, over the C functions in `portable/glue.h`.

mod arc;
mod boxed;
mod entry;
pub(crate) mod heap;
mod lock;
mod opaque;
mod vec;

pub(crate) use arc::{Arc, UniqueArc};
pub(crate) use boxed::KBox;
pub(crate) use entry::module;
pub(crate) use lock::{new_mutex, new_spinlock, Mutex, SpinLock};
pub(crate) use opaque::Opaque;
pub(crate) use pinned_init::{pin_data, pin_init, PinInit};
pub(crate) use vec::KVVec;

pub(crate) const PAGE_SIZE: usize = crate::bindings::O2IB_PAGE_SIZE;

/// The C types that our generated bindings refer to.
pub(crate) mod raw {
    /// C's types, mapped as in the `kernel` crate.
    #[allow(non_camel_case_types, unused_imports)]
    pub(crate) mod ffi {
        pub(crate) use core::ffi::{c_int, c_longlong, c_schar, c_short, c_void};
        pub(crate) use core::ffi::{c_uchar, c_uint, c_ulonglong, c_ushort};
        pub(crate) type c_char = u8;
        pub(crate) type c_long = isize;
        pub(crate) type c_ulong = usize;
    }
}

/// The items that the expansions of the macros refer to.
pub(crate) mod support {
    pub(crate) use super::entry::Entry;
    pub(crate) use super::lock::{class, Class};
}
