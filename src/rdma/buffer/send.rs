// SPDX-License-Identifier: GPL-2.0

//! Send buffers: filling one with a payload, and building its gather list.

use super::{Buffer, Purpose, MAX_CHAIN};
use crate::base::errno::Errno;
use crate::base::frags::Frag;
use crate::bindings as c;
use crate::os::Result;
use crate::rdma::{Pd, Plain, BUFFER_SIZE};
use core::iter::once;

/// Marks a send buffer. Holds the gather list of a SEND: one entry for the message's head, and one
/// for each buffer of the chain that begins here.
pub(crate) struct ToDevice([c::ib_sge; MAX_CHAIN + 1]);

impl Default for ToDevice {
    fn default() -> Self {
        Self(core::array::from_fn(|_| Plain::zero()))
    }
}

impl Purpose for ToDevice {
    const FROM_DEVICE: bool = false;
}

impl Buffer<ToDevice> {
    /// Fills the chain with `len` bytes. `read` is called with each part's offset in the payload,
    /// and the bytes to fill.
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

    /// Syncs the payload for the device, and returns a gather list of `head` followed by the
    /// payload. The list stays valid until this is called again or the buffer is dropped.
    pub(in crate::rdma) fn gather(&mut self, pd: &Pd, head: c::ib_sge) -> Option<&mut [c::ib_sge]> {
        // SAFETY: The buffer owns its record, `self` is borrowed exclusively, and nothing below
        // accesses `purpose`.
        let list = unsafe { &mut (*self.0.as_ptr()).purpose.0 };
        let (mut entries, mut count) = (list.iter_mut(), 1usize);
        *entries.next()? = head;
        for buffer in once(&*self).chain(self.used()) {
            *entries.next()? = buffer.sync_for_device(pd, 0, buffer.bytes().len())?;
            count = count.saturating_add(1);
        }
        list.get_mut(..count)
    }

    /// Syncs the payload for the device, and yields its DMA ranges, for use with the protection
    /// domain's lkey.
    pub(in crate::rdma) fn runs<'a>(
        &'a self,
        pd: &'a Pd,
    ) -> impl Iterator<Item = Option<Frag>> + 'a {
        once(self).chain(self.used()).map(|buffer| {
            let c::ib_sge { addr, length, .. } =
                buffer.sync_for_device(pd, 0, buffer.bytes().len())?;
            Some(Frag { addr, len: length })
        })
    }

    /// Syncs the payload for the CPU again, once the SEND that [`Buffer::gather`] was called for
    /// has completed.
    pub(in crate::rdma) fn sent(&self, pd: &Pd) {
        once(self)
            .chain(self.used())
            .for_each(|buffer| buffer.sync_for_cpu(pd, 0, buffer.bytes().len()));
    }

    /// `len` bytes at `offset`, which must not be part of a posted request. The device may be
    /// reading the buffer's other bytes.
    pub(in crate::rdma) fn part_mut(&mut self, offset: usize, len: usize) -> Option<&mut [u8]> {
        (offset.checked_add(len)? <= BUFFER_SIZE).then(|| {
            // SAFETY: The range is within the block, which we own and no device writes.
            unsafe { core::slice::from_raw_parts_mut(self.block().cast::<u8>().add(offset), len) }
        })
    }
}
