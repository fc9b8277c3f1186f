// SPDX-License-Identifier: GPL-2.0

//! Starting and stopping the driver's threads. Sites pin and monitor them by name.

mod connd;
mod link;

use super::monitor::{Address, Monitor};
use super::net::{Conn, NetCpt, Reaper, ReaperRef, Workers};
use super::report::stats::Counters;
use super::scheduler::{run_refiller, Work};
use crate::base::errno::Errno;
use crate::lnet::cpt::Cpt;
use crate::lnet::log::log;
use crate::lnet::Ni;
use crate::os::alloc::BoxedSlice;
use crate::os::{params, Arc, Fifo, Node, Queue, Result, RunQueue, Thread, Wakeup};
use crate::proto::sizing;
use connd::connd;
use link::watch;

/// The schedulers of one CPU partition.
struct Schedulers {
    cpt: Cpt,
    queue: Arc<RunQueue<Work<Conn>>>,
    threads: Queue<Thread>,
}

/// A net's closer and reapers, and the thread that refills its shared receive queues.
struct NetThreads {
    reaper: Arc<Reaper>,
    _threads: [Thread; 4],
}

/// All of the driver's threads. Dropping it stops them.
pub(super) struct Threads {
    partitions: BoxedSlice<Schedulers>,
    nets: Queue<NetThreads>,
    watchers: Queue<(Arc<Address>, Thread)>,
    _connd: Thread,
}

impl Threads {
    pub(super) fn new(monitor: &Arc<Monitor>) -> Result<Self> {
        let monitor = monitor.clone();
        let mut cpts = Cpt::all();
        let partitions = BoxedSlice::try_new(cpts.len(), || {
            Ok(Schedulers {
                cpt: cpts.next().ok_or(Errno::EINVAL)?,
                queue: RunQueue::new()?,
                threads: Queue::default(),
            })
        })?;
        Ok(Self {
            partitions,
            nets: Queue::default(),
            watchers: Queue::default(),
            _connd: Thread::spawn(format_args!("kiblnd_connd"), move |running| {
                connd(&monitor, running)
            })?,
        })
    }

    /// Starts the threads that a new net on `address` needs.
    pub(super) fn workers(&mut self, address: &Arc<Address>, ni: &Ni) -> Result<Workers> {
        self.watch(address)?;
        let (counters, wakeup) = (Counters::new()?, Wakeup::new()?);
        let cpts = self.cpts(address, ni, &counters, &wakeup)?;
        let mut each = cpts.iter().cloned();
        let refilled = BoxedSlice::try_new(cpts.len(), move || each.next().ok_or(Errno::EINVAL))?;
        let refiller = Thread::spawn(format_args!("kiblnd_refill"), move |running| {
            run_refiller(&refilled, &wakeup, running)
        })?;
        let reaper = self.reaper(refiller)?;
        Ok(Workers {
            cpts,
            counters,
            reaper,
        })
    }

    /// Stops the threads of nets and addresses that have gone.
    pub(super) fn stop_unused(&mut self) {
        let unused = |(address, _): &(Arc<Address>, Thread)| address.nets().next().is_none();
        while self.watchers.remove(unused).is_some() {}
        while self.nets.remove(|net| net.reaper.is_retired()).is_some() {}
    }

    fn watch(&mut self, address: &Arc<Address>) -> Result {
        if self
            .watchers
            .iter()
            .any(|(other, _)| Arc::ptr_eq(other, address))
        {
            return Ok(());
        }
        let name = if params::dev_failover() != 0 {
            "failover"
        } else {
            "link"
        };
        let watched = address.clone();
        let thread = Thread::spawn(format_args!("kiblnd_{name}"), move |running| {
            watch(&watched, running)
        })?;
        self.watchers
            .push(Node::with(|| (address.clone(), thread))?);
        Ok(())
    }

    /// Starts a net's closer and reapers, which stop together with its `refiller`.
    fn reaper(&mut self, refiller: Thread) -> Result<ReaperRef> {
        let reaper = Reaper::create()?;
        let spawn_reaper = || {
            let reaper = Arc::clone(&reaper);
            Thread::spawn(format_args!("kiblnd_reaper"), move |running| {
                reaper.run_reaper(running)
            })
        };
        let closer = Arc::clone(&reaper);
        let closer = Thread::spawn(format_args!("kiblnd_closer"), move |running| {
            closer.run_closer(running)
        })?;
        let threads = NetThreads {
            reaper: Arc::clone(&reaper),
            _threads: [refiller, closer, spawn_reaper()?, spawn_reaper()?],
        };
        self.nets.push(Node::with(|| threads)?);
        Ok(reaper)
    }

    /// Starts any schedulers that are missing, and creates the net's state for each CPU partition
    /// that it will use.
    ///
    /// Partitions without an online CPU are left out. If none of the net's own has one, all that do
    /// are used.
    fn cpts(
        &mut self,
        address: &Arc<Address>,
        ni: &Ni,
        counters: &Counters,
        refiller: &Arc<Wakeup>,
    ) -> Result<BoxedSlice<Arc<NetCpt>>> {
        let has_cpus = |cpt: Cpt| cpt.cpus() > 0;
        let has_no_cpus = !Cpt::all().any(|cpt| has_cpus(cpt) && ni.uses(cpt));
        let chosen = |cpt: Cpt| has_cpus(cpt) && (has_no_cpus || ni.uses(cpt));
        let count = Cpt::all().filter(|cpt| chosen(*cpt)).count().max(1);
        let mut partitions = self
            .partitions
            .iter_mut()
            .filter(|schedulers| chosen(schedulers.cpt));
        BoxedSlice::try_new(count, || {
            let schedulers = partitions.next().ok_or(Errno::ENODEV)?;
            let uses_cpt = |other: &Arc<Address>| {
                Arc::ptr_eq(other, address) || other.nets().any(|net| net.ni.uses(schedulers.cpt))
            };
            let devices = address.monitor.addresses().filter(uses_cpt).count();
            schedulers.grow_to(
                sizing::schedulers(params::nscheds(), schedulers.cpt.cpus(), devices as u32).max(1),
            )?;
            NetCpt::new(schedulers.cpt, &schedulers.queue, counters, refiller)
        })
    }
}

impl Schedulers {
    fn grow_to(&mut self, count: u32) -> Result {
        for index in self.threads.len()..count as usize {
            let (cpt, queue) = (self.cpt, self.queue.clone());
            let thread = Thread::spawn(
                format_args!("kiblnd_sd_{:02}_{index:02}", cpt.number()),
                move |running| {
                    if let Err(errno) = cpt.bind(running) {
                        log!(
                            Warning,
                            "cannot bind a scheduler to CPU partition {} ({errno})",
                            cpt.number()
                        );
                    }
                    Work::serve(&queue, running);
                },
            )?;
            self.threads.push(Node::with(|| thread)?);
        }
        Ok(())
    }
}
