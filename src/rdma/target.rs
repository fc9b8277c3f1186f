// SPDX-License-Identifier: GPL-2.0

//! The end of a bulk transfer that the peer accesses: pages that it may write, or else read, while
//! their key is live.
//!
//! On iWARP the sink of an RDMA read needs an rkey, so there a sink that reads is a target too.

use super::mapping::Mapping;
use super::region::Registration;
use super::requests::Requests;
use super::{Access, Buffer, Direction, Pd, Region, Remote, ToDevice};
use crate::base::errno::Errno;
use crate::base::frags::{Frag, RemoteKey};
use crate::bindings as c;
use crate::os::alloc::{self, Block, BoxedSlice, NumaNode};
use crate::os::{reclaim, Arc, KBox, PageOwner, Result, PAGE_SIZE};

/// Proof, from a receive completion, that the peer's SEND with invalidate has invalidated a key.
pub(crate) struct RemoteInvalidation {
    pub(super) key: u32,
    /// The address of the protection domain, only ever compared.
    pub(super) pd: usize,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Key {
    Unposted,
    Live,
    Dead,
}

/// The memory that a key exposes. The mapping is declared first, so that it is unmapped before the
/// bounce pages are freed.
struct Exposed<O: PageOwner> {
    mapping: Mapping<O>,
    /// Bounce pages, used instead of pages with gaps between them, which most adapters cannot
    /// register.
    bounce: BoxedSlice<Block<PAGE_SIZE>>,
}

/// An owner's pages and their region. Dropping it may sleep.
///
/// # Invariants
///
/// Unless `key` is `Live`, no peer can access the pages. `parts` is `None` only once the target has
/// been released or leaked, and its region is `None` once it cannot be reused.
pub(crate) struct Target<O: PageOwner> {
    parts: Option<(Option<Region>, Exposed<O>, O)>,
    pub(super) key: Key,
    pub(super) registration: Registration,
    /// The RDMA reads of an iWARP sink. They access only memory under this target's key.
    pub(super) reads: Requests,
    /// RDMA writes to this target's own key, posted after the registration, and their source
    /// buffer.
    loopback: Option<(Requests, Buffer<ToDevice>)>,
    len: u32,
}

// SAFETY: The requests point only to the region, to their gather lists and to each other, all of
// which move with it.
unsafe impl<O: PageOwner> Send for Target<O> {}

impl<O: PageOwner> Exposed<O> {
    /// # Safety
    ///
    /// `owner` outlives the result, which is not dropped while the key is live.
    unsafe fn new(
        region: &mut Region,
        owner: &O,
        access: Access,
        has_gaps: bool,
    ) -> Result<(Self, Registration)> {
        let (pd, pages) = (region.pd.clone(), owner.pages());
        let is_sink = access != Access::RemoteRead;
        if region.takes_gaps() || !has_gaps {
            // SAFETY: The caller guarantees that `owner` outlives the mapping, and that the mapping
            // is not dropped while the key is live.
            let mut mapping = unsafe { Mapping::of_pages(&pd, pages, is_sink) }?;
            match region.map(&mut mapping, access) {
                Ok(_) if owner.inject_short_map() => return Err(Errno::EINVAL),
                Ok(request) => {
                    return Ok((
                        Self {
                            mapping,
                            bounce: BoxedSlice::empty(),
                        },
                        request,
                    ))
                }
                // The DMA layer's own bounce buffers can create gaps too.
                Err(Errno::EMSGSIZE) => {}
                Err(errno) => return Err(errno),
            }
        }
        if pages.is_gpu() || !is_sink {
            return Err(Errno::EMSGSIZE);
        }
        let len = pages.len() as usize;
        // The bounce pages are too many to take from the kernel's reserves, so wait for memory
        // before each.
        let block = || reclaim::unless_exhausted(|| Block::new(NumaNode::ANY));
        let bounce = BoxedSlice::try_new(len.div_ceil(PAGE_SIZE), block)?;
        // SAFETY: The mapping is dropped before the blocks, both here and in the result.
        let mut mapping = unsafe { Mapping::of_blocks(&pd, &bounce) }?;
        let request = region.map(&mut mapping, access)?;
        Ok((Self { mapping, bounce }, request))
    }
}

impl<O: PageOwner> Target<O> {
    /// Prepares all of the owner's pages for registration. If they have gaps that the region cannot
    /// cover, bounce pages are used, which works only for a sink. May sleep.
    pub(crate) fn new(
        mut region: Region,
        owner: O,
        access: Access,
        has_gaps: bool,
    ) -> core::result::Result<KBox<Self>, (Region, O, Errno)> {
        let made = alloc::box_for().and_then(|room| {
            // SAFETY: The target drops its fields in order, after `revoke_key`.
            let exposed = unsafe { Exposed::new(&mut region, &owner, access, has_gaps) }?;
            Ok((room, exposed))
        });
        let (room, (exposed, registration)) = match made {
            Ok(made) => made,
            Err(errno) => return Err((region, owner, errno)),
        };
        let len = owner.pages().len();
        Ok(KBox::write(
            room,
            Self {
                parts: Some((Some(region), exposed, owner)),
                key: Key::Unposted,
                registration,
                reads: Requests::NONE,
                loopback: None,
                len,
            },
        ))
    }

    /// Prepares RDMA reads that fill this sink from `remote`. May sleep.
    pub(crate) fn read_from(
        &mut self,
        remote: Remote<impl Iterator<Item = Frag> + Clone>,
    ) -> Result {
        if self.key != Key::Unposted {
            return Err(Errno::EINVAL);
        }
        let (whole, lkey) = (
            core::iter::once(self.describe().1),
            self.registration.local_key,
        );
        self.reads = Requests::new(Direction::Read, whole, lkey, remote, self.len)?;
        Ok(())
    }

