// SPDX-License-Identifier: GPL-2.0

//! What `-o` does with each kind of file.

use crate::site::Site;
use std::fs;
use std::os::unix::fs::{symlink, FileTypeExt, MetadataExt};
use std::process::Command;

#[test]
fn a_regular_file_is_replaced_and_not_rewritten() {
    let site = Site::new(1, &[]);
    for command in ["metrics", "report"] {
        site.put(command, "old");
        let reader = fs::File::open(site.path(command)).unwrap();
        assert_eq!(site.run(&format!("{command} -o {command}")).status, 0);
        assert_eq!(std::io::read_to_string(reader).unwrap(), "old");
        assert!(fs::read(site.path(command)).unwrap().len() > 100);
    }
    assert_eq!(fs::metadata(site.path("report")).unwrap().mode() & 0o77, 0);
}

#[test]
fn a_link_is_written_through() {
    for command in ["metrics", "report"] {
        let site = Site::new(1, &[]);
        site.put("file", &"old".repeat(10_000));
        for target in ["file", "absent"] {
            let link = format!("to-{target}");
            symlink(target, site.path(&link)).unwrap();
            assert_eq!(site.run(&format!("{command} -o {link}")).status, 0);
            assert!(site.path(&link).is_symlink());
            assert!((100..30_000).contains(&fs::read(site.path(target)).unwrap().len()));
        }
    }
}

#[test]
fn a_fifo_is_written_through() {
    let site = Site::new(1, &[]);
    let fifo = site.path("fifo");
    assert!(Command::new("mkfifo")
        .arg(&fifo)
        .status()
        .unwrap()
        .success());
    let reader = std::thread::spawn(move || fs::read_to_string(fifo).unwrap());
    assert_eq!(site.run("metrics -o fifo").status, 0);
    let kind = fs::metadata(site.path("fifo")).unwrap().file_type();
    assert!(kind.is_fifo());
    assert!(reader.join().unwrap().contains("ko2iblnd_loaded 1\n"));
}

#[test]
fn standard_output_gets_the_file_and_nothing_else() {
    let site = Site::new(1, &[]);
    symlink("/proc/self/fd/1", site.path("stdout")).unwrap();
    for name in ["-", "stdout"] {
        let out = site.run(&format!("metrics --json -o {name}")).out;
        assert!(out.starts_with("ko2iblnd_up 1\n") && !out.contains("\"metrics\""));
    }
    assert!(site.path("stdout").is_symlink() && !site.path("-").exists());
}

#[test]
fn what_cannot_be_written_is_named() {
    let site = Site::new(1, &[]);
    for (name, why) in [("sys", "it is a directory"), ("absent/x", "not found")] {
        let ran = site.run(&format!("report -o {name}"));
        assert_eq!(ran.status, 3);
        assert!(ran.err.contains(&format!("cannot write {name}: ")) && ran.err.contains(why));
    }
}
