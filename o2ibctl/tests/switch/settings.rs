// SPDX-License-Identifier: GPL-2.0

//! What a switch keeps, and what it says.

use crate::node::{Node, Ran, C, PARAMETERS, RUST, TCP};
use std::path::Path;

const RELEASES: [&str; 3] = ["2.15", "2.16", "2.17"];

#[test]
fn nets_routes_peers_and_parameters_survive_both_directions_in_each_release() {
    for release in RELEASES {
        let node = Node::new(C, release);
        let (lnet, state) = (node.lnet(), node.state());
        node.run("rust")
            .expect(0, "switched to the Rust driver; the net was down for ");
        assert!(node.has_rust());
        assert_eq!(node.lnet(), lnet, "{release}");
        assert_eq!(node.get(&format!("{PARAMETERS}/timeout")), "77\n");
        node.run("C").expect(0, "a reboot brings that back");
        assert_eq!(node.state(), state, "{release}");
        assert!(!node.get("mock/commands").contains("--net tcp"));
        assert!(!node.path("run/o2ibctl-switch/modules").exists());
    }
}

#[test]
fn a_dry_run_changes_nothing_and_shows_what_a_switch_runs() {
    let node = Node::c();
    node.edit(RUST, "lnet,ib_core", "lnet,rdma_cm");
    let state = node.state();
    node.run("rust -n").expect(0, "gateway: 192.0.2.9@o2ib");
    let plan = node.run("rust --dry-run --json").json();
    assert_eq!((node.state(), &plan["outcome"]), (state, &"planned".into()));
    assert!(!node.path("var/log/o2ibctl-switch.log").exists());
    assert!(!node.path("sys/module/rdma_cm").exists());

    let report = node.run("rust --json").json();
    assert_eq!(
        (&report["outcome"], &report["driver"]),
        (&"switched".into(), &"rust".into())
    );
    assert!(report["down_seconds"].as_f64().unwrap() > 0.0);
    let planned = plan["commands"].as_array().unwrap().iter().map(|command| {
        let words: Vec<String> = serde_json::from_value(command["words"].clone()).unwrap();
        words.join(" ")
    });
    let ran = node.get("mock/commands");
    let changes: Vec<_> = ran.lines().filter(|it| !it.contains(" show")).collect();
    assert_eq!(planned.collect::<Vec<_>>(), changes);
    let log = node.get(report["log"].as_str().unwrap());
    assert!(changes.iter().all(|line| log.contains(line)), "{log}");
}

#[test]
fn a_node_that_has_the_driver_is_left_alone() {
    let node = Node::new(RUST, "2.17");
    node.run("rust")
        .expect(0, "nothing to do: the node has the Rust driver");
    node.run("--restore").expect(0, "nothing to do");
    assert_eq!(node.get("mock/commands"), "");
}

#[test]
fn only_parameters_that_the_running_driver_lacks_come_from_modprobe_d() {
    let node = Node::c();
    node.put(
        "mock/modprobe.conf",
        "options lnet features=1\noptions ko2iblnd features=2 timeout=3 unknown=4\n\
         options ko2iblnd features=0x5 persistent-peers=\"a, $(b)\"",
    );
    node.run("rust").expect(0, "switched");
    let values = ["features", "timeout", "persistent_peers"];
    let values = values.map(|name| node.get(&format!("{PARAMETERS}/{name}")));
    assert_eq!(values, ["0x5\n", "77\n", "a, $(b)\n"]);
}

#[test]
fn a_tunable_that_lnetctl_cannot_set_becomes_a_parameter() {
    for (release, from, to) in [
        ("2.17", "ntx=512", "ntx=2048"),
        ("2.15", "peer_timeout=180", "peer_timeout=0"),
    ] {
        let node = Node::new(C, release);
        node.edit("mock/nis", from, to);
        let lnet = node.lnet();
        node.run("rust").expect(0, &format!("the module gets {to}"));
        assert_eq!(node.lnet(), lnet);
    }
}

