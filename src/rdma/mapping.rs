// SPDX-License-Identifier: GPL-2.0

//! The scatterlist of one transfer's pages, and its DMA mapping. The list is kept for the next.

use super::{Pd, Plain};
use crate::base::errno::Errno;
use crate::base::frags::{Edges, Frag};
use crate::bindings as c;
use crate::os::alloc::{Block, BoxedSlice};
use crate::os::{fault, DmaDevice, PageOwner, Pages, Result, PAGE_SIZE};

/// A scatterlist that may be DMA-mapped. Dropping it may sleep, and leaks any mapping.
///
/// # Invariants
///
/// The first `count` entries of `list` hold `len` bytes. Unless `mapped` is 0 they are mapped as
/// that many segments, by [`PageOwner::map_gpu`] if `gpu`.
pub(super) struct Mapping {
    list: BoxedSlice<c::scatterlist>,
    count: usize,
    len: usize,
    mapped: usize,
    direction: c::dma_data_direction,
    gpu: bool,
}

impl Mapping {
    pub(super) const EMPTY: Self = Self {
        list: BoxedSlice::empty(),
        count: 0,
        len: 0,
        mapped: 0,
        direction: c::DMA_TO_DEVICE,
        gpu: false,
    };

    pub(super) fn is_mapped(&self) -> bool {
        self.mapped > 0
    }

    fn begin(&mut self, entries: usize) -> Result {
        if self.is_mapped() {
            return Err(Errno::EINVAL);
        }
        self.count = 0;
        Plain::reserve(&mut self.list, entries)
    }

    /// Fills the list with `pages`. Returns whether they have gaps between them, so that an adapter
    /// without gap support cannot register them as one range. May sleep.
    pub(super) fn list_pages(&mut self, pages: Pages<'_>) -> Result<bool> {
        self.begin(pages.most_parts())?;
        // The link of an entry that is neither a chain nor the last is just its page. Setting it
        // here spares a call into C for every page.
        let set_page = |entry: &mut c::scatterlist, page: *mut c::page, offset, length| {
            (entry.page_link, entry.offset, entry.length) = (page as _, offset, length);
        };
        let (list, mut edges, whole) = (&mut *self.list, Edges::default(), PAGE_SIZE as u32);
        // An earlier mapping may have left its flags in the first entry.
        *list.first_mut().ok_or(Errno::EINVAL)? = Plain::zero();
        let (mut count, rest) =
            pages.split_whole_pages(list, |entry, page| set_page(entry, page, 0, whole));
        if count > 0 {
            edges.add(0, whole);
        }
        let listed = rest.for_each_part(
            #[inline(always)]
            |page, offset, length| {
                set_page(list.get_mut(count)?, page, offset, length);
                edges.add(offset, length);
                count = count.wrapping_add(1);
                Some(())
            },
        );
        listed.filter(|()| count > 0).ok_or(Errno::EINVAL)?;
        (self.count, self.len) = (count, pages.len() as usize);
        Ok(edges.has_gaps(PAGE_SIZE as u32))
    }

    /// Fills the list with the whole of `blocks`. A DMA layer that uses bounce buffers keeps only
    /// whole pages aligned. May sleep.
    pub(super) fn list_blocks(&mut self, blocks: &[Block]) -> Result {
        self.begin(blocks.len())?;
        for (entry, block) in self.list.iter_mut().zip(blocks) {
            *entry = Plain::zero();
            // SAFETY: The entry is initialised, and the range is a block in the kernel's linear map.
            unsafe { c::o2ib_sg_set_buf(entry, block.as_ptr().cast(), block.size() as u32) };
        }
        self.count = blocks.len();
        self.len = blocks
            .iter()
            .map(Block::size)
            .fold(0, usize::saturating_add);
        Ok(())
    }

    /// Maps the list for the device to write if it is a `sink`, and otherwise to read.
    ///
    /// # Safety
    ///
    /// The list is not mapped. Its memory may be accessed in that way until [`Mapping::unmap`], and
    /// is an `O`'s if `maybe_gpu`.
    pub(super) unsafe fn map<O: PageOwner>(
        &mut self,
        pd: &Pd,
        sink: bool,
        maybe_gpu: bool,
    ) -> Result {
        let list = self.list.get_mut(..self.count).unwrap_or_default();
        let count = i32::try_from(list.len()).map_err(|_| Errno::EINVAL)?;
        // SAFETY: The entry is initialised, and only its flags are changed.
        unsafe { c::o2ib_sg_mark_end(list.last_mut().ok_or(Errno::EINVAL)?) };
        fault::point()?;
        self.direction = if sink {
            c::DMA_FROM_DEVICE
        } else {
            c::DMA_TO_DEVICE
        };
        let mut mapped = 0;
        if maybe_gpu {
            // SAFETY: The adapter is open, and the caller guarantees that the pages are an `O`'s.
            mapped = Errno::check(unsafe { O::map_gpu(pd.open.as_ptr(), list, self.direction) })?;
        }
        self.gpu = mapped > 0;
        if !self.gpu {
            // SAFETY: The adapter is open, the list has its end mark, and the caller guarantees that its
            // memory allows this access until it is unmapped.
            let status = unsafe {
                c::o2ib_ib_dma_map_sg(pd.open.raw(), list.as_mut_ptr(), count, self.direction)
            };
            mapped = u32::try_from(status)
                .ok()
                .filter(|n| *n > 0)
                .ok_or(Errno::ENOMEM)?;
        }
        pd.device().resources.pinned_bytes.add(self.len);
        self.mapped = list.len().min(mapped as usize);
        Ok(())
    }

    /// Unmaps the list, if it is mapped.
    ///
    /// # Safety
    ///
    /// `O` and `pd` are those of [`Mapping::map`], and the device has finished with the memory.
    pub(super) unsafe fn unmap<O: PageOwner>(&mut self, pd: &Pd) {
        if !self.is_mapped() {
            return;
        }
        // Unmapping takes the count that was passed to the mapping call, not the one it returned.
        let list = self.list.get_mut(..self.count).unwrap_or_default();
        if self.gpu {
            // SAFETY: `map_gpu` mapped this list with this device and direction, and the caller
            // guarantees that the device has finished.
            unsafe { O::unmap_gpu(pd.open.as_ptr(), list, self.direction) };
        } else {
            // SAFETY: `ib_dma_map_sg` mapped this list with this device and direction, and the
            // caller guarantees that the device has finished.
            unsafe {
                c::o2ib_ib_dma_unmap_sg(
                    pd.open.raw(),
                    list.as_mut_ptr(),
                    list.len() as i32,
                    self.direction,
                )
            };
        }
        self.forget(pd);
    }

    /// Stops counting the list as mapped. Unless it has been unmapped, it stays mapped for ever.
    pub(super) fn forget(&mut self, pd: &Pd) {
        if core::mem::take(&mut self.mapped) > 0 {
            pd.device().resources.pinned_bytes.sub(self.len);
        }
    }

    /// The mapped entries, which an IOMMU may have made fewer than the pages.
    pub(super) fn entries(&mut self) -> &mut [c::scatterlist] {
        self.list.get_mut(..self.mapped).unwrap_or_default()
    }

    pub(super) fn segments(&self) -> impl ExactSizeIterator<Item = Frag> + Clone + '_ {
        // Both x86-64 and arm64 have `CONFIG_NEED_SG_DMA_LENGTH`, and so `dma_length`.
        let entries = self.list.get(..self.mapped).unwrap_or_default();
        entries.iter().map(|entry| Frag {
            addr: entry.dma_address,
            len: entry.dma_length,
        })
    }
}
