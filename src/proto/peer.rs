// SPDX-License-Identifier: GPL-2.0

//! The life of a peer: its connections, the messages that wait for one, and when to dial.
//!
//! Events change the state at once, and leave whatever must call LNet or sleep to [`Peer::poll`].
//! That is due after an event that sets [`Peer::take_wakeup`], and at [`Peer::poll_timeout`].
//! `C` is a queue of the caller's handles on connections, and `Q` a queue of its messages.

use super::channel::Slot;
use super::conn::{Closed, Conn, Tx};
use super::dial::{self, Dialler, Need};
use super::handshake::{Offer, Reaction};
use super::invariant::Invariant;
use super::nid::Incarnation;
use super::outcome::{Failure, Health};
use super::phase::{Phase, Side};
use super::reason::Reason;
use super::wire::Version;
use crate::base::errno::Errno;
use crate::base::fifo::Fifo;
use crate::base::time::{Duration, Instant};
use core::ops::DerefMut;

/// How long an idle record is kept, for its back-off and its counts.
const LINGER: Duration = Duration::secs(60);

/// A handle on a connection.
pub trait Member: Clone {
    /// No two of a peer's connections have the same.
    fn number(&self) -> u64;
}

/// The settings of the moment.
#[derive(Clone, Copy, Debug)]
pub struct Config {
    pub timeout: Duration,
    pub conns_per_peer: u16,
    /// The queue depth to offer.
    pub depth: u16,
    /// LNet has finished starting the interface.
    pub active: bool,
    /// When the interface last exchanged a packet with any other node.
    pub last_heard: Instant,
}

impl Config {
    /// Who is at fault if a peer has been silent `since` then. If other peers have been heard, it is
    /// plainly not this interface.
    fn blame(&self, failure: Failure, since: Instant) -> Failure {
        if self.last_heard > since {
            return Failure(failure.0, Health::RemoteDropped);
        }
        failure
    }
}

/// Where a message goes.
#[derive(Debug)]
pub enum Route<C, T> {
    Via(C, T),
    /// The peer keeps it until there is a connection.
    Queued,
    /// This record has left its net, so the message needs a new one.
    Retired(T),
}

/// What comes of establishing a connection.
#[derive(Debug)]
pub enum EstablishResult<C, Q> {
    /// Close this other connection, and ask again.
    CloseFirst(C, Reason),
    /// It has been closed meanwhile.
    TooLate,
    /// Close it, because of a bug.
    Broken(Invariant),
    /// It is established. Send these messages anew.
    Dispatch(Q),
}

/// What the caller must do for a peer.
pub enum Action<Q: Fifo> {
    /// Tell LNet that the peer is down, and was last alive then.
    ReportDown(Instant),
    Fail(Q, Failure),
    /// Fail a message that has waited too long. `last` is how the latest attempt ended.
    Expire {
        tx: Q::Node,
        failure: Failure,
        waited: Duration,
        last: Option<Reason>,
    },
    /// Start an attempt, which leads to [`Peer::handle_attempt`] or [`Peer::handle_dial_failure`].
    Dial(Offer),
    /// Call [`Peer::retire_if_idle`], with the net's table locked.
    Retire,
}

/// How a peer stands.
#[derive(Clone, Copy, Debug)]
pub struct Summary {
    pub connections: usize,
    pub attempts: usize,
    pub waiting: usize,
    pub oldest: Duration,
    pub persistent: bool,
    pub failures: u32,
    pub reconnects: u64,
    pub last_reason: Option<Reason>,
    /// Connections and attempts that have ended in trouble.
    pub errors: u64,
    /// Why the latest connection to end in trouble did, and how long ago. The attempts that follow
    /// do not hide it.
    pub last_loss: Option<(Reason, Duration)>,
}

/// What [`Summary::state`] gives.
pub const STATES: [&str; 4] = ["connected", "connecting", "backing_off", "idle"];