#[test]
fn tunables_that_differ_between_interfaces_are_kept_where_lnetctl_can() {
    for release in RELEASES {
        let node = Node::new(C, release);
        node.edit(
            "mock/nis",
            "ntx=512 conns_per_peer=4",
            "ntx=64 conns_per_peer=4",
        );
        let lnet = node.lnet();
        match release {
            "2.17" => node.run("rust").expect(3, "the interfaces differ in ntx"),
            _ => node.run("rust").expect(0, "switched"),
        }
        assert_eq!(node.lnet(), lnet);
    }
}

#[test]
fn the_primary_nid_changes_only_on_request() {
    let node = Node::c();
    let (tcp_first, others) = node.lnet();
    node.put("mock/nis", &(tcp_first.replace(TCP, "") + TCP));
    let o2ib_first = node.lnet();
    node.run("rust").expect(3, "primary NID would move to tcp");
    node.run("rust --restart-tcp").expect(0, "switched");
    assert_eq!(node.lnet(), o2ib_first);
    node.run("c --allow-new-primary")
        .expect(0, "primary NID moves to tcp");
    assert_eq!(node.lnet(), (tcp_first, others));
}

#[test]
fn a_script_whose_lines_lnetctl_skips_is_run_line_by_line() {
    let node = Node::c();
    let lnet = node.lnet();
    node.hook(
        "before",
        "$line == lnetctl",
        "echo 'usage: lnetctl [COMMAND]'; exit 0",
    );
    node.run("rust").expect(0, "switched");
    assert_eq!(node.lnet(), lnet);
}

#[test]
fn a_driver_without_nets_is_replaced() {
    let node = Node::c();
    for (name, text) in [("mock/nis", TCP), ("mock/routes", ""), ("mock/peers", "")] {
        node.put(name, text);
    }
    node.run("rust").expect(0, "switched to the Rust driver\n");
}

#[test]
fn the_package_of_the_latest_other_kernel_that_fits_is_used() {
    let node = Node::c();
    let packaged = |kernel| format!("lib/modules/{kernel}/ko2iblnd-rust/ko2iblnd-rust-packaged.ko");
    for kernel in ["6.0.9", "6.0.10", "6.0.11"] {
        node.put(&packaged(kernel), &node.get(RUST).replace("6.1", kernel));
    }
    node.edit(&packaged("6.0.11"), "AB", "CD");
    node.remove(RUST);
    node.link(RUST, "a package that has gone");
    node.run("rust -n")
        .expect(0, &format!("{} fits", packaged("6.0.10")));
}

#[test]
fn nothing_on_lustre_is_used_while_the_net_is_down() {
    let node = Node::c();
    node.mount_lustre("lustre fs");
    node.mount_lustre("var/log");
    node.mount_lustre(
        Path::new(env!("CARGO_BIN_EXE_o2ibctl"))
            .parent()
            .unwrap()
            .to_str()
            .unwrap(),
    );
    node.put("lustre fs/new.ko", &node.get(RUST));
    node.put("lustre fs/bin/lnetctl", "not a program");
    node.link("home", "lustre fs");
    node.remove(RUST);
    let action =
        "rm -f \"$root/home/new.ko\"; readlink /proc/$PPID/{exe,cwd} >worker; env >>worker";
    node.hook("after", "$line == *'net del'*", action);

    let mut command = node.command("rust --rust new.ko");
    let elsewhere = node.path("home/bin");
    command
        .env("PATH", &elsewhere)
        .env("LD_LIBRARY_PATH", &elsewhere);
    let ran = Ran::of(command.current_dir(node.path("home")).spawn().unwrap());
    ran.expect(0, "switched");
    let worker = node.get("mock/worker");
    assert!(
        worker.starts_with("/memfd:o2ibctl (deleted)\n/\n"),
        "{worker}"
    );
    assert!(!worker.contains("home/bin"), "{worker}");
    assert!(node.get("run/o2ibctl-switch/log").contains("switched"));
}

#[test]
fn forwarding_that_starts_or_stops_meanwhile_is_no_change() {
    for (before, after, status) in [(3, 1, 0), (2, 0, 0), (1, 0, 2)] {
        let node = Node::new(C, "2.17");
        node.put("mock/routing", &format!("routing:\n  enable: {before}"));
        let change = format!("sed -i s/{before}/{after}/ routing");
        node.hook("after", "$line == rmmod*", &change);
        node.run("rust").expect(status, "driver");
    }
}
