// SPDX-License-Identifier: GPL-2.0

//! A made-up node with both drivers, two o2ib nets, a tcp net, routes and configured peers.

use serde_json::{json, Value};
use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::symlink;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use tempfile::TempDir;

pub const C: &str = "lib/modules/6.1/extra/ko2iblnd.ko";
pub const RUST: &str = "lib/modules/6.1/ko2iblnd-rust/ko2iblnd.ko";
pub const PARAMETERS: &str = "sys/module/ko2iblnd/parameters";
pub const UNFINISHED: &str = "run/o2ibctl-switch/unfinished.json";
pub const TCP: &str = "tcp 203.0.113.1@tcp eth0 [0,1] peer_timeout=180 peer_credits=8 \
    peer_buffer_credits=0 credits=256 peercredits_hiw=4 concurrent_sends=16 ntx=512 \
    conns_per_peer=1\n";
const O2IB: &str = "\
    o2ib 192.0.2.1@o2ib ib0 [0] peer_timeout=100 peer_credits=32 peer_buffer_credits=64 \
    credits=1024 peercredits_hiw=16 concurrent_sends=16 ntx=512 conns_per_peer=2\n\
    o2ib 192.0.2.2@o2ib ib1 [1] peer_timeout=100 peer_credits=32 peer_buffer_credits=64 \
    credits=1024 peercredits_hiw=16 concurrent_sends=16 ntx=512 conns_per_peer=4\n\
    o2ib1 198.51.100.1@o2ib1 ib0:1 [0,1] peer_timeout=180 peer_credits=8 peer_buffer_credits=0 \
    credits=256 peercredits_hiw=4 concurrent_sends=16 ntx=512 conns_per_peer=1\n";
/// The second goes with o2ib too, because its gateway has a NID there.
const ROUTES: &str =
    "o2ib7 192.0.2.9@o2ib 2 5\ntcp7 203.0.113.8@tcp -1 0\ntcp8 203.0.113.9@tcp 1 0\n";
/// The first is a server that Lustre has locked, and the others are configured.
const PEERS: &str = "198.51.100.30@o2ib1 1048577 198.51.100.30@o2ib1,192.0.2.30@o2ib\n\
    192.0.2.20@o2ib 1048585 192.0.2.20@o2ib,198.51.100.20@o2ib1\n\
    192.0.2.21@o2ib 8 192.0.2.21@o2ib\n\
    203.0.113.8@tcp 9 203.0.113.8@tcp,192.0.2.8@o2ib\n";
/// With each parameter's default in the place of its description.
const MODULE: &str = "name: ko2iblnd\nvermagic: 6.1 SMP modversions\ndepends: lnet,ib_core\n\
    symbol: 0x1\tlnet_parse\nparm: timeout:50\nparm: ipif_name:ib0\nparm: peer_timeout:180\n\
    parm: peer_credits:8\nparm: peer_buffer_credits:0\nparm: credits:256\nparm: ntx:512\n\
    parm: peer_credits_hiw:0\nparm: concurrent_sends:0\nparm: conns_per_peer:1\n";
const OURS: &str = "implementation: rust\nlnet_core: lustre\nlustre_version: 2.17.0\n\
    lnet_version: 0.7.0\nlnet_srcversion: AB\nrdma_stack: kernel\n\
    parm: persistent_peers:\nparm: features:495\n";

pub struct Node(TempDir);

pub struct Ran {
    pub status: Option<i32>,
    pub out: String,
}

impl Ran {
    pub fn of(child: Child) -> Self {
        let done = child.wait_with_output().unwrap();
        Self {
            status: done.status.code(),
            out: String::from_utf8([done.stdout, done.stderr].concat()).unwrap(),
        }
    }

    #[track_caller]
    pub fn expect(&self, status: i32, phrase: &str) {
        let is_right = self.status == Some(status) && self.out.contains(phrase);
        assert!(is_right, "{:?}: {}", self.status, self.out);
    }

    pub fn json(&self) -> Value {
        serde_json::from_str(&self.out).unwrap()
    }
}

pub fn wait_for(what: &str, is_done: impl Fn() -> bool) {
    let began = Instant::now();
    while !is_done() {
        assert!(began.elapsed() < Duration::from_secs(300), "{what}");
        std::thread::sleep(Duration::from_millis(5));
    }
}

