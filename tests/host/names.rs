// SPDX-License-Identifier: GPL-2.0

//! NIDs, and the search for an interface by name or address.

use crate::support::A;
use ko2iblnd::base::interface::{Interface, Missing, Name, Search};
use ko2iblnd::proto::nid::{Incarnation, Nid};
use std::net::Ipv4Addr;

#[test]
fn nids_parse_and_print_as_lnet_writes_them() {
    for (text, value) in [
        ("192.0.2.1@o2ib", 0x0005_0000_c000_0201),
        ("10.0.0.2@o2ib3", 0x0005_0003_0a00_0002),
        ("0.0.0.0@o2ib65535", 0x0005_ffff_0000_0000),
    ] {
        assert_eq!(Nid::parse(text), Some(Nid(value)));
        assert_eq!(Nid(value).to_string(), text);
    }
    assert_eq!(Nid::parse("192.0.2.1@o2ib0"), Some(A.nid));
    assert_eq!(Nid(0x0002_0000_c000_0201).to_string(), "<0x20000c0000201>");
}

#[test]
fn other_nets_and_ipv6_are_not_nids() {
    for text in [
        "",
        "192.0.2.1",
        "@o2ib",
        "192.0.2@o2ib",
        "192.0.2.256@o2ib",
        "192.0.2.1@tcp",
        "192.0.2.1@o2ib65536",
        "192.0.2.1@o2ib+1",
        "192.0.2.1@o2ib1x",
        "2001:db8::1@o2ib",
    ] {
        assert_eq!(Nid::parse(text), None, "{text}");
    }
}

#[test]
fn a_list_names_the_word_at_fault() {
    let list: Vec<_> = Nid::parse_list(" 192.0.2.1@o2ib,,mds1\t192.0.2.1@o2ib0\n").collect();
    assert_eq!(list, [Ok(A.nid), Err("mds1"), Ok(A.nid)]);
    assert_eq!(Nid::parse_list("").count(), 0);
}

#[test]
fn an_incarnation_is_never_zero_or_all_ones() {
    let stamps = [0, 7, u64::MAX].map(|seed| Incarnation::from_seed(seed).0);
    assert_eq!(stamps, [1, 7, u64::MAX - 1]);
}

#[test]
fn a_name_is_up_to_15_bytes_of_anything() {
    assert_eq!(Name::new(b"ib0\0junk"), Name::new(b"ib0"));
    assert_eq!(
        Name::new(&[b'x'; 15]).unwrap().terminated(),
        b"xxxxxxxxxxxxxxx\0"
    );
    assert_eq!(Name::new(&[b'x'; 16]), None);
    assert_eq!(Name::new(b"a\x1b\xff").unwrap().to_string(), r"a\x1b\xff");
}

fn ip(last: u8) -> Ipv4Addr {
    Ipv4Addr::new(192, 0, 2, last)
}

fn find(name: Option<&str>, last: Option<u8>) -> Result<(String, Ipv4Addr), Missing> {
    let named = |text: &str| Name::new(text.as_bytes()).unwrap();
    let mut search = Search::new(name.map(named), last.map(ip));
    for (name, last, enabled) in [
        ("ib0", Some(1), true),
        ("ib0", Some(2), true),
        ("ib0:1", Some(3), true),
        ("bare", None, true),
        ("off", Some(4), false),
    ] {
        search.consider(Interface {
            name: named(name),
            addr: last.map(ip),
            enabled,
            // A link without a carrier is no reason to refuse.
            running: false,
            bond: false,
            mtu: 1500,
        });
    }
    search
        .finish()
        .map(|(found, addr)| (found.name.to_string(), addr))
}

#[test]
fn an_interface_is_found_by_name_alias_or_address() {
    assert_eq!(find(Some("ib0"), None), Ok(("ib0".into(), ip(1))));
    assert_eq!(find(Some("ib0:1"), None), Ok(("ib0:1".into(), ip(3))));
    assert_eq!(find(None, Some(3)), Ok(("ib0:1".into(), ip(3))));
    assert_eq!(find(Some("ib0"), Some(2)), Ok(("ib0".into(), ip(2))));
}

#[test]
fn a_failed_search_says_what_is_missing() {
    assert_eq!(find(Some("ib"), None), Err(Missing::Interface));
    assert_eq!(find(None, None), Err(Missing::Interface));
    assert_eq!(find(Some("bare"), None), Err(Missing::Address));
    assert_eq!(find(Some("off"), None), Err(Missing::Disabled));
    assert_eq!(find(None, Some(9)), Err(Missing::Owner(ip(9))));
    assert_eq!(find(Some("ib0"), Some(3)), Err(Missing::Owner(ip(3))));
}
