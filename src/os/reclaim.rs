// SPDX-License-Identifier: GPL-2.0

//! What allocations do when memory is short.
//!
//! An ordinary one waits until there is some: for ever, if all of it is dirty and only the waiting
//! thread can finish the writes.

use super::{now, Result};
use crate::base::errno::Errno;
use crate::base::shortage::Shortage;
use crate::bindings as c;

/// How often a waiting thread looks for memory.
const PAUSE_MILLIS: u32 = 4;

static SHORTAGE: Shortage = Shortage::new();

/// Runs `work` such that no allocation in it starts I/O: we may be what writeback is waiting for.
pub(crate) fn without_io<R>(work: impl FnOnce() -> R) -> R {
    // SAFETY: It only sets a flag of the current task.
    let saved = unsafe { c::o2ib_memalloc_noio_save() };
    let result = work();
    // SAFETY: `saved` is from the matching call, on this task.
    unsafe { c::o2ib_memalloc_noio_restore(saved) };
    result
}

/// Runs `work` such that its allocations never wait for reclaim, and use the kernel's reserves if
/// nothing else is free. The caller must bound what it takes.
pub(crate) fn with_reserves<R>(work: impl FnOnce() -> R) -> R {
    // SAFETY: It only sets a flag of the current task.
    let saved = unsafe { c::o2ib_memalloc_noreclaim_save() };
    let result = work();
    // SAFETY: `saved` is from the matching call, on this task.
    unsafe { c::o2ib_memalloc_noreclaim_restore(saved) };
    result
}

/// Whether a page is free outside the reserves. If not, `kswapd` has been woken.
fn is_free() -> bool {
    // SAFETY: It has no preconditions.
    let page = unsafe { c::o2ib_get_free_page_nowait() };
    // SAFETY: It is the page that we have just been given, or 0, which is ignored.
    unsafe { c::o2ib_free_page(page) };
    page != 0
}

/// Waits for memory outside the reserves, but fails once a [`Shortage`] has lasted too long.
pub(crate) fn wait_for_memory() -> Result {
    while !is_free() {
        if !SHORTAGE.is_worth_waiting(now()) {
            return Err(Errno::ENOMEM);
        }
        // SAFETY: It has no preconditions beyond the context.
        unsafe { c::o2ib_msleep(PAUSE_MILLIS) };
    }
    SHORTAGE.end();
    Ok(())
}

/// Runs `work`, which allocates a few pages at most, unless [`wait_for_memory`] fails.
pub(crate) fn unless_exhausted<R>(work: impl FnOnce() -> Result<R>) -> Result<R> {
    wait_for_memory()?;
    with_reserves(work)
}
