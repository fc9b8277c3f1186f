// SPDX-License-Identifier: GPL-2.0

//! Each pairing that has this driver connects both ways, and moves verified data.

use super::pair::{Drivers, End, Pair};
use super::progress::Progress;
use super::workload::{Kind, Workload, KIB, MIB};
use super::{lst, resume, rnr};

const CONCURRENCY: u32 = 8;
/// Sizes and offsets, on both sides of the limits of immediate and of eager messages.
///
/// `lnet_selftest` brings the kernel down unless both are multiples of 8, and if an offset pushes a
/// buffer into one more page than its size needs.
const UNALIGNED: [(u32, u32); 7] = [
    (8, 4088),
    (3976, 120),
    (3984, 104),
    (4104, 4088),
    (20008, 472),
    (64 * KIB + 1000, 2056),
    (MIB - 4088, 4088),
];

fn aligned() -> impl Iterator<Item = Workload> {
    let both = |size| [Kind::Read, Kind::Write].map(|it| Workload::bulk(it, size, CONCURRENCY));
    let bulk = [KIB, 4 * KIB, 64 * KIB, MIB].into_iter().flat_map(both);
    [Workload::ping(CONCURRENCY)].into_iter().chain(bulk)
}

/// Buffers that start and end inside a page. `lnet_selftest` allocates each page by itself.
pub fn unaligned(kind: Kind) -> [Workload; 7] {
    UNALIGNED.map(|(size, offset)| Workload {
        offset,
        ..Workload::bulk(kind, size, 2)
    })
}

fn steps(pair: &mut Pair, progress: &mut Progress, drivers: Drivers) {
    for end in [End::Peer, End::Here] {
        let name = format!("{drivers}: {end} dials");
        match end {
            End::Peer => progress.step(&name, || pair.dial(end)),
            End::Here => progress.prerequisite(&name, || pair.dial(end)),
        }
        if drivers == Drivers::RUST {
            rnr::run(pair, progress, end);
        }
    }
    for workload in aligned() {
        let name = format!("{drivers}: {workload}");
        progress.step(&name, || lst::verify(pair, End::Here, &[workload]));
    }
    for kind in [Kind::Read, Kind::Write] {
        let name = format!("{drivers}: {kind} unaligned and scattered");
        progress.step(&name, || lst::verify(pair, End::Here, &unaligned(kind)));
    }
    if drivers == Drivers::RUST {
        let name = format!("{drivers}: resuming after breaks");
        progress.noted_step(&name, || resume::run(pair));
    }
}

pub(super) fn run(pair: &mut Pair, progress: &mut Progress) {
    for drivers in Drivers::ALL.into_iter().filter(|it| *it != Drivers::C) {
        let name = drivers.to_string();
        pair.with_lnet(progress, &name, drivers, ["", ""], |pair, progress| {
            steps(pair, progress, drivers);
        });
    }
}
