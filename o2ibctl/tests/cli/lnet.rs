// SPDX-License-Identifier: GPL-2.0

//! Asking `lnetctl`: the layouts of its YAML, and the time limit.

use crate::site::Site;
use o2ibctl::process::output_within;
use o2ibctl::{lnet, node::Node};
use std::io::ErrorKind;
use std::process::Command;
use std::time::{Duration, Instant};

pub const NETS_2_15: &str = "net:
    - net type: lo
      local NI(s):
        - nid: 0@lo
          status: up
    - net type: o2ib1
      local NI(s):
        - nid: 10.0.0.1@o2ib1
          status: down
          interfaces:
              0: ib0
          health stats:
              fatal_error: 1
              health value: 900
          tunables:
              peer_credits: 32
          lnd tunables:
          dev cpt: -1
          CPT: \"[0,1]\"
";
const NETS_2_17: &str = "net:
-     net type: lo
      local NI(s):
      -     nid: 0@lo
            status: up
-     net type: o2ib1
      local NI(s):
      -     nid: 10.0.0.1@o2ib1
            status: down
            interfaces:
                  0: ib0
            health stats:
                  fatal_error: 1
                  health value: 900
            tunables:
                  peer_credits: 32
            CPT: \"[0,1]\"
";

fn answering(name: &str, text: &str) -> (Site, Node) {
    let site = Site::new(0, &[]);
    site.put(&format!("commands/lnetctl-{name}"), text);
    let node = Node::open(&site.path("")).unwrap();
    (site, node)
}

#[test]
fn nets_read_the_same_from_each_release() {
    for text in [NETS_2_15, NETS_2_17] {
        let (_site, node) = answering("net", text);
        let nets = lnet::nets(&node).unwrap();
        assert_eq!((nets[0].is_o2ib(), nets[1].is_o2ib()), (false, true));
        assert_eq!(nets[0].nis[0].interface(), None);
        let ni = &nets[1].nis[0];
        assert_eq!((&*ni.nid, &*ni.status), ("10.0.0.1@o2ib1", "down"));
        assert_eq!(ni.interface(), Some("ib0"));
        assert_eq!(ni.health.as_ref().unwrap().value, 900);
        assert_eq!(ni.tunables.as_ref().unwrap().peer_credits, Some(32));
    }
}

#[test]
fn no_peers_is_not_an_error() {
    for text in ["", "\n", "peer:\n", "---\n...\n"] {
        let (_site, node) = answering("peer", text);
        assert!(lnet::peers(&node).unwrap().is_empty());
    }
}

#[test]
fn a_command_that_hangs_is_given_up() {
    let run = |script, limit| output_within(Command::new("sh").args(["-c", script]), limit);
    let began = Instant::now();
    for script in ["exec sleep 600", "exec sleep 600 >&- 2>&-"] {
        let error = run(script, Duration::from_millis(50)).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::TimedOut);
    }
    assert!(began.elapsed() < Duration::from_secs(300));
    let script = "head -c 300000 /dev/zero >&2; echo out; exit 4";
    let done = run(script, Duration::from_secs(600)).unwrap();
    assert_eq!((done.status.code(), done.stderr.len()), (Some(4), 300_000));
    assert_eq!(done.stdout, b"out\n");
}
