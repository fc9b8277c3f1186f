// SPDX-License-Identifier: GPL-2.0

//! What LNet, the log and the dialler are told when a connection ends.

use crate::support::{captured, A, B};
use ko2iblnd::base::errno::Errno;
use ko2iblnd::base::queues::Fault;
use ko2iblnd::base::time::Duration;
use ko2iblnd::proto::channel::{Loss, Role, Violation, Wait};
use ko2iblnd::proto::handshake::{Offer, Reaction, Refusal};
use ko2iblnd::proto::outcome::{Failure, Health};
use ko2iblnd::proto::phase::Phase;
use ko2iblnd::proto::reason::{Reason, CAUSES};
use ko2iblnd::proto::wire::Reject;

const NO_LISTENER: Reason = Reason::NoListener { port: 987 };

fn rejected() -> Reason {
    Reason::Rejected(Reject::decode(&captured("REJECT", 0)).unwrap())
}

fn silent(acknowledged: bool) -> Reason {
    let waited = Duration::secs(8);
    Reason::Silent {
        waited,
        acknowledged,
    }
}

fn timed_out(wait: Wait) -> Reason {
    Reason::TimedOut {
        role: Some(Role::PutSource),
        wait,
        waited: Duration::millis(50_250),
    }
}

#[test]
fn a_failed_attempt_gives_waiting_messages_a_status_that_names_the_side_at_fault() {
    use Health::*;
    for (reason, status, health) in [
        (Reason::AddrError(Errno::ETIMEDOUT), -113, NetworkTimeout),
        (Reason::RouteError(Errno::EINVAL), -113, NetworkTimeout),
        (
            Reason::HandshakeTimeout(Phase::ResolvingAddress),
            -113,
            NetworkTimeout,
        ),
        (NO_LISTENER, -113, RemoteDropped),
        (Reason::PeerClosed, -100, RemoteDropped),
        (rejected(), -111, RemoteDropped),
        (Reason::ForeignReject(28), -111, RemoteDropped),
        (Reason::Unreachable(Errno::ETIMEDOUT), -100, LocalDropped),
        (
            Reason::HandshakeTimeout(Phase::Connecting),
            -100,
            LocalDropped,
        ),
        (Reason::BadAccept(Refusal::Stale), -103, RemoteError),
        (Reason::Requested, -5, Ok),
    ] {
        let Failure(errno, blamed) = reason.failure();
        assert_eq!((errno.status(), blamed), (status, health), "{reason}");
    }
}

#[test]
fn only_a_fault_of_this_node_is_a_local_loss() {
    for (reason, loss) in [
        (Reason::DeviceGone, Loss::Local),
        (Reason::Local("post", Errno::ENOMEM), Loss::Local),
        (timed_out(Wait::Credit), Loss::Timeout),
        (Reason::Requested, Loss::Other),
        (Reason::PeerClosed, Loss::Other),
        (Reason::Completion(12), Loss::Other),
        (Reason::Protocol(Violation::Misaddressed), Loss::Other),
    ] {
        assert_eq!(reason.loss(), loss, "{reason}");
    }
}

#[test]
fn the_first_fault_stands_unless_it_is_a_flush() {
    let (retries, flush) = (Fault::Completion(12), Fault::FLUSHED);
    for faults in [[flush, retries, flush], [retries, flush, Fault::Overrun]] {
        let mut first = None;
        faults.iter().for_each(|fault| fault.note(&mut first));
        assert_eq!(first, Some(retries));
    }
}

#[test]
fn a_port_with_a_smaller_mtu_explains_a_flush_and_a_close_without_a_goodbye() {
    let mtu = |ours| Reason::Mtu {
        path: 4096,
        port: 1024,
        ours,
    };
    let (flushed, closed) = (Reason::Completion(5), Reason::PeerClosed);
    assert_eq!(flushed.given_mtus(4096, 1024, 0, false), mtu(true));
    assert_eq!(closed.given_mtus(4096, 4096, 1024, true), mtu(false));
    assert_eq!(flushed.given_mtus(1024, 1024, 4096, true), flushed);
    assert_eq!(flushed.given_mtus(4096, 0, 0, true), flushed);
    for reason in [
        closed,
        Reason::Requested,
        Reason::Goodbye(0),
        Reason::Completion(10),
    ] {
        assert_eq!(reason.given_mtus(4096, 1024, 1024, false), reason);
    }
}

