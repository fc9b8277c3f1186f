// SPDX-License-Identifier: GPL-2.0

//! What is found out before anything is changed.

use crate::node::{wait_for, Node, Ran, C, RUST};

#[track_caller]
fn refuses(node: &Node, arguments: &str, phrase: &str) {
    let state = node.state();
    node.run(arguments).expect(3, phrase);
    assert_eq!((node.state(), &*node.get("mock/commands")), (state, ""));
}

#[test]
fn each_misfit_of_a_module_or_an_interface_is_named() {
    for (file, from, to, phrase) in [
        (RUST, "AB", "CD", "another LNet, that of Lustre 2.17.0"),
        (RUST, "stack: kernel", "stack: vendor", "another RDMA stack"),
        (
            "sys/module/ib_core/taint",
            "\n",
            "OE\n",
            "another RDMA stack",
        ),
        (
            RUST,
            "6.1 SMP modversions",
            "6.2 SMP",
            "built for Linux 6.2",
        ),
        (RUST, "core: lustre", "core: standin", "stand-in core"),
        (RUST, "SMP", "unsigned", "Key was rejected"),
        (
            RUST,
            "0x1",
            "0x2",
            "disagree about the version of lnet_parse",
        ),
        (
            RUST,
            "implementation: rust",
            "",
            "the Rust driver is not installed",
        ),
        (C, "SMP", "unsigned", "no way back"),
        (
            "lib/modules/6.1/extra/lnet.ko",
            "AB",
            "CD",
            "Lustre has been updated",
        ),
        (
            "mock/links",
            "192.0.2.2",
            "192.0.2.3",
            "another network namespace",
        ),
        ("mock/links", "\"UP\",", "", "ib0 is down"),
        (
            "mock/links",
            "\"192.0.2.2\"",
            "\"192.0.2.3\"},{\"label\":\"ib1\",\"local\":\"192.0.2.2\"",
            "not the first address of ib1",
        ),
        ("mock/links", ",\"LOWER_UP\"", "", "ib0 has no link"),
        (
            "mock/links",
            "[{",
            "{",
            "cannot understand the output of ip",
        ),
        (
            "mock/nis",
            " ib1 ",
            " i\"b,\u{e9} ",
            "cannot be given the name",
        ),
        (
            "mock/nis",
            "credits=256",
            "credits=x",
            "cannot understand the output of lnetctl net",
        ),
    ] {
        let node = Node::c();
        node.edit(file, from, to);
        refuses(&node, "rust", phrase);
    }
}

#[test]
fn a_command_that_fails_beforehand_stops_the_switch() {
    let node = Node::c();
    for command in "net route peer routing udsp --version --showconfig conn_list -json".split(' ') {
        node.hook(
            "before",
            &format!("\"$line \" == *' {command} '*"),
            "die broken",
        );
        refuses(&node, "rust", "broken");
    }
}

#[test]
fn bad_arguments_are_named() {
    let node = Node::c();
    refuses(&node, "", "<DRIVER>");
    refuses(&node, "go", "possible values: rust, c");
    refuses(&node, "rust --restore", "cannot be used with");
    refuses(&node, "rust --rust nowhere.ko", "not found");
    refuses(&node, &format!("rust --rust {C}"), "is not the Rust driver");
    refuses(
        &node,
        "rust --c lib/modules/6.1/extra/lnet.ko",
        "is not the C driver",
    );
}

#[test]
fn tools_or_a_state_directory_on_lustre_are_refused() {
    for (point, phrase) in [
        ("usr", "lnetctl is not installed, or is only on Lustre"),
        ("run", "is on Lustre"),
        ("/lib64", "which is on Lustre"),
    ] {
        let node = Node::c();
        node.mount_lustre(point);
        refuses(&node, "rust", phrase);
    }
}

#[test]
fn a_driver_that_is_missing_or_held_is_refused() {
    let node = Node::c();
    node.put("sys/module/ko2iblnd/holders/other", "");
    refuses(&node, "rust", "\"other\" uses the driver");
    std::fs::remove_dir_all(node.path("sys/module/ko2iblnd")).unwrap();
    node.run("rust --json")
        .expect(3, "{\"error\":\"no ko2iblnd is loaded");
}

#[test]
fn force_goes_on_when_the_running_drivers_package_has_been_removed() {
    let node = Node::new(RUST, "2.17");
    node.remove(RUST);
    refuses(&node, "c", "no way back: the Rust driver is not installed");
    node.run("c --force").expect(0, "switched to the C driver");
}

#[test]
fn a_second_switch_is_refused_while_one_runs() {
    let node = Node::c();
    node.hook(
        "after",
        "$line == rmmod*",
        ": >paused; until [ -e go ]; do sleep 0.01; done",
    );
    let first = node.command("rust").spawn().unwrap();
    wait_for("the first has not begun", || {
        node.path("mock/paused").exists()
    });
    let others = ["rust", "c", "c --dry-run", "--restore"].map(|it| node.run(it));
    node.put("mock/go", "");
    Ran::of(first).expect(0, "switched");
    others
        .iter()
        .for_each(|it| it.expect(3, "another switch is running"));
}
