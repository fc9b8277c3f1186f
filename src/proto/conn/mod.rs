// SPDX-License-Identifier: GPL-2.0

//! The state machine of one connection, from the start of its handshake until its last message has
//! ended.
//!
//! | Phase | Ends with | Or after |
//! |---|---|---|
//! | resolving the address | [`Action::ResolveRoute`] | the connection manager's own timeout |
//! | resolving the route | [`Action::Connect`] | the same |
//! | connecting | [`Action::Establish`] | [`dial::connect_timeout`] |
//! | accepting | the same | [`dial::accept_timeout`], unless a message has come |
//! | established | [`Action::Close`], or an error of its [`Session`] | any operation's deadline |
//! | closing | [`Conn::disconnect_action`], [`Conn::detach_session`], then the peer's answer | [`Conn::timewait`] |
//!
//! The last two phases are entered only through the connection's [`super::peer::Peer`], so that the
//! two state machines always agree. `S` is the channel's slots, and `Q` a queue of the caller's
//! messages.

mod cm;
mod detached;
mod liveness;
pub mod pass;
mod session;

use super::channel::{Channel, Clock, Loss, Role, Slot, Tx, Wait};
use super::dial;
use super::handshake::{Agreement, Offer, Reaction, Redial};
use super::outcome::Failure;
use super::phase::{Phase, Side};
use super::reason::Reason;
use super::wire::Token;
use crate::base::fifo::Fifo;
use crate::base::time::{Duration, Instant};
use crate::base::unlikely;
pub use cm::{Action, Call, Ends};
use core::ops::DerefMut;
pub use detached::{DetachedSession, Stopped};
pub use liveness::EchoTimeout;
pub use session::{Local, Session, TOO_LATE};

/// The RDMA CM has its own timeout for resolution, but delivers the results of all connections one
/// at a time, so ours can be late. This extra time only serves to end an attempt that gets no
/// result at all.
const RESOLVE_GRACE: Duration = Duration::secs(120);
/// Long enough for a lost disconnect request (DREQ) to be resent twice, even at the 18.4 s interval
/// of a connection that NVIDIA's stack has initiated.
const TIMEWAIT: Duration = Duration::secs(40);

/// Which side began the connection, with our offer or with the request that we accepted.
#[derive(Clone, Copy, Debug)]
pub enum Origin {
    Dialled(Offer),
    Accepted(Agreement),
    /// These two resume the session of a connection that has broken.
    Redialled(Redial),
    Reaccepted,
}

impl Origin {
    pub fn side(&self) -> Side {
        match self {
            Self::Dialled(_) | Self::Redialled(_) => Side::Dialled,
            Self::Accepted(_) | Self::Reaccepted => Side::Accepted,
        }
    }
}

/// How a connection or an attempt ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Closed {
    pub reason: Reason,
    /// The phase that the connection was in, and for how long.
    pub stage: Phase,
    pub after: Duration,
    /// What to do next, if this was an outgoing attempt that was never established.
    pub(super) reaction: Option<Reaction>,
    pub(super) last_alive: Instant,
    /// It was an attempt to resume a session, whose failure is no news: the break has been reported.
    pub is_retry: bool,
}

impl Closed {
    /// Whether the close is not an error, or another attempt is expected to succeed.
    pub fn is_routine(&self) -> bool {
        !self.reason.is_trouble()
            || self
                .reaction
                .is_some_and(|reaction| reaction != Reaction::GiveUp)
    }

    /// Whether the peer rejected the attempt only to ask for a lower queue depth, fragment count or
    /// version.
    pub fn is_negotiation(&self) -> bool {
        matches!(self.reaction, Some(Reaction::Lower(_)))
    }
}

/// How to tell the peer that a connection has closed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DisconnectAction {
    /// No call is needed: destroying the `cm_id` is enough.
    Nothing,
    Disconnect,
    /// Have the RDMA CM complete the handshake, with `rdma_notify`, and then disconnect.
    ConfirmAndDisconnect,
}

