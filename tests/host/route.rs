// SPDX-License-Identifier: GPL-2.0

//! The choice between an immediate message and RDMA.

use crate::support::lnet_header;
use ko2iblnd::base::errno::Errno;
use ko2iblnd::proto::channel::Request::{self, Get, Immediate, Pull, Put};
use ko2iblnd::proto::negotiated::Negotiated;
use ko2iblnd::proto::outcome::{Failure, Health};
use ko2iblnd::proto::route::{DirectGet, Send};
use ko2iblnd::proto::wire::{Features, LnetHeader};

const ACK: u8 = 0;
const PUT: u8 = 1;
const GET: u8 = 2;
const REPLY: u8 = 3;

/// With a peer that has no eager messages.
fn route(kind: u8, len: u32, gpu: bool, routed: bool) -> Option<Request> {
    let negotiated = Negotiated {
        features: Features::SHORT_GET,
        ..Negotiated::PLAIN
    };
    route_on(&negotiated, kind, len, gpu, routed)
}

fn route_on(
    negotiated: &Negotiated,
    kind: u8,
    len: u32,
    gpu: bool,
    routed: bool,
) -> Option<Request> {
    let bytes = lnet_header(kind, 0);
    let header = LnetHeader(&bytes);
    Send {
        header,
        len,
        gpu,
        routed,
    }
    .route(negotiated, DirectGet::Never)
}

#[test]
fn the_threshold_is_3976_bytes() {
    for (kind, bulk) in [(PUT, Put), (REPLY, Put), (GET, Get)] {
        let routes = [0, 1, 3976, 3977, 1 << 20].map(|len| route(kind, len, false, false));
        assert_eq!(
            routes,
            [Immediate, Immediate, Immediate, bulk, bulk].map(Some)
        );
    }
    assert_eq!(route(ACK, 0, false, false), Some(Immediate));
}

#[test]
fn each_direction_has_its_own_eager_size_and_gpu_memory_is_neither_eager_nor_pulled() {
    let negotiated = Negotiated {
        features: Features::ALL,
        max_inbound: 20480,
        max_outbound: 36864,
    };
    for (kind, len, gpu, expected) in [
        (PUT, 36744, false, Immediate),
        (REPLY, 36745, false, Pull),
        (GET, 3976, false, Immediate),
        (GET, 3977, false, Get),
        (PUT, 8192, true, Put),
        (GET, 8192, true, Get),
    ] {
        assert_eq!(route_on(&negotiated, kind, len, gpu, false), Some(expected));
    }
}

#[test]
fn gpu_memory_goes_by_rdma_however_small() {
    for (kind, bulk) in [(PUT, Put), (REPLY, Put), (GET, Get)] {
        assert_eq!(route(kind, 1, true, false), Some(bulk));
        assert_eq!(route(kind, 0, true, false), Some(Immediate));
    }
}

#[test]
fn a_routed_get_is_immediate() {
    assert_eq!(route(GET, 1 << 20, true, true), Some(Immediate));
    assert_eq!(route(PUT, 1 << 20, false, true), Some(Put));
}

#[test]
fn nothing_over_1_mib_is_described_and_hello_is_not_sent() {
    assert_eq!(route(PUT, (1 << 20) + 1, false, false), None);
    assert_eq!(route(GET, (1 << 20) + 1, false, false), Some(Immediate));
    assert_eq!(route(4, 0, false, false), None);
}

#[test]
fn a_c_peer_gets_get_req_for_bulk_data_or_by_choice_and_never_for_a_ping() {
    for (parameter, direct) in [
        (0, &[][..]),
        (-1, &[8, 14, 33, 52]),
        (1, &[4, 8, 14, 33, 52, 60]),
    ] {
        for portal in [0, 4, 8, 14, 33, 52, 60] {
            let mut header = lnet_header(GET, 0);
            header[56] = portal;
            let send = Send {
                header: LnetHeader(&header),
                len: 8192,
                gpu: false,
                routed: false,
            };
            let expected = if direct.contains(&portal) {
                Get
            } else {
                Immediate
            };
            let route = send.route(&Negotiated::PLAIN, DirectGet::from_parameter(parameter));
            assert_eq!(route, Some(expected), "{parameter}, portal {portal}");
        }
    }
}

#[test]
fn a_failed_get_takes_a_reply_with_it_unless_that_would_cost_a_small_one_its_resend() {
    use Health::{NetworkTimeout, RemoteDropped};
    for (kind, portal, len, routed, health, expected) in [
        (GET, 8, 3977, false, RemoteDropped, true),
        (GET, 4, 3977, false, RemoteDropped, true),
        (GET, 8, 3976, false, RemoteDropped, false),
        (GET, 8, 3976, false, NetworkTimeout, true),
        (GET, 0, 3976, false, NetworkTimeout, false),
        (GET, 8, 3977, true, NetworkTimeout, false),
        (PUT, 8, 3977, false, NetworkTimeout, false),
    ] {
        let mut header = lnet_header(kind, 0);
        header[56] = portal;
        let send = Send {
            header: LnetHeader(&header),
            len,
            gpu: false,
            routed,
        };
        assert_eq!(
            send.fails_with_reply(Failure(Errno::EIO, health)),
            expected,
            "{send:?}"
        );
    }
}

#[test]
fn an_object_servers_bulk_goes_by_rdma_at_any_size_since_its_sink_may_be_a_gpu() {
    let eager = Negotiated {
        max_outbound: 36864,
        ..Negotiated::PLAIN
    };
    let route = |portal: u32, len, routed| {
        let mut bytes = lnet_header(PUT, 0);
        bytes[64..68].copy_from_slice(&portal.to_le_bytes());
        let (header, gpu) = (LnetHeader(&bytes), false);
        let send = Send {
            header,
            len,
            gpu,
            routed,
        };
        send.route(&eager, DirectGet::Never).unwrap()
    };
    for routed in [false, true] {
        assert_eq!(
            [0, 1, 32768].map(|len| route(8, len, routed)),
            [Immediate, Put, Put]
        );
        // Requests and replies.
        assert_eq!(
            [4, 6, 10, 12].map(|portal| route(portal, 32768, routed)),
            [Immediate; 4]
        );
    }
}
