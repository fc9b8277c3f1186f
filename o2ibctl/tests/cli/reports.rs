// SPDX-License-Identifier: GPL-2.0

//! Saving a report, and reading it again after it has been copied, repacked or tampered with.

use crate::naming;
use crate::site::{Site, DEBUGFS};
use flate2::{write::GzEncoder, Compression};
use o2ibctl::archive::unpack;
use std::fs;
use std::io::{Cursor, Read, Write};
use std::os::unix::fs::symlink;
use tar::EntryType;
use zip::write::SimpleFileOptions;

type Files = Vec<(String, Vec<u8>)>;

const HISTORY: &str = "history:\n- {time: 1798761570.5, count: 1, peer: 10.1.0.2@o2ib, \
    local: 10.0.0.1@o2ib, stage: connecting, cause: unreachable, reason: no answer}\n";

fn answers(site: &Site, root: &str) -> Vec<(i32, String, String)> {
    let lines = ["status", "peers --json", "why oss02 10.1.0.20", "doctor"];
    let ran = lines.map(|line| site.run(&format!("{line} --root {root}")));
    ran.map(|it| (it.status, it.out, it.err)).into()
}

/// A node with its report in `r.tar.gz`, and the report's files.
fn reported() -> (Site, Files) {
    let site = naming::site();
    site.put("time", "2027-01-01T00:00:00.5Z\n");
    site.put(&format!("{DEBUGFS}/history"), HISTORY);
    assert_eq!(site.run("report -o r.tar.gz").out, "wrote r.tar.gz\n");
    let members = unpack(fs::File::open(site.path("r.tar.gz")).unwrap(), u64::MAX).unwrap();
    let files = members.into_iter().map(|(name, it)| (name, it.bytes));
    (site, files.collect())
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut packer = GzEncoder::new(Vec::new(), Compression::fast());
    packer.write_all(bytes).unwrap();
    packer.finish().unwrap()
}

/// The last entry is of the type `last`.
fn tar(files: &Files, last: EntryType) -> Vec<u8> {
    let mut archive = tar::Builder::new(Vec::new());
    for (index, (name, bytes)) in files.iter().enumerate() {
        let mut header = tar::Header::new_gnu();
        // `set_path` would refuse a hostile one.
        header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
        header.set_size(bytes.len() as u64);
        if index + 1 == files.len() {
            header.set_entry_type(last);
        }
        header.set_cksum();
        archive.append(&header, &bytes[..]).unwrap();
    }
    archive.into_inner().unwrap()
}

fn zip(files: &Files) -> Vec<u8> {
    let mut archive = zip::ZipWriter::new(Cursor::new(Vec::new()));
    for (name, bytes) in files {
        archive
            .start_file(name, SimpleFileOptions::default())
            .unwrap();
        archive.write_all(bytes).unwrap();
    }
    archive.finish().unwrap().into_inner()
}

fn renamed(files: &Files, rename: impl Fn(&str) -> String) -> Files {
    Vec::from_iter(files.iter().map(|(name, it)| (rename(name), it.clone())))
}

fn utf16(text: &str) -> Vec<u8> {
    let text = format!("\u{feff}{text}");
    text.encode_utf16().flat_map(u16::to_le_bytes).collect()
}

#[test]
fn the_archive_gives_the_answers_of_the_node() {
    let (site, files) = reported();
    let expected = answers(&site, ".");
    assert_eq!(answers(&site, "r.tar.gz"), expected);
    assert!(expected[2].1.contains("30s ago") && expected[2].1.contains("primary NID"));
    let hosts = files.iter().find(|it| it.0 == "o2ibctl-report/peer-hosts");
    let hosts = String::from_utf8_lossy(&hosts.unwrap().1);
    assert!(hosts.contains("oss03") && !hosts.contains("gone"));
}

#[test]
fn the_default_name_has_the_host_and_the_time() {
    let (site, _) = reported();
    site.put("proc/sys/kernel/hostname", "oss/1.example\n");
    site.put("o2ibctl-report/time", "an earlier report, unpacked");
    let name = "o2ibctl-report-oss_1.example-20270101T000000Z";
    assert_eq!(site.run("report").out, format!("wrote {name}.tar.gz\n"));
    let file = fs::File::open(site.path(&format!("{name}.tar.gz"))).unwrap();
    let members = unpack(file, u64::MAX).unwrap();
    assert!(members.contains_key(&format!("{name}/time")));
}

#[test]
fn a_repacked_report_reads_the_same() {
    let (site, files) = reported();
    let (expected, original) = (
        answers(&site, "."),
        fs::read(site.path("r.tar.gz")).unwrap(),
    );
    let mut gunzipped = Vec::new();
    (flate2::read::GzDecoder::new(&*original).read_to_end(&mut gunzipped)).unwrap();
    let by_finder = vec![
        ("r.tar.gz".into(), original.clone()),
        ("__MACOSX/._r.tar.gz".into(), vec![0]),
    ];
    let wrapped = renamed(&files, |it| format!("./ticket 7/{it}"));
    for (name, bytes) in [
        ("gunzipped", gunzipped),
        ("gzipped-twice", gzip(&original)),
        ("wrapped", gzip(&tar(&wrapped, EntryType::Regular))),
        ("zipped", zip(&files)),
        (
            "bare",
            zip(&renamed(&files, |it| it.replace("o2ibctl-report/", ""))),
        ),
        (
            "backslashes",
            zip(&renamed(&files, |it| it.replace('/', "\\"))),
        ),
        ("finder", zip(&by_finder)),
    ] {
        fs::write(site.path(name), bytes).unwrap();
        assert_eq!(answers(&site, name), expected, "{name}");
    }
}

