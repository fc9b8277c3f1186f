// SPDX-License-Identifier: GPL-2.0

//! What is known of adapters' drivers.

use ko2iblnd::base::adapter::{mtu_bytes, AdapterDriver::*};
use ko2iblnd::proto::reason::Reason;

#[test]
fn only_known_drivers_share_by_default_and_qedr_never_does() {
    let drivers = [Mlx4, Mlx5, Hfi1, SoftRoce, Irdma, Bnxt, Other, Qedr];
    let sharing = |use_srq| drivers.map(|driver| u8::from(driver.shares_receives(use_srq)));
    assert_eq!(sharing(-1), [1, 1, 1, 1, 0, 0, 0, 0]);
    assert_eq!(sharing(0), [0; 8]);
    assert_eq!(sharing(1), [1, 1, 1, 1, 1, 1, 1, 0]);
}

#[test]
fn a_dead_peer_on_omni_path_is_no_mtu_mismatch() {
    let bytes = [0, 1, 2, 3, 4, 5, 6, 7, 255].map(mtu_bytes);
    assert_eq!(bytes, [0, 256, 512, 1024, 2048, 4096, 0, 0, 0]);
    let dead = Reason::Completion(12);
    for code in [6, 7] {
        assert_eq!(dead.given_mtus(mtu_bytes(code), 4096, 4096, true), dead);
    }
}
