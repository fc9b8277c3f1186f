// SPDX-License-Identifier: GPL-2.0

//! Payload pages that belong to someone else, and the type that keeps them alive.

use super::{Result, PAGE_SIZE};
use crate::base::errno::Errno;
use crate::base::frags::{self, Frag, Part};
use crate::bindings as c;
use core::mem::MaybeUninit;

/// A range of bytes in a list of page fragments.
///
/// # Invariants
///
/// `vec` holds `len` bytes at `offset`. Its pages may be read, and written if `writable`, for `'a`.
#[derive(Clone, Copy)]
pub(crate) struct Pages<'a> {
    vec: &'a [c::bio_vec],
    offset: u32,
    len: u32,
    writable: bool,
    gpu: bool,
}

impl<'a> Pages<'a> {
    /// # Safety
    ///
    /// `vec` holds `len` bytes at `offset`. Its pages may be read, and written if `writable`, for
    /// `'a`.
    pub(crate) unsafe fn new(
        vec: &'a [c::bio_vec],
        offset: u32,
        len: u32,
        writable: bool,
        gpu: bool,
    ) -> Self {
        Self {
            vec,
            offset,
            len,
            writable,
            gpu,
        }
    }

    pub(crate) fn len(&self) -> u32 {
        self.len
    }

    /// The first `len` bytes, if there are that many.
    pub(crate) fn first(self, len: u32) -> Option<Self> {
        (len <= self.len).then_some(Self { len, ..self })
    }

    pub(crate) fn is_writable(&self) -> bool {
        self.writable
    }

    pub(crate) fn is_gpu(&self) -> bool {
        self.gpu
    }

    /// Each page, with the offset and length of our bytes in it.
    pub(crate) fn parts(&self) -> impl Iterator<Item = (*mut c::page, u32, u32)> + 'a {
        let segments = self.vec.iter().map(|v| (v, v.bv_len));
        frags::clip(segments, self.offset, self.len).map(|Part { segment, skip, len }| {
            // The sum is an offset within the fragment's memory, so it does not wrap.
            (segment.bv_page, segment.bv_offset.wrapping_add(skip), len)
        })
    }

    /// The most items that [`Self::parts`] can yield.
    pub(crate) fn most_parts(&self) -> usize {
        self.vec.len().min(self.len as usize)
    }

    /// Whether the pages have gaps between them, so that an adapter without gap support cannot
    /// register them as one range.
    pub(crate) fn has_gaps(&self) -> bool {
        let ranges = self.parts().map(|(_, offset, len)| Frag {
            addr: offset.into(),
            len,
        });
        frags::has_gaps(ranges, PAGE_SIZE as u64)
    }

    /// An `iov_iter` over `len` bytes of the range, starting `at` bytes in.
    fn iter(&self, into_pages: bool, at: usize, len: usize) -> Result<MaybeUninit<c::iov_iter>> {
        // For GPU memory the pages are only placeholders, so a copy by the CPU would not reach the
        // data.
        if self.gpu {
            return Err(Errno::EACCES);
        }
        if at
            .checked_add(len)
            .map_or(true, |end| end > self.len as usize)
        {
            return Err(Errno::EMSGSIZE);
        }
        let skip = at.saturating_add(self.offset as usize);
        // ITER_DEST is 0 and ITER_SOURCE is 1.
        let direction = u32::from(!into_pages);
        let mut iter = MaybeUninit::uninit();
        // SAFETY: `vec` holds `self.len` bytes at `self.offset`, and the range was checked against
        // that above.
        unsafe {
            c::iov_iter_bvec(
                iter.as_mut_ptr(),
                direction,
                self.vec.as_ptr(),
                self.vec.len(),
                skip.saturating_add(len),
            )
        };
        // SAFETY: It was just initialised.
        unsafe { c::iov_iter_advance(iter.as_mut_ptr(), skip) };
        Ok(iter)
    }

    /// Fills `out`, starting `at` bytes into the range.
    pub(crate) fn read(&self, at: usize, out: &mut [u8]) -> Result {
        let mut iter = self.iter(false, at, out.len())?;
        // SAFETY: The pages may be read, and `out` has room.
        let copied = unsafe {
            c::o2ib_copy_from_iter(out.as_mut_ptr().cast(), out.len(), iter.as_mut_ptr())
        };
        (copied == out.len()).then_some(()).ok_or(Errno::EIO)
    }

    /// Stores `bytes`, starting `at` bytes into the range.
    pub(crate) fn write(&self, at: usize, bytes: &[u8]) -> Result {
        if !self.writable {
            return Err(Errno::EACCES);
        }
        let mut iter = self.iter(true, at, bytes.len())?;
        // SAFETY: The pages may be written.
        let copied =
            unsafe { c::o2ib_copy_to_iter(bytes.as_ptr().cast(), bytes.len(), iter.as_mut_ptr()) };
        (copied == bytes.len()).then_some(()).ok_or(Errno::EIO)
    }
}

/// Keeps pages alive for a device that is working on them.
///
/// # Safety
///
/// The pages stay valid until the owner is dropped or consumed, wherever it is moved, and
/// `pages` always gives the same ones.
pub(crate) unsafe trait PageOwner: Send {
    fn pages(&self) -> Pages<'_>;

    /// Maps GPU pages for `device`. Gives the entries mapped, 0 for ordinary memory, or an error.
    ///
    /// # Safety
    ///
    /// `device` is live or null, and `list` is an initialised table of an owner's pages.
    unsafe fn map_gpu(
        device: *mut c::device,
        list: &mut [c::scatterlist],
        direction: c::dma_data_direction,
    ) -> i32;

    /// # Safety
    ///
    /// The arguments are those of a `map_gpu` that mapped something, and the device has finished.
    unsafe fn unmap_gpu(
        device: *mut c::device,
        list: &mut [c::scatterlist],
        direction: c::dma_data_direction,
    );

    /// Whether the owner's fault injection wants this registration to fail as if it had mapped too
    /// few pages.
    fn inject_short_map(&self) -> bool;
}

/// Something that does DMA.
///
/// # Safety
///
/// `as_ptr` gives a device that lives as long as `self`, or null if the DMA is done in software.
pub(crate) unsafe trait DmaDevice {
    fn as_ptr(&self) -> *mut c::device;
}
