// SPDX-License-Identifier: GPL-2.0

//! Times, sizes and keywords have the same spellings in every option.

use crate::site::{nid, Site};
use o2ibctl::units::{duration, size};
use std::time::Duration;

#[test]
fn times_and_sizes_have_their_values() {
    for text in [
        "0.005",
        "5e-3",
        "5ms",
        "5 MS",
        " 5msec\r",
        "5000us",
        "5000\u{b5}s",
        "5000\u{3bc}s",
        "0.005s",
    ] {
        assert_eq!(duration(text), Ok(Duration::from_millis(5)), "{text}");
    }
    for text in ["90", "1.5m", "1.5M", "1m 30s"] {
        assert_eq!(duration(text), Ok(Duration::from_secs(90)), "{text}");
    }
    for text in ["1610612736", "1.5G", "1.5g", "1.5 GB", "1.5GiB", "1536M"] {
        assert_eq!(size(text), Ok(3 << 29), "{text}");
    }
    for text in [
        "",
        "-1",
        "nan",
        "inf",
        "1e400",
        "1,5",
        "1,5s",
        "5x",
        "99999999999999999999999y",
    ] {
        assert!(duration(text).is_err() && size(text).is_err(), "{text}");
    }
}

#[test]
fn every_option_takes_them() {
    let first = "rtt_seconds=0.006 bytes_sent=1073741825 credit_wait_seconds=61 \
        latency_fabric_min_seconds=0.1";
    let site = Site::new(2, &[first, "state=backing_off"]);
    for options in [
        "--over rtt=5ms",
        "--over RTT=0.005",
        "--over traffic=1G",
        "--over traffic=1GiB/s",
        "--over credit_wait=1m",
        "--sort Credit_Wait -n 1",
        "--fault SLOW --slow 0.05",
        "--fault slow --slow 50MS",
    ] {
        assert_eq!(site.listed(&format!("peers {options}")), [nid(0)]);
    }
    assert!(site.listed("peers --over rtt=7ms").is_empty());
    assert!(site.listed("peers --over traffic=1.1G").is_empty());
    for state in ["backing_off", "backing-off", "BACKING_OFF"] {
        assert_eq!(site.listed(&format!("peers --state {state}")), [nid(1)]);
    }
    assert_eq!(site.listed("top --count 1 --interval 0.001").len(), 2);
    let ran = site.run("check ib0 node2 --seconds 1m --net O2IB1");
    assert!(ran.err.contains("takes no --root"), "{}", ran.err);
}

#[test]
fn a_mistake_is_named_as_text_or_as_json() {
    let site = Site::new(1, &[]);
    for (line, phrase) in [
        ("peers --over rtt=5G", "expected a time such as"),
        ("peers --over traffic=5ms", "expected a size such as"),
        ("peers --over failures=nan", "expected a number"),
        ("peers --over speed=1", "one of state, failures, rtt"),
        ("peers --state asleep", "possible values: connected, idle"),
        ("peers --sort \u{9b}", "'?' for '--sort"),
        ("why", "<PEER>"),
        ("nonsense", "unrecognized subcommand"),
    ] {
        let ran = site.run(line);
        assert_eq!((ran.status, &*ran.out), (3, ""));
        assert!(ran.err.contains(phrase), "{}", ran.err);
        let error = site.json(line)["error"].take();
        assert!(error.as_str().unwrap().contains(phrase), "{error}");
    }
}