pub struct Conn<S, Q> {
    origin: Origin,
    phase: Phase,
    /// When the phase began.
    since: Instant,
    /// The RDMA CM has reported ESTABLISHED, whether or not we went on to use the connection.
    connected: bool,
    /// The RDMA CM has reported DISCONNECTED or DEVICE_REMOVAL.
    disconnected: bool,
    /// A message has arrived before the ESTABLISHED event.
    has_early_message: bool,
    /// Why it is closing, and the phase that it was in.
    closed: Option<(Reason, Phase)>,
    session: Option<Session<S, Q>>,
}

impl<S, Q> Conn<S, Q> {
    pub fn new(origin: Origin, now: Instant) -> Self {
        let phase = match origin.side() {
            Side::Dialled => Phase::ResolvingAddress,
            Side::Accepted => Phase::Accepting,
        };
        Self {
            origin,
            phase,
            since: now,
            connected: false,
            disconnected: false,
            has_early_message: false,
            closed: None,
            session: None,
        }
    }

    pub fn side(&self) -> Side {
        self.origin.side()
    }

    /// Whether it was made to resume a session.
    pub fn is_resumption(&self) -> bool {
        matches!(self.origin, Origin::Redialled(_) | Origin::Reaccepted)
    }

    /// The session that this side has dialled it for, if any.
    pub fn redialled(&self) -> Option<Token> {
        match self.origin {
            Origin::Redialled(redial) => Some(redial.token),
            _ => None,
        }
    }

    pub fn phase(&self) -> Phase {
        self.phase
    }

    /// The time that it has been in its phase.
    pub fn age(&self, now: Instant) -> Duration {
        now.since(self.since)
    }

    /// Why it is closing, if it is.
    pub fn reason(&self) -> Option<Reason> {
        self.closed.map(|(reason, _)| reason)
    }

    /// Whether the connection manager has completed the handshake.
    pub fn is_connected(&self) -> bool {
        self.connected
    }

    /// Records that a message has arrived before the ESTABLISHED event, which shows that the
    /// connecting side has our CONNACK. The handshake then no longer times out, however late the
    /// RDMA CM's event is.
    pub fn handle_early_message(&mut self) {
        self.has_early_message = true;
    }

    /// The agreed parameters of an accepted connection that has no session yet.
    pub fn unprepared_acceptance(&self) -> Option<Agreement> {
        match self.origin {
            Origin::Accepted(agreement) if self.session.is_none() => Some(agreement),
            _ => None,
        }
    }

    /// The session, for sending and receiving, if the connection is established.
    pub fn open(&mut self) -> Option<&mut Session<S, Q>> {
        match (self.phase, &mut self.session) {
            (Phase::Established, Some(session)) => Some(session),
            _ => {
                unlikely();
                None
            }
        }
    }

    /// The session of a connection that is or was established, until [`Conn::detach_session`] takes
    /// it.
    pub fn session(&self) -> Option<&Session<S, Q>> {
        let stage = self.closed.map_or(self.phase, |(_, stage)| stage);
        self.session
            .as_ref()
            .filter(|_| stage == Phase::Established)
    }

    /// How to tell the peer of the close. `on_infiniband` says that the connection has a queue
    /// pair, on InfiniBand or RoCE and not iWARP.
    pub fn disconnect_action(&self, on_infiniband: bool) -> DisconnectAction {
        match self.closed {
            // A peer that has our CONNACK must see a disconnect: a reject crashes older C drivers.
            Some((_, Phase::Accepting)) if on_infiniband => DisconnectAction::ConfirmAndDisconnect,
            _ if self.connected => DisconnectAction::Disconnect,
            _ => DisconnectAction::Nothing,
        }
    }

    /// Takes the session out of a closed connection, so that its messages can be ended.
    pub fn detach_session(&mut self) -> Option<DetachedSession<S, Q>> {
        let reason = self.reason()?;
        Some(DetachedSession::new(self.session.take()?, reason))
    }

    /// Puts back a detached session whose messages cannot be ended yet, or takes one that has been
    /// rewound for this connection.
    pub fn restore_session(&mut self, detached: DetachedSession<S, Q>) {
        self.session = Some(detached.into_session());
    }

