// SPDX-License-Identifier: GPL-2.0

//! Delivering an IMMEDIATE's payload to GPU memory, which only the adapter can write.
//!
//! LNet's pages for such a sink are placeholders, so a copy by the CPU would succeed and reach
//! nothing. Instead the net uses a connection to itself. It registers the sink, writes the payload
//! there, and sends a GET_REQ with [`LOOPBACK_HEADER`] behind the writes. The other end receives
//! that only once the writes are in place, and answers that it has no more data.

use super::conn::Conn;
use crate::driver::transfer::{self, Transfer};
use crate::lnet::Msg;
use crate::os::alloc::{Block, BoxedSlice, NumaNode};
use crate::os::{reclaim, Result, PAGE_SIZE};
use crate::proto::route::LOOPBACK_HEADER;
use crate::proto::wire::LNET_HEADER_SIZE;

/// Copies the first `len` bytes of `parts` to pages that an adapter can send from. May sleep.
#[cold]
pub(super) fn stage<'a>(
    parts: impl Iterator<Item = &'a [u8]>,
    len: u32,
) -> Result<BoxedSlice<Block>> {
    let mut bytes = parts.flatten().take(len as usize);
    let page = || {
        let mut page = Block::new(PAGE_SIZE, NumaNode::ANY)?;
        page.bytes_mut()
            .iter_mut()
            .zip(&mut bytes)
            .for_each(|(to, from)| *to = *from);
        Ok(page)
    };
    transfer::admit(false)?;
    reclaim::with_reserves(|| BoxedSlice::try_new((len as usize).div_ceil(PAGE_SIZE), page))
}

impl Conn {
    /// Has the adapter write `staged` to the pages of `msg`, and finalises `msg` afterwards. May
    /// sleep, and may call the driver.
    #[cold]
    pub(super) fn loop_back(&self, staged: Result<BoxedSlice<Block>>, msg: Msg) {
        match staged.and_then(|staged| Ok((staged, Transfer::new(false)?))) {
            Ok((staged, mut transfer)) => {
                transfer.load_loopback(staged, msg);
                self.net.dispatch(self.net.local.nid, transfer);
            }
            Err(errno) => transfer::fail_loopback(msg, &self.net.ni, errno),
        }
    }

    /// Whether a request with this header is our own loopback GET_REQ, which only confirms that the
    /// writes before it have arrived.
    #[inline(always)]
    pub(super) fn is_loopback_request(&self, header: &[u8; LNET_HEADER_SIZE]) -> bool {
        self.peer.nid == self.net.local.nid && *header == LOOPBACK_HEADER
    }
}
