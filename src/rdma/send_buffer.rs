// SPDX-License-Identifier: GPL-2.0

//! The buffer in which a request and its payload are sent, and its prebuilt work request.

use super::dma::LiveDma;
use super::{DmaBlock, Pd, Plain};
use crate::base::errno::Errno;
use crate::bindings as c;
use crate::os::alloc::{self, NumaNode};
use crate::os::{KBox, Result};
use core::iter::once;

/// The largest contiguous part of a buffer, and the most parts. Larger blocks are too often missing
/// on a node that has been up for long.
const BLOCK_SIZE: usize = 16 << 10;
const MAX_BLOCKS: usize = 3;

type SendBlock = DmaBlock<{ c::DMA_TO_DEVICE }>;

/// Memory for one message. It may be dropped under a spinlock.
///
/// # Invariants
///
/// The device reads it only while a send queue owns its box.
pub(crate) struct SendBuffer {
    request: c::ib_send_wr,
    gather: [c::ib_sge; MAX_BLOCKS],
    first: SendBlock,
    later: [Option<SendBlock>; MAX_BLOCKS - 1],
}

// SAFETY: The request points only to `gather`, and only while a send queue owns the buffer.
unsafe impl Send for SendBuffer {}

impl SendBuffer {
    /// The largest message that a work request with `width` gather entries can send.
    pub(crate) fn max_size(width: u32) -> usize {
        BLOCK_SIZE.saturating_mul(MAX_BLOCKS.min(width as usize))
    }

    /// May sleep.
    pub(crate) fn new(pd: &Pd, size: usize, node: NumaNode) -> Result<KBox<Self>> {
        let mut left = size;
        let mut block = || {
            let size = left.min(BLOCK_SIZE);
            left = left.saturating_sub(size);
            (size > 0)
                .then(|| SendBlock::new(pd.live_dma(), size, node))
                .transpose()
        };
        let mut request = c::ib_send_wr::zero();
        request.opcode = c::IB_WR_SEND;
        alloc::boxed(Self {
            request,
            gather: core::array::from_fn(|_| Plain::zero()),
            first: block()?.ok_or(Errno::EINVAL)?,
            later: [block()?, block()?],
        })
    }

    /// The first `HEAD` bytes, and the parts that follow them.
    #[inline(always)]
    pub(crate) fn split<const HEAD: usize>(
        &mut self,
    ) -> Option<(&mut [u8; HEAD], impl Iterator<Item = &mut [u8]>)> {
        fn whole(block: &mut SendBlock) -> Option<&mut [u8]> {
            block.part_mut(0, block.size())
        }

        let (head, rest) = whole(&mut self.first)?.split_first_chunk_mut()?;
        let later = self
            .later
            .iter_mut()
            .map_while(|block| whole(block.as_mut()?));
        Some((head, once(rest).chain(later)))
    }

    /// Syncs the first `len` bytes for the device, and returns the work request that sends them. It
    /// is valid while the buffer stays in place.
    #[inline(always)]
    pub(super) fn request(&mut self, live: LiveDma<'_>, len: usize) -> Option<*mut c::ib_send_wr> {
        let [first, later @ ..] = &mut self.gather;
        *first = self
            .first
            .sync_for_device(live, 0, len.min(self.first.size()))?;
        let (mut left, mut count) = (len.saturating_sub(self.first.size()), 0);
        while left > 0 {
            let block = self.later.get(count)?.as_ref()?;
            *later.get_mut(count)? = block.sync_for_device(live, 0, left.min(block.size()))?;
            (left, count) = (left.saturating_sub(block.size()), count.wrapping_add(1));
        }
        self.request.num_sge = count.wrapping_add(1) as i32;
        self.request.sg_list = self.gather.as_mut_ptr();
        Some(&mut self.request)
    }

    /// Syncs the message for the CPU again, once its SEND has completed.
    #[inline(always)]
    pub(super) fn sent(&self, live: LiveDma<'_>) {
        let [first, later @ ..] = &self.gather;
        self.first.sync_for_cpu(live, 0, first.length as usize);
        if self.request.num_sge > 1 {
            let used = later
                .iter()
                .take((self.request.num_sge as usize).wrapping_sub(1));
            for (entry, block) in used.zip(self.later.iter().flatten()) {
                block.sync_for_cpu(live, 0, entry.length as usize);
            }
        }
    }
}
