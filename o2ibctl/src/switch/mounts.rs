// SPDX-License-Identifier: GPL-2.0

//! Which files are on Lustre, and so cannot be read while the net is down.

use anyhow::{Context, Result};
use std::fs;
use std::path::{Component, Path, PathBuf};

/// The kernel's limit on symbolic links in one look-up.
const MOST_LINKS: u32 = 40;

/// Each mount point, oldest first, and whether it is a Lustre client's.
pub struct Mounts(Vec<(PathBuf, bool)>);

impl Mounts {
    pub fn read(mountinfo: &Path) -> Result<Self> {
        let bytes =
            fs::read(mountinfo).with_context(|| format!("cannot read {}", mountinfo.display()))?;
        let mount = |line: &str| {
            let (mount, source) = line.split_once(" - ")?;
            let escapes = [
                (r"\040", " "),
                (r"\011", "\t"),
                (r"\012", "\n"),
                (r"\134", r"\"),
            ];
            let point = mount.split(' ').nth(4)?.to_owned();
            let point = (escapes.iter()).fold(point, |point, (from, to)| point.replace(from, to));
            Some((point.into(), source.starts_with("lustre ")))
        };
        let text = String::from_utf8_lossy(&bytes);
        Ok(Self(text.lines().filter_map(mount).collect()))
    }

    /// Whether looking `path` up would enter Lustre. This never does so itself, because Lustre may
    /// not be answering. A relative path counts as on Lustre.
    pub fn on_lustre(&self, path: &Path) -> bool {
        !path.is_absolute() || self.resolve(PathBuf::new(), path, &mut 0).is_none()
    }

    /// Follows `path` from the directory `at`, unless that leads into Lustre.
    fn resolve(&self, mut at: PathBuf, path: &Path, links: &mut u32) -> Option<PathBuf> {
        for component in path.components() {
            match component {
                Component::ParentDir => drop(at.pop()),
                other => at.push(other),
            }
            if let Some((_, true)) = self.0.iter().rfind(|(point, _)| *point == at) {
                return None;
            }
            if let (Ok(target), ..MOST_LINKS) = (fs::read_link(&at), *links) {
                *links += 1;
                at.pop();
                at = self.resolve(at, &target, links)?;
            }
        }
        Some(at)
    }
}
