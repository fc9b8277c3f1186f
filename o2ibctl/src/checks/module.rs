// SPDX-License-Identifier: GPL-2.0

//! Which driver runs and which would be loaded next, and why that is not this one.
//!
//! This follows the choice that `load-module` makes. A node that falls back to the C driver still
//! works, so only a node with no driver at all is at fault.

use super::rails::attribute;
use super::{load_log, query, Facts, Finding, Severity};
use crate::node::{Implementation, Node, Query};
use crate::state;
use anyhow::Result;

const RELEASE: &str = "proc/sys/kernel/osrelease";
const RDMA_TAINT: &str = "sys/module/ib_core/taint";
const RDMA_BUILD: &str = "sys/module/ib_core/srcversion";
const SIGNATURES: &str = "sys/module/module/parameters/sig_enforce";
const LOCKDOWN: &str = "sys/kernel/security/lockdown";
pub(super) const FILES: &[&str] = &[RELEASE, RDMA_TAINT, RDMA_BUILD, SIGNATURES, LOCKDOWN];
/// A binary package's module, below its kernel's directory.
const PACKAGED: &str = "ko2iblnd-rust/ko2iblnd-rust-packaged.ko";
/// In a report, this and a kernel's release name what `modinfo` said of that module.
const SAVED: &str = "modinfo-packaged-";
const REBUILD: &str = "rebuild the driver, or install the package for this kernel and Lustre";

/// What `modinfo` has printed.
struct Info(String);

impl Info {
    fn field(&self, name: &str) -> &str {
        let mut fields = self.0.lines().filter_map(|line| line.split_once(':'));
        let found = fields.find(|(key, _)| *key == name);
        found.unwrap_or_default().1.trim()
    }

    fn kernel(&self) -> &str {
        self.field("vermagic").split(' ').next().unwrap_or_default()
    }

    fn is_for_another_stack(&self, node: &Node) -> bool {
        let Some(taint) = attribute(node, RDMA_TAINT) else {
            return false;
        };
        let stack = match taint.contains('O') {
            true => format!("vendor{}", attribute(node, RDMA_BUILD).unwrap_or_default()),
            false => "kernel".into(),
        };
        // A build against only a vendor's headers records just `vendor`.
        !stack.starts_with(self.field("rdma_stack"))
    }

    /// Why this build of the driver cannot be loaded, and the remedy.
    fn misfit(&self, node: &Node, lnet: Option<&Info>) -> Option<(String, &'static str)> {
        let built_for = self.field("lnet_srcversion");
        if !built_for.is_empty() && lnet.is_some_and(|it| it.field("srcversion") != built_for) {
            let version = self.field("lustre_version");
            let why = format!("is for another build of Lustre ({version})");
            return Some((why, REBUILD));
        }
        if self.is_for_another_stack(node) {
            return Some(("is for another RDMA stack".into(), REBUILD));
        }
        // With symbol versions, the kernel takes a module for any release that has the same ABI.
        let is_versioned = self.field("vermagic").contains("modversions");
        if !is_versioned && attribute(node, RELEASE).is_some_and(|it| it != self.kernel()) {
            return Some((format!("is for {}", self.kernel()), REBUILD));
        }
        let wants_signature = attribute(node, SIGNATURES).is_some_and(|it| it == "Y")
            || attribute(node, LOCKDOWN).is_some_and(|it| !it.contains("[none]"));
        let remedy = "sign it with a key that is enrolled (mokutil --import)";
        (wants_signature && self.field("sig_id").is_empty())
            .then(|| ("lacks the signature that this kernel wants".into(), remedy))
    }
}

/// `modinfo` for the module of each binary package.
pub(super) fn queries(node: &Node) -> Vec<Query> {
    let path = |release: &str| format!("lib/modules/{release}/{PACKAGED}");
    let releases: Vec<String> = if node.is_live() {
        let kernels = node.list("lib/modules").into_iter();
        kernels.filter(|it| node.exists(&path(it))).collect()
    } else {
        let saved = node.list("commands").into_iter();
        (saved.filter_map(|name| Some(name.strip_prefix(SAVED)?.to_owned()))).collect()
    };
    let ask = |it: &String| query(&format!("{SAVED}{it}"), format!("modinfo /{}", path(it)));
    releases.iter().map(ask).collect()
}

