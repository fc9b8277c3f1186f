// SPDX-License-Identifier: GPL-2.0

//! LNet's health, routes and `lnet.conf`, and what can be told beside the C driver.

use super::ports::add_port;
use super::{finds, finds_among, finds_nothing, PARAMETERS};
use crate::faults::DOWN;
use crate::site::{nid, Site};
use serde_json::json;
use std::fs;

const NETS: &str = "commands/lnetctl-net";
const ROUTES: &str = "commands/lnetctl-route";
const NET: &str = "net:
    - net type: o2ib
      local NI(s):
        - nid: 10.0.0.1@o2ib
          status: up
          interfaces:
              0: ib0
          health stats:
              fatal_error: 0
              health value: 1000
          tunables:
              peer_credits: 8
              credits: 256
";

fn with_lnet(peers: &[&str]) -> Site {
    let site = Site::new(3, peers);
    site.put(NETS, NET);
    site.put(ROUTES, "");
    site
}

/// A healthy node that runs the C driver. That is its one finding.
pub fn beside_c() -> Site {
    let site = with_lnet(&[]);
    fs::remove_dir_all(site.path("sys")).unwrap();
    site.put(&format!("{PARAMETERS}/timeout"), "50\n");
    site.put("commands/lnetctl-peer-health", "");
    site
}

fn route(net: &str, gateway: usize, state: &str) -> String {
    format!(
        "    - net: {net}\n      gateway: {}\n      state: {state}\n",
        nid(gateway)
    )
}

#[test]
fn low_health_is_a_fault_unless_a_peer_explains_it() {
    let dead = format!("{DOWN} last_cause=unreachable");
    for (health, peer, count, status, phrase) in [
        ("1000", "", 0, 0, "no findings"),
        ("900", "", 1, 0, "health of o2ib on ib0 below 1000"),
        ("0", "", 1, 1, "health of o2ib on ib0 below 500"),
        ("0", &dead, 2, 0, "a dead peer lowers it"),
    ] {
        let site = with_lnet(&[peer]);
        site.put(NETS, &NET.replace("1000", health));
        finds_among(&site, count, status, phrase);
    }
}

#[test]
fn a_dead_router_is_no_fault_of_this_node() {
    let site = with_lnet(&[]);
    let put = |one, other| {
        let routes = [route("o2ib1", 0, one), route("o2ib1", 1, other)].concat();
        site.put(
            ROUTES,
            &format!("route:\n{routes}{}", route("tcp", 2, "up")),
        );
    };
    put("up", "up");
    finds_nothing(&site);
    put("up", "down");
    finds(&site, 0, "some routes to o2ib1 are down: 10.1.0.1@o2ib\n");
    put("down", "down");
    finds(&site, 0, "every route to o2ib1 is down");
}

#[test]
fn what_lnet_conf_has_must_be_in_force() {
    let routed = format!("{NET}route:\n{}", route("o2ib1", 0, "up"));
    let far_side = routed.replace("net: o2ib1", "net: o2ib");
    let twice = format!("{NET}{}", NET.replace("ib0", "ib1"));
    for (conf, count, status, phrase) in [
        (NET, 0, 0, "no findings"),
        ("# net:\n#     - net type: o2ib1\n", 0, 0, "no findings"),
        (&NET.replace("o2ib\n", "o2ib0\n"), 0, 0, "no findings"),
        (&NET.replace("o2ib", "tcp"), 0, 0, "no findings"),
        (&far_side, 0, 0, "no findings"),
        (&NET.replace(": 8", ": 32"), 1, 0, "on ib0 is 8, but 32 in"),
        (&twice, 1, 1, "LNet lacks o2ib on ib1"),
        (&routed, 1, 1, "LNet lacks a route to o2ib1"),
        ("net: [", 1, 0, "not checked: cannot parse /etc/lnet.conf"),
    ] {
        let site = with_lnet(&[]);
        site.put("etc/lnet.conf", conf);
        finds_among(&site, count, 0, phrase);
        let enabled = "etc/systemd/system/multi-user.target.wants/lnet.service";
        site.put(enabled, "[Unit]\n");
        finds_among(&site, count, status, phrase);
    }
}

