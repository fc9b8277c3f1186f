// SPDX-License-Identifier: GPL-2.0

//! What a peer look-up and a deadline check cost among 100,000 peers, against 1,000.
//!
//! Times are this thread's CPU time, the best of several interleaved rounds. Items are the size of
//! a pointer, as in the module, and are not followed.

use fastrand::Rng;
use ko2iblnd::proto::nid::Nid;
use ko2iblnd::proto::roster::{Roster, TICK};
use ko2iblnd::proto::table::Table;
use ko2iblnd::proto::time::{Instant, Span};
use rustix::time::{clock_gettime, ClockId};
use std::hint::black_box;
use std::num::NonZeroUsize;

const SIZES: [usize; 2] = [1000, 100_000];
const OPERATIONS: usize = 1_000_000;
const ROUNDS: usize = 9;

fn storage<T: Default>(len: usize) -> Vec<T> {
    std::iter::repeat_with(T::default).take(len).collect()
}

fn nanoseconds_each(work: impl FnOnce()) -> f64 {
    let read = || {
        let time = clock_gettime(ClockId::ThreadCPUTime);
        time.tv_sec as f64 * 1e9 + time.tv_nsec as f64
    };
    let start = read();
    work();
    (read() - start) / OPERATIONS as f64
}

/// Looks up peers at random among `active` of them. Each look-up waits for the last, as it would
/// with a message's worth of work between them, so that their cache misses cannot overlap.
fn lookups(peers: usize, active: usize, rng: &mut Rng) -> f64 {
    let nid = |n: usize| Nid(0x0005_0000_0a00_0001 + n as u64);
    let mut table = Table::new(Vec::new(), rng.u64(..));
    for n in 0..peers {
        if let Some(len) = table.wants() {
            table.grow(storage(len));
        }
        table.insert(nid(n), NonZeroUsize::MIN).unwrap();
    }
    let stride = peers / active;
    nanoseconds_each(|| {
        let mut one = 1;
        for _ in 0..OPERATIONS {
            let n = rng.usize(..active) * stride * one;
            one = black_box(&table).get(nid(n)).unwrap().get();
        }
    })
}

/// Turns the wheel a tick at a time, setting each timer that fires again at a random distance.
fn deadlines(peers: usize, rng: &mut Rng) -> f64 {
    let mut now = Instant(0);
    let mut roster = Roster::new(storage(peers), now);
    let mut later = |now: Instant| now.after(Span::millis(rng.u64(1000..30_000)));
    let seats: Vec<_> = (1..=peers)
        .map(|n| roster.insert(NonZeroUsize::new(n).unwrap()).unwrap())
        .collect();
    for seat in &seats {
        roster.wake_by(*seat, later(now));
    }
    nanoseconds_each(|| {
        let mut fired = 0;
        while fired < OPERATIONS {
            match roster.pop_due(now).copied() {
                Some(n) => {
                    roster.wake_by(seats[n.get() - 1], later(now));
                    fired += 1;
                }
                None => now = now.after(TICK),
            }
        }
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
    println!("{name:<32}{few:>9.1} ns{many:>9.1} ns{:>8.2}", many / few);
}

fn main() {
    let rng = &mut Rng::with_seed(0);
    println!(
        "{:<32}{:>12}{:>12}{:>8}",
        "peers", SIZES[0], SIZES[1], "ratio"
    );
    report("look-up, all peers active", |peers| {
        lookups(peers, peers, rng)
    });
    report("look-up, 1,000 peers active", |peers| {
        lookups(peers, 1000, rng)
    });
    report("deadline fired and set again", |peers| {
        deadlines(peers, rng)
    });
}
