// SPDX-License-Identifier: GPL-2.0

//! The shell through which a node is reached.

use o2ibctl::hardware::shell::{quote, Shell};
use std::time::{Duration, Instant};

const LIMIT: Duration = Duration::from_secs(120);

/// A shell behind a stand-in for ssh, which is given the command as `$0`.
fn behind(login: &str) -> Shell {
    Shell::new(&["sh", "-c", login].map(String::from), LIMIT)
}

fn failure(shell: &mut Shell, script: &str) -> String {
    format!("{:#}", shell.run(script).unwrap_err())
}

#[test]
fn one_login_serves_every_script_and_its_banner_is_dropped() {
    let mut shell = behind("echo Welcome; echo Warning >&2; exec $0");
    let first = shell.run("printf $$").unwrap();
    assert!(first.parse::<u32>().is_ok(), "{first}");
    assert_eq!(shell.run("cat; echo $$ >&2").unwrap(), first);
}

#[test]
fn a_script_stops_at_its_first_failure_and_the_shell_goes_on() {
    let mut shell = Shell::new(&[], LIMIT);
    assert_eq!(failure(&mut shell, "echo a; echo b; false; echo c"), "a b");
    assert_eq!(failure(&mut shell, "exit 7"), "exit status 7");
    assert!(shell.run("echo 'unclosed").is_err());
    let long = failure(&mut shell, "yes é | head -n 9999; echo end; false");
    assert!(long.ends_with("é end") && long.len() < 1000);
    assert_eq!(shell.run(r"printf 'a\377'").unwrap(), "a\u{fffd}");
}

#[test]
fn quoted_text_stays_text() {
    let text = "a'b\"c $(echo d) `echo e`;\n* \\ !f";
    let script = format!("printf %s {}", quote(text).unwrap());
    assert_eq!(Shell::new(&[], LIMIT).run(&script).unwrap(), text);
    assert!(quote("a\0b").is_err());
}

#[test]
fn a_login_that_fails_says_why() {
    let mut refused = behind("echo Permission denied >&2; exit 255");
    assert_eq!(failure(&mut refused, ":"), "no shell: Permission denied");
    assert!(failure(&mut behind("exec $0 </dev/null"), ":").contains("pass its input on"));
    let mut missing = Shell::new(&["/nowhere/ssh".into()], LIMIT);
    assert!(failure(&mut missing, ":").starts_with("cannot run /nowhere/ssh"));
}

#[test]
fn a_script_that_hangs_is_given_up_and_the_next_has_a_new_shell() {
    let (mut shell, began) = (Shell::new(&[], Duration::from_secs(3)), Instant::now());
    let error = failure(&mut shell, "echo stopping; sleep 100");
    assert_eq!(error, "a command hangs after 3s, having printed: stopping");
    assert!(began.elapsed() < Duration::from_secs(90));
    assert_eq!(shell.run("echo again").unwrap(), "again");
}
