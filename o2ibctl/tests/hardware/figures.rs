// SPDX-License-Identifier: GPL-2.0

//! From the nodes' counters to the tables.

use o2ibctl::hardware::compare::cell;
use o2ibctl::hardware::sample::Sample;
use o2ibctl::hardware::workload::{Kind, Workload, MIB};

/// What a node prints. `ticks` are its user, system and softirq time each.
fn reading(clock: f64, ticks: u64, messages: [u32; 2], mibs: [u64; 2]) -> String {
    let ([sent, received], [out, into]) = (messages, mibs.map(|it| it << 20));
    let idle = ticks * 50;
    format!(
        "statistics:\n    send_count: {sent}\n    resend_count: 9\n    recv_count: {received}\n    \
         send_length: {out}\n    recv_length: {into}\nclock: {clock:.9}\n\
         cpu  {ticks} 0 {ticks} {idle} {idle} 0 {ticks} {idle} 0 0\ncpu0 0\ncpu1 0\n"
    )
}

fn since_zero(messages: [u32; 2], mibs: [u64; 2]) -> Sample {
    let readings = reading(10.0, 7, [0, 0], [0, 0]) + &reading(12.0, 107, messages, mibs);
    Sample::parse(&readings).unwrap()
}

#[test]
fn rates_and_cpu_time_come_from_the_counters() {
    let pings = since_zero([250_000, 250_000], [40, 40]);
    assert_eq!(pings.rate(&Workload::ping(1)), 125_000.0);
    assert_eq!(pings.cpu(&Workload::ping(1)), Some(6.0));

    let [read, write] = [Kind::Read, Kind::Write].map(|kind| Workload::bulk(kind, MIB, 8));
    let (sink, source) = (since_zero([9, 9], [2, 2048]), since_zero([9, 9], [2048, 2]));
    assert_eq!((sink.rate(&read), source.rate(&write)), (1024.0, 1024.0));
    assert_eq!((sink.cpu(&read), source.cpu(&read)), (Some(1.5), Some(1.5)));
    assert_eq!(since_zero([0, 0], [0, 0]).cpu(&read), None);
}

#[test]
fn work_that_the_tick_missed_is_counted() {
    let before = reading(1.0, 0, [0, 0], [0, 0]);
    // In 2 s on two CPUs: 0.03 s seen busy, and 1.5 s idle.
    let sample = Sample::parse(&(before + &reading(3.0, 1, [0, 0], [0, 0]))).unwrap();
    assert!((2.49..=2.5).contains(&sample.cpu_seconds), "{sample:?}");
}

#[test]
fn a_count_of_messages_may_wrap() {
    let before = reading(1.0, 0, [u32::MAX - 1, 0], [0, 0]);
    let sample = Sample::parse(&(before + &reading(2.0, 0, [3, 0], [0, 0]))).unwrap();
    assert_eq!(sample.messages_sent, 5.0);
}

#[test]
fn bad_readings_are_named() {
    let one = reading(5.0, 0, [0, 0], [0, 0]);
    let two = one.clone() + &reading(6.0, 0, [0, 0], [0, 0]);
    for (readings, phrase) in [
        (String::new(), "cannot read"),
        (one.clone(), "cannot read"),
        (two.replace("recv_length: 0", "recv_length:"), "recv_length"),
        (one + &reading(4.0, 0, [0, 0], [0, 0]), "clock was set back"),
    ] {
        let error = Sample::parse(&readings).unwrap_err().to_string();
        assert!(error.contains(phrase), "{error}");
    }
}

#[test]
fn the_consoles_own_messages_do_not_pass_for_a_workload() {
    let reads = [Workload::bulk(Kind::Read, MIB, 8)];
    assert!(since_zero([8, 16], [0, 8]).covers(&reads));
    assert!(!since_zero([8, 16], [8, 7]).covers(&reads));
    assert!(!since_zero([8, 7], [0, 0]).covers(&[Workload::ping(8)]));
}

#[test]
fn a_cell_has_the_median_the_spread_and_the_ratio() {
    assert_eq!(
        cell(&[220.0, 180.0, 200.0], &[90.0, 110.0]),
        "200 +-10% 2.00x"
    );
    assert_eq!(cell(&[0.25], &[]), "0.250");
    assert_eq!(cell(&[0.0, 0.0], &[0.0]), "0.000");
    assert_eq!(cell(&[], &[1.0]), "-");
}
