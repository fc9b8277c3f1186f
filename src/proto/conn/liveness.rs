// SPDX-License-Identifier: GPL-2.0

//! Telling a dead or frozen peer from a slow one, by echoes that its driver answers without LNet.
//!
//! The watch ticks only while there is work. Silence is counted in ticks that ran while this node was
//! listening, so a node that is itself stalled blames nobody.

use crate::base::time::{Duration, Instant};
use crate::base::timer_wheel;

const TICKS: u64 = 10;
/// The time between ticks if silence is never to close a connection.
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

    /// The most that a tick takes, unless this node is stalled.
    fn longest_tick(self) -> Duration {
        self.tick().plus(timer_wheel::TICK)
    }

    /// It takes up to a tick to see that silence has begun, and another that it has lasted.
    fn is_spent(self, silence: Duration) -> bool {
        let slack = self.longest_tick().plus(self.longest_tick());
        self.0.is_some_and(|limit| silence.plus(slack) >= limit)
    }
}

/// What a tick finds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum TickResult {
    Nothing,
    Ask,
    Silent(Duration),
}

#[derive(Default)]
pub(super) struct Liveness {
    /// When the watch last ticked or began, while it runs.
    ticked: Option<Instant>,
    /// It has begun, and the caller has yet to hear so.
    wakeup: bool,
    /// Since the last tick a request of ours has been queued, and in the period before.
    sent: [bool; 2],
    /// Since the last tick a message has come, or a transfer has made progress.
    alive: bool,
    /// Nothing has come since our last request. A frozen node's adapter still acknowledges that.
    expecting: bool,
    /// A message has come since the last echo was asked for.
    heard: bool,
    silence: Duration,
}

/// The latest echo that we have asked for.
#[derive(Clone, Copy)]
pub(super) struct Echo {
    pub(super) asked: Instant,
    pub(super) unanswered: bool,
}

impl Liveness {
    /// A transfer has begun. It `expects` a sign of life even if it ends without one.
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

    /// `busy` says that transfers are waiting.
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
        // An echo holds a buffer until it is answered. A peer that is behind with this connection
        // sends a NOOP for each instead, so it is asked again as seldom as will do.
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
