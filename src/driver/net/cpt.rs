// SPDX-License-Identifier: GPL-2.0

//! The state that a net keeps for each CPU partition (CPT).

use super::cq_pool::SharedCq;
use super::scheduler::Work;
use crate::driver::report::stats::Counters;
use crate::lnet::cpt::Cpt;
use crate::os::alloc;
use crate::os::{new_mutex, pin_data, pin_init, Arc, Mutex, Queue, Result, RunQueue, Wakeup};
use core::sync::atomic::AtomicU64;

/// A net's run queue, completion queues and counters on one CPU partition.
#[pin_data]
pub(crate) struct NetCpt {
    pub(crate) cpt: Cpt,
    pub(crate) queue: Arc<RunQueue<Work>>,
    pub(crate) counters: Counters,
    #[pin]
    pub(super) cqs: Mutex<Queue<SharedCq>>,
    /// Wakes the thread that keeps the net's shared receive queues full.
    pub(super) refiller: Arc<Wakeup>,
    /// When a connection to another node last had a successful completion.
    pub(super) last_heard: AtomicU64,
}

impl NetCpt {
    pub(crate) fn new(
        cpt: Cpt,
        queue: &Arc<RunQueue<Work>>,
        refiller: &Arc<Wakeup>,
    ) -> Result<Arc<Self>> {
        alloc::shared(pin_init!(Self {
            cpt,
            cqs <- new_mutex!(Queue::default(), "ko2iblnd::cqs"),
            queue: queue.clone(),
            counters: Counters::default(),
            refiller: refiller.clone(),
            last_heard: AtomicU64::new(0),
        }))
    }
}
