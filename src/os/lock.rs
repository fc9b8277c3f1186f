// SPDX-License-Identifier: GPL-2.0

//! A spinlock for interrupt handlers, which the `kernel` crate lacks.
//!
//! It runs a closure instead of handing out a guard, so it cannot be released out of order. All
//! locks of this type share a lockdep class, so never hold two.

use super::{pin_data, pin_init, Opaque, PinInit};
use crate::bindings as c;
use core::cell::UnsafeCell;

/// A spinlock that interrupt handlers may take.
#[pin_data]
pub(crate) struct IrqLock<T> {
    #[pin]
    lock: Opaque<c::spinlock_t>,
    data: UnsafeCell<T>,
}

// SAFETY: The C lock has no affinity while free, and the data is `Send`.
unsafe impl<T: Send> Send for IrqLock<T> {}
// SAFETY: The lock gives the data to one thread at a time.
unsafe impl<T: Send> Sync for IrqLock<T> {}

impl<T> IrqLock<T> {
    pub(crate) fn new(data: T) -> impl PinInit<Self> {
        pin_init!(Self {
            // SAFETY: `slot` is pinned memory for a spinlock.
            lock <- Opaque::ffi_init(|slot| unsafe { c::o2ib_spin_lock_init(slot) }),
            data: UnsafeCell::new(data),
        })
    }

    pub(crate) fn with<R>(&self, work: impl FnOnce(&mut T) -> R) -> R {
        // SAFETY: The lock is initialised.
        let flags = unsafe { c::o2ib_spin_lock_irqsave(self.lock.get()) };
        // SAFETY: We hold the lock, and the borrow ends with `work`.
        let result = work(unsafe { &mut *self.data.get() });
        // SAFETY: We took the lock with these flags.
        unsafe { c::o2ib_spin_unlock_irqrestore(self.lock.get(), flags) };
        result
    }
}
