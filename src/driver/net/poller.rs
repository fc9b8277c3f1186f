// SPDX-License-Identifier: GPL-2.0

//! A scheduler's turn with a connection: its mail, then the calls to LNet.
//!
//! Whoever holds the connection's one item in the run queue reads its mailbox.

use super::conn::{Conn, SessionGuard};
use super::queues::CqPoller;
use super::rx::{Rx, RxContext};
use crate::driver::dev::Pools;
use crate::driver::report::stats::Count;
use crate::driver::settings;
use crate::driver::transfer::Transfer;
use crate::lnet::Msg;
use crate::os::alloc::BoxedSlice;
use crate::os::{self, Arc, Fifo, Node};
use crate::proto::channel::{Clock, Finished, Received, Role, RxToken, Tag};
use crate::proto::conn::pass::{self, Polled, Steps};
use crate::proto::conn::Tx;
use crate::proto::invariant::Invariant;
use crate::proto::phase::Phase;
use crate::proto::reason::Reason;
use crate::proto::wire::{self, Body, LnetHeader, Message, LNET_HEADER_SIZE};
use crate::rdma::{Completion, Owner, RemoteInvalidation};
use core::sync::atomic::Ordering::{Relaxed, SeqCst};

/// With this much to do, another scheduler may poll the connection meanwhile.
const WORTH_SHARING: usize = 8;
/// Mapping this many bytes is about as much work as one job.
const BYTES_PER_JOB: u32 = 64 << 10;

/// What waits for a scheduler.
pub(crate) enum Work {
    Conn(Arc<Conn>),
    Queue(CqPoller),
    /// A message that had arrived when its connection closed.
    Late(Option<Rx>),
}

impl Work {
    /// Takes one turn. Sleeps, and may call the driver.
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
enum Job {
    Deliver {
        rx: Rx,
        token: RxToken,
        header: [u8; LNET_HEADER_SIZE],
        rdma: bool,
    },
    /// A PUT_ACK has come for this source.
    Write(Rx, RxToken, Node<Transfer>),
    Finish(Finished<Node<Transfer>>),
    /// An echo has come for a connection that is still waiting for its turn, or is held up in it.
    SendNoop(Arc<Conn>),
}

/// A scheduler's room for one batch.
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