#[test]
fn faults_of_this_node_show_beside_the_c_driver() {
    let port = "sys/class/infiniband/mlx5_0/ports/1";
    let fatal = NET.replace("error: 0", "error: 1");
    for (file, text, status, phrase) in [
        (NETS, &*fatal, 2, "o2ib on ib0 is down"),
        (NETS, "", 2, "no o2ib interface"),
        (NETS, "net: [", 3, "unknown: port: not checked"),
        ("sys/class/net/ib0/operstate", "down\n", 2, "ib0 is down"),
        (&format!("{port}/state"), "2: INIT\n", 2, "ib0 is down"),
        (&format!("{port}/rate"), "25 Gb/sec (1X EDR)", 1, "one lane"),
        (&format!("{port}/counters/link_downed"), "2", 0, "counted"),
        (&format!("{PARAMETERS}/retry_count"), "0", 1, "one lost"),
    ] {
        let site = beside_c();
        add_port(&site, 0, "InfiniBand", "100 Gb/sec (4X EDR)");
        site.put(file, text);
        finds_among(&site, 2, status, phrase);
    }
}

#[test]
fn beside_the_c_driver_health_tells_a_cut_off_node_from_dead_peers() {
    for (own, peers, count, status, phrase) in [
        ("1000", &[1000, 1000][..], 1, 0, "C driver"),
        ("0", &[0, 1000], 3, 0, "some peers on o2ib: 10.1.0.0@o2ib\n"),
        ("0", &[0], 3, 0, "some peers"),
        ("1000", &[0, 0], 2, 0, "some peers"),
        ("0", &[0, 800], 3, 1, "every peer"),
    ] {
        let site = beside_c();
        site.put(NETS, &NET.replace("1000", own));
        let mut text = "peer:\n".to_owned();
        for (index, health) in peers.iter().enumerate() {
            let (nid, health) = (nid(index), format!("{{health value: {health}}}"));
            text += &format!("- primary nid: {nid}\n  peer ni:\n  - nid: {nid}\n");
            text += &format!("    health stats: {health}\n");
        }
        site.put("commands/lnetctl-peer-health", &text);
        finds_among(&site, count, status, phrase);
    }
}

#[test]
fn beside_the_c_driver_arp_tells_of_peers_that_lnet_does_not_rate() {
    let (failed, stale) = (("FAILED", 20), ("STALE", 20));
    let (asking, just_asked) = (("INCOMPLETE", 2), ("INCOMPLETE", 0));
    // Each host has a list of entries, each with its state and its age.
    for (hosts, count, status, phrase) in [
        (&[&[failed][..], &[asking]][..], 2, 1, "every peer"),
        (&[&[failed], &[failed], &[just_asked]], 2, 1, "every peer"),
        (&[&[failed]], 2, 0, "some peers"),
        (&[&[failed], &[just_asked]], 2, 0, "some peers"),
        (&[&[failed], &[failed], &[stale]], 2, 0, "some peers"),
        (&[&[failed], &[failed], &[]], 2, 0, "some peers"),
        (
            &[&[failed], &[failed, stale]],
            2,
            0,
            "o2ib: 10.1.0.0@o2ib\n",
        ),
        (&[&[just_asked], &[just_asked]], 1, 0, "C driver"),
        (&[&[("FAILED", 600)], &[("FAILED", 600)]], 1, 0, "C driver"),
    ] {
        let site = beside_c();
        let (mut peers, mut table) = ("peer:\n".to_owned(), Vec::new());
        for (index, entries) in hosts.iter().enumerate() {
            let nid = nid(index);
            peers += &format!("- primary nid: {nid}\n  peer ni:\n  - nid: {nid}\n");
            let host = nid.trim_end_matches("@o2ib");
            for (state, age) in *entries {
                table.push(json!({"dst": host, "state": [state], "updated": age}));
            }
        }
        site.put("commands/lnetctl-peer-health", &peers);
        site.put("commands/ip-neigh", &json!(table).to_string());
        finds_among(&site, count, status, phrase);
    }
}
