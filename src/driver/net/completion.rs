// SPDX-License-Identifier: GPL-2.0

//! A scheduler's pass over a connection: its completions are handled under its lock, and the
//! resulting calls to LNet are made after that has been dropped.

use super::conn::{Conn, SessionGuard};
use super::rx::{Rx, RxContext};
use crate::driver::report::stats::{Count, Latency};
use crate::driver::scheduler::{Connection, Work};
use crate::driver::settings;
use crate::driver::transfer::{Pools, Transfer};
use crate::lnet::Msg;
use crate::os::{Arc, Fifo, Queue, RunQueueEntry};
use crate::proto::channel::{Clock, Received, Role, Tag, Tx};
use crate::proto::conn::pass::{self, Polled, Steps};
use crate::proto::invariant::Invariant;
use crate::proto::phase::Phase;
use crate::proto::reason::Reason;
use crate::proto::wire::{self, Body, Message};
use crate::rdma::{Owner, RecvPage};
use core::sync::atomic::Ordering::{Relaxed, SeqCst};

/// Mapping this many bytes is about as much work as one call to LNet.
const BYTES_PER_JOB: u32 = 64 << 10;

/// The work of one pass that cannot be done under the connection's lock.
#[derive(Default)]
pub(crate) struct Jobs {
    /// Transfers to finalise, and the pools that they return to.
    finished: Queue<Transfer>,
    pools: Option<Arc<Pools>>,
    /// PUT_ACKs. They go before the requests, so that their sources never wait behind LNet.
    acks: Queue<RecvPage<RxContext>>,
    /// Requests for LNet.
    messages: Queue<RecvPage<RxContext>>,
    /// The work of mapping their pages, in [`BYTES_PER_JOB`].
    mapping: usize,
    /// There are several messages, so the pass is counted in the connection's `batches`, and must
    /// post at its end.
    is_batch: bool,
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

impl Connection for Conn {
    type Jobs = Jobs;

    fn run_entry(&self) -> &RunQueueEntry<Work<Self>> {
        &self.run_entry
    }

    #[inline(always)]
    fn pass(&self, jobs: &mut Jobs) -> bool {
        let mut state = self.state.lock();
        let passed = match (
            self.fault.load(SeqCst).checked_sub(1),
            state.session_guard(self),
        ) {
            (Some(event), _) => Err(Reason::QueueError(event)),
            (None, Some(guard)) => guard.pass(jobs),
            (None, None) => {
                match (state.machine.phase(), &state.id) {
                    // If the last packet of the handshake is lost, the first message completes it
                    // instead. The message stays pending until the ESTABLISHED event is handled.
                    (Phase::Accepting, Some(id)) => _ = id.notify_established(),
                    (Phase::Closing, _) => self.net.reaper.closing_events.wake_all(),
                    _ => {}
                }
                Ok(false)
            }
        };
        drop(state);
        passed.map_err(|reason| self.close(reason)).unwrap_or(false)
    }

    fn weight(jobs: &Jobs) -> usize {
        jobs.finished
            .len()
            .wrapping_add(jobs.messages.len())
            .wrapping_add(jobs.mapping)
    }

    #[inline(always)]
    fn run(this: &Arc<Self>, jobs: &mut Jobs) {
        while let Some(rx) = jobs.acks.pop() {
            this.start_writes(rx);
        }
        if let Some(pools) = jobs.pools.take() {
            while let Some(transfer) = jobs.finished.pop() {
                this.finish(transfer, Some(&pools));
            }
        }
        while let Some(rx) = jobs.messages.pop() {
            Self::deliver(this, rx);
        }
        jobs.mapping = 0;
        if core::mem::take(&mut jobs.is_batch) {
            this.with_session(|guard, _| {
                Invariant::Batches
                    .decrement(&mut guard.transport.batches)
                    .map_err(Reason::Broken)
            });
        }
    }

    fn deliver_late(rx: Rx) {
        Self::receive_late(rx);
    }

    #[cold]
    fn show_alive(&self) {
        self.with_session(|guard, clock| {
            // Retire the NOOPs that have completed, or there might be no room for this one.
            guard.transport.qp.poll_sends();
            guard.retire_sends(clock);
            guard.session.probe();
            Ok(())
        });
    }

    fn probe(&self) {
        self.with_session(|guard, _| {
            guard.session.probe();
            Ok(())
        });
    }

    fn ask_echo(&self) -> bool {
        let mut asked = false;
        self.with_session(|guard, _| {
            asked = guard.session.ask_echo();
            Ok(())
        });
        asked
    }
}

/// One pass of a scheduler over a connection.
struct Pass<'a> {
    guard: SessionGuard<'a>,
    jobs: &'a mut Jobs,
    clock: Clock,
}

