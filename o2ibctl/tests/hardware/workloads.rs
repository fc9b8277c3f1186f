// SPDX-License-Identifier: GPL-2.0

//! What `lnet_selftest` is asked to do.

use o2ibctl::hardware::interop::unaligned;
use o2ibctl::hardware::workload::Kind;

#[test]
fn no_unaligned_buffer_meets_an_assertion_of_lnet_selftest() {
    for it in unaligned(Kind::Read) {
        assert!(
            it.offset > 0 && it.offset % 8 == 0 && it.size % 8 == 0,
            "{it}"
        );
        for page in [4 << 10, 16 << 10, 64 << 10] {
            let pages = (it.offset + it.size).div_ceil(page);
            assert_eq!(pages, it.size.div_ceil(page), "{it}");
        }
    }
}
