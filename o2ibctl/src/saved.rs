// SPDX-License-Identifier: GPL-2.0

//! The files of a saved report, in its archive or unpacked.

use crate::archive::{self, Members, MOST_BYTES};
use anyhow::{bail, ensure, Context, Result};
use std::collections::{BTreeSet, VecDeque};
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

/// Doctor's findings, as they were on the node.
pub const FINDINGS: &str = "doctor.json";
/// What could not be saved: on each line a name, `: ` and the error.
pub const MISSING: &str = "missing";
/// When the driver's files were read, in RFC 3339's form.
pub const TIME: &str = "time";

/// Any of these marks the top of a report.
const MARKS: [&str; 3] = [
    FINDINGS,
    "proc/sys/kernel/osrelease",
    "sys/kernel/debug/ko2iblnd/peer_table",
];
/// How far a report is looked for below the directory that was named.
const DEEPEST: usize = 3;
const MOST_SEARCHED: usize = 1000;

pub enum Saved {
    Directory(PathBuf),
    Archive(Members),
}

pub fn names_in(directory: &Path) -> BTreeSet<String> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    (entries.map(|entry| entry.file_name().to_string_lossy().into_owned())).collect()
}

impl Saved {
    /// Opens an archive or a directory, and finds the one report in it.
    pub fn open(path: &Path) -> Result<Self> {
        let whole = match fs::metadata(path)?.is_dir() {
            true => Self::Directory(path.canonicalize()?),
            false => Self::Archive(archive::unpack(File::open(path)?, MOST_BYTES)?),
        };
        match &whole.tops()[..] {
            [] => bail!("it holds no unpacked report of o2ibctl"),
            [top] => Ok(whole.below(top)),
            [one, other, ..] => bail!("it holds several reports, such as {one} and {other}"),
        }
    }

    /// Where reports begin. Each is empty, or ends with a slash.
    fn tops(&self) -> Vec<String> {
        let (mut tops, mut queue) = (Vec::new(), VecDeque::from([String::new()]));
        for _ in 0..MOST_SEARCHED {
            let Some(at) = queue.pop_front() else { break };
            if MARKS.iter().any(|mark| self.exists(&format!("{at}{mark}"))) {
                tops.push(at);
            } else if at.matches('/').count() < DEEPEST {
                let names = self.list(at.trim_end_matches('/'));
                queue.extend(names.iter().map(|name| format!("{at}{name}/")));
            }
        }
        tops
    }

    fn below(self, top: &str) -> Self {
        match self {
            Self::Directory(root) => Self::Directory(root.join(top)),
            Self::Archive(members) => {
                let inside = |(name, it): (String, _)| Some((name.strip_prefix(top)?.into(), it));
                Self::Archive(members.into_iter().filter_map(inside).collect())
            }
        }
    }

    pub fn exists(&self, name: &str) -> bool {
        match self {
            Self::Directory(root) => root.join(name).exists(),
            Self::Archive(members) => members.contains_key(name) || !self.list(name).is_empty(),
        }
    }

    pub fn list(&self, directory: &str) -> BTreeSet<String> {
        let members = match self {
            Self::Directory(root) => return names_in(&root.join(directory)),
            Self::Archive(members) => members,
        };
        let prefix = format!("{directory}/").trim_start_matches('/').to_owned();
        let paths = members.range(prefix.clone()..);
        let inside = paths.map_while(|(path, _)| path.strip_prefix(&prefix)?.split('/').next());
        inside.map(String::from).collect()
    }

    /// A file's content, or `None` if the report lacks it.
    pub fn bytes(&self, name: &str) -> Result<Option<Vec<u8>>> {
        let root = match self {
            Self::Archive(members) => return Ok(members.get(name).map(|it| it.bytes.clone())),
            Self::Directory(_) if !self.exists(name) => return Ok(None),
            Self::Directory(root) => root,
        };
        let path = root.join(name).canonicalize()?;
        ensure!(path.starts_with(root), "it is a link out of the report");
        ensure!(path.is_file(), "it is not a regular file");
        let bytes = archive::read_within(File::open(path)?, MOST_BYTES)?;
        bytes.context("it is too large").map(Some)
    }

    /// A file's date, since 1970.
    pub fn modified(&self, name: &str) -> Option<Duration> {
        match self {
            Self::Archive(members) => members.get(name)?.modified.map(Duration::from_secs),
            Self::Directory(root) => {
                let time = fs::metadata(root.join(name)).ok()?.modified().ok()?;
                time.duration_since(SystemTime::UNIX_EPOCH).ok()
            }
        }
    }
}
