// SPDX-License-Identifier: GPL-2.0

//! Telling a dead or frozen peer from a slow one, by echoes that its driver answers without LNet.
//!
//! The check ticks only while work is outstanding. Silence counts only in ticks during which this
//! node could receive, so a node that is itself stalled does not blame its peer.

use crate::base::time::{Duration, Instant};
use crate::base::timer_wheel;

const TICKS: u64 = 10;
/// The time between ticks if no echo timeout is set.
const DEFAULT_TICK: Duration = Duration::secs(1);
/// How often the round trip is sampled under steady traffic, and under sparse traffic.
const BUSY_SAMPLING: Duration = Duration::secs(2);
const SPARSE_SAMPLING: Duration = Duration::secs(60);

/// The time within which a silent peer must be noticed, if there is one.
#[derive(Clone, Copy, Debug)]
pub struct EchoTimeout(pub Option<Duration>);

impl EchoTimeout {
    pub fn tick(self) -> Duration {
        self.0
            .map_or(DEFAULT_TICK, |limit| Duration(limit.0 / TICKS))
    }

    /// The longest time between two ticks, unless this node is stalled.
    fn longest_tick(self) -> Duration {
        self.tick().plus(timer_wheel::TICK)
    }

    /// Whether `silence` has reached the timeout. Allows one tick for noticing that the silence has
    /// begun, and another for noticing that it has lasted.
    fn is_spent(self, silence: Duration) -> bool {
        let slack = self.longest_tick().plus(self.longest_tick());
        self.0.is_some_and(|limit| silence.plus(slack) >= limit)
    }
}

/// What the caller must do after a tick: nothing, send an ECHO_REQ, or close because the peer has
/// been silent this long.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum TickResult {
    Nothing,
    Ask,
    Silent(Duration),
}

#[derive(Default)]
pub(super) struct Liveness {
    /// The time of the last tick, or of the start of ticking. `None` while there is no work.
    ticked: Option<Instant>,
    /// Ticking has started, and the caller has yet to be told to set its timer.
    wakeup: bool,
    /// Whether a transfer has begun since the last tick, and whether one did in the period before.
    sent: [bool; 2],
    /// Since the last tick a message has arrived, or a transfer has made progress.
    alive: bool,
    /// No message has arrived since our last request. Its send completion proves nothing, since a
    /// frozen node's adapter still acknowledges it.
    expecting: bool,
    /// A message has arrived since our last ECHO_REQ was queued.
    heard: bool,
    silence: Duration,
}

/// The state of our latest ECHO_REQ.
#[derive(Clone, Copy)]
pub(super) struct Echo {
    pub(super) asked: Instant,
    pub(super) unanswered: bool,
}

impl Liveness {
    /// Records that a transfer has begun. If `expects`, ticking goes on until a message arrives
    /// from the peer, even if the transfer ends first.
    pub(super) fn work(&mut self, expects: bool, now: Instant) {
        self.sent[0] = true;
        self.expecting |= expects;
        if self.ticked.is_none() {
            (self.ticked, self.wakeup, self.alive) = (Some(now), true, false);
        }
    }

    pub(super) fn progress(&mut self) {
        self.alive = true;
    }

    pub(super) fn heard(&mut self) {
        (self.alive, self.expecting, self.silence) = (true, false, Duration(0));
        self.heard = true;
    }

    pub(super) fn take_wakeup(&mut self) -> bool {
        core::mem::take(&mut self.wakeup)
    }

    pub(super) fn silence(&self) -> Duration {
        self.silence
    }

    pub(super) fn next_tick(&self, timeout: EchoTimeout) -> Option<Instant> {
        self.ticked.map(|ticked| ticked.after(timeout.tick()))
    }

    /// Runs one tick. `busy` says that transfers are outstanding, and `listening` whether this node
    /// would have seen a message from the peer.
    pub(super) fn tick(
        &mut self,
        timeout: EchoTimeout,
        busy: bool,
        Echo { asked, unanswered }: Echo,
        listening: impl FnOnce() -> bool,
        now: Instant,
    ) -> TickResult {
        let lap = now.since(self.ticked.unwrap_or(now));
        let ([sent, sent_before], waiting) = (self.sent, busy || self.expecting);
        self.sent = [false, sent];
        self.ticked = (waiting || sent).then_some(now);
        if core::mem::take(&mut self.alive) || !waiting {
            self.silence = Duration(0);
            let period = if sent_before || busy {
                BUSY_SAMPLING
            } else {
                SPARSE_SAMPLING
            };
            let due = asked == Instant::PAST || now.since(asked) >= period;
            return self.ask_if(due && (sent || busy) && !unanswered);
        }
        if listening() {
            self.silence = self.silence.plus(lap.min(timeout.longest_tick()));
        }
        if timeout.is_spent(self.silence) {
            return TickResult::Silent(self.silence);
        }
        // An ECHO_REQ occupies one of the peer's receive buffers until it is answered. A peer that
        // is behind with this connection sends a NOOP instead of the answer. So repeat an
        // unanswered request only if the peer has been heard since, and about half of the timeout
        // has passed in silence.
        let is_late = timeout.is_spent(self.silence.plus(self.silence));
        self.ask_if(!unanswered || (self.heard && is_late))
    }

    fn ask_if(&mut self, due: bool) -> TickResult {
        self.heard &= !due;
        if due {
            TickResult::Ask
        } else {
            TickResult::Nothing
        }
    }
}
