// SPDX-License-Identifier: GPL-2.0

//! Queue sizes against adapters' limits, and thread counts.

use crate::support::{MODULE, RXE, UNSET};
use ko2iblnd::base::queues::AdapterLimits;
use ko2iblnd::proto::sizing;
use ko2iblnd::proto::tunables::Tunables;

fn with_credits(peer_credits: i32) -> Tunables {
    Tunables {
        peer_credits,
        ..UNSET
    }
    .resolve(&MODULE)
    .unwrap()
}

#[test]
fn depths_128_and_255_fit_soft_roce() {
    for (depth, receives) in [(8, 26), (128, 266), (255, 520)] {
        let tunables = with_credits(depth.into());
        assert_eq!(sizing::max_depth(&tunables, &RXE), depth);
        let queues = sizing::queues(depth, &tunables, 2, &RXE);
        assert_eq!(queues.recv, receives);
        assert!((queues.send + receives..=32767).contains(&queues.completions()));
    }
}

#[test]
fn a_small_adapter_gets_the_greatest_depth_that_fits() {
    let tunables = with_credits(255);
    for limit in (128..2000).step_by(37) {
        for (max_wr, max_cqe) in [(limit, u32::MAX), (u32::MAX, limit)] {
            let adapter = AdapterLimits {
                max_wr,
                max_cqe,
                max_sge: 3,
            };
            let fits = |depth| {
                let queues = sizing::queues(depth, &tunables, 2, &adapter);
                queues.send.max(queues.recv) <= max_wr && queues.completions() <= max_cqe
            };
            let depth = sizing::max_depth(&tunables, &adapter);
            assert!(
                fits(depth) && (depth == 255 || !fits(depth + 1)),
                "{adapter:?}"
            );
        }
    }
}

#[test]
fn a_depth_below_3_is_never_offered() {
    let tunables = Tunables {
        credits: 1,
        ..UNSET
    }
    .resolve(&MODULE)
    .unwrap();
    assert_eq!(sizing::max_depth(&tunables, &RXE), 3);
}

#[test]
fn the_mark_is_scaled_when_the_depth_is_negotiated_down() {
    for (peer_credits, depth, mark) in [(8, 8, 4), (128, 8, 4), (128, 31, 15), (255, 255, 127)] {
        assert_eq!(
            sizing::limits(depth, &with_credits(peer_credits)).mark,
            mark
        );
    }
}

#[test]
fn a_channel_takes_all_that_lnet_may_send_whatever_the_depth() {
    assert_eq!(sizing::limits(8, &with_credits(128)).requests, 128);
}

#[test]
fn gather_width_has_room_for_a_payload_and_fits_the_adapter() {
    for wrq_sge in [0, 1, 2, 30, u32::MAX] {
        let width = sizing::queues(8, &with_credits(8), wrq_sge, &RXE).width;
        assert!((wrq_sge.clamp(2, 32)..=32).contains(&width));
    }
}

#[test]
fn a_shared_receive_queue_covers_one_peers_whole_promise() {
    assert!(
        (3..=255).all(|depth| sizing::shared_receives(depth, 0, false) >= 2 * u32::from(depth) + 2)
    );
    assert_eq!(
        [false, true].map(|iwarp| sizing::shared_receives(32, 1000, iwarp)),
        [66, 1132]
    );
}

#[test]
fn completion_queues_double_up_to_a_limit_and_fit_the_adapter() {
    let sizes =
        [0, 4095, 8190, 16381, 1 << 20].map(|existing| sizing::completions(2174, existing, &RXE));
    assert_eq!(sizes, [4095, 4095, 8191, 16383, 16383]);
    let small = AdapterLimits {
        max_cqe: 3000,
        ..RXE
    };
    assert_eq!(sizing::completions(2174, 9000, &small), 3000);
}

#[test]
fn a_message_takes_no_more_pages_than_a_request_has_entries() {
    let cases = [
        (0, 27),
        (4096, 27),
        (4097, 27),
        (u32::MAX, 27),
        (36864, 6),
        (36864, 0),
    ];
    assert_eq!(
        cases.map(|(size, entries)| sizing::pages(size, entries)),
        [1, 1, 2, 9, 6, 1]
    );
}

#[test]
fn schedulers_are_half_the_cpus_from_2_to_4_and_one_more_a_device() {
    let cpus = [0, 1, 2, 4, 6, 8, 32];
    let threads = |nscheds, devices| cpus.map(|cpus| sizing::schedulers(nscheds, cpus, devices));
    assert_eq!(threads(0, 1), [0, 1, 2, 2, 3, 4, 4]);
    assert_eq!(threads(0, 3), [0, 1, 2, 2, 3, 4, 6]);
    assert_eq!(threads(7, 3), [0, 1, 2, 4, 6, 7, 7]);
    assert_eq!(threads(-1, 1), threads(0, 1));
}
