// SPDX-License-Identifier: GPL-2.0

//! Message memory that stays DMA-mapped for an adapter, without keeping it from being removed.
//!
//! LNet can hold a received message indefinitely. So each mapping is on a list, and the protection
//! domain unmaps those that remain when it is dropped. The bytes stay readable.

use super::{Device, DeviceRef};
use crate::base::errno::Errno;
use crate::bindings as c;
use crate::os::alloc::{self, Block, NumaNode};
use crate::os::{fault, new_spinlock, pin_data, pin_init, Arc, KBox, Result, SpinLock};
use core::mem::ManuallyDrop;
use core::ptr::{self, addr_of_mut};
use core::sync::atomic::{AtomicBool, Ordering::SeqCst};

/// A block's DMA mapping, and its links in the list of its [`Dma`], whose lock protects it.
#[derive(Clone, Copy)]
struct Entry {
    prev: *mut Entry,
    next: *mut Entry,
    addr: u64,
    size: usize,
    direction: c::dma_data_direction,
}

/// # Invariants
///
/// Unless `device` is null it is a registered adapter, and `head` lists the blocks mapped for it.
struct List {
    device: *mut c::ib_device,
    head: *mut Entry,
}

// SAFETY: Any thread may map and unmap.
unsafe impl Send for List {}

/// Lists the blocks that are mapped for an adapter, until its [`super::Pd`] is dropped.
#[pin_data]
pub(super) struct Dma {
    #[pin]
    list: SpinLock<List>,
    device: Arc<Device>,
    lost: AtomicBool,
}

/// The means to sync the blocks of one [`Dma`], which has not been revoked.
///
/// # Invariants
///
/// For `'a`, `dma` is not revoked and `device` is its adapter.
#[derive(Clone, Copy)]
pub(super) struct LiveDma<'a> {
    pub(super) dma: &'a Arc<Dma>,
    pub(super) device: *mut c::ib_device,
    /// The lkey that gives local access to all mapped memory.
    pub(super) lkey: u32,
}

impl Dma {
    /// # Safety
    ///
    /// If any block is made with it, [`Dma::revoke`] is called before `open` is dropped.
    pub(super) unsafe fn new(open: &DeviceRef) -> Result<Arc<Self>> {
        let list = List {
            device: open.raw(),
            head: ptr::null_mut(),
        };
        alloc::shared(pin_init!(Self {
            list <- new_spinlock!(list, "ko2iblnd::dma"),
            device: open.device().clone(),
            lost: AtomicBool::new(false),
        }))
    }

    /// Records that a queue pair could not be stopped. The adapter may go on using any block, so
    /// from now on none is unmapped or freed.
    pub(super) fn lose(&self) {
        self.lost.store(true, SeqCst);
    }

    pub(super) fn is_lost(&self) -> bool {
        self.lost.load(SeqCst)
    }

    /// # Safety
    ///
    /// None of its blocks will be posted or synced again, and none is posted now unless
    /// [`Dma::lose`] has been called.
    pub(super) unsafe fn revoke(&self) {
        loop {
            let mut list = self.list.lock();
            let first = list.head;
            if first.is_null() {
                list.device = ptr::null_mut();
                return;
            }
            // SAFETY: `first` is on the list, and the caller guarantees that no block is posted
            // unless the `Dma` is lost.
            unsafe { self.unmap(&mut list, first) };
        }
    }

    /// Takes an entry off the list and unmaps it. Does nothing if it is not on the list.
    ///
    /// # Safety
    ///
    /// `list` is ours. `entry` is live and on no other list, and its block is not posted unless
    /// this is lost.
    unsafe fn unmap(&self, list: &mut List, entry: *mut Entry) {
        // SAFETY: The caller guarantees that `entry` is live, and holds the lock that protects it.
        let Entry {
            prev,
            next,
            addr,
            size,
            direction,
        } = unsafe { *entry };
        if prev.is_null() && list.head != entry {
            return;
        }
        // SAFETY: It and its neighbours are on the list, so live, and we hold the lock.
        unsafe {
            (*entry).prev = ptr::null_mut();
            *(if prev.is_null() {
                addr_of_mut!(list.head)
            } else {
                addr_of_mut!((*prev).next)
            }) = next;
            if !next.is_null() {
                (*next).prev = prev;
            }
        }
        if !self.is_lost() {
            // SAFETY: The list was not empty, so the adapter is registered, and this is its
            // mapping. The caller guarantees that the device has finished with the block.
            unsafe { c::o2ib_ib_dma_unmap_single(list.device, addr, size, direction) };
        }
        self.device.resources.pinned_bytes.sub(size);
    }
}

/// A block of memory that is mapped for one `DIRECTION`. It may be dropped under a spinlock.
///
/// # Invariants
///
/// We own the box `entry`, which is shared with `dma`. Until that is revoked, `bytes` is mapped at
/// `addr`. The device accesses the bytes only while a send or receive queue owns the block.
pub(super) struct DmaBlock<const DIRECTION: c::dma_data_direction> {
    bytes: ManuallyDrop<Block>,
    addr: u64,
    dma: Arc<Dma>,
    entry: *mut Entry,
}

