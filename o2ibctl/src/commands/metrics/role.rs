// SPDX-License-Identifier: GPL-2.0

//! Whether other nodes depend on this one, and by which NIDs they know it.
//!
//! This runs every few seconds, with either driver, so it reads files and starts no `lnetctl`.

use crate::node::Node;
use std::collections::BTreeSet;

/// Under each of these, Lustre has a directory for every mounted MGT, MDT or OST.
const TARGET_TYPES: [&str; 3] = ["mgs", "mdt", "obdfilter"];

#[derive(strum::Display)]
#[strum(serialize_all = "snake_case")]
pub enum Role {
    Server,
    Router,
}

/// One column of a table in LNet's debugfs directory, without its heading.
fn column(node: &Node, table: &str, index: usize) -> Vec<String> {
    let text = node.read(&format!("sys/kernel/debug/lnet/{table}"));
    let rows = text.as_deref().unwrap_or_default().lines().skip(1);
    let cells = rows.filter_map(|row| row.split_whitespace().nth(index));
    cells.map(String::from).collect()
}

fn has_targets(node: &Node) -> bool {
    TARGET_TYPES.iter().any(|kind| {
        let directory = format!("sys/fs/lustre/{kind}");
        // The directory also holds plain files, which are settings of the module.
        let is_target = |name: &String| node.exists(&format!("{directory}/{name}/uuid"));
        node.list(&directory).iter().any(is_target)
    })
}

/// LNet has router buffers only while routing is on.
fn has_router_buffers(node: &Node) -> bool {
    column(node, "buffers", 1).iter().any(|count| count != "0")
}

impl Role {
    /// A client has none.
    pub fn of(node: &Node) -> Option<Self> {
        if has_targets(node) {
            return Some(Self::Server);
        }
        has_router_buffers(node).then_some(Self::Router)
    }
}

/// LNet's table repeats a NID for each CPU partition.
pub fn o2ib_nids(node: &Node) -> BTreeSet<String> {
    let nids = column(node, "nis", 0).into_iter();
    nids.filter(|nid| nid.contains("@o2ib")).collect()
}
