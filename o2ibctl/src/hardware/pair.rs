// SPDX-License-Identifier: GPL-2.0

//! The two nodes together: a driver on each, and the connections between them.

use super::node::{Driver, Node};
use super::options::Options;
use super::progress::Progress;
use super::shell::{quote, Shell};
use anyhow::{anyhow, ensure, Result};
use std::fmt;
use std::time::Duration;

/// Beyond a workload's own time. `lnet_selftest` gives an RPC up after 64 s.
const COMMAND_SECONDS: u64 = 90;

#[derive(Clone, Copy, strum::Display)]
pub enum End {
    #[strum(to_string = "this node")]
    Here,
    #[strum(to_string = "the peer")]
    Peer,
}

impl End {
    pub fn other(self) -> Self {
        match self {
            Self::Here => Self::Peer,
            Self::Peer => Self::Here,
        }
    }
}

/// The driver of this node, and that of the peer.
#[derive(Clone, Copy, PartialEq)]
pub struct Drivers(pub Driver, pub Driver);

impl Drivers {
    pub const C: Self = Self(Driver::C, Driver::C);
    pub const RUST: Self = Self(Driver::Rust, Driver::Rust);
    pub const ALL: [Self; 4] = [
        Self::C,
        Self::RUST,
        Self(Driver::Rust, Driver::C),
        Self(Driver::C, Driver::Rust),
    ];
}

impl fmt::Display for Drivers {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} to {}", self.0, self.1)
    }
}

pub struct Pair {
    pub here: Node,
    pub peer: Node,
    /// How long a workload runs.
    pub seconds: u64,
    net: String,
    options: String,
}

impl Pair {
    pub fn survey(options: &Options) -> Result<Self> {
        let seconds = options.sample_seconds();
        let survey = |name, remote: &[String], interface| {
            let shell = Shell::new(remote, Duration::from_secs(COMMAND_SECONDS + seconds));
            let (rust, c) = (options.rust.as_deref(), options.c.as_deref());
            Node::survey(name, shell, interface, rust, c)
        };
        let mut remote = options.ssh.clone();
        remote.push(options.peer.clone());
        let peer_interface = (options.peer_interface.as_ref()).unwrap_or(&options.interface);
        let mut here = survey("this node", &[], &options.interface)?;
        let mut peer = survey(&options.peer, &remote, peer_interface)?;
        let [ours, theirs] = here.sh_with(&mut peer, "cat /proc/sys/kernel/random/boot_id")?;
        ensure!(ours != theirs, "{} is this node; name another", peer.name);
        Ok(Self {
            here,
            peer,
            seconds,
            net: options.net.clone(),
            options: options.options.clone(),
        })
    }

    pub fn node(&mut self, end: End) -> &mut Node {
        let [node, _] = self.starting_with(end);
        node
    }

    pub fn nodes(&mut self) -> [&mut Node; 2] {
        self.starting_with(End::Here)
    }

    /// The node at one end, and then the other.
    pub fn starting_with(&mut self, end: End) -> [&mut Node; 2] {
        match end {
            End::Here => [&mut self.here, &mut self.peer],
            End::Peer => [&mut self.peer, &mut self.here],
        }
    }

    /// Runs the steps of `body` with LNet up, and unloads it whatever happens.
    ///
    /// `extra` are further module options for this node and for the peer.
    pub fn with_lnet(
        &mut self,
        progress: &mut Progress,
        name: &str,
        drivers: Drivers,
        extra: [&str; 2],
        body: impl FnOnce(&mut Self, &mut Progress),
    ) {
        let mut loaded = false;
        progress.prerequisite(&format!("{name}: start"), || {
            loaded = true;
            let [ours, theirs] = extra.map(|extra| format!("{} {extra}", self.options));
            self.here.start(drivers.0, &self.net, &ours)?;
            self.peer.start(drivers.1, &self.net, &theirs)
        });
        body(self, progress);
        if loaded {
            progress.clean_up(&format!("{name}: stop"), || {
                let [ours, theirs] = self.nodes().map(Node::stop);
                ours.and(theirs)
            });
        }
    }

    /// Has `lctl` at one end do something about the other, such as `disconnect`.
    pub fn lctl(&mut self, end: End, verb: &str) -> Result<()> {
        let net = quote(&self.net)?.into_owned();
        let [node, other] = self.starting_with(end);
        node.sh(&format!("lctl --net {net} {verb} {}", quote(&other.nid)?))?;
        Ok(())
    }

    /// Pings from one end over a new connection.
    pub fn dial(&mut self, from: End) -> Result<()> {
        for end in [End::Here, End::Peer] {
            // It fails if there is no connection.
            let _ = self.lctl(end, "del_peer");
        }
        self.ping(from)
    }

    pub fn ping(&mut self, from: End) -> Result<()> {
        let [source, target] = self.starting_with(from);
        let mut failure = anyhow!("{}: no answer from {}", source.name, target.nid);
        // The first can still meet a connection that is closing. Lustre 2.16 refuses the timeout.
        for timeout in ["--timeout 10", "--timeout 10", ""] {
            match source.sh(&format!("lnetctl ping {timeout} {}", quote(&target.nid)?)) {
                Ok(said) if said.contains("primary nid") && !said.contains("errno") => {
                    return Ok(());
                }
                Ok(_) => {}
                Err(error) => failure = error,
            }
        }
        Err(failure)
    }
}
