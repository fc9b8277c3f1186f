// SPDX-License-Identifier: GPL-2.0

//! Whatever goes wrong during a switch, the node ends as it began.

use crate::node::{Node, Ran, C, RUST, UNFINISHED};

/// For a hook: the worker's parent.
const SUPERVISOR: &str = "$(cut -d ' ' -f 4 /proc/$PPID/stat)";
/// For a hook: wait until the worker's pipe from the supervisor has closed.
const NOTICED: &str = "timeout 100 cat /proc/$PPID/fd/0";

/// The numbers of the commands of a switch that change something, and of the last.
fn steps(release: &str) -> Vec<usize> {
    let node = Node::new(C, release);
    node.run("rust").expect(0, "switched");
    let commands = node.get("mock/commands");
    let steps = (1..)
        .zip(commands.lines())
        .filter(|(_, it)| !it.contains(" show"));
    let steps: Vec<_> = steps.map(|(step, _)| step).collect();
    assert_eq!(steps.len(), 11, "{commands}");
    steps
}

/// Runs `action` at each of `steps` in turn, starting from each driver in turn.
fn at_each(release: &str, steps: &[usize], when: &str, action: &str, check: impl Fn(Ran)) {
    for (step, (from, to)) in steps.iter().zip([(C, "rust"), (RUST, "c")].iter().cycle()) {
        let node = Node::new(from, release);
        let state = node.state();
        node.hook(when, &format!("$step == {step}"), action);
        let ran = node.run(to);
        node.settle();
        assert_eq!(node.state(), state, "step {step}: {}", ran.out);
        assert!(!node.path(UNFINISHED).exists());
        check(ran);
    }
}

/// A ping that fails once is repeated.
fn steps_but_the_ping(release: &str) -> Vec<usize> {
    steps(release).split_last().unwrap().1.to_vec()
}

#[test]
fn a_command_that_fails_at_any_step() {
    at_each(
        "2.17",
        &steps_but_the_ping("2.17"),
        "before",
        "die 'no luck'",
        |ran| {
            ran.expect(1, "no luck (exit status: 1)");
            ran.expect(1, "the node is as it began");
        },
    );
}

#[test]
fn a_command_that_crashes_after_its_work_at_any_step() {
    at_each(
        "2.15",
        &steps_but_the_ping("2.15"),
        "after",
        "kill -KILL $$",
        |ran| {
            ran.expect(1, "SIGKILL");
        },
    );
}

#[test]
fn a_command_that_claims_success_and_does_nothing_at_any_step() {
    at_each(
        "2.16",
        &steps_but_the_ping("2.16"),
        "before",
        "exit 0",
        |ran| {
            ran.expect(1, "the node is as it began");
        },
    );
}

#[test]
fn the_supervisor_is_killed_at_any_step() {
    let action = format!("kill -KILL -- -{SUPERVISOR}; {NOTICED}");
    at_each("2.17", &steps("2.17"), "before", &action, |ran| {
        assert_eq!(ran.status, None)
    });
}

#[test]
fn the_worker_is_killed_at_any_step_and_its_command_goes_on() {
    let action = "kill -KILL $PPID; sleep 0.1";
    at_each("2.17", &steps("2.17"), "before", action, |ran| {
        ran.expect(1, "the worker ended early (signal: 9");
    });
}

#[test]
fn a_signal_undoes_the_switch() {
    for signal in ["HUP", "INT", "TERM"] {
        let action = format!("kill -{signal} -- -{SUPERVISOR}; {NOTICED}");
        at_each("2.17", &[4], "after", &action, |ran| {
            ran.expect(130, "interrupted")
        });
    }
    // systemd signals every process of a session.
    let action = format!("kill -TERM {SUPERVISOR} $PPID $$");
    at_each("2.17", &[6], "before", &action, |ran| {
        ran.expect(130, "as it began")
    });
}

