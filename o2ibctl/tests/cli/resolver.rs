// SPDX-License-Identifier: GPL-2.0

//! Looking host names up. A script stands in for `getent`, so no name server is asked.

use o2ibctl::hosts::Hosts;
use std::collections::BTreeSet;
use std::net::Ipv4Addr;
use std::time::{Duration, Instant};

const GETENT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/cli/mock-getent");
const SHORT: Duration = Duration::from_millis(100);
const LONG: Duration = Duration::from_secs(300);

fn hosts() -> Hosts {
    let table = "# site\n192.0.2.1\tmds1.example.org meta # first\n::1 localhost\n";
    Hosts::new(table, Some(GETENT.into()))
}

fn names(names: &[&str]) -> BTreeSet<String> {
    names.iter().map(|name| name.to_string()).collect()
}

fn address(last: u8) -> Ipv4Addr {
    Ipv4Addr::new(192, 0, 2, last)
}

#[test]
fn the_file_comes_first_and_then_the_resolver() {
    let mut hosts = hosts();
    assert!(hosts.learn((1..=255).map(address), LONG));
    assert_eq!(hosts.name(address(1)), Some("mds1.example.org"));
    assert_eq!(hosts.name(address(200)), Some("node200.example.org"));
    assert_eq!(hosts.name(address(255)), None);
    let found = hosts.addresses(&names(&["meta", "alias7", "absent"]), LONG);
    assert_eq!(found.unwrap(), [1, 7].map(address).into());
    assert_eq!(
        hosts.table(&[address(1)].into()),
        "192.0.2.1 mds1.example.org meta\n"
    );
}

#[test]
fn a_resolver_that_hangs_is_given_up() {
    let (mut hosts, began) = (hosts(), Instant::now());
    let silent = (0..2000).map(|it| Ipv4Addr::from_bits(0xc612_0000 + it));
    assert!(!hosts.learn(silent, SHORT));
    assert_eq!(hosts.name(address(1)), Some("mds1.example.org"));
    let error = hosts.addresses(&names(&["mds1", "slow"]), SHORT);
    assert!(error.unwrap_err().to_string().contains("not answered"));
    assert!(began.elapsed() < LONG);
}

#[test]
fn without_getent_names_are_only_missing() {
    let mut hosts = Hosts::new("", Some(format!("{GETENT}-absent").into()));
    assert!(hosts.learn([address(2)].into_iter(), LONG));
    assert_eq!(hosts.name(address(2)), None);
    let error = hosts.addresses(&names(&["node2"]), LONG).unwrap_err();
    assert!(error.to_string().starts_with("cannot run getent"));
}
