// SPDX-License-Identifier: GPL-2.0

//! Delivering an IMMEDIATE's payload to GPU memory, which only the adapter can write.
//!
//! LNet's pages for such a sink are placeholders, so a copy by the CPU would succeed and reach
//! nothing. Instead the net uses a connection to itself. It registers the sink, writes the payload
//! there, and sends a GET_REQ with [`LOOPBACK_HEADER`] behind the writes. The other end receives
//! that only once the writes are in place, and answers that it has no more data.

use super::conn::Conn;
use super::rx::Rx;
use crate::base::errno::Errno;
use crate::driver::transfer::{self, Transfer};
use crate::lnet::Msg;
use crate::os::Result;
use crate::proto::outcome::Failure;
use crate::proto::route::LOOPBACK_HEADER;
use crate::proto::wire::LNET_HEADER_SIZE;
use crate::rdma::{Buffer, ToDevice};

impl Conn {
    /// Copies the first `len` bytes of the payload in `rx` to memory that the adapter can send
    /// from. May sleep.
    pub(super) fn stage_payload(&self, rx: &Rx, len: u32) -> Result<Buffer<ToDevice>> {
        let adapter = self.net.dev.adapter().ok_or(Errno::ENODEV)?;
        let pools = adapter.pools(self.peer.net_cpt.cpt)?;
        let mut staged = transfer::payload_buffer(&pools, len as usize, false)?;
        let mut bytes = super::rx::payload(rx).flatten();
        staged.fill(len as usize, |_, part| {
            part.iter_mut().try_for_each(|byte| {
                *byte = *bytes.next().ok_or(Errno::EPROTO)?;
                Ok(())
            })
        })?;
        Ok(staged)
    }

    /// Has the adapter write `staged` to the pages of `msg`, and finalises `msg` afterwards. May
    /// sleep, and may call the driver.
    pub(super) fn loop_back(&self, staged: Result<Buffer<ToDevice>>, msg: Msg) {
        let made = match staged {
            Ok(staged) => Transfer::for_loopback(staged, msg).map_err(|msg| (msg, Errno::ENOMEM)),
            Err(errno) => Err((msg, errno)),
        };
        match made {
            Ok(transfer) => self.net.dispatch(self.net.local.nid, transfer),
            Err((msg, errno)) => {
                transfer::finalize_loopback(msg, &self.net.ni, Err(Failure::blameless(errno)))
            }
        }
    }

    /// Whether a request with this header is our own loopback GET_REQ, which only confirms that the
    /// writes before it have arrived.
    pub(super) fn is_loopback_request(&self, header: &[u8; LNET_HEADER_SIZE]) -> bool {
        self.peer.nid == self.net.local.nid && *header == LOOPBACK_HEADER
    }
}
