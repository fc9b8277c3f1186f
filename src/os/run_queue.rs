// SPDX-License-Identifier: GPL-2.0

//! A queue of work items that a group of threads serves, and each object's place on it.

use super::{alloc, cond_resched, pin_data, pin_init};
use super::{Arc, Fifo, Foreign, IrqLock, Node, Queue, Result, Running, WaitQueue};
use crate::bindings::ffi::c_void;
use core::marker::PhantomData;
use core::ptr;
use core::sync::atomic::Ordering::{Relaxed, SeqCst};
use core::sync::atomic::{AtomicBool, AtomicPtr};

/// The entry has no item, and ignores events.
const RETIRED: *mut c_void = ptr::null_mut();
/// The item is on the run queue, or a thread is processing it.
const BUSY: *mut c_void = 1 as _;
/// As [`BUSY`], and an event has come that the thread may have missed, so the item must be queued
/// again.
const AGAIN: *mut c_void = 2 as _;

/// Holds an object's one [`RunQueue`] item while the object is idle. So the object is never queued
/// twice, and no event for it is lost.
///
/// # Invariants
///
/// `state` is [`RETIRED`], [`BUSY`] or [`AGAIN`], or else owns a `Node<T>` from `into_foreign`.
pub(crate) struct RunQueueEntry<T: Send> {
    state: AtomicPtr<c_void>,
    _item: PhantomData<fn(T) -> T>,
}

impl<T: Send> RunQueueEntry<T> {
    pub(crate) fn new() -> Self {
        Self {
            state: AtomicPtr::new(RETIRED),
            _item: PhantomData,
        }
    }

    /// The item, if `state` is one.
    ///
    /// # Safety
    ///
    /// The caller has just taken `state` out of an entry.
    unsafe fn item(state: *mut c_void) -> Option<Node<T>> {
        // SAFETY: A state above `AGAIN` owns a node, and the caller alone has taken it.
        (state > AGAIN).then(|| unsafe { Node::from_foreign(state) })
    }

    fn replace(&self, state: *mut c_void) {
        // SAFETY: The swap takes the old state out.
        drop(unsafe { Self::item(self.state.swap(state, SeqCst)) });
    }

    /// Stores the item. It usually holds a reference to the object, which then lives until
    /// [`RunQueueEntry::retire`].
    pub(crate) fn begin(&self, item: Node<T>) {
        self.replace(item.into_foreign());
    }

    pub(crate) fn retire(&self) {
        self.replace(RETIRED);
    }

    /// Records an event. Returns the item for the caller to queue, unless it is already queued or
    /// being processed. Any context.
    #[inline(always)]
    pub(crate) fn claim(&self) -> Option<Node<T>> {
        let next = |state| match state {
            _ if state > AGAIN => Some(BUSY),
            RETIRED => None,
            _ => Some(AGAIN),
        };
        // SAFETY: The update takes the old state out.
        unsafe { Self::item(self.state.fetch_update(SeqCst, SeqCst, next).ok()?) }
    }

    /// Stores a processed item in its own `entry` again. If an event has come meanwhile, returns it
    /// to be queued again instead.
    #[inline(always)]
    pub(crate) fn release(
        item: Node<T>,
        entry: impl FnOnce(&T) -> Option<&Self>,
    ) -> Option<Node<T>> {
        let state = ptr::from_ref(&entry(&item)?.state);
        let item = item.into_foreign();
        // SAFETY: The entry lives as long as the item, which nothing else can reach until this
        // exchange has succeeded. The entry is not used after that.
        unsafe { &*state }
            .compare_exchange(BUSY, item, SeqCst, SeqCst)
            .err()?;
        // SAFETY: The exchange has failed, so the item is still ours, and keeps the entry alive.
        let again = unsafe { &*state }.compare_exchange(AGAIN, BUSY, SeqCst, SeqCst);
        // SAFETY: The pointer is from `into_foreign`, and was not stored.
        Some(unsafe { Node::from_foreign(item) }).filter(|_| again.is_ok())
    }
}

impl<T: Send> Drop for RunQueueEntry<T> {
    fn drop(&mut self) {
        self.retire();
    }
}

/// A queue of work items, served by a group of threads.
#[pin_data]
pub(crate) struct RunQueue<T> {
    #[pin]
    waiting: IrqLock<Queue<T>>,
    /// Whether `waiting` has an item. It changes only under that lock.
    has_work: AtomicBool,
    #[pin]
    sleepers: WaitQueue,
}

impl<T> RunQueue<T> {
    pub(crate) fn new() -> Result<Arc<Self>> {
        alloc::shared(pin_init!(Self {
            waiting <- IrqLock::new(Queue::default()),
            has_work: AtomicBool::new(false),
            sleepers <- WaitQueue::new(),
        }))
    }

    pub(crate) fn has_work(&self) -> bool {
        self.has_work.load(Relaxed)
    }

    #[inline(always)]
    fn change<R>(&self, change: impl FnOnce(&mut Queue<T>) -> R) -> R {
        self.waiting.with(|waiting| {
            let result = change(waiting);
            self.has_work.store(!waiting.is_empty(), Relaxed);
            result
        })
    }

    /// Any context.
    pub(crate) fn push(&self, item: Node<T>) {
        self.push_back_quietly(item);
        self.sleepers.wake();
    }

    /// As [`Self::push`], but ahead of the others.
    #[inline(always)]
    pub(crate) fn push_front(&self, item: Node<T>) {
        self.change(|waiting| waiting.push_front(item));
        self.sleepers.wake();
    }

    /// Queues an item without waking a thread. For one of the queue's own threads, which is about
    /// to look for work anyway.
    pub(crate) fn push_back_quietly(&self, item: Node<T>) {
        self.change(|waiting| waiting.push(item));
    }

    /// Sleeps until there is work, or gives `None` when the thread should stop.
    ///
    /// Calls `cond_resched` only when work is queued. An idle thread is about to sleep, so yielding
    /// would waste a context switch.
    #[inline(always)]
    pub(crate) fn next(&self, running: &Running) -> Option<Node<T>> {
        loop {
            if self.has_work() {
                cond_resched();
                if let Some(item) = self.change(Queue::pop) {
                    return Some(item);
                }
            }
            let mut stops = false;
            self.sleepers.wait(None, || {
                stops = !self.has_work() && running.should_stop();
                stops || self.has_work()
            });
            if stops {
                return None;
            }
        }
    }
}
