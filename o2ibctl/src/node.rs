// SPDX-License-Identifier: GPL-2.0

//! Where facts come from: this node's files and commands, or a report's copies of them.

use crate::process::output_within;
use anyhow::{bail, Context, Result};
use std::collections::HashSet;
use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Mutex;
use std::time::{Duration, SystemTime};

pub const DEBUGFS: &str = "sys/kernel/debug/ko2iblnd";
pub const MODULE: &str = "sys/module/ko2iblnd";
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
}

pub struct Node {
    root: PathBuf,
    /// Programs that have passed the time limit. They are not run again.
    hung: Mutex<HashSet<&'static str>>,
}

impl Node {
    pub fn new(root: &Path) -> Self {
        Self {
            root: root.into(),
            hung: Mutex::default(),
        }
    }

    pub fn is_live(&self) -> bool {
        self.root == Path::new("/")
    }

    /// For messages, and for a live node. A report may be an archive, so use the methods below.
    pub fn path(&self, name: &str) -> PathBuf {
        self.root.join(name)
    }

    pub fn exists(&self, name: &str) -> bool {
        self.path(name).exists()
    }

    pub fn read(&self, name: &str) -> Result<String> {
        let path = self.path(name);
        let bytes = fs::read(&path).with_context(|| format!("cannot read {}", path.display()))?;
        Ok(String::from_utf8_lossy(&bytes).into_owned())
    }

    /// A file that holds one number.
    pub fn number(&self, name: &str) -> Option<u64> {
        self.read(name).ok()?.trim().parse().ok()
    }

    /// The names in a directory, in order. One that is not there has none.
    pub fn list(&self, name: &str) -> Vec<String> {
        let entries = fs::read_dir(self.path(name))
            .into_iter()
            .flatten()
            .flatten();
        let mut names: Vec<_> = entries
            .map(|entry| entry.file_name().to_string_lossy().into_owned())
            .collect();
        names.sort();
        names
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
        let path = std::env::var("PATH").unwrap_or_default();
        let mut command = Command::new(program);
        command.args(words).env("LC_ALL", "C");
        command.env(
            "PATH",
            format!("{SYSTEM_PATH}:{path}").trim_end_matches(':'),
        );
        let done = output_within(&mut command, TIME_LIMIT);
        if matches!(&done, Err(error) if error.kind() == ErrorKind::TimedOut) {
            let _ = self.hung.lock().map(|mut hung| hung.insert(program));
        }
        let done = done.with_context(|| format!("cannot run {line}"))?;
        if !done.status.success() {
            let said = String::from_utf8_lossy(&done.stderr);
            let said = said.split_whitespace().collect::<Vec<_>>().join(" ");
            match said.is_empty() {
                true => bail!("{line}: {}", done.status),
                false => bail!("{line}: {said}"),
            }
        }
        Ok(String::from_utf8_lossy(&done.stdout).into_owned())
    }

    /// The present, or the time of the report, in seconds since 1970.
    pub fn now(&self) -> Result<f64> {
        let time = if self.is_live() {
            SystemTime::now()
        } else {
            fs::metadata(self.path(DEBUGFS).join("history"))?.modified()?
        };
        Ok(time.duration_since(SystemTime::UNIX_EPOCH)?.as_secs_f64())
    }

    /// Says in one line why the driver's files cannot be read.
    pub fn require_driver(&self) -> Result<()> {
        let module = self.path(MODULE);
        if !module.exists() {
            bail!("no ko2iblnd is loaded");
        }
        if !module.join(OUR_PARAMETER).exists() {
            bail!("Lustre's C ko2iblnd is loaded, which has nothing to show");
        }
        let files = self.path(DEBUGFS);
        match fs::File::open(files.join("peer_table")).map_err(|error| error.kind()) {
            Ok(_) => Ok(()),
            Err(ErrorKind::PermissionDenied) => bail!("no permission to read debugfs; be root"),
            Err(_) if files.exists() => bail!("the loaded ko2iblnd is older than this o2ibctl"),
            Err(_) => bail!("debugfs is not mounted on /sys/kernel/debug"),
        }
    }
}
