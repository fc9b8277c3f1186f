// SPDX-License-Identifier: GPL-2.0

//! Counters of which each CPU has its own copy, so that counting needs no atomic instruction.

use super::{alloc, fault, Arc, Result};
use crate::base::errno::Errno;
use crate::bindings as c;

/// # Invariants
///
/// It owns the pointer, which is from `alloc_percpu` and is never followed in Rust.
struct Allocation(*mut u64);

// SAFETY: Any thread may free per-CPU memory.
unsafe impl Send for Allocation {}
// SAFETY: A shared `Allocation` has no methods.
unsafe impl Sync for Allocation {}

impl Drop for Allocation {
    fn drop(&mut self) {
        // SAFETY: We own the allocation, and no `PerCpu` is left to use it.
        unsafe { c::o2ib_free_percpu(self.0) };
    }
}

/// `N` counters, which its clones share. Any context.
///
/// # Invariants
///
/// `first` is the address in `_allocation`, which holds `N` counters for each possible CPU.
#[derive(Clone)]
pub(crate) struct PerCpu<const N: usize> {
    first: usize,
    _allocation: Arc<Allocation>,
}

impl<const N: usize> PerCpu<N> {
    /// May sleep.
    pub(crate) fn new() -> Result<Self> {
        fault::point()?;
        // SAFETY: The call only requires a context that may sleep, as this function does.
        let first = unsafe { c::o2ib_alloc_percpu(N) };
        if first.is_null() {
            return Err(Errno::ENOMEM);
        }
        Ok(Self {
            first: first as usize,
            _allocation: alloc::arc(Allocation(first))?,
        })
    }

    fn counter(&self, index: usize) -> Option<*mut u64> {
        (index < N).then(|| (self.first as *mut u64).wrapping_add(index))
    }

    #[inline(always)]
    pub(crate) fn add(&self, index: usize, amount: u64) {
        if let Some(counter) = self.counter(index) {
            // SAFETY: The counter is within the allocation, and `this_cpu_add` is safe against
            // interrupts and preemption.
            unsafe { c::o2ib_this_cpu_add(counter, amount) };
        }
    }

    /// The sum of a counter over all CPUs.
    pub(crate) fn get(&self, index: usize) -> u64 {
        let Some(counter) = self.counter(index) else {
            return 0;
        };
        // SAFETY: The call has no preconditions.
        let cpus = 0..unsafe { c::o2ib_nr_cpu_ids() };
        // SAFETY: The counter is within the allocation, and the CPU is below `nr_cpu_ids`.
        let each = cpus.map(|cpu| unsafe { c::o2ib_per_cpu_read(counter, cpu) });
        each.fold(0, u64::wrapping_add)
    }
}
