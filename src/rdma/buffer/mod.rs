// SPDX-License-Identifier: GPL-2.0

//! Message buffers: 4 KiB pages that stay DMA-mapped for an adapter, and can be chained.

mod recv;
mod send;

pub(crate) use recv::FromDevice;
pub(super) use recv::{RecvStack, Spares};
pub(crate) use send::ToDevice;

use super::dma::Mapped;
use super::{Dma, Pd, BUFFER_SIZE};
use crate::base::errno::Errno;
use crate::bindings::{self as c, ffi::c_void};
use crate::os::alloc::{self, Block, NumaNode};
use crate::os::{fault, Arc, Foreign, KBox, Result};
use core::iter::successors;
use core::ptr::{addr_of_mut, NonNull};

/// The most buffers that one message takes.
pub(crate) const MAX_CHAIN: usize = 9;

/// The DMA direction of a buffer, and the extra state that it needs for that direction.
pub(crate) trait Purpose: Default + Send {
    const FROM_DEVICE: bool;
}

struct Record<P> {
    mapped: Mapped,
    dma: Arc<Dma>,
    bytes: Block<BUFFER_SIZE>,
    len: usize,
    next: Option<Buffer<P>>,
    purpose: P,
}

/// Memory for a message: one buffer, which may be the head of a chain. A later buffer is used only
/// if the one before it is full. It may be dropped under a spinlock.
///
/// # Invariants
///
/// The pointer is a box that we own, except that `mapped` is shared with `dma` and so is never
/// borrowed. The device may access the bytes only while a send or receive queue owns the buffer.
pub(crate) struct Buffer<P>(NonNull<Record<P>>);

// SAFETY: It owns the record, and the shared part is under a lock.
unsafe impl<P: Send> Send for Buffer<P> {}

impl<P: Purpose> Buffer<P> {
    /// May sleep.
    pub(crate) fn new(dma: &Arc<Dma>, node: NumaNode) -> Result<Self> {
        let direction = if P::FROM_DEVICE {
            c::DMA_FROM_DEVICE
        } else {
            c::DMA_TO_DEVICE
        };
        let record = alloc::boxed(Record {
            mapped: Mapped::new(direction),
            dma: dma.clone(),
            bytes: Block::new(node)?,
            len: 0,
            next: None,
            purpose: P::default(),
        })?;
        fault::point()?;

        let this = Self(NonNull::from(KBox::leak(record)));
        // SAFETY: The record and its block are ours, and `drop` unmaps before it frees them.
        unsafe { dma.map(this.mapped(), this.block()) }?;
        Ok(this)
    }

    /// Makes a chain of `count`. May sleep.
    pub(crate) fn chain(dma: &Arc<Dma>, node: NumaNode, count: usize) -> Result<Self> {
        let mut rest = None;
        for _ in 0..count.min(MAX_CHAIN) {
            let mut first = Self::new(dma, node)?;
            *first.next_mut() = rest.take();
            rest = Some(first);
        }
        rest.ok_or(Errno::EINVAL)
    }
}

impl<P> Buffer<P> {
    fn mapped(&self) -> *mut Mapped {
        // SAFETY: The record is live.
        unsafe { addr_of_mut!((*self.0.as_ptr()).mapped) }
    }

    fn dma(&self) -> &Arc<Dma> {
        // SAFETY: The buffer owns its record, and only the `mapped` field is shared.
        unsafe { &(*self.0.as_ptr()).dma }
    }

    fn block(&self) -> *mut [u8; BUFFER_SIZE] {
        // SAFETY: The buffer owns its record, and only the `mapped` field is shared.
        unsafe { &(*self.0.as_ptr()).bytes }.as_ptr()
    }

    fn next(&self) -> Option<&Self> {
        // SAFETY: The buffer owns its record, and only the `mapped` field is shared.
        unsafe { (*self.0.as_ptr()).next.as_ref() }
    }

    fn next_mut(&mut self) -> &mut Option<Self> {
        // SAFETY: The buffer owns its record, only the `mapped` field is shared, and `self` is
        // borrowed exclusively.
        unsafe { &mut (*self.0.as_ptr()).next }
    }

    fn purpose_mut(&mut self) -> &mut P {
        // SAFETY: The buffer owns its record, only the `mapped` field is shared, and `self` is
        // borrowed exclusively.
        unsafe { &mut (*self.0.as_ptr()).purpose }
    }

    /// The number of buffers in the chain.
    pub(crate) fn count(&self) -> usize {
        successors(Some(self), |buffer| buffer.next()).count()
    }

    fn next_used(&self) -> Option<&Self> {
        let next = self.next().filter(|_| self.bytes().len() == BUFFER_SIZE)?;
        Some(next).filter(|next| !next.bytes().is_empty())
    }