    /// Until when to keep the `cm_id` of a closed connection whose peer has yet to confirm the
    /// disconnect. Destroying the `cm_id` stops the DREQ from being resent, which could leave the
    /// peer with a half-open connection.
    pub fn timewait(&self, now: Instant) -> Option<Instant> {
        let (reason, _) = self.closed?;
        let pointless = matches!(
            reason,
            Reason::Shutdown | Reason::DeviceGone | Reason::PeerRestarted
        );
        Some(self.since.after(TIMEWAIT))
            .filter(|until| self.connected && !self.disconnected && !pointless && *until > now)
    }

    /// The failure for an outgoing message that was prepared for this connection, which has closed
    /// meanwhile.
    pub fn too_late(&self, role: Role) -> Failure {
        let loss = self.reason().map_or(Loss::Other, Reason::loss);
        loss.failure(role, Wait::SendQueue)
    }

    fn enter(&mut self, phase: Phase, now: Instant) {
        (self.phase, self.since) = (phase, now);
    }
}

impl<S: DerefMut<Target = [Slot<Q::Node>]>, Q: Fifo<Value: Tx>> Conn<S, Q> {
    /// Creates the session, as the first half of [`Action::Establish`]. `slots` is as for
    /// [`Channel::new`]. Returns [`Channel::token`].
    pub fn prepare(
        &mut self,
        agreement: Agreement,
        local: Local,
        slots: S,
        now: Instant,
    ) -> Option<Token> {
        let session = self
            .session
            .insert(Session::new(agreement, local, slots, now));
        session.channel().token()
    }

    /// Checks the deadlines. Returns when to call again, or the reason to close if one has passed.
    /// The caller should then call [`Session::post_queued`], to send any keepalive.
    ///
    /// Call this also when a phase begins. No other event can make the next deadline earlier.
    pub fn handle_timeout(
        &mut self,
        clock: Clock,
        keepalive: Option<Duration>,
    ) -> Result<Instant, Reason> {
        if let Some(session) = self.open() {
            return session.handle_timeout(clock, keepalive);
        }
        let limit = match self.phase {
            Phase::ResolvingAddress | Phase::ResolvingRoute => {
                dial::RESOLVE_TIMEOUT.plus(RESOLVE_GRACE)
            }
            Phase::Accepting if self.has_early_message => {
                return Ok(clock.now.after(clock.timeout))
            }
            Phase::Accepting => dial::accept_timeout(clock.timeout),
            _ => dial::connect_timeout(clock.timeout),
        };
        let limit = match self.origin {
            Origin::Redialled(redial) => redial.patience,
            _ => limit,
        };
        Some(self.since.after(limit))
            .filter(|at| *at > clock.now)
            .ok_or(Reason::HandshakeTimeout(self.phase))
    }

    /// The agreed parameters, if the connection has a session and is neither established nor
    /// closing.
    pub(super) fn prepared(&self) -> Option<Agreement> {
        let waiting = matches!(self.phase, Phase::Connecting | Phase::Accepting);
        let channel = self
            .session
            .as_ref()
            .filter(|_| waiting)
            .map(Session::channel);
        channel.map(Channel::agreement).copied()
    }

    pub(super) fn establish(&mut self, now: Instant) {
        self.enter(Phase::Established, now);
    }

    /// Enters the closing phase. Returns `None`, and keeps the first reason, if it is closing
    /// already.
    pub(super) fn close(&mut self, reason: Reason, now: Instant) -> Option<Closed> {
        let stage = self.phase;
        if stage == Phase::Closing {
            return None;
        }
        let closed = Closed {
            reason,
            stage,
            after: self.age(now),
            reaction: match self.origin {
                Origin::Dialled(offer) if stage != Phase::Established => {
                    Some(reason.reaction(&offer))
                }
                _ => None,
            },
            last_alive: self.session().map_or(Instant::PAST, Session::last_alive),
            is_retry: self.is_resumption()
                && stage != Phase::Established
                && !matches!(reason, Reason::NotResumed(_) | Reason::BadAccept(_)),
        };
        self.closed = Some((reason, stage));
        self.enter(Phase::Closing, now);
        Some(closed)
    }
}
