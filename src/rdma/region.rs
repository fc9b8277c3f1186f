// SPDX-License-Identifier: GPL-2.0

//! Fast-registration memory regions, and the work requests that register and invalidate their keys.

use super::deferred::Object;
use super::mapping::Mapping;
use super::{Pd, Plain};
use crate::base::errno::Errno;
use crate::base::frags;
use crate::bindings as c;
use crate::os::{check_ptr, fault, Arc, Node, Result, PAGE_SIZE};
use core::mem::ManuallyDrop;
use core::ptr::{self, NonNull};

/// Who may use a key, and for what.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Access {
    Local,
    RemoteWrite,
    RemoteRead,
}

/// A memory region. No peer can use its key unless it is part of a [`super::Bulk`]. Dropping it
/// sleeps.
///
/// # Invariants
///
/// We own `raw`, which is in `pd`, until `destroy` takes it.
pub(crate) struct Region {
    raw: Option<NonNull<c::ib_mr>>,
    gaps: bool,
    /// The key of the last registration that was posted. A registration that is never posted uses
    /// up a key without changing this.
    last_key: u32,
    /// `last_key` was for local access and is still valid, so it must be invalidated before the
    /// next registration.
    needs_invalidation: bool,
    pub(super) pd: Arc<Pd>,
}

// SAFETY: Verbs may be called from any thread.
unsafe impl Send for Region {}

impl Region {
    /// Allocates a region that can cover `len` bytes. With `gaps` it is of type
    /// `IB_MR_TYPE_SG_GAPS`, if the adapter supports that. May sleep.
    pub(crate) fn new(pd: &Arc<Pd>, len: u32, gaps: bool) -> Result<Node<Self>> {
        let attrs = &pd.device().attrs;
        let gaps = gaps && attrs.gaps;
        let kind = if gaps {
            c::IB_MR_TYPE_SG_GAPS
        } else {
            c::IB_MR_TYPE_MEM_REG
        };
        let pages = frags::pages_spanned(len, PAGE_SIZE as u32).min(attrs.max_region_pages);
        fault::point()?;
        // SAFETY: The domain is live.
        let raw = check_ptr(unsafe { c::ib_alloc_mr(pd.raw(), kind, pages) })?;
        pd.device().resources.regions.add(1);
        let this = Self {
            raw: Some(raw),
            gaps,
            // SAFETY: We own the region.
            last_key: unsafe { raw.as_ref() }.rkey,
            needs_invalidation: false,
            pd: pd.clone(),
        };
        Node::with(|| this)
    }

    pub(crate) fn takes_gaps(&self) -> bool {
        self.gaps
    }

    /// Maps `mapping` into the region under a new key, and makes `registration` register that.
    /// `EMSGSIZE` means that the mapping has gaps.
    ///
    /// # Safety
    ///
    /// `mapping` is mapped for `pd`, and no posted request names the region.
    pub(super) unsafe fn map(
        &mut self,
        pd: &Arc<Pd>,
        mapping: &mut Mapping,
        access: Access,
        registration: &mut Registration,
    ) -> Result {
        let raw = self.raw.filter(|_| Arc::ptr_eq(&self.pd, pd));
        let raw = raw.ok_or(Errno::EINVAL)?.as_ptr();
        let entries = mapping.entries();
        let count = entries.len() as i32;
        fault::point()?;
        // SAFETY: We own the region, which is in `pd`. The caller guarantees that no request uses it,
        // and that the entries are mapped for that domain's adapter.
        let taken = unsafe {
            c::ib_map_mr_sg(
                raw,
                entries.as_mut_ptr(),
                count,
                ptr::null_mut(),
                PAGE_SIZE as u32,
            )
        };
        if taken != count {
            return Err(Errno::EMSGSIZE);
        }
        // SAFETY: We own the region.
        let (local_key, remote_key, address) = unsafe {
            c::o2ib_ib_next_fast_reg_key(raw);
            ((*raw).lkey, (*raw).rkey, (*raw).iova)
        };
        let request = &mut registration.request;
        request.wr.opcode = c::IB_WR_REG_MR;
        request.mr = raw;
        let (key, rights) = match access {
            Access::Local => (local_key, c::IB_ACCESS_LOCAL_WRITE),
            Access::RemoteWrite => (
                remote_key,
                c::IB_ACCESS_LOCAL_WRITE | c::IB_ACCESS_REMOTE_WRITE,
            ),
            Access::RemoteRead => (remote_key, c::IB_ACCESS_REMOTE_READ),
        };
        (request.key, request.access) = (key, rights as i32);
        // When soft-RoCE retransmits, it repeats every later work request, and a repeated
        // registration fails the queue pair. It holds back an invalidation, and so the registration
        // behind it, until all earlier requests have been acknowledged.
        registration.invalidates_first =
            self.needs_invalidation || pd.device().attrs.is_soft_roce();
        (
            registration.access,
            registration.local_key,
            registration.address,
        ) = (access, local_key, address);
        Ok(())
    }