#[test]
fn files_that_an_editor_has_saved_read_the_same() {
    let (site, files) = reported();
    let expected = answers(&site, ".");
    let editors: [fn(&str) -> Vec<u8>; 4] = [
        |text| text.replace('\n', "\r\n").into(),
        |text| format!("\u{feff}{text}").into(),
        |text| utf16(&text.replace('\n', "\r\n")),
        |text| text.trim_end_matches('\n').into(),
    ];
    for (index, editor) in editors.into_iter().enumerate() {
        let elsewhere = Site::empty();
        for (name, bytes) in &files {
            let name = format!("ticket/{name}");
            elsewhere.put(&name, "");
            fs::write(
                elsewhere.path(&name),
                editor(&String::from_utf8_lossy(bytes)),
            )
            .unwrap();
        }
        assert_eq!(answers(&elsewhere, "."), expected, "editor {index}");
    }
}

#[test]
fn what_is_no_sound_report_is_refused_with_the_cause() {
    let (site, files) = reported();
    let original = fs::read(site.path("r.tar.gz")).unwrap();
    let with = |name: &str| [&files[..], &[(name.into(), Vec::new())]].concat();
    let plain = tar(&files, EntryType::Regular);
    let two = ["a", "b"].map(|top| renamed(&files, |it| format!("{top}/{it}")));
    let mut flipped = original.clone();
    flipped[original.len() - 6] ^= 1;
    for (bytes, phrase) in [
        (Vec::new(), "it is empty"),
        (b"nid\tlocal\n".to_vec(), "give the whole report"),
        (b"\xfd7zXZ\0".to_vec(), "packed with xz"),
        (original[..original.len() / 2].to_vec(), "cut short"),
        (plain[..plain.len() - 1024].to_vec(), "cut short"),
        (zip(&files)[..2000].to_vec(), "cut short"),
        (flipped, "damaged"),
        (utf16(&String::from_utf8_lossy(&original)), "saved as text"),
        (gzip(&gzip(&gzip(&gzip(&original)))), "times over"),
        (zip(&two.concat()), "several reports"),
        (
            zip(&renamed(&files, |it| format!("{it}.txt"))),
            "no unpacked report",
        ),
        (tar(&with("../x"), EntryType::Regular), "leads out"),
        (tar(&with("/x"), EntryType::Regular), "leads out"),
        (zip(&with("a\\..\\..\\x")), "leads out"),
        (tar(&with("x"), EntryType::Symlink), "is a link"),
        (tar(&with("x"), EntryType::Link), "is a link"),
        (tar(&with("x"), EntryType::Fifo), "special file"),
    ] {
        fs::write(site.path("bad"), bytes).unwrap();
        let ran = site.run("status --root bad");
        assert_eq!((ran.status, &*ran.out), (3, ""), "{phrase}");
        assert!(ran.err.contains("cannot open the report bad: "));
        assert!(ran.err.contains(phrase), "{phrase}: {}", ran.err);
    }
    assert!(site
        .run("status --root absent")
        .err
        .contains("No such file"));
}

#[test]
fn an_archive_that_swells_is_refused() {
    let big = Vec::from_iter(["a", "b", "c"].map(|name| (name.into(), vec![0; 400_000])));
    for bomb in [gzip(&tar(&big, EntryType::Regular)), zip(&big)] {
        assert_eq!(unpack(&*bomb, 2 << 20).unwrap().len(), 3);
        let error = unpack(&*bomb, 1 << 20).err().unwrap();
        assert_eq!(error.to_string(), "it holds more than 1 MiB");
    }
    assert!(unpack(std::io::repeat(0), 1 << 20).is_err());
}

#[test]
fn an_unpacked_report_cannot_lead_to_other_files() {
    let (site, other) = (Site::new(1, &[]), Site::new(1, &[]));
    let version = format!("{DEBUGFS}/version");
    fs::remove_file(site.path(&version)).unwrap();
    symlink(other.path(&version), site.path(&version)).unwrap();
    assert!(site.run("status").err.contains("a link out of the report"));
}

#[test]
fn a_file_that_was_edited_or_lost_is_named() {
    let (elsewhere, (_site, files)) = (Site::empty(), reported());
    for (name, bytes) in &files {
        elsewhere.put(name, &String::from_utf8_lossy(bytes));
    }
    elsewhere.put(&format!("o2ibctl-report/{DEBUGFS}/peer_table"), "");
    let err = elsewhere.run("status").err;
    assert!(err.ends_with("peer_table was changed or removed after the report was saved\n"));
    fs::remove_file(elsewhere.path("o2ibctl-report/peer-hosts")).unwrap();
    elsewhere.put("o2ibctl-report/commands/lnetctl-peer", "peer: [");
    let err = elsewhere.run("peers").err;
    assert!(err.contains("as were 2 other files") && err.contains("primary NIDs are not known"));
}
