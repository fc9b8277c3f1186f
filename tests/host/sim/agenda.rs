// SPDX-License-Identifier: GPL-2.0

//! The simulated clock, and what is to happen when.
//!
//! Each task gets a random delay, so tasks overtake one another. What the real system keeps in
//! order waits in a queue, and its task only says "take the next one".

use super::fabric::Frame;
use super::lnet::Item;
use super::node::At;
use fastrand::Rng;
use ko2iblnd::base::cm::Event;
use ko2iblnd::base::queues::Fault;
use ko2iblnd::base::time::{Duration, Instant};
use ko2iblnd::proto::channel::{Clock, RxToken};
use std::cmp::Reverse;
use std::collections::BinaryHeap;

pub const TIMEOUT: Duration = Duration::secs(50);
/// The longest that `connd` takes to wake.
pub const WAKEUP: Duration = Duration::micros(10);

#[derive(Debug)]
pub enum Task {
    Send { side: usize, count: u32 },
    PeerTimer(usize),
    Request(At, Box<Frame>),
    RepeatedRequest(At, Box<Frame>),
    Event(At),
    ConnTimer(At),
    Resend(At, Event, Vec<u8>),
    Disconnect(At),
    Reap(At),
    Submit(At, Item),
    Device(At),
    Acknowledge(At),
    Retry(At),
    AdapterFails(At),
    QpFault(At, Fault),
    Complete(At),
    Receive(At),
    Pass(At),
    Deliver(At, RxToken, Box<Frame>),
    MapSource(At, RxToken, Box<Frame>, Item),
    EndBatch(At),
    Keepalive(usize),
    Fault(usize),
    Break,
    PathReturns,
    Boot(usize),
}

impl Task {
    /// A connection always has its timer set, so these never run out.
    fn is_timer(&self) -> bool {
        matches!(self, Self::PeerTimer(_) | Self::ConnTimer(_))
    }
}

/// The parts of a node. Each has its own speed, so that any of them can be the bottleneck.
#[derive(Clone, Copy)]
pub enum Lane {
    Cm,
    Device,
    Completions,
    Receives,
    Lnet,
    Scheduler,
}

pub struct Agenda {
    pub rng: Rng,
    pub now: Instant,
    order: BinaryHeap<Reverse<(Instant, usize)>>,
    tasks: Vec<Option<Task>>,
    vacant: Vec<usize>,
    /// Tasks other than timers.
    busy: usize,
    /// The longest delay of each lane of each node, from 1 µs to 4 ms.
    slowness: [[u64; 6]; 2],
}

impl Agenda {
    pub fn new(seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        Self {
            slowness: [[(); 6]; 2].map(|node| node.map(|()| 1000 << (3 * rng.u32(..5)))),
            rng,
            now: Instant(0),
            order: BinaryHeap::new(),
            tasks: Vec::new(),
            vacant: Vec::new(),
            busy: 0,
        }
    }

    pub fn clock(&self) -> Clock {
        Clock {
            now: self.now,
            timeout: TIMEOUT,
        }
    }

    /// About how long it takes to connect and move a burst of messages.
    pub fn typical_exchange(&self) -> Duration {
        Duration(4 * self.slowness.iter().flatten().sum::<u64>())
    }

    pub fn at(&mut self, when: Instant, task: Task) {
        let index = self.vacant.pop().unwrap_or_else(|| {
            self.tasks.push(None);
            self.tasks.len() - 1
        });
        self.busy += usize::from(!task.is_timer());
        self.tasks[index] = Some(task);
        self.order.push(Reverse((when.max(self.now), index)));
    }

    pub fn after(&mut self, delay: Duration, task: Task) {
        self.at(self.now.after(delay), task);
    }

    pub fn soon(&mut self, side: usize, lane: Lane, task: Task) {
        let delay = self.rng.u64(..self.slowness[side][lane as usize]);
        self.after(Duration(delay), task);
    }

    /// Makes this lane the slowest of all.
    pub fn slow_down(&mut self, side: usize, lane: Lane) {
        self.slowness[side][lane as usize] = Duration::millis(32).0;
    }

    pub fn next(&mut self) -> Option<Task> {
        let Reverse((when, index)) = self.order.pop()?;
        self.now = when;
        self.vacant.push(index);
        let task = self.tasks[index].take()?;
        self.busy -= usize::from(!task.is_timer());
        Some(task)
    }

    pub fn has_only_timers(&self) -> bool {
        self.busy == 0
    }

    /// Makes `timer` fire no later than `when`, as the module's timer wheel does.
    pub fn wake_by(&mut self, timer: &mut Option<Instant>, when: Instant, task: Task) {
        let when = when.max(self.now);
        if timer.map_or(true, |set| when < set) {
            *timer = Some(when);
            self.at(when, task);
        }
    }

    /// Whether `timer` is due, and has not been set for earlier since its task was made.
    pub fn fires(&self, timer: &mut Option<Instant>) -> bool {
        timer.take_if(|set| *set <= self.now).is_some()
    }
}