// SAFETY: It owns the bytes, and the entry is used only under the list's lock.
unsafe impl<const DIRECTION: c::dma_data_direction> Send for DmaBlock<DIRECTION> {}

impl<const DIRECTION: c::dma_data_direction> DmaBlock<DIRECTION> {
    /// May sleep.
    pub(super) fn new(live: LiveDma<'_>, size: usize, node: NumaNode) -> Result<Self> {
        let (room, bytes) = (alloc::box_for()?, Block::new(size, node)?);
        fault::point()?;
        // SAFETY: The adapter is registered, and the bytes are in the kernel's linear map. They are unmapped
        // before they are freed.
        let (addr, error) = unsafe {
            let addr =
                c::o2ib_ib_dma_map_single(live.device, bytes.as_ptr().cast(), size, DIRECTION);
            (addr, c::o2ib_ib_dma_mapping_error(live.device, addr))
        };
        if error != 0 {
            return Err(Errno::ENOMEM);
        }
        live.dma.device.resources.pinned_bytes.add(size);
        let mut list = live.dma.list.lock();
        let (prev, next, direction) = (ptr::null_mut(), list.head, DIRECTION);
        let entry = KBox::into_raw(KBox::write(
            room,
            Entry {
                prev,
                next,
                addr,
                size,
                direction,
            },
        ));
        if !next.is_null() {
            // SAFETY: The old head is on the list, so live, and we hold the lock.
            unsafe { (*next).prev = entry };
        }
        list.head = entry;
        Ok(Self {
            bytes: ManuallyDrop::new(bytes),
            addr,
            dma: live.dma.clone(),
            entry,
        })
    }

    pub(super) fn size(&self) -> usize {
        self.bytes.size()
    }

    /// The bytes. The owner must not ask for them while they are posted to a receive queue.
    pub(super) fn bytes(&self) -> &[u8] {
        self.bytes.bytes()
    }

    /// `len` bytes at `offset`, which must not be part of a posted request. The device may be
    /// reading the block's other bytes.
    #[inline(always)]
    pub(super) fn part_mut(&mut self, offset: usize, len: usize) -> Option<&mut [u8]> {
        let start = self.bytes.as_ptr().wrapping_add(offset);
        self.holds(offset, len).then(|| {
            // SAFETY: The range is within the block, which we own, and is borrowed exclusively. A
            // send queue, the only owner of a posted block that calls this, asks only for free cells.
            unsafe { core::slice::from_raw_parts_mut(start, len) }
        })
    }

    fn holds(&self, offset: usize, len: usize) -> bool {
        offset
            .checked_add(len)
            .is_some_and(|end| end <= self.size())
    }

    pub(super) fn belongs_to(&self, live: LiveDma<'_>) -> bool {
        Arc::ptr_eq(&self.dma, live.dma)
    }

    /// The address of `len` bytes at `offset`, if they are in range and mapped by `live`.
    #[inline(always)]
    fn address(&self, live: LiveDma<'_>, offset: usize, len: usize) -> Option<u64> {
        (self.belongs_to(live) && self.holds(offset, len))
            .then(|| self.addr.wrapping_add(offset as u64))
    }

    /// Syncs `len` bytes at `offset` for the device, and returns their `ib_sge`. Returns `None` if
    /// they are out of range or mapped for another protection domain.
    #[inline(always)]
    pub(super) fn sync_for_device(
        &self,
        live: LiveDma<'_>,
        offset: usize,
        len: usize,
    ) -> Option<c::ib_sge> {
        let (addr, length, lkey) = (self.address(live, offset, len)?, len as u32, live.lkey);
        // SAFETY: `address` has checked that the bytes are mapped for this open adapter.
        unsafe { c::o2ib_ib_dma_sync_single_for_device(live.device, addr, len, DIRECTION) };
        Some(c::ib_sge { addr, length, lkey })
    }

    /// Syncs for the CPU `len` bytes at `offset` that the device has finished with.
    #[inline(always)]
    pub(super) fn sync_for_cpu(&self, live: LiveDma<'_>, offset: usize, len: usize) {
        if let Some(addr) = self.address(live, offset, len) {
            // SAFETY: `address` has checked that the bytes are mapped for this open adapter.
            unsafe { c::o2ib_ib_dma_sync_single_for_cpu(live.device, addr, len, DIRECTION) };
        }
    }
}

impl<const DIRECTION: c::dma_data_direction> Drop for DmaBlock<DIRECTION> {
    #[cold]
    fn drop(&mut self) {
        // SAFETY: `new` put the entry on this list and no other. A posted block is dropped only
        // after its queue pairs have stopped, or the `Dma` has been marked as lost.
        unsafe { self.dma.unmap(&mut self.dma.list.lock(), self.entry) };
        // SAFETY: It is our box, and is now on no list.
        drop(unsafe { KBox::from_raw(self.entry) });
        if !self.dma.is_lost() {
            // SAFETY: The bytes are unmapped, and are not used again.
            unsafe { ManuallyDrop::drop(&mut self.bytes) };
        }
    }
}
