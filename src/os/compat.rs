// SPDX-License-Identifier: GPL-2.0

//! All that we use of the `kernel` crate, so that its versions differ in this file alone.

use crate::proto::outcome::Errno;

pub(crate) use kernel::alloc::{flags, KBox, KVVec};
pub(crate) use kernel::error::Error;
pub(crate) use kernel::init::{InPlaceInit, PinInit};
pub(crate) use kernel::macros::pin_data;
pub(crate) use kernel::page::PAGE_SIZE;
pub(crate) use kernel::sync::{Arc, Mutex, SpinLock, UniqueArc};
pub(crate) use kernel::types::Opaque;
pub(crate) use kernel::{new_mutex, new_spinlock, pin_init};

/// The kernel crate's form of an error that stops the module from loading.
pub(crate) fn load_error(errno: Errno) -> Error {
    kernel::error::to_result(errno.status())
        .err()
        .unwrap_or(kernel::error::code::EINVAL)
}
