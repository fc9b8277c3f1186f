// SPDX-License-Identifier: GPL-2.0

//! `status` and `report` beside the C driver, and with none.

use crate::lnet::NETS_2_15;
use crate::site::Site;
use std::fs;

const PEERS: &str = "peer:
    - primary nid: 10.1.0.10@o2ib1
      Multi-Rail: True
      peer ni:
        - {nid: 10.1.0.10@o2ib1, state: down, health stats: {health value: 1000}}
        - {nid: 10.1.0.9@o2ib1, state: NA, health stats: {health value: 700}}
        - {nid: 10.1.0.8@o2ib1, state: up, health stats: {health value: 1000}}
        - {nid: 10.2.0.8@tcp, state: down}
";
const FALLBACK: &str =
    "using Lustre's C driver, not the Rust driver: it was built for another LNet";

/// A node whose module has the name `module`.
fn site(module: &str) -> Site {
    let site = Site::empty();
    site.put("proc/sys/kernel/osrelease", "6.1\n");
    site.put("time", "2027-01-01T00:00:00Z");
    site.put(&format!("sys/module/{module}/parameters/timeout"), "50\n");
    for (name, text) in [
        ("state", "4: ACTIVE\n"),
        ("link_layer", "InfiniBand\n"),
        ("rate", "100 Gb/sec (4X EDR)\n"),
    ] {
        site.put(&format!("sys/class/infiniband/mlx5_0/ports/1/{name}"), text);
    }
    site.put(
        "commands/dmesg",
        &format!("[ 9.1] ko2iblnd-rust: {FALLBACK}\n[ 9.2] x\n"),
    );
    site.put("commands/lnetctl-net", NETS_2_15);
    site.put("commands/lnetctl-peer", PEERS);
    site.put("commands/lnetctl-peer-health", PEERS);
    site.put("peer-hosts", "10.1.0.10 router1\n");
    site
}

#[test]
fn beside_the_c_driver_status_shows_what_lnet_knows() {
    for module in ["ko2iblnd", "in_kernel_ko2iblnd"] {
        let site = site(module);
        let ran = site.run("status");
        assert!(ran.status == 3 && ran.err.contains("C ko2iblnd is loaded"));
        let words = |line: &str| Vec::from_iter(line.split_whitespace()).join(" ");
        assert_eq!(
            Vec::from_iter(ran.out.lines().map(words)),
            [
                &format!("the last load logged: {FALLBACK}"),
                "mlx5_0 port 1 active InfiniBand 100 Gb/sec (4X EDR)",
                "o2ib1 on ib0 down 32 credits health 900",
                "peers: 3 known to LNet, 2 unhealthy",
                "10.1.0.9@o2ib1 (primary 10.1.0.10@o2ib1) recovering health 700",
                "10.1.0.10@o2ib1 (router1) down health 1000",
            ]
        );
        assert_eq!(site.json("status")["implementation"], "c");
        assert_eq!(site.run("report -o r").status, 0);
        assert_eq!(site.run("status --root r").out, ran.out);
    }
}

#[test]
fn a_failure_to_load_is_not_shown_once_the_driver_has_loaded() {
    let site = site("ko2iblnd");
    let log = format!("ko2iblnd-rust: {FALLBACK}\nLNet: version 0.1.0 in Rust, commit abc\n");
    site.put("commands/dmesg", &log);
    assert!(site.json("status")["load_failure"].is_null());
}

#[test]
fn with_no_driver_a_report_has_the_reasons_and_the_errors() {
    let site = site("lnet");
    fs::remove_file(site.path("commands/lnetctl-net")).unwrap();
    site.put(
        "missing",
        "commands/lnetctl-net: lnetctl: Network is down\n",
    );
    site.put("etc/modprobe.d/lustre.conf", "options ko2iblnd x=1\n");
    site.put("etc/modprobe.d/other.conf", "options snd x=1\n");
    assert_eq!(site.run("report -o r").status, 0);
    let ran = site.run("status --root r");
    assert_eq!(ran.err, "o2ibctl: no ko2iblnd is loaded\n");
    assert!(ran.out.contains(FALLBACK) && ran.out.ends_with("lnetctl: Network is down\n"));
    let files = o2ibctl::archive::unpack(fs::File::open(site.path("r")).unwrap(), u64::MAX);
    let names = Vec::from_iter(files.unwrap().into_keys()).join(" ");
    assert!(names.contains("lustre.conf") && !names.contains("other.conf"));
}
