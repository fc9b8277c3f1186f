// SPDX-License-Identifier: GPL-2.0

//! The log of every command that a switch runs. A log that cannot be written stops nothing.

use crate::output::printable;
use std::fs::{File, OpenOptions};
use std::io::Write;
use std::path::PathBuf;
use std::time::SystemTime;

#[derive(Default)]
pub struct Log(Option<(PathBuf, File)>);

impl Log {
    /// Appends to the first of `paths` that can be opened.
    pub fn open(paths: impl IntoIterator<Item = PathBuf>) -> Self {
        Self(paths.into_iter().find_map(|path| {
            let file = OpenOptions::new().append(true).create(true).open(&path);
            Some((path, file.ok()?))
        }))
    }

    pub fn path(&self) -> Option<PathBuf> {
        self.0.as_ref().map(|(path, _)| path.clone())
    }

    pub fn write(&self, text: &str) {
        let Some(mut file) = self.0.as_ref().map(|(_, file)| file) else {
            return;
        };
        let time = humantime::format_rfc3339_millis(SystemTime::now());
        let process = std::process::id();
        let line = |line| format!("{time} [{process}] {}\n", printable(line));
        let _ = file.write_all(text.lines().map(line).collect::<String>().as_bytes());
    }
}
