// SPDX-License-Identifier: GPL-2.0

//! Safe forms of the kernel facilities that the driver uses.

pub(crate) mod alloc;
mod backend;
pub(crate) mod debugfs;
pub(crate) mod fault;
mod gauge;
mod linkage;
mod lock;
pub(crate) mod netdev;
mod pages;
pub(crate) mod params;
mod percpu;
mod queue;
pub(crate) mod reclaim;
mod run_queue;
mod text;
mod thread;
mod timers;
pub(crate) mod trace;
mod wait;
mod wake;

use crate::base::errno::Errno;
use crate::base::time::Instant;
use crate::bindings as c;
use core::ptr::NonNull;

pub(crate) use crate::base::fifo::Fifo;
pub(crate) use backend::*;
pub(crate) use gauge::{Counted, Gauge, StripedGauge};
pub(crate) use linkage::check_linkage;
pub(crate) use lock::IrqLock;
pub(crate) use pages::{DmaDevice, PageOwner, Pages};
pub(crate) use percpu::PerCpu;
pub(crate) use queue::{Node, Queue};
pub(crate) use run_queue::{RunQueue, RunQueueEntry};
pub(crate) use text::Text;
pub(crate) use thread::{cond_resched, need_resched, Running, Thread};
pub(crate) use timers::Timers;
pub(crate) use wait::{UserCount, UserRef, WaitQueue};
pub(crate) use wake::{Broadcast, Wakeup};

pub(crate) type Result<T = ()> = core::result::Result<T, Errno>;

/// An owned value that can be passed to C as one pointer, and recovered from it.
///
/// # Safety
///
/// `from_foreign` must give back the value that `into_foreign` was given.
pub(crate) unsafe trait Foreign: Send + Sized {
    fn into_foreign(self) -> *mut c::ffi::c_void;

    /// # Safety
    ///
    /// `pointer` came from `into_foreign`, and is not used again.
    unsafe fn from_foreign(pointer: *mut c::ffi::c_void) -> Self;
}

/// Converts a C function's result: zero or more, or a negative error.
pub(crate) fn check(status: i32) -> Result {
    Errno::check(status).map(drop)
}

/// Converts a C function's result: an object or an `ERR_PTR`.
pub(crate) fn check_ptr<T>(pointer: *mut T) -> Result<NonNull<T>> {
    match pointer as isize {
        status @ -4095..=-1 => Err(Errno::from_status(status as i32)),
        _ => NonNull::new(pointer).ok_or(Errno::ENOMEM),
    }
}

/// The monotonic clock. Any context.
pub(crate) fn now() -> Instant {
    // SAFETY: It has no preconditions.
    Instant(unsafe { c::ktime_get() } as u64)
}

/// Microseconds since 1970. Any context.
pub(crate) fn wall_clock_micros() -> u64 {
    // SAFETY: It has no preconditions.
    let nanos = unsafe { c::o2ib_ktime_get_real_ns() };
    nanos / 1_000
}

/// Prints a kernel warning with a stack trace, the first time that it is called. Any context.
pub(crate) fn warn_once(text: &str) {
    // SAFETY: It reads no more than that many bytes, which the string has.
    unsafe { c::o2ib_warn_once(text.as_ptr().cast(), text.len().try_into().unwrap_or(0)) };
}

/// Prints an error to the kernel's log, for code that cannot use LNet's. Any context.
pub(crate) fn print_error(line: core::fmt::Arguments<'_>) {
    let text = Text::<320>::new(line);
    // SAFETY: The text ends in a NUL.
    unsafe { c::o2ib_pr_err(text.as_ptr()) };
}

/// Prints an informational line to the kernel's log. Any context.
pub(crate) fn print_info(line: core::fmt::Arguments<'_>) {
    let text = Text::<160>::new(line);
    // SAFETY: The text ends in a NUL.
    unsafe { c::o2ib_pr_info(text.as_ptr()) };
}

/// Keeps the module from ever being unloaded, because something may still call it. Any context.
pub(crate) fn pin_module() {
    // SAFETY: It has no preconditions.
    unsafe { c::o2ib_pin_module() };
}

/// Waits for an RCU-tasks grace period: until every thread that is running now has slept, and so
/// has left any code that does not sleep.
pub(crate) fn wait_for_running_tasks() {
    // SAFETY: The call only requires a context that may sleep, as this function does.
    unsafe { c::o2ib_synchronize_rcu_tasks() };
}

/// Any context.
pub(crate) fn random() -> u64 {
    // SAFETY: It has no preconditions.
    unsafe { c::get_random_u64() }
}
