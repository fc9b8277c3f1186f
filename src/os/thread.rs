// SPDX-License-Identifier: GPL-2.0

//! Kernel threads that are joined on drop.

use super::{alloc, check_ptr, fault, reclaim, KBox, Result, Text};
use crate::bindings::{self as c, ffi::c_void};
use core::fmt;
use core::marker::PhantomData;
use core::ptr::NonNull;

/// Proof that the caller is a [`Thread`].
pub(crate) struct Running(PhantomData<*mut ()>);

impl Running {
    /// Whether the thread's handle is being dropped. That also ends any [`super::WaitQueue::wait`].
    pub(crate) fn should_stop(&self) -> bool {
        // SAFETY: `Running` exists only on its kernel thread, and cannot leave it.
        unsafe { c::kthread_should_stop() }
    }
}

/// # Invariants
///
/// We hold a reference to `task`, which runs `body` or has yet to. `free` frees `body`.
pub(crate) struct Thread {
    task: NonNull<c::task_struct>,
    body: *mut c_void,
    free: unsafe fn(*mut c_void),
}

// SAFETY: Any thread may stop the task, and the body is `Send`.
unsafe impl Send for Thread {}

impl Thread {
    /// Starts a thread whose allocations cause no I/O. May sleep.
    pub(crate) fn spawn<F: FnMut(&Running) + Send + 'static>(
        name: fmt::Arguments<'_>,
        body: F,
    ) -> Result<Self> {
        /// # Safety
        ///
        /// `body` points to an `F` that nothing else uses until this returns.
        unsafe extern "C" fn run<F: FnMut(&Running)>(body: *mut c_void) -> i32 {
            // SAFETY: `spawn` passes a boxed `F`, which nothing else uses until this thread has
            // been joined.
            let body = unsafe { &mut *body.cast::<F>() };
            reclaim::without_io(|| body(&Running(PhantomData)));
            0
        }

        /// # Safety
        ///
        /// `body` is a boxed `F` that is not used again.
        unsafe fn free<F>(body: *mut c_void) {
            // SAFETY: The caller guarantees that `body` is a boxed `F` that is not used again.
            drop(unsafe { KBox::from_raw(body.cast::<F>()) });
        }

        fault::point()?;
        let name = Text::<32>::new(name);
        // The handle owns the body, since a thread that is stopped early never runs it.
        let body = KBox::into_raw(alloc::boxed(body)?).cast();
        let task =
            // SAFETY: The name ends in a NUL, and `body` is the thread's until `drop` has joined
            // it.
            check_ptr(unsafe { c::o2ib_kthread_create(Some(run::<F>), body, name.as_ptr()) });
        // SAFETY: There is no thread to use `body`.
        let task = task.inspect_err(|_| unsafe { free::<F>(body) })?;
        // SAFETY: The task has not started, so it is alive.
        unsafe { c::o2ib_get_task_struct(task.as_ptr()) };
        // SAFETY: We hold a reference.
        unsafe { c::wake_up_process(task.as_ptr()) };
        Ok(Self {
            task,
            body,
            free: free::<F>,
        })
    }
}

impl Drop for Thread {
    fn drop(&mut self) {
        // SAFETY: We hold the reference to the kernel thread that `spawn` took, and this releases
        // it.
        unsafe { c::o2ib_kthread_stop_put(self.task.as_ptr()) };
        // SAFETY: The thread has exited.
        unsafe { (self.free)(self.body) };
    }
}

/// Lets other threads run. May sleep.
pub(crate) fn cond_resched() {
    // SAFETY: The call only requires a context that may sleep, as this function does.
    unsafe { c::o2ib_cond_resched() };
}

/// Whether another thread wants this CPU.
pub(crate) fn need_resched() -> bool {
    // SAFETY: It has no preconditions.
    unsafe { c::o2ib_need_resched() }
}
