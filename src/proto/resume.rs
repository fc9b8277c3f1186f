// SPDX-License-Identifier: GPL-2.0

//! The state machine that holds a session after its connection has broken, until a new connection
//! resumes it or the hold ends. [`super::channel::Channel::rewind`] has the rules for its messages.
//!
//! Each side first stops its queue pair and processes what had arrived, which makes its count of
//! received messages final. The handshake of the new connection exchanges those counts.
//!
//! Only the side that dialled the session's first connection, the *initiator*, makes the new one, so
//! there is no race to settle. The other side dials too, since it may be alone in knowing of the
//! break. Its request is always rejected, but makes the initiator stop its queue pair and dial.
//!
//! The initiator has one attempt at a time, each with a higher epoch, and the other side accepts no
//! epoch twice or out of order. So a request that arrives late never brings an outdated count.

use super::conn::Stopped;
use super::handshake::{Agreement, Redial};
use super::nid::{Endpoint, Incarnation};
use super::phase::Side;
use super::reason::Reason;
use super::wire::{Position, Token, Why};
use crate::base::time::{Duration, Instant};

/// The hold for a peer that LNet can also reach another way. With the timer's resolution it delays
/// failover by under a second.
const SHORT_HOLD: Duration = Duration::millis(850);
const MIN_DEFAULT_HOLD: Duration = Duration::secs(5);
/// How long each phase of an attempt may take. The connection manager resends a request only after
/// 4.3 s or more, so a new attempt finds a path that has returned sooner. Later attempts get longer,
/// in case the path is there but slow.
const PATIENCE: Duration = Duration::secs(1);
const LATER_PATIENCE: Duration = Duration::secs(3);
const QUICK_ATTEMPTS: u8 = 8;
/// The least time between the starts of the first two attempts. It doubles up to [`PATIENCE`].
const FIRST_INTERVAL: Duration = Duration::millis(125);

/// The longest hold, given the parameter `resume_timeout` and the driver's `timeout`. By default it
/// ends at about Lustre's shortest RPC timeout, if the adapter's own retries take 3 to 4 s.
pub fn hold_limit(parameter: i32, timeout: Duration) -> Duration {
    let wanted = match u64::try_from(parameter) {
        Ok(seconds) => Duration::secs(seconds),
        Err(_) => Duration(timeout.0 / 4).max(MIN_DEFAULT_HOLD),
    };
    wanted.min(timeout)
}

/// The most messages that holds may keep in one of `partitions`, while other peers need LNet's
/// credits there: half of what LNet gives the partition.
pub fn message_limit(credits: i32, peer_credits: u16, partitions: usize) -> usize {
    let all = usize::try_from(credits).unwrap_or(0);
    let share = all.checked_div(partitions).unwrap_or(all);
    share
        .max(usize::from(peer_credits).saturating_mul(8))
        .min(all)
        / 2
}

/// The ways in which LNet could reach the next hop of a message.
#[derive(Clone, Copy, Debug, Default)]
pub struct Routes {
    pub local_interfaces: u32,
    pub peer_interfaces: u32,
    /// The next hop is a router, and this node knows so many.
    pub routers: Option<u32>,
}

impl Routes {
    pub fn has_another(&self) -> bool {
        self.local_interfaces > 1 || self.peer_interfaces > 1 || self.routers > Some(1)
    }
}

/// What a hold depends on, besides its own session.
#[derive(Clone, Copy, Debug)]
pub struct Config {
    /// From [`hold_limit`].
    pub limit: Duration,
    /// See [`Routes::has_another`], for any of the peer's messages.
    pub has_other_route: bool,
    /// Messages or answers are waiting for the session, or the peer is persistent.
    pub wanted: bool,
    /// Holds keep more messages than [`message_limit`].
    pub crowded: bool,
    /// When the interface last exchanged a packet with any other node.
    pub last_heard: Instant,
    /// See [`super::peer::Peer::incarnation`].
    pub incarnation: Option<Incarnation>,
}

