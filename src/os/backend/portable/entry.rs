// SPDX-License-Identifier: GPL-2.0

//! Loading, removal and panics.

use crate::bindings as c;
use crate::os::{Module, Text};
use core::cell::UnsafeCell;
use core::panic::PanicInfo;

/// Holds the [`Module`] while it is loaded.
pub(crate) struct Entry<M>(UnsafeCell<Option<M>>);

// SAFETY: `M` is `Send`, and callers of `init` and `exit` guarantee that they never run
// concurrently.
unsafe impl<M: Module> Sync for Entry<M> {}

impl<M: Module> Entry<M> {
    pub(crate) const fn new() -> Self {
        Self(UnsafeCell::new(None))
    }

    /// # Safety
    ///
    /// No other method is running.
    pub(crate) unsafe fn init(&self) -> i32 {
        match M::init() {
            Ok(module) => {
                // SAFETY: The caller guarantees that no other method is running, so nothing else
                // accesses the cell.
                unsafe { *self.0.get() = Some(module) };
                0
            }
            Err(errno) => errno.status(),
        }
    }

    /// # Safety
    ///
    /// No other method is running.
    pub(crate) unsafe fn exit(&self) {
        // SAFETY: The caller guarantees that no other method is running, so nothing else accesses
        // the cell.
        unsafe { *self.0.get() = None };
    }
}

/// Names the [`Module`], by defining the functions that `portable/glue.c` calls.
macro_rules! module {
    ($type:ty) => {
        const _: () = {
            static ENTRY: $crate::os::support::Entry<$type> = $crate::os::support::Entry::new();

            /// # Safety
            ///
            /// Only for the kernel to call, as the module's `init`.
            #[no_mangle]
            unsafe extern "C" fn o2ib_os_init() -> i32 {
                // SAFETY: The kernel calls it once, before `o2ib_os_exit`.
                unsafe { ENTRY.init() }
            }

            /// # Safety
            ///
            /// Only for the kernel to call, as the module's `exit`.
            #[no_mangle]
            unsafe extern "C" fn o2ib_os_exit() {
                // SAFETY: The kernel calls it once, after `o2ib_os_init` has returned.
                unsafe { ENTRY.exit() };
            }
        };
    };
}

pub(crate) use module;

/// A kernel `BUG()`, as with the `kernel` crate.
#[panic_handler]
fn panic(info: &PanicInfo<'_>) -> ! {
    let text = Text::<256>::new(format_args!("{info}"));
    loop {
        // SAFETY: The text ends in a NUL.
        unsafe { c::o2ib_bug(text.as_ptr()) };
    }
}
