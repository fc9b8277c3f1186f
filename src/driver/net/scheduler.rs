// SPDX-License-Identifier: GPL-2.0

//! A scheduler thread's work on a connection: process its completions under its lock, then drop the
//! lock and make the resulting calls to LNet.
//!
//! A connection has one run-queue item, and only the scheduler that holds it takes received
//! messages.

use super::conn::Conn;
use super::cq_poll::CqPoller;
use super::rx::Rx;
use crate::driver::dev::Pools;
use crate::driver::report::stats::Count;
use crate::driver::transfer::Transfer;
use crate::os::alloc::BoxedSlice;
use crate::os::{self, Arc, Node};
use crate::proto::channel::{Finished, RxToken};
use crate::proto::conn::pass;
use crate::proto::conn::Tx;
use crate::proto::phase::Phase;
use crate::proto::reason::Reason;
use crate::proto::wire::{LnetHeader, LNET_HEADER_SIZE};
use core::sync::atomic::Ordering::SeqCst;

/// With at least this many jobs, the scheduler releases the connection before it runs them, so that
/// another can process further completions meanwhile.
const WORTH_SHARING: usize = 8;
/// Mapping this many bytes is about as much work as one job.
const BYTES_PER_JOB: u32 = 64 << 10;

/// An item on a scheduler's run queue.
pub(crate) enum Work {
    Conn(Arc<Conn>),
    Queue(CqPoller),
    /// A message that had been received, but not processed, when its connection closed.
    Late(Option<Rx>),
}

impl Work {
    /// Processes one item from the run queue. Sleeps, and may call the driver.
    pub(crate) fn serve(item: Node<Self>, jobs: &mut Jobs) {
        match &*item {
            Self::Conn(conn) => Conn::serve(&conn.clone(), item, jobs),
            Self::Queue(_) => CqPoller::serve(item, jobs),
            Self::Late(_) => {
                if let Self::Late(Some(rx)) = item.into_inner() {
                    Conn::deliver_late(rx);
                }
            }
        }
    }
}

/// Work that cannot be done under the connection's lock.
pub(super) enum Job {
    Deliver {
        rx: Rx,
        token: RxToken,
        header: [u8; LNET_HEADER_SIZE],
        rdma: bool,
    },
    /// A PUT_ACK has come for this source.
    Write(Rx, RxToken, Node<Transfer>),
    Finish(Finished<Node<Transfer>>),
    /// An ECHO_REQ has arrived for a connection that is still on the run queue, or whose scheduler
    /// is held up. Send a NOOP to show that this node is alive.
    SendNoop(Arc<Conn>),
}

/// A scheduler's preallocated list for one batch of jobs.
pub(crate) struct Jobs {
    slots: BoxedSlice<Option<Job>>,
    len: usize,
}

impl Jobs {
    pub(crate) fn new() -> os::Result<Self> {
        Ok(Self {
            slots: BoxedSlice::new(pass::BUDGET)?,
            len: 0,
        })
    }

    /// Adds a job, or drops it if the list is full. A pass never exceeds the list, so only a
    /// [`Job::SendNoop`] can be dropped.
    pub(super) fn push(&mut self, job: Job) {
        if let Some(slot) = self.slots.get_mut(self.len) {
            *slot = Some(job);
            self.len = self.len.saturating_add(1);
        }
    }

    pub(super) fn push_noop(&mut self, conn: &Arc<Conn>) {
        self.push(Job::SendNoop(conn.clone()));
    }

    pub(super) fn send_noops(&mut self) {
        for job in self.drain() {
            if let Job::SendNoop(conn) = job {
                conn.with_session(|guard, clock| {
                    guard.request_noop(clock);
                    Ok(())
                });
            }
        }
    }

