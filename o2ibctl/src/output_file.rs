// SPDX-License-Identifier: GPL-2.0

//! Writing a file that the user has named, such as with `-o`.
//!
//! A regular file is replaced atomically. A link, a FIFO or a character device is written through,
//! as by a shell's `>`, and so is never replaced. A block device is refused. `-` is standard output.

use anyhow::{ensure, Context, Result};
use std::fs::{self, File, Metadata, OpenOptions, Permissions};
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::Path;
use tempfile::NamedTempFile;

/// Who may read a file that is created. The umask also applies.
#[derive(Clone, Copy)]
pub enum Readers {
    Owner = 0o600,
    Everyone = 0o644,
}

/// Whether `path` is this program's standard output, which then must carry nothing else.
pub fn is_stdout(path: &Path) -> bool {
    let identity = |file: Metadata| (file.dev(), file.ino());
    let stdout = io::stdout().as_fd().try_clone_to_owned();
    let stdout = stdout.and_then(|it| File::from(it).metadata());
    match (fs::metadata(path), stdout) {
        _ if path == Path::new("-") => true,
        (Ok(named), Ok(stdout)) => identity(named) == identity(stdout),
        _ => false,
    }
}

/// Whether a second `write` would add to the first, as on a pipe, and not take its place.
pub fn is_stream(path: &Path) -> bool {
    is_stdout(path) || fs::metadata(path).is_ok_and(|it| !it.is_file())
}

fn is_replaceable(path: &Path) -> bool {
    !is_stdout(path) && fs::symlink_metadata(path).map_or(true, |it| it.is_file())
}

fn refuse_unfit(path: &Path) -> Result<()> {
    if let Ok(target) = fs::metadata(path) {
        ensure!(!target.is_dir(), "it is a directory");
        // It could be a Lustre target.
        ensure!(
            !target.file_type().is_block_device(),
            "it is a block device"
        );
    }
    Ok(())
}

fn directory_of(path: &Path) -> &Path {
    let parent = path.parent().filter(|it| !it.as_os_str().is_empty());
    parent.unwrap_or(Path::new("."))
}

fn temporary_beside(path: &Path, readers: Readers) -> Result<NamedTempFile> {
    let created = tempfile::Builder::new()
        .permissions(Permissions::from_mode(readers as u32))
        .tempfile_in(directory_of(path));
    // The temporary name, which the error has, would mean nothing to the user.
    Ok(created.map_err(|error| io::Error::from(error.kind()))?)
}

fn replace(path: &Path, content: &[u8], readers: Readers) -> Result<()> {
    let file = temporary_beside(path, readers)?;
    file.as_file().write_all(content)?;
    // `check` needs its report to outlast a crash of the node.
    file.as_file().sync_data()?;
    file.persist(path).map_err(|failure| failure.error)?;
    // Not every file system can sync a directory.
    let _ = File::open(directory_of(path)).and_then(|it| it.sync_all());
    Ok(())
}

/// The kernel follows any link, so `fs.protected_symlinks` applies.
fn write_through(path: &Path, content: &[u8], readers: Readers) -> Result<()> {
    let mut file = (OpenOptions::new().write(true).create(true).truncate(true))
        .mode(readers as u32)
        .open(path)?;
    file.write_all(content)?;
    if file.metadata()?.is_file() {
        file.sync_data()?;
    }
    Ok(())
}

fn cannot_write(path: &Path) -> String {
    format!("cannot write {}", path.display())
}

/// Fails if `write` plainly would, so that long work is not begun in vain. It changes nothing.
pub fn probe(path: &Path) -> Result<()> {
    let probed = refuse_unfit(path).and_then(|()| match is_replaceable(path) {
        true => temporary_beside(path, Readers::Owner).map(drop),
        false => Ok(()),
    });
    probed.with_context(|| cannot_write(path))
}

pub fn write(path: &Path, content: &[u8], readers: Readers) -> Result<()> {
    let written = refuse_unfit(path).and_then(|()| {
        if is_stdout(path) {
            // Opening it again would fail on a socket, and truncate a file opened with `>>`.
            let mut stdout = io::stdout();
            Ok(stdout.write_all(content).and_then(|()| stdout.flush())?)
        } else if is_replaceable(path) {
            replace(path, content, readers)
        } else {
            write_through(path, content, readers)
        }
    });
    written.with_context(|| cannot_write(path))
}
