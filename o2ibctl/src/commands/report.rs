// SPDX-License-Identifier: GPL-2.0

//! An archive for a bug report. Its files have their paths on the node, so `--root` can read it.

use super::status_lnet;
use crate::checks;
use crate::lnet;
use crate::node::{Node, Query, DEBUGFS, IN_KERNEL_MODULE, MODULE};
use crate::output::{printable, Output};
use crate::output_file::{self, Readers};
use anyhow::{anyhow, ensure, Result};
use flate2::{write::GzEncoder, Compression};
use indexmap::IndexMap;
use o2ibctl::hosts::{self, Hosts};
use o2ibctl::{checksums, saved};
use regex_lite::Regex;
use serde_json::json;
use std::collections::BTreeSet;
use std::io::{self, IsTerminal};
use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

const NAME: &str = "o2ibctl-report";
const HOSTNAME: &str = "proc/sys/kernel/hostname";
const DEVICES: &str = "sys/class/infiniband";
const DKMS: &str = "var/lib/dkms/ko2iblnd-rust";

const QUERIES: [Query; 15] = [
    Query::KERNEL_LOG,
    Query::DRIVER,
    Query::LNET,
    Query::ADDRESSES,
    Query("commands/lnetctl-export", "lnetctl export"),
    Query("commands/lnetctl-stats", "lnetctl stats show"),
    Query("commands/ip-link", "ip -details -statistics link"),
    Query("commands/ip-route", "ip route show table all"),
    Query("commands/rdma-link", "rdma link"),
    // The rest tell why a module does not load.
    Query("commands/modinfo-ib_core", "modinfo ib_core"),
    Query(
        "commands/modinfo-installed",
        "find /lib/modules/ -name *ko2iblnd*.ko* -xtype f -exec modinfo {} +",
    ),
    Query("commands/modprobe", "modprobe --show-depends ko2iblnd"),
    Query("commands/dkms", "dkms status"),
    Query("commands/mokutil", "mokutil --sb-state"),
    Query(
        "commands/journal",
        "journalctl --boot --lines 1000 --unit lnet --unit ko2iblnd-rebuild",
    ),
];
/// Each is saved if the node has it.
const FILES: [&str; 12] = [
    "etc/default/ko2iblnd-rust",
    "etc/depmod.d/ko2iblnd-rust.conf",
    "etc/lnet.conf",
    "etc/os-release",
    "proc/cmdline",
    "proc/meminfo",
    "proc/modules",
    HOSTNAME,
    "proc/sys/kernel/osrelease",
    "proc/sys/kernel/tainted",
    "sys/kernel/security/lockdown",
    "sys/module/module/parameters/sig_enforce",
];
const MODULES: [&str; 4] = [MODULE, IN_KERNEL_MODULE, lnet::MODULE, "sys/module/ib_core"];
const MODPROBE_DIRECTORIES: [&str; 3] = ["etc/modprobe.d", "run/modprobe.d", "lib/modprobe.d"];

/// By name, each part's content or the error that kept it out.
type Parts = IndexMap<String, Result<String>>;

fn paths_in(node: &Node, directory: &str) -> Vec<String> {
    let path = |name: String| format!("{directory}/{name}");
    node.list(directory).into_iter().map(path).collect()
}

/// The files that are not the driver's own.
fn system_files(node: &Node) -> Vec<String> {
    let mut files = FILES.map(String::from).to_vec();
    for module in MODULES {
        let facts = ["initstate", "version", "srcversion", "taint"];
        files.extend(facts.map(|name| format!("{module}/{name}")));
        files.extend(paths_in(node, &format!("{module}/parameters")));
    }
    for device in paths_in(node, DEVICES) {
        files.extend(["fw_ver", "hca_type", "board_id"].map(|name| format!("{device}/{name}")));
    }
    let builds = paths_in(node, DKMS).into_iter();
    files.extend(builds.map(|build| format!("{build}/build/make.log")));
    let is_ours = |text: String| text.contains("ko2iblnd") || text.contains("lnet");
    let settings = MODPROBE_DIRECTORIES.map(|it| paths_in(node, it)).concat();
    files.extend((settings.into_iter()).filter(|path| node.read(path).is_ok_and(is_ours)));
    files.retain(|file| node.exists(file));
    [files, status_lnet::files(node), checks::files(node)].concat()
}

fn driver_files(node: &Node) -> Parts {
    let mut files = paths_in(node, DEBUGFS);
    // It takes a command, and cannot be read.
    files.retain(|file| *file != format!("{DEBUGFS}/cut"));
    let read = |file: String| (file.clone(), node.read(&file));
    let mut parts: Parts = files.into_iter().map(read).collect();
    if let Err(error) = node.require_driver() {
        parts.insert(format!("{DEBUGFS}/peer_table"), Err(error));
    }
    parts
}

