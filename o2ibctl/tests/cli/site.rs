// SPDX-License-Identifier: GPL-2.0

//! A made-up node's files. The guest tests show that the driver's have the same form.

use serde_json::Value;
use std::fs;
use std::path::PathBuf;
use std::process::Command;
use tempfile::TempDir;

pub const DEBUGFS: &str = "sys/kernel/debug/ko2iblnd";
pub const DRIVER: &str = "filename: /lib/modules/6.1/ko2iblnd.ko\nimplementation: rust\n\
    driver_commit: abc\nvermagic: 6.1 SMP\nlnet_srcversion: 11\nlustre_version: 2.17.0\n";
pub const INTERFACE: &str = "interfaces:\n- {nid: 10.0.0.1@o2ib, interface: ib0, state: up, \
    adapter: mlx5_0, port: 1, port_mtu: 4096, queue_depth: 8, timeout: 50, broken_invariants: 0, \
    breaks_resumed: 0, messages_resent: 0, holds_expired: 0}";
const HEALTHY: &str = "local=10.0.0.1@o2ib state=connected down=false connections=1 reconnects=0 \
    attempts=0 held_seconds= closed_mtu= \
    errors=0 last_cause= last_reason= last_remedy= loss_cause= loss_reason= loss_remedy= \
    loss_seconds= queue_depth=8 credits_held=8 sends_queued=0 sends_active=0 sends_unconnected=0 \
    oldest_seconds=0 oldest_kind= announced_port_mtu= oldest_waits_for= credit_wait_seconds=0 mtu=4096 features=echo \
    its_port_mtu=4096 its_timeout=50 its_peer_credits=8 silence_seconds=0 rtt_seconds=0.00002 \
    echo_acknowledged=true latency_local_seconds=0 latency_fabric_seconds=0.00001 latency_fabric_min_seconds=0.000005 \
    latency_fabric_max_seconds=0.0001 latency_peer_seconds=0.0001 latency_age_seconds=1 \
    late_sends=0 its_late_sends=0 bytes_sent=0 bytes_received=0 messages_failed=0";

pub struct Site(TempDir);

pub struct Ran {
    pub status: i32,
    pub out: String,
    pub err: String,
}

pub fn nid(index: usize) -> String {
    format!("10.1.{}.{}@o2ib", index / 250, index % 250)
}

fn pairs(text: &str) -> impl Iterator<Item = (&str, &str)> {
    text.split(' ').filter_map(|pair| pair.split_once('='))
}

impl Site {
    pub fn empty() -> Self {
        Self(TempDir::new().unwrap())
    }

    /// A healthy node with `count` peers, the first of which differ as `changes` say.
    pub fn new(count: usize, changes: &[&str]) -> Self {
        let site = Self::empty();
        let keys: Vec<_> = pairs(HEALTHY).map(|(key, _)| key).collect();
        let mut table = format!("nid\t{}\n", keys.join("\t"));
        for index in 0..count {
            table += &nid(index);
            for (key, usual) in pairs(HEALTHY) {
                let own = pairs(changes.get(index).unwrap_or(&"")).filter(|(it, _)| *it == key);
                table += &format!("\t{}", own.last().map_or(usual, |(_, value)| value));
            }
            table.push('\n');
        }
        for (name, text) in [
            ("peer_table", &*table),
            ("interfaces", INTERFACE),
            ("adapters", "adapters: [{name: mlx5_0, failed: false}]"),
            ("history", "history: []"),
            ("version", "{version: 0.1.0, commit: abc}"),
            ("metrics", "ko2iblnd_up 1\n"),
        ] {
            site.put(&format!("{DEBUGFS}/{name}"), text);
        }
        site.put("sys/module/ko2iblnd/parameters/direct_get", "-1");
        site.put("proc/sys/kernel/osrelease", "6.1\n");
        site.put("commands/modinfo-ko2iblnd", DRIVER);
        site.put("commands/modinfo-lnet", "srcversion: 11\n");
        site.put("commands/ip-address", "[]");
        site.put("commands/ip-neigh", "[]");
        site
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn put(&self, name: &str, text: &str) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), text).unwrap();
    }

    pub fn run(&self, line: &str) -> Ran {
        self.run_words(&Vec::from_iter(line.split(' ')))
    }

    pub fn run_words(&self, words: &[&str]) -> Ran {
        let done = Command::new(env!("CARGO_BIN_EXE_o2ibctl"))
            .args(
                ["--root", "."]
                    .iter()
                    .filter(|_| !words.contains(&"--root")),
            )
            .args(words)
            .current_dir(self.0.path())
            .output()
            .unwrap();
        Ran {
            status: done.status.code().unwrap(),
            out: String::from_utf8(done.stdout).unwrap(),
            err: String::from_utf8(done.stderr).unwrap(),
        }
    }

    pub fn json(&self, line: &str) -> Value {
        serde_json::from_str(&self.run(&format!("{line} --json")).out).unwrap()
    }

    /// The NIDs that a list of peers has, in its order.
    pub fn listed(&self, line: &str) -> Vec<String> {
        let Value::Array(peers) = self.json(line) else {
            panic!("{line} gave no list");
        };
        let nid = |peer: &Value| peer["nid"].as_str().unwrap().to_owned();
        peers.iter().map(nid).collect()
    }
}
