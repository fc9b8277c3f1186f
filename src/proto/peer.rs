// SPDX-License-Identifier: GPL-2.0

//! The state machine of a peer: its connections, the messages that wait for one, and when to
//! connect.
//!
//! Events change the state at once, and leave anything that must call LNet or sleep to
//! [`Peer::poll`]. Call that when [`Peer::take_wakeup`] returns `true`, and at the time that
//! [`Peer::poll_timeout`] returns. `C` is a queue of the caller's handles on connections, and `Q` a
//! queue of its messages.

use super::channel::{Slot, Tx};
use super::conn::{Closed, Conn};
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

/// How long an idle peer's record is kept, for its back-off and its counters.
const LINGER: Duration = Duration::secs(60);

/// A handle on a connection.
pub trait Member: Clone {
    /// A number that is unique among the peer's connections.
    fn number(&self) -> u64;
}

/// The current settings and state of the peer's net.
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
    /// Adjusts the health status of a failure due to the peer being silent `since` then. If another
    /// node has been heard from meanwhile, the local interface works, so the peer is blamed.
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
    /// The peer has queued the message until there is a connection.
    Queued,
    /// This peer record has been removed from its net, so the caller must look up or create a new
    /// one.
    Retired(T),
}

/// The result of [`Peer::establish`].
#[derive(Debug)]
pub enum EstablishResult<C, Q> {
    /// Close this other connection, and call `establish` again.
    CloseFirst(C, Reason),
    /// The connection has been closed meanwhile.
    TooLate,
    /// Close the connection, because of a bug.
    Broken(Invariant),
    /// The connection is established. Dispatch these messages, which were waiting for it.
    Dispatch(Q),
}

/// What the caller must do for a peer.
pub enum Action<Q: Fifo> {
    /// Tell LNet that the peer is down, and was last alive at this time.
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

/// A snapshot of a peer's state.
#[derive(Clone, Copy, Debug)]
pub struct Summary {
    pub connections: usize,
    pub attempts: usize,
    /// A session with the peer has broken, and is waiting to be resumed.
    pub held: bool,
    pub waiting: usize,
    pub oldest: Duration,
    pub persistent: bool,
    pub failures: u32,
    pub reconnects: u64,
    pub last_reason: Option<Reason>,
    /// Connections and attempts that have ended with an error on either side.
    pub errors: u64,
    /// The reason and age of the latest established connection's close with an error. Unlike
    /// `last_reason`, later failed attempts do not overwrite it.
    pub last_loss: Option<(Reason, Duration)>,
}

/// The values that [`Summary::state`] returns.
pub const STATES: [&str; 5] = ["connected", "connecting", "backing_off", "idle", "held"];

impl Summary {
    pub fn state(&self) -> &'static str {
        let [connected, connecting, backing_off, idle, held] = STATES;
        match (self.connections, self.attempts) {
            (1.., _) => connected,
            _ if self.held => held,
            (0, 1..) => connecting,
            (0, 0) if self.is_listed() => backing_off,
            (0, 0) => idle,
        }
    }

    /// Whether it has no connection because of an error.
    pub fn is_down(&self) -> bool {
        self.connections == 0 && !self.held && self.last_reason.is_some_and(Reason::is_error)
    }

    /// Whether `lctl` should list the peer. Unlisted records are kept only for their back-off.
    pub fn is_listed(&self) -> bool {
        self.connections > 0
            || self.attempts > 0
            || self.waiting > 0
            || self.persistent
            || self.held
    }
}

#[derive(Default)]
pub struct Peer<C, Q> {
    /// Established connections. The next to be used is first.
    open: C,
    /// The peer's incarnation and protocol version on all of the `open` connections.
    incarnation: Option<(Incarnation, Version)>,
    /// Attempts in either direction.
    pending: C,
    waiting: Q,
    /// Messages to fail, and the failure to report for them.
    to_fail: Q,
    failure: Option<Failure>,
    /// If `failure` is due to an attempt that got no answer, when that wait began.
    silent_since: Option<Instant>,
    report_down: bool,
    /// See [`Peer::set_holding`].
    holding: bool,
    wakeup: bool,
    persistent: bool,
    retired: bool,
    dialler: Dialler,
    last_alive: Instant,
    last_used: Instant,
    /// How many times the peer has gone from having no connection to having one.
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

    /// The peer's established connections, then its attempts.
    pub fn conns(&self) -> impl Iterator<Item = &C::Value> {
        self.open.iter().chain(self.pending.iter())
    }

