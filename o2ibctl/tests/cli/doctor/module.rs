// SPDX-License-Identifier: GPL-2.0

//! The installed module, and why it is not the one that runs.

use super::lnet::beside_c;
use super::ports::add_port;
use super::{finds, finds_among, finds_nothing};
use crate::site::{Site, DRIVER};
use std::fs;

const MODINFO: &str = "commands/modinfo-ko2iblnd";
const C_DRIVER: &str = "filename: /lib/modules/6.1/extra/ko2iblnd.ko\nvermagic: 6.1 SMP\n";

#[test]
fn a_fallback_at_the_next_load_is_a_notice() {
    for (from, to, phrase) in [
        ("implementation: rust", "", "next load takes the C driver"),
        ("srcversion: 11", "srcversion: 12", "of Lustre (2.17.0)"),
        ("vermagic: 6.1", "vermagic: 6.2", "is for 6.2"),
        ("abc", "def", "commit abc runs, but def is installed"),
    ] {
        let site = Site::new(1, &[]);
        site.put(MODINFO, &DRIVER.replace(from, to));
        finds(&site, 0, phrase);
    }
}

#[test]
fn an_updated_kernel_may_use_the_module_of_an_earlier_one() {
    let earlier = DRIVER.replace("6.1 SMP", "6.0 SMP modversions");
    let site = Site::new(1, &[]);
    site.put(MODINFO, &earlier);
    finds_nothing(&site);

    // Only the loader knows of that module, so `modinfo ko2iblnd` describes Lustre's.
    site.put(MODINFO, C_DRIVER);
    site.put("commands/modinfo-packaged-6.0", &earlier);
    site.put("commands/modinfo-packaged-7", &earlier.replace("abc", "d"));
    finds_nothing(&site);
    site.put("commands/modinfo-lnet", "srcversion: 12\n");
    finds(&site, 0, "another build of Lustre");
}

#[test]
fn beside_the_c_driver_it_says_why_ours_is_not_loaded() {
    let refused = "[ 3.1] ko2iblnd-rust: using Lustre's C driver: an earlier attempt\n\
        [ 9.1] ko2iblnd: `x' invalid for parameter `use_srq'\n[ 9.2] eth0: link up\n\
        [ 9.3] ko2iblnd-rust: using Lustre's C driver: it did not load (Invalid argument)\n";
    let mended = format!("{refused}[ 20.0] ko2iblnd: version 0.2.0 in Rust, commit abc\n");
    let both = "logged: `x' invalid for parameter `use_srq'; using Lustre's C driver: it did not";
    let lockdown = "sys/kernel/security/lockdown";
    for (file, text, phrase) in [
        (MODINFO, DRIVER, "o2ibctl switch rust"),
        (MODINFO, C_DRIVER, "the Rust driver is not installed"),
        ("commands/modinfo-lnet", "srcversion: 12", "build of Lustre"),
        ("proc/sys/kernel/osrelease", "6.2\n", "is for 6.1"),
        ("sys/module/ib_core/taint", "OE\n", "another RDMA stack"),
        (lockdown, "none [integrity]\n", "lacks the signature"),
        (lockdown, "[none] integrity\n", "o2ibctl switch rust"),
        ("commands/dmesg", refused, both),
        ("commands/dmesg", &mended, "o2ibctl switch rust"),
    ] {
        let site = beside_c();
        site.put(MODINFO, &format!("{DRIVER}rdma_stack: kernel\n"));
        site.put(file, text);
        finds(&site, 0, "Lustre's C driver is loaded; ");
        finds(&site, 0, phrase);
    }
}

#[test]
fn without_a_driver_the_ports_are_still_checked() {
    let site = Site::new(0, &[]);
    fs::remove_dir_all(site.path("sys")).unwrap();
    let log = "[ 5.0] ko2iblnd: disagrees about version of symbol lnet_parse\n";
    site.put("commands/dmesg", log);
    finds_among(
        &site,
        2,
        2,
        "no ko2iblnd is loaded; the last load logged: disagrees",
    );
    finds_among(&site, 2, 2, "no RDMA device");

    let port = add_port(&site, 0, "InfiniBand", "100 Gb/sec (4X EDR)");
    site.put(&format!("{port}/state"), "2: INIT\n");
    finds_among(&site, 2, 2, "mlx5_0 port 1 is INIT");

    site.put(&format!("{port}/state"), "4: ACTIVE\n");
    site.put(&format!("{port}/counters/symbol_error"), "9\n");
    let link = r#"[{"ifname": "ib0", "addr_info": [{"local": "10.0.0.1", "prefixlen": 16}]}]"#;
    site.put("commands/ip-address", link);
    finds_among(&site, 2, 2, "has counted symbol_error");
}