/// Why a hold has ended without its session being resumed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    /// Its limit has passed, or a message's own deadline.
    Expired,
    /// Its messages keep LNet's credits from peers that can be reached.
    Crowded,
    /// No further attempt can succeed, or may be made.
    Closed(Reason),
}

impl Ending {
    /// Whether the peer may be dead, for all that the hold has shown.
    pub fn is_lost(self) -> bool {
        matches!(
            self,
            Self::Expired | Self::Crowded | Self::Closed(Reason::NoListener { .. })
        )
    }
}

impl core::fmt::Display for Ending {
    fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
        match self {
            Self::Expired => f.write_str("its time is up"),
            Self::Crowded => f.write_str("other peers need its messages' credits"),
            Self::Closed(Reason::Rejected(reject)) if reject.why == Why::CONN_STALE => {
                f.write_str("the peer has restarted, or its own hold has ended")
            }
            Self::Closed(reason) => reason.fmt(f),
        }
    }
}

/// What the caller must do for a hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    /// Start an attempt, which leads to [`Resume::claim`] or [`Resume::handle_failed_attempt`].
    Dial(Redial),
    /// The hold, which began for this reason, has ended. Close the session's connection if it is
    /// not closed, and have a reaper fail its messages.
    End(Reason, Ending),
}

/// The answer to a peer's request to resume.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// Make a connection for it, and [`Resume::claim`] the session.
    Accept(Agreement),
    /// Reject it, so that the peer tries again.
    NotYet,
    /// Likewise, and close the session's connection, which the peer has left.
    Break,
    /// Reject it as stale.
    Unknown,
}

/// Where the session is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Place {
    /// In an established connection.
    Open,
    /// In a closed connection whose queue pair has yet to be stopped and drained.
    Stopping,
    /// In a closed connection, from which it can be claimed.
    Held(Stopped),
    /// Claimed by a connection that is not established yet.
    Claimed,
    /// In a connection that will fail its messages.
    Ended,
}

/// The time from a break until the session is open again.
#[derive(Clone, Copy, Debug)]
struct Hold {
    reason: Reason,
    since: Instant,
    /// The session as it was last stopped.
    stopped: Option<Stopped>,
    attempts: u8,
    dial_at: Instant,
    /// Another node had been heard from since the break, when the latest attempt began.
    others_heard: bool,
    /// That attempt has failed.
    failed: bool,
    ending: Option<Ending>,
}

/// One session, from its first connection until it ends.
#[derive(Debug)]
pub struct Resume {
    token: Token,
    agreement: Agreement,
    is_initiator: bool,
    /// The initiator's latest attempt, as far as this side has made or accepted it.
    epoch: u16,
    place: Place,
    hold: Option<Hold>,
    dialling: bool,
    /// The peer has asked to resume, so it is there and has something to settle.
    asked: bool,
}

impl Resume {
    /// For a session that is established for the first time, with this node on that `side`.
    pub fn new(token: Token, agreement: Agreement, side: Side) -> Self {
        Self {
            token,
            agreement,
            is_initiator: side == Side::Dialled,
            epoch: 0,
            place: Place::Open,
            hold: None,
            dialling: false,
            asked: false,
        }
    }

    pub fn token(&self) -> Token {
        self.token
    }

    pub fn is_open(&self) -> bool {
        self.place == Place::Open
    }

    /// Whether the session's connection has closed, and must be drained for [`Resume::handle_stopped`].
    pub fn is_stopping(&self) -> bool {
        self.place == Place::Stopping
    }

    /// Whether the session waits in its closed connection to be claimed.
    pub fn is_held(&self) -> bool {
        matches!(self.place, Place::Held(_))
    }

    pub fn has_ended(&self) -> bool {
        self.place == Place::Ended
    }

    /// When the connection broke, if the session is still waiting to be resumed.
    pub fn broke_at(&self) -> Option<Instant> {
        self.hold
            .filter(|_| !self.has_ended())
            .map(|hold| hold.since)
    }