    /// Prepares RDMA writes of `payload` to this sink's own key, with up to `width` gather entries
    /// each, to be posted after its registration. They fill the sink if the queue pair is connected
    /// to another in the same protection domain. May sleep.
    pub(crate) fn write_from(&mut self, payload: Buffer<ToDevice>, width: u32) -> Result {
        let unposted = self.pd().filter(|_| self.key == Key::Unposted);
        let (pd, (key, whole)) = (unposted.ok_or(Errno::EINVAL)?, self.describe());
        let runs = {
            let count = payload.more().count().saturating_add(1);
            let mut runs = payload.runs(pd);
            // The buffer belongs to another protection domain if the address has moved to another
            // adapter since it was filled.
            BoxedSlice::try_new(count, move || runs.next().flatten().ok_or(Errno::ENODEV))?
        };
        let frags = core::iter::once(whole);
        let remote = Remote { key, frags, width };
        let writes = Requests::new(
            Direction::Write,
            runs.iter().copied(),
            pd.local_key(),
            remote,
            self.len,
        )?;
        self.loopback = Some((writes, payload));
        Ok(())
    }

    /// The rkey and address range with which a peer accesses the pages.
    pub(crate) fn describe(&self) -> (RemoteKey, Frag) {
        let range = Frag {
            addr: self.registration.address,
            len: self.len,
        };
        (RemoteKey(self.registration.key()), range)
    }

    /// Marks the key as dead, if `invalidation` is for this key in this protection domain.
    pub(crate) fn note_invalidation(&mut self, invalidation: RemoteInvalidation) {
        let ours = self
            .pd()
            .is_some_and(|pd| pd.raw() as usize == invalidation.pd);
        if ours && invalidation.key == self.registration.key() && self.key == Key::Live {
            self.key = Key::Dead;
        }
    }

    pub(crate) fn is_live(&self) -> bool {
        self.key == Key::Live
    }

    /// Unmaps the pages, and copies the first `filled` bytes from any bounce pages. Returns the
    /// owner, the result of that copy, and the region if it can be reused. May sleep.
    ///
    /// Returns `None`, and leaks the pages, if the key is live and cannot be revoked.
    pub(crate) fn release(
        mut this: KBox<Self>,
        filled: u32,
    ) -> Option<(O, Result, Option<Region>)> {
        if !this.revoke_key() {
            this.leak();
        }
        let (region, Exposed { mapping, bounce }, owner) = this.parts.take()?;
        drop(mapping);
        let mut at = 0usize;
        let copied = bounce.iter().try_for_each(|block| {
            let len = (filled as usize).saturating_sub(at);
            // SAFETY: The block is unmapped, so ours alone.
            let bytes = unsafe { &*block.as_ptr() };
            let from = at;
            at = at.saturating_add(PAGE_SIZE);
            owner.pages().write(from, bytes.get(..len).unwrap_or(bytes))
        });
        Some((owner, copied, region))
    }

    /// Makes a live key unusable by destroying its region. Returns whether no peer can now access
    /// the pages. After a failure it may be called again, and will succeed once the protection
    /// domain is sealed and its queue pairs have stopped. May sleep.
    pub(crate) fn revoke_key(&mut self) -> bool {
        if let (Key::Live, Some((slot, ..))) = (self.key, &mut self.parts) {
            // After an error the region's state is unknown, so it is destroyed, not invalidated.
            let dead = |region: &mut Region| {
                // SAFETY: A queue owns a target for as long as it holds a request for it.
                let destroyed = unsafe { region.destroy() };
                destroyed || region.pd.pairs.is_drained()
            };
            if slot.as_mut().is_some_and(dead) {
                (*slot, self.key) = (None, Key::Dead);
            }
        }
        !self.is_live()
    }

    /// Leaks the pages, their mapping and the region, which the adapter may still be using.
    pub(super) fn leak(&mut self) {
        if let Some((region, Exposed { mapping, bounce }, owner)) = self.parts.take() {
            region.into_iter().for_each(Region::leak);
            mapping.leak();
            core::mem::forget((bounce, owner));
        }
    }

    pub(super) fn pd(&self) -> Option<&Arc<Pd>> {
        let (region, ..) = self.parts.as_ref()?;
        region.as_ref().map(|region| &region.pd)
    }

    /// The number of work requests still to be posted for the registration, including any from
    /// [`Target::write_from`].
    pub(super) fn preamble(&self) -> u32 {
        let writes = self.loopback.as_ref().map_or(0, |(it, _)| it.remaining());
        match self.key {
            Key::Unposted => self.registration.requests().saturating_add(writes as u32),
            Key::Live | Key::Dead => 0,
        }
    }

    /// Passes those work requests to `link`, and marks the key as live. They stay valid while the
    /// target does not move.
    pub(super) fn take_preamble(&mut self, mut link: impl FnMut(*mut c::ib_send_wr)) {
        if let (Key::Unposted, Some((Some(region), ..))) = (self.key, &mut self.parts) {
            self.key = Key::Live;
            self.registration.take_requests(region, &mut link);
            if let Some((writes, _)) = &mut self.loopback {
                writes.take(writes.remaining(), link);
            }
        }
    }
}

impl<O: PageOwner> Drop for Target<O> {
    fn drop(&mut self) {
        if !self.revoke_key() {
            self.leak();
        }
    }
}
