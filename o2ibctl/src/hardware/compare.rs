// SPDX-License-Identifier: GPL-2.0

//! Rates and CPU time of each pairing, beside those of the C driver on both nodes.

use super::lst;
use super::pair::{Drivers, End, Pair};
use super::progress::Progress;
use super::report::{Report, Table};
use super::sample::{cpu_unit, rate_unit, Sample};
use super::workload::{Kind, Workload, KIB, MIB};
use crate::output::Text;
use std::time::{Duration, Instant};

/// The most rounds by default, and the fewest whose ratios can be trusted.
const ROUNDS: u32 = 5;
const TIMED: [Workload; 8] = [
    Workload::ping(1),
    Workload::ping(32),
    Workload::bulk(Kind::Read, 4 * KIB, 32),
    Workload::bulk(Kind::Write, 4 * KIB, 32),
    Workload::bulk(Kind::Read, 64 * KIB, 32),
    Workload::bulk(Kind::Write, 64 * KIB, 32),
    Workload::bulk(Kind::Read, MIB, 8),
    Workload::bulk(Kind::Write, MIB, 8),
];

fn record(report: &mut Report, drivers: Drivers, workload: &Workload, samples: &[Sample; 2]) {
    let add = |table: &mut Table, unit: &str, value: Option<f64>| {
        let row = table.entry(format!("{workload} ({unit})")).or_default();
        row.entry(drivers.to_string()).or_default().extend(value);
    };
    let [ours, theirs] = samples;
    add(
        &mut report.rates,
        rate_unit(workload),
        Some(ours.rate(workload)),
    );
    add(&mut report.cpu_here, cpu_unit(workload), ours.cpu(workload));
    add(
        &mut report.cpu_peer,
        cpu_unit(workload),
        theirs.cpu(workload),
    );
}

fn measure(pair: &mut Pair, progress: &mut Progress, drivers: Drivers, name: &str) {
    pair.with_lnet(progress, name, drivers, ["", ""], |pair, progress| {
        progress.prerequisite(&format!("{name}: this node dials"), || pair.ping(End::Here));
        for workload in TIMED {
            let step = format!("{name}: {workload}");
            if let Some(samples) = progress.attempt(&step, || lst::measure(pair, workload)) {
                record(&mut progress.report, drivers, &workload, &samples);
                let rate = figure(samples[0].rate(&workload));
                progress.pass(&step, Some(format!("{rate} {}", rate_unit(&workload))));
            }
        }
    });
}

/// Measures in rounds of changing order, so that drift favours no pairing.
pub(super) fn run(pair: &mut Pair, progress: &mut Progress, rounds: Option<u32>) {
    if rounds == Some(0) {
        return progress.skip("rates and CPU time", "--rounds is 0");
    }
    let mut longest = Duration::ZERO;
    let mut order = Drivers::ALL;
    for round in 1..=rounds.unwrap_or(ROUNDS) {
        // Only the first round is owed. Another begins if it can end.
        if round > 1 && !progress.has_time_for(longest) {
            return;
        }
        if let Some(reason) = progress.obstacle() {
            return progress.skip(&format!("rates and CPU time, from round {round}"), &reason);
        }
        let began = Instant::now();
        for drivers in order {
            let name = format!("{drivers}, round {round}");
            match progress.obstacle() {
                Some(reason) => progress.skip(&name, &reason),
                None => measure(pair, progress, drivers, &name),
            }
        }
        longest = longest.max(began.elapsed());
        order.rotate_left(1);
    }
}

/// At least three significant digits, for all that is not tiny.
fn figure(value: f64) -> String {
    let decimals = [100.0, 10.0, 1.0].iter().filter(|&&it| value < it).count();
    format!("{value:.decimals$}")
}

fn median(samples: &[f64]) -> Option<f64> {
    let mut sorted = samples.to_vec();
    sorted.sort_by(f64::total_cmp);
    let low = sorted.get(sorted.len().checked_sub(1)? / 2)?;
    Some((low + sorted.get(sorted.len() / 2)?) / 2.0)
}

/// The median of `samples`, half their range, and the ratio to the median of `base`.
pub fn cell(samples: &[f64], base: &[f64]) -> String {
    let Some(middle) = median(samples) else {
        return "-".into();
    };
    let mut cell = figure(middle);
    if samples.len() > 1 && middle > 0.0 {
        let extreme = |pick: fn(f64, f64) -> f64| samples.iter().copied().fold(middle, pick);
        let spread = (extreme(f64::max) - extreme(f64::min)) / 2.0 / middle;
        cell += &format!(" +-{:.0}%", spread * 100.0);
    }
    if let Some(base) = median(base).filter(|base| *base > 0.0) {
        cell += &format!(" {:.2}x", middle / base);
    }
    cell
}

pub fn tables(report: &Report, text: &mut Text) {
    let counts = report
        .rates
        .values()
        .flat_map(|row| row.values().map(Vec::len));
    let Some(fewest) = counts.min() else { return };
    let columns = Drivers::ALL.map(|drivers| drivers.to_string());
    text.line("");
    text.line(format!(
        "Median, half the range, and ratio to {}:",
        Drivers::C
    ));
    for (title, table) in [
        ("RATE", &report.rates),
        ("CPU TIME HERE", &report.cpu_here),
        ("CPU TIME ON THE PEER", &report.cpu_peer),
    ] {
        text.line("");
        text.row([title.to_owned()].iter().chain(&columns));
        for (workload, row) in table {
            let samples = |column| row.get(column).map_or(&[][..], Vec::as_slice);
            let cells = (columns.iter()).map(|column| cell(samples(column), samples(&columns[0])));
            text.row([workload.clone()].into_iter().chain(cells));
        }
    }
    if fewest < ROUNDS as usize {
        text.line("");
        text.line(format!(
            "With fewer than {ROUNDS} rounds, the ratios may be mostly noise: try --rounds {ROUNDS}."
        ));
    }
}
