// SPDX-License-Identifier: GPL-2.0

//! Message buffers, which stay mapped for an adapter.

use super::dma::Mapped;
use super::{Dma, Pd, Plain, BUFFER_SIZE};
use crate::base::errno::Errno;
use crate::base::frags::Frag;
use crate::bindings::{self as c, ffi::c_void};
use crate::os::alloc::{self, Block, NumaNode};
use crate::os::{fault, Arc, Foreign, KBox, Result};
use core::iter::{once, successors};
use core::ptr::{addr_of_mut, NonNull};

/// The most buffers that one message takes.
pub(crate) const MAX_CHAIN: usize = 9;

/// Which way a buffer's bytes go.
pub(crate) trait Purpose: Default + Send {
    const FROM_DEVICE: bool;
}

/// A buffer to send from, with room for the gather list of a head and a chain that begins with it.
pub(crate) struct ToDevice([c::ib_sge; MAX_CHAIN + 1]);

impl Default for ToDevice {
    fn default() -> Self {
        Self(core::array::from_fn(|_| Plain::zero()))
    }
}

impl Purpose for ToDevice {
    const FROM_DEVICE: bool = false;
}

/// A buffer to receive into, with room for the context of whoever holds it.
#[derive(Default)]
pub(crate) struct FromDevice<N> {
    context: N,
    /// The key that its message invalidated.
    invalidated: Option<u32>,
    /// The CPU has had it since the device last did, so it must be synced before it is posted.
    synced_for_cpu: bool,
    /// The next message in [`RecvStack`].
    below: Option<Buffer<Self>>,
}

impl<N: Default + Send> Purpose for FromDevice<N> {
    const FROM_DEVICE: bool = true;
}

struct Record<P> {
    mapped: Mapped,
    dma: Arc<Dma>,
    bytes: Block<BUFFER_SIZE>,
    len: usize,
    next: Option<Buffer<P>>,
    purpose: P,
}

/// Memory for a message: one buffer, which may lead a chain of others. Each of those is used only
/// if the one before is full. It may be dropped under a spinlock.
///
/// # Invariants
///
/// The pointer is a box that we own, except that `mapped` is shared with `dma` and so is never
/// borrowed. Only a queue that owns the buffer lets the device at its bytes.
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
        // SAFETY: We own this field.
        unsafe { &(*self.0.as_ptr()).dma }
    }

    fn block(&self) -> *mut [u8; BUFFER_SIZE] {
        // SAFETY: We own this field.
        unsafe { &(*self.0.as_ptr()).bytes }.as_ptr()
    }

    fn next(&self) -> Option<&Self> {
        // SAFETY: We own this field.
        unsafe { (*self.0.as_ptr()).next.as_ref() }
    }

    fn next_mut(&mut self) -> &mut Option<Self> {
        // SAFETY: We own this field.
        unsafe { &mut (*self.0.as_ptr()).next }
    }

    fn purpose_mut(&mut self) -> &mut P {
        // SAFETY: We own this field.
        unsafe { &mut (*self.0.as_ptr()).purpose }
    }

    /// The buffers in the chain.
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

    /// What follows [`Buffer::bytes`].
    pub(crate) fn more(&self) -> impl Iterator<Item = &[u8]> + Clone {
        self.used().map(Self::bytes)
    }

    /// Spreads a message of `len` bytes over the chain, and passes `visit` each buffer that it
    /// takes, with its place in the message. Gives what is left over.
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

    /// What was last written or received, as far as the first buffer holds it.
    pub(crate) fn bytes(&self) -> &[u8] {
        // SAFETY: We own the field, and the bytes. A queue borrows none while a device writes.
        let (bytes, len) = unsafe { (&*self.block(), (*self.0.as_ptr()).len) };
        bytes.get(..len).unwrap_or(bytes)
    }

    fn set_len(&mut self, len: usize) {
        // SAFETY: We own this field.
        unsafe { (*self.0.as_ptr()).len = len };
    }

    /// Hands `len` bytes at `offset` to the device, and describes them. Gives `None` if they do
    /// not exist or are not mapped in `pd`.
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

    /// Takes back bytes that the device has finished with.
    pub(super) fn sync_for_cpu(&self, pd: &Pd, offset: usize, len: usize) {
        if let Some((addr, direction)) = self.range(pd, offset, len) {
            // SAFETY: `range` has checked that they are mapped for this open adapter.
            unsafe { c::o2ib_ib_dma_sync_single_for_cpu(pd.open.raw(), addr, len, direction) };
        }
    }

    fn range(&self, pd: &Pd, offset: usize, len: usize) -> Option<(u64, c::dma_data_direction)> {
        // While `pd` lives its `Dma` is not revoked.
        if !Arc::ptr_eq(self.dma(), &pd.dma) || offset.checked_add(len)? > BUFFER_SIZE {
            return None;
        }
        // SAFETY: The record is live, and these fields never change.
        let (addr, direction) = unsafe { ((*self.mapped()).addr, (*self.mapped()).direction) };
        Some((addr.checked_add(offset as u64)?, direction))
    }
}