#[test]
fn restore_mends_a_node_on_which_everything_was_killed() {
    let node = Node::c();
    let state = node.state();
    node.hook(
        "after",
        "$step == 3",
        &format!("kill -KILL {SUPERVISOR} $PPID"),
    );
    assert_eq!(node.run("rust").status, None);
    node.settle();
    node.run("rust").expect(3, "run 'o2ibctl switch --restore'");
    node.remove(C);
    node.run("--restore")
        .expect(0, "as it began, with the C driver");
    assert_eq!(node.state(), state);
}

#[test]
fn a_setting_that_comes_back_wrong_is_named() {
    for (action, phrase) in [
        (
            "sed -i s/peer_credits=32/peer_credits=8/ nis",
            "lost 192.0.2.1@o2ib peer_credits=32",
        ),
        (
            "sed -i 's/ib1 .1./ib1 [0,1]/' nis",
            "lost 192.0.2.2@o2ib CPT [1]",
        ),
        (
            "echo 9 >$module/parameters/timeout",
            "gained parameter timeout=9",
        ),
        (
            "sed -i s/1048577/1/ peers",
            "lost the lock on primary NID 198.51.100.30@o2ib1",
        ),
        ("sed -i 's/ 2 5/ 2 0/' routes", "lost route (net: o2ib7"),
        ("echo 'routing: off'; exit", "gained routing: off"),
    ] {
        let node = Node::c();
        let state = node.state();
        let at = if action.contains("routing") {
            "routing"
        } else {
            "route"
        };
        let condition = format!("$line == *'{at} show'* && -e $module/parameters/features");
        node.hook("before", &condition, action);
        node.run("rust").expect(1, phrase);
        assert_eq!(node.state(), state);
    }
}

#[test]
fn a_new_driver_must_reach_one_of_the_peers() {
    let node = Node::c();
    let state = node.state();
    node.hook(
        "before",
        "$line == *ping*",
        "echo 'errno: -5, nid: x'; exit 0",
    );
    node.run("rust --timeout 4s")
        .expect(1, "no peer on o2ib answers the new driver");
    assert_eq!(node.state(), state);
    node.hook("before", "$line == *ping*192.0.2.9@*", "die 'timed out'");
    node.run("rust").expect(0, "switched");
}

#[test]
fn a_command_that_hangs_is_killed() {
    let node = Node::c();
    let state = node.state();
    node.hook("before", "$step == 4", "exec sleep 1000");
    node.run("rust --timeout 4s").expect(1, "no end after 4s");
    assert_eq!(node.state(), state);
}

#[test]
fn a_module_that_is_busy_for_a_moment_is_waited_for() {
    let node = Node::new(RUST, "2.17");
    node.hook(
        "before",
        "$line == rmmod* && $step -lt 5",
        "die 'Module is in use'",
    );
    node.run("c").expect(0, "switched");
}

#[test]
fn a_failure_while_undoing_is_tried_again() {
    let node = Node::c();
    let state = node.state();
    let action = "echo >>failed; (($(wc -l <failed) > 2)) || die 'no luck'";
    node.hook("before", "$line == *'--if ib1'*", action);
    node.run("rust").expect(1, "as it began");
    assert_eq!(node.state(), state);
}

#[test]
fn a_node_whose_old_driver_will_not_load_again_keeps_its_nets_on_the_new_one() {
    let node = Node::c();
    let (lnet, state) = (node.lnet(), node.state());
    node.hook(
        "before",
        "$step == 4 || $line == insmod*/C-*",
        "die 'no luck'",
    );
    let ran = node.run("rust");
    ran.expect(2, "NOT as it began, and has the Rust driver");
    assert_eq!(node.lnet(), lnet);
    node.remove("mock/hook");
    node.run("--restore").expect(0, "as it began");
    assert_eq!(node.state(), state);
}

#[test]
fn an_interface_that_will_not_come_back_holds_up_no_other() {
    let node = Node::c();
    node.hook(
        "before",
        "$line == *'--if ib0 '* || $line == *'--if ib0'",
        "die 'no device'",
    );
    node.run("rust").expect(2, "no device");
    let nis = node.get("mock/nis");
    assert!(
        nis.contains("ib1") && nis.contains("ib0:1") && !node.has_rust(),
        "{nis}"
    );
    assert!(node.get("mock/routes").contains("o2ib7"));
}
