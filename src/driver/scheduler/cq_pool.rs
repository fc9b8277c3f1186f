// SPDX-License-Identifier: GPL-2.0

//! The pool of completion queues (CQs) that a net's connections share on one CPU partition, and
//! the shared receive queues (SRQs) that those serve.
//!
//! The `NetCpt::cqs` mutex protects the pool.

use super::work::{Connection, CqPoller, CqWaker, Work};
use super::NetCpt;
use crate::base::errno::Errno;
use crate::base::queues::Queues;
use crate::base::time::Instant;
use crate::driver::transfer::Pools;
use crate::os::alloc::{self, BoxedSlice};
use crate::os::{params, Arc, Fifo, Node, Queue, Result, RunQueueEntry, UserCount, Wakeup};
use crate::proto::sizing;
use crate::rdma::{Cq, CqReservation, Owner, Srq, BATCH};

/// How many CQs a partition spreads its first connections over, if it has the CPUs and the adapter
/// has the completion vectors.
const SPREAD: u32 = 4;

/// A CQ in a partition's pool, and the number of connections that use it. Dropping it sleeps.
pub(super) struct SharedCq<C: Connection> {
    cq: Arc<Cq<C>>,
    waker: Arc<CqWaker<C>>,
    pollers: Arc<UserCount>,
    users: u32,
    /// The net's configured queue depth.
    depth: u16,
}

impl<C: Connection> Drop for SharedCq<C> {
    fn drop(&mut self) {
        self.waker.run_entry.retire();
        self.pollers.drain();
    }
}

/// What a new connection needs from its CQ and SRQ.
pub(crate) struct CqRequest<'a> {
    pub(crate) pools: &'a Pools,
    pub(crate) sizes: Queues,
    /// The net's configured queue depth, and the largest message to receive.
    pub(crate) depth: u16,
    pub(crate) max_message: u32,
}

/// The size of an SRQ: one less than a power of two, to which adapters round their rings. iWARP
/// needs more, because a message that finds no buffer ends its connection.
const CAPACITY: u32 = 1023;
const IWARP_CAPACITY: u32 = 8191;

type SharedRq<C> = Arc<Srq<<C as Owner>::RxContext>>;

fn is_same<T>(one: Option<&Arc<T>>, other: Option<&Arc<T>>) -> bool {
    match (one, other) {
        (Some(one), Some(other)) => Arc::ptr_eq(one, other),
        (one, other) => one.is_none() && other.is_none(),
    }
}

/// An SRQ, together with its partition's list of CQs, in which those that serve it are found.
pub(super) struct Group<'a, C: Connection> {
    pub(super) srq: &'a SharedRq<C>,
    all: &'a Queue<SharedCq<C>>,
}

impl<'a, C: Connection> Group<'a, C> {
    /// One group for each SRQ.
    pub(super) fn each(all: &'a Queue<SharedCq<C>>) -> impl Iterator<Item = Self> {
        all.iter().filter_map(move |shared| {
            let srq = shared.cq.srq()?;
            let group = Self { srq, all };
            core::ptr::eq(group.cqs().next()?, shared).then_some(group)
        })
    }

    /// The CQs of the connections that use this SRQ.
    fn cqs(&self) -> impl Iterator<Item = &'a SharedCq<C>> {
        let srq = self.srq;
        self.all
            .iter()
            .filter(move |shared| is_same(shared.cq.srq(), Some(srq)))
    }

    fn users(&self) -> u32 {
        let users = self.cqs().map(|shared| shared.users);
        users.fold(0, u32::saturating_add)
    }

    fn poll(&self) {
        self.cqs().for_each(|shared| shared.cq.flush());
    }

    /// Posts the receives that the SRQ lacks. Sleeps.
    pub(super) fn refill(&self) -> Result {
        let (users, iwarp) = (self.users(), self.srq.pd().device().attrs.iwarp);
        let depth = self.cqs().next().map_or(0, |shared| shared.depth);
        let floor = sizing::shared_receives(depth, users, iwarp);
        self.srq.refill(floor, users, || self.poll())
    }

    /// Passes `visit` each connection that uses the SRQ, until it returns `true`.
    pub(super) fn any_conn(&self, mut visit: impl FnMut(&C) -> bool) -> bool {
        self.cqs().any(|shared| shared.cq.any_owner(&mut visit))
    }
}

