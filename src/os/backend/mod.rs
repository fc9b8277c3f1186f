// SPDX-License-Identifier: GPL-2.0

//! Boxes, shared pointers, two locks, pinned initialisation and the module's entry points.
//!
//! They come from the kernel's own crates where it has them, and otherwise from `portable`.
//! Nothing outside this folder knows which.

#[cfg(not(o2ib_portable))]
mod native;
#[cfg(o2ib_portable)]
mod portable;

#[cfg(not(o2ib_portable))]
use native as chosen;
#[cfg(o2ib_portable)]
use portable as chosen;

pub(super) use chosen::heap;
pub(crate) use chosen::{module, new_mutex, new_spinlock, pin_data, pin_init, raw, support};
pub(crate) use chosen::{Arc, KBox, KVVec, Mutex, Opaque, PinInit, SpinLock, UniqueArc, PAGE_SIZE};

/// The state that exists from the module's loading until its removal. Name the type with
/// [`module!`].
pub(crate) trait Module: Sized + Send + Sync {
    fn init() -> super::Result<Self>;
}