    /// How many of LNet's sends the hold keeps.
    pub fn messages(&self) -> usize {
        let stopped = self
            .hold
            .filter(|_| !self.has_ended())
            .and_then(|hold| hold.stopped);
        stopped.map_or(0, |stopped| stopped.messages)
    }

    /// If the session has ended during a hold: when that began, and why it ended.
    pub fn failed_hold(&self) -> Option<(Instant, Ending)> {
        let hold = self.hold.filter(|_| self.has_ended())?;
        Some((hold.since, hold.ending?))
    }

    /// Whether the hold has had nothing to resume for, so that its end fails no message.
    pub fn was_idle(&self) -> bool {
        self.hold.is_some_and(|hold| {
            hold.attempts == 0 && hold.stopped.is_some_and(|it| !it.has_transfers)
        })
    }

    /// Ends the session for good.
    pub fn end(&mut self, ending: Ending) {
        if let (false, Some(hold)) = (self.has_ended(), &mut self.hold) {
            hold.ending = Some(ending);
        }
        self.place = Place::Ended;
    }

    /// Records that the connection that has the session is closing. `resumable` is
    /// [`super::conn::Session::is_resumable`], and matters only if it was established.
    pub fn handle_close(&mut self, reason: Reason, resumable: bool, now: Instant) {
        match self.place {
            Place::Open if resumable && reason.is_break() => {
                self.place = Place::Stopping;
                self.hold = Some(Hold {
                    reason,
                    since: now,
                    stopped: None,
                    attempts: 0,
                    dial_at: now,
                    others_heard: false,
                    failed: false,
                    ending: None,
                });
            }
            Place::Claimed if reason.allows_another_attempt() => self.place = Place::Stopping,
            _ => self.end(Ending::Closed(reason)),
        }
    }

    /// Records that the closed connection's queue pair has been destroyed, and gives the result of
    /// [`super::conn::DetachedSession::stopped`]. Unless [`Resume::is_held`] now, the caller must
    /// fail the session's messages.
    pub fn handle_stopped(&mut self, stopped: Option<Stopped>) {
        match (self.place, stopped, &mut self.hold) {
            (Place::Stopping, Some(stopped), Some(hold)) => {
                (self.place, hold.stopped) = (Place::Held(stopped), Some(stopped))
            }
            _ => self.end(Ending::Closed(Reason::PeerClosed)),
        }
    }

    /// Judges a request that has this session's token, and comes from `peer`.
    pub fn handle_request(&mut self, peer: Endpoint, theirs: Position, now: Instant) -> Verdict {
        if self.has_ended() || peer != self.agreement.peer {
            return Verdict::Unknown;
        }
        // The other side's request names the last epoch that it accepted. If that is not the one
        // that has the session here, the request is about a break that has been mended.
        let is_current = match (self.is_initiator, self.place) {
            (true, Place::Open | Place::Claimed) => theirs.epoch >= self.epoch,
            (true, _) => true,
            (false, _) => theirs.epoch > self.epoch,
        };
        if !is_current {
            return Verdict::NotYet;
        }
        self.asked = true;
        if let (true, Some(hold)) = (self.is_initiator, &mut self.hold) {
            hold.dial_at = now;
        }
        match self.place {
            Place::Open | Place::Claimed => Verdict::Break,
            Place::Held(_) if !self.is_initiator => Verdict::Accept(self.agreement),
            _ => Verdict::NotYet,
        }
    }

    /// Lets a new connection, of which this node is that `side`, take the session from its closed
    /// one. `epoch` is the request's. Returns our position, or `None` if it may not.
    pub fn claim(&mut self, side: Side, epoch: u16) -> Option<Position> {
        let may = match side {
            Side::Dialled => self.is_initiator && epoch == self.epoch,
            Side::Accepted => !self.is_initiator && epoch > self.epoch,
        };
        let (true, Place::Held(stopped)) = (may, self.place) else {
            return None;
        };
        self.dialling &= side == Side::Accepted;
        (self.place, self.epoch) = (Place::Claimed, epoch);
        Some(Position {
            epoch,
            ..stopped.position
        })
    }