impl Buffer<ToDevice> {
    /// Makes `len` bytes the contents. `read` gets each part to fill, and its place among them.
    pub(crate) fn fill(
        &mut self,
        len: usize,
        mut read: impl FnMut(usize, &mut [u8]) -> Result,
    ) -> Result {
        let left = self.spread(len, |buffer, at| {
            let part = buffer.bytes().len();
            read(at, buffer.part_mut(0, part).ok_or(Errno::EMSGSIZE)?)
        })?;
        (left == 0).then_some(()).ok_or(Errno::EMSGSIZE)
    }

    /// Hands the contents to the device. Gives a list of `head` and then those, which stays valid
    /// until this is called again or the buffer is dropped.
    pub(super) fn gather(&mut self, pd: &Pd, head: c::ib_sge) -> Option<&mut [c::ib_sge]> {
        // SAFETY: We own this field, and nothing below touches it.
        let list = unsafe { &mut (*self.0.as_ptr()).purpose.0 };
        let (mut entries, mut count) = (list.iter_mut(), 1usize);
        *entries.next()? = head;
        for buffer in once(&*self).chain(self.used()) {
            *entries.next()? = buffer.sync_for_device(pd, 0, buffer.bytes().len())?;
            count = count.saturating_add(1);
        }
        list.get_mut(..count)
    }

    /// Hands the contents to the device, and gives their ranges under the domain's local key.
    pub(super) fn runs<'a>(&'a self, pd: &'a Pd) -> impl Iterator<Item = Option<Frag>> + 'a {
        once(self).chain(self.used()).map(|buffer| {
            let c::ib_sge { addr, length, .. } =
                buffer.sync_for_device(pd, 0, buffer.bytes().len())?;
            Some(Frag { addr, len: length })
        })
    }

    /// Takes back what [`Buffer::gather`] handed over.
    pub(super) fn sent(&self, pd: &Pd) {
        once(self)
            .chain(self.used())
            .for_each(|buffer| buffer.sync_for_cpu(pd, 0, buffer.bytes().len()));
    }

    /// Bytes that are not lent. The device may be reading the others.
    pub(super) fn part_mut(&mut self, offset: usize, len: usize) -> Option<&mut [u8]> {
        (offset.checked_add(len)? <= BUFFER_SIZE).then(|| {
            // SAFETY: The range is within the block, which we own and no device writes.
            unsafe { core::slice::from_raw_parts_mut(self.block().cast::<u8>().add(offset), len) }
        })
    }
}

impl<N> Buffer<FromDevice<N>> {
    pub(crate) fn context_mut(&mut self) -> &mut N {
        &mut self.purpose_mut().context
    }

    /// Hands the whole chain to the device, describes it in `list`, and gives its length.
    pub(super) fn scatter(&mut self, pd: &Pd, list: &mut [c::ib_sge]) -> Option<usize> {
        let (mut next, mut count) = (Some(self), 0usize);
        while let Some(buffer) = next {
            // One that the last message did not reach is the device's still.
            *list.get_mut(count)? = if core::mem::take(&mut buffer.purpose_mut().synced_for_cpu) {
                buffer.sync_for_device(pd, 0, BUFFER_SIZE)?
            } else {
                c::ib_sge {
                    addr: buffer.range(pd, 0, BUFFER_SIZE)?.0,
                    length: BUFFER_SIZE as u32,
                    lkey: pd.local_key(),
                }
            };
            buffer.set_len(0);
            (next, count) = (buffer.next_mut().as_mut(), count.saturating_add(1));
        }
        Some(count)
    }

