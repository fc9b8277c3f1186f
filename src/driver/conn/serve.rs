// SPDX-License-Identifier: GPL-2.0

//! A scheduler's turn with a connection: a batch of completions, then the calls to LNet.
//!
//! Whoever holds the connection's one [`Place`] polls its completion queue. The queue is armed
//! only when that is given up, so a busy connection raises no interrupts.

use super::receive::{Note, Rx};
use super::{Conn, Open};
use crate::driver::adapter::SharedQueue;
use crate::driver::settings;
use crate::driver::stats::Count;
use crate::driver::stock::Stock;
use crate::driver::transfer::Transfer;
use crate::driver::wake::Place;
use crate::lnet::Msg;
use crate::os::alloc::Slice;
use crate::os::{self, Arc, Node};
use crate::proto::channel::{Clock, Finished, Received, Role, Tag, Ticket, Violation};
use crate::proto::lifecycle::Phase;
use crate::proto::reason::Reason;
use crate::proto::wire::{Body, Message, LNET_HEADER_SIZE};
use crate::rdma::{Completion, Owner, Revoked, BATCH};
use core::sync::atomic::Ordering::SeqCst;

/// With this much to do, another scheduler may poll the connection meanwhile.
const WORTH_SHARING: usize = 8;
/// With no more than this to do, the connection will probably be idle afterwards.
const LIGHT: usize = 2;

pub(super) enum Turn {
    Idle(Place),
    /// Queued or being served.
    Busy,
    /// Likewise, and there is news that the scheduler may have missed.
    Again,
    Retired,
}

/// Work that cannot be done under the connection's lock.
enum Job {
    Deliver {
        rx: Rx,
        ticket: Ticket,
        header: [u8; LNET_HEADER_SIZE],
        rdma: bool,
    },
    /// A PUT_ACK has come for this source.
    Write(Rx, Ticket, Node<Transfer>),
    Finish(Finished<Node<Transfer>>),
}

/// A scheduler's room for one batch.
pub(in crate::driver) struct Jobs {
    slots: Slice<Option<Job>>,
    len: usize,
}

impl Jobs {
    pub(in crate::driver) fn new() -> os::Result<Self> {
        // Each completion can bring a message, and finish several.
        Ok(Self {
            slots: Slice::new(2 * BATCH)?,
            len: 0,
        })
    }

    /// Adds what `next` makes for as long as there is room. Says whether it ran out of room.
    fn fill(
        &mut self,
        mut next: impl FnMut() -> Result<Option<Job>, Reason>,
    ) -> Result<bool, Reason> {
        while let Some(slot) = self.slots.get_mut(self.len) {
            *slot = next()?;
            if slot.is_none() {
                return Ok(false);
            }
            self.len = self.len.saturating_add(1);
        }
        Ok(true)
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
    type Note = Note;

    fn completion(&self) {
        self.schedule();
    }

    fn broken(&self, event: u32) {
        self.fault.store(event.saturating_add(1), SeqCst);
        self.schedule();
    }
}

impl Open<'_> {
    /// Handles a batch of completions, and says whether to come back without being called.
    fn harvest(&mut self, jobs: &mut Jobs) -> Result<bool, Reason> {
        let polled = self
            .fabric
            .qp
            .poll()
            .map_err(|errno| Reason::Local("poll", errno))?;
        let clock = settings::clock();
        let mut full = false;
        if polled > 0 {
            self.conn
                .peer
                .lane
                .counters
                .add(Count::Completions, polled as u64);
            self.session.last_alive = clock.now;
            self.session.mute = false;
        }
        full |= jobs.fill(|| self.next_arrival(clock))?;
        self.pump(clock)?;
        full |= jobs.fill(|| Ok(self.next_finished(clock)))?;

        if self.session.draining && !full && polled < BATCH {
            return Err(Reason::PeerClosed);
        }
        let polling =
            clock.now.since(self.session.last_alive) < settings::busy_poll() && !os::need_resched();
        if polled > 0 || jobs.len > 0 || polling {
            return Ok(true);
        }
        self.fabric
            .qp
            .arm()
            .map_err(|errno| Reason::Local("arm a completion queue", errno))
    }

    /// Takes completions until one leaves something to do.
    fn next_arrival(&mut self, clock: Clock) -> Result<Option<Job>, Reason> {
        while let Some(completion) = self.fabric.qp.next() {
            match completion {
                Completion::Sent(tag, cargo) => self.session.sent(tag, cargo, clock),
                Completion::Received(rx, revoked) => {
                    if let Some(job) = self.arrived(rx, revoked)? {
                        return Ok(Some(job));
                    }
                }
                Completion::Failed(status) => {
                    // On iWARP the peer's disconnect flushes our queues before it is reported.
                    let leaving = self.session.draining || self.fabric.is_iwarp();
                    return Err(Reason::of_completion(status, leaving));
                }
            }
        }
        Ok(None)
    }

