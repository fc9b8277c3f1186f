// SPDX-License-Identifier: GPL-2.0

//! Handling an established connection's send and receive completions, with its lock held.
//!
//! Anything that must call LNet becomes a [`Job`], which the scheduler runs after it drops the
//! lock.

use super::conn::{Conn, SessionGuard};
use super::rx::{Rx, RxContext};
use super::scheduler::{Job, Jobs};
use crate::driver::report::stats::Count;
use crate::driver::settings;
use crate::lnet::Msg;
use crate::os::Fifo;
use crate::proto::channel::{Clock, Received, Role, Tag};
use crate::proto::conn::pass::{self, Polled, Steps};
use crate::proto::invariant::Invariant;
use crate::proto::reason::Reason;
use crate::proto::wire::{self, Body, Message};
use crate::rdma::{Completion, Owner, RemoteInvalidation};
use core::sync::atomic::Ordering::{Relaxed, SeqCst};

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
    /// A transfer has finished, which frees a slot for any backlog.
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
    /// Processes this connection's completions. Returns `true` if work remains and the caller must
    /// queue it again.
    pub(super) fn poll_batch(&mut self, jobs: &mut Jobs) -> Result<bool, Reason> {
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

    /// Retires completed sends and queues a NOOP, outside the connection's normal pass, so that the
    /// peer does not take an overloaded node for a frozen one.
    pub(super) fn request_noop(&mut self, clock: Clock) {
        self.transport.qp.poll_sends();
        while let Some((tag, data)) = self.transport.qp.next_sent() {
            if let Some(transfer) = self.session.handle_sent(tag, clock) {
                transfer.restore(data);
            }
        }
        self.session.probe();
    }

    pub(super) fn end_batch(&mut self) -> Result<(), Reason> {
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
