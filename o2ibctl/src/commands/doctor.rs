// SPDX-License-Identifier: GPL-2.0

//! The findings of all checks, and the exit status that they make.

use crate::checks::{self, Severity};
use crate::node::Node;
use crate::output::Output;
use anyhow::Result;
use std::process::ExitCode;

pub fn doctor(node: &Node, slow: f64, out: &Output) -> Result<ExitCode> {
    let findings = checks::all(node, slow)?;
    out.show(&findings, |text| {
        if findings.is_empty() {
            text.line("no findings");
        }
        for it in &findings {
            text.line(format!("{}: {}: {}", it.severity, it.check, it.problem));
            text.line(format!("  remedy: {}", it.remedy));
        }
    })?;
    let worst = findings.iter().map(|finding| finding.severity).max();
    Ok(ExitCode::from(worst.unwrap_or(Severity::Notice) as u8))
}
