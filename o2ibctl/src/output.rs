// SPDX-License-Identifier: GPL-2.0

//! Printing: JSON, or text in which nothing that was read can steer the terminal.

use crate::output_file;
use anyhow::Result;
use serde::Serialize;
use std::io::{self, Write};
use std::path::Path;
use tabwriter::TabWriter;

#[derive(Default)]
pub struct Output {
    pub json: bool,
    /// Leave out what differs between like nodes.
    pub fold: bool,
    /// Leave out host names.
    pub numeric: bool,
}

/// Lines of cells. The cells of consecutive lines are aligned.
#[derive(Default)]
pub struct Text(String);

pub fn printable(text: &str) -> String {
    text.replace(char::is_control, "?")
}

impl Text {
    pub fn row<T: AsRef<str>>(&mut self, cells: impl IntoIterator<Item = T>) {
        let cells = cells.into_iter().map(|cell| printable(cell.as_ref()));
        self.0 += &cells.collect::<Vec<_>>().join("\t");
        self.0.push('\n');
    }

    pub fn line(&mut self, line: impl AsRef<str>) {
        self.row([line]);
    }
}

impl Output {
    /// Prints `value` as one line of JSON, or else what `write` makes.
    pub fn show(&self, value: &impl Serialize, write: impl FnOnce(&mut Text)) -> Result<()> {
        if self.json {
            return Ok(writeln!(io::stdout(), "{}", serde_json::to_string(value)?)?);
        }
        let mut text = Text::default();
        write(&mut text);
        let mut aligned = TabWriter::new(Vec::new());
        aligned.write_all(text.0.as_bytes())?;
        Ok(io::stdout().write_all(&aligned.into_inner()?)?)
    }

    /// As `show`, for a command that has written `path`. If that is standard output, nothing is added.
    pub fn wrote(
        &self,
        path: &Path,
        value: &impl Serialize,
        write: impl FnOnce(&mut Text),
    ) -> Result<()> {
        match output_file::is_stdout(path) {
            true => Ok(()),
            false => self.show(value, write),
        }
    }

    /// Prints what `write` makes while work goes on, unless JSON is wanted.
    pub fn progress(&self, write: impl FnOnce(&mut Text)) {
        if !self.json {
            // The work must reach its end even if nobody reads this.
            let _ = self.show(&(), write);
        }
    }

    /// Tells of a problem that does not stop the command. It stays out of the JSON.
    pub fn warn(&self, text: &str) {
        // There is nobody left to tell if this fails.
        let _ = writeln!(io::stderr(), "o2ibctl: {}", printable(text));
    }

    pub fn error(&self, error: &anyhow::Error) {
        let text = format!("{error:#}");
        if !self.json {
            return self.warn(&text);
        }
        let _ = writeln!(io::stdout(), "{}", serde_json::json!({ "error": text }));
    }
}

/// A time in the unit that suits it, or a dash.
pub fn time(seconds: Option<f64>) -> String {
    match seconds {
        None => "-".into(),
        Some(0.0) => "0".into(),
        Some(seconds @ ..1e-3) => format!("{:.0}us", seconds * 1e6),
        Some(seconds @ ..1.0) => format!("{:.1}ms", seconds * 1e3),
        Some(seconds) => format!("{seconds:.1}s"),
    }
}
