// SPDX-License-Identifier: GPL-2.0

//! Configurations that sites use, and the values that `lnetctl net show -v` must give for them.

use crate::support::{MODULE, UNSET};
use ko2iblnd::proto::tunables::{self, BadValue, Key, Tunables};

const BONDED: &str = "peer_credits=32 peer_credits_hiw=16 concurrent_sends=64";
const OMNI_PATH: &str = "peer_credits=32 peer_credits_hiw=16 credits=1024 concurrent_sends=64 \
    ntx=2048 map_on_demand=256 fmr_pool_size=2048 fmr_flush_trigger=512 fmr_cache=1 \
    conns_per_peer=4";

/// The module's parameters after these options, of which the last of a name wins.
fn module(options: &str) -> Tunables {
    let mut module = MODULE;
    for (name, value) in options
        .split_whitespace()
        .map(|it| it.split_once('=').unwrap())
    {
        let value: u32 = value.parse().unwrap();
        match name {
            "credits" => module.credits = value as i32,
            "peer_credits" => module.peer_credits = value as i32,
            "peer_credits_hiw" => module.peercredits_hiw = value,
            "concurrent_sends" => module.concurrent_sends = value,
            "ntx" => module.ntx = value as u16,
            "map_on_demand" => module.map_on_demand = value,
            "fmr_pool_size" => module.fmr_pool_size = value,
            "fmr_flush_trigger" => module.fmr_flush_trigger = value,
            "fmr_cache" => module.fmr_cache = value,
            "conns_per_peer" => module.conns_per_peer = value as u16,
            "tos" => module.tos = value as i16,
            _ => panic!("no parameter {name}"),
        }
    }
    module
}

fn start(options: &str) -> Result<Tunables, BadValue> {
    UNSET.resolve(&module(options))
}

/// Credits, peer credits, mark, sends, ntx, pool, flush trigger, connections and tos.
fn row(shown: Tunables) -> [i64; 9] {
    assert_eq!((shown.timeout, shown.peer_timeout), (50, 180));
    assert_eq!((shown.peer_buffer_credits, shown.fmr_cache), (0, 1));
    assert_ne!(shown.map_on_demand, 0);
    [
        shown.credits.into(),
        shown.peer_credits.into(),
        shown.peercredits_hiw.into(),
        shown.concurrent_sends.into(),
        shown.ntx.into(),
        shown.fmr_pool_size.into(),
        shown.fmr_flush_trigger.into(),
        shown.conns_per_peer.into(),
        shown.tos.into(),
    ]
}

