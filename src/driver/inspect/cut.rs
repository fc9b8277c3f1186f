// SPDX-License-Identifier: GPL-2.0

//! The debugfs file `cut`. Writing a NID to it fails the queue pairs of that peer's connections, so
//! that a site can see a break resumed on its own adapters.

use crate::base::errno::Errno;
use crate::driver::monitor::Monitor;
use crate::os::{debugfs, Arc, Result};
use crate::proto::nid::Nid;

pub(super) struct Cut(pub(super) Arc<Monitor>);

impl debugfs::File for Cut {
    /// Fails with `ENOENT` if the peer has no established connection.
    fn store(&self, text: &[u8]) -> Result {
        let text = core::str::from_utf8(text).map_err(|_| Errno::EINVAL)?;
        let (nid, mut result) = (
            Nid::parse(text.trim()).ok_or(Errno::EINVAL)?,
            Err(Errno::ENOENT),
        );
        for peer in self.0.nets().filter_map(|net| net.find(nid)) {
            for conn in peer.conns()?.iter().flatten() {
                result = conn.cut().or(result);
            }
        }
        result
    }
}
