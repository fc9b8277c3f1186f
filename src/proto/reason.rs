// SPDX-License-Identifier: GPL-2.0

//! Why a connection or an attempt ended, and what that means for LNet, the log and the next
//! attempt.

use super::channel::{Loss, Role, Unresumable, Violation, Wait};
use super::handshake::{Offer, Reaction, Refusal};
use super::invariant::Invariant;
use super::outcome::{Failure, Health};
use super::phase::Phase;
use super::wire::{Malformed, Reject, Why};
use crate::base::errno::Errno;
use crate::base::queues::Fault;
use crate::base::time::Duration;
use core::fmt;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reason {
    /// `lctl disconnect` or `del_peer`.
    Requested,
    Shutdown,
    PeerClosed,
    /// The peer sent a GOODBYE with this index into [`CAUSES`].
    Goodbye(u32),
    /// A connection with the peer's next incarnation has replaced this one.
    PeerRestarted,
    /// The RDMA device was removed, or the address moved to another.
    DeviceGone,
    AddrError(Errno),
    RouteError(Errno),
    Unreachable(Errno),
    ConnectError(Errno),
    NoListener {
        port: u16,
    },
    /// The peer's connection manager still remembers an earlier use of this queue pair.
    StaleConnection,
    /// Rejected with this status by something that is not an o2ib driver.
    ForeignReject(i32),
    Rejected(Reject),
    /// We refused the peer's CONNREQ.
    Refused(Refusal),
    /// We refused the peer's CONNACK.
    BadAccept(Refusal),
    HandshakeTimeout(Phase),
    TimedOut {
        role: Option<Role>,
        wait: Wait,
        waited: Duration,
    },
    /// With work outstanding, the peer has answered no echo. If its adapter has `acknowledged`
    /// them, the node is frozen rather than gone.
    Silent {
        waited: Duration,
        acknowledged: bool,
    },
    /// The queue pair failed, and its packets are larger than our port or the peer's can carry.
    Mtu {
        path: u32,
        port: u32,
        ours: bool,
    },
    Protocol(Violation),
    /// `lnet_parse` failed on a received header.
    Unparsable(Errno),
    /// A work request failed with this `enum ib_wc_status`.
    Completion(u32),
    /// The queue pair or its completion queue raised this `enum ib_event_type`.
    QueueError(u32),
    /// The named local step failed.
    Local(&'static str, Errno),
    /// The session could not be moved to this connection.
    NotResumed(Unresumable),
    /// A bug of ours.
    Broken(Invariant),
}

/// The kinds of [`Reason`], as the metrics and the history name them. A GOODBYE carries an index
/// into this list, so entries may only be appended.
pub const CAUSES: [&str; 21] = [
    "requested",
    "shutdown",
    "peer_closed",
    "peer_restarted",
    "device_gone",
    "unresolved",
    "unreachable",
    "no_listener",
    "rejected",
    "refused",
    "handshake_timeout",
    "credit_timeout",
    "send_timeout",
    "answer_timeout",
    "protocol_error",
    "transport_error",
    "local_error",
    "echo_timeout",
    "negotiation",
    "peer_frozen",
    "mtu_mismatch",
];
/// Causes with this index in [`CAUSES`] or a higher one are errors.
const FIRST_ERROR: u32 = 5;
/// The index in [`CAUSES`] for a reject that only asks for lower limits. It has no [`Reason`] of
/// its own.
pub const NEGOTIATION: usize = 18;

const EVENT_QP_FATAL: u32 = 1;
const WC_FLUSHED: u32 = 5;
const WC_RETRY_EXCEEDED: u32 = 12;
const WC_RNR_RETRY_EXCEEDED: u32 = 13;

fn completion_text(status: u32) -> &'static str {
    match status {
        1 => "message longer than its buffer",
        2..=4 => "local operation or protection error",
        WC_FLUSHED => "queue pair flushed",
        9 => "the peer found the request invalid",
        10 => "the peer refused access to its memory",
        11 => "the peer could not carry out the operation",
        WC_RETRY_EXCEEDED => "transport retries exceeded",
        WC_RNR_RETRY_EXCEEDED => "receiver-not-ready retries exceeded",
        _ => "work request failed",
    }
}

impl From<Malformed> for Reason {
    fn from(why: Malformed) -> Self {
        Self::Protocol(Violation::Malformed(why))
    }
}

