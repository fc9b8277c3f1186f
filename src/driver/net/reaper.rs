// SPDX-License-Identifier: GPL-2.0

//! The queues through which a net's closed connections pass, and the closer and reaper threads that
//! serve them.
//!
//! Each net has threads of its own, so a stuck adapter delays no other. The closer stops queue
//! pairs, which is quick. The reapers destroy them, which on iWARP can wait for the peer; so a peer
//! has at most one reaper at a time.

use super::conn::Conn;
use crate::base::time::Duration;
use crate::os::{self, alloc, new_spinlock, pin_data, pin_init};
use crate::os::{
    Arc, Fifo, Gauge, Node, Queue, Result, RunQueue, Running, SpinLock, WaitQueue, Wakeup,
};
use core::ops::Deref;
use core::sync::atomic::{AtomicBool, Ordering::SeqCst};

/// How often the closer checks the connections in `Reaper::waiting`, while there are any.
const TICK: Duration = Duration::millis(250);
const IDLE: Duration = Duration::secs(3600);

#[pin_data]
pub(crate) struct Reaper {
    /// Connections whose queue pairs are still running.
    #[pin]
    closed: SpinLock<Queue<Arc<Conn>>>,
    /// Connections for a reaper, at most one of each peer.
    ready: Arc<RunQueue<Arc<Conn>>>,
    /// Connections that wait for the peer to confirm a disconnect, or for the adapter to recover.
    #[pin]
    waiting: SpinLock<Queue<Arc<Conn>>>,
    closer: Arc<Wakeup>,
    /// Tells the closer and the reapers that a closed connection has had an event or a completion.
    #[pin]
    pub(super) closing_events: WaitQueue,
    /// The count of closed connections that wait for the peer to confirm a disconnect.
    pub(super) unconfirmed: Gauge,
    retired: AtomicBool,
}

/// A net's reference to its [`Reaper`]. Dropping it marks the reaper as retired, so that its
/// threads can be stopped.
pub(crate) struct ReaperRef(Arc<Reaper>);

impl Deref for ReaperRef {
    type Target = Arc<Reaper>;

    fn deref(&self) -> &Arc<Reaper> {
        &self.0
    }
}

impl Drop for ReaperRef {
    fn drop(&mut self) {
        self.0.retired.store(true, SeqCst);
    }
}

impl Reaper {
    pub(crate) fn create() -> Result<ReaperRef> {
        let (ready, closer) = (RunQueue::new()?, Wakeup::new()?);
        let this = alloc::shared(pin_init!(Self {
            closed <- new_spinlock!(Queue::default(), "ko2iblnd::closed"),
            ready,
            waiting <- new_spinlock!(Queue::default(), "ko2iblnd::waiting"),
            closer,
            closing_events <- WaitQueue::new(),
            unconfirmed: Gauge::new(),
            retired: AtomicBool::new(false),
        }));
        this.map(ReaperRef)
    }

    pub(crate) fn is_retired(&self) -> bool {
        self.retired.load(SeqCst)
    }

    pub(super) fn wake(&self) {
        self.closer.wake();
    }

    /// Wakes the threads that may be waiting for a closed connection's CM event.
    pub(super) fn notice_event(&self) {
        self.closing_events.wake_all();
        self.wake();
    }

    /// Queues a closed connection that was established, for the closer to disconnect.
    pub(super) fn stop(&self, item: Node<Arc<Conn>>) {
        self.closed.lock().push(item);
        self.wake();
    }

    /// Queues a connection for a reaper: one that the closer has disconnected, or an attempt.
    /// Attempts bypass the closer because their CM handler may be waiting for the peer.
    pub(super) fn destroy(&self, item: Node<Arc<Conn>>) {
        let peer = item.peer.clone();
        let mut state = peer.state.lock();
        match &mut state.to_reap {
            Some(next) => next.push(item),
            idle => {
                *idle = Some(Queue::default());
                self.ready.push(item);
            }
        }
    }

    /// The body of the closer's thread.
    pub(crate) fn run_closer(&self, running: &Running) {
        while !running.should_stop() {
            let mut closed = core::mem::take(&mut *self.closed.lock());
            for item in closed.drain() {
                item.disconnect();
                self.destroy(item);
                os::cond_resched();
            }
            let mut waiting = core::mem::take(&mut *self.waiting.lock());
            let now = os::now();
            for item in waiting.drain() {
                if item.is_waiting(now) {
                    self.waiting.lock().push(item);
                } else {
                    self.destroy(item);
                }
                os::cond_resched();
            }
            let idle = self.waiting.lock().is_empty();
            self.closer.wait(running, if idle { IDLE } else { TICK });
        }
    }

    /// The body of a reaper's thread.
    pub(crate) fn run_reaper(&self, running: &Running) {
        while let Some(item) = self.ready.next(running) {
            let done = Conn::reap(&item);
            let mut state = item.peer.state.lock();
            match state.to_reap.as_mut().and_then(Queue::pop) {
                Some(next) => self.ready.push_back_quietly(next),
                None => state.to_reap = None,
            }
            drop(state);
            if !done {
                self.waiting.lock().push(item);
                // Have the closer check it at once, since the event that it waits for may have just
                // come.
                self.wake();
            }
        }
    }
}
