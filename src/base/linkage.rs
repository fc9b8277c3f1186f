// SPDX-License-Identifier: GPL-2.0

//! Comparing the build of a loaded kernel module with the build that we were compiled against.

use core::fmt;

/// What `modinfo` says of a module. A string is empty if it is not known.
#[derive(Clone, Copy, Debug)]
pub struct Build<'a> {
    pub name: &'a [u8],
    pub version: &'a [u8],
    /// The checksum of its sources.
    pub srcversion: &'a [u8],
    pub out_of_tree: bool,
}

impl Build<'_> {
    /// Whether `found` matches this build in every field that is known here.
    pub fn accepts(&self, found: &Build<'_>) -> bool {
        let same = |wanted: &[u8], found: &[u8]| wanted.is_empty() || wanted == found;
        self.out_of_tree == found.out_of_tree
            && same(self.version, found.version)
            && same(self.srcversion, found.srcversion)
    }
}

impl fmt::Display for Build<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let origin = if self.out_of_tree { "out-of" } else { "in" };
        write!(f, "{origin}-tree {}", self.name.escape_ascii())?;
        if !self.version.is_empty() {
            write!(f, " {}", self.version.escape_ascii())?;
        }
        if !self.srcversion.is_empty() {
            write!(f, " (srcversion {})", self.srcversion.escape_ascii())?;
        }
        Ok(())
    }
}