    pub fn summary(&self, now: Instant) -> Summary {
        Summary {
            connections: self.open.len(),
            attempts: self.pending.len(),
            held: self.holding,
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

    /// Keeps the peer connected from now on, whether or not a message is waiting.
    pub fn persist(&mut self) {
        (self.persistent, self.wakeup) = (true, true);
    }

    /// Says whether a session is [waiting to be resumed](super::resume). While one is, the peer is
    /// neither dialled anew nor reported down, and new messages wait. Call it before the
    /// [`Peer::close`] that begins a hold.
    pub fn set_holding(&mut self, holding: bool) {
        self.wakeup |= holding != self.holding;
        self.holding = holding;
    }

    pub fn is_holding(&self) -> bool {
        self.holding
    }

    /// Reports the peer down, if a hold that began for this `reason` has found no sign of it and
    /// nothing else has.
    pub fn handle_lost_hold(&mut self, reason: Reason) {
        self.report_down |= reason.is_error() && self.open.is_empty() && !self.holding;
    }

    /// Has [`Peer::take_wakeup`] return `true`.
    pub fn wake(&mut self) {
        self.wakeup = true;
    }

    /// Whether the peer should have a connection, even if a held session has nothing to settle.
    pub fn wants_connection(&self) -> bool {
        self.persistent || !self.waiting.is_empty()
    }

    /// The peer's incarnation, if it has a connection.
    pub fn incarnation(&self) -> Option<Incarnation> {
        self.incarnation
            .filter(|_| !self.open.is_empty())
            .map(|(stamp, _)| stamp)
    }

    /// Postpones the expiry of the record. Returns `false` if it has already retired.
    pub fn touch(&mut self, now: Instant) -> bool {
        self.last_used = now;
        !self.retired
    }

    /// Chooses one of the established connections, round robin.
    #[inline(always)]
    pub fn next_conn(&mut self) -> Option<C::Value> {
        let conn = self.open.iter().next().cloned()?;
        if self.open.len() > 1 {
            self.open
                .pop()
                .into_iter()
                .for_each(|it| self.open.push(it));
        }
        Some(conn)
    }

    /// Chooses a connection for a message, or queues it if there is none. Calls `now`
    /// only if the message has to wait.
    pub fn send(
        &mut self,
        mut tx: Q::Node,
        now: impl FnOnce() -> Instant,
    ) -> Route<C::Value, Q::Node> {
        if let Some(conn) = self.next_conn() {
            return Route::Via(conn, tx);
        }
        if self.retired {
            return Route::Retired(tx);
        }
        tx.state_mut().began = now();
        self.wakeup |= self.waiting.is_empty();
        self.waiting.push(tx);
        Route::Queued
    }

    /// Adds an incoming or outgoing attempt. After an error the caller must close it.
    pub fn handle_attempt(&mut self, member: C::Node) -> Result<(), Reason> {
        self.pending.push(member);
        if self.retired {
            return Err(Reason::Shutdown);
        }
        Ok(())
    }

    /// Records that an [`Action::Dial`] failed before an attempt could be created.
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
        // Close connections to an earlier incarnation or version first, so that no answer to the
        // new one is sent on them.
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
        if conn.side() == Side::Dialled && !conn.is_resumption() {
            self.dialler.succeeded();
        }
        self.connects = self.connects.saturating_add(self.open.is_empty().into());
        self.open.push(member);
        (self.incarnation, self.report_down) = (incarnation, false);
        self.wakeup |= self.holding;
        EstablishResult::Dispatch(core::mem::take(&mut self.waiting))
    }

    /// Stops all use of the connection or attempt with this `number`. The caller must then
    /// disconnect and destroy it. Returns `None` if it is closing already.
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
        if closed.is_retry {
            (self.last_used, self.wakeup) = (now, true);
        } else {
            self.ended(reason, closed.reaction, closed.after, now, random);
        }
        Some(closed)
    }

    /// Marks the waiting messages as failed. The caller then closes all present [`Peer::conns`],
    /// and calls [`Peer::end_clear`].
    pub fn begin_clear(&mut self, reason: Reason) {
        self.fail_waiting(reason.failure());
        self.dialler = Dialler::default();
    }

    /// Resets the back-off that the closes since [`Peer::begin_clear`] have caused. Returns the
    /// messages to fail.
    pub fn end_clear(&mut self) -> Option<(Q, Failure)> {
        if self.is_unconnected() {
            self.dialler = Dialler::default();
        }
        self.wakeup = true;
        self.take_failed()
    }

    /// Makes the record refuse messages and stop connecting. The caller should then clear it.
    pub fn retire(&mut self) {
        self.retired = true;
    }

    /// Retires the record and returns `true`, unless it has been used since [`Action::Retire`].
    pub fn retire_if_idle(&mut self, now: Instant) -> bool {
        let expired = self.has_expired(now);
        self.retired |= expired;
        expired
    }

    /// Whether an event since the last call needs [`Peer::poll`] to be called at once.
    pub fn take_wakeup(&mut self) -> bool {
        core::mem::take(&mut self.wakeup)
    }

    /// Returns the next action. A peer is reported down before its messages are failed.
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
                failure: config.blame(failure, tx.state().began),
                waited: now.since(tx.state().began),
                last: self.last_reason,
                tx,
            });
        }
        if self.retired {
            return None;
        }
        // Connect to a persistent peer only once the interface has started, since LNet cannot take
        // its messages before.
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

    /// When [`Peer::poll`] will next have an action, if no event comes first.
    pub fn poll_timeout(&self, config: &Config) -> Option<Instant> {
        let times = [
            self.dialler.due(self.need()),
            self.expiry(config),
            self.retirement(),
        ];
        times.into_iter().flatten().min().filter(|_| !self.retired)
    }

    fn need(&self) -> Option<Need> {
        if self.retired || self.holding || !self.open.is_empty() {
            None
        } else if !self.waiting.is_empty() {
            Some(Need::Demand)
        } else {
            self.persistent.then_some(Need::Background)
        }
    }

    fn waiting_since(&self) -> Option<Instant> {
        self.waiting.iter().next().map(|tx| tx.state().began)
    }

    /// When the oldest message will have waited too long.
    fn expiry(&self, config: &Config) -> Option<Instant> {
        Some(
            self.waiting_since()?
                .after(dial::waiting_timeout(config.timeout)),
        )
    }

    fn is_unconnected(&self) -> bool {
        self.open.is_empty() && self.pending.is_empty() && !self.dialler.is_busy() && !self.holding
    }

    /// When the record may be removed, if it is idle and stays so.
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

    /// Accounts for the end of a connection or attempt. `reaction` is given for an outgoing attempt
    /// that was never established. `took` is the time spent in its last phase.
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
