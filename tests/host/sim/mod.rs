// SPDX-License-Identifier: GPL-2.0

//! Two nodes that run the module's state machines over a modelled transport.
//!
//! The files here model LNet, the connection manager and the device, and carry out what the
//! machines decide, as `src/driver` does. They make none of those decisions themselves.
//!
//! A seed fixes the settings, the traffic, the faults and every delay. `SIM_SEED=N` replays one
//! schedule and prints its steps; `SIM_SCHEDULES=N` sets how many are run.
//!
//! | Rule | Checked in |
//! |---|---|
//! | Credits are conserved after every step, across breaks too; messages of one kind leave in order | `books` |
//! | No message arrives twice; each finds a buffer; data has no hole, and finds a live key | `device` |
//! | A completion goes to its own message | `fabric` |
//! | No honest message is refused, or given to LNet twice; a goodbye brings its sender's cause | `transfer` |
//! | Deadlines are kept, and never move; a node uses one life of its peer | `cm` |
//! | Only a peer that has gone is found silent; a disconnect loses no message | `cm` |
//! | A connection ends only if a fault touched it, and loses no IMMEDIATE that has arrived | `teardown` |
//! | Only a peer without a connection or a hold is reported down, or forgotten; shutdown waits for no hold | `peer` |
//! | Only a session for which both nodes offered it is held; a hold ends on time | `hold` |
//! | A count is the number of arrivals, and final; a gap is found, and nothing else is taken for one | `resume` |
//! | A session has one queue pair; none resumes after a restart, a goodbye or the end of its hold | `resume` |
//! | Each message ends once, with the right result, out of the device's reach; no key outlives it | `lnet` |
//! | Each kind of operation is interrupted at each step, and so is each step of recovery | `seen` |
//! | Up to two breaks that are shorter than a hold fail no message | here, and `exhaustive` |
//! | A node that offers resuming to one that does not behaves as if it did not either | here |
//! | Everything ends, and traffic resumes after the faults | here |

mod agenda;
mod books;
mod cm;
mod device;
mod exhaustive;
mod fabric;
mod faults;
mod hold;
mod lnet;
mod node;
mod peer;
mod resume;
mod scheduler;
mod seen;
mod teardown;
mod transfer;

use agenda::{Agenda, Lane, Task};
use books::Books;
use hold::Record;
use ko2iblnd::base::queues::Fault;
use ko2iblnd::base::time::{Duration, Instant};
use lnet::Ledger;
use node::{At, Link, Node};
use seen::Seen;
use std::hash::{DefaultHasher, Hash, Hasher};

const QUICK_SCHEDULES: u64 = 3000;
/// Far more than any schedule needs, unless it goes round in circles.
const MAX_STEPS: u64 = 200_000;

#[derive(Debug, Default, PartialEq)]
struct Tally {
    schedules: u64,
    steps: u64,
    messages: usize,
    /// A hash of what arrived, and of the successes, with their times.
    history: u64,
    seen: seen::Counts,
}

struct World {
    agenda: Agenda,
    nodes: [Node; 2],
    links: Vec<Link>,
    /// Each node's records of its sessions, and for each first link its session's books.
    sessions: [Vec<Record>; 2],
    books: Vec<[Books; 2]>,
    ledger: Ledger,
    /// Whether a fault can be blamed for a message that finds no connection in time.
    troubled: bool,
    /// Whether the schedule has any faults.
    faulty: bool,
    /// Its only faults are breaks that a session must survive.
    lossless: bool,
    /// One of them has come before its session could be resumed.
    excused: bool,
    /// When the outages of a lossless schedule must end.
    calm_at: Option<Instant>,
    /// Until when each node's packets are lost.
    outages: [Instant; 2],
    /// How many attempts to resume will still be followed by a break, and the step of the next.
    breaks_in_recovery: u32,
    next_break: Option<u64>,
    may_resume: [bool; 2],
    /// The queue depth that both nodes need for the schedule's traffic, if it is heavy.
    depth: Option<i32>,
    iwarp: bool,
    /// The adapters never give up on a packet.
    retries_for_ever: bool,
    /// They can report as flushed what they had completed.
    flushes_completions: bool,
    history: Option<DefaultHasher>,
    steps: u64,
    seen: Vec<Seen>,
    trace: bool,
}

