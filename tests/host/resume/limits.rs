// SPDX-License-Identifier: GPL-2.0

//! How long a hold may last, and how many messages holds may keep.

use ko2iblnd::base::time::Duration;
use ko2iblnd::proto::resume::{hold_limit, message_limit, Routes};

#[test]
fn a_hold_is_a_quarter_of_the_timeout_unless_set_and_never_longer_than_it() {
    for (parameter, timeout, millis) in [
        (-1, 50, 12_500),
        (-1, 16, 5_000),
        (-1, 3, 3_000),
        (i32::MIN, 100, 25_000),
        (0, 50, 0),
        (2, 50, 2_000),
        (i32::MAX, 50, 50_000),
    ] {
        let limit = hold_limit(parameter, Duration::secs(timeout));
        assert_eq!(limit, Duration::millis(millis), "{parameter}, {timeout}");
    }
}

/// LNet divides `credits` among the partitions, but gives each enough for eight peers.
#[test]
fn holds_may_keep_half_of_a_partitions_credits() {
    for (credits, peer_credits, partitions, limit) in [
        (256, 8, 1, 128),
        (256, 8, 2, 64),
        (256, 8, 16, 32),
        (256, 128, 4, 128),
        (256, 8, 0, 128),
        (-1, 8, 1, 0),
    ] {
        assert_eq!(message_limit(credits, peer_credits, partitions), limit);
    }
}

#[test]
fn a_second_interface_on_either_side_or_a_second_router_is_another_route() {
    for (local_interfaces, peer_interfaces, routers, has_another) in [
        (1, 1, None, false),
        (1, 1, Some(1), false),
        (0, 0, Some(0), false),
        (2, 1, None, true),
        (1, 2, None, true),
        (1, 1, Some(2), true),
    ] {
        let routes = Routes {
            local_interfaces,
            peer_interfaces,
            routers,
        };
        assert_eq!(routes.has_another(), has_another, "{routes:?}");
    }
}
