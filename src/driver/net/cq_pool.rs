// SPDX-License-Identifier: GPL-2.0

//! The pool of completion queues (CQs) that a net's connections share on one CPU partition.
//!
//! The `NetCpt::cqs` mutex protects the pool.

use super::conn::Conn;
use super::cq_poll::{CqPoller, CqWaker};
use super::refill::{self, is_same, SharedRq};
use super::scheduler::Work;
use super::NetCpt;
use crate::base::errno::Errno;
use crate::base::queues::Queues;
use crate::base::time::Instant;
use crate::driver::dev::Pools;
use crate::os::{alloc, pin_init, Arc, Fifo, Node, Result, RunQueueEntry, UserCount};
use crate::proto::sizing;
use crate::rdma::{Cq, CqReservation};

/// How many CQs a partition spreads its first connections over, if it has the CPUs and the adapter
/// has the completion vectors.
const SPREAD: u32 = 4;

/// A CQ in a partition's pool, and the number of connections that use it. Dropping it sleeps.
pub(super) struct SharedCq {
    pub(super) cq: Arc<Cq<Conn>>,
    waker: Arc<CqWaker>,
    pollers: Arc<UserCount>,
    pub(super) users: u32,
    /// The net's configured queue depth.
    pub(super) depth: u16,
}

impl Drop for SharedCq {
    fn drop(&mut self) {
        self.waker.run_entry.retire();
        self.pollers.drain();
    }
}

/// What a new connection needs from its CQ and SRQ.
pub(super) struct CqRequest<'a> {
    pub(super) pools: &'a Pools,
    pub(super) sizes: Queues,
    /// The net's configured queue depth, and the largest message to receive.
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
        // If arming fails the CQ is marked as failed, and the first reservation on it fails.
        cq.arm();
        Ok(SharedCq {
            cq,
            waker,
            pollers,
            users: 0,
            depth: wanted.depth,
        })
    }

    /// Reserves CQ entries for a new queue pair, in the CQ with the fewest users or in a new one.
    /// Sleeps.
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

/// Counts one connection as a user of a CQ, which leaves the pool with its last user. Dropping it
/// sleeps.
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
