// SPDX-License-Identifier: GPL-2.0

//! Queue sizes against adapters' limits, and thread counts.

use crate::support::{MLX5, MODULE, RXE, UNSET};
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
        let limits = [(limit, u32::MAX), (u32::MAX, limit)];
        for ((max_wr, max_cqe), software) in
            limits.into_iter().flat_map(|it| [(it, false), (it, true)])
        {
            let adapter = AdapterLimits {
                max_wr,
                max_cqe,
                max_sge: 3,
                software,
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

/// The C driver posts up to `concurrent_sends` transfers, of a MiB each. On hardware each of ours
/// takes an invalidation, a registration, a write and a DONE, and the last DONE holds back no data.
#[test]
fn hardware_keeps_as_many_bytes_in_flight_as_the_c_driver() {
    for depth in 8..=255u16 {
        for concurrent_sends in [0, u32::from(depth) / 2] {
            let tunables = Tunables {
                peer_credits: depth.into(),
                concurrent_sends,
                ..UNSET
            };
            let tunables = tunables.resolve(&MODULE).unwrap();
            let queues = sizing::queues(depth, &tunables, 2, &MLX5);
            let sends = sizing::limits(depth, &tunables).sends;
            let mibs = ((queues.send + 1) / 4).min(sends.into());
            assert!(
                mibs >= tunables.concurrent_sends,
                "{queues:?} at depth {depth}"
            );
        }
    }
}

/// Soft-RoCE sends at most 128 packets, of up to 4 KiB, beyond the last that was acknowledged.
#[test]
fn a_software_adapter_can_fill_its_window_from_scattered_pages() {
    for depth in 3..=255 {
        let queues = sizing::queues(depth, &with_credits(255), 2, &RXE);
        assert!(queues.send * queues.width > 128, "{queues:?}");
    }
}

#[test]
fn hardware_gets_four_narrow_slots_a_credit_and_software_two_wide_ones() {
    let shapes = |adapter| {
        [8, 16, 32, 128, 255].map(|depth| {
            let queues = sizing::queues(depth, &with_credits(depth.into()), 2, adapter);
            (queues.send, queues.width)
        })
    };
    assert_eq!(shapes(&MLX5), [63, 63, 127, 511, 1023].map(|it| (it, 4)));
    assert_eq!(shapes(&RXE), [31, 31, 63, 255, 511].map(|it| (it, 16)));
}

#[test]
fn a_shared_receive_queue_covers_one_peers_credits_and_on_iwarp_its_whole_promise() {
    for depth in 3..=255 {
        assert!(sizing::shared_receives(depth, 0, false) >= depth.into());
        assert!(sizing::shared_receives(depth, 0, true) >= 2 * u32::from(depth) + 2);
    }
    assert_eq!(
        [false, true].map(|iwarp| sizing::shared_receives(32, 1000, iwarp)),
        [32, 1132]
    );
}

#[test]
fn a_completion_queue_serves_16_queue_pairs_and_fits_the_adapter() {
    let needs = [(63, 0), (511, 15), (511, 16), (1023, 4096), (u32::MAX, 1)];
    let sizes = needs.map(|(own, shared)| sizing::completions(own, shared, &MLX5));
    assert_eq!(sizes, [8191, 8191, 16383, 32767, MLX5.max_cqe]);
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
