// SPDX-License-Identifier: GPL-2.0

//! Which facts make which fault.

use crate::site::{nid, Site, DEBUGFS, INTERFACE};

pub const DOWN: &str = "state=backing_off connections=0 down=true";
pub const HELD: &str = "state=held connections=0 last_cause=transport_error \
    loss_cause=transport_error loss_seconds=1 held_seconds=1";
const LATE: &str = "latency_fabric_min_seconds=0.1 latency_fabric_max_seconds=0.11";
const LAGS: &str = "latency_fabric_min_seconds=0.005";
pub const BULK: &str = "oldest_kind=put_source oldest_waits_for=completion";

pub fn verdict(site: &Site) -> String {
    let first = site.run(&format!("why {} --fold", nid(0))).out;
    let (_, verdict) = first.lines().next().unwrap().split_once(": ").unwrap();
    verdict.into()
}

#[test]
fn each_fault_is_named_and_placed_and_no_other_peer_is_blamed() {
    let frozen = "loss_cause=peer_frozen loss_remedy=look loss_seconds=3";
    let too_large = "loss_cause=mtu_mismatch loss_seconds=3";
    let broke = "loss_cause=transport_error loss_seconds=3";
    let shrunk = "closed_mtu=4096 mtu=1024 its_port_mtu=1024";
    for (facts, expected) in [
        (&*format!("{DOWN} last_cause=unreachable"), "dead (peer)"),
        (
            &format!("{DOWN} last_cause=unreachable {frozen}"),
            "frozen (peer)",
        ),
        (&format!("{frozen} silence_seconds=2"), "frozen (peer)"),
        ("silence_seconds=8 echo_acknowledged=true", "frozen (peer)"),
        ("silence_seconds=8 echo_acknowledged=false", "dead (peer)"),
        ("silence_seconds=7 echo_acknowledged=true", "no fault"),
        (&format!("{DOWN} last_cause=no_listener"), "refused (peer)"),
        (
            &format!("{DOWN} last_cause=credit_timeout"),
            "starved (peer)",
        ),
        (&format!("{DOWN} last_cause=local_error"), "local (here)"),
        ("its_port_mtu=1024", "mtu (peer)"),
        ("mtu=8192 its_port_mtu=8192", "mtu (peer)"),
        ("its_port_mtu=1024 announced_port_mtu=1024", "no fault"),
        (&format!("{broke} closed_mtu=8192"), "unstable (fabric)"),
        (
            &format!("{too_large} mtu=1024 its_port_mtu=1024"),
            "mtu (peer)",
        ),
        (too_large, "unstable (fabric)"),
        (&format!("{broke} {shrunk}"), "mtu (peer)"),
        (
            &format!("{broke} {shrunk} closed_mtu=1024"),
            "unstable (fabric)",
        ),
        (shrunk, "no fault"),
        (&format!("{HELD} attempts=1"), "held (fabric)"),
        (&format!("{HELD} held_seconds=9"), "held (fabric)"),
        ("held_seconds=9 attempts=1", "held (fabric)"),
        (&format!("{HELD} held_seconds=2 attempts=1"), "dead (peer)"),
        (
            &format!("{HELD} held_seconds=2 silence_seconds=3"),
            "dead (peer)",
        ),
        (&format!("{HELD} silence_seconds=8"), "frozen (peer)"),
        (&format!("{HELD} its_port_mtu=1024"), "mtu (peer)"),
        (
            "oldest_waits_for=credits oldest_seconds=3",
            "starved (peer)",
        ),
        ("oldest_waits_for=answer oldest_seconds=3", "busy (peer)"),
        ("latency_peer_seconds=2.5", "busy (peer)"),
        (
            "oldest_waits_for=send_queue oldest_seconds=3",
            "local (here)",
        ),
        (LATE, "slow (fabric)"),
        (LAGS, "slow (fabric)"),
        (&format!("{LAGS} {BULK}"), "no fault"),
        (&format!("{LATE} {BULK}"), "slow (fabric)"),
        ("latency_fabric_min_seconds=0.001", "no fault"),
        ("late_sends=3", "lossy (fabric)"),
        ("its_late_sends=3", "lossy (fabric)"),
        ("late_sends=2 latency_fabric_max_seconds=0.5", "no fault"),
        (frozen, "unstable (peer)"),
        ("loss_cause=local_error loss_seconds=3", "unstable (here)"),
        (
            "loss_cause=transport_error loss_seconds=3",
            "unstable (fabric)",
        ),
        ("loss_cause=transport_error loss_seconds=61", "no fault"),
        ("oldest_waits_for=credits oldest_seconds=0.5", "no fault"),
        (
            "oldest_waits_for=credits oldest_seconds=3 silence_seconds=3",
            "no fault",
        ),
        (&format!("{LATE} latency_age_seconds=30"), "no fault"),
        ("mtu=1024 its_port_mtu=1024", "no fault"),
        (
            "state=idle connections=0 last_cause=peer_closed",
            "no fault",
        ),
    ] {
        let site = Site::new(10, &[facts]);
        assert_eq!(verdict(&site), expected, "{facts}");
        let sick = site.listed("peers --sick");
        assert_eq!(sick.len(), usize::from(expected != "no fault"), "{facts}");
    }
}