    /// A pass keeps within the room. Only a sign of life can be left out, and so lost.
    fn push(&mut self, job: Job) {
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

    /// How much there is to do, counted in small jobs.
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

impl Owner for Conn {
    type Tag = Tag;
    type Pages = Msg;
    type RxContext = RxContext;

    fn completion(&self) {
        self.schedule();
    }

    fn broken(&self, event: u32) {
        self.fault.store(event.saturating_add(1), SeqCst);
        self.schedule();
    }

    fn is_urgent(bytes: &[u8]) -> bool {
        wire::is_echo_request(bytes)
    }
}

/// One pass of a scheduler over a connection.
struct Pass<'a, 'b> {
    guard: &'a mut SessionGuard<'b>,
    jobs: &'a mut Jobs,
    clock: Clock,
    /// A transfer has ended, which makes room for any backlog.
    finished: bool,
}

impl Steps for Pass<'_, '_> {
    fn poll_one(&mut self) -> Result<Polled, Reason> {
        let Self { guard, clock, .. } = self;
        let job = match guard.transport.qp.next() {
            None => return Ok(Polled::Empty),
            Some(Completion::Sent(tag, data)) => {
                if let Some(transfer) = guard.session.handle_sent(tag, *clock) {
                    transfer.restore(data);
                }
                None
            }
            Some(Completion::Received(rx, invalidation)) => {
                guard.arrived(rx, invalidation, *clock)?
            }
            Some(Completion::Failed(fault)) => return Err(guard.session.handle_failure(fault)),
        };
        Ok(job.map_or(Polled::Handled, |job| {
            self.jobs.push(job);
            Polled::Job
        }))
    }

    fn finish_one(&mut self) -> bool {
        let job = self.guard.next_finished(self.clock);
        self.finished |= job.is_some();
        job.map(|job| self.jobs.push(job)).is_some()
    }

    fn post_queued(&mut self) -> Result<(), Reason> {
        self.guard.post_queued(self.clock)
    }
}

impl SessionGuard<'_> {
    /// Handles the mail, and says whether to come back without being called.
    fn poll_batch(&mut self, jobs: &mut Jobs) -> Result<bool, Reason> {
        let polled = self.transport.qp.poll();
        let clock = settings::clock();
        if polled {
            self.session.handle_activity(clock.now);
        }
        let mut steps = Pass {
            guard: self,
            jobs,
            clock,
            finished: false,
        };
        let (full, finished) = (pass::run(&mut steps)?, steps.finished);
        if polled && self.conn.peer.nid != self.conn.net.local.nid {
            let last_heard = &self.conn.peer.net_cpt.last_heard;
            last_heard.store(clock.now.0, Relaxed);
        }

        let again = full || (finished && !self.session.backlog().is_empty());
        if !again && self.session.is_draining() && !self.transport.qp.catch_up() {
            return Ok(true);
        }
        if !again {
            self.session.handle_empty()?;
        }
        Ok(again)
    }

    /// Makes a NOOP due out of turn, so that an overloaded node is not taken for a frozen one.
    fn request_noop(&mut self, clock: Clock) {
        self.transport.qp.poll_sends();
        while let Some((tag, data)) = self.transport.qp.next_sent() {
            if let Some(transfer) = self.session.handle_sent(tag, clock) {
                transfer.restore(data);
            }
        }
        self.session.probe();
    }

    fn end_batch(&mut self) -> Result<(), Reason> {
        Invariant::Batches
            .decrement(self.batches)
            .map_err(Reason::Broken)
    }

    fn arrived(
        &mut self,
        rx: Rx,
        invalidation: Option<RemoteInvalidation>,
        clock: Clock,
    ) -> Result<Option<Job>, Reason> {
        let message = Message::decode_chain(rx.bytes(), rx.more())?;
        let size = rx.bytes().len().saturating_add(message.spill as usize);
        let (kind, subject) = (message.body.kind(), self.conn.subject());
        subject.message(false, kind as u8, message.credits, size);
        let received = self.session.handle_message(&message, clock.now)?;
        match (received, message.body.header()) {
            (Received::Acked(token, transfer), _) => Ok(Some(Job::Write(rx, token, transfer))),
            (Received::Request(token), Some(header)) => {
                let rdma = token.needs_reply();
                self.count(Count::MessagesReceived, 1);
                if !rdma {
                    self.count(Count::BytesReceived, header.payload_len().into());
                }
                let header = *header.0;
                Ok(Some(Job::Deliver {
                    rx,
                    token,
                    header,
                    rdma,
                }))
            }
            _ => {
                if let Body::End { cookie, .. } = message.body {
                    self.session
                        .item_mut(cookie)
                        .into_iter()
                        .zip(invalidation)
                        .for_each(|(transfer, invalidation)| {
                            transfer.invalidation = Some(invalidation)
                        });
                }
                self.repost(rx).map(|()| None)
            }
        }
    }

    fn next_finished(&mut self, clock: Clock) -> Option<Job> {
        let finished = self.session.pop_finished()?;
        let (role, counters) = (finished.role, &self.conn.peer.net_cpt.counters);
        if let Ok(bytes) = finished.outcome {
            let histogram = if role == Role::Immediate {
                &counters.sends
            } else {
                &counters.bulk
            };
            histogram.record(clock.now.since(finished.began));
            self.count(
                if role.is_sink() {
                    Count::BytesReceived
                } else {
                    Count::BytesSent
                },
                bytes.into(),
            );
            if role.is_ours() {
                self.count(Count::MessagesSent, 1);
            }
        }
        Some(Job::Finish(finished))
    }
}

/// What a batch needs once the lock is dropped.
#[derive(Default)]
struct Batch {
    /// The batch has several jobs, and so holds a cork.
    defers_posts: bool,
    pools: Option<Arc<Pools>>,
}

impl Conn {
    /// Notes that there is news. Gives its item for the run queue, unless that is out. Any context.
    pub(super) fn claim(&self) -> Option<Node<Work>> {
        let counters = &self.peer.net_cpt.counters;
        self.run_entry
            .claim()
            .inspect(|_| counters.add(Count::Wakeups, 1))
    }

    /// Sees to it that a scheduler will look at the connection. Any context.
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

    /// Says whether to come back without being called.
    fn poll_batch(&self, jobs: &mut Jobs, batch: &mut Batch) -> Result<bool, Reason> {
        let mut state = self.state.lock();
        if let Some(event) = self.fault.load(SeqCst).checked_sub(1) {
            return Err(Reason::QueueError(event));
        }
        match (state.machine.phase(), &state.id) {
            // If the last packet of the handshake is lost, the first message stands in for it. That
            // stays where it is until the connection manager has caught up.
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
