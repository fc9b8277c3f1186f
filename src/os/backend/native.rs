// SPDX-License-Identifier: GPL-2.0

//! All that we use of the `kernel` crate, so that its versions differ in this file alone.

pub(crate) use kernel::alloc::{KBox, KVVec};
pub(crate) use kernel::page::PAGE_SIZE;
pub(crate) use kernel::sync::{Arc, Mutex, SpinLock, UniqueArc};
pub(crate) use kernel::types::Opaque;
pub(crate) use kernel::{new_mutex, new_spinlock};

// Linux 6.15 moved these to a crate of their own. Kbuild looks for it.
#[cfg(o2ib_pin_init_crate)]
pub(crate) use ::pin_init::{pin_data, pin_init, PinInit};
#[cfg(not(o2ib_pin_init_crate))]
pub(crate) use kernel::{init::PinInit, macros::pin_data, pin_init};

/// The kernel crate's bindings and C types, which our generated bindings refer to.
pub(crate) mod raw {
    pub(crate) use kernel::bindings::*;
    pub(crate) use kernel::ffi;
}

/// Allocation that may sleep, and prints no warning when it fails.
pub(crate) mod heap {
    use super::{Arc, KBox, KVVec, PinInit, UniqueArc};
    use core::{mem::MaybeUninit, pin::Pin};
    use kernel::alloc::{flags, Flags};
    use kernel::init::InPlaceInit;

    fn quiet() -> Flags {
        flags::GFP_KERNEL | flags::__GFP_NOWARN
    }

    pub(crate) fn box_for<T>() -> Option<KBox<MaybeUninit<T>>> {
        KBox::new_uninit(quiet()).ok()
    }

    pub(crate) fn arc_for<T>() -> Option<UniqueArc<MaybeUninit<T>>> {
        UniqueArc::new_uninit(quiet()).ok()
    }

    pub(crate) fn pinned<T>(init: impl PinInit<T>) -> Option<Pin<KBox<T>>> {
        KBox::pin_init(init, quiet()).ok()
    }

    pub(crate) fn shared<T>(init: impl PinInit<T>) -> Option<Arc<T>> {
        Arc::pin_init(init, quiet()).ok()
    }

    pub(crate) fn vec_for<T>(capacity: usize) -> Option<KVVec<T>> {
        KVVec::with_capacity(capacity, quiet()).ok()
    }

    /// Appends within the capacity that was asked for.
    pub(crate) fn push<T>(vec: &mut KVVec<T>, item: T) -> Option<()> {
        vec.push(item, quiet()).ok()
    }
}

/// The items that the expansion of [`module!`] refers to.
pub(crate) mod support {
    use kernel::error::{code, to_result, Result};

    pub(crate) struct Entry<M>(M);

    impl<M: crate::os::Module> kernel::Module for Entry<M> {
        fn init(_: &'static kernel::ThisModule) -> Result<Self> {
            M::init()
                .map(Self)
                .map_err(|errno| to_result(errno.status()).err().unwrap_or(code::EINVAL))
        }
    }
}

/// Names the [`super::Module`]. For the crate's root.
macro_rules! module {
    ($type:ty) => {
        type Entry = $crate::os::support::Entry<$type>;

        kernel::macros::module! {
            type: Entry,
            name: "ko2iblnd",
            license: "GPL",
        }
    };
}

pub(crate) use module;
