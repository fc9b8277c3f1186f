// SPDX-License-Identifier: GPL-2.0

//! The items on a scheduler's run queue, and what the scheduler does with each.
//!
//! A completion queue's interrupt queues it. A scheduler polls it and arms it again, and only then
//! serves the connections that got completions, so that one that is slow in LNet delays no other.

use crate::base::time::Instant;
use crate::driver::report::stats::{Count, Counters};
use crate::driver::settings;
use crate::os::alloc::BoxedSlice;
use crate::os::{self, Arc, Node, RunQueue, RunQueueEntry, Running, UserRef};
use crate::rdma::{Cq, Notify, Owner, RecvBuffer, BATCH};

/// The most batches to poll from a CQ before it goes to the back of the run queue.
const BURST: usize = 8;
/// With jobs of at least this weight, the scheduler releases the connection before it runs them, so
/// that another can process further completions meanwhile.
const WORTH_SHARING: usize = 8;

/// A connection, as its schedulers know it. It has one run-queue item, and only the scheduler that
/// holds that takes received messages.
pub(crate) trait Connection: Owner + Sized {
    /// The calls to LNet that a pass leads to.
    type Jobs: Default;

    fn run_entry(&self) -> &RunQueueEntry<Work<Self>>;

    /// Processes the connection's completions under its lock. Returns `true` if work remains, and
    /// the caller must queue it again.
    fn pass(&self, jobs: &mut Self::Jobs) -> bool;

    /// An estimate of the work in `jobs`, in calls to LNet.
    fn weight(jobs: &Self::Jobs) -> usize;

    /// Does the jobs, and leaves `jobs` empty. Sleeps, and may call the driver.
    fn run(this: &Arc<Self>, jobs: &mut Self::Jobs);

    /// Gives LNet the message of a [`Work::Late`]. Sleeps, and may call the driver.
    fn deliver_late(message: RecvBuffer<Self::RxContext>);

    /// Sends a NOOP outside the connection's normal pass, so that a peer that has asked for an echo
    /// does not take an overloaded node for a frozen one.
    fn show_alive(&self);

    /// Sends a NOOP, whose completion shows whether the queue pair has failed.
    fn probe(&self);

    /// Asks the peer for an echo. Returns `false` if it answers none, or has yet to answer the last.
    fn ask_echo(&self) -> bool;
}

/// An item on a scheduler's run queue.
pub(crate) enum Work<C: Connection> {
    Conn(Arc<C>),
    Cq(CqPoller<C>),
    /// A message that had been received, but not processed, when its connection closed.
    Late(Option<RecvBuffer<C::RxContext>>),
}

type Item<C> = Node<Work<C>>;

impl<C: Connection> Work<C> {
    /// The body of a scheduler thread.
    pub(crate) fn serve(queue: &RunQueue<Self>, running: &Running) {
        let mut jobs = C::Jobs::default();
        while let Some(mut item) = queue.next(running) {
            if let Self::Cq(poller) = &mut *item {
                let mut first = None;
                let again = poller.poll(queue, &mut first);
                if let Some(item) = Self::release(item, again) {
                    queue.push(item);
                }
                // Spare the first connection a trip through the run queue, unless others wait there.
                item = match first {
                    Some(first) if !queue.has_work() => first,
                    Some(first) => {
                        queue.push_back_quietly(first);
                        continue;
                    }
                    None => continue,
                };
            }
            match &mut *item {
                Self::Late(message) => message.take().into_iter().for_each(C::deliver_late),
                _ => Self::serve_conn(item, &mut jobs, queue),
            }
        }
    }

    #[inline(always)]
    fn serve_conn(item: Item<C>, jobs: &mut C::Jobs, queue: &RunQueue<Self>) {
        let Self::Conn(conn) = &*item else {
            return;
        };
        let again = conn.pass(jobs);
        if C::weight(jobs) >= WORTH_SHARING {
            return Self::share(conn.clone(), item, again, jobs, queue);
        }
        C::run(conn, jobs);
        if let Some(item) = Self::release(item, again) {
            queue.push_back_quietly(item);
        }
    }

