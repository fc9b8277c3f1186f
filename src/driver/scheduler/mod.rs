// SPDX-License-Identifier: GPL-2.0

//! The schedulers' side of a net: its run queues, completion queues and shared receive queues.
//!
//! Nothing here knows a connection except as a [`Connection`].

mod cq_pool;
mod refill;
mod work;

pub(crate) use cq_pool::{CqRequest, CqUser};
pub(crate) use refill::run_refiller;
pub(crate) use work::{Connection, Work};

use crate::driver::report::stats::Counters;
use crate::lnet::cpt::Cpt;
use crate::os::alloc;
use crate::os::{
    new_mutex, pin_data, pin_init, Arc, Gauge, Mutex, Queue, Result, RunQueue, Wakeup,
};
use core::sync::atomic::AtomicU64;
use cq_pool::SharedCq;

/// A net's run queue and completion queues on one CPU partition (CPT).
#[pin_data]
pub(crate) struct NetCpt<C: Connection> {
    pub(crate) cpt: Cpt,
    pub(crate) queue: Arc<RunQueue<Work<C>>>,
    pub(crate) counters: Counters,
    #[pin]
    cqs: Mutex<Queue<SharedCq<C>>>,
    /// Wakes the thread that keeps the net's shared receive queues full.
    refiller: Arc<Wakeup>,
    /// When a connection to another node last had a successful completion.
    pub(crate) last_heard: AtomicU64,
    /// The messages of LNet's that wait for broken connections to be resumed.
    pub(crate) held_messages: Gauge,
}

impl<C: Connection> NetCpt<C> {
    pub(crate) fn new(
        cpt: Cpt,
        queue: &Arc<RunQueue<Work<C>>>,
        counters: &Counters,
        refiller: &Arc<Wakeup>,
    ) -> Result<Arc<Self>> {
        alloc::shared(pin_init!(Self {
            cpt,
            cqs <- new_mutex!(Queue::default(), "ko2iblnd::cqs"),
            queue: queue.clone(),
            counters: counters.clone(),
            refiller: refiller.clone(),
            last_heard: AtomicU64::new(0),
            held_messages: Gauge::new(),
        }))
    }
}
