// SPDX-License-Identifier: GPL-2.0

//! Closes and rejects: the log line for each, and a history of the latest. Nothing here sleeps.

use crate::base::folding::{Folded, Folding};
use crate::base::text::RateLimit;
use crate::base::time::Duration;
use crate::lnet::log::{self, Level};
use crate::os::alloc::BoxedSlice;
use crate::os::{self, new_spinlock, pin_data, pin_init, PinInit, Result, SpinLock};
use crate::proto::nid::Nid;
use crate::proto::phase::{Phase, Side};
use crate::proto::reason::{Reason, CAUSES, NEGOTIATION};
use crate::proto::resume::Ending;
use core::fmt;

const HISTORY: usize = 256;

/// The end of a connection, an attempt or a request.
#[derive(Clone, Copy)]
pub(crate) struct CloseRecord {
    pub(crate) peer: Nid,
    /// The connection's number, or 0 if none was created.
    pub(crate) conn: u64,
    pub(crate) side: Side,
    pub(crate) stage: Phase,
    pub(crate) reason: Reason,
    /// How long it was in that stage.
    pub(crate) after: Duration,
    /// The close is expected, so it goes only to the debug log and not to the console.
    pub(crate) routine: bool,
    /// It is a reject that only asks for lower limits.
    pub(crate) negotiation: bool,
}

impl CloseRecord {
    pub(crate) fn cause_index(&self) -> usize {
        if self.negotiation {
            NEGOTIATION
        } else {
            self.reason.cause_index()
        }
    }

    pub(crate) fn cause(&self) -> &'static str {
        CAUSES.get(self.cause_index()).copied().unwrap_or_default()
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Entry {
    /// Microseconds since 1970.
    pub(crate) time: u64,
    pub(crate) local: Nid,
    pub(crate) record: CloseRecord,
}

impl Entry {
    fn is_repeat_of(&self, other: &Self) -> bool {
        let key = |it: &Self| (it.record.peer, it.local, it.record.side, it.record.stage);
        key(self) == key(other) && self.record.reason.is_repeat_of(other.record.reason)
    }
}

impl fmt::Display for Entry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let CloseRecord {
            peer,
            side,
            stage,
            reason,
            after,
            ..
        } = self.record;
        let what = match side {
            _ if reason.is_timeout() => "Timed out RDMA with",
            Side::Dialled => "connection to",
            Side::Accepted => "connection from",
        };
        write!(
            f,
            "{}: {what} {peer} ({} for {after} s): {reason}",
            self.local,
            stage.name()
        )?;
        reason
            .remedy()
            .map_or(Ok(()), |remedy| write!(f, "; {remedy}"))
    }
}

struct Ring {
    entries: Folding<BoxedSlice<Option<Folded<Entry>>>>,
    /// One rate limit for each cause, so that a flood of one hides no other, and one for expired
    /// messages.
    rate_limits: [RateLimit; CAUSES.len() + 1],
}

#[pin_data]
pub(crate) struct History {
    #[pin]
    ring: SpinLock<Ring>,
}

impl History {
    /// May sleep.
    pub(crate) fn new() -> Result<impl PinInit<Self>> {
        let ring = Ring {
            entries: Folding::new(BoxedSlice::new(HISTORY)?),
            rate_limits: Default::default(),
        };
        Ok(pin_init!(Self { ring <- new_spinlock!(ring, "ko2iblnd::history") }))
    }

    pub(crate) fn record(&self, local: Nid, record: CloseRecord) {
        let mut ring = self.ring.lock();
        let entry = Entry {
            time: os::wall_clock_micros(),
            local,
            record,
        };
        ring.entries.push(entry, |old| entry.is_repeat_of(old));
        drop(ring);
        if record.routine {
            log::line(Level::Net, format_args!("{entry}"));
        } else {
            self.log_limited(record.reason.cause_index(), format_args!("{entry}"));
        }
    }

    /// Reports a message that never had a connection. `last` is how the latest attempt ended.
    pub(crate) fn expired(&self, local: Nid, peer: Nid, waited: Duration, last: Option<Reason>) {
        let last: &dyn fmt::Display = match &last {
            Some(reason) => reason,
            None => &"none has ended",
        };
        self.log_limited(CAUSES.len(), format_args!("{local}: Timed out tx for {peer}: no connection after {waited} s; last attempt: {last}"));
    }

    /// Reports a hold that has ended without its session being resumed.
    pub(crate) fn not_resumed(&self, local: Nid, peer: Nid, held: Duration, ending: Ending) {
        self.log_limited(
            CAUSES.len(),
            format_args!(
                "{local}: gave up resuming the connection to {peer} after {held} s: {ending}"
            ),
        );
    }

    /// Logs an error to the console, within the rate limit for `kind`. A suppressed line still goes
    /// to LNet's debug log.
    fn log_limited(&self, kind: usize, line: fmt::Arguments<'_>) {
        let admitted = self
            .ring
            .lock()
            .rate_limits
            .get_mut(kind)
            .and_then(|rate_limit| rate_limit.admit(os::now()));
        match admitted {
            Some(0) => log::line(Level::Error, line),
            Some(skipped) => log::line(
                Level::Error,
                format_args!("{line} ({skipped} similar not shown)"),
            ),
            None => log::line(Level::NetError, line),
        }
    }

    /// Iterates over the history, oldest first, dropping the lock between entries.
    pub(crate) fn entries(&self) -> impl Iterator<Item = Folded<Entry>> + '_ {
        let after = |number| self.ring.lock().entries.after(number);
        let end = self.ring.lock().entries.events();
        core::iter::successors(after(0), move |entry| after(entry.number))
            .take_while(move |entry| entry.number <= end)
    }
}