    /// Releases a connection's item to the other schedulers, and then runs its jobs.
    #[inline(never)]
    fn share(conn: Arc<C>, item: Item<C>, again: bool, jobs: &mut C::Jobs, queue: &RunQueue<Self>) {
        if let Some(item) = Self::release(item, again) {
            queue.push(item);
        }
        C::run(&conn, jobs);
    }

    /// Makes an item idle, or returns it to be queued if it has work `again` or has had an event.
    #[inline(always)]
    fn release(item: Item<C>, again: bool) -> Option<Item<C>> {
        if again {
            return Some(item);
        }
        RunQueueEntry::release(item, |work| match work {
            Self::Conn(conn) => Some(conn.run_entry()),
            Self::Cq(poller) => Some(&poller.waker.run_entry),
            Self::Late(_) => None,
        })
    }
}

/// Puts a CQ on the schedulers' run queue when it raises a completion event.
pub(super) struct CqWaker<C: Connection> {
    pub(super) run_entry: RunQueueEntry<Work<C>>,
    pub(super) run_queue: Arc<RunQueue<Work<C>>>,
}

impl<C: Connection> Notify for CqWaker<C> {
    /// Queues the CQ ahead of the connections, since polling it is quick and finds the peers'
    /// ECHO_REQs.
    fn completion(&self) {
        if let Some(item) = self.run_entry.claim() {
            self.run_queue.push_front(item);
        }
    }
}

/// A CQ's item on the run queue.
pub(crate) struct CqPoller<C: Connection> {
    pub(super) cq: Arc<Cq<C>>,
    pub(super) waker: Arc<CqWaker<C>>,
    pub(super) counters: Counters,
    /// When the CQ last had a completion, if `busy_poll` is set.
    pub(super) last_busy: Instant,
    /// Room for the connections of one batch that have an ECHO_REQ, but are still on the run queue
    /// or with a scheduler that is held up.
    pub(super) behind: BoxedSlice<Option<Arc<C>>>,
    /// The last field, so that [`super::cq_pool::SharedCq`] waits until our reference to the CQ has
    /// been dropped. A scheduler is then never the one to destroy a CQ, which can block on a stuck
    /// adapter.
    pub(super) _user: UserRef,
}

impl<C: Connection> CqPoller<C> {
    /// Polls one batch, and returns its size. The first connection to get completions goes to
    /// `first`, and the others to the run queue.
    #[inline(always)]
    fn dispatch(&mut self, queue: &RunQueue<Work<C>>, first: &mut Option<Item<C>>) -> usize {
        let mut behind = 0usize;
        let count = self
            .cq
            .dispatch(|conn, urgent| match conn.run_entry().claim() {
                Some(item) => {
                    self.counters.add(Count::Wakeups, 1);
                    match first {
                        None => *first = Some(item),
                        Some(_) => queue.push(item),
                    }
                }
                None => {
                    if let (true, Some(place)) = (urgent, self.behind.get_mut(behind)) {
                        (*place, behind) = (Some(conn.clone()), behind.wrapping_add(1));
                    }
                }
            });
        self.counters.add(Count::Completions, count as u64);
        if behind > 0 {
            self.behind
                .iter_mut()
                .filter_map(Option::take)
                .for_each(|conn| conn.show_alive());
        }
        count
    }

    /// Whether to go on polling an empty queue, instead of arming it.
    #[inline(always)]
    fn busy_polls(&mut self, count: usize) -> bool {
        let Some(limit) = settings::busy_poll() else {
            return false;
        };
        let now = os::now();
        if count > 0 {
            self.last_busy = now;
        }
        now.since(self.last_busy) < limit && !os::need_resched()
    }

    /// Polls up to [`BURST`] batches. Returns `true` if the caller must queue the CQ again.
    /// Otherwise the CQ has been armed, and the caller must serve or queue `first`.
    #[inline(always)]
    fn poll(&mut self, queue: &RunQueue<Work<C>>, first: &mut Option<Item<C>>) -> bool {
        for _ in 0..BURST {
            let count = self.dispatch(queue, first);
            if count < BATCH && !self.busy_polls(count) && !self.cq.arm() {
                return false;
            }
            // This scheduler goes on polling, so wake another for the connection.
            first.take().into_iter().for_each(|item| queue.push(item));
        }
        true
    }
}
