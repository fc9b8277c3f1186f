// SPDX-License-Identifier: GPL-2.0

//! The completion queues of a net's connections on one CPU partition, and a scheduler's turn with one.

use super::conn::Conn;
use super::poller::{Jobs, Work};
use super::refill::{self, is_same, SharedRq};
use super::NetCpt;
use crate::base::errno::Errno;
use crate::base::queues::Queues;
use crate::base::time::Instant;
use crate::driver::dev::Pools;
use crate::driver::report::stats::Count;
use crate::driver::settings;
use crate::os::{self, alloc, pin_data, pin_init};
use crate::os::{Arc, Fifo, Node, Result, RunQueue, RunQueueEntry, UserCount, UserRef};
use crate::proto::sizing;
use crate::rdma::{Cq, CqReservation, Notify, BATCH};

/// The completion queues that a partition spreads its first connections over, if it has the CPUs and
/// the adapter has the vectors.
const SPREAD: u32 = 4;
/// Full batches after which a completion queue waits its turn behind the connections.
const BURST: usize = 8;

/// Brings a completion queue to the schedulers.
#[pin_data]
struct CqWaker {
    #[pin]
    run_entry: RunQueueEntry<Work>,
    run_queue: Arc<RunQueue<Work>>,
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
    cq: Arc<Cq<Conn>>,
    waker: Arc<CqWaker>,
    net_cpt: Arc<NetCpt>,
    /// When it last gave anything, if `busy_poll` is set.
    last_busy: Instant,
    /// Last, so that no scheduler is left to destroy a queue on a stuck adapter.
    _user: UserRef,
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

/// A completion queue that connections use. Dropping it sleeps.
pub(super) struct SharedCq {
    pub(super) cq: Arc<Cq<Conn>>,
    waker: Arc<CqWaker>,
    pollers: Arc<UserCount>,
    pub(super) users: u32,
    /// The net's own queue depth.
    pub(super) depth: u16,
}

impl Drop for SharedCq {
    fn drop(&mut self) {
        self.waker.run_entry.retire();
        self.pollers.drain();
    }
}

/// What a new connection needs.
pub(super) struct CqRequest<'a> {
    pub(super) pools: &'a Pools,
    pub(super) sizes: Queues,
    /// The net's own queue depth, and the largest message to receive.
    pub(super) depth: u16,
    pub(super) max_message: u32,
}

impl NetCpt {
    fn new_cq(
        this: &Arc<Self>,
        wanted: &CqRequest<'_>,
        srq: Option<&SharedRq>,
        entries: u32,
        index: u32,
    ) -> Result<SharedCq> {
        let waker = alloc::shared(pin_init!(CqWaker {
            run_entry <- RunQueueEntry::new(),
            run_queue: this.queue.clone(),
        }))?;
        let cpu = this.cpt.cpu(index.into());
        let cq = Cq::new(&wanted.pools.pd, srq.cloned(), entries, cpu, waker.clone())?;
        let pollers = UserCount::new()?;
        let poller = CqPoller {
            cq: cq.clone(),
            waker: waker.clone(),
            net_cpt: this.clone(),
            last_busy: Instant::PAST,
            _user: UserCount::enter(&pollers).ok_or(Errno::EINVAL)?,
        };
        waker.run_entry.begin(Node::with(|| Work::Queue(poller))?);
        // If that fails, its first user hears of it.
        cq.arm();
        Ok(SharedCq {
            cq,
            waker,
            pollers,
            users: 0,
            depth: wanted.depth,
        })
    }

    /// Finds room for a queue pair, in the least used completion queue or in a new one. Sleeps.
    pub(super) fn reserve_cq(
        this: &Arc<Self>,
        wanted: &CqRequest<'_>,
    ) -> Result<(CqReservation<Conn>, CqUser)> {
        let (pd, attrs) = (&wanted.pools.pd, &wanted.pools.pd.device().attrs);
        let mut cqs = this.cqs.lock();
        let srq = refill::choose(&cqs, wanted, &this.refiller);
        let own = wanted.sizes.own_completions(srq.is_some());
        let suits = |shared: &&SharedCq| {
            Arc::ptr_eq(shared.cq.pd(), pd) && is_same(shared.cq.srq(), srq.as_ref())
        };
        let (count, entries) =
            cqs.iter()
                .filter(suits)
                .fold((0u32, 0u32), |(count, entries), shared| {
                    (
                        count.saturating_add(1),
                        entries.saturating_add(shared.cq.entries()),
                    )
                });
        let spread = count >= SPREAD.min(this.cpt.cpus()).min(attrs.vectors);
        let candidates = cqs.iter().filter(suits).filter(|_| spread);
        let best = candidates
            .filter_map(|shared| Some((shared, Cq::reserve(&shared.cq, own)?)))
            .min_by_key(|(shared, _)| shared.users)
            .map(|(shared, reservation)| (shared.cq.clone(), reservation));
        let found = best.and_then(|(cq, reservation)| {
            Some((
                cqs.remove(|shared| Arc::ptr_eq(&shared.cq, &cq))?,
                reservation,
            ))
        });
        let (mut shared, reservation) = match found {
            Some(found) => found,
            None => {
                let needed = own.saturating_add(srq.as_ref().map_or(0, |srq| srq.capacity()));
                let mut entries = sizing::completions(needed, entries, &attrs.limits);
                let shared = loop {
                    let made = Self::new_cq(this, wanted, srq.as_ref(), entries, count);
                    match sizing::fewer_completions(entries, needed) {
                        Some(fewer) if made.is_err() => entries = fewer,
                        _ => break made?,
                    }
                };
                let reservation = Cq::reserve(&shared.cq, own).ok_or(Errno::EIO)?;
                (Node::with(|| shared)?, reservation)
            }
        };
        shared.users = shared.users.saturating_add(1);
        let cq_user = CqUser {
            cq: shared.cq.clone(),
            net_cpt: this.clone(),
        };
        cqs.push(shared);
        let filled = srq.map_or(Ok(()), |srq| refill::admit(&cqs, &srq));
        drop(cqs);
        filled.map(|()| (reservation, cq_user))
    }
}

/// One connection's use of a completion queue, which goes with the last. Dropping it sleeps.
pub(super) struct CqUser {
    cq: Arc<Cq<Conn>>,
    net_cpt: Arc<NetCpt>,
}

impl Drop for CqUser {
    fn drop(&mut self) {
        let mut cqs = self.net_cpt.cqs.lock();
        let Some(mut shared) = cqs.remove(|shared| Arc::ptr_eq(&shared.cq, &self.cq)) else {
            return;
        };
        shared.users = shared.users.saturating_sub(1);
        if shared.users > 0 {
            return cqs.push(shared);
        }
        drop(cqs);
    }
}
