// SPDX-License-Identifier: GPL-2.0

//! A queue pair's owner, and the events that the adapter raises for it.

use super::Handler;
use crate::base::closable_count::ClosableCount;
use crate::bindings::{self as c, ffi::c_void};
use crate::os::{alloc, pin_data, pin_init, Arc, PageOwner, Result, WaitQueue};
use core::ptr::NonNull;
use core::sync::atomic::{AtomicBool, Ordering};

/// Whoever a queue pair works for. Its methods are called in any context.
pub(crate) trait Owner: Handler {
    /// Names an operation in its completion.
    type Tag: Send;
    type Pages: PageOwner;
    /// Travels with each receive buffer.
    type RxContext: Default + Send;

    /// There is something to [`super::Qp::poll`]. This must not call the queue pair.
    fn completion(&self);

    /// The queue pair is of no more use, because of this `enum ib_event_type`.
    fn broken(&self, event: u32);

    /// Whether [`super::Cq::dispatch`] should point out a message that begins so.
    fn is_urgent(bytes: &[u8]) -> bool;
}

/// What the callback is given. It outlives the owner if the adapter will not destroy a queue pair.
///
/// # Invariants
///
/// `owner` is valid while a pass from `calls` is held.
#[pin_data]
pub(super) struct QpContext<H: Owner> {
    owner: NonNull<H>,
    calls: ClosableCount,
    /// The queue pair has failed, and will take no more from its shared receive queue.
    last_wqe: AtomicBool,
    /// The adapter has told the queue pair, and not its shared receive queue, that this has failed.
    pub(super) srq_failed: AtomicBool,
    /// Woken when it goes quiet, and when the last call has ended.
    #[pin]
    pub(super) changed: WaitQueue,
}

// SAFETY: The pointer stands for a shared reference to a `Sync` type.
unsafe impl<H: Owner> Send for QpContext<H> {}
// SAFETY: Likewise.
unsafe impl<H: Owner> Sync for QpContext<H> {}

impl<H: Owner> QpContext<H> {
    /// May sleep.
    ///
    /// # Safety
    ///
    /// If [`event`] is ever given the result, `owner` lives until [`QpContext::close`] has returned.
    pub(super) unsafe fn new(owner: &H) -> Result<Arc<Self>> {
        alloc::shared(pin_init!(Self {
            owner: NonNull::from(owner),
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
            // SAFETY: By the invariant.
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
    // SAFETY: By the contract.
    let (qp_context, event) = unsafe { (&*context.cast::<QpContext<H>>(), (*event).event) };
    qp_context.call(|owner| match event {
        // The owner tells the connection manager, from a thread.
        c::IB_EVENT_COMM_EST => owner.completion(),
        c::IB_EVENT_QP_LAST_WQE_REACHED => {
            qp_context.last_wqe.store(true, Ordering::SeqCst);
            qp_context.changed.wake();
            // With no request of its own to flush, nothing else says so.
            owner.completion();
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
