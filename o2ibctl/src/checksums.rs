// SPDX-License-Identifier: GPL-2.0

//! The checksums of a report's files, which tell if one has been edited, emptied or lost.
//!
//! They are of the decoded text without trailing spaces, so merely saving a file changes none.

use crate::node::Node;
use std::collections::BTreeMap;
use std::path::Path;

/// On each line a CRC-32, a space and a name.
pub const FILE: &str = "checksums";

fn checksum(text: &str) -> String {
    let mut crc = flate2::Crc::new();
    for line in text.trim_end().lines() {
        crc.update(line.trim_end_matches(' ').as_bytes());
        crc.update(b"\n");
    }
    format!("{:08x}", crc.sum())
}

/// The content of `FILE`, for these names and texts.
pub fn list<'a>(files: impl Iterator<Item = (&'a str, &'a str)>) -> String {
    let fit = files.filter(|(name, _)| !name.contains(char::is_control));
    let lines = fit.map(|(name, text)| format!("{} {name}\n", checksum(text)));
    Vec::from_iter(lines).concat()
}

/// The files of a report that are no longer as they were saved.
pub fn changed(node: &Node) -> Vec<String> {
    let Some(Ok(list)) = (!node.is_live()).then(|| node.read(FILE)) else {
        return Vec::new();
    };
    let saved = list
        .lines()
        .filter_map(|line| line.trim_end().split_once(' '));
    // A hostile list could name one large file again and again.
    let saved: BTreeMap<_, _> = saved
        .map(|(sum, name)| (Path::new(name), (name, sum)))
        .collect();
    let is_same =
        |name, sum| node.exists(name) && node.read(name).is_ok_and(|it| checksum(&it) == sum);
    let changed = saved
        .into_values()
        .filter(|(name, sum)| !is_same(*name, *sum));
    changed.map(|(name, _)| name.into()).collect()
}