impl Steps for Pass<'_> {
    #[inline(always)]
    fn retire_sends(&mut self) {
        self.guard.retire_sends(self.clock);
    }

    #[inline(always)]
    fn receive_one(&mut self) -> Result<Polled, Reason> {
        let (qp, session) = (&mut self.guard.transport.qp, &self.guard.session);
        match qp.next_received() {
            // The arms are alike, but the test lets the compiler strip the first of all other cases.
            Some(rx) if wire::is_plain_immediate(rx.bytes()) => self.arrived(rx),
            Some(rx) => self.arrived(rx),
            None => qp
                .take_fault()
                .map_or(Ok(Polled::Empty), |it| Err(session.handle_failure(it))),
        }
    }

    #[inline(always)]
    fn post_queued(&mut self) -> Result<(), Reason> {
        self.guard.post_queued(self.clock)
    }
}

impl Pass<'_> {
    #[inline(always)]
    fn arrived(&mut self, mut rx: Rx) -> Result<Polled, Reason> {
        let guard = &mut self.guard;
        let message = Message::decode_chain(rx.bytes(), rx.more())?;
        let size = rx.bytes().len().wrapping_add(message.spill as usize);
        guard
            .conn
            .trace
            .message(false, message.body.kind() as u8, message.credits, size);
        let (token, to_map) = match (
            guard.session.handle_message(&message, self.clock.now)?,
            message.body.header(),
        ) {
            (Received::Request(token), Some(header)) => {
                guard.count(Count::MessagesReceived, 1);
                if token.needs_reply() {
                    (token, header.bulk_len())
                } else {
                    guard.count(Count::BytesReceived, header.payload_len().into());
                    (token, 0)
                }
            }
            (Received::Acked(token, source), _) => {
                let jobs = (source.state().len / BYTES_PER_JOB).wrapping_add(1);
                self.jobs.mapping = self.jobs.mapping.wrapping_add(jobs as usize);
                (rx.context.token, rx.context.source) = (Some(token), Some(source));
                self.jobs.acks.push(rx);
                return Ok(Polled::Collected);
            }
            _ => {
                if let Body::End { cookie, .. } = message.body {
                    let invalidation = guard.transport.qp.invalidation(&mut rx);
                    let transfer = guard.session.tx_mut(cookie);
                    if let Some(transfer) = transfer.filter(|it| it.state().role.is_target()) {
                        transfer.invalidation = invalidation;
                    }
                }
                return guard.repost(rx).map(|()| Polled::Handled);
            }
        };
        rx.context.token = Some(token);
        self.jobs.mapping = self
            .jobs
            .mapping
            .wrapping_add((to_map / BYTES_PER_JOB) as usize);
        self.jobs.messages.push(rx);
        Ok(Polled::Collected)
    }
}

impl SessionGuard<'_> {
    #[inline(always)]
    fn retire_sends(&mut self, clock: Clock) {
        while let Some((tag, memory)) = self.transport.qp.next_sent() {
            self.session
                .handle_sent(tag, clock, |transfer| transfer.memory.restore(memory));
        }
    }

    /// Processes this connection's completions. Returns `true` if work remains and the caller must
    /// queue it again. Even after an error, the caller must run `jobs`.
    #[inline(always)]
    fn pass(self, jobs: &mut Jobs) -> Result<bool, Reason> {
        let (polled, clock, conn) = (self.transport.qp.poll(), settings::clock(), self.conn);
        if polled {
            self.session.handle_activity(clock.now);
        }
        let mut steps = Pass {
            guard: self,
            jobs,
            clock,
        };
        let ran = pass::run(&mut steps);
        let Pass {
            mut guard, jobs, ..
        } = steps;
        guard.collect_finished(jobs, clock);
        if jobs.messages.len() > 1 {
            (jobs.is_batch, guard.transport.batches) =
                (true, guard.transport.batches.wrapping_add(1));
        }
        let again = ran?;
        if polled && conn.peer.nid != conn.net.local.nid {
            conn.peer.net_cpt.last_heard.store(clock.now.0, Relaxed);
        }
        if again || !guard.session.is_draining() {
            return Ok(again);
        }
        if !guard.transport.qp.catch_up() {
            return Ok(true);
        }
        guard.session.handle_empty().map(|()| false)
    }

    /// Counts the transfers that have ended, and moves them to `jobs`.
    #[inline(always)]
    fn collect_finished(&mut self, jobs: &mut Jobs, clock: Clock) {
        if !self.session.channel().has_finished() {
            return;
        }
        jobs.finished = self.session.take_finished();
        jobs.pools = Some(self.transport.pools.clone());
        for state in jobs.finished.iter().map(Tx::state) {
            let Ok(bytes) = state.outcome else {
                continue;
            };
            let kind = match state.role {
                Role::Immediate => Latency::Send,
                _ => Latency::Bulk,
            };
            self.conn
                .counters
                .record(kind, clock.now.since(state.began));
            match state.role.is_sink() {
                true => self.count(Count::BytesReceived, bytes.into()),
                false => self.count(Count::BytesSent, bytes.into()),
            }
            if state.role.is_ours() {
                self.count(Count::MessagesSent, 1);
            }
        }
    }
}
