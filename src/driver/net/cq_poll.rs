// SPDX-License-Identifier: GPL-2.0

//! Polling a completion queue (CQ): its interrupt queues it for a scheduler, which polls and
//! re-arms it.

use super::conn::Conn;
use super::scheduler::{Jobs, Work};
use super::NetCpt;
use crate::base::time::Instant;
use crate::driver::report::stats::Count;
use crate::driver::settings;
use crate::os::{self, pin_data, Arc, Node, RunQueue, RunQueueEntry, UserRef};
use crate::rdma::{Cq, Notify, BATCH};

/// The most batches to poll from a CQ before it goes to the back of the run queue.
const BURST: usize = 8;

/// Puts a CQ on the schedulers' run queue when it raises a completion event.
#[pin_data]
pub(super) struct CqWaker {
    #[pin]
    pub(super) run_entry: RunQueueEntry<Work>,
    pub(super) run_queue: Arc<RunQueue<Work>>,
}

impl Notify for CqWaker {
    /// Queues the CQ ahead of the connections, since polling it is quick and finds the peers'
    /// ECHO_REQs.
    fn completion(&self) {
        if let Some(item) = self.run_entry.claim() {
            self.run_queue.push_front(item);
        }
    }
}

/// A CQ's item on the run queue.
pub(crate) struct CqPoller {
    pub(super) cq: Arc<Cq<Conn>>,
    pub(super) waker: Arc<CqWaker>,
    pub(super) net_cpt: Arc<NetCpt>,
    /// When the CQ last had a completion, if `busy_poll` is set.
    pub(super) last_busy: Instant,
    /// The last field, so that [`super::cq_pool::SharedCq`] waits until our reference to the CQ has
    /// been dropped. A scheduler is then never the one to destroy a CQ, which can block on a stuck
    /// adapter.
    pub(super) _user: UserRef,
}

impl CqPoller {
    /// Polls one batch, queues the connections that got completions, and returns the batch's size.
    /// No other scheduler is woken for the first connection, unless the batch was full and this one
    /// will go on polling.
    fn dispatch(&self, jobs: &mut Jobs) -> usize {
        let (run_queue, mut first) = (&self.waker.run_queue, None);
        let count = self.cq.dispatch(|conn, urgent| match conn.claim() {
            Some(item) if first.is_none() => first = Some(item),
            Some(item) => run_queue.push(item),
            None if urgent => jobs.push_noop(conn),
            None => {}
        });
        match first {
            Some(item) if count < BATCH => run_queue.push_back_quietly(item),
            Some(item) => run_queue.push(item),
            None => {}
        }
        self.net_cpt.counters.add(Count::Completions, count as u64);
        count
    }

    /// Whether to go on polling an empty queue, instead of arming it.
    fn busy_polls(&mut self, count: usize) -> bool {
        let limit = settings::busy_poll();
        if limit.0 == 0 {
            return false;
        }
        let now = os::now();
        if count > 0 {
            self.last_busy = now;
        }
        now.since(self.last_busy) < limit && !os::need_resched()
    }

    /// Polls up to [`BURST`] batches. Returns `true` if the caller must queue the CQ again.
    /// Otherwise the CQ has been armed, before any connection is processed, so that a slow
    /// connection delays no other. Sleeps.
    fn poll(&mut self, jobs: &mut Jobs) -> bool {
        (0..BURST).all(|_| {
            let count = self.dispatch(jobs);
            jobs.send_noops();
            count == BATCH || self.busy_polls(count) || self.cq.arm()
        })
    }

    pub(super) fn serve(mut item: Node<Work>, jobs: &mut Jobs) {
        let Work::Queue(this) = &mut *item else {
            return;
        };
        let (again, waker) = (this.poll(jobs), this.waker.clone());
        if again {
            waker.run_queue.push(item);
        } else if let Some(item) = waker.run_entry.release(item) {
            waker.run_queue.push(item);
        }
    }
}
