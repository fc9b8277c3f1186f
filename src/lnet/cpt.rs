// SPDX-License-Identifier: GPL-2.0

//! LNet's CPU partitions.

use crate::bindings as c;
use crate::os::alloc::NumaNode;
use crate::os::{check, Result, Running};

/// # Invariants
///
/// The number is below the count of partitions, which never changes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Cpt(u32);

impl Cpt {
    pub(crate) fn all() -> impl ExactSizeIterator<Item = Self> + Clone {
        // SAFETY: It has no preconditions.
        (0..unsafe { c::o2ib_shim_cpt_count() }).map(Self)
    }

    pub(crate) fn number(self) -> u32 {
        self.0
    }

    pub(crate) fn node(self) -> NumaNode {
        // SAFETY: The partition exists, and its node is the kernel's number or none.
        unsafe { NumaNode::new(c::o2ib_shim_cpt_node(self.0)) }
    }

    /// The number of the partition's online CPUs, which may be 0.
    pub(crate) fn cpus(self) -> u32 {
        // SAFETY: The partition exists, and its mask lives as long as LNet.
        unsafe { c::o2ib_cpus_online_in(c::o2ib_shim_cpt_mask(self.0)) }
    }

    /// One of the partition's online CPUs. Successive values of `index` cycle through them.
    pub(crate) fn cpu(self, index: u64) -> u32 {
        let nth = index.checked_rem(self.cpus().into()).unwrap_or_default() as u32;
        // SAFETY: The partition exists, and its mask lives as long as LNet.
        unsafe { c::o2ib_nth_online_cpu_in(c::o2ib_shim_cpt_mask(self.0), nth) }
    }

    /// Binds the calling thread to the partition. Sleeps.
    pub(crate) fn bind(self, _: &Running) -> Result {
        // SAFETY: The partition exists, and the thread is ours.
        check(unsafe { c::o2ib_shim_cpt_bind(self.0) })
    }
}