/// The builds of this driver that the loader would try. That for the running kernel comes first.
struct Installed {
    builds: Vec<Info>,
    /// Whether `modinfo ko2iblnd` describes some driver.
    indexed: Result<()>,
    lnet: Option<Info>,
}

impl Installed {
    fn on(node: &Node) -> Self {
        let mut builds = Vec::new();
        let indexed = node.ask(Query::DRIVER).map(|text| builds.push(Info(text)));
        let packaged = queries(node).into_iter().rev();
        builds.extend(packaged.filter_map(|it| node.ask(it).ok().map(Info)));
        builds.retain(|build| build.field("implementation") == "rust");
        let lnet = node.ask(Query::LNET).ok().map(Info);
        Self {
            builds,
            indexed,
            lnet,
        }
    }

    fn fitting<'a>(&'a self, node: &'a Node) -> impl Iterator<Item = &'a Info> {
        (self.builds.iter()).filter(|build| build.misfit(node, self.lnet.as_ref()).is_none())
    }

    /// Why no build can be loaded, and the remedy.
    fn obstacle(&self, node: &Node) -> Option<(String, &'static str)> {
        let Some(first) = self.builds.first() else {
            let remedy = "install it for the running kernel, unless you are rolling back";
            return Some(("the Rust driver is not installed".into(), remedy));
        };
        let (why, remedy) = first.misfit(node, self.lnet.as_ref())?;
        let why = format!("the installed Rust driver {why}");
        self.fitting(node).next().is_none().then_some((why, remedy))
    }
}

fn next_load(node: &Node, installed: Installed) -> Result<Option<Finding>> {
    let notice = |problem, remedy| Some(Severity::Notice.of("module", problem, remedy));
    if let Some((why, remedy)) = installed.obstacle(node) {
        if installed.builds.is_empty() {
            installed.indexed?;
        }
        let problem = format!("the next load takes the C driver: {why}");
        return Ok(notice(problem, remedy));
    }
    let runs = state::build(node)?.commit;
    let mut builds: Vec<_> = installed.fitting(node).collect();
    let release = attribute(node, RELEASE).unwrap_or_default();
    // Which of several other kernels' packages has this kernel's ABI shows only on loading it.
    if builds.first().is_some_and(|it| it.kernel() == release) {
        builds.truncate(1);
    }
    let commits: Vec<_> = builds.iter().map(|it| it.field("driver_commit")).collect();
    let other = commits.first().filter(|_| !commits.contains(&&*runs));
    Ok(other.and_then(|other| {
        let problem = format!("commit {runs} runs, but {other} is installed");
        notice(problem, "reload the driver when the node can spare LNet")
    }))
}

/// Why this driver does not run. What is installed now says more than an old line in the log.
fn absence(facts: &Facts, installed: &Installed) -> Finding {
    let (severity, what, load) = match facts.node.implementation() {
        Some(Implementation::C) => (
            Severity::Notice,
            "Lustre's C driver is loaded",
            "change drivers with o2ibctl switch rust",
        ),
        _ => (
            Severity::Error,
            "no ko2iblnd is loaded",
            "start LNet, or run modprobe ko2iblnd",
        ),
    };
    let obstacle = installed.obstacle(facts.node);
    let is_explained = obstacle.is_some() && !installed.builds.is_empty();
    let logged = (!is_explained).then(|| load_log::refusal(facts.node));
    let (why, remedy) = match (logged.flatten(), obstacle) {
        (Some(lines), _) => (
            format!("the last load logged: {lines}"),
            "mend what that names, and load the driver again",
        ),
        (None, Some(obstacle)) => obstacle,
        (None, None) => (
            "the Rust driver is installed, and the log has no failure to load it".into(),
            load,
        ),
    };
    severity.of("module", format!("{what}; {why}"), remedy)
}

pub(super) fn check(facts: &Facts) -> Result<Vec<Finding>> {
    let installed = Installed::on(facts.node);
    Ok(match facts.node.implementation() {
        Some(Implementation::Rust) => Vec::from_iter(next_load(facts.node, installed)?),
        _ => vec![absence(facts, &installed)],
    })
}