impl Summary {
    pub fn state(&self) -> &'static str {
        let [connected, connecting, backing_off, idle] = STATES;
        match (self.connections, self.attempts) {
            (1.., _) => connected,
            (0, 1..) => connecting,
            (0, 0) if self.is_listed() => backing_off,
            (0, 0) => idle,
        }
    }

    /// Whether it has no connection because of an error.
    pub fn is_down(&self) -> bool {
        self.connections == 0 && self.last_reason.is_some_and(Reason::is_error)
    }

    /// Whether `lctl` should know of it. The others are kept only for their back-off.
    pub fn is_listed(&self) -> bool {
        self.connections > 0 || self.attempts > 0 || self.waiting > 0 || self.persistent
    }
}

#[derive(Default)]
pub struct Peer<C, Q> {
    /// Established connections. The next to be used is first.
    open: C,
    /// The life and protocol version of the peer that all of those are with.
    incarnation: Option<(Incarnation, Version)>,
    /// Attempts in either direction.
    pending: C,
    waiting: Q,
    /// Messages to fail, and how.
    to_fail: Q,
    failure: Option<Failure>,
    /// When the attempt began, if the verdict rests on its silence.
    silent_since: Option<Instant>,
    report_down: bool,
    wakeup: bool,
    persistent: bool,
    retired: bool,
    dialler: Dialler,
    last_alive: Instant,
    last_used: Instant,
    /// Times that it has gone from no connection to one.
    connects: u64,
    last_reason: Option<Reason>,
    errors: u64,
    last_loss: Option<(Reason, Instant)>,
}

impl<C: Fifo<Value: Member>, Q: Fifo<Value: Tx>> Peer<C, Q> {
    pub fn new(now: Instant) -> Self {
        Self {
            last_used: now,
            ..Self::default()
        }
    }

    /// Its connections, then its attempts.
    pub fn conns(&self) -> impl Iterator<Item = &C::Value> {
        self.open.iter().chain(self.pending.iter())
    }

    pub fn summary(&self, now: Instant) -> Summary {
        Summary {
            connections: self.open.len(),
            attempts: self.pending.len(),
            waiting: self.waiting.len(),
            oldest: now.since(self.waiting_since().unwrap_or(now)),
            persistent: self.persistent,
            failures: self.dialler.failures(),
            reconnects: self.connects.saturating_sub(1),
            last_reason: self.last_reason,
            errors: self.errors,
            last_loss: self.last_loss.map(|(reason, at)| (reason, now.since(at))),
        }
    }

    /// Keeps it connected from now on, whether or not a message waits.
    pub fn persist(&mut self) {
        (self.persistent, self.wakeup) = (true, true);
    }

    /// Keeps the record for a while longer, unless it has already retired.
    pub fn touch(&mut self, now: Instant) -> bool {
        self.last_used = now;
        !self.retired
    }

    /// Connections take turns. The time is asked for only if the message has to wait.
    pub fn send(
        &mut self,
        mut tx: Q::Node,
        now: impl FnOnce() -> Instant,
    ) -> Route<C::Value, Q::Node> {
        if let Some(next) = self.open.pop() {
            let conn = C::Value::clone(&next);
            self.open.push(next);
            return Route::Via(conn, tx);
        }
        if self.retired {
            return Route::Retired(tx);
        }
        tx.set_queued(now());
        self.wakeup |= self.waiting.is_empty();
        self.waiting.push(tx);
        Route::Queued
    }

    /// Takes on an attempt in either direction. After an error the caller must close it.
    pub fn handle_attempt(&mut self, member: C::Node) -> Result<(), Reason> {
        self.pending.push(member);
        if self.retired {
            return Err(Reason::Shutdown);
        }
        Ok(())
    }

    /// An [`Action::Dial`] did not get as far as an attempt.
    pub fn handle_dial_failure(&mut self, reason: Reason, now: Instant, random: u32) {
        self.ended(reason, Some(Reaction::GiveUp), Duration(0), now, random);
    }