    /// Deregisters the region. Returns `false` if the adapter refuses, and may then be called
    /// again.
    ///
    /// # Safety
    ///
    /// No running queue holds a request that names it.
    pub(super) unsafe fn destroy(&mut self) -> bool {
        // SAFETY: We own the region, and the caller guarantees that no running queue holds a
        // request for it. A failure leaves it ours.
        let gone = |raw: NonNull<c::ib_mr>| unsafe { c::o2ib_ib_dereg_mr(raw.as_ptr()) == 0 };
        if self.raw.is_some_and(gone) {
            self.raw = None;
            self.pd.device().resources.regions.sub(1);
        }
        self.raw.is_none()
    }

    /// Leaks the region, because a queue pair that cannot be stopped may still use it.
    pub(super) fn leak(&mut self) {
        let leaked = self.raw.take().is_some();
        self.pd.device().resources.regions.sub(leaked.into());
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        if let Some(raw) = self.raw {
            // SAFETY: We own the region. No running queue has a request for it, since that queue
            // would own whatever holds the region.
            unsafe { self.pd.destroy(Object::Region(raw)) };
        }
    }
}

/// The work requests that register and invalidate one key of a region. Pointers to them are valid
/// while this does not move.
pub(super) struct Registration {
    request: c::ib_reg_wr,
    invalidation: c::ib_send_wr,
    invalidates_first: bool,
    pub(super) access: Access,
    pub(super) local_key: u32,
    /// The address at which the mapping begins, for accesses with this key.
    pub(super) address: u64,
}

impl Registration {
    /// One that is not to be posted before [`Region::map`] has filled it.
    pub(super) fn new() -> Self {
        Self {
            request: Plain::zero(),
            invalidation: Plain::zero(),
            invalidates_first: false,
            access: Access::Local,
            local_key: 0,
            address: 0,
        }
    }

    pub(super) fn key(&self) -> u32 {
        self.request.key
    }

    /// How many requests [`Self::take_requests`] gives.
    pub(super) fn requests(&self) -> u32 {
        if self.invalidates_first {
            2
        } else {
            1
        }
    }

    /// Passes `link` the work requests that register the key. `region` must be the one that made
    /// this registration.
    pub(super) fn take_requests(
        &mut self,
        region: &mut Region,
        mut link: impl FnMut(*mut c::ib_send_wr),
    ) {
        let last_key = core::mem::replace(&mut region.last_key, self.key());
        region.needs_invalidation = self.access == Access::Local;
        if self.invalidates_first {
            link(self.invalidate(last_key));
        }
        link(ptr::from_mut(&mut self.request).cast());
    }

    /// The work request that invalidates the key. The registration must have been posted already.
    pub(super) fn invalidation(&mut self) -> *mut c::ib_send_wr {
        self.invalidate(self.key())
    }

    fn invalidate(&mut self, key: u32) -> *mut c::ib_send_wr {
        self.invalidation.opcode = c::IB_WR_LOCAL_INV;
        self.invalidation.ex.invalidate_rkey = ManuallyDrop::new(key);
        &mut self.invalidation
    }
}
