// SPDX-License-Identifier: GPL-2.0

//! The command line of `check`. A made-up node is given with `--root`, so the check never starts.

use crate::site::Site;

#[test]
fn check_takes_its_options_and_refuses_a_report_for_a_node() {
    let ran = Site::new(0, &[]).run(
        "check ib0 node2 --peer-interface ib1 --net o2ib3 --options a=1 --rounds 0 --seconds 60 \
         --rust r.ko --c c.ko --ssh rsh --json out.json",
    );
    assert_eq!((ran.status, &*ran.out), (3, ""));
    assert!(ran.err.contains("takes no --root"), "{}", ran.err);
}

#[test]
fn check_names_a_bad_argument() {
    let site = Site::new(0, &[]);
    for (arguments, phrase) in [
        ("node2 --net tcp0", "expected o2ib"),
        ("node2 --net o2ib0;", "expected o2ib"),
        ("node2 --seconds 0", "--seconds"),
        ("node2 --seconds 61", "--seconds"),
        ("node2 --rounds=-1", "--rounds"),
        ("node2 --ssh 'ssh", "quotes closed"),
        ("node2 --ssh=", "expected a command"),
        ("node2 --json", "--json <FILE>"),
        ("-- -v", "a host's name"),
    ] {
        let ran = site.run(&format!("check ib0 {arguments}"));
        assert_eq!(ran.status, 3);
        assert!(ran.err.contains(phrase), "{}", ran.err);
    }
}

#[test]
fn json_may_come_before_any_command() {
    let site = Site::new(1, &[]);
    assert_eq!(site.run("--json peers").out, site.run("peers --json").out);
    let ran = site.run("--json check ib0 node2 --json out.json");
    assert!(ran.out.starts_with("{\"error\":"), "{}", ran.out);
}