impl Reason {
    /// The reason for closing after a queue pair's fault. If the peer may be `leaving`, a flush
    /// counts as its disconnect and not as an error.
    pub fn of_fault(fault: Fault, leaving: bool) -> Self {
        match fault {
            Fault::FLUSHED if leaving => Self::PeerClosed,
            Fault::Completion(status) => Self::Completion(status),
            Fault::Event(event) => Self::QueueError(event),
            Fault::Verb(step, errno) => Self::Local(step, errno),
            Fault::Overrun => Self::Protocol(Violation::Overrun),
        }
    }

    /// Replaces an unexplained failure with [`Reason::Mtu`] if the `path` has a larger MTU than
    /// either port now has. A flush does not show its cause, and a peer whose queue pair was
    /// flushed disconnects without a GOODBYE, even if `goodbyes` were negotiated. An MTU of 0 is
    /// unknown.
    pub fn given_mtus(self, path: u32, our_port: u32, peer_port: u32, goodbyes: bool) -> Self {
        let unexplained = match self {
            Self::Completion(status) => matches!(status, WC_FLUSHED | WC_RETRY_EXCEEDED),
            Self::PeerClosed => goodbyes,
            _ => false,
        };
        [(our_port, true), (peer_port, false)]
            .into_iter()
            .find(|(port, _)| unexplained && (1..path).contains(port))
            .map_or(self, |(port, ours)| Self::Mtu { path, port, ours })
    }

    /// The reason's index in [`CAUSES`].
    pub fn cause_index(self) -> usize {
        match self {
            Self::Requested => 0,
            Self::Shutdown => 1,
            Self::PeerClosed | Self::Goodbye(_) => 2,
            Self::PeerRestarted => 3,
            Self::DeviceGone => 4,
            Self::AddrError(_) | Self::RouteError(_) => 5,
            Self::Unreachable(_) | Self::ConnectError(_) => 6,
            Self::NoListener { .. } => 7,
            Self::StaleConnection | Self::ForeignReject(_) | Self::Rejected(_) => 8,
            Self::Refused(_) => 9,
            Self::HandshakeTimeout(_) => 10,
            Self::TimedOut {
                wait: Wait::Credit, ..
            } => 11,
            Self::TimedOut {
                wait: Wait::SendQueue | Wait::Completion,
                ..
            } => 12,
            Self::TimedOut {
                wait: Wait::Answer, ..
            } => 13,
            Self::BadAccept(_) | Self::Protocol(_) | Self::Unparsable(_) => 14,
            Self::NotResumed(Unresumable::Violation(_)) => 14,
            Self::NotResumed(Unresumable::Local(_)) => 16,
            Self::Completion(_) | Self::QueueError(_) | Self::NotResumed(_) => 15,
            Self::Local(..) | Self::Broken(_) => 16,
            Self::Silent {
                acknowledged: false,
                ..
            } => 17,
            Self::Silent { .. } => 19,
            Self::Mtu { .. } => 20,
        }
    }

