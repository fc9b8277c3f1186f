// SPDX-License-Identifier: GPL-2.0

//! Where facts come from: this node's files and commands, or a report's copies of them.

use crate::process::output_within;
use crate::saved::{self, Saved};
use anyhow::{anyhow, bail, Context, Result};
use serde::Serialize;
use std::collections::HashSet;
use std::fs;
use std::io::{self, BufReader, ErrorKind, Read};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Mutex;
use std::time::{Duration, SystemTime};

pub const DEBUGFS: &str = "sys/kernel/debug/ko2iblnd";
pub const MODULE: &str = "sys/module/ko2iblnd";
/// The C driver under the second name that it has in Lustre 2.16.
pub const IN_KERNEL_MODULE: &str = "sys/module/in_kernel_ko2iblnd";
/// A parameter that the C driver lacks.
const OUR_PARAMETER: &str = "parameters/direct_get";
const SYSTEM_PATH: &str = "/usr/sbin:/usr/bin:/sbin:/bin";
/// How long a command may take.
const TIME_LIMIT: Duration = Duration::from_secs(15);

/// A command, with the name under which a report keeps its output.
#[derive(Clone, Copy)]
pub struct Query(pub &'static str, pub &'static str);

impl Query {
    pub const DRIVER: Self = Self("commands/modinfo-ko2iblnd", "modinfo ko2iblnd");
    pub const LNET: Self = Self("commands/modinfo-lnet", "modinfo lnet");
    pub const ADDRESSES: Self = Self("commands/ip-address", "ip -json -4 address");
    pub const KERNEL_LOG: Self = Self("commands/dmesg", "dmesg");
}

/// Which `ko2iblnd` is loaded.
#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Implementation {
    Rust,
    C,
}

pub struct Node {
    root: PathBuf,
    /// `None` for the node that this runs on.
    report: Option<Saved>,
    /// Programs that have passed the time limit. They are not run again.
    hung: Mutex<HashSet<&'static str>>,
}

/// A command that finds the administrator's programs whatever `PATH` is, and is not translated.
pub fn system_command(program: impl AsRef<std::ffi::OsStr>) -> Command {
    let path = format!(
        "{SYSTEM_PATH}:{}",
        std::env::var("PATH").unwrap_or_default()
    );
    let mut command = Command::new(program);
    command.env("PATH", path.trim_end_matches(':'));
    command.env("LC_ALL", "C");
    command
}

/// A report may have been through Windows, which adds byte-order marks and carriage returns.
fn text(bytes: &[u8]) -> String {
    encoding_rs::UTF_8.decode(bytes).0.replace("\r\n", "\n")
}

/// LNet's tables in debugfs refuse a read that has no room for a whole row, and `fs::read` begins
/// with a small one.
fn read_in_blocks(path: &Path) -> io::Result<Vec<u8>> {
    BufReader::new(fs::File::open(path)?).bytes().collect()
}

impl Node {
    /// This node if `root` is `/`, and otherwise the report in that archive or directory.
    pub fn open(root: &Path) -> Result<Self> {
        let report = (root != Path::new("/")).then(|| Saved::open(root));
        let cannot = || format!("cannot open the report {}", root.display());
        Ok(Self {
            root: root.into(),
            report: report.transpose().with_context(cannot)?,
            hung: Mutex::default(),
        })
    }

    pub fn is_live(&self) -> bool {
        self.report.is_none()
    }

    pub fn exists(&self, name: &str) -> bool {
        match &self.report {
            Some(report) => report.exists(name),
            None => self.root.join(name).exists(),
        }
    }

    /// The error that kept a file, or the output of a command, out of the report.
    fn why_missing(&self, name: &str) -> Option<String> {
        let list = text(&self.report.as_ref()?.bytes(saved::MISSING).ok()??);
        let mut errors = list.lines().filter_map(|line| line.split_once(": "));
        Some(errors.find(|(it, _)| *it == name)?.1.into())
    }

    pub fn read(&self, name: &str) -> Result<String> {
        let Some(report) = &self.report else {
            let path = self.root.join(name);
            let bytes = read_in_blocks(&path).with_context(|| format!("cannot read /{name}"))?;
            return Ok(text(&bytes));
        };
        let bytes = report.bytes(name);
        match bytes.with_context(|| format!("cannot read {name} in the report"))? {
            Some(bytes) => Ok(text(&bytes)),
            None => Err(anyhow!(self
                .why_missing(name)
                .unwrap_or_else(|| format!("the report lacks {name}")))),
        }
    }