impl World {
    fn new(seed: u64, trace: bool) -> Self {
        let mut agenda = Agenda::new(seed);
        let nodes = [0, 1].map(|side| Node::new(side, 1, &mut agenda.rng));
        Self {
            iwarp: agenda.rng.u8(..4) == 0,
            retries_for_ever: agenda.rng.u8(..3) == 0,
            flushes_completions: agenda.rng.u8(..4) == 0,
            agenda,
            nodes,
            sessions: Default::default(),
            books: Vec::new(),
            links: Vec::new(),
            ledger: Ledger::default(),
            troubled: false,
            faulty: false,
            lossless: false,
            excused: false,
            calm_at: None,
            outages: [Instant::PAST; 2],
            breaks_in_recovery: 0,
            next_break: None,
            may_resume: [true; 2],
            depth: None,
            history: None,
            steps: 0,
            seen: Vec::new(),
            trace,
        }
    }

    fn saw(&mut self, what: Seen) {
        if !self.seen.contains(&what) {
            self.seen.push(what);
        }
    }

    fn record(&mut self, event: impl Hash) {
        if let Some(history) = &mut self.history {
            (self.agenda.now.0, event).hash(history);
        }
    }

    fn perform(&mut self, task: Task) {
        match task {
            Task::Send { side, count } => self.send(side, count),
            Task::PeerTimer(side) => {
                if self.agenda.fires(&mut self.nodes[side].timer) {
                    self.visit(side);
                }
            }
            Task::Request(at, frame) => self.on_request(at, frame),
            Task::RepeatedRequest(at, frame) => self.repeat_request(at, frame),
            Task::Resend(at, event, data) => self.tell_peer(at, event, &data),
            Task::Event(at) => self.on_event(at),
            Task::ConnTimer(at) => {
                if self.agenda.fires(&mut self.links[at].timer) {
                    self.check(at, None);
                }
            }
            Task::Disconnect(at) => self.disconnect(at),
            Task::Reap(at) => self.reap(at),
            Task::Submit(at, item) => self.submit(at, item),
            Task::Device(at) => self.run_device(at),
            Task::Acknowledge(at) => self.acknowledge(at),
            Task::Retry(at) => self.retry(at),
            Task::AdapterFails(at) => self.fail_qp(at, Fault::FLUSHED),
            Task::QpFault(at, fault) => self.show_fault(at, fault),
            Task::Complete(at) => self.show_completion(at, 0),
            Task::Receive(at) => self.show_completion(at, 1),
            Task::Pass(at) => self.pass(at),
            Task::Deliver(at, token, frame) => self.deliver(at, token, &frame),
            Task::MapSource(at, token, frame, item) => self.map_source(at, token, &frame, item),
            Task::EndBatch(at) => self.end_batch(at),
            Task::Keepalive(side) => self.keep_alive(side),
            Task::Fault(side) => self.inject(side),
            Task::Break => self.break_at_random(),
            Task::PathReturns => {}
            Task::Boot(side) => self.boot(side),
        }
    }

    fn is_idle(&self) -> bool {
        self.agenda.has_only_timers()
            && (0..2).all(|side| self.peer_is_quiet(side))
            && self
                .links
                .iter()
                .flat_map(|link| &link.ends)
                .all(|end| end.is_quiet())
    }