    fn arrived(&mut self, rx: Rx, revoked: Option<Revoked>) -> Result<Option<Job>, Reason> {
        let message = Message::decode(rx.bytes())
            .map_err(|why| Reason::Protocol(Violation::Malformed(why)))?;
        self.conn
            .subject()
            .message(false, &message, rx.bytes().len());
        let received = self
            .session
            .channel
            .receive(&message)
            .map_err(Reason::Protocol)?;
        match (received, message.body) {
            (Received::Acked(ticket, transfer), _) => Ok(Some(Job::Write(rx, ticket, transfer))),
            (
                Received::Request(ticket),
                Body::Immediate { header, .. }
                | Body::PutReq { header, .. }
                | Body::GetReq { header, .. },
            ) => {
                let rdma = ticket.needs_reply();
                self.count(Count::MessagesReceived, 1);
                if !rdma {
                    self.count(Count::BytesReceived, header.payload_len().into());
                }
                let header = *header.0;
                Ok(Some(Job::Deliver {
                    rx,
                    ticket,
                    header,
                    rdma,
                }))
            }
            (_, body) => {
                if let Body::End { cookie, .. } = body {
                    self.session
                        .channel
                        .item_mut(cookie)
                        .into_iter()
                        .zip(revoked)
                        .for_each(|(transfer, proof)| transfer.revoked = Some(proof));
                }
                self.repost(rx).map(|()| None)
            }
        }
    }

    fn next_finished(&mut self, clock: Clock) -> Option<Job> {
        let finished = self.session.channel.pop_finished()?;
        let (role, counters) = (finished.role, &self.conn.peer.lane.counters);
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
struct Supplies {
    /// The batch has jobs, and so holds a cork.
    corked: bool,
    stock: Option<Arc<Stock>>,
    /// A shared receive queue that is running low.
    thirsty: Option<Arc<SharedQueue>>,
}

impl Conn {
    /// Sees to it that a scheduler will look at the connection. Any context.
    pub(super) fn schedule(&self) {
        let place = self
            .turn
            .with(|turn| match core::mem::replace(turn, Turn::Again) {
                Turn::Idle(place) => {
                    *turn = Turn::Busy;
                    Some(place)
                }
                Turn::Retired => {
                    *turn = Turn::Retired;
                    None
                }
                Turn::Busy | Turn::Again => None,
            });
        if let Some(place) = place {
            self.peer.lane.counters.add(Count::Wakeups, 1);
            self.peer.lane.queue.push(place);
        }
    }

    /// Gives up the turn, or queues for another if there is news.
    fn rest(&self, place: Place) {
        let (place, again) = self.turn.with(|turn| match turn {
            Turn::Busy => {
                *turn = Turn::Idle(place);
                (None, false)
            }
            Turn::Again => {
                *turn = Turn::Busy;
                (Some(place), true)
            }
            Turn::Idle(_) | Turn::Retired => (Some(place), false),
        });
        if let Some(place) = place.filter(|_| again) {
            self.peer.lane.queue.push_back_quietly(place);
        }
    }

    /// Takes one turn. Sleeps, and may call the driver.
    pub(in crate::driver) fn serve(place: Place, jobs: &mut Jobs) {
        let this = Arc::clone(&place);
        let (queue, mut supplies) = (&this.peer.lane.queue, Supplies::default());
        let mut again = this.harvest(jobs, &mut supplies);
        if again && jobs.len <= LIGHT {
            // Look again now, instead of coming back through the run queue only to arm.
            Self::work(&this, jobs, &mut supplies);
            again = this.harvest(jobs, &mut supplies);
        }
        let place = if again && jobs.len >= WORTH_SHARING {
            queue.push(place);
            None
        } else {
            Some(place)
        };
        Self::work(&this, jobs, &mut supplies);
        if supplies.corked {
            this.with_open(|open| open.session.corks = open.session.corks.saturating_sub(1));
        }
        match place {
            Some(place) if again => queue.push_back_quietly(place),
            Some(place) => this.rest(place),
            None => {}
        }
    }

    fn work(this: &Arc<Self>, jobs: &mut Jobs, supplies: &mut Supplies) {
        // If there is no memory now, the next batch tries again.
        let _ = supplies.thirsty.take().map(|thirsty| thirsty.refill());
        let stock = supplies.stock.take();
        for job in jobs.drain() {
            match job {
                Job::Deliver {
                    rx,
                    ticket,
                    header,
                    rdma,
                } => Self::deliver(this, rx, ticket, &header, rdma),
                Job::Write(rx, ticket, transfer) => {
                    let (_, len) = transfer.request;
                    this.start(rx, ticket, transfer, len);
                }
                Job::Finish(finished) => {
                    this.finish(finished.item, stock.as_deref(), finished.outcome)
                }
            }
        }
    }

    /// Ends the last batch, if `supplies` had one, and begins the next. Says whether to come back
    /// without being called.
    fn harvest(&self, jobs: &mut Jobs, supplies: &mut Supplies) -> bool {
        let harvested = self.try_harvest(jobs, supplies);
        self.close_on(harvested.map(drop));
        harvested.unwrap_or(false)
    }

    fn try_harvest(&self, jobs: &mut Jobs, supplies: &mut Supplies) -> Result<bool, Reason> {
        let mut state = self.state.lock();
        if let Some(event) = self.fault.load(SeqCst).checked_sub(1) {
            return Err(Reason::QueueError(event));
        }
        if let (Phase::Accepting, Some(id)) = (state.phase, &state.id) {
            // The message stays where it is until the connection manager has caught up.
            id.notify_established();
        }
        let Some(mut open) = state.open(self) else {
            return Ok(false);
        };
        let again = open.harvest(jobs);
        let others = open.session.corks.saturating_sub(supplies.corked.into());
        supplies.corked = jobs.len > 0;
        open.session.corks = others.saturating_add(supplies.corked.into());
        if supplies.corked {
            supplies.stock = Some(open.fabric.stock.clone());
            supplies.thirsty = open
                .fabric
                .share
                .as_ref()
                .map(|share| &share.queue)
                .filter(|queue| queue.is_low())
                .cloned();
        }
        again
    }
}
