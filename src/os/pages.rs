// SPDX-License-Identifier: GPL-2.0

//! Payload pages that belong to someone else, and the type that keeps them alive.

use super::{Result, PAGE_SIZE};
use crate::base::errno::Errno;
use crate::base::frags::{self, Part};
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

    /// Has `fill` put each of the whole pages that the range begins with in one of `places`. Returns
    /// their number, and the rest of the range. Lustre's bulk transfers seldom have any rest.
    #[inline(always)]
    pub(crate) fn split_whole_pages<T>(
        self,
        places: &mut [T],
        fill: impl Fn(&mut T, *mut c::page),
    ) -> (usize, Self) {
        let most = if self.offset == 0 {
            self.len as usize / PAGE_SIZE
        } else {
            0
        };
        let mut count = 0usize;
        for (v, place) in self.vec.iter().zip(places).take(most) {
            if v.bv_offset != 0 || v.bv_len as usize != PAGE_SIZE {
                break;
            }
            fill(place, v.bv_page);
            count = count.wrapping_add(1);
        }
        let vec = self.vec.get(count..).unwrap_or_default();
        let len = self.len.wrapping_sub(count.wrapping_mul(PAGE_SIZE) as u32);
        (count, Self { vec, len, ..self })
    }

    /// Passes `emit` each page, with the offset and length of our bytes in it. Returns `None` as
    /// soon as that does.
    #[inline(always)]
    pub(crate) fn for_each_part(
        &self,
        mut emit: impl FnMut(*mut c::page, u32, u32) -> Option<()>,
    ) -> Option<()> {
        let segments = self.vec.iter().map(|v| (v, v.bv_len));
        frags::clip(
            segments,
            self.offset,
            self.len,
            #[inline(always)]
            |Part { segment, skip, len }| {
                // The sum is an offset within the fragment's memory, so it does not wrap.
                emit(segment.bv_page, segment.bv_offset.wrapping_add(skip), len)
            },
        )
    }

    /// The most parts that [`Self::for_each_part`] can find.
    pub(crate) fn most_parts(&self) -> usize {
        self.vec.len().min(self.len as usize)
    }

    /// Initialises `iter` to cover the range.
    #[inline(always)]
    fn iter(&self, into_pages: bool, iter: &mut MaybeUninit<c::iov_iter>) -> Result {
        // For GPU memory the pages are only placeholders, so a copy by the CPU would not reach the
        // data.
        if self.gpu || (into_pages && !self.writable) {
            return Err(Errno::EACCES);
        }
        let (iter, skip) = (iter.as_mut_ptr(), self.offset as usize);
        // ITER_DEST is 0 and ITER_SOURCE is 1.
        let (direction, end) = (u32::from(!into_pages), skip.wrapping_add(self.len as usize));
        // SAFETY: `vec` holds `self.len` bytes at `self.offset`, and so `end` bytes in all.
        unsafe { c::iov_iter_bvec(iter, direction, self.vec.as_ptr(), self.vec.len(), end) };
        if skip > 0 {
            // SAFETY: The iterator was just initialised.
            unsafe { c::iov_iter_advance(iter, skip) };
        }
        Ok(())
    }

    /// Copies the whole range to the start of `parts`, which must have room.
    #[inline(always)]
    pub(crate) fn read<'b>(&self, mut parts: impl Iterator<Item = &'b mut [u8]>) -> Result {
        let (mut iter, mut left) = (MaybeUninit::uninit(), self.len as usize);
        self.iter(false, &mut iter)?;
        while left > 0 {
            let part = parts.next().ok_or(Errno::EMSGSIZE)?;
            let (to, len) = (part.as_mut_ptr().cast(), part.len().min(left));
            // SAFETY: The iterator is initialised, its pages may be read, and `part` has room.
            if unsafe { c::o2ib_copy_from_iter(to, len, iter.as_mut_ptr()) } != len {
                return Err(Errno::EIO);
            }
            left = left.wrapping_sub(len);
        }
        Ok(())
    }

    /// Fills the whole range from the start of `parts`, which must have enough.
    #[inline(always)]
    pub(crate) fn write<'b>(&self, mut parts: impl Iterator<Item = &'b [u8]>) -> Result {
        let (mut iter, mut left) = (MaybeUninit::uninit(), self.len as usize);
        self.iter(true, &mut iter)?;
        while left > 0 {
            let part = parts.next().ok_or(Errno::EPROTO)?;
            let (from, len) = (part.as_ptr().cast(), part.len().min(left));
            // SAFETY: The iterator is initialised, its pages may be written, and `part` has that
            // many bytes.
            if unsafe { c::o2ib_copy_to_iter(from, len, iter.as_mut_ptr()) } != len {
                return Err(Errno::EIO);
            }
            left = left.wrapping_sub(len);
        }
        Ok(())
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