    pub fn cause(self) -> &'static str {
        CAUSES.get(self.cause_index()).copied().unwrap_or_default()
    }

    /// Whether something went wrong, so that LNet should be told that the peer is down.
    pub fn is_error(self) -> bool {
        self.cause_index() >= FIRST_ERROR as usize
    }

    /// Whether this is an error, or a GOODBYE in which the peer reports one.
    pub fn is_trouble(self) -> bool {
        self.is_error() || matches!(self, Self::Goodbye(FIRST_ERROR..))
    }

    /// The cause that the peer gave for closing.
    pub fn peer_cause(self) -> Option<&'static str> {
        let Self::Goodbye(cause) = self else {
            return None;
        };
        Some(CAUSES.get(cause as usize).copied().unwrap_or("unknown"))
    }

    /// Whether this side chose to close a connection that may still be able to carry a GOODBYE.
    pub fn is_deliberate(self) -> bool {
        !matches!(
            self,
            Self::PeerClosed
                | Self::Goodbye(_)
                | Self::PeerRestarted
                | Self::Completion(_)
                | Self::QueueError(_)
                | Self::Mtu { .. }
        )
    }

    /// Whether an established connection has broken in a way that a new one may mend: neither side
    /// chose to close it, neither broke a rule, and no completion was lost.
    pub fn is_break(self) -> bool {
        matches!(
            self,
            Self::PeerClosed
                | Self::Completion(WC_FLUSHED | WC_RETRY_EXCEEDED)
                | Self::QueueError(EVENT_QP_FATAL)
        )
    }

    /// Whether another attempt to resume a session may follow one that has ended for this reason.
    pub fn allows_another_attempt(self) -> bool {
        match self {
            Self::Rejected(reject) => matches!(reject.why, Why::CONN_RACE | Why::NO_RESOURCES),
            Self::Refused(refusal) => refusal == Refusal::NotYet,
            Self::ConnectError(_) | Self::StaleConnection | Self::Local(..) => true,
            _ => self.is_silence() || self.is_break(),
        }
    }

    /// Whether messages that arrived before the close should still reach LNet.
    pub fn keeps_arrivals(self) -> bool {
        !matches!(
            self,
            Self::Shutdown | Self::Protocol(_) | Self::Unparsable(_) | Self::Broken(_)
        )
    }

    pub fn is_timeout(self) -> bool {
        matches!(self, Self::TimedOut { .. } | Self::Silent { .. })
    }

    /// Whether the two reasons are equal, apart from the time waited.
    pub fn is_repeat_of(self, other: Self) -> bool {
        let timeless = |mut reason: Self| {
            if let Self::TimedOut { waited, .. } | Self::Silent { waited, .. } = &mut reason {
                *waited = Duration(0);
            }
            reason
        };
        timeless(self) == timeless(other)
    }

    /// How the reason affects the unfinished messages of an established connection.
    pub fn loss(self) -> Loss {
        match self {
            Self::Shutdown | Self::DeviceGone | Self::Local(..) | Self::Broken(_) => Loss::Local,
            _ if self.is_timeout() => Loss::Timeout,
            _ => Loss::Other,
        }
    }

    /// Whether an attempt ended for want of any answer, which may be either side's fault.
    pub fn is_silence(self) -> bool {
        matches!(
            self,
            Self::AddrError(_)
                | Self::RouteError(_)
                | Self::Unreachable(_)
                | Self::HandshakeTimeout(_)
        )
    }

    /// What to do now that an attempt with `offer` has ended for this reason.
    pub fn reaction(self, offer: &Offer) -> Reaction {
        match self {
            Self::Rejected(reject) => offer.react(&reject),
            Self::StaleConnection => Reaction::Retry(*offer),
            _ => Reaction::GiveUp,
        }
    }

    /// How messages fail that were waiting for an attempt that ended for this reason.
    pub fn failure(self) -> Failure {
        match self {
            Self::AddrError(_)
            | Self::RouteError(_)
            | Self::HandshakeTimeout(Phase::ResolvingAddress | Phase::ResolvingRoute) => {
                Failure(Errno::EHOSTUNREACH, Health::NetworkTimeout)
            }
            Self::StaleConnection | Self::ForeignReject(_) | Self::Rejected(_) => {
                Failure(Errno::ECONNREFUSED, Health::RemoteDropped)
            }
            Self::NoListener { .. } => Failure(Errno::EHOSTUNREACH, Health::RemoteDropped),
            Self::PeerClosed | Self::Goodbye(_) | Self::PeerRestarted => {
                Failure(Errno::ENETDOWN, Health::RemoteDropped)
            }
            Self::Requested => Failure::blameless(Errno::EIO),
            Self::Shutdown => Failure::blameless(Errno::ESHUTDOWN),
            Self::BadAccept(_) => Failure(Errno::ECONNABORTED, Health::RemoteError),
            Self::Local(_, errno) => Failure(errno, Health::LocalDropped),
            _ => Failure(Errno::ENETDOWN, Health::LocalDropped),
        }
    }

    /// Advice for the administrator, for the common causes.
    pub fn remedy(self) -> Option<&'static str> {
        Some(match self {
            Self::AddrError(_) | Self::RouteError(_) => "check the link and that the peer's address answers ping",
            Self::Unreachable(_) | Self::HandshakeTimeout(_) => "check that the peer is up and has an RDMA device on that address",
            Self::NoListener { .. } => "start LNet on the peer, and give both sides the same service parameter",
            Self::ForeignReject(_) => "another service may hold that port: give both sides the same service parameter",
            Self::Rejected(Reject { why: Why::FATAL, .. }) => {
                "see the peer's log: check its NID and net number, require_privileged_port, and that no other port answers ARP for it"
            }
            Self::Rejected(Reject { why: Why::MSG_QUEUE_SIZE, .. }) | Self::Refused(Refusal::Depth { .. }) => {
                "give both sides the same peer_credits"
            }
            Self::Refused(Refusal::WrongNid { .. } | Refusal::WrongDevice) | Self::BadAccept(Refusal::WrongNid { .. }) => {
                "check the net number; if two ports share a subnet the wrong port answered, so set arp_ignore and arp_announce"
            }
            Self::Refused(Refusal::UnprivilegedPort(_)) => "set use_privileged_port=1 on the peer",
            Self::Refused(Refusal::Limit(_)) => "raise that parameter if these peers are all wanted",
            Self::TimedOut { wait: Wait::Credit, .. } => "the peer is not consuming messages: check its load, or its router buffers",
            Self::TimedOut { wait: Wait::Answer, .. } => "the peer has the request but has not answered: check LNet there",
            Self::Silent { acknowledged: true, .. } => "the peer's adapter answers but its kernel does not: look at its console",
            Self::Mtu { .. } => "give both ports, and every switch between them, the same MTU",
            Self::Goodbye(FIRST_ERROR..) => "see the peer's log",
            Self::Completion(WC_FLUSHED) => "the adapter stopped the queue pair and gave no cause: see the kernel's log and the port's error counters, on both nodes",
            Self::TimedOut { .. } | Self::Silent { .. } | Self::Completion(WC_RETRY_EXCEEDED) => {
                "the peer is down or packets are lost: check the link, and for an MTU mismatch along the path"
            }
            Self::Completion(WC_RNR_RETRY_EXCEEDED) => "the peer has no receive buffers: check its load",
            Self::Broken(_) => "report it, with the warning that the kernel printed",
            _ => return None,
        })
    }
}

