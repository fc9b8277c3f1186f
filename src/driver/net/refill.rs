// SPDX-License-Identifier: GPL-2.0

//! A net's shared receive queues: choosing one for a new connection, and the thread that keeps them
//! full.
//!
//! That thread never calls LNet, so peers find buffers even while every scheduler is held up there.

use super::conn::Conn;
use super::cq_pool::{CqRequest, SharedCq};
use super::rx::RxContext;
use super::NetCpt;
use crate::base::time::{Duration, Instant};
use crate::driver::settings::HOUSEKEEPING_PERIOD;
use crate::os::{self, params, Arc, Fifo, Queue, Result, Running, Wakeup};
use crate::proto::sizing;
use crate::rdma::Srq;

/// The size of an SRQ: one less than a power of two, to which adapters round their rings. iWARP
/// needs more, because a message that finds no buffer ends its connection.
const CAPACITY: u32 = 2047;
const IWARP_CAPACITY: u32 = 8191;
/// How long an SRQ must be little used before its target shrinks.
const SHRINK_PERIOD: Duration = Duration::secs(10);

pub(super) type SharedRq = Arc<Srq<RxContext>>;

pub(super) fn is_same(one: Option<&SharedRq>, other: Option<&SharedRq>) -> bool {
    match (one, other) {
        (Some(one), Some(other)) => Arc::ptr_eq(one, other),
        (one, other) => one.is_none() && other.is_none(),
    }
}

/// An SRQ, together with its partition's list of CQs, in which those that serve it are found.
#[derive(Clone, Copy)]
struct Group<'a> {
    srq: &'a SharedRq,
    all: &'a Queue<SharedCq>,
}

impl<'a> Group<'a> {
    /// One group for each SRQ.
    fn each(all: &'a Queue<SharedCq>) -> impl Iterator<Item = Self> {
        all.iter().filter_map(move |shared| {
            let srq = shared.cq.srq()?;
            let group = Self { srq, all };
            core::ptr::eq(group.cqs().next()?, shared).then_some(group)
        })
    }

    /// The CQs of the connections that use this SRQ.
    fn cqs(self) -> impl Iterator<Item = &'a SharedCq> {
        let draws = move |shared: &&SharedCq| is_same(shared.cq.srq(), Some(self.srq));
        self.all.iter().filter(draws)
    }

    fn users(self) -> u32 {
        let users = self.cqs().map(|shared| shared.users);
        users.fold(0, u32::saturating_add)
    }

    fn poll(self) {
        self.cqs().for_each(|shared| shared.cq.flush());
    }

    fn refill(self) -> Result {
        let (users, iwarp) = (self.users(), self.srq.pd().device().attrs.iwarp);
        let depth = self.cqs().next().map_or(0, |shared| shared.depth);
        let floor = sizing::shared_receives(depth, users, iwarp);
        self.srq.refill(floor, users, || self.poll())
    }

    /// Has every connection send a NOOP, to find those whose queue pairs have failed.
    fn probe(self) {
        for shared in self.cqs() {
            shared.cq.for_each_owner(|conn: &Conn| conn.probe());
        }
    }
}

/// The shared receive queue for a new connection, or `None` if it gets a private one. Sleeps.
pub(super) fn choose(
    all: &Queue<SharedCq>,
    wanted: &CqRequest<'_>,
    refiller: &Arc<Wakeup>,
) -> Option<SharedRq> {
    let (pd, attrs) = (&wanted.pools.pd, &wanted.pools.pd.device().attrs);
    if !attrs.driver.shares_receives(params::use_srq()) || attrs.max_srq_wr == 0 {
        return None;
    }
    let chain = sizing::pages(wanted.max_message, attrs.max_srq_sge);
    let suits = |group: &Group<'_>| {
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

/// Posts the buffers that `srq` lacks now that it has one more user. Sleeps.
pub(super) fn admit(all: &Queue<SharedCq>, srq: &SharedRq) -> Result {
    Group { srq, all }.refill()
}

impl NetCpt {
    /// Refills each of the partition's SRQs, after lowering its target if `shrink`. Whatever fails
    /// is left to the next call. Sleeps.
    fn refill(&self, shrink: bool) {
        for group in Group::each(&self.cqs.lock()) {
            if group.srq.take_error() {
                group.probe();
            }
            if shrink {
                group.srq.shrink();
            }
            let _ = group.refill();
        }
    }

    /// The number of the partition's CQs, and of the receives posted to its SRQs. Sleeps.
    pub(crate) fn queue_counts(&self) -> (usize, usize) {
        let cqs = self.cqs.lock();
        let waiting = Group::each(&cqs).map(|group| group.srq.waiting() as usize);
        (cqs.len(), waiting.fold(0, usize::saturating_add))
    }
}

/// The body of a net's `kiblnd_refill` thread. The net's SRQs signal `wakeup` when they run low.
pub(crate) fn run_refiller(cpts: &[Arc<NetCpt>], wakeup: &Wakeup, running: &Running) {
    let mut shrink_at = Instant::PAST;
    while !running.should_stop() {
        let shrink = os::now() >= shrink_at;
        if shrink {
            shrink_at = os::now().after(SHRINK_PERIOD);
        }
        cpts.iter().for_each(|net_cpt| net_cpt.refill(shrink));
        wakeup.wait(running, HOUSEKEEPING_PERIOD);
    }
}
