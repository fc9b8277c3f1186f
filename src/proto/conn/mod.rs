// SPDX-License-Identifier: GPL-2.0

//! The life of one connection, from the first step of its handshake until its messages are over.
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
//! The last two phases are entered only through its [`super::peer::Peer`], so that the two always
//! agree. `S` is the channel's slots, and `Q` a queue of the caller's messages.

mod cm;
mod detached;
mod liveness;
pub mod pass;
mod session;

use super::channel::{Channel, Clock, Loss, Request, Slot, Wait};
use super::dial;
use super::handshake::{Agreement, Offer, Reaction};
use super::outcome::Failure;
use super::phase::{Phase, Side};
use super::reason::Reason;
use crate::base::fifo::Fifo;
use crate::base::time::{Duration, Instant};
pub use cm::{Action, Call, Ends};
use core::ops::DerefMut;
pub use detached::DetachedSession;
pub use liveness::EchoTimeout;
pub use session::{Local, Session, Tx, TOO_LATE};

/// The connection manager times resolution itself, but delivers its verdicts one at a time, behind
/// those of every other dialler. This only ends an attempt that it has forgotten.
const RESOLVE_GRACE: Duration = Duration::secs(120);
/// Long enough for a lost request to disconnect to be sent twice more, even every 18.4 s, as on a
/// connection that NVIDIA's stack has dialled.
const TIMEWAIT: Duration = Duration::secs(40);

/// What the handshake starts from.
#[derive(Clone, Copy, Debug)]
pub enum Origin {
    Dialled(Offer),
    Accepted(Agreement),
}

impl Origin {
    pub fn side(&self) -> Side {
        match self {
            Self::Dialled(_) => Side::Dialled,
            Self::Accepted(_) => Side::Accepted,
        }
    }
}

/// How a connection or an attempt ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Closed {
    pub reason: Reason,
    /// The phase that it was in, and for how long.
    pub stage: Phase,
    pub after: Duration,
    /// For an attempt that we dialled.
    pub(super) reaction: Option<Reaction>,
    pub(super) last_alive: Instant,
}

impl Closed {
    /// Whether nothing is wrong, or another attempt is expected to put it right.
    pub fn is_routine(&self) -> bool {
        !self.reason.is_trouble()
            || self
                .reaction
                .is_some_and(|reaction| reaction != Reaction::GiveUp)
    }

    /// Whether the peer only wants to be asked for less.
    pub fn is_negotiation(&self) -> bool {
        matches!(self.reaction, Some(Reaction::Lower(_)))
    }
}

/// What the peer of a closed connection must be told.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DisconnectAction {
    /// Destroying the identifier says enough.
    Nothing,
    Disconnect,
    /// Have the connection manager complete the handshake, then disconnect.
    ConfirmAndDisconnect,
}

pub struct Conn<S, Q> {
    origin: Origin,
    phase: Phase,
    /// When the phase began.
    since: Instant,
    /// The connection manager has completed the handshake, whatever we made of it.
    connected: bool,
    /// It has also finished with the connection.
    disconnected: bool,
    /// A message has overtaken the end of the handshake.
    has_early_message: bool,
    /// Why it is closing, and the phase that it was in.
    closed: Option<(Reason, Phase)>,
    session: Option<Session<S, Q>>,
}

impl<S, Q> Conn<S, Q> {
    pub fn new(origin: Origin, now: Instant) -> Self {
        let phase = match origin {
            Origin::Dialled(_) => Phase::ResolvingAddress,
            Origin::Accepted(_) => Phase::Accepting,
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

    /// The dialler has sent a message, and so has been told of its success. From now on the handshake
    /// is left to the connection manager, however far behind that is.
    pub fn handle_early_message(&mut self) {
        self.has_early_message = true;
    }

    /// The terms on which it was accepted, if it has no session.
    pub fn unprepared_acceptance(&self) -> Option<Agreement> {
        match self.origin {
            Origin::Accepted(agreement) if self.session.is_none() => Some(agreement),
            _ => None,
        }
    }

    /// The way to send and receive, which only an established connection has.
    pub fn open(&mut self) -> Option<&mut Session<S, Q>> {
        self.session
            .as_mut()
            .filter(|_| self.phase == Phase::Established)
    }

    /// Its traffic, from when it is established until its remains are taken.
    pub fn session(&self) -> Option<&Session<S, Q>> {
        let stage = self.closed.map_or(self.phase, |(_, stage)| stage);
        self.session
            .as_ref()
            .filter(|_| stage == Phase::Established)
    }

    /// `on_infiniband` says that it has a queue pair, and that this is not iWARP's.
    pub fn disconnect_action(&self, on_infiniband: bool) -> DisconnectAction {
        match self.closed {
            // A peer that has our answer must see a disconnect: a reject crashes older C drivers.
            Some((_, Phase::Accepting)) if on_infiniband => DisconnectAction::ConfirmAndDisconnect,
            _ if self.connected => DisconnectAction::Disconnect,
            _ => DisconnectAction::Nothing,
        }
    }

    /// The messages that a closed connection still has.
    pub fn detach_session(&mut self) -> Option<DetachedSession<S, Q>> {
        let reason = self.reason()?;
        Some(DetachedSession::new(self.session.take()?, reason))
    }

    /// Takes back remains that cannot be ended yet.
    pub fn restore_session(&mut self, detached: DetachedSession<S, Q>) {
        self.session = Some(detached.into_session());
    }

    /// Until when the identifier of a closed connection should live, if the peer has yet to confirm
    /// a [`DisconnectAction`]. Destroying it ends the retries, and could leave the peer a dead half.
    pub fn timewait(&self, now: Instant) -> Option<Instant> {
        let (reason, _) = self.closed?;
        let pointless = matches!(
            reason,
            Reason::Shutdown | Reason::DeviceGone | Reason::PeerRestarted
        );
        Some(self.since.after(TIMEWAIT))
            .filter(|until| self.connected && !self.disconnected && !pointless && *until > now)
    }

    /// How a message of ours ends that was readied for this connection, which has closed meanwhile.
    pub fn too_late(&self, request: Request) -> Failure {
        let loss = self.reason().map_or(Loss::Other, Reason::loss);
        loss.failure(request.into(), Wait::SendQueue)
    }

    fn enter(&mut self, phase: Phase, now: Instant) {
        (self.phase, self.since) = (phase, now);
    }
}

impl<S: DerefMut<Target = [Slot<Q::Node>]>, Q: Fifo<Value: Tx>> Conn<S, Q> {
    /// The first half of [`Action::Establish`]. `slots` is as [`Channel::new`] wants it.
    pub fn prepare(&mut self, agreement: Agreement, local: Local, slots: S, now: Instant) {
        self.session = Some(Session::new(agreement, local, slots, now));
    }

    /// Says when to call again, or else what is overdue. A [`Session::post_queued`] should follow, for
    /// any keepalive.
    ///
    /// Call it also when a phase begins. Nothing else can bring the time forward.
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
        Some(self.since.after(limit))
            .filter(|at| *at > clock.now)
            .ok_or(Reason::HandshakeTimeout(self.phase))
    }

    /// The terms of a connection that is prepared, and neither established nor closing.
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

    /// The first reason stands: a later one gives `None`.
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
        };
        self.closed = Some((reason, stage));
        self.enter(Phase::Closing, now);
        Some(closed)
    }
}
