// SPDX-License-Identifier: GPL-2.0

//! What each RDMA CM event, and each failed CM call, means in each phase of a connection.

use super::{Conn, Origin};
use crate::base::cm::{CmEvent, Event, Rejection};
use crate::base::errno::Errno;
use crate::base::fifo::Fifo;
use crate::base::time::Instant;
use crate::proto::channel::{Slot, Tx};
use crate::proto::handshake::{Agreement, Offer, Redial};
use crate::proto::nid::{Endpoint, Nid};
use crate::proto::phase::Phase;
use crate::proto::reason::Reason;
use crate::proto::wire::{Position, Reject};
use core::ops::DerefMut;

/// The two ends of a connection.
#[derive(Clone, Copy, Debug)]
pub struct Ends {
    pub local: Endpoint,
    pub peer: Nid,
    /// The port that both nodes listen on.
    pub service: u16,
}

/// What the caller must do about an event.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    ResolveRoute,
    /// Create the queue pair, and send this offer in a CONNREQ.
    Connect(Offer),
    /// Call [`Conn::prepare`], and then [`crate::proto::peer::Peer::establish`].
    Establish(Agreement),
    /// Create the queue pair, and send the CONNREQ that resumes a session.
    Reconnect(Redial),
    /// The peer has accepted that. Claim the session, rewind it to this position of the peer's, and
    /// go on as for [`Action::Resumed`].
    Resume(Redial, Position),
    /// The connection has its session. Call [`crate::proto::peer::Peer::establish`].
    Resumed,
    /// Schedule the connection to process its completions, even if there has been no CQ event.
    Poll,
    Close(Reason),
    /// The connection is closing. Wake the closer or reaper, which may be waiting for
    /// [`Conn::is_connected`], or for the end of [`Conn::timewait`].
    WakeReaper,
}

/// A call to the RDMA CM that the connecting side makes.
#[derive(Clone, Copy, Debug)]
pub enum Call {
    ResolveAddress,
    ResolveRoute,
    Connect,
}

impl Call {
    /// The reason for closing the attempt if the call fails with `errno`. It blames either this
    /// node or the path to the peer.
    pub fn failed(self, errno: Errno, service: u16) -> Reason {
        match (self, errno) {
            (Self::ResolveAddress, Errno::ENOMEM | Errno::EADDRINUSE) => {
                Reason::Local("start to connect", errno)
            }
            (Self::ResolveAddress, _) => Reason::AddrError(errno),
            (Self::ResolveRoute, Errno::ENOMEM) => Reason::Local("resolve a route", errno),
            (Self::ResolveRoute, _) => Reason::RouteError(errno),
            // Soft-iWARP makes its TCP connection within the call.
            (Self::Connect, Errno::ECONNREFUSED) => Reason::NoListener { port: service },
            (Self::Connect, Errno::EHOSTUNREACH | Errno::ENETUNREACH | Errno::ETIMEDOUT) => {
                Reason::Unreachable(errno)
            }
            (Self::Connect, _) => Reason::Local("send a connection request", errno),
        }
    }
}

fn rejected(event: &CmEvent<'_>, service: u16) -> Reason {
    let foreign = Reason::ForeignReject(event.status);
    match event.rejection {
        Rejection::NoListener => Reason::NoListener { port: service },
        Rejection::StaleConnection => Reason::StaleConnection,
        Rejection::Consumer => Reject::decode(event.data).map_or(foreign, Reason::Rejected),
        Rejection::Other => foreign,
    }
}

impl<S: DerefMut<Target = [Slot<Q::Node>]>, Q: Fifo<Value: Tx>> Conn<S, Q> {
    /// Handles an RDMA CM event. An error event closes the connection in any phase. A success event
    /// that does not fit the phase is ignored, since the phase's deadline still applies.
    pub fn handle_cm(&mut self, event: &CmEvent<'_>, ends: &Ends, now: Instant) -> Option<Action> {
        use {Event as E, Origin as O, Phase as P};

        self.connected |= event.event == E::Established;
        self.disconnected |= matches!(event.event, E::Disconnected | E::DeviceRemoval);
        let errno = Errno::from_status(event.status);
        Some(match (self.phase, event.event, self.origin) {
            (P::Closing, ..) => Action::WakeReaper,
            (P::ResolvingAddress, E::AddrResolved, _) => {
                self.enter(P::ResolvingRoute, now);
                Action::ResolveRoute
            }
            (P::ResolvingRoute, E::RouteResolved, O::Dialled(offer)) => {
                self.enter(P::Connecting, now);
                Action::Connect(offer)
            }
            (P::Connecting, E::Established, O::Dialled(offer)) => {
                match offer.judge(ends.local, ends.peer, event.data) {
                    Ok(agreement) => Action::Establish(agreement),
                    Err(refusal) => Action::Close(Reason::BadAccept(refusal)),
                }
            }
            (P::Accepting, E::Established, O::Accepted(agreement)) => Action::Establish(agreement),
            (P::ResolvingRoute, E::RouteResolved, O::Redialled(redial)) => {
                self.enter(P::Connecting, now);
                Action::Reconnect(redial)
            }
            (P::Connecting, E::Established, O::Redialled(redial)) => match redial.judge(event.data)
            {
                Ok(theirs) => {
                    // The peer has answered, so the time that rewinding takes starts afresh.
                    self.enter(P::Connecting, now);
                    Action::Resume(redial, theirs)
                }
                Err(refusal) => Action::Close(Reason::BadAccept(refusal)),
            },
            (P::Accepting, E::Established, O::Reaccepted) => Action::Resumed,
            // Process the messages that the peer sent before it disconnected, and only then close.
            (P::Established, E::Disconnected, _) => {
                self.open()?.drain();
                Action::Poll
            }
            // On RoCE this only means that the peer's neighbour entry has changed, perhaps briefly.
            // Send a NOOP to find out whether the connection still works.
            (P::Established, E::Unreachable, _) => {
                self.open()?.probe();
                Action::Poll
            }
            (P::Established, E::AddrError | E::RouteError, _) => return None,
            (_, E::AddrError, _) => Action::Close(Reason::AddrError(errno)),
            (_, E::RouteError, _) => Action::Close(Reason::RouteError(errno)),
            (_, E::ConnectError, _) => Action::Close(Reason::ConnectError(errno)),
            (_, E::Unreachable, _) => Action::Close(Reason::Unreachable(errno)),
            // A connecting peer sends a reject if it gives up, or if it cannot accept our CONNACK.
            (_, E::Rejected, O::Accepted(_) | O::Reaccepted) | (_, E::Disconnected, _) => {
                Action::Close(Reason::PeerClosed)
            }
            (_, E::Rejected, O::Dialled(_) | O::Redialled(_)) => {
                Action::Close(rejected(event, ends.service))
            }
            (_, E::DeviceRemoval, _) => Action::Close(Reason::DeviceGone),
            (_, E::AddrResolved | E::RouteResolved | E::Established, _) => return None,
            (_, E::AddrChange | E::Other(_), _) => return None,
        })
    }
}