    /// Starts using the attempt with this `number`, after [`Conn::prepare`].
    pub fn establish<S>(
        &mut self,
        number: u64,
        conn: &mut Conn<S, Q>,
        now: Instant,
    ) -> EstablishResult<C::Value, Q>
    where
        S: DerefMut<Target = [Slot<Q::Node>]>,
    {
        let Some(agreement) = conn.prepared() else {
            return EstablishResult::TooLate;
        };
        // First, so that no answer to the peer's new life goes to its old one.
        let incarnation = Some((agreement.peer.stamp, agreement.version));
        if let Some(old) = self
            .open
            .iter()
            .next()
            .filter(|_| self.incarnation != incarnation)
        {
            return EstablishResult::CloseFirst(old.clone(), Reason::PeerRestarted);
        }
        let Some(member) = self.pending.remove(|other| other.number() == number) else {
            return EstablishResult::Broken(Invariant::Membership);
        };
        conn.establish(now);
        if conn.side() == Side::Dialled {
            self.dialler.succeeded();
        }
        self.connects = self.connects.saturating_add(self.open.is_empty().into());
        self.open.push(member);
        (self.incarnation, self.report_down) = (incarnation, false);
        EstablishResult::Dispatch(core::mem::take(&mut self.waiting))
    }

    /// Stops all use of the connection or attempt with this `number`, unless it is closing
    /// already. The caller must then take it apart.
    pub fn close<S>(
        &mut self,
        number: u64,
        conn: &mut Conn<S, Q>,
        reason: Reason,
        now: Instant,
        random: u32,
    ) -> Option<Closed>
    where
        S: DerefMut<Target = [Slot<Q::Node>]>,
    {
        let closed = conn.close(reason, now)?;
        let is_it = |other: &C::Value| other.number() == number;
        if closed.stage == Phase::Established {
            self.open.remove(is_it);
            if reason.is_trouble() {
                self.last_loss = Some((reason, now));
            }
            if self.open.is_empty() {
                self.dialler
                    .lost(closed.after, reason.is_error(), now, random);
            }
        } else {
            self.pending.remove(is_it);
        }
        self.last_alive = self.last_alive.max(closed.last_alive);
        self.ended(reason, closed.reaction, closed.after, now, random);
        Some(closed)
    }

    /// Gives up on the messages that are waiting. The caller then closes all its present
    /// [`Peer::conns`], and calls [`Peer::end_clear`].
    pub fn begin_clear(&mut self, reason: Reason) {
        self.fail_waiting(reason.failure());
        self.dialler = Dialler::default();
    }

    /// Those closes are not held against the peer. Gives the messages to fail.
    pub fn end_clear(&mut self) -> Option<(Q, Failure)> {
        if self.is_unconnected() {
            self.dialler = Dialler::default();
        }
        self.wakeup = true;
        self.take_failed()
    }

    /// From now on it takes no message and dials no more. The caller should clear it.
    pub fn retire(&mut self) {
        self.retired = true;
    }

    /// Says whether it has now retired. It has not if it has been used since [`Action::Retire`].
    pub fn retire_if_idle(&mut self, now: Instant) -> bool {
        let expired = self.has_expired(now);
        self.retired |= expired;
        expired
    }

    /// Whether an event has made [`Peer::poll`] due at once.
    pub fn take_wakeup(&mut self) -> bool {
        core::mem::take(&mut self.wakeup)
    }

