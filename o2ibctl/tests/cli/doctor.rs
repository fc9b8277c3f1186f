// SPDX-License-Identifier: GPL-2.0

//! Each finding, and the exit status that it makes.

use crate::faults::DOWN;
use crate::site::{Site, DEBUGFS, DRIVER, INTERFACE};

fn finds(site: &Site, status: i32, phrase: &str) {
    let ran = site.run("doctor");
    assert!(ran.out.contains(phrase), "{}{}", ran.out, ran.err);
    assert_eq!(
        (ran.status, ran.out.matches("remedy: ").count()),
        (status, 1)
    );
}

#[test]
fn a_healthy_node_has_no_findings() {
    let ran = Site::new(3, &[]).run("doctor");
    assert_eq!((ran.status, &*ran.out), (0, "no findings\n"));
}

#[test]
fn the_installed_module_is_held_against_the_kernel_lustre_and_the_running_one() {
    for (from, to, status, phrase) in [
        (
            "implementation: rust",
            "",
            1,
            "the next load takes the C driver",
        ),
        (
            "srcversion: 11",
            "srcversion: 12",
            2,
            "another build of Lustre (2.17.0)",
        ),
        ("vermagic: 6.1", "vermagic: 6.2", 2, "is for 6.2"),
        ("abc", "def", 0, "commit abc runs, but def is installed"),
    ] {
        let site = Site::new(1, &[]);
        site.put("commands/modinfo-ko2iblnd", &DRIVER.replace(from, to));
        finds(&site, status, phrase);
    }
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
            1,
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
fn old_errors_on_a_port_in_use_are_a_notice() {
    let site = Site::new(1, &[]);
    for device in ["mlx5_0", "mlx5_1"] {
        let counters = format!("sys/class/infiniband/{device}/ports/1/counters");
        site.put(&format!("{counters}/symbol_error"), "7\n");
        site.put(&format!("{counters}/link_downed"), "0\n");
    }
    finds(&site, 0, "mlx5_0 port 1 has counted symbol_error\n");
}