    /// Records that the connection that has claimed the session is established. Returns when the
    /// hold began, unless it has ended meanwhile.
    pub fn handle_established(&mut self) -> Option<Instant> {
        if self.place != Place::Claimed {
            return None;
        }
        (self.place, self.asked) = (Place::Open, false);
        self.hold.take().map(|hold| hold.since)
    }

    /// Records the end of an attempt from [`Action::Dial`] that has not claimed the session.
    pub fn handle_failed_attempt(&mut self, reason: Reason) {
        self.dialling = false;
        if let (Place::Held(_), Some(hold)) = (self.place, &mut self.hold) {
            hold.failed = !matches!(reason, Reason::Rejected(_));
            if !reason.allows_another_attempt() {
                hold.ending = Some(Ending::Closed(reason));
            }
        }
    }

    /// Returns the next action.
    pub fn poll(&mut self, config: &Config, now: Instant) -> Option<Action> {
        let hold = self.hold.filter(|_| !self.has_ended())?;
        let dial_at = self.dial_at(config);
        let ending = match hold.ending {
            Some(ending) => Some(ending),
            None if config
                .incarnation
                .is_some_and(|it| it != self.agreement.peer.stamp) =>
            {
                Some(Ending::Closed(Reason::PeerRestarted))
            }
            None if Self::expiry(&hold, config) <= now => Some(Ending::Expired),
            // A peer that fails while others answer is away on its own. If all were silent, as when
            // our own link is down, no other could use the credits.
            None if config.crowded && hold.others_heard && hold.failed => Some(Ending::Crowded),
            None => (dial_at.is_some() && self.epoch == u16::MAX).then_some(Ending::Expired),
        };
        if let Some(ending) = ending {
            self.end(ending);
            return Some(Action::End(hold.reason, ending));
        }
        dial_at.filter(|at| *at <= now)?;
        let interval = Duration(FIRST_INTERVAL.0 << hold.attempts.min(8)).min(PATIENCE);
        self.hold = Some(Hold {
            attempts: hold.attempts.saturating_add(1),
            dial_at: now.after(interval),
            others_heard: config.last_heard > hold.since,
            failed: false,
            ..hold
        });
        (self.dialling, self.epoch) = (true, self.epoch.saturating_add(self.is_initiator.into()));
        Some(Action::Dial(Redial {
            token: self.token,
            agreement: self.agreement,
            ours: Position {
                epoch: self.epoch,
                ..hold.stopped?.position
            },
            patience: if hold.attempts < QUICK_ATTEMPTS {
                PATIENCE
            } else {
                LATER_PATIENCE
            },
        }))
    }

    /// When [`Resume::poll`] will next have an action, if no event comes first.
    pub fn poll_timeout(&self, config: &Config) -> Option<Instant> {
        let expiry = Self::expiry(self.hold.as_ref().filter(|_| !self.has_ended())?, config);
        Some(self.dial_at(config).map_or(expiry, |at| at.min(expiry)))
    }

    /// When to start an attempt. An idle session makes none: a server may have thousands with dead
    /// clients, and on InfiniBand each attempt is a query to the subnet manager.
    fn dial_at(&self, config: &Config) -> Option<Instant> {
        let (Place::Held(stopped), Some(hold)) = (self.place, &self.hold) else {
            return None;
        };
        let wanted = stopped.has_transfers || self.asked || config.wanted;
        (wanted && !self.dialling).then_some(hold.dial_at)
    }

    fn expiry(hold: &Hold, config: &Config) -> Instant {
        let limit = if config.has_other_route {
            config.limit.min(SHORT_HOLD)
        } else {
            config.limit
        };
        let end = hold.since.after(limit);
        hold.stopped
            .and_then(|it| it.deadline)
            .map_or(end, |deadline| deadline.min(end))
    }
}
