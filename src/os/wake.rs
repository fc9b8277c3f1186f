// SPDX-License-Identifier: GPL-2.0

//! The ways in which threads wait for work.

use super::netdev::Watcher;
use super::{alloc, cond_resched, pin_data, pin_init};
use super::{Arc, Fifo, IrqLock, Node, PinInit, Queue, Result, Running, WaitQueue};
use crate::base::time::Duration;
use core::mem::replace;
use core::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};

/// A flag that wakes one thread to check for work.
#[pin_data]
pub(crate) struct Wakeup {
    pending: AtomicBool,
    #[pin]
    sleepers: WaitQueue,
}

impl Wakeup {
    pub(crate) fn new() -> Result<Arc<Self>> {
        alloc::shared(
            pin_init!(Self { pending: AtomicBool::new(false), sleepers <- WaitQueue::new() }),
        )
    }

    /// Any context.
    pub(crate) fn wake(&self) {
        if !self.pending.swap(true, SeqCst) {
            self.sleepers.wake();
        }
    }

    /// Sleeps until it is woken, `limit` has passed or the thread should stop.
    pub(crate) fn wait(&self, running: &Running, limit: Duration) {
        self.sleepers.wait(Some(limit), || {
            self.pending.load(SeqCst) || running.should_stop()
        });
        self.pending.swap(false, SeqCst);
    }
}

/// A counter that wakes any number of threads to check for work.
#[pin_data]
pub(crate) struct Broadcast {
    count: AtomicU64,
    #[pin]
    sleepers: WaitQueue,
}

impl Broadcast {
    pub(crate) fn new() -> Result<Arc<Self>> {
        alloc::shared(pin_init!(Self { count: AtomicU64::new(0), sleepers <- WaitQueue::new() }))
    }

    /// Any context.
    pub(crate) fn wake(&self) {
        self.count.fetch_add(1, SeqCst);
        self.sleepers.wake_all();
    }

    /// As [`Wakeup::wait`]. Each thread keeps in `seen` the count that it saw last. Returns whether
    /// there has been a wake-up since.
    pub(crate) fn wait(&self, running: &Running, limit: Duration, seen: &mut u64) -> bool {
        self.sleepers.wait(Some(limit), || {
            self.count.load(SeqCst) != *seen || running.should_stop()
        });
        let count = self.count.load(SeqCst);
        replace(seen, count) != count
    }
}

impl Watcher for Broadcast {
    fn changed(&self) {
        self.wake();
    }
}

enum EntryState<T> {
    Idle(Node<T>),
    /// The item is on the run queue, or a thread is processing it.
    Busy,
    /// As `Busy`, and an event has come that the thread may have missed, so the item must be queued
    /// again.
    Again,
    Retired,
}

/// Holds an object's one [`RunQueue`] item while the object is idle. So the object is never queued
/// twice, and no event for it is lost.
#[pin_data]
pub(crate) struct RunQueueEntry<T> {
    #[pin]
    state: IrqLock<EntryState<T>>,
}

impl<T> RunQueueEntry<T> {
    pub(crate) fn new() -> impl PinInit<Self> {
        pin_init!(Self { state <- IrqLock::new(EntryState::Retired) })
    }

    /// Stores the item. It usually holds a reference to the object, which then lives until
    /// [`RunQueueEntry::retire`].
    pub(crate) fn begin(&self, item: Node<T>) {
        drop(
            self.state
                .with(|state| replace(state, EntryState::Idle(item))),
        );
    }

    pub(crate) fn retire(&self) {
        drop(self.state.with(|state| replace(state, EntryState::Retired)));
    }

    /// Records an event. Returns the item for the caller to queue, unless it is already queued or
    /// being processed. Any context.
    pub(crate) fn claim(&self) -> Option<Node<T>> {
        self.state.with(|state| {
            let (next, item) = match replace(state, EntryState::Retired) {
                EntryState::Idle(item) => (EntryState::Busy, Some(item)),
                EntryState::Busy | EntryState::Again => (EntryState::Again, None),
                EntryState::Retired => (EntryState::Retired, None),
            };
            *state = next;
            item
        })
    }

    /// Stores the item again after processing. If an event has come meanwhile, returns it to be
    /// queued again instead.
    pub(crate) fn release(&self, item: Node<T>) -> Option<Node<T>> {
        let (item, again) = self.state.with(|state| match state {
            EntryState::Busy => {
                *state = EntryState::Idle(item);
                (None, false)
            }
            EntryState::Again => {
                *state = EntryState::Busy;
                (Some(item), true)
            }
            EntryState::Idle(_) | EntryState::Retired => (Some(item), false),
        });
        item.filter(|_| again)
    }
}

/// A queue of work items, served by a group of threads.
#[pin_data]
pub(crate) struct RunQueue<T> {
    #[pin]
    waiting: IrqLock<Queue<T>>,
    #[pin]
    sleepers: WaitQueue,
}

impl<T> RunQueue<T> {
    pub(crate) fn new() -> Result<Arc<Self>> {
        alloc::shared(
            pin_init!(Self { waiting <- IrqLock::new(Queue::default()), sleepers <- WaitQueue::new() }),
        )
    }

    /// Any context.
    pub(crate) fn push(&self, item: Node<T>) {
        self.push_back_quietly(item);
        self.sleepers.wake();
    }

    /// As [`Self::push`], but ahead of the others.
    pub(crate) fn push_front(&self, item: Node<T>) {
        self.waiting.with(|waiting| waiting.push_front(item));
        self.sleepers.wake();
    }

    /// Queues an item without waking a thread. For one of the queue's own threads, which is about
    /// to look for work anyway.
    pub(crate) fn push_back_quietly(&self, item: Node<T>) {
        self.waiting.with(|waiting| waiting.push(item));
    }

    /// Sleeps until there is work, or gives `None` when the thread should stop.
    ///
    /// Calls `cond_resched` only after it has found work queued or has slept. An idle thread is
    /// about to sleep, so yielding first would waste a context switch.
    pub(crate) fn next(&self, running: &Running) -> Option<Node<T>> {
        let ready = || !self.waiting.with(|waiting| waiting.is_empty()) || running.should_stop();
        loop {
            if !ready() {
                self.sleepers.wait(None, ready);
            }
            cond_resched();
            let item = self.waiting.with(Queue::pop);
            if item.is_some() || running.should_stop() {
                return item;
            }
        }
    }
}
