// SPDX-License-Identifier: GPL-2.0

//! A net's hash table of peers: look-up, insertion and removal.

use super::{Net, NetCpt, Peer};
use crate::base::errno::Errno;
use crate::base::table::{Bucket, Table};
use crate::os::alloc::{self, BoxedSlice};
use crate::os::{self, new_spinlock, pin_data, pin_init, reclaim, Arc, Result, SpinLock};
use crate::proto::nid::Nid;

const SHARDS: usize = 64;

type Peers = Table<BoxedSlice<Bucket<Arc<Peer>>>>;

#[pin_data]
struct Shard {
    #[pin]
    peers: SpinLock<Peers>,
}

/// The table is in shards with a lock each, so that sends to different peers seldom share one.
pub(super) struct PeerHash(BoxedSlice<Arc<Shard>>);

impl PeerHash {
    pub(super) fn new() -> Result<Self> {
        let table = || Table::new(BoxedSlice::empty(), os::random());
        let shard = || {
            alloc::shared(pin_init!(Shard { peers <- new_spinlock!(table(), "ko2iblnd::peers") }))
        };
        BoxedSlice::try_new(SHARDS, shard).map(Self)
    }

    /// Runs `work` with the shard for `nid` locked. The nodes of a subnet differ in their low bits.
    #[inline(always)]
    fn locked<R>(&self, nid: Nid, work: impl FnOnce(&mut Peers) -> Option<R>) -> Option<R> {
        work(&mut self.0.get(nid.0 as usize % SHARDS)?.peers.lock())
    }

    /// Runs `work` for the peer with this NID, if there is one, with its shard locked.
    #[inline(always)]
    pub(super) fn with<R>(
        &self,
        nid: Nid,
        work: impl FnOnce(&Arc<Peer>) -> Option<R>,
    ) -> Option<R> {
        self.locked(nid, |peers| work(peers.get(nid.0)?))
    }

    /// Waits for every insertion that is under way.
    pub(super) fn synchronize(&self) {
        self.0.iter().for_each(|shard| drop(shard.peers.lock()));
    }
}

impl Net {
    pub(crate) fn find(&self, nid: Nid) -> Option<Arc<Peer>> {
        self.peers.with(nid, |peer| Some(peer.clone()))
    }

    /// Finds or makes the record of a peer. May sleep.
    pub(crate) fn peer(&self, nid: Nid) -> Result<Arc<Peer>> {
        loop {
            if self.is_closing() {
                return Err(Errno::ESHUTDOWN);
            }
            if let Some(peer) = self.find(nid) {
                return Ok(peer);
            }
            // Do not wait long for memory: on a router this may be a scheduler that is forwarding.
            let peer = reclaim::unless_exhausted(|| {
                if let Some(wanted) = self.peers.locked(nid, |peers| peers.wants()) {
                    let buckets = BoxedSlice::new(wanted)?;
                    drop(self.peers.locked(nid, |peers| Some(peers.grow(buckets))));
                }
                Peer::new(self, nid, self.cpt_of(nid)?)
            })?;
            // Do not insert a record that has already retired: look-ups would find it, and nothing
            // would remove it.
            let insert = |peers: &mut Peers| {
                (!self.is_closing() && peer.touch())
                    .then(|| peers.insert(nid.0, peer.clone()).ok())?
            };
            if self.peers.locked(nid, insert).is_some() {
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

    /// Calls `leaves` with the peer's shard locked, and removes `peer` if it returns `true`.
    pub(crate) fn forget(&self, peer: &Peer, leaves: impl FnOnce() -> bool) {
        let record = self.peers.locked(peer.nid, |peers| {
            let listed = peers
                .get(peer.nid.0)
                .is_some_and(|other| core::ptr::eq(&**other, peer));
            (leaves() && listed).then(|| peers.remove(peer.nid.0))
        });
        drop(record);
    }
}
