// SPDX-License-Identifier: GPL-2.0

//! The file for node_exporter: when writing it is a success, and what it says of a node's role.

use crate::site::{Site, DEBUGFS};
use std::fs;

const NIS: &str = "nid                      status alive refs peer  rtr   max    tx   min\n\
    0@lo                         up     0    2    0    0     0     0     0\n\
    10.0.0.1@o2ib                up    -1    1    8    0   128   128   120\n\
    10.0.0.1@o2ib                up    -1    0    8    0   128   128   128\n\
    10.9.0.1@tcp                 up    -1    1    8    0   256   256   256\n\
    10.2.0.1@o2ib2               up    -1    1    8    0   256   256   256\n";
const BUFFERS: &str = "pages count credits     min\n";

fn without_a_driver() -> Site {
    let site = Site::new(0, &[]);
    fs::remove_dir_all(site.path("sys")).unwrap();
    site
}

fn on_the_c_driver() -> Site {
    let site = without_a_driver();
    site.put("sys/module/ko2iblnd/parameters/peer_credits", "8");
    site
}

/// The samples that the timer's command writes, which must succeed without a word.
fn written(site: &Site) -> Vec<String> {
    let ran = site.run("metrics --output m.prom");
    assert_eq!((ran.status, &*ran.out, &*ran.err), (0, "", ""));
    let text = fs::read_to_string(site.path("m.prom")).unwrap();
    let samples = text.lines().filter(|line| !line.starts_with('#'));
    samples.map(String::from).collect()
}

fn server_info(site: &Site) -> Vec<String> {
    let labels = |line: &String| Some(line.strip_prefix("ko2iblnd_server_info")?.to_owned());
    written(site).iter().filter_map(labels).collect()
}

fn both_nids(role: &str) -> [String; 2] {
    ["10.0.0.1@o2ib", "10.2.0.1@o2ib2"].map(|nid| format!("{{nid=\"{nid}\",role=\"{role}\"}} 1"))
}

#[test]
fn a_node_without_this_driver_writes_that_and_succeeds() {
    for site in [without_a_driver(), on_the_c_driver()] {
        let samples = written(&site);
        assert_eq!((samples.len(), &*samples[0]), (2, "ko2iblnd_loaded 0"));
    }
}

#[test]
fn a_loaded_driver_that_cannot_be_read_is_an_error_and_leaves_the_file() {
    for name in ["peer_table", "interfaces", "metrics"] {
        let site = Site::new(1, &[]);
        assert!(written(&site).contains(&"ko2iblnd_loaded 1".into()));
        let before = fs::read(site.path("m.prom")).unwrap();
        fs::remove_file(site.path(&format!("{DEBUGFS}/{name}"))).unwrap();
        let ran = site.run("metrics --output m.prom");
        assert_eq!((ran.status, ran.err.lines().count()), (3, 1), "{name}");
        assert_eq!(fs::read(site.path("m.prom")).unwrap(), before);
    }
}

#[test]
fn a_missing_directory_is_an_error_with_either_driver() {
    for site in [Site::new(1, &[]), on_the_c_driver()] {
        let ran = site.run("metrics --output absent/m.prom");
        assert_eq!(ran.status, 3);
        assert!(ran.err.contains("absent/m.prom: no such directory"));
        assert!(ran.err.contains("O2IBCTL_METRICS") && !site.path("absent").exists());
    }
}

#[test]
fn a_node_with_a_target_is_a_server_with_either_driver() {
    for target in ["mgs/MGS", "mdt/fs-MDT0000", "obdfilter/fs-OST0003"] {
        for site in [Site::new(1, &[]), on_the_c_driver()] {
            site.put("sys/kernel/debug/lnet/nis", NIS);
            site.put("sys/fs/lustre/llite/fs-ffff/uuid", "a client's mount");
            site.put("sys/fs/lustre/mdt/a_setting", "1");
            assert!(server_info(&site).is_empty());
            site.put(&format!("sys/fs/lustre/{target}/uuid"), "a target");
            assert_eq!(server_info(&site), both_nids("server"));
        }
    }
}

#[test]
fn a_node_is_a_router_while_it_has_router_buffers() {
    let site = Site::new(1, &[]);
    site.put("sys/kernel/debug/lnet/nis", NIS);
    let with = |rows: &str| {
        site.put("sys/kernel/debug/lnet/buffers", &format!("{BUFFERS}{rows}"));
        server_info(&site)
    };
    assert!(with("").is_empty());
    assert_eq!(with("    0   512     512     511\n"), both_nids("router"));
    assert!(with("    0     0       0       0\n  256     0       0       0\n").is_empty());
}
