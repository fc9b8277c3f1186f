// SPDX-License-Identifier: GPL-2.0

//! Each pairing that has this driver connects both ways, and moves verified data.

use super::lst;
use super::pair::{Drivers, End, Pair};
use super::progress::Progress;
use super::workload::{Kind, Workload, KIB, MIB};

const CONCURRENCY: u32 = 8;

fn aligned() -> impl Iterator<Item = Workload> {
    let both = |size| [Kind::Read, Kind::Write].map(|it| Workload::bulk(it, size, CONCURRENCY));
    let bulk = [KIB, 4 * KIB, 64 * KIB, MIB].into_iter().flat_map(both);
    [Workload::ping(CONCURRENCY)].into_iter().chain(bulk)
}

fn steps(pair: &mut Pair, progress: &mut Progress, drivers: Drivers) {
    progress.step(&format!("{drivers}: the peer dials"), || {
        pair.dial(End::Peer)
    });
    progress.prerequisite(&format!("{drivers}: this node dials"), || {
        pair.dial(End::Here)
    });
    for workload in aligned() {
        let name = format!("{drivers}: {workload}");
        progress.step(&name, || lst::verify(pair, End::Here, &[workload]));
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
