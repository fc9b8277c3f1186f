// SPDX-License-Identifier: GPL-2.0

//! Peers that are held, and breaks that were resumed.

use crate::faults::{verdict, HELD};
use crate::site::{nid, Site, DEBUGFS, INTERFACE};
use std::fs;
use std::time::SystemTime;

#[test]
fn each_command_shows_a_held_peer() {
    let site = Site::new(3, &[HELD]);
    for line in ["status", "why 10.1.0.0", "doctor"] {
        let ran = site.run(line);
        assert_eq!(ran.status, 0);
        assert!(ran.out.contains("held (fabric)"), "{}", ran.out);
        assert!(ran.out.contains("check its link"), "{}", ran.out);
    }
    assert!(site
        .run("status")
        .out
        .contains("2 connected, 1 held, 1 sick"));
    assert!(site.run("why 10.1.0.0").out.contains("for 1.0s"));
    assert_eq!(site.listed("peers --state held"), [nid(0)]);
    assert_eq!(site.listed("peers --fault held"), [nid(0)]);
    assert!(site.run("metrics").out.contains("{fault=\"held\"} 1\n"));
}

#[test]
fn the_counters_are_shown_unless_nodes_must_fold() {
    let site = Site::new(1, &[]);
    let one = (INTERFACE.replace("resumed: 0", "resumed: 2"))
        .replace("resent: 0", "resent: 7")
        .replace("expired: 0", "expired: 1");
    let two = one.clone() + one.trim_start_matches("interfaces:");
    site.put(&format!("{DEBUGFS}/interfaces"), &two);
    let line = "4 breaks resumed, 14 messages resent, 2 holds expired\n";
    for command in ["why 10.1.0.0", "top --count 1 --interval 1ms"] {
        assert!(site.run(command).out.contains(line));
        assert!(!site
            .run(&format!("{command} --fold"))
            .out
            .contains("breaks"));
    }
    assert!(!site.run("status").out.contains("breaks"));
    assert_eq!(site.json("status")["interfaces"][0]["messages_resent"], 7);
}

/// The verdict on a peer with these `features` and `facts`, which disconnected `age` seconds ago.
fn after_disconnect(features: &str, facts: &str, age: u64, more: &str) -> String {
    let site = Site::new(2, &[&format!("features=FEATURES {facts}")]);
    let table = format!("{DEBUGFS}/peer_table");
    let text = fs::read_to_string(site.path(&table)).unwrap();
    site.put(&table, &text.replace("FEATURES", features));
    let time = SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs() - age;
    let event = format!(
        "time: {time}, count: 1, peer: {}, local: 10.0.0.1@o2ib, stage: established, \
         cause: peer_closed, reason: gone, {more}",
        nid(0)
    );
    let history = format!("history: [{{{event}}}]");
    site.put(&format!("{DEBUGFS}/history"), &history);
    verdict(&site)
}

#[test]
fn a_disconnect_without_a_goodbye_is_a_break_at_the_other_end() {
    let resumes = "goodbye, resume";
    let shrunk = "closed_mtu=4096 mtu=1024 its_port_mtu=1024";
    for (features, facts, age, more, expected) in [
        (resumes, "", 3, "", "unstable (fabric)"),
        (resumes, "connections=4", 3, "", "unstable (fabric)"),
        (resumes, "", 70, "", "no fault"),
        (resumes, "", 3, "peer_cause: requested", "no fault"),
        (resumes, "state=idle connections=0", 3, "", "no fault"),
        ("goodbye", "", 3, "", "no fault"),
        ("goodbye", shrunk, 3, "", "mtu (peer)"),
        ("", shrunk, 3, "", "no fault"),
    ] {
        let found = after_disconnect(features, facts, age, more);
        assert_eq!(found, expected, "{features}; {facts}; {age}; {more}");
    }
}
