// SPDX-License-Identifier: GPL-2.0

//! What counts as an error in the kernel's log and in the output of `lst`.

use o2ibctl::hardware::kernel_log::{no_warnings, KernelLog};
use o2ibctl::hardware::lst::no_errors;

#[test]
fn only_a_new_warning_fails() {
    let old = "[1.0] WARNING: CPU: 0\n";
    let judge = |new: &str| no_warnings(&KernelLog::new(old).added_in(&format!("{old}{new}")));
    assert!(judge("[2.0] LNet: Added LNI\n[2.1] DEBUG: x").is_ok());
    for line in [
        "[2.0] WARNING: CPU: 0",
        "[2.0] BUG: soft lockup",
        "[2.0] DMAR: [DMA Read] Request device [3b:00.0] fault addr 0",
        "[2.0] mlx5_core: AMD-Vi: Event logged [IO_PAGE_FAULT]",
        "[2.0] INFO: task rmmod:9 blocked for more than 120 seconds.",
    ] {
        assert_eq!(judge(line).unwrap_err().to_string(), line);
    }
}

#[test]
fn both_groups_must_be_without_errors() {
    let client = "client:\nTotal 0 error nodes in client\n";
    let judge = |server: &str| no_errors(&format!("{client}{server}"));
    assert!(judge("server:\nTotal 0 error nodes in server").is_ok());
    assert!(judge("").is_err());
    let failed = judge("server:\n[Session 2 brw errors]\nTotal 1 error nodes in server");
    assert!(failed.unwrap_err().to_string().contains("2 brw errors"));
}
