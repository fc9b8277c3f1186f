// SPDX-License-Identifier: GPL-2.0

//! Idle send buffers and memory regions, kept for reuse on one CPU partition.
//!
//! Making or destroying a region is a firmware command, so they are made ahead of need and kept
//! long.

use super::idle::{Age, Idle};
use crate::base::errno::Errno;
use crate::os::alloc::{self, BoxedSlice, NumaNode};
use crate::os::{new_spinlock, params, pin_data, pin_init, reclaim, Arc, Result, SpinLock};
use crate::proto::wire::{MAX_EAGER, MAX_HEAD, MAX_MESSAGE, MAX_PAYLOAD};
use crate::rdma::{Buffer, Pd, Region, ToDevice, BUFFER_SIZE, HEAD_SIZE, MAX_CHAIN};
use core::sync::atomic::{AtomicUsize, Ordering::Relaxed};

const _: () = assert!(MAX_MESSAGE == BUFFER_SIZE && MAX_HEAD <= HEAD_SIZE);
const _: () = assert!(MAX_EAGER == MAX_CHAIN * BUFFER_SIZE);

/// The number of buffers in a chain of each size class. Each class but the first holds a power of
/// two of data plus an RPC's header.
const CLASSES: [usize; 5] = [1, 2, 3, 5, MAX_CHAIN];

/// The most idle items for a partition to keep.
#[derive(Clone, Copy)]
pub(crate) struct Quota {
    /// The limit on send buffers, in each size class.
    pub(crate) buffers: usize,
    /// The limit on regions. More are kept for as long as traffic uses them.
    pub(crate) regions: usize,
}

#[pin_data]
struct Class {
    #[pin]
    idle: SpinLock<Idle<Buffer<ToDevice>>>,
}

/// The pools of one CPU partition. All its methods may sleep.
#[pin_data]
pub(crate) struct Pools {
    /// One for each of [`CLASSES`].
    buffers: BoxedSlice<Arc<Class>>,
    #[pin]
    regions: SpinLock<Idle<Region>>,
    /// Regions of the slower type that supports gaps, used only for sinks that have them.
    #[pin]
    gap_regions: SpinLock<Idle<Region>>,
    /// The number of regions that are never freed.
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

    /// Raises the floor to `regions`, within the quota, and allocates the additional ones.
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

    /// A send buffer for a payload of `len` bytes. If none is idle, allocates one unless `admit`
    /// fails.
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

    /// An idle or new region for a sink. If the sink `has_gaps`, it supports those when the adapter
    /// and `use_fastreg_gaps` allow.
    pub(crate) fn region(&self, has_gaps: bool) -> Result<Region> {
        let gaps = has_gaps && params::use_fastreg_gaps() == 1 && self.pd.device().attrs.gaps;
        let idle = self.regions_of(gaps).lock().pop();
        idle.map_or_else(|| self.new_region(gaps), Ok)
    }

    /// An idle region, for a transfer that can do without one. It never allocates, so that
    /// writeback does not wait for the firmware.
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

    /// Allocates a region for each time that [`Pools::spare_region`] had none, up to `floor` of
    /// them.
    pub(super) fn replenish(&self) -> Result {
        self.make_regions(self.misses.swap(0, Relaxed).min(self.floor.load(Relaxed)))
    }

    /// Frees the buffers and regions that have not been needed since the last call for this `age`.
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
