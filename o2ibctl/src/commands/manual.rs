// SPDX-License-Identifier: GPL-2.0

//! The manual pages and the completions, in the layout that they have under `/usr/share`.

use crate::cli::Cli;
use anyhow::Result;
use clap_complete::Shell;
use std::fs;
use std::path::Path;

const COMPLETIONS: [(Shell, &str, &str); 3] = [
    (Shell::Bash, "bash-completion/completions", "o2ibctl"),
    (Shell::Zsh, "zsh/site-functions", "_o2ibctl"),
    (Shell::Fish, "fish/vendor_completions.d", "o2ibctl.fish"),
];

pub fn manual(share: &Path) -> Result<()> {
    let pages = share.join("man/man1");
    fs::create_dir_all(&pages)?;
    clap_mangen::generate_to(Cli::definition(), pages)?;
    for (shell, directory, name) in COMPLETIONS {
        let mut script = Vec::new();
        clap_complete::generate(shell, &mut Cli::definition(), "o2ibctl", &mut script);
        fs::create_dir_all(share.join(directory))?;
        fs::write(share.join(directory).join(name), script)?;
    }
    Ok(())
}
