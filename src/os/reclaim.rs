// SPDX-License-Identifier: GPL-2.0

//! What allocations do when memory is short.
//!
//! An ordinary allocation waits until memory is free. That is for ever if all memory is dirty and
//! only the waiting thread can complete the writeback.

use super::{now, Result};
use crate::base::errno::Errno;
use crate::base::shortage::Shortage;
use crate::base::time::Duration;
use crate::bindings as c;

/// How often a waiting thread looks for memory.
const PAUSE_MILLIS: u32 = 4;
/// No further round of direct reclaim begins after this much time.
const RECLAIM_TIME: Duration = Duration::millis(10);

static SHORTAGE: Shortage = Shortage::new();

/// Runs `work` such that no allocation in it starts I/O: we may be what writeback is waiting for.
#[inline(always)]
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

/// Whether a page can be had outside the reserves, after one round of direct reclaim if `reclaims`.
/// If not, `kswapd` has been woken.
fn has_page(reclaims: bool) -> bool {
    // SAFETY: This only allocates, and every caller may sleep.
    let page = unsafe { c::o2ib_get_unreserved_page(reclaims) };
    // SAFETY: It is the page that we have just been given, or 0, which is ignored.
    unsafe { c::o2ib_free_page(page) };
    page != 0
}

/// Runs direct reclaim for a short time, and returns whether that made a page available. One round
/// frees only a few dozen pages, and those first go to refill the reserves.
fn reclaim() -> bool {
    // SAFETY: Both only read fields of the current task.
    let (is_reclaiming, reserves) = unsafe { (c::o2ib_in_reclaim(), c::o2ib_memalloc_flag()) };
    if is_reclaiming {
        return false;
    }
    // A task with PF_MEMALLOC never enters direct reclaim, so clear the flag meanwhile. This task
    // has no `reclaim_state`, so it is neither kswapd nor in direct reclaim, which would recurse.
    // SAFETY: It clears at most PF_MEMALLOC of the current task, and only until the call below.
    unsafe { c::o2ib_toggle_task_flags(reserves) };
    let deadline = now().after(RECLAIM_TIME);
    let mut found = has_page(true);
    while !found && now() < deadline {
        found = has_page(true);
    }
    // SAFETY: It gives the current task back the flag that it had.
    unsafe { c::o2ib_toggle_task_flags(reserves) };
    found
}

/// Checks for free memory, with direct reclaim if need be, and records the result in [`SHORTAGE`].
fn is_free() -> bool {
    if !has_page(false) {
        if !SHORTAGE.is_worth_reclaiming(now()) {
            return false;
        }
        if !reclaim() {
            SHORTAGE.reclaim_failed(now());
            return false;
        }
    }
    SHORTAGE.end(now());
    true
}

/// Waits for memory outside the reserves, but fails once a [`Shortage`] has lasted too long.
pub(crate) fn wait_for_memory() -> Result {
    while !is_free() {
        if !SHORTAGE.is_worth_waiting(now()) {
            return Err(Errno::ENOMEM);
        }
        // SAFETY: The call only requires a context that may sleep, as this function does.
        unsafe { c::o2ib_msleep(PAUSE_MILLIS) };
    }
    Ok(())
}

/// As [`wait_for_memory`], but cheap enough for every message: it looks at most once a millisecond
/// while memory is plentiful.
pub(crate) fn admit_message() -> Result {
    if SHORTAGE.was_just_free(now()) {
        return Ok(());
    }
    wait_for_memory()
}

/// Whether direct reclaim has failed within the last second.
#[inline(always)]
pub(crate) fn is_short() -> bool {
    let now = now();
    if !SHORTAGE.was_just_free(now) {
        is_free();
    }
    SHORTAGE.is_acute(now)
}

/// Runs `work`, which calls LNet, [`with_reserves`] only if memory is short. LNet's debug log gets
/// no new page for a task that uses the reserves, and overwrites its oldest instead.
pub(crate) fn with_reserves_if_short<R>(work: impl FnOnce() -> R) -> R {
    if is_short() {
        return with_reserves(work);
    }
    work()
}

/// As [`with_reserves_if_short`], for `work` that gives LNet a peer's message. Peers decide how
/// many of those there are, so only a limited number may use the reserves in each shortage. The
/// rest wait for memory, as with the C driver, and so does one that a router forwards: unless it
/// `is_for_us`, a message frees none of this node's memory.
#[inline(always)]
pub(crate) fn for_arrival<R>(is_for_us: bool, work: impl FnOnce() -> R) -> R {
    if is_for_us && is_short() && SHORTAGE.admit_arrival() {
        return with_reserves(work);
    }
    work()
}

/// Runs `work`, which allocates a few pages at most, unless [`wait_for_memory`] fails.
pub(crate) fn unless_exhausted<R>(work: impl FnOnce() -> Result<R>) -> Result<R> {
    wait_for_memory()?;
    with_reserves(work)
}