/// The names of the hosts whose NIDs are in the report, and of no others.
fn host_names(node: &Node, parts: &Parts) -> Result<String> {
    let nid = Regex::new(r"(\d+\.\d+\.\d+\.\d+)@(?:o2ib|tcp)")?;
    let lists = [
        &format!("{DEBUGFS}/history"),
        &format!("{DEBUGFS}/peer_table"),
        lnet::PEERS.0,
    ];
    let texts = lists.map(|name| parts.get(name)?.as_ref().ok());
    let nids = texts.iter().flatten().flat_map(|it| nid.captures_iter(it));
    let addresses = nids.filter_map(|it| it.get(1)?.as_str().parse().ok());
    let addresses: Vec<Ipv4Addr> = addresses.collect();
    let mut hosts = Hosts::of(node);
    hosts.learn(addresses.iter().copied(), hosts::PATIENTLY);
    Ok(hosts.table(&BTreeSet::from_iter(addresses)))
}

/// `parts` has the driver's files.
fn add_the_rest(parts: &mut Parts, node: &Node, slow: f64, out: &Output) {
    let queries = QUERIES.iter().chain(&lnet::QUERIES).chain(checks::QUERIES);
    for query in queries.chain(&checks::node_queries(node)) {
        parts.entry(query.0.into()).or_insert_with(|| {
            if query.1.starts_with("lnetctl") {
                lnet::require(node)?;
            }
            node.ask(*query)
        });
    }
    for file in system_files(node) {
        parts.entry(file).or_insert_with_key(|file| node.read(file));
    }
    let findings = checks::all(node, slow).and_then(|it| Ok(serde_json::to_string_pretty(&it)?));
    parts.insert(saved::FINDINGS.into(), findings);
    let names = match out.numeric {
        true => Err(anyhow!("left out by --numeric")),
        false => host_names(node, parts),
    };
    parts.insert(hosts::SAVED.into(), names);
}

fn pack(parts: &Parts, top: &str, time: Duration) -> Result<Vec<u8>> {
    let mut archive = tar::Builder::new(GzEncoder::new(Vec::new(), Compression::fast()));
    for (name, content) in parts {
        let Ok(content) = content else { continue };
        let mut header = tar::Header::new_gnu();
        header.set_size(content.len() as u64);
        header.set_mode(0o600);
        header.set_mtime(time.as_secs());
        archive.append_data(&mut header, format!("{top}/{name}"), content.as_bytes())?;
    }
    Ok(archive.into_inner()?.finish()?)
}

/// A name that no other node's report has, and that Windows allows. `time` is as in RFC 3339.
fn default_name(node: &Node, time: &str) -> String {
    let host = node.read(HOSTNAME).unwrap_or_else(|_| "unknown".into());
    let is_unfit = |it: char| !it.is_ascii_alphanumeric() && !"-.".contains(it);
    let host = host.trim().replace(is_unfit, "_");
    format!("{NAME}-{host:.64}-{:.15}Z", time.replace(['-', ':'], ""))
}

pub fn report(node: &Node, slow: f64, path: Option<&Path>, out: &Output) -> Result<()> {
    let is_root = rustix::process::geteuid().is_root();
    ensure!(
        is_root || !node.is_live(),
        "no permission to read debugfs and LNet; be root"
    );
    let is_shown = path.is_some_and(output_file::is_stdout) && io::stdout().is_terminal();
    ensure!(!is_shown, "a report is binary; send it to a file or a pipe");
    // The default name needs the report's time, which is read after the driver's files.
    let untimed = PathBuf::from(format!("{}.tar.gz", default_name(node, "")));
    output_file::probe(path.unwrap_or(&untimed))?;
    let mut parts = driver_files(node);
    let since_1970 = Duration::try_from_secs_f64(node.now()?)?;
    // humantime cannot write a year after 9999.
    ensure!(since_1970.as_secs() < 250_000_000_000, "the date is wrong");
    let time = humantime::format_rfc3339_micros(SystemTime::UNIX_EPOCH + since_1970).to_string();
    parts.insert(saved::TIME.into(), Ok(format!("{time}\n")));
    add_the_rest(&mut parts, node, slow, out);

    let errors = (parts.iter()).filter_map(|(name, it)| Some((name, it.as_ref().err()?)));
    let missing = errors.map(|(name, error)| printable(&format!("{name}: {error:#}")));
    let missing: Vec<_> = missing.collect();
    parts.insert(saved::MISSING.into(), Ok(missing.join("\n") + "\n"));

    let files = parts
        .iter()
        .filter_map(|(name, it)| Some((&**name, it.as_deref().ok()?)));
    parts.insert(checksums::FILE.into(), Ok(checksums::list(files)));

    let top = path.map_or_else(|| default_name(node, &time), |_| NAME.into());
    let path = path.map_or_else(|| format!("{top}.tar.gz").into(), PathBuf::from);
    // Only its owner can read it, as with the files that it holds.
    output_file::write(&path, &pack(&parts, &top, since_1970)?, Readers::Owner)?;
    let named = Some(&path).filter(|_| !out.fold);
    out.wrote(
        &path,
        &json!({ "report": named, "missing": missing }),
        |text| {
            text.line(named.map_or("wrote a report".into(), |it| {
                format!("wrote {}", it.display())
            }));
        },
    )
}
