// SPDX-License-Identifier: GPL-2.0

//! One end of a bulk transfer: an owner's pages, mapped for an adapter, and their work requests.
//!
//! An *initiator* moves the data, with RDMA writes or reads. No peer can access its pages. They are
//! gathered with the protection domain's lkey, so gaps between them cost nothing. If that would take
//! many work requests, and so fill the send queue, they are instead registered as one range under
//! an lkey of their own.
//!
//! A *target* is accessed by the peer, while its rkey is live. On iWARP the sink of an RDMA read
//! needs an rkey too, so there a sink that reads is both.

use super::mapping::Mapping;
use super::region::Registration;
use super::requests::Requests;
use super::{Access, Direction, Pd, Region, Remote};
use crate::base::errno::Errno;
use crate::base::frags::{self, Frag, RemoteKey};
use crate::bindings as c;
use crate::os::alloc::{self, Block, BoxedSlice, NumaNode};
use crate::os::{reclaim, Arc, KBox, Node, PageOwner, Result, PAGE_SIZE};
use core::iter::once;
use core::mem::replace;

/// The work requests that registered pages need: a local invalidation, a registration and one write
/// or read.
const REGISTERED_REQUESTS: usize = 3;

/// Proof, from a receive completion, that the peer's SEND with invalidate has invalidated a key.
pub(crate) struct RemoteInvalidation {
    pub(super) key: u32,
    /// The address of the protection domain, only ever compared.
    pub(super) pd: usize,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Key {
    /// No peer can access the pages, and any region can be used again.
    Idle,
    /// The registration has yet to be posted.
    Unposted,
    /// A registration for local access has been posted, and has not completed.
    Registering,
    /// A registration for remote access has been posted, and its key has not been invalidated.
    Live,
}

/// It serves one transfer after another, and keeps its lists between them. Dropping it may sleep.
///
/// # Invariants
///
/// `mapping` is mapped only while there is an `owner`, for `pd`, and holds either the owner's pages
/// or `bounce`. Unless `key` is `Live`, no peer can access them. `requests` access only what
/// `mapping` or `loopback` has mapped.
pub(crate) struct Bulk<O: PageOwner> {
    owner: Option<O>,
    mapping: Mapping,
    requests: Requests,
    key: Key,
    region: Option<Node<Region>>,
    registration: Registration,
    /// A sink's bounce pages, used instead of pages with gaps, which most adapters cannot register.
    bounce: BoxedSlice<Block>,
    /// The source from which `requests` fill a sink over a connection to ourselves.
    loopback: Option<(Mapping, BoxedSlice<Block>)>,
    pd: Arc<Pd>,
}

// SAFETY: Any thread may unmap. The work requests point only to the region, to their gather lists
// and to each other. A `Bulk` is always boxed, so none of those moves when it changes threads.
unsafe impl<O: PageOwner> Send for Bulk<O> {}

impl<O: PageOwner> Bulk<O> {
    /// May sleep.
    pub(crate) fn new(pd: &Arc<Pd>) -> Result<KBox<Self>> {
        alloc::boxed(Self {
            owner: None,
            mapping: Mapping::EMPTY,
            requests: Requests::NONE,
            key: Key::Idle,
            region: None,
            registration: Registration::new(),
            bounce: BoxedSlice::empty(),
            loopback: None,
            pd: pd.clone(),
        })
    }

    /// Takes the pages' owner from `source`, unless it has one already.
    pub(crate) fn load(&mut self, source: &mut Option<O>) {
        if self.owner.is_none() {
            core::mem::swap(&mut self.owner, source);
        }
    }

    /// Maps the first `len` of the owner's bytes to be written to `remote`, or read from it.
    /// `spare` may offer a region. May sleep.
    pub(crate) fn initiate(
        &mut self,
        len: u32,
        direction: Direction,
        remote: Remote<impl Iterator<Item = Frag> + Clone>,
        spare: impl FnOnce() -> Option<Node<Region>>,
    ) -> Result {
        let pages = self.owner.as_ref().ok_or(Errno::EINVAL)?.pages();
        let (pages, sink) = (
            pages.first(len).ok_or(Errno::EMSGSIZE)?,
            direction == Direction::Read,
        );
        if sink && !pages.is_writable() {
            return Err(Errno::EACCES);
        }
        let has_gaps = self.mapping.list_pages(pages)?;
        // SAFETY: `list_pages` has found the list unmapped, and filled it with the owner's pages,
        // which allow this access. They are unmapped before the owner leaves.
        unsafe { self.mapping.map::<O>(&self.pd, sink, pages.is_gpu()) }?;
        let few_runs = REGISTERED_REQUESTS.saturating_mul(remote.width as usize);
        // A registration costs a software adapter more than it saves.
        let scattered = !self.pd.device().attrs.limits.software
            && !has_gaps
            && frags::join(self.mapping.segments()).nth(few_runs).is_some();
        if scattered && self.region.is_none() {
            self.region = spare();
        }
        if scattered && self.register(Access::Local).is_ok() {
            let (addr, lkey) = (self.registration.address, self.registration.key());
            return self
                .requests
                .build(direction, once(Frag { addr, len }), lkey, remote, len);
        }
        let (ranges, lkey) = (self.mapping.segments(), self.pd.live_dma().lkey);
        self.requests.build(direction, ranges, lkey, remote, len)
    }