    fn step(&mut self) {
        if self
            .next_break
            .take_if(|step| *step <= self.steps)
            .is_some()
        {
            self.break_at_random();
        }
        let task = self
            .agenda
            .next()
            .expect("something waits, but no timer is set");
        if self.trace {
            println!("{:#} {task:?}", Duration(self.agenda.now.0));
        }
        self.steps += 1;
        assert!(self.steps < MAX_STEPS, "the nodes never come to rest");
        self.assert_holds_end_on_time();
        self.perform(task);
    }

    fn run_until_idle(&mut self) {
        while !self.is_idle() {
            self.step();
        }
        self.ledger.assert_all_finished();
        self.links.iter().for_each(Link::assert_at_rest);
    }

    fn plan(&mut self) {
        let window = self.agenda.typical_exchange();
        let rng = &mut self.agenda.rng;
        self.ledger.choose_mix(rng);
        let mut tasks = Vec::new();
        for _ in 0..rng.u32(1..=6) {
            let (side, count) = (rng.usize(..2), rng.u32(1..=36));
            tasks.push(Task::Send { side, count });
        }
        tasks.extend((0..rng.u32(..4)).map(|_| Task::Keepalive(rng.usize(..2))));
        let kind = rng.u8(..8);
        (self.faulty, self.lossless, self.troubled) = (kind >= 2, matches!(kind, 2..=4), kind >= 5);
        if self.troubled {
            tasks.extend((0..rng.u32(1..=3)).map(|_| Task::Fault(rng.usize(..2))));
        }
        let most_breaks = match kind {
            2..=4 => 2,
            6..=7 => 6,
            _ => 0,
        };
        if most_breaks > 0 {
            self.plan_breaks(most_breaks, window);
        }
        let rng = &mut self.agenda.rng;
        if rng.u8(..32) == 0 {
            // Enough to refill a deep window several times while one scheduler lags.
            let (side, depth) = (rng.usize(..2), node::pick(rng, &[32, 64, 128, 255]));
            self.depth = Some(depth);
            self.agenda.slow_down(1 - side, Lane::Scheduler);
            let count = 5 * depth as u32;
            tasks.push(Task::Send { side, count });
        }
        for task in tasks {
            // Often so early that both nodes dial at once, or that a fault meets a handshake.
            let haste = node::pick(&mut self.agenda.rng, &[0, 1, 2, 3, 6, 12]);
            let delay = self.agenda.rng.u64(..window.0) >> haste;
            self.agenda.after(Duration(delay), task);
        }
        (0..2).for_each(|side| self.start(side));
    }

    /// Has both nodes offer resuming, and plans breaks, with more traffic during their holds.
    fn plan_breaks(&mut self, most: u32, window: Duration) {
        self.iwarp = false;
        // Otherwise the check for a silent peer, which begins no hold, could notice a break first.
        self.retries_for_ever &= !self.lossless;
        for node in &mut self.nodes {
            node.settings.offer_resuming();
            if self.lossless {
                node.settings.holds = node::default_holds();
            }
        }
        let agenda = &mut self.agenda;
        let breaks = agenda.rng.u32(1..=most);
        self.breaks_in_recovery = agenda.rng.u32(..breaks);
        for _ in self.breaks_in_recovery..breaks {
            let delay = agenda.rng.u64(..2 * window.0);
            agenda.after(Duration(delay), Task::Break);
        }
        let span = Duration::secs(if self.lossless { 8 } else { 16 });
        for _ in 0..agenda.rng.u32(..3) {
            let (side, count) = (agenda.rng.usize(..2), agenda.rng.u32(1..=12));
            let when = agenda.rng.u64(..span.0);
            agenda.after(Duration(when), Task::Send { side, count });
            if self.troubled && agenda.rng.bool() {
                let delay = when + agenda.rng.u64(..window.0);
                agenda.after(Duration(delay), Task::Fault(side));
            }
        }
    }