/// Sites alert on "Timed out tx", "Timed out RDMA with", "rejected:" and "ADDR ERROR".
impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Requested => f.write_str("closed on request"),
            Self::Shutdown => f.write_str("the interface is shutting down"),
            Self::PeerClosed => f.write_str("the peer disconnected"),
            Self::Goodbye(_) => {
                let cause = self.peer_cause().unwrap_or_default();
                write!(f, "the peer disconnected, giving the cause {cause}")
            }
            Self::Silent {
                waited,
                acknowledged,
            } => {
                let adapter = if *acknowledged {
                    "although its adapter has"
                } else {
                    "nor has its adapter"
                };
                write!(
                    f,
                    "Timed out tx: the peer has answered no echo for {waited} s, {adapter}"
                )
            }
            Self::Mtu { path, port, ours } => {
                let whose = if *ours { "our" } else { "the peer's" };
                write!(
                    f,
                    "the path's MTU is {path}, but that of {whose} port is {port}"
                )
            }
            Self::PeerRestarted => f.write_str("the peer has restarted"),
            Self::DeviceGone => f.write_str("the RDMA device is gone"),
            Self::AddrError(errno) => write!(
                f,
                "ADDR ERROR {}: cannot resolve the address ({errno})",
                errno.status()
            ),
            Self::RouteError(errno) => write!(
                f,
                "ROUTE ERROR {}: cannot resolve a path ({errno})",
                errno.status()
            ),
            Self::Unreachable(errno) => {
                write!(f, "UNREACHABLE {}: no answer ({errno})", errno.status())
            }
            Self::ConnectError(errno) => write!(f, "CONNECT ERROR {} ({errno})", errno.status()),
            Self::NoListener { port } => write!(f, "rejected: no listener at {port}"),
            Self::StaleConnection => f.write_str("rejected: stale connection"),
            Self::ForeignReject(status) => {
                write!(f, "rejected: status {status}, not by an o2ib driver")
            }
            Self::Rejected(Reject {
                version,
                why,
                detail,
            }) => {
                write!(f, "rejected: {why} (version {:#x}", *version as u16)?;
                if let Some((_, limits)) = detail.filter(|(_, limits)| limits.depth != 0) {
                    write!(
                        f,
                        ", its queue depth {}, fragments {}",
                        limits.depth, limits.max_frags
                    )?;
                }
                f.write_str(")")
            }
            Self::Refused(refusal) => write!(f, "request refused: {refusal}"),
            Self::BadAccept(refusal) => write!(f, "protocol error: bad CONNACK: {refusal}"),
            Self::HandshakeTimeout(_) => f.write_str("Timed out connecting"),
            Self::TimedOut { role, wait, waited } => {
                let what = role.map_or("NOOP", Role::name);
                write!(
                    f,
                    "Timed out tx: {what} waited {waited} s for {}",
                    wait.name()
                )
            }
            Self::Protocol(violation) => write!(f, "protocol error: {violation}"),
            Self::Unparsable(errno) => write!(f, "protocol error: LNet refused a header ({errno})"),
            Self::Completion(status) => write!(f, "{} (status {status})", completion_text(*status)),
            Self::QueueError(event) => write!(f, "queue pair failed (event {event})"),
            Self::Local(step, errno) => write!(f, "cannot {step} ({errno})"),
            Self::NotResumed(why) => write!(f, "cannot resume after a break: {why}"),
            Self::Broken(invariant) => write!(f, "BUG: {invariant}"),
        }
    }
}