impl Node {
    /// `driver` is the file of the one that is loaded.
    pub fn new(driver: &str, release: &str) -> Self {
        let node = Self(tempfile::tempdir().unwrap());
        for (name, text) in [
            (
                "proc/self/mountinfo",
                "1 0 8:1 / / rw - ext4 /dev/sda1 rw\n",
            ),
            ("proc/sys/kernel/osrelease", "6.1\n"),
            ("sys/module/lnet/version", "0.7.0\n"),
            ("sys/module/lnet/srcversion", "AB\n"),
            ("sys/module/ib_core/taint", "\n"),
            ("lib/modules/6.1/extra/lnet.ko", "srcversion: AB\n"),
            (C, MODULE),
            (RUST, &format!("{MODULE}{OURS}")),
            ("var/log/messages", ""),
            ("mock/release", release),
            ("mock/step", "0"),
            ("mock/commands", ""),
            ("mock/nis", &format!("{TCP}{O2IB}")),
            ("mock/routes", ROUTES),
            ("mock/peers", PEERS),
            (
                "mock/routing",
                "routing:\n  nbuffers: 512\n  credits: 511\n  enable: 1",
            ),
            ("mock/udsp", "udsp:\n  - idx: 0\n    src: o2ib"),
            (
                "mock/connections-o2ib",
                "192.0.2.9@o2ib mtu 4096\n192.0.2.20@o2ib mtu 4096",
            ),
            ("mock/modprobe.conf", "options ko2iblnd timeout=1"),
        ] {
            node.put(name, text);
        }
        let links = [
            ("eth0", "203.0.113.1"),
            ("ib0", "192.0.2.1"),
            ("ib1", "192.0.2.2"),
            ("ib0:1", "198.51.100.1"),
        ];
        let links = links.map(|(label, local)| {
            node.put(&format!("mock/address-{label}"), local);
            let addresses = json!([{"local": local, "label": label}, {"local": "fe80::1"}]);
            json!({"ifname": label.split(':').next(), "flags": ["UP", "LOWER_UP"], "addr_info": addresses})
        });
        node.put("mock/links", &json!(links).to_string());
        node.link("mock/index-lnet", "lib/modules/6.1/extra/lnet.ko");
        node.link("mock/index-ko2iblnd", RUST);
        let mock = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/switch/mock");
        for program in [
            "lnetctl", "lctl", "ip", "modinfo", "modprobe", "insmod", "rmmod",
        ] {
            node.link(&format!("usr/sbin/{program}"), mock);
        }
        let mut insmod = Command::new(node.path("usr/sbin/insmod"));
        let insmod = insmod
            .arg(node.path(driver))
            .args(["timeout=77", "concurrent_sends=16"]);
        assert!(insmod.status().unwrap().success());
        node
    }

    pub fn c() -> Self {
        Self::new(C, "2.17")
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn put(&self, name: &str, text: &str) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), text).unwrap();
    }

    pub fn get(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    pub fn edit(&self, name: &str, from: &str, to: &str) {
        let text = self.get(name);
        assert!(text.contains(from), "{name} has no {from}");
        self.put(name, &text.replace(from, to));
    }

    pub fn remove(&self, name: &str) {
        fs::remove_file(self.path(name)).unwrap();
    }

    pub fn link(&self, name: &str, target: &str) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        symlink(self.path(target), self.path(name)).unwrap();
    }

    pub fn mount_lustre(&self, point: &str) {
        let point = self.path(point).display().to_string().replace(' ', r"\040");
        let mounts = self.get("proc/self/mountinfo");
        let line = format!("2 1 0:9 / {point} rw shared:1 - lustre 192.0.2.20@o2ib:/fs rw\n");
        self.put("proc/self/mountinfo", &(mounts + &line));
    }

    /// Runs shell code before or after each command for which `condition` holds.
    pub fn hook(&self, when: &str, condition: &str, action: &str) {
        let code = format!("{when}() {{ if [[ {condition} ]]; then {action}; fi; }}");
        self.put("mock/hook", &code);
    }

    /// The mock programs are the only ones that it can find.
    pub fn command(&self, arguments: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_o2ibctl"));
        command.args(["switch", "--sysroot"]).arg(self.0.path());
        command.args(arguments.split_whitespace()).env("PATH", "");
        command.current_dir(self.0.path()).process_group(0);
        command.stdout(Stdio::piped()).stderr(Stdio::piped());
        command
    }

    pub fn run(&self, arguments: &str) -> Ran {
        Ran::of(self.command(arguments).spawn().unwrap())
    }

    pub fn has_rust(&self) -> bool {
        self.path(PARAMETERS).join("features").exists()
    }

    /// The interfaces in their order, and the routes and peers.
    pub fn lnet(&self) -> (String, BTreeSet<String>) {
        let others = self.get("mock/routes") + &self.get("mock/peers");
        (
            self.get("mock/nis"),
            others.lines().map(String::from).collect(),
        )
    }

    /// That, and the driver's parameters.
    pub fn state(&self) -> (String, BTreeSet<String>) {
        let (nis, mut others) = self.lnet();
        for entry in fs::read_dir(self.path(PARAMETERS)).unwrap().flatten() {
            let value = fs::read_to_string(entry.path()).unwrap();
            others.insert(format!("{:?}={value}", entry.file_name()));
        }
        (nis, others)
    }

    /// Waits until no process of a switch is left.
    pub fn settle(&self) {
        let lock = fs::File::open(self.path("run/o2ibctl-switch/lock")).unwrap();
        let operation = rustix::fs::FlockOperation::NonBlockingLockExclusive;
        wait_for("the worker goes on", || {
            rustix::fs::flock(&lock, operation).is_ok()
        });
        // A process that another test is starting shares this file for a moment.
        rustix::fs::flock(&lock, rustix::fs::FlockOperation::Unlock).unwrap();
    }
}
