// SPDX-License-Identifier: GPL-2.0

//! The end of a bulk transfer that moves the data: a source that writes, or a sink that reads.
//!
//! No peer can access its pages. They are gathered with the protection domain's lkey, so gaps
//! between them cost nothing. If that would take many work requests, and so fill the send queue,
//! the pages are instead registered as one range under an lkey of their own.

use super::mapping::Mapping;
use super::region::{Access, Registration};
use super::requests::Requests;
use super::{Direction, Pd, Region, Remote};
use crate::base::errno::Errno;
use crate::base::frags::{self, Frag};
use crate::bindings as c;
use crate::os::alloc;
use crate::os::{Arc, KBox, PageOwner, Result};

/// The work requests that registered pages need: a local invalidation, a registration and one write
/// or read.
const REGISTERED_REQUESTS: usize = 3;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Key {
    Unposted,
    Posted,
    Live,
}

/// # Invariants
///
/// `requests` access only memory that is within `mapping`.
struct Plan<O: PageOwner> {
    requests: Requests,
    registration: Option<Registration>,
    /// The registration's region, or one that was taken for a registration that failed.
    region: Option<Region>,
    mapping: Mapping<O>,
}

/// An owner's pages, and the requests that carry data between them and a peer. Dropping it may
/// sleep.
pub(crate) struct Initiator<O: PageOwner> {
    /// Dropped before the pages that it maps.
    plan: Plan<O>,
    key: Key,
    owner: O,
}

// SAFETY: The pointers in the work requests point into the plan, which moves with them.
unsafe impl<O: PageOwner> Send for Initiator<O> {}

impl<O: PageOwner> Plan<O> {
    /// # Safety
    ///
    /// `owner` outlives the plan.
    unsafe fn new(
        pd: &Arc<Pd>,
        owner: &O,
        len: u32,
        direction: Direction,
        remote: Remote<impl Iterator<Item = Frag> + Clone>,
        spare: impl FnOnce() -> Option<Region>,
    ) -> Result<Self> {
        let pages = owner.pages().first(len).ok_or(Errno::EMSGSIZE)?;
        // SAFETY: The caller guarantees that `owner` outlives the plan, and so the mapping. A send
        // queue owns the initiator while the device uses it.
        let mut mapping = unsafe { Mapping::of_pages(pd, pages, direction == Direction::Read) }?;
        let few_runs = REGISTERED_REQUESTS.saturating_mul(remote.width as usize);
        // A registration costs a software adapter more than it saves.
        let scattered = !pd.device().attrs.is_software()
            && frags::join(mapping.segments()).nth(few_runs).is_some()
            && !pages.has_gaps();
        let mut region = scattered.then(spare).flatten();
        let registration = region
            .as_mut()
            .and_then(|region| region.map(&mut mapping, Access::Local).ok());
        let requests = match &registration {
            Some(registration) => {
                let addr = registration.address;
                let whole = core::iter::once(Frag { addr, len });
                Requests::new(direction, whole, registration.key(), remote, len)
            }
            None => Requests::new(direction, mapping.segments(), pd.local_key(), remote, len),
        }?;
        Ok(Self {
            requests,
            registration,
            region,
            mapping,
        })
    }
}

impl<O: PageOwner> Initiator<O> {
    /// Maps the first `len` of the owner's bytes to be written to `remote`, or read from it.
    /// `spare` may offer a region. May sleep.
    pub(crate) fn new(
        pd: &Arc<Pd>,
        owner: O,
        len: u32,
        direction: Direction,
        remote: Remote<impl Iterator<Item = Frag> + Clone>,
        spare: impl FnOnce() -> Option<Region>,
    ) -> core::result::Result<KBox<Self>, (O, Errno)> {
        let parts = alloc::box_for().and_then(|room| {
            // SAFETY: The plan is dropped first, both here and in the result.
            let plan = unsafe { Plan::new(pd, &owner, len, direction, remote, spare) }?;
            Ok((room, plan))
        });
        match parts {
            Ok((room, plan)) => Ok(KBox::write(
                room,
                Self {
                    plan,
                    key: Key::Unposted,
                    owner,
                },
            )),
            Err(errno) => Err((owner, errno)),
        }
    }

    /// Unmaps the pages, and gives back its region if that can be used again. May sleep.
    pub(crate) fn release(this: KBox<Self>) -> (O, Option<Region>) {
        let Self {
            mut plan,
            owner,
            key,
            ..
        } = KBox::into_inner(this);
        let region = plan.region.take().filter(|_| key != Key::Posted);
        drop(plan);
        (owner, region)
    }

    /// Leaks the pages, their mapping and the region, which the adapter may still be using.
    pub(super) fn leak(this: KBox<Self>) {
        let Self { plan, owner, .. } = KBox::into_inner(this);
        plan.region.into_iter().for_each(Region::leak);
        plan.mapping.leak();
        core::mem::forget(owner);
    }

    /// The number of registration work requests that must be posted before the next writes or
    /// reads.
    pub(super) fn preamble(&self) -> u32 {
        let unposted = self
            .plan
            .registration
            .as_ref()
            .filter(|_| self.key == Key::Unposted);
        unposted.map_or(0, Registration::requests)
    }

    /// Passes those registration requests to `link`. They stay valid while the initiator does not
    /// move.
    pub(super) fn take_preamble(&mut self, link: impl FnMut(*mut c::ib_send_wr)) {
        if let (Key::Unposted, Some(registration), Some(region)) =
            (self.key, &mut self.plan.registration, &mut self.plan.region)
        {
            self.key = Key::Posted;
            registration.take_requests(region, link);
        }
    }

    /// Records that all the work requests that were posted for it have completed.
    pub(super) fn completed(&mut self) {
        if self.key == Key::Posted {
            self.key = Key::Live;
        }
    }

    pub(super) fn pd(&self) -> &Arc<Pd> {
        &self.plan.mapping.pd
    }

    pub(super) fn requests(&mut self) -> &mut Requests {
        &mut self.plan.requests
    }
}