    /// An estimate of the work in the list: one for each job, plus one for each [`BYTES_PER_JOB`]
    /// to map.
    fn weight(&self) -> usize {
        let bytes = |job: &Job| match job {
            Job::Deliver {
                header, rdma: true, ..
            } => LnetHeader(header).bulk_len(),
            Job::Write(_, _, transfer) => transfer.request().1,
            _ => 0,
        };
        let jobs = self.slots.iter().take(self.len).flatten();
        jobs.fold(self.len, |sum, job| {
            sum.saturating_add((bytes(job) / BYTES_PER_JOB) as usize)
        })
    }

    fn drain(&mut self) -> impl Iterator<Item = Job> + '_ {
        self.slots
            .iter_mut()
            .take(core::mem::take(&mut self.len))
            .filter_map(Option::take)
    }
}

/// What a batch of jobs needs once the connection's lock has been dropped.
#[derive(Default)]
struct Batch {
    /// The batch has several jobs, so it is counted in the connection's `batches`, and must post at
    /// its end.
    defers_posts: bool,
    pools: Option<Arc<Pools>>,
}

impl Conn {
    /// Records that the connection has work. Returns its item for the caller to queue, unless that
    /// is already queued or being processed. Any context.
    pub(super) fn claim(&self) -> Option<Node<Work>> {
        let counters = &self.peer.net_cpt.counters;
        self.run_entry
            .claim()
            .inspect(|_| counters.add(Count::Wakeups, 1))
    }

    /// Makes sure that a scheduler will process the connection. Any context.
    pub(super) fn schedule(&self) {
        if let Some(item) = self.claim() {
            self.peer.net_cpt.queue.push(item);
        }
    }

    fn serve(this: &Arc<Self>, item: Node<Work>, jobs: &mut Jobs) {
        let (queue, mut batch) = (&this.peer.net_cpt.queue, Batch::default());
        let polled = this.poll_batch(jobs, &mut batch);
        this.close_on(polled.map(drop));
        let release_item = |item| match polled {
            Ok(true) => Some(item),
            _ => this.run_entry.release(item),
        };
        let item = if jobs.weight() >= WORTH_SHARING {
            release_item(item)
                .into_iter()
                .for_each(|item| queue.push(item));
            None
        } else {
            Some(item)
        };
        Self::work(this, jobs, batch.pools);
        if batch.defers_posts {
            this.with_session(|guard, _| guard.end_batch());
        }
        if let Some(item) = item.and_then(release_item) {
            queue.push_back_quietly(item);
        }
    }

    fn work(this: &Arc<Self>, jobs: &mut Jobs, pools: Option<Arc<Pools>>) {
        for job in jobs.drain() {
            match job {
                Job::Deliver {
                    rx,
                    token,
                    header,
                    rdma,
                } => Self::deliver(this, rx, token, &header, rdma),
                Job::Write(rx, token, transfer) => {
                    let (_, len) = transfer.request();
                    this.start(rx, token, transfer, len);
                }
                Job::Finish(finished) => {
                    this.finish(finished.item, pools.as_deref(), finished.outcome)
                }
                Job::SendNoop(_) => {}
            }
        }
    }

    /// Processes this connection's completions. Returns `true` if work remains and the caller must
    /// queue it again.
    fn poll_batch(&self, jobs: &mut Jobs, batch: &mut Batch) -> Result<bool, Reason> {
        let mut state = self.state.lock();
        if let Some(event) = self.fault.load(SeqCst).checked_sub(1) {
            return Err(Reason::QueueError(event));
        }
        match (state.machine.phase(), &state.id) {
            // If the last packet of the handshake is lost, the first message completes it instead.
            // The message stays pending until the ESTABLISHED event has been handled.
            (Phase::Accepting, Some(id)) => _ = id.notify_established(),
            (Phase::Closing, _) => self.net.reaper.closing_events.wake_all(),
            _ => {}
        }
        let Some(mut guard) = state.session_guard(self) else {
            return Ok(false);
        };
        let again = guard.poll_batch(jobs);
        batch.defers_posts = jobs.len > 1;
        *guard.batches = guard.batches.saturating_add(batch.defers_posts.into());
        batch.pools = (jobs.len > 0).then(|| guard.transport.pools.clone());
        again
    }
}
