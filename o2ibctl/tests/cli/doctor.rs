// SPDX-License-Identifier: GPL-2.0

//! Each finding, and the exit status that it makes.

mod lnet;
mod module;
mod ports;

use crate::faults::{BULK, DOWN};
use crate::site::{Site, DEBUGFS, INTERFACE};
use std::process::{Command, Stdio};

const PARAMETERS: &str = "sys/module/ko2iblnd/parameters";

/// What `doctor` says of a site, which it must also say of that site's report.
fn doctor(site: &Site) -> (i32, String) {
    let ran = site.run("doctor");
    let saved = site.run("report -o saved.tar.gz");
    assert_eq!((saved.status, &*ran.err), (0, ""), "{}", saved.err);
    let again = site.run("doctor --root saved.tar.gz");
    assert_eq!((again.status, &again.out), (ran.status, &ran.out));
    (ran.status, ran.out)
}

/// Requires `count` findings, one of which has the phrase.
fn finds_among(site: &Site, count: usize, status: i32, phrase: &str) {
    let (found, out) = doctor(site);
    assert!(out.contains(phrase), "{phrase}: {out}");
    let remedies = out.matches("remedy: ").count();
    assert_eq!((found, remedies), (status, count), "{out}");
}

fn finds(site: &Site, status: i32, phrase: &str) {
    finds_among(site, 1, status, phrase);
}

fn finds_nothing(site: &Site) {
    finds_among(site, 0, 0, "no findings\n");
}

#[test]
fn a_healthy_node_has_no_findings() {
    finds_nothing(&Site::new(3, &[]));
}

#[test]
fn a_fault_of_this_node_is_an_error() {
    for (file, text, phrase) in [
        (
            "interfaces",
            &*INTERFACE.replace("up", "down"),
            "o2ib on ib0 is down",
        ),
        (
            "interfaces",
            &INTERFACE.replace("ants: 0", "ants: 1"),
            "a bug of its own",
        ),
        ("interfaces", "interfaces: []", "no o2ib interface"),
        (
            "adapters",
            "adapters: [{name: x, failed: true}]",
            "x has failed",
        ),
    ] {
        let site = Site::new(0, &[]);
        site.put(&format!("{DEBUGFS}/{file}"), text);
        finds(&site, 2, phrase);
    }
}

#[test]
fn peers_with_one_finding_share_it_and_their_own_faults_fail_no_health_check() {
    let dead = format!("{DOWN} last_cause=unreachable");
    for (facts, status, phrase) in [
        (
            "its_timeout=10",
            0,
            "timeout is 50 here, but 10 on 10.1.0.0@o2ib, ",
        ),
        (
            "its_peer_credits=32",
            0,
            "peer_credits is 8 here, but 32 on",
        ),
        (
            "its_peer_credits= queue_depth=4",
            0,
            "peer_credits is 8 here, but 4 on",
        ),
        (
            "mtu=1024 its_port_mtu=1024",
            0,
            "MTU is 4096 here, but 1024 on",
        ),
        (
            "loss_cause=local_error loss_seconds=3",
            1,
            "unstable (here)",
        ),
        (&dead, 0, "10.1.0.2@o2ib and others"),
    ] {
        finds(&Site::new(9, &[facts; 5]), status, phrase);
    }
}

#[test]
fn two_ports_on_a_subnet_need_their_arp_settings() {
    let site = Site::new(1, &[]);
    let link = |name: &str, last: u8| serde_json::json!({"ifname": name, "addr_info": [{"local": format!("10.0.0.{last}"), "prefixlen": 16}]});
    site.put(
        "commands/ip-address",
        &format!("[{},{}]", link("ib0", 1), link("ib1.8", 2)),
    );
    let set = |scope: &str, name: &str, value: &str| {
        site.put(&format!("proc/sys/net/ipv4/conf/{scope}/{name}"), value);
    };
    set("all", "arp_ignore", "0");
    set("ib0", "arp_ignore", "1");
    set("all", "arp_announce", "2");
    finds(&site, 1, "set net.ipv4.conf.ib1/8.arp_ignore=1 with");
    set("all", "arp_ignore", "1");
    assert_eq!(site.run("doctor").status, 0);
}

