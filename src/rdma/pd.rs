// SPDX-License-Identifier: GPL-2.0

//! A protection domain: the root of everything that we create on an adapter.

use super::deferred::{DeferredDestroy, Object};
use super::dma::LiveDma;
use super::{Device, DeviceRef, Dma};
use crate::base::closable_count::ClosableCount;
use crate::bindings as c;
use crate::os::{self, alloc, check_ptr, fault, Arc, KBox, Result};
use core::pin::Pin;
use core::ptr::NonNull;

/// A protection domain. Dropping it sleeps, unmaps every message buffer that still exists, and
/// releases the adapter.
///
/// # Invariants
///
/// We own `raw`, which is on the adapter `open`, as is `dma`. Whatever is made in it holds a
/// reference to this.
pub(crate) struct Pd {
    raw: NonNull<c::ib_pd>,
    pub(super) dma: Arc<Dma>,
    /// Copies of `open`'s adapter and of the domain's `local_dma_lkey`, which every message needs.
    device: *mut c::ib_device,
    lkey: u32,
    /// Counts its queue pairs that may be running. A peer can reach a region only through one of
    /// them.
    pub(super) pairs: ClosableCount,
    deferred: Pin<KBox<DeferredDestroy>>,
    pub(crate) open: DeviceRef,
}

// SAFETY: Verbs may be called from any thread.
unsafe impl Send for Pd {}
// SAFETY: The core allows concurrent use of a protection domain.
unsafe impl Sync for Pd {}

impl Pd {
    /// May sleep.
    pub(crate) fn new(open: DeviceRef) -> Result<Arc<Self>> {
        let room = alloc::arc_for()?;
        let deferred = alloc::pinned(DeferredDestroy::new())?;
        // SAFETY: `drop` revokes it before it closes the adapter, and on failure it is unused.
        let dma = unsafe { Dma::new(&open) }?;
        fault::point()?;
        // SAFETY: The adapter is open.
        let raw = check_ptr(unsafe { c::o2ib_ib_alloc_pd(open.raw()) })?;
        open.device().resources.protection_domains.add(1);
        Ok(room
            .write(Self {
                raw,
                dma,
                device: open.raw(),
                // SAFETY: We own the domain.
                lkey: unsafe { raw.as_ref() }.local_dma_lkey,
                pairs: ClosableCount::default(),
                deferred,
                open,
            })
            .into())
    }

    pub(crate) fn device(&self) -> &Device {
        self.open.device()
    }

    /// Refuses new queue pairs, so that once the present ones have stopped no peer can use any of
    /// its keys.
    pub(crate) fn seal(&self) {
        self.pairs.close();
    }

    pub(crate) fn is_sealed(&self) -> bool {
        self.pairs.is_closed()
    }

    /// Whether one of its queue pairs could not be stopped, and has been leaked.
    pub(crate) fn is_lost(&self) -> bool {
        self.dma.is_lost()
    }

    /// Destroys `object`. If the adapter refuses, keeps it for [`Pd::retry_destruction`]. Sleeps.
    ///
    /// # Safety
    ///
    /// The caller gives up the object, which was made for this domain.
    pub(super) unsafe fn destroy(&self, object: Object) {
        // SAFETY: The caller gives up the object, which is on our adapter. `self.open` keeps that
        // open for as long as `self.deferred` can retry.
        unsafe { self.deferred.destroy(self.open.device(), object) };
    }

    /// Tries again to destroy what the adapter has refused to. Sleeps.
    pub(crate) fn retry_destruction(&self) {
        self.deferred.retry();
    }

    pub(super) fn raw(&self) -> *mut c::ib_pd {
        self.raw.as_ptr()
    }

    #[inline(always)]
    pub(super) fn live_dma(&self) -> LiveDma<'_> {
        // A `Dma` is revoked only when its domain is dropped.
        LiveDma {
            dma: &self.dma,
            device: self.device,
            lkey: self.lkey,
        }
    }
}

impl Drop for Pd {
    fn drop(&mut self) {
        self.deferred.retry();
        // SAFETY: Nothing is left that could post a buffer, and unless the domain is lost every
        // queue pair has stopped.
        unsafe { self.dma.revoke() };
        // Keep the domain while an undestroyed queue points to it. If it was sealed, keep it for
        // undestroyed regions too: their keys would work again in the next domain with its number.
        let keys_matter = self.is_sealed() && !self.device().is_being_removed();
        let in_use = self.is_lost() || self.deferred.holds(keys_matter);
        // SAFETY: We own it, and nothing that is left in it will use it.
        if in_use || unsafe { c::o2ib_ib_dealloc_pd(self.raw()) } != 0 {
            // The core's record of the domain points to our module's name, and a leaked queue to
            // our handlers.
            os::pin_module();
            self.open.name(|name| {
                os::print_error(format_args!(
                    "{name} will not free all that it holds; the module must stay loaded until a reboot"
                ))
            });
        }
        self.device().resources.protection_domains.sub(1);
    }
}
