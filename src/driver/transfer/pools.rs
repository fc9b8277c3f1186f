// SPDX-License-Identifier: GPL-2.0

//! Idle transfers and memory regions, kept for reuse on one CPU partition.
//!
//! An idle transfer keeps its send buffer and its scatterlist, so a message in steady traffic
//! allocates nothing. Making or destroying a region is a firmware command, so they are made ahead of
//! need and kept long.

use super::idle::{Age, Idle};
use super::{Class, Transfer, IN_USE};
use crate::lnet::cpt::Cpt;
use crate::os::alloc::{self, NumaNode};
use crate::os::{new_spinlock, params, pin_data, pin_init, reclaim};
use crate::os::{Arc, Fifo, Gauge, Node, Result, SpinLock};
use crate::proto::wire::MAX_PAYLOAD;
use crate::rdma::{Pd, Region};
use core::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// The most idle items for a partition to keep.
#[derive(Clone, Copy)]
pub(crate) struct Quota {
    /// The limit on transfers, in each [`Class`].
    pub(crate) transfers: usize,
    /// The limit on regions. More are kept for as long as traffic uses them.
    pub(crate) regions: usize,
}

/// The pools of one CPU partition. All its methods but [`Pools::take`] may sleep.
#[pin_data]
pub(crate) struct Pools {
    #[pin]
    transfers: SpinLock<[Idle<Transfer>; Class::COUNT]>,
    /// Ordinary regions, and those of the slower type that supports gaps, which are used only for
    /// sinks that have them.
    #[pin]
    regions: SpinLock<[Idle<Region>; 2]>,
    /// The number of regions that are never freed.
    floor: AtomicUsize,
    /// Regions that were lacking or were destroyed since the last [`Pools::replenish`].
    misses: AtomicUsize,
    quota: Quota,
    in_use: &'static Gauge,
    pub(crate) node: NumaNode,
    pub(crate) pd: Arc<Pd>,
}

/// Frees those objects in one of `stacks` that have not been needed since the last call for this
/// `age`, except for `floor` of them.
fn trim<T, const N: usize>(stacks: &SpinLock<[Idle<T>; N]>, index: usize, age: Age, floor: usize) {
    let unused = stacks
        .lock()
        .get_mut(index)
        .map_or(0, |idle| idle.unused(age));
    for _ in floor..unused {
        let item = stacks.lock().get_mut(index).and_then(Idle::pop);
        drop(item);
    }
}

impl Pools {
    pub(crate) fn new(pd: &Arc<Pd>, cpt: Cpt, quota: Quota) -> Result<Arc<Self>> {
        alloc::shared(pin_init!(Self {
            transfers <- new_spinlock!(core::array::from_fn(|_| Idle::new()), "ko2iblnd::transfers"),
            regions <- new_spinlock!([Idle::new(), Idle::new()], "ko2iblnd::regions"),
            floor: AtomicUsize::new(0),
            misses: AtomicUsize::new(0),
            quota,
            in_use: IN_USE.stripe(cpt.number()),
            node: cpt.node(),
            pd: pd.clone(),
        }))
    }

    /// An idle transfer with a send buffer of this class. Does not sleep.
    #[inline(always)]
    pub(crate) fn take(&self, class: Class) -> Option<Node<Transfer>> {
        let mut transfer = self.transfers.lock().get_mut(class.0 as usize)?.pop()?;
        transfer.counted = Some(self.in_use.count());
        Some(transfer)
    }

    /// Keeps a transfer that holds no message, or frees it if there are enough.
    #[inline(always)]
    pub(super) fn keep(&self, mut transfer: Node<Transfer>) {
        transfer.counted = None;
        let mut stacks = self.transfers.lock();
        match stacks.get_mut(transfer.class().0 as usize) {
            Some(idle) if idle.stack.len() < self.quota.transfers => {
                idle.stack.push_front(transfer)
            }
            _ => drop(stacks),
        }
    }

    /// Raises the floor to `regions`, within the quota, and allocates the additional ones.
    pub(crate) fn reserve(&self, regions: usize) -> Result {
        let wanted = regions.min(self.quota.regions);
        let had = self.floor.fetch_max(wanted, Relaxed);
        self.make_regions(wanted.saturating_sub(had))
            .inspect_err(|_| self.floor.store(had, Relaxed))
    }

    #[cold]
    fn new_region(&self, gaps: bool) -> Result<Node<Region>> {
        reclaim::unless_exhausted(|| Region::new(&self.pd, MAX_PAYLOAD, gaps))
    }

    fn make_regions(&self, count: usize) -> Result {
        (0..count).try_for_each(|_| {
            self.new_region(false)
                .map(|region| self.keep_region(region))
        })
    }

    fn idle_region(&self, gaps: bool) -> Option<Node<Region>> {
        self.regions.lock().get_mut(usize::from(gaps))?.pop()
    }

    /// An idle or new region for a sink. If the sink `has_gaps`, it supports those when the adapter
    /// and `use_fastreg_gaps` allow.
    pub(super) fn region(&self, has_gaps: bool) -> Result<Node<Region>> {
        let gaps = has_gaps && params::use_fastreg_gaps() == 1 && self.pd.device().attrs.gaps;
        self.idle_region(gaps)
            .map_or_else(|| self.new_region(gaps), Ok)
    }

    /// An idle region, for a transfer that can do without one. It never allocates, so that
    /// writeback does not wait for the firmware.
    pub(super) fn spare_region(&self) -> Option<Node<Region>> {
        let idle = self.idle_region(false);
        if idle.is_none() {
            self.note_missing_region();
        }
        idle
    }

    /// Has [`Pools::replenish`] make one more region.
    pub(super) fn note_missing_region(&self) {
        self.misses.fetch_add(1, Relaxed);
    }

    pub(super) fn keep_region(&self, region: Node<Region>) {
        let [plain, gaps] = &mut *self.regions.lock();
        if region.takes_gaps() { gaps } else { plain }
            .stack
            .push_front(region);
    }

    /// Allocates the regions that have been noted as missing, up to `floor` of them.
    pub(crate) fn replenish(&self) -> Result {
        self.make_regions(self.misses.swap(0, Relaxed).min(self.floor.load(Relaxed)))
    }

    /// Frees the transfers and regions that have not been needed since the last call for this `age`.
    pub(crate) fn trim(&self, age: Age) {
        let (regions, gap_regions) = match age {
            Age::Short => (self.quota.regions, self.quota.regions),
            Age::Long => (self.floor.load(Relaxed), 0),
        };
        (0..Class::COUNT).for_each(|class| trim(&self.transfers, class, age, 0));
        trim(&self.regions, 0, age, regions);
        trim(&self.regions, 1, age, gap_regions);
    }
}