    /// Prepares the registration of what is mapped.
    fn register(&mut self, access: Access) -> Result {
        let region = self.region.as_mut().ok_or(Errno::EINVAL)?;
        // SAFETY: Our mapping is for `pd`. A queue owns a `Bulk` while it has a request for its
        // region, so `&mut self` shows that none has.
        unsafe { region.map(&self.pd, &mut self.mapping, access, &mut self.registration) }?;
        self.key = Key::Unposted;
        Ok(())
    }

    /// Prepares all of the owner's pages for registration with remote `access`. `region` is told
    /// whether they have gaps. If its region cannot cover those, bounce pages are used, which works
    /// only for a sink. After a failure [`Bulk::initiate`] can still be called. May sleep.
    pub(crate) fn expose(
        &mut self,
        access: Access,
        region: impl FnOnce(bool) -> Result<Node<Region>>,
    ) -> Result {
        let owner = self.owner.as_ref().ok_or(Errno::EINVAL)?;
        let (pages, sink) = (owner.pages(), access != Access::RemoteRead);
        let (len, gpu) = (pages.len() as usize, pages.is_gpu());
        if access == Access::Local || (sink && !pages.is_writable()) {
            return Err(Errno::EACCES);
        }
        let has_gaps = self.mapping.list_pages(pages)?;
        if self.region.insert(region(has_gaps)?).takes_gaps() || !has_gaps {
            if owner.inject_short_map() {
                return Err(Errno::EINVAL);
            }
            // SAFETY: `list_pages` has found the list unmapped, and filled it with the owner's
            // pages, which allow this access.
            match unsafe { self.map_and_register(access, gpu) } {
                // The DMA layer's own bounce buffers can create gaps too.
                Err(Errno::EMSGSIZE) => {}
                done => return done,
            }
        }
        if gpu || !sink {
            return Err(Errno::EMSGSIZE);
        }
        // The bounce pages are too many to take from the kernel's reserves, so wait for memory
        // before each.
        let block = || reclaim::unless_exhausted(|| Block::new(PAGE_SIZE, NumaNode::ANY));
        let bounce = BoxedSlice::try_new(len.div_ceil(PAGE_SIZE), block)?;
        self.mapping.list_blocks(&bounce)?;
        // SAFETY: `list_blocks` has found the list unmapped, and filled it with blocks that become
        // `self.bounce` if it stays mapped.
        unsafe { self.map_and_register(access, false) }?;
        self.bounce = bounce;
        Ok(())
    }

    /// After a failure the list is unmapped.
    ///
    /// # Safety
    ///
    /// The list is unmapped, and holds the owner's pages or the bounce pages, which allow `access`.
    /// They are the owner's if `gpu`.
    unsafe fn map_and_register(&mut self, access: Access, gpu: bool) -> Result {
        // SAFETY: The caller guarantees that the list is unmapped and allows this access. Its memory
        // stays until `unload` has unmapped it.
        unsafe {
            self.mapping
                .map::<O>(&self.pd, access != Access::RemoteRead, gpu)
        }?;
        self.register(access).inspect_err(|_| {
            // SAFETY: It was mapped just above, and no work request has been made for it.
            unsafe { self.mapping.unmap::<O>(&self.pd) }
        })
    }

    fn is_unposted_sink(&self) -> bool {
        self.key == Key::Unposted
            && self.registration.access == Access::RemoteWrite
            && self.loopback.is_none()
    }

    /// Prepares RDMA reads that fill this exposed sink from `remote`. May sleep.
    pub(crate) fn read_from(
        &mut self,
        remote: Remote<impl Iterator<Item = Frag> + Clone>,
    ) -> Result {
        let (_, whole) = self
            .describe()
            .filter(|_| self.is_unposted_sink())
            .ok_or(Errno::EINVAL)?;
        let lkey = self.registration.local_key;
        self.requests
            .build(Direction::Read, once(whole), lkey, remote, whole.len)
    }

