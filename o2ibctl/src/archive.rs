// SPDX-License-Identifier: GPL-2.0

//! Reading a report's archive into memory: tar, gzip or zip, or one of these inside another.
//!
//! The archive may come from anyone. Nothing is written to disk, and its size is limited.

use anyhow::{bail, ensure, Context, Result};
use flate2::read::MultiGzDecoder;
use std::collections::BTreeMap;
use std::io::{Cursor, Read};
use tar::EntryType;

/// How much a report may hold, unpacked.
pub const MOST_BYTES: u64 = 256 << 20;
const MOST_FILES: usize = 100_000;
/// A `.tar.gz` in a zip that a web server has compressed has four.
const MOST_LAYERS: usize = 4;
const DAMAGED: &str = "it is cut short or damaged; copy it again, as a binary file";

/// The first bytes of formats that are not read.
const OTHER_FORMATS: [(&[u8], &str); 5] = [
    (b"\xfd7zXZ", "xz"),
    (b"\x28\xb5\x2f\xfd", "zstd"),
    (b"BZh", "bzip2"),
    (b"7z\xbc\xaf", "7-Zip"),
    (b"Rar!", "RAR"),
];

pub struct Member {
    pub bytes: Vec<u8>,
    /// In seconds since 1970. A zip's times are left out, since they have no time zone.
    pub modified: Option<u64>,
}

/// The regular files of an archive, by their paths.
pub type Members = BTreeMap<String, Member>;

fn too_large(limit: u64) -> String {
    format!("it holds more than {} MiB", limit >> 20)
}

/// Reads to the end, or gives `None` if there is more than `limit`.
pub fn read_within(source: impl Read, limit: u64) -> std::io::Result<Option<Vec<u8>>> {
    let mut bytes = Vec::new();
    let size = (source.take(limit.saturating_add(1))).read_to_end(&mut bytes)?;
    Ok((size as u64 <= limit).then_some(bytes))
}

struct Collector {
    members: Members,
    limit: u64,
    room: u64,
}

impl Collector {
    fn add(&mut self, name: &str, content: impl Read, modified: Option<u64>) -> Result<()> {
        // Windows PowerShell writes backslashes into a zip.
        let parts = name.split(['/', '\\']);
        let leaves = name.starts_with(['/', '\\']) || parts.clone().any(|it| it == "..");
        ensure!(!leaves, "its path {name:.200} leads out of the archive");
        let is_full = self.members.len() >= MOST_FILES;
        ensure!(!is_full, "it has more than {MOST_FILES} files");
        let bytes = read_within(content, self.room).context(DAMAGED)?;
        let bytes = bytes.with_context(|| too_large(self.limit))?;
        self.room -= bytes.len() as u64;
        let parts: Vec<_> = parts.filter(|it| !["", "."].contains(it)).collect();
        (self.members).insert(parts.join("/"), Member { bytes, modified });
        Ok(())
    }

    fn add_tar(&mut self, bytes: &[u8]) -> Result<()> {
        // Cut between two files, it would pass for a smaller archive.
        ensure!(bytes.ends_with(&[0; 1024]), DAMAGED);
        for entry in tar::Archive::new(bytes).entries().context(DAMAGED)? {
            let entry = entry.context(DAMAGED)?;
            let name = String::from_utf8_lossy(&entry.path_bytes()).into_owned();
            let modified = entry.header().mtime().ok();
            match entry.header().entry_type() {
                EntryType::Regular => self.add(&name, entry, modified)?,
                EntryType::Directory | EntryType::XGlobalHeader => {}
                _ => bail!(not_regular(&name)),
            }
        }
        Ok(())
    }

    fn add_zip(&mut self, bytes: &[u8]) -> Result<()> {
        let mut zip = zip::ZipArchive::new(Cursor::new(bytes)).context(DAMAGED)?;
        for index in 0..zip.len() {
            let entry = zip.by_index(index).context("unpack this zip first")?;
            let name = entry.name().to_owned();
            ensure!(!entry.is_symlink(), not_regular(&name));
            if !entry.is_dir() {
                self.add(&name, entry, None)?;
            }
        }
        Ok(())
    }
}

fn not_regular(name: &str) -> String {
    format!("{name:.200} in it is a link or a special file, which no report has")
}

fn why_not_an_archive(bytes: &[u8]) -> String {
    // Converted to text, gzip's first byte survives, but the second does not.
    let is_mangled = encoding_rs::UTF_8
        .decode(bytes.get(..8).unwrap_or(bytes))
        .0
        .starts_with('\x1f');
    match OTHER_FORMATS.iter().find(|it| bytes.starts_with(it.0)) {
        Some((_, format)) => format!("it is packed with {format}; unpack it first"),
        None if bytes.is_empty() => "it is empty".into(),
        None if is_mangled => "it has been saved as text, as by PowerShell's > or an editor; \
                               copy it again, as a binary file"
            .into(),
        None => "it is not a tar, gzip or zip archive; give the whole report".into(),
    }
}

/// The content of an archive's only file, apart from the Finder's notes on it.
fn take_only_file(members: &mut Members) -> Option<Vec<u8>> {
    members.retain(|name, _| !name.split('/').any(|part| part.starts_with("._")));
    let only = (members.len() == 1).then(|| members.pop_first())??;
    Some(only.1.bytes)
}

/// No layer may hold more than `limit` bytes.
pub fn unpack(source: impl Read, limit: u64) -> Result<Members> {
    let mut bytes = read_within(source, limit)?.with_context(|| too_large(limit))?;
    for _ in 0..MOST_LAYERS {
        if bytes.starts_with(b"\x1f\x8b") {
            let inner = read_within(MultiGzDecoder::new(&*bytes), limit).context(DAMAGED)?;
            bytes = inner.with_context(|| too_large(limit))?;
            continue;
        }
        let mut files = Collector {
            members: Members::new(),
            limit,
            room: limit,
        };
        match bytes.get(257..262) {
            Some(b"ustar") => files.add_tar(&bytes)?,
            _ if bytes.starts_with(b"PK") => files.add_zip(&bytes)?,
            _ => bail!(why_not_an_archive(&bytes)),
        }
        match take_only_file(&mut files.members) {
            Some(inner) => bytes = inner,
            None => return Ok(files.members),
        }
    }
    bail!("it is packed more than {MOST_LAYERS} times over")
}