#[test]
fn a_goodbye_names_the_peers_cause_and_never_repeats_its_bytes() {
    for (code, cause, trouble) in [
        (0, "requested", false),
        (11, "credit_timeout", true),
        (u32::MAX, "unknown", true),
    ] {
        let reason = Reason::Goodbye(code);
        assert_eq!(
            (reason.cause(), reason.peer_cause()),
            ("peer_closed", Some(cause))
        );
        assert_eq!((reason.is_error(), reason.is_trouble()), (false, trouble));
    }
}

#[test]
fn each_cause_has_its_reason_and_a_clean_close_is_no_error() {
    let clean = [
        (Reason::Requested, "requested"),
        (Reason::Shutdown, "shutdown"),
        (Reason::PeerClosed, "peer_closed"),
        (Reason::PeerRestarted, "peer_restarted"),
        (Reason::DeviceGone, "device_gone"),
    ];
    let errors = [
        (Reason::AddrError(Errno::ENODEV), "unresolved"),
        (Reason::Unreachable(Errno::ETIMEDOUT), "unreachable"),
        (NO_LISTENER, "no_listener"),
        (rejected(), "rejected"),
        (Reason::Refused(Refusal::Stale), "refused"),
        (
            Reason::HandshakeTimeout(Phase::Accepting),
            "handshake_timeout",
        ),
        (timed_out(Wait::Credit), "credit_timeout"),
        (timed_out(Wait::Completion), "send_timeout"),
        (timed_out(Wait::Answer), "answer_timeout"),
        (Reason::Protocol(Violation::Misaddressed), "protocol_error"),
        (Reason::Completion(12), "transport_error"),
        (Reason::Local("post", Errno::ENOMEM), "local_error"),
        (silent(false), "echo_timeout"),
        (silent(true), "peer_frozen"),
        (
            Reason::Mtu {
                path: 4096,
                port: 1024,
                ours: true,
            },
            "mtu_mismatch",
        ),
    ];
    // A goodbye carries these places, so they never change.
    let mut in_order: Vec<_> = clean
        .iter()
        .chain(&errors)
        .map(|(_, cause)| *cause)
        .collect();
    in_order.insert(18, "negotiation");
    assert_eq!(in_order, CAUSES);
    for (reasons, is_error) in [(&clean[..], false), (&errors[..], true)] {
        for (reason, cause) in reasons {
            assert_eq!((reason.cause(), reason.is_error()), (*cause, is_error));
        }
    }
}

#[test]
fn of_the_connection_managers_refusals_only_a_stale_connection_is_retried() {
    let offer = Offer::new(32);
    assert_eq!(
        Reason::StaleConnection.reaction(&offer),
        Reaction::Retry(offer)
    );
    assert_eq!(NO_LISTENER.reaction(&offer), Reaction::GiveUp);
    assert_eq!(Reason::ForeignReject(28).reaction(&offer), Reaction::GiveUp);
}

#[test]
fn common_mistakes_keep_the_phrases_that_sites_alert_on_and_have_a_remedy() {
    let (wanted, actual) = (A.nid, B.nid);
    let wrong_port = Reason::Refused(Refusal::WrongNid { wanted, actual });
    for (reason, phrases, remedy) in [
        (
            timed_out(Wait::Credit),
            ["Timed out tx", "50.250 s"],
            "router buffers",
        ),
        (
            timed_out(Wait::Completion),
            ["Timed out tx", "completion"],
            "MTU",
        ),
        (
            Reason::AddrError(Errno::ETIMEDOUT),
            ["ADDR ERROR -110", "ETIMEDOUT"],
            "link",
        ),
        (NO_LISTENER, ["rejected:", "987"], "service"),
        (rejected(), ["rejected:", "queue depth 8"], "peer_credits"),
        (
            wrong_port,
            ["192.0.2.1@o2ib", "192.0.2.2@o2ib"],
            "arp_ignore",
        ),
    ] {
        let line = reason.to_string();
        assert!(phrases.iter().all(|it| line.contains(it)), "{line}");
        assert!(reason.remedy().unwrap().contains(remedy), "{line}");
    }
}

#[test]
fn a_peers_status_is_passed_on_only_if_it_is_an_error_number() {
    let status = |value| Errno::check(value).map_err(Errno::status);
    assert_eq!([0, i32::MAX].map(status), [Ok(0), Ok(0x7fff_ffff)]);
    assert_eq!(
        [-1, -61, -4095].map(status),
        [Err(-1), Err(-61), Err(-4095)]
    );
    assert_eq!([-4096, i32::MIN].map(status), [Err(-71), Err(-71)]);
}
