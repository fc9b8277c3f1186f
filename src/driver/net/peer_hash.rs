// SPDX-License-Identifier: GPL-2.0

//! A net's hash table of peers: look-up, insertion and removal, under the `Net::peers` rwlock.

use super::{Net, NetCpt, Peer};
use crate::base::errno::Errno;
use crate::os::alloc::BoxedSlice;
use crate::os::{reclaim, Arc, Result};
use crate::proto::nid::Nid;
use crate::proto::table::Table;
use core::sync::atomic::Ordering::SeqCst;

impl Net {
    pub(crate) fn find(&self, nid: Nid) -> Option<Arc<Peer>> {
        self.peers.read(|peers| peers.get(nid).cloned())
    }

    /// Finds or makes the record of a peer. May sleep.
    pub(crate) fn peer(&self, nid: Nid) -> Result<Arc<Peer>> {
        loop {
            if self.closing.load(SeqCst) {
                return Err(Errno::ESHUTDOWN);
            }
            if let Some(peer) = self.find(nid) {
                return Ok(peer);
            }
            // Do not wait long for memory: on a router this may be a scheduler that is forwarding.
            let peer = reclaim::unless_exhausted(|| {
                if let Some(wanted) = self.peers.read(Table::wants) {
                    let buckets = BoxedSlice::new(wanted)?;
                    drop(self.peers.write(|peers| peers.grow(buckets)));
                }
                Peer::new(self, nid, self.cpt_of(nid)?)
            })?;
            // Do not insert a record that has already retired: look-ups would find it, and nothing
            // would remove it.
            if self.peers.write(|peers| {
                !self.closing.load(SeqCst)
                    && peer.touch()
                    && peers.insert(nid, peer.clone()).is_ok()
            }) {
                return Ok(peer);
            }
            peer.retire(self);
        }
    }

    /// The CPU partition on which LNet accounts for the peer. If the net has no schedulers there,
    /// another one, which is always the same for this NID.
    fn cpt_of(&self, nid: Nid) -> Result<&Arc<NetCpt>> {
        let cpt = self.ni.cpt_of(nid);
        let fallback = || {
            self.cpts
                .get((nid.0 as usize).checked_rem(self.cpts.len())?)
        };
        self.cpts
            .iter()
            .find(|net_cpt| net_cpt.cpt.number() == cpt)
            .or_else(fallback)
            .ok_or(Errno::ENODEV)
    }

    /// Calls `leaves` with the table locked for writing, and removes `peer` if it returns `true`.
    pub(crate) fn forget(&self, peer: &Peer, leaves: impl FnOnce() -> bool) {
        let record = self.peers.write(|peers| {
            let listed = peers
                .get(peer.nid)
                .is_some_and(|other| core::ptr::eq(&**other, peer));
            (leaves() && listed).then(|| peers.remove(peer.nid))
        });
        drop(record);
    }
}
