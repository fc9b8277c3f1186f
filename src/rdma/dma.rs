// SPDX-License-Identifier: GPL-2.0

//! The DMA mappings of message buffers, which must not keep an adapter from being removed.
//!
//! LNet can hold a received message indefinitely. So each mapping is on a list, and the protection
//! domain unmaps those that remain when it is dropped. The bytes stay readable.

use super::{Device, DeviceRef};
use crate::base::errno::Errno;
use crate::bindings as c;
use crate::os::{alloc, new_spinlock, pin_data, pin_init, Arc, Result, SpinLock};
use core::ptr::{self, addr_of_mut};
use core::sync::atomic::{AtomicBool, Ordering::SeqCst};

/// The bytes in every [`super::Buffer`].
pub(crate) const BUFFER_SIZE: usize = 4096;

/// A buffer's DMA mapping, and its links in the list of its [`Dma`], whose lock protects them.
pub(super) struct Mapped {
    prev: *mut Mapped,
    next: *mut Mapped,
    pub(super) addr: u64,
    pub(super) direction: c::dma_data_direction,
}

impl Mapped {
    /// A mapping that has no address yet, and is on no list.
    pub(super) fn new(direction: c::dma_data_direction) -> Self {
        Self {
            prev: ptr::null_mut(),
            next: ptr::null_mut(),
            addr: 0,
            direction,
        }
    }
}

/// # Invariants
///
/// Unless `device` is null it is a registered adapter, and `head` lists the buffers mapped for it.
struct List {
    device: *mut c::ib_device,
    head: *mut Mapped,
}

// SAFETY: Any thread may map and unmap.
unsafe impl Send for List {}

/// Maps buffers for an adapter and lists them, until its [`super::Pd`] is dropped.
#[pin_data]
pub(crate) struct Dma {
    #[pin]
    list: SpinLock<List>,
    device: Arc<Device>,
    lost: AtomicBool,
}

impl Dma {
    /// # Safety
    ///
    /// If any buffer is made with it, [`Dma::revoke`] is called before `open` is dropped.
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

    /// Records that a queue pair could not be stopped. The adapter may go on using any buffer, so
    /// from now on none is unmapped or freed.
    pub(super) fn lose(&self) {
        self.lost.store(true, SeqCst);
    }

    pub(super) fn is_lost(&self) -> bool {
        self.lost.load(SeqCst)
    }

    /// # Safety
    ///
    /// None of its buffers will be posted again, and none is posted now unless [`Dma::lose`] has
    /// been called.
    pub(super) unsafe fn revoke(&self) {
        loop {
            let mut list = self.list.lock();
            let first = list.head;
            if first.is_null() {
                list.device = ptr::null_mut();
                return;
            }
            // SAFETY: `first` is on the list, and the caller guarantees that no buffer is posted
            // unless the `Dma` is lost.
            unsafe { self.unlink(&mut list, first) };
        }
    }

    /// Maps a buffer's bytes, and lists it.
    ///
    /// # Safety
    ///
    /// `mapped` is new, and `bytes` is from `kmalloc`. Both stay in place until [`Dma::unmap`].
    pub(super) unsafe fn map(&self, mapped: *mut Mapped, bytes: *mut [u8; BUFFER_SIZE]) -> Result {
        let mut list = self.list.lock();
        if list.device.is_null() {
            return Err(Errno::ENODEV);
        }
        // SAFETY: `list.device` is not null, so the adapter is registered. The caller guarantees
        // that `mapped` is live, and that `bytes` is from `kmalloc` and stays in place.
        let addr = unsafe {
            c::o2ib_ib_dma_map_single(list.device, bytes.cast(), BUFFER_SIZE, (*mapped).direction)
        };
        // SAFETY: The adapter is registered.
        if unsafe { c::o2ib_ib_dma_mapping_error(list.device, addr) } != 0 {
            return Err(Errno::ENOMEM);
        }
        self.device.resources.pinned_bytes.add(BUFFER_SIZE);
        // SAFETY: It is live, and nothing else can reach it yet.
        unsafe { ((*mapped).addr, (*mapped).next) = (addr, list.head) };
        if !list.head.is_null() {
            // SAFETY: The head is on the list, so live, and we hold the lock.
            unsafe { (*list.head).prev = mapped };
        }
        list.head = mapped;
        Ok(())
    }

    /// Does nothing if `mapped` is not mapped.
    ///
    /// # Safety
    ///
    /// `mapped` is live, is on no other list, and is not posted unless this is lost.
    pub(super) unsafe fn unmap(&self, mapped: *mut Mapped) {
        // SAFETY: We pass our own list, and the caller guarantees that `mapped` is live, on no
        // other list, and not posted unless the `Dma` is lost.
        unsafe { self.unlink(&mut self.list.lock(), mapped) };
    }

    /// # Safety
    ///
    /// As for [`Dma::unmap`], and `list` is ours.
    unsafe fn unlink(&self, list: &mut List, mapped: *mut Mapped) {
        // SAFETY: The caller guarantees that `mapped` is live, and holds the lock that protects its
        // links.
        let Mapped {
            prev,
            next,
            addr,
            direction,
        } = unsafe { mapped.read() };
        if prev.is_null() && list.head != mapped {
            return;
        }
        // SAFETY: It and its neighbours are on the list, so live, and we hold the lock.
        unsafe {
            (*mapped).prev = ptr::null_mut();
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
            // mapping.
            unsafe { c::o2ib_ib_dma_unmap_single(list.device, addr, BUFFER_SIZE, direction) };
        }
        self.device.resources.pinned_bytes.sub(BUFFER_SIZE);
    }
}
