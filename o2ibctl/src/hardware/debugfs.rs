// SPDX-License-Identifier: GPL-2.0

//! What this driver says of its connections and its receive queues, on either node.

use super::node::Node;
use super::progress::Skip;
use anyhow::{bail, Context, Result};
use serde::de::DeserializeOwned;
use serde::Deserialize;
use std::collections::HashMap;

pub(super) const DIRECTORY: &str = "/sys/kernel/debug/ko2iblnd";

#[derive(Deserialize)]
pub struct Connection {
    pub id: u64,
    pub peer: String,
    pub side: String,
    pub state: String,
    pub messages_received: u64,
    pub late_sends: u64,
    pub rnr_timer: Option<u8>,
    pub features: Option<String>,
}

impl Connection {
    pub fn is_established(&self) -> bool {
        self.state == "established"
    }
}

#[derive(Deserialize)]
struct Interface {
    shared_receives: u64,
}

/// The list that the YAML file `name` holds under its own name.
pub fn parse<T: DeserializeOwned>(name: &str, text: &str) -> Result<Vec<T>> {
    let mut file: HashMap<String, Vec<T>> =
        serde_norway::from_str(text).with_context(|| format!("cannot parse {name}"))?;
    file.remove(name)
        .with_context(|| format!("no list in {name}"))
}

pub(super) fn read<T: DeserializeOwned>(node: &mut Node, name: &str) -> Result<Vec<T>> {
    let text = node.sh(&format!("[ ! -d {DIRECTORY} ] || cat {DIRECTORY}/{name}"))?;
    if text.is_empty() {
        bail!(Skip(format!(
            "{} has no {DIRECTORY}; mount debugfs",
            node.name
        )));
    }
    parse(name, &text).context(node.name.clone())
}

/// Those to `other`, in any state. The console of `lnet_selftest` also has some to itself.
pub(super) fn connections(node: &mut Node, other: &Node) -> Result<Vec<Connection>> {
    let mut all: Vec<Connection> = read(node, "connections")?;
    all.retain(|it| it.peer == other.nid);
    Ok(all)
}

/// The buffers that are posted to shared receive queues.
pub(super) fn shared_receives(node: &mut Node) -> Result<u64> {
    let interfaces: Vec<Interface> = read(node, "interfaces")?;
    Ok(interfaces.iter().map(|it| it.shared_receives).sum())
}
