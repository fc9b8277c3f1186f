// SPDX-License-Identifier: GPL-2.0

//! What a node moved, and the CPU time that it spent, between two readings of its counters.

use super::workload::{Kind, Workload, MIB};
use anyhow::{ensure, Context, Result};

/// A script that prints one reading.
pub const READING: &str = "lnetctl stats show; date +'clock: %s.%N'; grep ^cpu /proc/stat";
/// The unit of `/proc/stat`.
const TICKS_PER_SECOND: f64 = 100.0;
/// The columns of `/proc/stat` for user, nice, system, irq and softirq time.
const BUSY: [usize; 5] = [0, 1, 2, 5, 6];
/// Those for idle, iowait and steal time.
const IDLE: [usize; 3] = [3, 4, 7];
/// By how many seconds the clock and `/proc/stat` may be out of step.
const SKEW: f64 = 0.002;
const GIB: f64 = (1 << 30) as f64;

#[derive(Debug)]
pub struct Sample {
    pub seconds: f64,
    pub cpu_seconds: f64,
    pub messages_sent: f64,
    pub messages_received: f64,
    pub bytes_sent: f64,
    pub bytes_received: f64,
}

/// By how much a column of the lines that begin with `key` rose, from the first to the last.
fn rise(readings: &str, key: &str, column: usize) -> Result<f64> {
    let mut values = (readings.lines().map(str::split_whitespace))
        .filter_map(|mut words| (words.next() == Some(key)).then(|| words.nth(column)))
        .map(|word| word?.parse::<f64>().ok());
    let ends = values.next().flatten().zip(values.next_back().flatten());
    let (first, last) = ends.with_context(|| format!("cannot read the counter {key:?}"))?;
    Ok(last - first)
}

/// LNet's message counts have 32 bits.
fn messages(readings: &str, key: &str) -> Result<f64> {
    Ok(rise(readings, key, 0)?.rem_euclid(f64::from(u32::MAX) + 1.0))
}

/// Busy time is sampled at the timer's tick, which can miss short work between spells of idleness.
/// Idle time is exact, but the error of the clock counts once for each CPU. Both give lower bounds.
fn cpu_seconds(readings: &str, seconds: f64) -> Result<f64> {
    let total = |columns: &[usize]| -> Result<f64> {
        let ticks = columns.iter().map(|&column| rise(readings, "cpu", column));
        Ok(ticks.sum::<Result<f64>>()? / TICKS_PER_SECOND)
    };
    let of_one_cpu = |line: &&str| line.starts_with("cpu") && !line.starts_with("cpu ");
    let cpus = (readings.lines().filter(of_one_cpu).count() / 2) as f64;
    Ok(total(&BUSY)?.max(cpus * (seconds - SKEW) - total(&IDLE)?))
}

impl Sample {
    /// `readings` holds the output of `READING` twice.
    pub fn parse(readings: &str) -> Result<Self> {
        let seconds = rise(readings, "clock:", 0)?;
        ensure!(seconds > 0.0, "the clock was set back");
        Ok(Self {
            seconds,
            cpu_seconds: cpu_seconds(readings, seconds)?,
            messages_sent: messages(readings, "send_count:")?,
            messages_received: messages(readings, "recv_count:")?,
            bytes_sent: rise(readings, "send_length:", 0)?,
            bytes_received: rise(readings, "recv_length:", 0)?,
        })
    }

    /// A client's rate, in `rate_unit`.
    pub fn rate(&self, workload: &Workload) -> f64 {
        let moved = match workload.kind {
            Kind::Ping => self.messages_sent,
            Kind::Read => self.bytes_received / f64::from(MIB),
            Kind::Write => self.bytes_sent / f64::from(MIB),
        };
        moved / self.seconds
    }

    /// A client's or a server's CPU time, in `cpu_unit`. There is none if nothing moved.
    pub fn cpu(&self, workload: &Workload) -> Option<f64> {
        let moved = match workload.kind {
            Kind::Ping => (self.messages_sent + self.messages_received) / 1e6,
            _ => self.bytes_sent.max(self.bytes_received) / GIB,
        };
        (moved > 0.0).then(|| self.cpu_seconds / moved)
    }

    /// Whether a client moved at least one RPC for each unit of concurrency.
    pub fn covers(&self, workloads: &[Workload]) -> bool {
        let bytes = |kind| {
            let of_kind = workloads.iter().filter(|it| it.kind == kind);
            (of_kind.map(|it| f64::from(it.size) * f64::from(it.concurrency))).sum::<f64>()
        };
        let rpcs: u32 = workloads.iter().map(|it| it.concurrency).sum();
        self.messages_received >= rpcs.into()
            && self.bytes_received >= bytes(Kind::Read)
            && self.bytes_sent >= bytes(Kind::Write)
    }
}

pub fn rate_unit(workload: &Workload) -> &'static str {
    match workload.kind {
        Kind::Ping => "msg/s",
        _ => "MiB/s",
    }
}

pub fn cpu_unit(workload: &Workload) -> &'static str {
    match workload.kind {
        Kind::Ping => "us/msg",
        _ => "s/GiB",
    }
}