    /// Prepares RDMA writes from `source` to this exposed sink's own key, with up to `width` gather
    /// entries each, to be posted after its registration. They fill the sink if the queue pair is
    /// connected to another in the same protection domain. May sleep.
    pub(crate) fn write_from(&mut self, source: BoxedSlice<Block>, width: u32) -> Result {
        let (key, whole) = self
            .describe()
            .filter(|_| self.is_unposted_sink())
            .ok_or(Errno::EINVAL)?;
        let (mapping, source) = self.loopback.insert((Mapping::EMPTY, source));
        mapping.list_blocks(source)?;
        // SAFETY: The list is new, and its blocks stay beside it until `unload` has unmapped it.
        unsafe { mapping.map::<O>(&self.pd, false, false) }?;
        let (frags, lkey) = (once(whole), self.pd.live_dma().lkey);
        let remote = Remote { key, frags, width };
        self.requests.build(
            Direction::Write,
            mapping.segments(),
            lkey,
            remote,
            whole.len,
        )
    }

    /// The rkey and address range with which a peer accesses the exposed pages.
    #[inline(always)]
    pub(crate) fn describe(&self) -> Option<(RemoteKey, Frag)> {
        let exposed = self.key != Key::Idle && self.registration.access != Access::Local;
        let (addr, len) = (
            self.registration.address,
            self.owner.as_ref()?.pages().len(),
        );
        exposed.then_some((RemoteKey(self.registration.key()), Frag { addr, len }))
    }

    /// Whether a peer may be able to access the pages.
    pub(crate) fn is_live(&self) -> bool {
        self.key == Key::Live
    }

    fn key_died(&mut self) {
        self.key = Key::Idle;
        self.requests.clear();
    }

    /// Marks the key as dead, if `invalidation` is for this key in this protection domain.
    pub(crate) fn note_invalidation(&mut self, invalidation: RemoteInvalidation) {
        let ours = (self.pd.raw() as usize, self.registration.key());
        if self.is_live() && (invalidation.pd, invalidation.key) == ours {
            self.key_died();
        }
    }

    /// Makes a live key unusable by destroying its region. Returns whether no peer can now access
    /// the pages. After a failure it may be called again, and will succeed once the protection
    /// domain is sealed and its queue pairs have stopped. May sleep.
    pub(crate) fn revoke_key(&mut self) -> bool {
        if let (Key::Live, Some(region)) = (self.key, &mut self.region) {
            // After an error the region's state is unknown, so it is destroyed, not invalidated.
            // SAFETY: A running queue owns a `Bulk` for as long as it holds a request for it, so
            // `&mut self` shows that none does.
            if unsafe { region.destroy() } || self.pd.pairs.is_drained() {
                self.region = None;
                self.key_died();
            }
        }
        !self.is_live()
    }

    pub(crate) fn owner(&self) -> Option<&O> {
        self.owner.as_ref()
    }

    /// Replaces a region whose registration was posted to a queue pair that has stopped, and may or
    /// may not have been carried out, and prepares the same registration under a new key. `region`
    /// is told whether the new one must support gaps. May sleep.
    pub(crate) fn renew_key(
        &mut self,
        region: impl FnOnce(bool) -> Result<Node<Region>>,
    ) -> Result {
        let old = self
            .region
            .as_mut()
            .filter(|_| self.mapping.is_mapped())
            .ok_or(Errno::EINVAL)?;
        let new = region(old.takes_gaps())?;
        // SAFETY: A running queue owns a `Bulk` for as long as it holds a request for it, so
        // `&mut self` shows that none does.
        if !unsafe { old.destroy() } {
            return Err(Errno::EIO);
        }
        (self.key, self.region) = (Key::Idle, Some(new));
        self.register(self.registration.access)
            .inspect_err(|_| self.requests.clear())
    }

    /// Makes its writes or reads unposted again, after their queue pair has stopped. `region` is as
    /// for [`Bulk::renew_key`]. May sleep.
    pub(crate) fn rewind(&mut self, region: impl FnOnce(bool) -> Result<Node<Region>>) -> Result {
        let is_in_doubt = self.key == Key::Registering;
        if is_in_doubt {
            self.renew_key(region)?;
        }
        self.requests
            .rewind(is_in_doubt.then_some(self.registration.local_key));
        Ok(())
    }