#[test]
fn what_all_peers_share_is_laid_at_this_node() {
    assert_eq!(verdict(&Site::new(5, &[LATE; 5])), "slow (here)");
    assert_eq!(verdict(&Site::new(1, &[LATE])), "slow (fabric)");
    let stall = ["late_sends=4"; 5];
    assert_eq!(verdict(&Site::new(5, &stall)), "no fault");

    let site = Site::new(5, &[&format!("{DOWN} last_cause=unresolved")]);
    site.put(
        &format!("{DEBUGFS}/interfaces"),
        &INTERFACE.replace("up", "down"),
    );
    assert_eq!(verdict(&site), "local (here)");
}

#[test]
fn a_site_can_say_what_is_slow() {
    let site = Site::new(10, &["latency_fabric_min_seconds=0.0015"]);
    assert!(site.listed("peers --sick").is_empty());
    assert_eq!(site.listed("peers --sick --slow 1ms"), [nid(0)]);
    let site = Site::new(10, &[LAGS]);
    assert!(site.listed("peers --sick --slow 10ms").is_empty());
}

#[test]
fn a_few_milliseconds_are_slow_only_beside_far_quicker_peers() {
    assert_eq!(verdict(&Site::new(5, &[LAGS; 5])), "no fault");
    assert_eq!(verdict(&Site::new(1, &[LAGS])), "no fault");
    let mut peers = ["latency_fabric_min_seconds=0.0005"; 5];
    peers[0] = LAGS;
    assert_eq!(verdict(&Site::new(5, &peers)), "no fault");
}

#[test]
fn a_wrong_mtu_is_placed_at_the_node_that_differs() {
    let (larger, smaller) = ("mtu=8192 its_port_mtu=8192", "its_port_mtu=1024");
    for (count, facts, expected) in [
        (1, &[larger][..], "mtu (here)"),
        (9, &[larger; 9], "mtu (here)"),
        (9, &[larger; 5], "mtu (peer)"),
        (9, &["mtu=8192 announced_port_mtu=8192"; 9], "mtu (here)"),
        (1, &[smaller], "mtu (peer)"),
        (9, &[smaller; 5], "mtu (peer)"),
        (9, &[smaller; 9], "mtu (here)"),
    ] {
        assert_eq!(verdict(&Site::new(count, facts)), expected, "{facts:?}");
    }
}

#[test]
fn dead_peers_are_laid_at_this_node_only_if_no_other_answers() {
    let dead = &*format!("{DOWN} last_cause=unreachable");
    let refusing = &*format!("{DOWN} last_cause=no_listener");
    let (idle, gone) = ("latency_age_seconds=90", "state=idle connections=0");
    for (facts, expected) in [
        (&[dead; 40][..], "dead (here)"),
        (&[dead, dead, dead, idle, gone, gone, gone], "dead (here)"),
        (&[dead, dead, dead, "silence_seconds=3"], "dead (here)"),
        (&[dead], "dead (peer)"),
        (&[dead, dead, dead, "latency_age_seconds=24"], "dead (peer)"),
        (&[dead, dead, dead, refusing], "dead (peer)"),
        (&[dead, dead, dead, idle, idle, idle], "dead (peer)"),
        (&[refusing; 40], "refused (peer)"),
    ] {
        let site = Site::new(facts.len(), facts);
        assert_eq!(verdict(&site), expected, "{facts:?}");
        let status = i32::from(expected.ends_with("(here)"));
        assert_eq!(site.run("doctor").status, status, "{facts:?}");
    }
}

#[test]
fn the_rails_of_one_dead_server_count_once() {
    let dead = format!("{DOWN} last_cause=unreachable");
    for (count, rails, expected) in [(4, 4, "dead (peer)"), (2, 1, "dead (here)")] {
        let site = Site::new(count, &vec![&*dead; count]);
        let nis: Vec<_> = (0..rails)
            .map(|it| format!("{{nid: {}}}", nid(it)))
            .collect();
        let peer = format!("{{primary nid: {}, peer ni: [{}]}}", nid(0), nis.join(","));
        site.put("commands/lnetctl-peer", &format!("peer: [{peer}]"));
        assert_eq!(verdict(&site), expected);
    }
}