    /// The next thing to do. LNet hears that the peer is down before it gets a message back.
    pub fn poll(&mut self, config: &Config, now: Instant) -> Option<Action<Q>> {
        if core::mem::take(&mut self.report_down) {
            return Some(Action::ReportDown(self.last_alive));
        }
        if let Some((messages, failure)) = self.take_failed() {
            let failure = self
                .silent_since
                .map_or(failure, |since| config.blame(failure, since));
            return Some(Action::Fail(messages, failure));
        }
        if self.expiry(config).is_some_and(|expiry| expiry <= now) {
            let tx = self.waiting.pop()?;
            let failure = Failure(Errno::ETIMEDOUT, Health::NetworkTimeout);
            return Some(Action::Expire {
                failure: config.blame(failure, tx.queued()),
                waited: now.since(tx.queued()),
                last: self.last_reason,
                tx,
            });
        }
        if self.retired {
            return None;
        }
        // LNet cannot take what a persistent peer sends until the interface has started.
        let need = self
            .need()
            .filter(|need| *need == Need::Demand || config.active);
        match self
            .dialler
            .next(need, config.conns_per_peer, config.depth, now)
        {
            Some(offer) => Some(Action::Dial(offer)),
            None => self.has_expired(now).then_some(Action::Retire),
        }
    }

    /// When [`Peer::poll`] will next have something, if no event comes first.
    pub fn poll_timeout(&self, config: &Config) -> Option<Instant> {
        let times = [
            self.dialler.due(self.need()),
            self.expiry(config),
            self.retirement(),
        ];
        times.into_iter().flatten().min().filter(|_| !self.retired)
    }

    fn need(&self) -> Option<Need> {
        if self.retired || !self.open.is_empty() {
            None
        } else if !self.waiting.is_empty() {
            Some(Need::Demand)
        } else {
            self.persistent.then_some(Need::Background)
        }
    }

    fn waiting_since(&self) -> Option<Instant> {
        self.waiting.iter().next().map(Tx::queued)
    }

    /// When the oldest message will have waited too long.
    fn expiry(&self, config: &Config) -> Option<Instant> {
        Some(
            self.waiting_since()?
                .after(dial::waiting_timeout(config.timeout)),
        )
    }

    fn is_unconnected(&self) -> bool {
        self.open.is_empty() && self.pending.is_empty() && !self.dialler.is_busy()
    }

    /// When the record may go, if it stays as it is.
    fn retirement(&self) -> Option<Instant> {
        let idle = self.is_unconnected()
            && self.need().is_none()
            && self.to_fail.is_empty()
            && !self.report_down;
        idle.then(|| self.last_used.after(LINGER))
    }

    fn has_expired(&self, now: Instant) -> bool {
        self.retirement().is_some_and(|at| at <= now)
    }

    fn fail_waiting(&mut self, failure: Failure) {
        (self.failure, self.silent_since) = (Some(failure), None);
        self.waiting.drain().for_each(|tx| self.to_fail.push(tx));
    }

    fn take_failed(&mut self) -> Option<(Q, Failure)> {
        let failure = self.failure.take().filter(|_| !self.to_fail.is_empty())?;
        Some((core::mem::take(&mut self.to_fail), failure))
    }

    /// `reaction` is for an attempt that we dialled and that never became a connection. Its last
    /// phase `took` that long.
    fn ended(
        &mut self,
        reason: Reason,
        reaction: Option<Reaction>,
        took: Duration,
        now: Instant,
        random: u32,
    ) {
        let gave_up = reaction.is_some_and(|reaction| self.dialler.failed(reaction, now, random));
        if gave_up && self.is_unconnected() {
            self.fail_waiting(reason.failure());
            self.silent_since = reason
                .is_silence()
                .then(|| Instant(now.0.saturating_sub(took.0)));
        }
        let retrying = reaction.is_some() && !gave_up;
        self.report_down |= reason.is_error() && self.is_unconnected() && !retrying;
        if !(retrying && matches!(reaction, Some(Reaction::Lower(_)))) {
            self.last_reason = Some(reason);
        }
        let failed = reason.is_trouble() && !retrying;
        self.errors = self.errors.saturating_add(failed.into());
        (self.last_used, self.wakeup) = (now, true);
    }
}
