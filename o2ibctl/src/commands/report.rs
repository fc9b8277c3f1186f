// SPDX-License-Identifier: GPL-2.0

//! An archive for a bug report. Its files have their paths on the node, so `--root` can read it.

use crate::checks::{self, arp, counters};
use crate::lnet;
use crate::node::{Node, Query, DEBUGFS, MODULE};
use crate::output::Output;
use crate::output_file::{self, Readers};
use anyhow::Result;
use flate2::{write::GzEncoder, Compression};
use serde_json::json;
use std::path::Path;

const TOP: &str = "o2ibctl-report";
const QUERIES: [Query; 9] = [
    Query::DRIVER,
    Query::LNET,
    Query::ADDRESSES,
    Query("commands/dmesg", "dmesg"),
    Query("commands/lnetctl-export", "lnetctl export"),
    Query("commands/lnetctl-stats", "lnetctl stats show"),
    Query("commands/ip-link", "ip -details -statistics link"),
    Query("commands/ip-route", "ip route show table all"),
    Query("commands/rdma-link", "rdma link"),
];
const FILES: [&str; 6] = [
    "etc/os-release",
    "proc/cmdline",
    "proc/meminfo",
    "proc/modules",
    "proc/sys/kernel/osrelease",
    "proc/sys/kernel/tainted",
];

fn files(node: &Node) -> Vec<String> {
    let mut directories = vec![DEBUGFS.to_owned(), format!("{MODULE}/parameters")];
    directories.push("sys/module/lnet/parameters".into());
    directories.extend(counters::directories(node));
    let mut files = FILES.map(String::from).to_vec();
    for directory in directories {
        let names = node.list(&directory);
        files.extend(names.iter().map(|name| format!("{directory}/{name}")));
    }
    // It takes a command, and cannot be read.
    files.retain(|file| *file != format!("{DEBUGFS}/cut"));
    for device in node.list(counters::DEVICES) {
        let names = ["fw_ver", "hca_type", "board_id"].into_iter();
        let paths = names.map(|name| format!("{}/{device}/{name}", counters::DEVICES));
        files.extend(paths.filter(|path| node.path(path).exists()));
    }
    for interface in node.list(arp::SETTINGS) {
        files.extend(arp::WANTED.map(|(name, _)| format!("{}/{interface}/{name}", arp::SETTINGS)));
    }
    files
}

pub fn report(node: &Node, slow: f64, path: &Path, out: &Output) -> Result<()> {
    node.require_driver()?;
    let findings = checks::all(node, slow).and_then(|it| Ok(serde_json::to_string_pretty(&it)?));
    let mut parts = vec![("doctor.json".to_owned(), findings)];
    let queries = QUERIES.into_iter().chain(lnet::QUERIES);
    parts.extend(queries.map(|query| (query.0.to_owned(), node.ask(query))));
    parts.extend(files(node).iter().map(|it| (it.clone(), node.read(it))));
    let missing: Vec<_> = (parts.iter())
        .filter_map(|(_, content)| Some(format!("{:#}", content.as_ref().err()?)))
        .collect();
    parts.push(("missing".into(), Ok(missing.join("\n"))));

    let mut archive = tar::Builder::new(GzEncoder::new(Vec::new(), Compression::fast()));
    let now = node.now()? as u64;
    for (name, content) in parts {
        let Ok(content) = content else { continue };
        let mut header = tar::Header::new_gnu();
        header.set_size(content.len() as u64);
        header.set_mode(0o600);
        header.set_mtime(now);
        archive.append_data(&mut header, format!("{TOP}/{name}"), content.as_bytes())?;
    }
    // Only its owner can read it, as with the files that it holds.
    output_file::write(path, &archive.into_inner()?.finish()?, Readers::Owner)?;
    out.wrote(
        path,
        &json!({ "report": path, "missing": missing }),
        |text| {
            text.line(format!("wrote {}", path.display()));
        },
    )
}
