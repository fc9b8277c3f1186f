// SPDX-License-Identifier: GPL-2.0

//! Payload pages mapped for one transfer.

use super::{Pd, Plain};
use crate::base::errno::Errno;
use crate::base::frags::Frag;
use crate::bindings as c;
use crate::os::alloc::{Block, BoxedSlice};
use crate::os::{fault, Arc, DmaDevice, PageOwner, Pages, Result, PAGE_SIZE};
use core::marker::PhantomData;

/// A DMA-mapped scatterlist. Dropping it unmaps the list, and may sleep.
///
/// # Invariants
///
/// `list` is mapped for `pd`'s adapter as `mapped` segments, by [`PageOwner::map_gpu`] if `gpu`. If
/// `mapped` is 0, the mapping has been leaked.
pub(super) struct Mapping<O: PageOwner> {
    list: BoxedSlice<c::scatterlist>,
    mapped: usize,
    direction: c::dma_data_direction,
    gpu: bool,
    len: usize,
    pub(super) pd: Arc<Pd>,
    _owner: PhantomData<O>,
}

// SAFETY: Any thread may unmap, and the pages' owner is `Send`.
unsafe impl<O: PageOwner> Send for Mapping<O> {}

impl<O: PageOwner> Mapping<O> {
    /// Maps pages for the device to write if they are a sink, and otherwise to read.
    ///
    /// # Safety
    ///
    /// The pages are an `O`'s and outlive the mapping, which outlives the device's use of it.
    pub(super) unsafe fn of_pages(pd: &Arc<Pd>, pages: Pages<'_>, sink: bool) -> Result<Self> {
        if sink && !pages.is_writable() {
            return Err(Errno::EACCES);
        }
        let mut list = BoxedSlice::with_capacity(pages.most_parts())?;
        for (page, offset, length) in pages.parts() {
            // The link of an entry that is neither a chain nor the last is just its page. Setting
            // it here spares a call into C for every page.
            list.push(c::scatterlist {
                page_link: page as _,
                offset,
                length,
                ..Plain::zero()
            })?;
        }
        // SAFETY: `list` holds the owner's pages, which the caller guarantees to outlive the
        // mapping.
        unsafe { Self::map(pd, list, sink, pages.is_gpu(), pages.len() as usize) }
    }

    /// Maps the whole of `blocks` for the device to write. A DMA layer that uses bounce buffers
    /// keeps only whole pages aligned.
    ///
    /// # Safety
    ///
    /// The blocks outlive the mapping, unborrowed, and it outlives the device's use of it.
    pub(super) unsafe fn of_blocks(pd: &Arc<Pd>, blocks: &[Block<PAGE_SIZE>]) -> Result<Self> {
        let mut list = BoxedSlice::try_new(blocks.len(), || Ok(c::scatterlist::zero()))?;
        for (entry, block) in list.iter_mut().zip(blocks) {
            // SAFETY: The entry is initialised, and the range is within a block from `kmalloc`.
            unsafe { c::o2ib_sg_set_buf(entry, block.as_ptr().cast(), PAGE_SIZE as u32) };
        }
        // SAFETY: `list` holds the blocks, which the caller guarantees to outlive the mapping.
        unsafe {
            Self::map(
                pd,
                list,
                true,
                false,
                blocks.len().saturating_mul(PAGE_SIZE),
            )
        }
    }

    /// Marks the end of `list`, and maps it.
    ///
    /// # Safety
    ///
    /// `list` is filled with memory that outlives the mapping.
    unsafe fn map(
        pd: &Arc<Pd>,
        mut list: BoxedSlice<c::scatterlist>,
        sink: bool,
        maybe_gpu: bool,
        len: usize,
    ) -> Result<Self> {
        let count = i32::try_from(list.len()).map_err(|_| Errno::EINVAL)?;
        let last = list.last_mut().ok_or(Errno::EINVAL)?;
        // SAFETY: The entry is initialised, and only its flags are changed.
        unsafe { c::o2ib_sg_mark_end(last) };
        fault::point()?;
        let direction = if sink {
            c::DMA_FROM_DEVICE
        } else {
            c::DMA_TO_DEVICE
        };
        let mut mapped = 0;
        if maybe_gpu {
            // SAFETY: The adapter is open, and the list holds an owner's pages.
            mapped = Errno::check(unsafe { O::map_gpu(pd.open.as_ptr(), &mut list, direction) })?;
        }
        let gpu = mapped > 0;
        if !gpu {
            // SAFETY: The adapter is open, and the list is filled.
            let status = unsafe {
                c::o2ib_ib_dma_map_sg(pd.open.raw(), list.as_mut_ptr(), count, direction)
            };
            mapped = u32::try_from(status)
                .ok()
                .filter(|n| *n > 0)
                .ok_or(Errno::ENOMEM)?;
        }
        pd.device().resources.pinned_bytes.add(len);
        let mapped = list.len().min(mapped as usize);
        Ok(Self {
            list,
            mapped,
            direction,
            gpu,
            len,
            pd: pd.clone(),
            _owner: PhantomData,
        })
    }

    /// Leaves the pages mapped for ever. It still drops its reference to the protection domain, so
    /// that the adapter can be removed.
    pub(super) fn leak(mut self) {
        self.mapped = 0;
    }

    /// The mapped entries, which an IOMMU may have made fewer than the pages.
    pub(super) fn entries(&mut self) -> &mut [c::scatterlist] {
        self.list.get_mut(..self.mapped).unwrap_or_default()
    }

    pub(super) fn segments(&self) -> impl ExactSizeIterator<Item = Frag> + '_ {
        // Both x86-64 and arm64 have `CONFIG_NEED_SG_DMA_LENGTH`, and so `dma_length`.
        let entries = self.list.get(..self.mapped).unwrap_or_default();
        entries.iter().map(|entry| Frag {
            addr: entry.dma_address,
            len: entry.dma_length,
        })
    }
}

impl<O: PageOwner> Drop for Mapping<O> {
    fn drop(&mut self) {
        let (open, count) = (&self.pd.open, self.list.len() as i32);
        open.device().resources.pinned_bytes.sub(self.len);
        if self.mapped == 0 {
            return;
        }
        if self.gpu {
            // SAFETY: `map_gpu` mapped this list with this device and direction, and the creator of
            // the mapping guaranteed that it outlives the device's use of it.
            unsafe { O::unmap_gpu(open.as_ptr(), &mut self.list, self.direction) };
        } else {
            // SAFETY: `ib_dma_map_sg` mapped this list with this device and direction, and the
            // creator of the mapping guaranteed that it outlives the device's use of it. Unmapping
            // takes the count that was passed to the mapping call, not the count that it returned.
            unsafe {
                c::o2ib_ib_dma_unmap_sg(open.raw(), self.list.as_mut_ptr(), count, self.direction)
            };
        }
    }
}