    /// A round of messages may fail only by finding a dead connection, which it thereby closes.
    fn prove_recovery(&mut self) {
        (self.troubled, self.breaks_in_recovery, self.next_break) = (false, 0, None);
        self.nodes
            .iter_mut()
            .for_each(|node| node.short_of_memory = false);
        if self.agenda.rng.bool() {
            // Long enough for an idle record to be forgotten.
            self.agenda
                .after(Duration::secs(61), Task::Send { side: 0, count: 0 });
            self.run_until_idle();
        }
        for _ in 0..=2 * self.links.len() {
            let failures = self.ledger.failures;
            (0..2).for_each(|side| self.send(side, 2));
            self.run_until_idle();
            if self.ledger.failures == failures {
                return;
            }
        }
        panic!("traffic does not resume");
    }

    fn assert_lossless(&mut self) {
        assert_eq!(self.ledger.failures, 0, "messages failed without a cause");
        self.ledger.assert_all_given();
        if self.seen.contains(&Seen::Resumed) {
            self.saw(Seen::Lossless);
        }
    }

    fn run(mut self, tally: &mut Tally) {
        self.plan();
        self.run_until_idle();
        if self.troubled || self.excused {
            self.prove_recovery();
        } else {
            self.assert_lossless();
        }
        self.add_to(tally);
    }

    fn add_to(self, tally: &mut Tally) {
        tally.schedules += 1;
        tally.steps += self.steps;
        tally.messages += self.ledger.len();
        tally.history ^= self.history.map_or(0, |it| it.finish());
        for what in self.seen {
            *tally.seen.entry(what).or_default() += 1;
        }
    }

    /// The ends that a node has, in any phase.
    fn ends_of(&self, side: usize) -> impl Iterator<Item = At> {
        (0..self.links.len()).map(move |link| At { link, side })
    }
}

/// If `run` panics, adds how to repeat it.
fn replayable<R>(run: impl FnOnce() -> R, how: impl FnOnce() -> String) -> R {
    let result = std::panic::catch_unwind(std::panic::AssertUnwindSafe(run));
    result.unwrap_or_else(|_| panic!("replay with {}", how()))
}

fn run_seeds(seeds: impl Iterator<Item = u64>, make: impl Fn(u64) -> World) -> Tally {
    let mut tally = Tally::default();
    for seed in seeds {
        replayable(|| make(seed).run(&mut tally), || format!("SIM_SEED={seed}"));
    }
    tally
}

fn setting(name: &str) -> Option<u64> {
    let text = std::env::var(name).ok()?;
    Some(
        text.parse()
            .unwrap_or_else(|_| panic!("{name} is not a number")),
    )
}

#[test]
fn schedules_keep_every_rule() {
    if let Some(seed) = setting("SIM_SEED") {
        run_seeds(seed..=seed, |seed| World::new(seed, true));
        return;
    }
    let schedules = setting("SIM_SCHEDULES").unwrap_or(QUICK_SCHEDULES);
    let tally = run_seeds(0..schedules, |seed| World::new(seed, false));
    println!("{tally:#?}");
    if schedules >= QUICK_SCHEDULES {
        seen::assert_reached(&tally.seen, seen::at_random());
    }
}

/// Runs `count` schedules, in which only these nodes may offer resuming, and records their history.
fn recorded(count: u64, may_resume: [bool; 2]) -> Tally {
    run_seeds(0..count, |seed| World {
        may_resume,
        history: Some(DefaultHasher::new()),
        ..World::new(seed, false)
    })
}

#[test]
fn a_seed_gives_the_same_run_twice() {
    assert_eq!(recorded(20, [true; 2]), recorded(20, [true; 2]));
}

#[test]
fn resuming_changes_no_message_time_or_outcome_unless_both_nodes_offer_it() {
    let without = recorded(100, [false; 2]);
    assert_eq!(recorded(100, [true, false]), without);
    assert_eq!(recorded(100, [false, true]), without);
    assert_ne!(recorded(100, [true; 2]).history, without.history);
}
