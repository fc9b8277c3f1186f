// SPDX-License-Identifier: GPL-2.0

//! What a peer look-up and a deadline check cost among 100,000 peers, against 1,000.
//!
//! Times are this thread's CPU time, the best of several interleaved rounds. The last row runs none
//! of the driver's code: it shows what the processor's caches alone add at the larger size.

#[path = "../tests/host/list.rs"]
mod list;

use fastrand::Rng;
use ko2iblnd::base::table::Table;
use ko2iblnd::base::time::{Duration, Instant};
use ko2iblnd::base::timer_wheel::{TimerId, TimerWheel, TICK};
use ko2iblnd::proto::channel::{Channel, Limits, Slot, Tx, TxState};
use ko2iblnd::proto::handshake::{Agreement, Trailers};
use ko2iblnd::proto::nid::{Endpoint, Incarnation, Nid};
use ko2iblnd::proto::wire::{Trailer, Version, MAX_FRAGS};
use list::List;
use rustix::time::{clock_gettime, ClockId};
use std::hint::black_box;
use std::num::NonZeroUsize;

const SIZES: [usize; 2] = [1000, 100_000];
const OPERATIONS: usize = 500_000;
const ROUNDS: usize = 9;

/// Stands for a pointer, as the module's items are.
type Item = NonZeroUsize;

struct Transfer(TxState);

impl Tx for Transfer {
    fn state(&self) -> &TxState {
        &self.0
    }

    fn state_mut(&mut self) -> &mut TxState {
        &mut self.0
    }
}

fn storage<T: Default>(len: usize) -> Vec<T> {
    std::iter::repeat_with(T::default).take(len).collect()
}

fn nid(n: usize) -> Nid {
    Nid(0x0005_0000_0a00_0001 + n as u64)
}

fn nanoseconds_each(mut operation: impl FnMut()) -> f64 {
    let read = || {
        let time = clock_gettime(ClockId::ThreadCPUTime);
        time.tv_sec as f64 * 1e9 + time.tv_nsec as f64
    };
    let start = read();
    (0..OPERATIONS).for_each(|_| operation());
    (read() - start) / OPERATIONS as f64
}

/// Reads at random among `active` of `peers`. Each read waits for the last, as it would with a
/// message's worth of work between them, so that their cache misses cannot overlap.
fn chained(peers: usize, active: usize, rng: &mut Rng, read: impl Fn(usize) -> Item) -> f64 {
    let (stride, mut one) = (peers / active, 1);
    nanoseconds_each(|| one = read(rng.usize(..active) * stride * one).get())
}

fn lookups(peers: usize, active: usize, rng: &mut Rng) -> f64 {
    let mut table = Table::new(Vec::new(), rng.u64(..));
    for n in 0..peers {
        if let Some(len) = table.wants() {
            table.grow(storage(len));
        }
        table.insert(nid(n).0, Item::MIN).unwrap();
    }
    chained(peers, active, rng, |n| {
        *black_box(&table).get(nid(n).0).unwrap()
    })
}

fn array_reads(peers: usize, rng: &mut Rng) -> f64 {
    let array: Vec<_> = (0..peers).map(|n| (nid(n), Item::MIN)).collect();
    chained(peers, peers, rng, |n| black_box(&array)[n].1)
}

fn idle_channel() -> Channel<Vec<Slot<Box<Transfer>>>, List<Transfer>> {
    let [local, peer] = [0, 1].map(|n| Endpoint {
        nid: nid(n),
        stamp: Incarnation(1),
    });
    let agreement = Agreement {
        version: Version::V2,
        depth: 8,
        max_frags: MAX_FRAGS,
        local,
        peer,
        trailers: Trailers::None,
    };
    let limits = Limits {
        mark: 4,
        sends: 8,
        requests: 8,
    };
    let slots = storage(limits.slots(agreement.depth));
    Channel::new(agreement, limits, slots, Trailer::default(), Instant::PAST)
}

/// Takes the next timer that fires, runs `check` on its owner, and sets it at a random distance.
fn deadlines<T>(peers: usize, rng: &mut Rng, make: fn() -> T, check: impl Fn(&T)) -> f64 {
    let mut now = Instant(0);
    let mut wheel = TimerWheel::new(storage(peers), now);
    let mut later = |now: Instant| now.after(Duration::millis(rng.u64(1000..30_000)));
    let owners: Vec<(TimerId, T)> = (0..peers)
        .map(|n| (wheel.insert(Item::MIN.saturating_add(n)).unwrap(), make()))
        .collect();
    for (timer, _) in &owners {
        wheel.wake_by(*timer, later(now));
    }
    nanoseconds_each(|| loop {
        if let Some(item) = wheel.pop_due(now) {
            let (timer, owner) = &owners[item.get() - 1];
            check(owner);
            return wheel.wake_by(*timer, later(now));
        }
        now = now.after(TICK);
    })
}

fn report(name: &str, mut measure: impl FnMut(usize) -> f64) {
    let mut best = [f64::INFINITY; 2];
    for _ in 0..ROUNDS {
        for (best, peers) in best.iter_mut().zip(SIZES) {
            *best = best.min(measure(peers));
        }
    }
    let [few, many] = best;
    println!("{name:<36}{few:>9.1} ns{many:>9.1} ns{:>8.2}", many / few);
}

fn main() {
    let rng = &mut Rng::with_seed(0);
    let [few, many] = SIZES;
    println!("{:<36}{few:>12}{many:>12}{:>8}", "peers", "ratio");
    report("look-up, 1,000 peers active", |peers| {
        lookups(peers, 1000, rng)
    });
    report("look-up, all peers active", |peers| {
        lookups(peers, peers, rng)
    });
    report("deadline check of a connection", |peers| {
        deadlines(peers, rng, idle_channel, |channel| {
            black_box(channel.most_urgent());
        })
    });
    report("its timer alone", |peers| {
        deadlines(peers, rng, || (), |()| ())
    });
    report("control: one read of an array", |peers| {
        array_reads(peers, rng)
    });
}
