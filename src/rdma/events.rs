// SPDX-License-Identifier: GPL-2.0

//! A queue pair's owner, and the events that the adapter raises for it.

use super::Handler;
use crate::base::adapter::AdapterDriver;
use crate::base::closable_count::ClosableCount;
use crate::bindings::{self as c, ffi::c_void};
use crate::os::{alloc, pin_data, pin_init, Arc, PageOwner, Result, WaitQueue};
use core::ptr::NonNull;
use core::sync::atomic::{AtomicBool, Ordering};

/// The connection that a queue pair belongs to. Its methods are called in any context.
pub(crate) trait Owner: Handler {
    /// Identifies an operation in its completion.
    type Tag: Send;
    type Pages: PageOwner;
    /// State that is stored in each receive buffer.
    type RxContext: Default + Send;

    /// The queue pair has a completion or an event for [`super::Qp::poll`]. This must not call the
    /// queue pair.
    fn completion(&self);

    /// The queue pair has failed with this `enum ib_event_type`.
    fn broken(&self, event: u32);

    /// Whether [`super::Cq::dispatch`] should report a message that begins with `bytes` as urgent.
    fn is_urgent(bytes: &[u8]) -> bool;
}

/// The `qp_context` that the queue pair's event handler is given. It outlives the owner if the
/// adapter refuses to destroy the queue pair.
///
/// # Invariants
///
/// `owner` is valid from a successful `calls.enter()` until the matching `calls.leave()`.
#[pin_data]
pub(super) struct QpContext<H: Owner> {
    owner: NonNull<H>,
    driver: AdapterDriver,
    calls: ClosableCount,
    /// The last-WQE event has come: the queue pair is in the error state, and will take no more
    /// from its shared receive queue.
    last_wqe: AtomicBool,
    /// The adapter has reported an SRQ error to this queue pair's handler, instead of to the SRQ's.
    pub(super) srq_failed: AtomicBool,
    /// Woken by the last-WQE event, and when the last call to the owner ends after
    /// [`QpContext::close`].
    #[pin]
    pub(super) changed: WaitQueue,
}

// SAFETY: `owner` is used only as a shared reference to an `H`, which is `Sync`.
unsafe impl<H: Owner> Send for QpContext<H> {}
// SAFETY: `owner` is used only as a shared reference to an `H`, which is `Sync`, and so are the
// other fields.
unsafe impl<H: Owner> Sync for QpContext<H> {}

impl<H: Owner> QpContext<H> {
    /// May sleep.
    ///
    /// # Safety
    ///
    /// If [`event`] is ever given the result, `owner` lives until [`QpContext::close`] has
    /// returned.
    pub(super) unsafe fn new(owner: &H, driver: AdapterDriver) -> Result<Arc<Self>> {
        alloc::shared(pin_init!(Self {
            owner: NonNull::from(owner),
            driver,
            calls: ClosableCount::default(),
            last_wqe: AtomicBool::new(false),
            srq_failed: AtomicBool::new(false),
            changed <- WaitQueue::new(),
        }))
    }

    pub(super) fn has_last_wqe(&self) -> bool {
        self.last_wqe.load(Ordering::SeqCst)
    }

    fn call(&self, work: impl FnOnce(&H)) {
        if self.calls.enter() {
            // SAFETY: We have entered `calls`, so `close` cannot return, and the owner lives until
            // it has.
            work(unsafe { self.owner.as_ref() });
            if self.calls.leave() {
                self.changed.wake();
            }
        }
    }

    /// Waits for running calls, and ignores later ones.
    pub(super) fn close(&self) {
        self.calls.close();
        let drained = || self.calls.is_drained();
        while !drained() {
            self.changed.wait(None, drained);
        }
    }
}

/// # Safety
///
/// `event` is valid, and `context` points to a live [`QpContext`].
pub(super) unsafe extern "C" fn event<H: Owner>(event: *mut c::ib_event, context: *mut c_void) {
    // SAFETY: The core passes a valid event, and the `QpContext` that the queue pair was created
    // with, which is kept until the queue pair has been destroyed.
    let (qp_context, event) = unsafe { (&*context.cast::<QpContext<H>>(), (*event).event) };
    qp_context.call(|owner| match event {
        // The owner must call `rdma_notify`, which it does from a thread.
        c::IB_EVENT_COMM_EST => owner.completion(),
        c::IB_EVENT_QP_LAST_WQE_REACHED => {
            qp_context.last_wqe.store(true, Ordering::SeqCst);
            qp_context.changed.wake();
            // If the queue pair has no work request to flush, no completion will show that it has
            // failed.
            owner.completion();
        }
        c::IB_EVENT_QP_ACCESS_ERR if qp_context.driver.reports_timeouts_as_access_errors() => {
            owner.broken(c::IB_EVENT_QP_FATAL)
        }
        c::IB_EVENT_QP_FATAL | c::IB_EVENT_QP_REQ_ERR | c::IB_EVENT_QP_ACCESS_ERR => {
            owner.broken(event)
        }
        c::IB_EVENT_SRQ_ERR => {
            qp_context.srq_failed.store(true, Ordering::SeqCst);
            owner.broken(event)
        }
        _ => {}
    });
}
