// SPDX-License-Identifier: GPL-2.0

//! The RDMA writes or reads that move one transfer's data.

use super::Plain;
use crate::base::errno::Errno;
use crate::base::frags::{self, Frag, Piece, RemoteKey};
use crate::bindings as c;
use crate::os::alloc::BoxedSlice;
use crate::os::Result;
use core::mem::ManuallyDrop;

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
/// Each request in `list` uses `num_sge` entries of `gather`. Until it is posted, its `wr_id` is
/// the index of the first. The entries lie within the `ranges` that were passed to `new`.
pub(super) struct Requests {
    list: BoxedSlice<c::ib_rdma_wr>,
    gather: BoxedSlice<c::ib_sge>,
    /// How many of `list` have been given to a send queue.
    posted: usize,
    pub(super) direction: Direction,
}

impl Requests {
    pub(super) const NONE: Self = Self {
        list: BoxedSlice::empty(),
        gather: BoxedSlice::empty(),
        posted: 0,
        direction: Direction::Read,
    };

    /// Builds the work requests between the local `ranges`, whose key is `lkey`, and the peer's
    /// memory. Ranges that are contiguous share an entry. Fails unless exactly `len` bytes move.
    pub(super) fn new(
        direction: Direction,
        ranges: impl ExactSizeIterator<Item = Frag>,
        lkey: u32,
        remote: Remote<impl Iterator<Item = Frag> + Clone>,
        len: u32,
    ) -> Result<Self> {
        let Remote { key, frags, width } = remote;
        let opcode = match direction {
            Direction::Write => c::IB_WR_RDMA_WRITE,
            Direction::Read => c::IB_WR_RDMA_READ,
        };
        let width = width as usize;
        let (entries, requests) = frags::split_limits(ranges.len(), frags.clone().count(), width);
        let mut list = BoxedSlice::<c::ib_rdma_wr>::with_capacity(requests)?;
        let mut gather = BoxedSlice::with_capacity(entries)?;

        let mut total = 0u32;
        for Piece { source, starts } in frags::split(frags::join(ranges), frags, width) {
            if let Some(address) = starts {
                let mut request = c::ib_rdma_wr::zero();
                request.wr.opcode = opcode;
                request.wr.__bindgen_anon_1.wr_id = ManuallyDrop::new(gather.len() as u64);
                request.remote_addr = address;
                request.rkey = key.0;
                list.push(request)?;
            }
            gather.push(c::ib_sge {
                addr: source.addr,
                length: source.len,
                lkey,
            })?;
            let request = &mut list.last_mut().ok_or(Errno::EINVAL)?.wr;
            request.num_sge = request.num_sge.wrapping_add(1);
            total = total.saturating_add(source.len);
        }
        if total != len {
            return Err(Errno::EMSGSIZE);
        }
        Ok(Self {
            list,
            gather,
            posted: 0,
            direction,
        })
    }

    /// The number of work requests that have yet to be given to a send queue.
    pub(super) fn remaining(&self) -> usize {
        self.list.len().saturating_sub(self.posted)
    }

    /// Passes the next `count` work requests to `link`. They stay valid while `self` lives.
    pub(super) fn take(&mut self, count: usize, mut link: impl FnMut(*mut c::ib_send_wr)) {
        let gather = self.gather.as_mut_ptr();
        for request in self.list.iter_mut().skip(self.posted).take(count) {
            request.wr.sg_list =
                // SAFETY: The request has not been posted, so the union still holds the `wr_id`
                // that `new` stored, which is an index into `gather`.
                gather.wrapping_add(unsafe { *request.wr.__bindgen_anon_1.wr_id } as usize);
            link(core::ptr::from_mut(request).cast());
        }
        self.posted = self.posted.saturating_add(count);
    }
}
