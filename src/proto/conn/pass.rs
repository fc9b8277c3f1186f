// SPDX-License-Identifier: GPL-2.0

//! The order and the budget of a scheduler's pass over one connection.
//!
//! A pass runs under the connection's lock, and collects *jobs*: calls to LNet, which the scheduler
//! makes after dropping that lock.

use crate::proto::reason::Reason;

/// The most jobs that one pass collects.
pub const BUDGET: usize = 64;

/// What came of asking for one completion.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Polled {
    /// No completion is waiting.
    Empty,
    /// The completion needs nothing from LNet.
    Handled,
    /// The completion is a message that has become a job.
    Job,
}

/// The steps of a pass, which the driver implements for an established connection.
pub trait Steps {
    /// Gives the session one completion. Send completions come before receive completions.
    fn poll_one(&mut self) -> Result<Polled, Reason>;

    /// Makes a job of one transfer that has ended, and says whether there was one.
    fn finish_one(&mut self) -> bool;

    /// Posts everything that credits and the send queue allow.
    fn post_queued(&mut self) -> Result<(), Reason>;
}

/// Runs one pass. Returns `true` if the budget ran out, so that another pass is needed even without
/// a new completion.
///
/// A finished transfer keeps its slot until it has become a job, although the peer has its answer
/// and may have sent the next request. So finished transfers are collected before each completion
/// is taken: otherwise that request might find no free slot.
pub fn run(steps: &mut impl Steps) -> Result<bool, Reason> {
    let mut room = BUDGET;
    while room > 0 {
        let polled = if steps.finish_one() {
            Polled::Job
        } else {
            steps.poll_one()?
        };
        match polled {
            Polled::Empty => break,
            Polled::Handled => {}
            Polled::Job => room = room.saturating_sub(1),
        }
    }
    steps.post_queued()?;
    while room > 0 && steps.finish_one() {
        room = room.saturating_sub(1);
    }
    Ok(room == 0)
}
