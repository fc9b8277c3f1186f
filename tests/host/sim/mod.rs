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
//! | Credits are conserved, and no invariant is broken, after every step | `transfer` |
//! | Every message finds a buffer; a write or a read finds a live key | `fabric` |
//! | Messages of one kind leave in order; a completion goes to its own message | `fabric` |
//! | No honest message is refused; a connection ends only if a fault touched it | `cm` |
//! | Deadlines are kept; a node uses one life of its peer; a disconnect loses no message | `cm` |
//! | A close loses no IMMEDIATE that has arrived | `cm` |
//! | Only a peer that has gone is found silent | `cm` |
//! | A goodbye brings its sender's cause | `transfer` |
//! | Only a peer without a connection is reported down, or forgotten | `peer` |
//! | Each message ends once, with the right result, out of the device's reach | `lnet` |
//! | Everything ends, and traffic resumes after the faults | here |

mod agenda;
mod cm;
mod fabric;
mod faults;
mod lnet;
mod node;
mod peer;
mod scheduler;
mod transfer;

use agenda::{Agenda, Lane, Task};
use ko2iblnd::base::queues::Fault;
use ko2iblnd::base::time::Duration;
use lnet::Ledger;
use node::{At, Link, Node};
use std::collections::BTreeMap;

const QUICK_SCHEDULES: u64 = 1500;
/// Far more than any schedule needs, unless it goes round in circles.
const MAX_STEPS: u64 = 200_000;

/// The situations that the schedules must reach for their passing to mean anything.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Seen {
    Version1,
    Version2,
    LoweredOffer,
    RetriedOffer,
    EarlyMessage,
    CreditStall,
    FullSendQueue,
    PartialWrite,
    AnswerBeforeCompletion,
    RemoteInvalidation,
    ShortGet,
    SentAtOnce,
    Queued,
    Batch,
    Drain,
    Timeout,
    HandshakeTimeout,
    ReportedDown,
    Ousted,
    Retired,
    Restart,
    Aborted,
    Eager,
    Pull,
    Numbered,
    Echo,
    Silence,
    Goodbye,
    FullPass,
    LateDelivery,
    /// Allowed but not required: a third NOOP made a message wait for a buffer.
    NoopOverrun,
}

const REQUIRED: usize = Seen::NoopOverrun as usize;

#[derive(Debug, Default, PartialEq)]
struct Tally {
    steps: u64,
    messages: usize,
    /// In how many schedules each situation arose.
    seen: BTreeMap<Seen, u64>,
}

struct World {
    agenda: Agenda,
    nodes: [Node; 2],
    links: Vec<Link>,
    ledger: Ledger,
    /// Whether a fault can be blamed for a message that finds no connection in time.
    troubled: bool,
    /// Whether the schedule has any faults.
    faulty: bool,
    iwarp: bool,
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
            agenda,
            nodes,
            links: Vec::new(),
            ledger: Ledger::default(),
            troubled: false,
            faulty: false,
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

    fn perform(&mut self, task: Task) {
        match task {
            Task::Send { side, count } => self.send(side, count),
            Task::PeerTimer(side) => {
                if self.agenda.fires(&mut self.nodes[side].timer) {
                    self.visit(side);
                }
            }
            Task::Request(at, frame) => self.on_request(at, &frame),
            Task::Event(at) => self.on_event(at),
            Task::ConnTimer(at) => {
                if self.agenda.fires(&mut self.links[at].timer) {
                    self.check(at, None);
                }
            }
            Task::RetriesExceeded(at) => {
                if let Some(reason) = self.links[at]
                    .open()
                    .map(|session| session.handle_failure(Fault::Completion(12)))
                {
                    self.close(at, reason);
                }
            }
            Task::Teardown(at) => self.tear_down(at),
            Task::Device(at) => self.run_device(at),
            Task::Complete(at) => self.show_completion(at, 0),
            Task::Receive(at) => self.show_completion(at, 1),
            Task::Pass(at) => self.pass(at),
            Task::Deliver(at, token, frame) => self.deliver(at, token, &frame),
            Task::MapSource(at, token, frame, item) => self.map_source(at, token, &frame, item),
            Task::EndBatch(at) => self.end_batch(at),
            Task::Keepalive(side) => self.keep_alive(side),
            Task::Fault(side) => self.inject(side),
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

    fn run_until_idle(&mut self) {
        while !self.is_idle() {
            let task = self
                .agenda
                .next()
                .expect("something waits, but no timer is set");
            if self.trace {
                println!("{:#} {task:?}", Duration(self.agenda.now.0));
            }
            self.steps += 1;
            assert!(self.steps < MAX_STEPS, "the nodes never come to rest");
            self.perform(task);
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
        self.troubled = rng.bool();
        self.faulty = self.troubled;
        if self.troubled {
            tasks.extend((0..rng.u32(1..=3)).map(|_| Task::Fault(rng.usize(..2))));
        }
        if rng.u8(..32) == 0 {
            // Enough to refill a deep window several times while one scheduler lags.
            let (side, depth) = (rng.usize(..2), node::pick(rng, &[32, 64, 128, 255]));
            self.nodes.iter_mut().for_each(|node| node.deepen(depth));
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

    /// A round of messages may fail only by finding a dead connection, which it thereby closes.
    fn prove_recovery(&mut self) {
        self.troubled = false;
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

    fn run(mut self, tally: &mut Tally) {
        self.plan();
        self.run_until_idle();
        if self.troubled {
            self.prove_recovery();
        } else {
            assert_eq!(self.ledger.failures, 0, "messages failed without a fault");
        }
        tally.steps += self.steps;
        tally.messages += self.ledger.len();
        for what in self.seen {
            *tally.seen.entry(what).or_default() += 1;
        }
    }

    /// The ends that a node has, in any phase.
    fn ends_of(&self, side: usize) -> impl Iterator<Item = At> {
        (0..self.links.len()).map(move |link| At { link, side })
    }
}

fn run_seeds(seeds: impl Iterator<Item = u64>, trace: bool) -> Tally {
    let mut tally = Tally::default();
    for seed in seeds {
        let run = std::panic::AssertUnwindSafe(|| World::new(seed, trace).run(&mut tally));
        let passed = std::panic::catch_unwind(run).is_ok();
        assert!(passed, "replay with SIM_SEED={seed}");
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
        run_seeds(seed..=seed, true);
        return;
    }
    let schedules = setting("SIM_SCHEDULES").unwrap_or(QUICK_SCHEDULES);
    let tally = run_seeds(0..schedules, false);
    println!("{schedules} schedules: {tally:#?}");
    if schedules >= QUICK_SCHEDULES {
        let reached = tally.seen.range(..Seen::NoopOverrun).count();
        assert_eq!(reached, REQUIRED, "a situation was never reached");
    }
}

#[test]
fn a_seed_gives_the_same_run_twice() {
    assert_eq!(run_seeds(0..20, false), run_seeds(0..20, false));
}