    /// Takes back the buffers that a message of `len` bytes has filled.
    pub(super) fn received(&mut self, pd: &Pd, len: usize) {
        let _ = self.spread(len, |buffer, _| {
            buffer.sync_for_cpu(pd, 0, BUFFER_SIZE);
            buffer.purpose_mut().synced_for_cpu = true;
            Ok(())
        });
    }

    /// Takes off the buffers that its message did not reach.
    pub(super) fn trim(&mut self) -> Option<Self> {
        let mut last = self;
        while last.next_used().is_some() {
            last = last.next_mut().as_mut()?;
        }
        last.next_mut().take()
    }
}

/// Single receive buffers that hold no message, from which chains are put together again.
pub(super) struct Spares<N> {
    first: Option<Buffer<FromDevice<N>>>,
    count: usize,
}

impl<N> Spares<N> {
    pub(super) const EMPTY: Self = Self {
        first: None,
        count: 0,
    };

    pub(super) fn push(&mut self, chain: Buffer<FromDevice<N>>) {
        let rest = self.first.take();
        let mut end = &mut self.first;
        *end = Some(chain);
        while let Some(buffer) = end {
            self.count = self.count.saturating_add(1);
            end = buffer.next_mut();
        }
        *end = rest;
    }

    /// A chain of `count`, if there are that many.
    pub(super) fn pop(&mut self, count: usize) -> Option<Buffer<FromDevice<N>>> {
        self.count = self.count.checked_sub(count)?;
        let mut chain = self.first.take();
        let mut end = &mut chain;
        for _ in 0..count {
            end = end.as_mut()?.next_mut();
        }
        self.first = end.take();
        chain
    }
}

/// A stack of received messages, each with the key that it invalidated. It needs no memory.
pub(super) struct RecvStack<N>(Option<Buffer<FromDevice<N>>>);

impl<N> RecvStack<N> {
    pub(super) const EMPTY: Self = Self(None);

    pub(super) fn is_empty(&self) -> bool {
        self.0.is_none()
    }

    pub(super) fn push(&mut self, mut buffer: Buffer<FromDevice<N>>, invalidated: Option<u32>) {
        let purpose = buffer.purpose_mut();
        (purpose.below, purpose.invalidated) = (self.0.take(), invalidated);
        self.0 = Some(buffer);
    }

    pub(super) fn pop(&mut self) -> Option<(Buffer<FromDevice<N>>, Option<u32>)> {
        let mut buffer = self.0.take()?;
        let purpose = buffer.purpose_mut();
        self.0 = purpose.below.take();
        let invalidated = purpose.invalidated;
        Some((buffer, invalidated))
    }

    pub(super) fn reversed(mut self) -> Self {
        let mut reversed = Self::EMPTY;
        while let Some((buffer, invalidated)) = self.pop() {
            reversed.push(buffer, invalidated);
        }
        reversed
    }
}

impl<N> Drop for RecvStack<N> {
    /// One at a time, or the kernel's stack would overflow.
    fn drop(&mut self) {
        while self.pop().is_some() {}
    }
}

// SAFETY: The pointer is the whole value.
unsafe impl<P: Send> Foreign for Buffer<P> {
    fn into_foreign(self) -> *mut c_void {
        core::mem::ManuallyDrop::new(self).0.as_ptr().cast()
    }

    unsafe fn from_foreign(pointer: *mut c_void) -> Self {
        // SAFETY: By the contract it is our own pointer.
        Self(unsafe { NonNull::new_unchecked(pointer.cast()) })
    }
}

impl<P> Drop for Buffer<P> {
    fn drop(&mut self) {
        // SAFETY: `new` gave it to no other list, and no queue that can be stopped owns it.
        unsafe { self.dma().unmap(self.mapped()) };
        // SAFETY: It is our box, and is now on no list.
        let record = KBox::into_inner(unsafe { KBox::from_raw(self.0.as_ptr()) });
        if record.dma.is_lost() {
            core::mem::forget(record.bytes);
        }
    }
}