    /// The buffers after the first that hold part of the message.
    fn used(&self) -> impl Iterator<Item = &Self> + Clone {
        successors(self.next_used(), |buffer| buffer.next_used())
    }

    /// The parts of the message that follow [`Buffer::bytes`], in the later buffers of the chain.
    pub(crate) fn more(&self) -> impl Iterator<Item = &[u8]> + Clone {
        self.used().map(Self::bytes)
    }

    /// Divides a message of `len` bytes over the chain, and calls `visit` with each buffer that it
    /// uses and that buffer's offset in the message. Returns the number of bytes that did not fit.
    fn spread(
        &mut self,
        len: usize,
        mut visit: impl FnMut(&mut Self, usize) -> Result,
    ) -> Result<usize> {
        let (mut next, mut at) = (Some(self), 0usize);
        while let Some(buffer) = next {
            let part = len.saturating_sub(at).min(BUFFER_SIZE);
            buffer.set_len(part);
            if part > 0 || at == 0 {
                visit(buffer, at)?;
            }
            at = at.saturating_add(part);
            next = buffer.next_mut().as_mut().filter(|_| part == BUFFER_SIZE);
        }
        Ok(len.saturating_sub(at))
    }

    /// The part of the last message written or received that is in this buffer.
    pub(crate) fn bytes(&self) -> &[u8] {
        // SAFETY: The buffer owns `len` and the bytes. The device writes them only while a receive
        // queue owns the buffer, and that does not call this until the completion.
        let (bytes, len) = unsafe { (&*self.block(), (*self.0.as_ptr()).len) };
        bytes.get(..len).unwrap_or(bytes)
    }

    fn set_len(&mut self, len: usize) {
        // SAFETY: The buffer owns its record, only the `mapped` field is shared, and `self` is
        // borrowed exclusively.
        unsafe { (*self.0.as_ptr()).len = len };
    }

    /// Syncs `len` bytes at `offset` for the device, and returns their `ib_sge`. Returns `None` if
    /// they are out of range or not mapped for `pd`.
    pub(super) fn sync_for_device(&self, pd: &Pd, offset: usize, len: usize) -> Option<c::ib_sge> {
        let (addr, direction) = self.range(pd, offset, len)?;
        // SAFETY: `range` has checked that they are mapped for this open adapter.
        unsafe { c::o2ib_ib_dma_sync_single_for_device(pd.open.raw(), addr, len, direction) };
        Some(c::ib_sge {
            addr,
            length: len as u32,
            lkey: pd.local_key(),
        })
    }

    /// Syncs for the CPU `len` bytes at `offset` that the device has finished with.
    pub(super) fn sync_for_cpu(&self, pd: &Pd, offset: usize, len: usize) {
        if let Some((addr, direction)) = self.range(pd, offset, len) {
            // SAFETY: `range` has checked that they are mapped for this open adapter.
            unsafe { c::o2ib_ib_dma_sync_single_for_cpu(pd.open.raw(), addr, len, direction) };
        }
    }

    fn range(&self, pd: &Pd, offset: usize, len: usize) -> Option<(u64, c::dma_data_direction)> {
        // A `Dma` is revoked only when its `Pd` is dropped, so a buffer of `pd`'s is still mapped.
        if !Arc::ptr_eq(self.dma(), &pd.dma) || offset.checked_add(len)? > BUFFER_SIZE {
            return None;
        }
        // SAFETY: The record is live, and these fields never change.
        let (addr, direction) = unsafe { ((*self.mapped()).addr, (*self.mapped()).direction) };
        Some((addr.checked_add(offset as u64)?, direction))
    }
}

// SAFETY: The pointer is the whole value.
unsafe impl<P: Send> Foreign for Buffer<P> {
    fn into_foreign(self) -> *mut c_void {
        core::mem::ManuallyDrop::new(self).0.as_ptr().cast()
    }

    unsafe fn from_foreign(pointer: *mut c_void) -> Self {
        // SAFETY: The caller got `pointer` from `into_foreign`, which never returns null.
        Self(unsafe { NonNull::new_unchecked(pointer.cast()) })
    }
}

impl<P> Drop for Buffer<P> {
    fn drop(&mut self) {
        // SAFETY: `new` mapped the buffer with this `Dma` and no other. A posted buffer is dropped
        // only after its queue pairs have stopped, or the `Dma` has been marked as lost.
        unsafe { self.dma().unmap(self.mapped()) };
        // SAFETY: It is our box, and is now on no list.
        let record = KBox::into_inner(unsafe { KBox::from_raw(self.0.as_ptr()) });
        if record.dma.is_lost() {
            core::mem::forget(record.bytes);
        }
    }
}
