// SPDX-License-Identifier: GPL-2.0

//! Polling a completion queue (CQ): its interrupt queues it for a scheduler, which polls and re-arms it.

use super::conn::Conn;
use super::scheduler::{Jobs, Work};
use super::NetCpt;
use crate::base::time::Instant;
use crate::driver::report::stats::Count;
use crate::driver::settings;
use crate::os::{self, pin_data, Arc, Node, RunQueue, RunQueueEntry, UserRef};
use crate::rdma::{Cq, Notify, BATCH};

/// Full batches after which a completion queue waits its turn behind the connections.
const BURST: usize = 8;

/// Brings a completion queue to the schedulers.
#[pin_data]
pub(super) struct CqWaker {
    #[pin]
    pub(super) run_entry: RunQueueEntry<Work>,
    pub(super) run_queue: Arc<RunQueue<Work>>,
}

impl Notify for CqWaker {
    /// It goes ahead of the connections, since sorting is quick and finds the echoes.
    fn completion(&self) {
        if let Some(item) = self.run_entry.claim() {
            self.run_queue.push_front(item);
        }
    }
}

/// What a scheduler needs of a completion queue.
pub(crate) struct CqPoller {
    pub(super) cq: Arc<Cq<Conn>>,
    pub(super) waker: Arc<CqWaker>,
    pub(super) net_cpt: Arc<NetCpt>,
    /// When it last gave anything, if `busy_poll` is set.
    pub(super) last_busy: Instant,
    /// Last, so that no scheduler is left to destroy a queue on a stuck adapter.
    pub(super) _user: UserRef,
}

impl CqPoller {
    /// Sorts a batch, and says how many that was. The first connection is left to this scheduler,
    /// unless it will be busy here.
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

    /// Takes one turn, and says whether to come back without being called. Otherwise the queue is
    /// armed before any connection is served, so that a slow one holds up no other. Sleeps.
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