    /// A file that holds one number.
    pub fn number(&self, name: &str) -> Option<u64> {
        self.read(name).ok()?.trim().parse().ok()
    }

    /// The names in a directory, in order. One that is not there has none.
    pub fn list(&self, name: &str) -> Vec<String> {
        Vec::from_iter(match &self.report {
            Some(report) => report.list(name),
            None => saved::names_in(&self.root.join(name)),
        })
    }

    /// What a command prints, or printed for the report. A failure or a hang is an error.
    pub fn ask(&self, Query(saved, line): Query) -> Result<String> {
        if !self.is_live() {
            return self.read(saved);
        }
        let mut words = line.split(' ');
        let program = words.next().unwrap_or_default();
        if self.hung.lock().is_ok_and(|hung| hung.contains(program)) {
            bail!("{line}: not run, since {program} hangs");
        }
        let done = output_within(system_command(program).args(words), TIME_LIMIT);
        if matches!(&done, Err(error) if error.kind() == ErrorKind::TimedOut) {
            let _ = self.hung.lock().map(|mut hung| hung.insert(program));
        }
        let done = done.with_context(|| format!("cannot run {line}"))?;
        if !done.status.success() {
            let said = text(&done.stderr);
            let said = said.split_whitespace().collect::<Vec<_>>().join(" ");
            match said.is_empty() {
                true => bail!("{line}: {}", done.status),
                false => bail!("{line}: {said}"),
            }
        }
        Ok(text(&done.stdout))
    }

    /// The present, or the time of the report, in seconds since 1970.
    pub fn now(&self) -> Result<f64> {
        let time = match &self.report {
            None => SystemTime::now(),
            Some(report) if report.exists(saved::TIME) => {
                humantime::parse_rfc3339_weak(self.read(saved::TIME)?.trim())
                    .context("cannot parse the report's file \"time\"")?
            }
            // Release 693f883 saved the time only as the date of each file.
            Some(report) => match report.modified(&format!("{DEBUGFS}/history")) {
                Some(time) => return Ok(time.as_secs_f64()),
                None => SystemTime::now(),
            },
        };
        Ok(time.duration_since(SystemTime::UNIX_EPOCH)?.as_secs_f64())
    }

    /// Whether `now` is wrong, because a report's files no longer share the date that it relies on.
    pub fn has_lost_its_time(&self) -> bool {
        self.report.as_ref().is_some_and(|report| {
            let date = report.modified(&format!("{DEBUGFS}/history"));
            let is_as_saved = date.is_some_and(|it| it.subsec_nanos() == 0)
                && date == report.modified(saved::FINDINGS);
            report.exists(saved::FINDINGS) && !report.exists(saved::TIME) && !is_as_saved
        })
    }

    pub fn implementation(&self) -> Option<Implementation> {
        if self.exists(&format!("{MODULE}/{OUR_PARAMETER}")) {
            return Some(Implementation::Rust);
        }
        (self.exists(MODULE) || self.exists(IN_KERNEL_MODULE)).then_some(Implementation::C)
    }

    /// Says in one line why the driver's files cannot be read.
    pub fn require_driver(&self) -> Result<()> {
        match self.implementation() {
            None => bail!("no ko2iblnd is loaded"),
            Some(Implementation::C) => {
                bail!("Lustre's C ko2iblnd is loaded, which does not show its peers")
            }
            Some(Implementation::Rust) => {}
        }
        let table = format!("{DEBUGFS}/peer_table");
        if !self.is_live() {
            return match self.exists(&table) {
                true => Ok(()),
                false => self.read(&table).map(drop),
            };
        }
        match fs::File::open(self.root.join(table)).map_err(|error| error.kind()) {
            Ok(_) => Ok(()),
            Err(ErrorKind::PermissionDenied) => bail!("no permission to read debugfs; be root"),
            Err(_) if self.exists(DEBUGFS) => {
                bail!("the loaded ko2iblnd is older than this o2ibctl")
            }
            Err(_) => bail!("debugfs is not mounted on /sys/kernel/debug"),
        }
    }
}