#[test]
fn another_mtu_is_a_fault_only_of_the_node_that_has_less_than_the_rest() {
    let (smaller, larger) = ("mtu=1024 its_port_mtu=1024", "its_port_mtu=8192");
    finds(&Site::new(41, &[smaller]), 0, "4096 here, but 1024 on");
    finds(&Site::new(41, &[larger]), 0, "4096 here, but 8192 on");
    finds(&Site::new(1, &[larger]), 0, "4096 here, but 8192 on");
    let site = Site::new(40, &[larger; 40]);
    finds(&site, 1, "4096 here, but 8192 on");
    // The subnet manager gives each path the lower MTU.
    let link_layer = "sys/class/infiniband/mlx5_0/ports/1/link_layer";
    site.put(link_layer, "InfiniBand\n");
    finds(&site, 0, "4096 here, but 8192 on");
}

#[test]
fn what_a_peer_said_before_the_mtu_was_raised_is_not_believed() {
    let before = "mtu=1024 its_port_mtu=1024 announced_port_mtu=1024";
    finds_nothing(&Site::new(1, &[before]));
}

#[test]
fn a_full_send_queue_is_a_fault_only_if_most_are_full() {
    let full = "oldest_waits_for=send_queue oldest_seconds=3";
    finds(&Site::new(1, &[full]), 0, "local (here)");
    finds(&Site::new(9, &[full; 2]), 0, "local (here)");
    finds(&Site::new(9, &[full; 8]), 1, "local (here)");
}

#[test]
fn delay_to_all_peers_is_a_fault_unless_this_node_fills_its_port() {
    let mut peers = ["latency_fabric_min_seconds=0.08"; 9];
    finds(&Site::new(9, &peers), 1, "slow (here)");
    let writing = format!("{} {BULK}", peers[0]);
    peers[0] = &writing;
    finds(&Site::new(9, &peers), 0, "slow (here)");
}

#[test]
fn harmful_settings_are_named() {
    for (settings, count, status, phrase) in [
        (
            "timeout=1 retry_count=0 keepalive=0 cksum=1",
            4,
            1,
            "keepalive is 0",
        ),
        ("timeout=4", 1, 1, "timeout is 4"),
        ("timeout=9", 1, 0, "timeout is 9"),
        ("retry_count=0", 1, 1, "one lost packet"),
        ("retry_count=2", 1, 0, "retry_count is 2"),
        ("rnr_retry_count=0", 1, 0, "rnr_retry_count is 0"),
        ("echo_timeout=1", 1, 0, "echo_timeout is 1"),
        (
            "require_privileged_port=1 use_privileged_port=0",
            1,
            0,
            "refuse each other",
        ),
        (
            "timeout=0 retry_count=5 echo_timeout=10 ib_mtu=4096 tos=-1",
            0,
            0,
            "no findings",
        ),
    ] {
        let site = Site::new(1, &[]);
        for (name, value) in settings.split(' ').filter_map(|it| it.split_once('=')) {
            site.put(&format!("{PARAMETERS}/{name}"), value);
        }
        finds_among(&site, count, status, phrase);
    }
}

#[test]
fn settings_are_held_against_what_is_in_force() {
    for (from, to, name, value, phrase) in [
        ("timeout: 50", "timeout: 2", "timeout", "0", "timeout is 2"),
        ("4096", "1024", "ib_mtu", "2048", "on ib0 is 1024"),
    ] {
        let site = Site::new(0, &[]);
        let interfaces = INTERFACE.replace(from, to);
        site.put(&format!("{DEBUGFS}/interfaces"), &interfaces);
        site.put(&format!("{PARAMETERS}/{name}"), value);
        finds(&site, 1, phrase);
    }
}

#[test]
fn a_closed_pipe_does_not_hide_a_fault() {
    let site = Site::new(1, &[]);
    site.put(&format!("{PARAMETERS}/retry_count"), "0");
    let mut reader = Command::new("true").stdin(Stdio::piped()).spawn().unwrap();
    let pipe = reader.stdin.take().unwrap();
    reader.wait().unwrap();
    let mut doctor = Command::new(env!("CARGO_BIN_EXE_o2ibctl"));
    doctor.args(["doctor", "--root"]).arg(site.path(""));
    assert_eq!(doctor.stdout(pipe).status().unwrap().code(), Some(1));
}
