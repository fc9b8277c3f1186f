// SPDX-License-Identifier: GPL-2.0

//! The buffers that a receive queue owns while they are posted.

use super::buffer::MAX_CHAIN;
use super::{Buffer, FromDevice, Pd, Plain};
use crate::base::errno::Errno;
use crate::base::posted::{Posted, Slot};
use crate::bindings as c;
use crate::os::alloc::BoxedSlice;
use crate::os::{check, fault, Result};
use core::mem::ManuallyDrop;
use core::ptr;

/// Set in the `wr_id` of every receive, and of no send.
pub(super) const RECEIVE: u64 = 1 << 63;

pub(super) struct RecvQueue<N> {
    pub(super) posted: Posted<BoxedSlice<Slot<Buffer<FromDevice<N>>>>>,
    scatter: [c::ib_sge; MAX_CHAIN],
}

impl<N> RecvQueue<N> {
    pub(super) fn new(capacity: u32) -> Result<Self> {
        Ok(Self {
            posted: Posted::new(BoxedSlice::new(capacity as usize)?),
            scatter: core::array::from_fn(|_| Plain::zero()),
        })
    }

    /// Builds a work request for `buffer` and passes it to `post`. Keeps the buffer if that
    /// succeeds, and otherwise drops it.
    pub(super) fn post(
        &mut self,
        pd: &Pd,
        buffer: Buffer<FromDevice<N>>,
        post: impl FnOnce(&c::ib_recv_wr, &mut *const c::ib_recv_wr) -> i32,
    ) -> Result {
        self.posted.post(buffer, |buffer, id| {
            let entries = buffer.scatter(pd, &mut self.scatter).ok_or(Errno::EINVAL)?;
            let mut request = c::ib_recv_wr::zero();
            request.__bindgen_anon_1.wr_id = ManuallyDrop::new(RECEIVE | id);
            request.sg_list = self.scatter.as_mut_ptr();
            request.num_sge = entries as i32;
            fault::point()?;
            // If posting a single work request fails, the adapter does not have it.
            check(post(&request, &mut ptr::null()))
        })
    }

    /// The buffer of a completed request, holding `len` bytes.
    pub(super) fn take(&mut self, pd: &Pd, id: u64, len: usize) -> Option<Buffer<FromDevice<N>>> {
        let mut buffer = self.posted.take(id & !RECEIVE)?;
        buffer.received(pd, len);
        Some(buffer)
    }
}
