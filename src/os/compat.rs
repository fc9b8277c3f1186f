// SPDX-License-Identifier: GPL-2.0

//! All that we use of the `kernel` crate, so that its versions differ in this file alone.

use crate::proto::outcome::Errno;

pub(crate) use kernel::alloc::{flags, KBox, KVVec};
pub(crate) use kernel::error::Error;
pub(crate) use kernel::init::InPlaceInit;
pub(crate) use kernel::page::PAGE_SIZE;
pub(crate) use kernel::sync::{Arc, Mutex, SpinLock, UniqueArc};
pub(crate) use kernel::types::Opaque;
pub(crate) use kernel::{new_mutex, new_spinlock};

// Linux 6.15 moved these to a crate of their own. Kbuild looks for it.
#[cfg(o2ib_pin_init_crate)]
pub(crate) use ::pin_init::{pin_data, pin_init, PinInit};
#[cfg(not(o2ib_pin_init_crate))]
pub(crate) use kernel::{init::PinInit, macros::pin_data, pin_init};

/// The kernel crate's form of an error that stops the module from loading.
pub(crate) fn load_error(errno: Errno) -> Error {
    kernel::error::to_result(errno.status())
        .err()
        .unwrap_or(kernel::error::code::EINVAL)
}
