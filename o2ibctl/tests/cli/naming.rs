// SPDX-License-Identifier: GPL-2.0

//! The ways in which a peer can be named, and the names that are shown for it.

use crate::faults::DOWN;
use crate::site::{nid, Site, DEBUGFS};
use serde_json::{json, Value};
use std::fs;

const HOSTS: &str = "10.1.0.2 OSS02.Example.org oss-two\n10.1.0.3 oss03\n10.1.0.4 oss04\n\
    10.1.0.10 mds1-ib0\n10.9.9.9 gone\n";
const LNET_PEERS: &str = "peer:
-     primary nid: 10.1.0.20@o2ib
      Multi-Rail: true
      peer ni:
      -     nid: 10.1.0.20@o2ib
            state: NA
      -     nid: 10.1.0.21@o2ib
            state: NA
-     primary nid: 2001:db8::7@tcp
      peer ni:
      -     nid: 10.1.0.30@o2ib
";

/// 120 peers, of which 10.1.0.2 is dead.
pub fn site() -> Site {
    let site = Site::new(120, &["", "", &format!("{DOWN} last_cause=unreachable")]);
    site.put("peer-hosts", HOSTS);
    site.put("commands/lnetctl-peer", LNET_PEERS);
    site
}

/// The last numbers of the peers that `why` shows. `peers` must show the same.
fn selected(site: &Site, typed: &str) -> Vec<usize> {
    let numbers = |command, pointer| {
        let answer: Value =
            serde_json::from_str(&site.run_words(&["--json", command, typed]).out).unwrap();
        let peers = answer.pointer(pointer).and_then(Value::as_array);
        let number = |peer: &Value| (0..120).find(|it| peer["nid"] == nid(*it)).unwrap();
        Vec::from_iter(
            peers
                .unwrap_or_else(|| panic!("{typed}: {answer}"))
                .iter()
                .map(number),
        )
    };
    let (why, mut peers) = (numbers("why", "/peers"), numbers("peers", ""));
    peers.sort();
    assert_eq!(why, peers, "{typed}");
    why
}

#[test]
fn one_peer_is_found_however_it_is_written() {
    let site = site();
    for typed in [
        "10.1.0.2",
        "10.1.0.2@o2ib",
        "10.1.0.2@o2ib0",
        "10.1.0.2@o2ib00",
        "10.1.0.2@O2IB",
        "010.001.000.002@o2ib",
        " 10.1.0.2@o2ib\r",
        "\u{a0}\u{201c}10.1.0.2@o2ib\u{201d}",
        "10.1.0.2@o2ib.",
        "10.1.0.2@o2ib):",
        "10.1.0.2@o2ib(3):",
        "12345-10.1.0.2@o2ib:",
        "U12345-10.1.0.2@o2ib",
        "MGC10.1.0.2@o2ib_0",
        "10.1.0.2@o2ib_UUID",
        "o400->lustre-OST0000-osc-ffff8881@10.1.0.2@o2ib:28/4",
        "10.1.0.2@o2ib:/lustre",
        "10.1.0.2@o2ib[0-3]",
        "10.1.0.2@o2ib*",
        "oss02",
        "OSS02@o2ib",
        "oss02:",
        "oss02.example.org.",
        "oss-two",
    ] {
        assert_eq!(selected(&site, typed), [2], "{typed}");
    }
}

#[test]
fn ranges_and_lists_select_in_numeric_order() {
    let site = site();
    for (typed, expected) in [
        ("10.1.0.[2-3]@o2ib", &[2, 3][..]),
        ("10.1.0.[100,10,2]", &[2, 10, 100]),
        ("10.[0-255].*.[2-8/3,11]@o2ib", &[2, 5, 8, 11]),
        ("10.1.0.1[0-1]", &[10, 11]),
        ("10.1.0.3,10.1.0.2@o2ib, oss04", &[2, 3, 4]),
        ("10.1.0.3\r\n10.1.0.2\r\n", &[2, 3]),
        (
            "10.1.0.2@o2ib,10.1.0.3@o2ib:oss04@o2ib:/lustre/a",
            &[2, 3, 4],
        ),
        ("oss[01-03,09]", &[2, 3]),
        ("oss[03-04],mds[1-2]-ib[0-1]", &[3, 4, 10]),
        ("OSS*", &[2, 3, 4]),
    ] {
        assert_eq!(selected(&site, typed), expected, "{typed}");
    }
    for all in ["*", "*@o2ib", "10.1.*.*"] {
        assert_eq!(selected(&site, all), Vec::from_iter(0..120));
    }
    assert_eq!(site.listed("peers oss04 oss03"), [nid(3), nid(4)]);
    assert_eq!(site.listed("top --count 1 --interval 0 oss03"), [nid(3)]);
}

#[test]
fn a_primary_nid_stands_for_all_rails() {
    let site = site();
    assert_eq!(selected(&site, "10.1.0.20@o2ib"), [20, 21]);
    assert_eq!(selected(&site, "10.1.0.21@o2ib"), [21]);
    assert_eq!(selected(&site, "2001:DB8:0::7@tcp"), [30]);
}

