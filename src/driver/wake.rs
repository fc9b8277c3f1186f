// SPDX-License-Identifier: GPL-2.0

//! The two ways in which the driver's threads wait for work.

use super::conn::Conn;
use crate::os::netdev::Watcher;
use crate::os::{self, alloc, pin_data, pin_init};
use crate::os::{Arc, IrqLock, Node, Queue, Result, Running, Signal};
use crate::proto::time::Span;
use core::sync::atomic::{AtomicBool, Ordering::SeqCst};

/// Tells one thread to look round.
#[pin_data]
pub(super) struct Bell {
    rung: AtomicBool,
    #[pin]
    signal: Signal,
}

impl Bell {
    pub(super) fn new() -> Result<Arc<Self>> {
        alloc::shared(pin_init!(Self { rung: AtomicBool::new(false), signal <- Signal::new() }))
    }

    /// Any context.
    pub(super) fn ring(&self) {
        if !self.rung.swap(true, SeqCst) {
            self.signal.wake();
        }
    }

    /// Sleeps until the bell rings, `limit` has passed or the thread should stop.
    pub(super) fn wait(&self, running: &Running, limit: Span) {
        self.signal.wait(Some(limit), || {
            self.rung.load(SeqCst) || running.should_stop()
        });
        self.rung.swap(false, SeqCst);
    }
}

impl Watcher for Bell {
    fn changed(&self) {
        self.ring();
    }
}

/// A connection's place in a [`RunQueue`], allocated with the connection.
pub(super) type Place = Node<Arc<Conn>>;

/// Connections that wait for any of some threads.
#[pin_data]
pub(super) struct RunQueue {
    #[pin]
    waiting: IrqLock<Queue<Arc<Conn>>>,
    #[pin]
    signal: Signal,
}

impl RunQueue {
    pub(super) fn new() -> Result<Arc<Self>> {
        alloc::shared(
            pin_init!(Self { waiting <- IrqLock::new(Queue::default()), signal <- Signal::new() }),
        )
    }

    /// Any context.
    pub(super) fn push(&self, place: Place) {
        self.push_back_quietly(place);
        self.signal.wake();
    }

    /// For one of the queue's own threads, which is about to look for work anyway.
    pub(super) fn push_back_quietly(&self, place: Place) {
        self.waiting.with(|waiting| waiting.push(place));
    }

    /// Sleeps until there is work, or gives `None` when the thread should stop.
    ///
    /// It yields the CPU only with work waiting, or it might get it back merely to fall asleep.
    pub(super) fn next(&self, running: &Running) -> Option<Place> {
        let ready = || !self.waiting.with(|waiting| waiting.is_empty()) || running.should_stop();
        loop {
            if !ready() {
                self.signal.wait(None, ready);
            }
            os::cond_resched();
            let place = self.waiting.with(Queue::pop);
            if place.is_some() || running.should_stop() {
                return place;
            }
        }
    }
}