    /// Unmaps the pages, and copies the first `filled` bytes from any bounce pages. Moves the owner
    /// to `to`, and returns the result of that copy and any region that can be reused. May sleep.
    ///
    /// If the key is live and cannot be revoked, leaks the owner instead.
    pub(crate) fn unload(
        &mut self,
        filled: u32,
        to: &mut Option<O>,
    ) -> (Result, Option<Node<Region>>) {
        if self.is_live() && !self.revoke_key() {
            self.leak();
        }
        // SAFETY: It was mapped for `O` and `pd`. No queue owns this `Bulk`, and either no key is live
        // or `leak` has left nothing to unmap, so the device has finished.
        unsafe { self.mapping.unmap::<O>(&self.pd) };
        let copied = match self.bounce.is_empty() && self.loopback.is_none() {
            true => Ok(()),
            false => self.free_blocks(filled),
        };
        // A region whose registration never completed is in an unknown state.
        let region = self.region.take().filter(|_| self.key != Key::Registering);
        self.key_died();
        *to = self.owner.take();
        (copied, region)
    }

    /// Frees any loopback source, and empties and frees any bounce pages. Only for [`Bulk::unload`].
    #[cold]
    fn free_blocks(&mut self, filled: u32) -> Result {
        if let Some((mut mapping, _source)) = self.loopback.take() {
            // SAFETY: `write_from` mapped it for `O` and `pd`, and no queue owns this `Bulk`.
            unsafe { mapping.unmap::<O>(&self.pd) };
        }
        let bounce = replace(&mut self.bounce, BoxedSlice::empty());
        let Some(owner) = self.owner.as_ref().filter(|_| !bounce.is_empty()) else {
            return Ok(());
        };
        let pages = owner.pages().first(filled).ok_or(Errno::EMSGSIZE)?;
        pages.write(bounce.iter().map(Block::bytes))
    }

    /// Leaks the pages, their mapping and the region, which the adapter may still be using.
    #[cold]
    pub(super) fn leak(&mut self) {
        self.region
            .take()
            .into_iter()
            .for_each(|mut region| region.leak());
        self.mapping.forget(&self.pd);
        self.loopback
            .iter_mut()
            .for_each(|(mapping, _)| mapping.forget(&self.pd));
        let bounce = replace(&mut self.bounce, BoxedSlice::empty());
        core::mem::forget((self.owner.take(), self.loopback.take(), bounce));
        self.key_died();
    }

    pub(super) fn pd(&self) -> &Arc<Pd> {
        &self.pd
    }

    /// The number of work requests still to be posted for the registration, including any from
    /// [`Bulk::write_from`].
    #[inline(always)]
    pub(super) fn preamble(&self) -> u32 {
        if self.key != Key::Unposted {
            return 0;
        }
        let writes = self
            .loopback
            .as_ref()
            .map_or(0, |_| self.requests.remaining());
        self.registration.requests().saturating_add(writes)
    }

    /// Passes those work requests to `link`. They stay valid while the `Bulk` does not move.
    pub(super) fn take_preamble(&mut self, mut link: impl FnMut(*mut c::ib_send_wr)) {
        let (Key::Unposted, Some(region)) = (self.key, &mut self.region) else {
            return;
        };
        self.key = match self.registration.access {
            Access::Local => Key::Registering,
            _ => Key::Live,
        };
        self.registration.take_requests(region, &mut link);
        if self.loopback.is_some() {
            self.requests.take(u32::MAX, link);
        }
    }

    /// The number of RDMA writes or reads that remain to be posted after the preamble.
    pub(super) fn remaining(&self) -> u32 {
        self.loopback
            .as_ref()
            .map_or(self.requests.remaining(), |_| 0)
    }

    /// Passes the next `count` of those to `link`, and says which they are.
    pub(super) fn take_requests(
        &mut self,
        count: u32,
        link: impl FnMut(*mut c::ib_send_wr),
    ) -> Direction {
        self.requests.take(count, link);
        self.requests.direction
    }

    /// The work request that invalidates a live key. It is valid while the `Bulk` does not move.
    pub(super) fn invalidation(&mut self) -> *mut c::ib_send_wr {
        self.registration.invalidation()
    }

    /// Records that all the work requests that were posted for it have completed, and whether the
    /// last `invalidated` its key.
    pub(super) fn completed(&mut self, invalidated: bool) {
        if invalidated {
            self.key_died();
        } else if self.key == Key::Registering {
            self.key = Key::Idle;
        }
    }
}

impl<O: PageOwner> Drop for Bulk<O> {
    #[cold]
    fn drop(&mut self) {
        let _ = self.unload(0, &mut None);
    }
}
