// SPDX-License-Identifier: GPL-2.0

//! Send buffers: filling one with a payload, and building its gather list.

use super::{Buffer, Purpose, MAX_CHAIN};
use crate::base::errno::Errno;
use crate::base::frags::Frag;
use crate::bindings as c;
use crate::os::Result;
use crate::rdma::{Pd, Plain, BUFFER_SIZE};
use core::iter::once;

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
    pub(in crate::rdma) fn gather(&mut self, pd: &Pd, head: c::ib_sge) -> Option<&mut [c::ib_sge]> {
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

    /// Takes back what [`Buffer::gather`] handed over.
    pub(in crate::rdma) fn sent(&self, pd: &Pd) {
        once(self)
            .chain(self.used())
            .for_each(|buffer| buffer.sync_for_cpu(pd, 0, buffer.bytes().len()));
    }

    /// Bytes that are not lent. The device may be reading the others.
    pub(in crate::rdma) fn part_mut(&mut self, offset: usize, len: usize) -> Option<&mut [u8]> {
        (offset.checked_add(len)? <= BUFFER_SIZE).then(|| {
            // SAFETY: The range is within the block, which we own and no device writes.
            unsafe { core::slice::from_raw_parts_mut(self.block().cast::<u8>().add(offset), len) }
        })
    }
}