/// The shared receive queue for a new connection, or `None` if it gets a private one. Sleeps.
fn choose<C: Connection>(
    all: &Queue<SharedCq<C>>,
    wanted: &CqRequest<'_>,
    refiller: &Arc<Wakeup>,
) -> Option<SharedRq<C>> {
    let (pd, attrs) = (&wanted.pools.pd, &wanted.pools.pd.device().attrs);
    if !attrs.driver.shares_receives(params::use_srq()) || attrs.max_srq_wr == 0 {
        return None;
    }
    let chain = sizing::pages(wanted.max_message, attrs.max_srq_sge);
    let suits = |group: &Group<'_, C>| {
        let srq = group.srq;
        Arc::ptr_eq(srq.pd(), pd)
            && srq.chain() == chain
            && group.users() < srq.max_users()
            && !srq.needs_replacement(|| group.poll())
    };
    if let Some(group) = Group::each(all).find(suits) {
        return Some(group.srq.clone());
    }
    let capacity = if attrs.iwarp {
        IWARP_CAPACITY
    } else {
        CAPACITY
    };
    let capacity = capacity.min(attrs.limits.max_cqe.saturating_sub(wanted.sizes.send));
    // An adapter can run out of shared queues, and still have room for a private one.
    Srq::new(pd, capacity, chain, wanted.pools.node, refiller).ok()
}

impl<C: Connection> NetCpt<C> {
    fn new_cq(
        this: &Arc<Self>,
        wanted: &CqRequest<'_>,
        srq: Option<&SharedRq<C>>,
        entries: u32,
        index: u32,
    ) -> Result<SharedCq<C>> {
        let waker = alloc::arc(CqWaker {
            run_entry: RunQueueEntry::new(),
            run_queue: this.queue.clone(),
        })?;
        let cpu = this.cpt.cpu(index.into());
        let cq = Cq::new(&wanted.pools.pd, srq.cloned(), entries, cpu, waker.clone())?;
        let pollers = UserCount::new()?;
        let poller = CqPoller {
            cq: cq.clone(),
            waker: waker.clone(),
            counters: this.counters.clone(),
            last_busy: Instant::PAST,
            behind: BoxedSlice::new(BATCH)?,
            _user: UserCount::enter(&pollers).ok_or(Errno::EINVAL)?,
        };
        waker.run_entry.begin(Node::with(|| Work::Cq(poller))?);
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
    pub(crate) fn reserve_cq(
        this: &Arc<Self>,
        wanted: &CqRequest<'_>,
    ) -> Result<(CqReservation<C>, CqUser<C>)> {
        let (pd, attrs) = (&wanted.pools.pd, &wanted.pools.pd.device().attrs);
        let mut cqs = this.cqs.lock();
        let srq = choose(&cqs, wanted, &this.refiller);
        let own = wanted.sizes.own_completions(srq.is_some());
        let suits = |shared: &&SharedCq<C>| {
            Arc::ptr_eq(shared.cq.pd(), pd) && is_same(shared.cq.srq(), srq.as_ref())
        };
        let count = cqs.iter().filter(suits).count() as u32;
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
                let receives = srq.as_ref().map_or(0, |srq| srq.capacity());
                let needed = own.saturating_add(receives);
                let mut entries = sizing::completions(own, receives, &attrs.limits);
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
        let filled = srq.map_or(Ok(()), |srq| {
            Group {
                srq: &srq,
                all: &cqs,
            }
            .refill()
        });
        drop(cqs);
        filled.map(|()| (reservation, cq_user))
    }
}

/// Counts one connection as a user of a CQ, which leaves the pool with its last user. Dropping it
/// sleeps.
pub(crate) struct CqUser<C: Connection> {
    cq: Arc<Cq<C>>,
    net_cpt: Arc<NetCpt<C>>,
}

impl<C: Connection> Drop for CqUser<C> {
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
