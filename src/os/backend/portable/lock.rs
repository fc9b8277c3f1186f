// SPDX-License-Identifier: GPL-2.0

//! Spinlocks and mutexes that own their data.

use super::{pin_data, pin_init, Opaque, PinInit};
use crate::bindings::{self as c, ffi::c_char};
use core::cell::UnsafeCell;
use core::ffi::CStr;
use core::marker::PhantomData;
use core::ops::{Deref, DerefMut};

/// A lockdep class.
pub(crate) struct Class {
    key: Opaque<c::o2ib_lock_key>,
    name: &'static CStr,
}

// SAFETY: Only lockdep touches the key, under its own lock.
unsafe impl Sync for Class {}

impl Class {
    /// `name` ends in a NUL.
    pub(crate) const fn new(name: &'static str) -> Self {
        Self {
            key: Opaque::zeroed(),
            name: match CStr::from_bytes_until_nul(name.as_bytes()) {
                Ok(name) => name,
                Err(_) => c"ko2iblnd",
            },
        }
    }
}

/// One of C's locks.
///
/// # Safety
///
/// Once `INIT` has run, `LOCK` lets one thread through until that thread calls `UNLOCK`.
pub(crate) unsafe trait RawLock {
    const INIT: unsafe extern "C" fn(*mut Self, *const c_char, *mut c::o2ib_lock_key);
    const LOCK: unsafe extern "C" fn(*mut Self);
    const UNLOCK: unsafe extern "C" fn(*mut Self);
}

// SAFETY: They are the kernel's functions for a spinlock.
unsafe impl RawLock for c::spinlock_t {
    const INIT: unsafe extern "C" fn(*mut Self, *const c_char, *mut c::o2ib_lock_key) =
        c::o2ib_spin_lock_init_class;
    const LOCK: unsafe extern "C" fn(*mut Self) = c::o2ib_spin_lock;
    const UNLOCK: unsafe extern "C" fn(*mut Self) = c::o2ib_spin_unlock;
}

// SAFETY: They are the kernel's functions for a mutex.
unsafe impl RawLock for c::mutex {
    const INIT: unsafe extern "C" fn(*mut Self, *const c_char, *mut c::o2ib_lock_key) =
        c::o2ib_mutex_init_class;
    const LOCK: unsafe extern "C" fn(*mut Self) = c::o2ib_mutex_lock;
    const UNLOCK: unsafe extern "C" fn(*mut Self) = c::o2ib_mutex_unlock;
}

pub(crate) type SpinLock<T> = Lock<T, c::spinlock_t>;
pub(crate) type Mutex<T> = Lock<T, c::mutex>;

#[pin_data]
pub(crate) struct Lock<T, R> {
    #[pin]
    raw: Opaque<R>,
    data: UnsafeCell<T>,
}

// SAFETY: The C lock has no affinity while free, and the data is `Send`.
unsafe impl<T: Send, R: RawLock> Send for Lock<T, R> {}
// SAFETY: The lock gives the data to one thread at a time.
unsafe impl<T: Send, R: RawLock> Sync for Lock<T, R> {}

impl<T, R: RawLock> Lock<T, R> {
    pub(crate) fn new(data: T, class: &'static Class) -> impl PinInit<Self> {
        pin_init!(Self {
            // SAFETY: `slot` is pinned memory for the lock, and the class is static.
            raw <- Opaque::ffi_init(|slot| unsafe {
                R::INIT(slot, class.name.as_ptr().cast(), class.key.get());
            }),
            data: UnsafeCell::new(data),
        })
    }

    pub(crate) fn lock(&self) -> Guard<'_, T, R> {
        // SAFETY: The lock is initialised.
        unsafe { R::LOCK(self.raw.get()) };
        Guard(self, PhantomData)
    }
}

/// # Invariants
///
/// This thread holds the lock. The pointer keeps the guard from being sent or shared.
#[must_use]
pub(crate) struct Guard<'a, T, R: RawLock>(&'a Lock<T, R>, PhantomData<*mut T>);

impl<T, R: RawLock> Deref for Guard<'_, T, R> {
    type Target = T;

    fn deref(&self) -> &T {
        // SAFETY: This thread holds the lock while the guard lives, and the result borrows the
        // guard.
        unsafe { &*self.0.data.get() }
    }
}

impl<T, R: RawLock> DerefMut for Guard<'_, T, R> {
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: This thread holds the lock while the guard lives, and the result borrows the
        // guard exclusively.
        unsafe { &mut *self.0.data.get() }
    }
}

impl<T, R: RawLock> Drop for Guard<'_, T, R> {
    fn drop(&mut self) {
        // SAFETY: This thread took the lock when it made the guard, which cannot be sent to
        // another.
        unsafe { R::UNLOCK(self.0.raw.get()) };
    }
}

/// Gives each place that makes a lock a lockdep class of its own.
macro_rules! class {
    ($name:literal) => {{
        use $crate::os::support::Class;
        static CLASS: Class = Class::new(concat!($name, "\0"));
        &CLASS
    }};
}

macro_rules! new_spinlock {
    ($data:expr, $name:literal $(,)?) => {
        $crate::os::SpinLock::new($data, $crate::os::support::class!($name))
    };
}

macro_rules! new_mutex {
    ($data:expr, $name:literal $(,)?) => {
        $crate::os::Mutex::new($data, $crate::os::support::class!($name))
    };
}

pub(crate) use {class, new_mutex, new_spinlock};
