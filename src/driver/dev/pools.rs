// SPDX-License-Identifier: GPL-2.0

//! Idle send buffers and memory regions, kept for reuse on one CPU partition.
//!
//! Making or destroying a region is a firmware command, so they are made ahead of need and kept long.

use super::idle::{Age, Idle};
use crate::base::errno::Errno;
use crate::os::alloc::{self, BoxedSlice, NumaNode};
use crate::os::{new_spinlock, params, pin_data, pin_init, reclaim, Arc, Result, SpinLock};
use crate::proto::wire::{MAX_EAGER, MAX_HEAD, MAX_MESSAGE, MAX_PAYLOAD};
use crate::rdma::{Buffer, Pd, Region, ToDevice, BUFFER_SIZE, HEAD_SIZE, MAX_CHAIN};
use core::sync::atomic::{AtomicUsize, Ordering::Relaxed};

const _: () = assert!(MAX_MESSAGE == BUFFER_SIZE && MAX_HEAD <= HEAD_SIZE);
const _: () = assert!(MAX_EAGER == MAX_CHAIN * BUFFER_SIZE);

/// The buffers in a chain of each size class. Each but the first fits a power of two, and an RPC's
/// header.
const CLASSES: [usize; 5] = [1, 2, 3, 5, MAX_CHAIN];

/// The most idle items for a partition to keep.
#[derive(Clone, Copy)]
pub(crate) struct Quota {
    /// Of each size class.
    pub(crate) buffers: usize,
    /// Regions beyond it are kept too, for as long as traffic uses them.
    pub(crate) regions: usize,
}

#[pin_data]
struct Class {
    #[pin]
    idle: SpinLock<Idle<Buffer<ToDevice>>>,
}

/// All its methods may sleep.
#[pin_data]
pub(crate) struct Pools {
    /// One for each of [`CLASSES`].
    buffers: BoxedSlice<Arc<Class>>,
    #[pin]
    regions: SpinLock<Idle<Region>>,
    /// The slower kind of region, only for sinks with holes.
    #[pin]
    gap_regions: SpinLock<Idle<Region>>,
    /// Regions that are never given up.
    floor: AtomicUsize,
    /// Transfers that have gone without a region since the last [`Pools::replenish`].
    misses: AtomicUsize,
    quota: Quota,
    pub(crate) node: NumaNode,
    pub(crate) pd: Arc<Pd>,
}

impl Pools {
    pub(crate) fn new(pd: &Arc<Pd>, node: NumaNode, quota: Quota) -> Result<Arc<Self>> {
        let buffers = BoxedSlice::try_new(CLASSES.len(), || {
            alloc::shared(
                pin_init!(Class { idle <- new_spinlock!(Idle::new(), "ko2iblnd::buffers") }),
            )
        })?;
        alloc::shared(pin_init!(Self {
            buffers,
            regions <- new_spinlock!(Idle::new(), "ko2iblnd::regions"),
            gap_regions <- new_spinlock!(Idle::new(), "ko2iblnd::gap_regions"),
            floor: AtomicUsize::new(0),
            misses: AtomicUsize::new(0),
            quota,
            node,
            pd: pd.clone(),
        }))
    }

    /// Raises the floor to `regions`, within the quota, and makes the difference.
    pub(crate) fn reserve(&self, regions: usize) -> Result {
        let wanted = regions.min(self.quota.regions);
        let had = self.floor.fetch_max(wanted, Relaxed);
        self.make_regions(wanted.saturating_sub(had))
            .inspect_err(|_| self.floor.store(had, Relaxed))
    }

    fn new_region(&self, gaps: bool) -> Result<Region> {
        reclaim::unless_exhausted(|| Region::new(&self.pd, MAX_PAYLOAD, gaps))
    }

    fn make_regions(&self, count: usize) -> Result {
        (0..count).try_for_each(|_| {
            self.new_region(false)
                .map(|region| self.keep_region(region))
        })
    }

    /// The smallest class with chains of at least `count`, and their length.
    fn class(&self, count: usize) -> Option<(&Class, usize)> {
        let mut classes = self.buffers.iter().map(|class| &**class).zip(CLASSES);
        classes.find(|(_, size)| *size >= count)
    }

    /// Memory for a payload of `len` bytes. If none is idle, `admit` may forbid making it.
    pub(crate) fn buffer(
        &self,
        len: usize,
        admit: impl FnOnce() -> Result,
    ) -> Result<Buffer<ToDevice>> {
        let (class, size) = self
            .class(len.div_ceil(BUFFER_SIZE))
            .ok_or(Errno::EMSGSIZE)?;
        let idle = class.idle.lock().pop();
        let make = || Buffer::chain(&self.pd.dma, self.node, size);
        idle.map_or_else(|| admit().and_then(|()| reclaim::with_reserves(make)), Ok)
    }

    /// A region for a sink, which has holes if `has_gaps`.
    pub(crate) fn region(&self, has_gaps: bool) -> Result<Region> {
        let gaps = has_gaps && params::use_fastreg_gaps() == 1 && self.pd.device().attrs.gaps;
        let idle = self.regions_of(gaps).lock().pop();
        idle.map_or_else(|| self.new_region(gaps), Ok)
    }

    /// A region for a transfer that can do without, so writeback never waits for one to be made.
    pub(crate) fn spare_region(&self) -> Option<Region> {
        let idle = self.regions.lock().pop();
        if idle.is_none() {
            self.misses.fetch_add(1, Relaxed);
        }
        idle
    }

    fn regions_of(&self, gaps: bool) -> &SpinLock<Idle<Region>> {
        if gaps {
            &self.gap_regions
        } else {
            &self.regions
        }
    }

    pub(crate) fn keep_buffer(&self, buffer: Buffer<ToDevice>) {
        if let Some((class, _)) = self.class(buffer.count()) {
            Idle::keep(&class.idle, buffer, self.quota.buffers);
        }
    }

    pub(crate) fn keep_region(&self, region: Region) {
        Idle::keep(self.regions_of(region.takes_gaps()), region, usize::MAX);
    }

    /// Makes some of the regions that transfers have missed.
    pub(super) fn replenish(&self) -> Result {
        self.make_regions(self.misses.swap(0, Relaxed).min(self.floor.load(Relaxed)))
    }

    /// Frees what has lain unused since the last call for this `age`.
    pub(super) fn trim(&self, age: Age) {
        let (regions, gap_regions) = match age {
            Age::Short => (self.quota.regions, self.quota.regions),
            Age::Long => (self.floor.load(Relaxed), 0),
        };
        self.buffers
            .iter()
            .for_each(|class| Idle::trim(&class.idle, age, 0));
        Idle::trim(&self.regions, age, regions);
        Idle::trim(&self.gap_regions, age, gap_regions);
    }
}