/// The options and the expected values of each site that sets only module parameters.
fn sites() -> [(&'static str, String, [i64; 9]); 6] {
    let older = "peer_credits=128 peer_credits_hiw=64 concurrent_sends=256 map_on_demand=32";
    let soft_roce = "credits=1024 peer_credits=42 concurrent_sends=84 ntx=2048 conns_per_peer=4";
    [
        (
            "untuned client or router",
            "".into(),
            [256, 8, 4, 8, 512, 512, 384, 1, -1],
        ),
        (
            "bonded client",
            BONDED.into(),
            [256, 32, 16, 64, 512, 512, 384, 1, -1],
        ),
        (
            "GPU node",
            format!("{BONDED} map_on_demand=0"),
            [256, 32, 16, 64, 512, 512, 384, 1, -1],
        ),
        (
            "Omni-Path",
            OMNI_PATH.into(),
            [1024, 32, 16, 64, 2048, 2048, 512, 4, -1],
        ),
        (
            "older Omni-Path",
            format!("{OMNI_PATH} {older}"),
            [1024, 128, 64, 256, 2048, 2048, 512, 4, -1],
        ),
        (
            "soft-RoCE",
            soft_roce.into(),
            [1024, 42, 21, 84, 2048, 512, 384, 4, -1],
        ),
    ]
}

#[test]
fn site_configurations_yield_the_c_drivers_values() {
    for (site, options, expected) in sites() {
        let module = module(&options);
        let by_netlink = UNSET.with_defaults(&module);
        for given in [UNSET, by_netlink] {
            assert_eq!(row(given.resolve(&module).unwrap()), expected, "{site}");
        }
    }
}

#[test]
fn an_export_imports_unchanged_under_other_parameters() {
    for (site, options, _) in sites() {
        let exported = start(&options).unwrap();
        assert_eq!(exported.resolve(&MODULE), Ok(exported), "{site}");
    }
}

#[test]
fn lnetctl_derives_the_rest_from_the_peer_credits_it_was_given() {
    let mut given = UNSET.with_defaults(&MODULE);
    given.peer_credits = 16;
    given.set(Key::ConnsPerPeer, 4).unwrap();
    given.set(Key::Tos, 106).unwrap();
    let expected = [256, 16, 8, 16, 512, 512, 384, 4, 106];
    assert_eq!(row(given.resolve(&MODULE).unwrap()), expected);
}

#[test]
fn edges_are_clamped() {
    for (options, expected) in [
        ("peer_credits=4", [8, 4, 8]),
        ("peer_credits=300", [255, 127, 255]),
        ("credits=4", [4, 2, 4]),
        ("credits=64 peer_credits=128", [64, 32, 64]),
        ("peer_credits=32 peer_credits_hiw=64", [32, 31, 32]),
        (
            "peer_credits=32 peer_credits_hiw=1 concurrent_sends=1",
            [32, 16, 16],
        ),
        ("concurrent_sends=256", [8, 4, 16]),
    ] {
        assert_eq!(row(start(options).unwrap())[1..4], expected, "{options}");
    }
    assert_eq!(start("conns_per_peer=0").unwrap().conns_per_peer, 1);
}

#[test]
fn a_bad_value_is_named_with_what_is_allowed() {
    let complaint = |bad: BadValue| (bad.to_string(), bad.errno.status());
    for (bad, text, status) in [
        (
            start("ntx=4096").err(),
            "fmr_pool_size=512: expected at least ntx / 4, with ntx=4096",
            -22,
        ),
        (
            start("credits=0").err(),
            "credits=0: expected 1 or more",
            -22,
        ),
        (
            tunables::check_mtu(1500).err(),
            "ib_mtu=1500: expected 0, 256, 512, 1024, 2048 or 4096",
            -22,
        ),
        (
            tunables::check_tos(300).err(),
            "tos=300: expected -1 to 255",
            -34,
        ),
        (
            tunables::check_tos(-2).err(),
            "tos=-2: expected -1 to 255",
            -34,
        ),
    ] {
        assert_eq!(
            bad.map(complaint),
            Some((format!("invalid {text}"), status))
        );
    }
}

#[test]
fn ib_mtu_takes_the_five_infiniband_sizes() {
    let forced = (-1..9000).filter_map(|mtu| tunables::check_mtu(mtu).ok());
    let expected = [
        None,
        Some(256),
        Some(512),
        Some(1024),
        Some(2048),
        Some(4096),
    ];
    assert_eq!(forced.collect::<Vec<_>>(), expected);
}

#[test]
fn each_netlink_key_sets_one_value_and_leaves_the_others() {
    for (key, column, value) in [
        (Key::PeercreditsHiw, 2, 6),
        (Key::ConcurrentSends, 3, 12),
        (Key::Ntx, 4, 1024),
        (Key::FmrPoolSize, 5, 600),
        (Key::FmrFlushTrigger, 6, 100),
        (Key::ConnsPerPeer, 7, 127),
        (Key::Tos, 8, 0),
    ] {
        let (mut given, mut expected) = (UNSET.with_defaults(&MODULE), sites()[0].2);
        given.set(key, value).unwrap();
        expected[column] = value;
        assert_eq!(row(given.resolve(&MODULE).unwrap()), expected, "{key:?}");
    }
}

#[test]
fn zero_inherits_and_so_does_a_negative_tos() {
    let mut given = UNSET.with_defaults(&MODULE);
    for key in [
        Key::Ntx,
        Key::FmrPoolSize,
        Key::FmrFlushTrigger,
        Key::FmrCache,
        Key::ConnsPerPeer,
    ] {
        given.set(key, 0).unwrap();
    }
    given.set(Key::Tos, -7).unwrap();
    let module = module(&format!("{OMNI_PATH} tos=104"));
    assert_eq!(
        row(given.resolve(&module).unwrap())[4..],
        [2048, 2048, 512, 4, 104]
    );
}

#[test]
fn netlink_values_out_of_range_give_erange_and_change_nothing() {
    for (key, value) in [
        (Key::ConnsPerPeer, 128),
        (Key::ConnsPerPeer, -1),
        (Key::Ntx, 65536),
        (Key::Tos, 256),
        (Key::PeercreditsHiw, -1),
        (Key::FmrPoolSize, 1 << 32),
    ] {
        let mut given = MODULE;
        assert_eq!(given.set(key, value).unwrap_err().errno.status(), -34);
        assert_eq!(given, MODULE);
    }
}

#[test]
fn a_timeout_of_zero_defers_to_lnet() {
    assert_eq!([65, 0].map(|it| tunables::timeout(it, || 49)), [65, 49]);
    assert_eq!(tunables::timeout(-1, || 0), 1);
}

#[test]
fn the_unset_tos_of_lustre_2_16_inherits() {
    let mut given = UNSET.with_defaults(&MODULE);
    given.set(Key::Tos, 4_294_967_295).unwrap();
    assert_eq!(given.resolve(&module("tos=104")).unwrap().tos, 104);
}
