// SPDX-License-Identifier: GPL-2.0

//! Deferred destruction of objects that an adapter refuses to destroy, as one does while it is
//! being reset.
//!
//! A refused object is kept, with the context that its handlers use, and is tried again later.

use super::{Device, Resources};
use crate::bindings as c;
use crate::os::{self, new_spinlock, pin_data, pin_init};
use crate::os::{Arc, Fifo, Gauge, Node, PinInit, Queue, SpinLock};
use core::ptr::NonNull;

pub(super) enum Object {
    /// A queue pair, with the context of its event handler.
    Qp {
        raw: NonNull<c::ib_qp>,
        _context: Arc<dyn Send + Sync>,
    },
    /// A completion queue, with the context of its handlers.
    Cq {
        raw: NonNull<c::ib_cq>,
        _context: Arc<dyn Send + Sync>,
    },
    Srq {
        raw: NonNull<c::ib_srq>,
        _context: Arc<dyn Send + Sync>,
    },
    Region(NonNull<c::ib_mr>),
}

impl Object {
    fn gauge<'a>(&self, resources: &'a Resources) -> &'a Gauge {
        match self {
            Self::Qp { .. } => &resources.queue_pairs,
            Self::Cq { .. } => &resources.completion_queues,
            Self::Srq { .. } => &resources.shared_receive_queues,
            Self::Region(_) => &resources.regions,
        }
    }
}

/// An object that awaits destruction. Dropping this leaks the object if it still exists, and its
/// [`super::Pd`] then keeps the module loaded.
///
/// # Invariants
///
/// We own `object`, which is on `device` and is counted there.
struct PendingObject {
    object: Option<Object>,
    device: Arc<Device>,
}

// SAFETY: Verbs may be called from any thread.
unsafe impl Send for PendingObject {}

impl PendingObject {
    /// Tries to destroy the object. Returns whether it is gone.
    ///
    /// # Safety
    ///
    /// The adapter is open.
    unsafe fn destroy(&mut self) -> bool {
        let Some(object) = &self.object else {
            return true;
        };
        // SAFETY: We own the object, and the caller guarantees that its adapter is open. The core
        // refuses a queue that is still in use, and a failure leaves the object ours.
        let status = unsafe {
            match object {
                Object::Qp { raw, .. } => c::o2ib_ib_destroy_qp(raw.as_ptr()),
                Object::Cq { raw, .. } => c::o2ib_ib_destroy_cq(raw.as_ptr()),
                Object::Srq { raw, .. } => c::o2ib_ib_destroy_srq(raw.as_ptr()),
                Object::Region(raw) => c::o2ib_ib_dereg_mr(raw.as_ptr()),
            }
        };
        if status == 0 {
            object.gauge(&self.device.resources).sub(1);
            self.object = None;
        }
        status == 0
    }
}

impl Drop for PendingObject {
    fn drop(&mut self) {
        let Some(object) = self.object.take() else {
            return;
        };
        object.gauge(&self.device.resources).sub(1);
        core::mem::forget(object);
    }
}

/// The objects of one protection domain that await another try, oldest first.
#[pin_data]
pub(super) struct DeferredDestroy {
    #[pin]
    refused: SpinLock<Queue<PendingObject>>,
    /// The count of refused objects that were leaked because there was no memory to list them.
    forgotten: Gauge,
}

impl DeferredDestroy {
    pub(super) fn new() -> impl PinInit<Self> {
        pin_init!(Self {
            refused <- new_spinlock!(Queue::default(), "ko2iblnd::quarantine"),
            forgotten: Gauge::new(),
        })
    }

    /// Destroys `object`, now or at a later [`Self::retry`]. Sleeps.
    ///
    /// # Safety
    ///
    /// The caller gives up the object, which is on `device`. That is open, now and at every retry.
    pub(super) unsafe fn destroy(&self, device: &Arc<Device>, object: Object) {
        let mut pending = PendingObject {
            object: Some(object),
            device: device.clone(),
        };
        // SAFETY: The caller guarantees that `device` is open.
        if unsafe { pending.destroy() } {
            return;
        }
        match Node::with(|| pending) {
            Ok(node) => self.refused.lock().push(node),
            Err(_) => self.forgotten.add(1),
        }
    }

    /// Tries again to destroy each object. Sleeps.
    pub(super) fn retry(&self) {
        let mut refused = core::mem::take(&mut *self.refused.lock());
        for mut pending in refused.drain() {
            // SAFETY: Whoever passed the object to `destroy` guaranteed that its adapter is open at
            // every retry.
            if !unsafe { pending.destroy() } {
                self.refused.lock().push(pending);
            }
            os::cond_resched();
        }
    }

    /// Whether a queue pair, CQ or SRQ is still undestroyed. If `regions`, memory regions count
    /// too.
    pub(super) fn holds(&self, regions: bool) -> bool {
        let counts =
            |pending: &PendingObject| regions || !matches!(pending.object, Some(Object::Region(_)));
        self.forgotten.get() > 0 || self.refused.lock().iter().any(counts)
    }
}
