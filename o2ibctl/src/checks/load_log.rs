// SPDX-License-Identifier: GPL-2.0

//! What the kernel's log says of the latest failure to load this driver.

use crate::node::{Node, Query};
use regex_lite::Regex;

/// The driver's line when it has loaded.
const LOADED: &str = " in Rust, commit ";
/// The loader's line when it has given up on this driver.
const LOADER: &str = r"ko2iblnd-rust: (.*)";
/// The reasons of the kernel and of the driver itself, which come before the loader's line.
const REASON: &str = concat!(
    r"(not loading: .*|invalid \w+=-?\d+: expected .*)",
    r"|ko2iblnd: (disagrees about version .*|Unknown symbol .*|version magic .*|.* for parameter .*)",
);
const WORDS: [&str; 3] = ["ko2iblnd", "not loading: ", ": expected "];

/// The last reason and the loader's last line, unless the driver has loaded since.
pub fn refusal(node: &Node) -> Option<String> {
    let log = node.ask(Query::KERNEL_LOG).ok()?;
    let (loader, reason) = (Regex::new(LOADER).ok()?, Regex::new(REASON).ok()?);
    let text = |pattern: &Regex, line| {
        let group = pattern.captures(line)?.iter().skip(1).flatten().next()?;
        Some(group.as_str().trim())
    };
    let lines = log.lines().rev().take_while(|line| !line.contains(LOADED));
    let mut found = Vec::new();
    // The patterns are too slow for all of a long log.
    let is_ours = |line: &&str| WORDS.iter().any(|word| line.contains(word));
    for line in lines.filter(is_ours) {
        match text(&loader, line) {
            // That belongs to an earlier attempt.
            Some(_) if !found.is_empty() => break,
            Some(verdict) => found.push(verdict),
            None => {
                if let Some(reason) = text(&reason, line) {
                    found.insert(0, reason);
                    break;
                }
            }
        }
    }
    (!found.is_empty()).then(|| found.join("; "))
}
