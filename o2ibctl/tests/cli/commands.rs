// SPDX-License-Identifier: GPL-2.0

//! What each command prints.

use crate::faults::DOWN;
use crate::site::{nid, Site, DEBUGFS, INTERFACE};
use std::fs;

const COMMANDS: [&str; 7] = [
    "status",
    "peers",
    "top --count 1 --interval 1ms",
    "why 10.1.0.0",
    "doctor",
    "report",
    "metrics",
];

#[test]
fn peers_are_sorted_and_filtered_by_each_key() {
    let site = Site::new(
        9,
        &[
            "messages_failed=3",
            "rtt_seconds=0.01",
            "latency_peer_seconds=1",
            "bytes_received=5",
            "credit_wait_seconds=2",
            "state=connecting connections=0",
            &format!("{DOWN} last_cause=unreachable"),
        ],
    );
    let keys = ["failures", "rtt", "latency", "traffic", "credit-wait"];
    for (index, key) in keys.into_iter().enumerate() {
        assert_eq!(
            site.listed(&format!("peers --sort {key} -n 1")),
            [nid(index)]
        );
        assert_eq!(
            site.listed(&format!("peers --over {key}=0.005")),
            [nid(index)]
        );
    }
    assert_eq!(site.listed("peers -n 2"), [nid(6), nid(5)]);
    assert_eq!(site.listed("peers --state connecting,idle"), [nid(5)]);
    assert_eq!(site.listed("peers --fault dead,slow"), [nid(6)]);
    // Its totals are old, so nothing moves now.
    assert!(site
        .listed("top --count 1 --interval 1ms --over traffic=0")
        .is_empty());
}

#[test]
fn status_fits_a_screen_and_metrics_are_bounded_however_many_are_sick() {
    let dead = format!("{DOWN} last_cause=unreachable");
    let sites = [100, 1000].map(|sick| Site::new(2000, &vec![&*dead; sick]));
    assert!(sites[1].run("status").out.lines().count() <= 24);
    let [few, many] = sites.map(|site| site.run("metrics").out);
    assert_eq!(few.lines().count(), many.lines().count());
    assert_eq!(many.matches("ko2iblnd_peer_fault{").count(), 5);
    assert!(many.contains("ko2iblnd_sick_peers{fault=\"dead\"} 1000\n"));
}

#[test]
fn like_nodes_fold() {
    let slow = "latency_fabric_min_seconds=0.1";
    let one = Site::new(1, &[slow]);
    let other = Site::new(1, &[&format!("{slow}7 local=10.0.0.2@o2ib bytes_sent=9")]);
    other.put(
        &format!("{DEBUGFS}/interfaces"),
        &INTERFACE.replace(".1@", ".2@"),
    );
    let folded = COMMANDS.map(|line| format!("{line} --fold").replace("metrics", "metrics -o m"));
    for line in folded
        .iter()
        .map(|line| &**line)
        .chain(["status", "doctor"])
    {
        assert_eq!(one.run(line).out, other.run(line).out, "{line}");
    }
    for line in folded {
        assert_eq!(one.json(&line), other.json(&line), "{line}");
    }
}

#[test]
fn every_command_has_json_and_says_in_one_line_why_it_cannot_work() {
    let site = Site::new(2, &[]);
    for line in COMMANDS {
        assert!(site.json(line).get("error").is_none(), "{line}");
    }
    for (gone, phrase) in [
        (&*format!("{DEBUGFS}/peer_table"), "the report lacks"),
        ("sys/module/ko2iblnd/parameters", "C ko2iblnd is loaded"),
        ("sys/module", "no ko2iblnd is loaded"),
    ] {
        fs::rename(site.path(gone), site.path(&gone.replace('/', "-"))).unwrap();
        for line in COMMANDS
            .into_iter()
            .filter(|it| !["doctor", "report"].contains(it))
        {
            let ran = site.run(line);
            assert_eq!((ran.status, ran.err.lines().count()), (3, 1));
            assert_eq!(ran.out.is_empty(), line != "status");
            assert!(ran.err.contains(phrase), "{}", ran.err);
            assert!(site.json(line)["error"].as_str().unwrap().contains(phrase));
        }
    }
    assert_eq!(site.run("peers --over nothing").status, 3);
}

#[test]
fn the_metrics_of_a_driver_that_is_gone_are_replaced() {
    let site = Site::new(1, &[]);
    let written = || {
        site.run("metrics --output ko2iblnd.prom");
        fs::read_to_string(site.path("ko2iblnd.prom")).unwrap()
    };
    let text = written();
    assert!(text.contains("ko2iblnd_up 1\n") && text.contains("ko2iblnd_loaded 1\n"));
    fs::remove_dir_all(site.path("sys")).unwrap();
    let text = written();
    assert!(!text.contains("ko2iblnd_up") && text.contains("ko2iblnd_loaded 0\n"));
}

#[test]
fn text_stays_text() {
    let site = Site::new(1, &["latency_fabric_min_seconds=0.1"]);
    let table = site.path(&format!("{DEBUGFS}/peer_table"));
    let odd = "\"\x1b[2J\\\"}\n\\\\\"";
    fs::write(
        &table,
        fs::read_to_string(&table).unwrap().replace(&nid(0), odd),
    )
    .unwrap();
    assert_eq!(site.listed("peers"), ["\x1b[2J\"}\n\\"]);
    assert!(site.run("status").out.contains("?[2J\"}?\\ "));
    assert!(site
        .run("metrics")
        .out
        .contains(r#"peer="?[2J\"}?\\",fault="slow""#));
}