#[test]
fn a_mistake_is_told_from_an_unknown_peer() {
    let site = site();
    for (typed, phrase) in [
        ("10.1.0.200", "the driver knows nothing of 10.1.0.200\n"),
        ("10.1.0.2@o2ib1", "knows nothing of 10.1.0.2@o2ib1\n"),
        ("10.1.0.2@tcp", "knows nothing of 10.1.0.2@tcp\n"),
        ("10.7.0.1,10.7.0.2", "of 10.7.0.1, nor of the others\n"),
        ("gone", "knows nothing of gone (10.9.9.9)\n"),
        ("garbage", "not a NID, an address or the name of a peer"),
        ("mds1", "did you mean mds1-ib0?"),
        ("10.1.0.256", "\"256\" is not a number from 0 to 255"),
        ("10.1.0", "four numbers"),
        ("10.1.0.2@o2bi", "\"o2bi\" is not an LNet network"),
        ("10.1.0.2@", "\"\" is not an LNet network"),
        ("10.1.0.2,10.1.0", "\"10.1.0\" is not a NID"),
        ("10.1.0.[3-2]", "runs backwards"),
        ("10.1.0.[2-3", "not closed"),
        ("10.1.0.[2-3/0]", "not a range"),
        ("oss[0-99999999999]", "more than 65536"),
        ("a[1-999]b[1-999]", "more than 65536"),
        ("a[1-60000],b[1-60000]", "more than 65536"),
        ("@oss", "$(nodeset -f @oss)"),
        ("@o2ib", "nothing stands before the @"),
        ("oss02,-x", "a host name has only"),
        ("\x1b[2J", "\"?[2j\" is not a NID"),
        (" ,", "is not a NID"),
    ] {
        for command in ["why", "peers"] {
            let ran = site.run_words(&[command, typed]);
            assert_eq!((ran.status, &*ran.out), (3, ""), "{typed}");
            assert!(ran.err.contains(phrase), "{typed}: {}", ran.err);
            let is_unknown = phrase.contains("nothing of") || phrase.contains("nor of");
            assert_eq!(ran.err.contains("knows nothing"), is_unknown, "{typed}");
        }
    }
    let ran = site.run("why 10.1.0.3,10.7.0.1");
    assert!(ran.status == 0 && ran.out.starts_with("10.1.0.3@o2ib is connected"));
    assert_eq!(ran.err, "o2ibctl: the driver knows nothing of 10.7.0.1\n");
}

#[test]
fn peers_are_listed_in_numeric_order() {
    let dead = format!("{DOWN} last_cause=unreachable");
    let site = Site::new(300, &vec![&*dead; 300]);
    let expected = Vec::from_iter((0..300).map(nid));
    assert_eq!(site.listed("peers"), expected);
    let sick = site.json("status")["sick"].take();
    let nids = sick
        .as_array()
        .unwrap()
        .iter()
        .map(|it| it["nid"].as_str().unwrap());
    assert_eq!(Vec::from_iter(nids), expected);
}

fn last_row(site: &Site, line: &str) -> String {
    let out = site.run(line).out;
    Vec::from_iter(out.lines().last().unwrap().split_whitespace()).join(" ")
}

#[test]
fn hosts_and_primary_nids_are_shown() {
    let site = site();
    let status = site.run("status").out;
    assert!(status.contains("10.1.0.2@o2ib (OSS02.Example.org)  dead"));
    assert!(!site.run("status --numeric").out.contains("OSS02"));
    assert!(last_row(&site, "peers oss03").starts_with("10.1.0.3@o2ib oss03 connected"));
    assert!(last_row(&site, "peers --numeric oss03").starts_with("10.1.0.3@o2ib - connected"));
    assert!(last_row(&site, "peers 10.1.0.21").ends_with(" 10.1.0.20@o2ib"));
    assert_eq!(site.json("peers oss03")[0]["host"], "oss03");
    let rail = site.json("why 10.1.0.21")["peers"][0].take();
    assert_eq!(rail["primary_nid"], "10.1.0.20@o2ib");
}

#[test]
fn queue_pairs_and_fabric_addresses_are_shown() {
    let (site, name) = (Site::new(1, &[]), format!("{DEBUGFS}/peer_table"));
    let table = fs::read_to_string(site.path(&name)).unwrap();
    let (head, row) = table.split_once('\n').unwrap();
    let table = format!("qp\tits_qp\tits_lid\tits_gid\t{head}\n17\t300\t26\tfe80::2\t{row}");
    site.put(&name, &table);
    assert_eq!(
        last_row(&site, "peers --fabric"),
        "10.1.0.0@o2ib - connected - 17 300 26 fe80::2 10.0.0.1@o2ib -"
    );
    let why = site.run("why 10.1.0.0").out;
    for fact in [
        "fe80::2\n",
        "26 (0x1a)\n",
        "17 (0x11) here, 300 (0x12c) there\n",
    ] {
        assert!(why.contains(fact), "{why}");
    }
}

#[test]
fn folded_json_has_no_measurements() {
    let expected = json!([{"nid": nid(3), "state": "connected", "fault": null}]);
    assert_eq!(site().json("peers --fold oss03"), expected);
}
