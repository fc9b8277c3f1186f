// SPDX-License-Identifier: GPL-2.0

//! Which requests a listener takes on, and what it tells the others.

use crate::support::{encoded, A, B};
use ko2iblnd::proto::admit::{Admitted, NetLimits, Policy, Refused};
use ko2iblnd::proto::handshake::{Host, Offer, Refusal};
use ko2iblnd::proto::nid::{Endpoint, Incarnation, Nid};
use ko2iblnd::proto::wire::Features;
use ko2iblnd::proto::wire::Why;

const POLICY: Policy = Policy {
    require_privileged_port: true,
    max_connections: 3,
    max_handshakes: 2,
    max_peer_connections: 5,
    max_peer_handshakes: 4,
};
/// Just within the limits.
const READY: NetLimits = NetLimits {
    host: Host {
        local: A,
        max_depth: 8,
    },
    active: true,
    same_device: true,
    connections: 2,
    handshakes: 1,
};
/// On the same address, with net number 1.
const OTHER: NetLimits = NetLimits {
    host: Host {
        local: Endpoint {
            nid: Nid(A.nid.0 + (1 << 32)),
            ..A
        },
        max_depth: 8,
    },
    ..READY
};

/// Has B ask for A. A net is known by its index.
fn ask(policy: Policy, port: u16, nets: &[NetLimits]) -> Result<Admitted<usize>, Refused<usize>> {
    let request = encoded(&Offer::new(8).request(B, A.nid, Features::ALL, false));
    policy.admit(&request, port, &mut nets.iter().copied().enumerate())
}

#[test]
fn a_request_goes_to_the_net_that_it_names() {
    let admitted = ask(POLICY, 1023, &[OTHER, READY]).unwrap();
    assert_eq!((admitted.net, admitted.asked.peer()), (1, B.nid));
}

#[test]
fn an_unprivileged_port_is_refused_only_if_that_is_asked_for() {
    let refused = ask(POLICY, 1024, &[READY]).unwrap_err();
    assert_eq!(
        (refused.refusal, refused.peer),
        (Refusal::UnprivilegedPort(1024), Some(B.nid))
    );
    assert!(ask(
        Policy {
            require_privileged_port: false,
            ..POLICY
        },
        1024,
        &[READY]
    )
    .is_ok());
}

#[test]
fn an_unknown_nid_is_early_until_some_net_is_active() {
    let starting = NetLimits {
        active: false,
        ..OTHER
    };
    let wrong = Refusal::WrongNid {
        wanted: A.nid,
        actual: OTHER.host.local.nid,
    };
    for (nets, refusal) in [
        (&[][..], Refusal::Early(A.nid)),
        (&[starting], Refusal::Early(A.nid)),
        (&[starting, OTHER], wrong),
    ] {
        let refused = ask(POLICY, 1, nets).unwrap_err();
        assert_eq!((refused.refusal, refused.net), (refusal, None));
        assert_eq!(refused.reject().detail.unwrap().0, Incarnation::UNKNOWN);
    }
}

#[test]
fn a_net_that_cannot_take_a_request_says_so_with_its_own_terms() {
    for (net, refusal, why) in [
        (
            NetLimits {
                active: false,
                ..READY
            },
            Refusal::Early(A.nid),
            Why::EARLY,
        ),
        (
            NetLimits {
                same_device: false,
                ..READY
            },
            Refusal::WrongDevice,
            Why::NO_RESOURCES,
        ),
        (
            NetLimits {
                connections: 3,
                ..READY
            },
            Refusal::Limit("max_connections"),
            Why::NO_RESOURCES,
        ),
        (
            NetLimits {
                handshakes: 2,
                ..READY
            },
            Refusal::Limit("max_handshakes"),
            Why::NO_RESOURCES,
        ),
    ] {
        let refused = ask(POLICY, 1, &[net]).unwrap_err();
        let (stamp, params) = refused.reject().detail.unwrap();
        assert_eq!(
            (refused.refusal, refused.net, refused.reject().why),
            (refusal, Some(0), why)
        );
        assert_eq!((stamp, params.depth), (A.stamp, 8));
    }
}

#[test]
fn one_peer_has_limits_of_its_own_which_the_refusal_names() {
    assert_eq!(POLICY.admit_peer(4, 3), Ok(()));
    assert_eq!(
        POLICY.admit_peer(5, 0),
        Err(Refusal::Limit("max_peer_connections"))
    );
    assert_eq!(
        POLICY.admit_peer(4, 4),
        Err(Refusal::Limit("max_peer_handshakes"))
    );
}
