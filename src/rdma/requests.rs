// SPDX-License-Identifier: GPL-2.0

//! The RDMA writes or reads that move one transfer's data. Their lists are kept for the next.

use super::Plain;
use crate::base::errno::Errno;
use crate::base::frags::{self, Frag, RemoteKey};
use crate::bindings as c;
use crate::os::alloc::BoxedSlice;
use crate::os::Result;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Direction {
    Write,
    Read,
}

/// A peer's memory, and in `width` the most local gather or scatter entries in one work request.
pub(crate) struct Remote<F> {
    pub(crate) key: RemoteKey,
    pub(crate) frags: F,
    pub(crate) width: u32,
}

/// # Invariants
///
/// The requests in `list[posted..count]` use the entries of `gather` from `gathered` on, `num_sge`
/// each. Those lie within the `ranges` that were passed to [`Requests::build`].
pub(super) struct Requests {
    list: BoxedSlice<c::ib_rdma_wr>,
    gather: BoxedSlice<c::ib_sge>,
    count: usize,
    posted: usize,
    gathered: usize,
    pub(super) direction: Direction,
}

impl Requests {
    pub(super) const NONE: Self = Self {
        list: BoxedSlice::empty(),
        gather: BoxedSlice::empty(),
        count: 0,
        posted: 0,
        gathered: 0,
        direction: Direction::Read,
    };

    pub(super) fn clear(&mut self) {
        (self.count, self.posted, self.gathered) = (0, 0, 0);
    }

    /// Builds the work requests between the local `ranges`, whose key is `lkey`, and the peer's
    /// memory. Ranges that are contiguous share an entry. Fails unless exactly `len` bytes move.
    /// May sleep.
    pub(super) fn build(
        &mut self,
        direction: Direction,
        ranges: impl ExactSizeIterator<Item = Frag> + Clone,
        lkey: u32,
        remote: Remote<impl Iterator<Item = Frag> + Clone>,
        len: u32,
    ) -> Result {
        self.clear();
        let Remote { key, frags, width } = remote;
        let opcode = match direction {
            Direction::Write => c::IB_WR_RDMA_WRITE,
            Direction::Read => c::IB_WR_RDMA_READ,
        };
        let width = width as usize;
        let (entries, requests) = frags::split_limits(ranges.len(), frags.clone().count(), width);
        Plain::reserve(&mut self.list, requests)?;
        Plain::reserve(&mut self.gather, entries)?;

        let mut count = 0usize;
        let entry = move |Frag { addr, len: length }| c::ib_sge { addr, length, lkey };
        let total = frags::split(
            ranges,
            frags,
            width,
            (&mut self.gather, entry),
            |address, entries| {
                let request = self.list.get_mut(count)?;
                (request.wr.opcode, request.wr.num_sge) = (opcode, entries as i32);
                (request.remote_addr, request.rkey) = (address, key.0);
                count = count.wrapping_add(1);
                Some(())
            },
        );
        if total != len.into() {
            return Err(Errno::EMSGSIZE);
        }
        (self.count, self.direction) = (count, direction);
        Ok(())
    }

    /// Makes every work request unposted again. If `lkey` is given, they use that from now on.
    pub(super) fn rewind(&mut self, lkey: Option<u32>) {
        (self.posted, self.gathered) = (0, 0);
        if let Some(lkey) = lkey {
            self.gather.iter_mut().for_each(|entry| entry.lkey = lkey);
        }
    }

    /// The number of work requests that have yet to be given to a send queue.
    pub(super) fn remaining(&self) -> u32 {
        self.count.saturating_sub(self.posted) as u32
    }

    /// Passes the next `count` work requests to `link`. They stay valid until the next
    /// [`Requests::build`].
    pub(super) fn take(&mut self, count: u32, mut link: impl FnMut(*mut c::ib_send_wr)) {
        let gather = self.gather.as_mut_ptr();
        let unposted = self
            .list
            .get_mut(self.posted..self.count)
            .unwrap_or_default();
        for request in unposted.iter_mut().take(count as usize) {
            request.wr.sg_list = gather.wrapping_add(self.gathered);
            self.gathered = self.gathered.wrapping_add(request.wr.num_sge as usize);
            self.posted = self.posted.wrapping_add(1);
            link(core::ptr::from_mut(request).cast());
        }
    }
}
