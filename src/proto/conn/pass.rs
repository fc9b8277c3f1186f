// SPDX-License-Identifier: GPL-2.0

//! The order and the budget of a scheduler's pass over one connection.
//!
//! A pass runs under the connection's lock. It collects the transfers that have ended and the
//! messages for LNet, which the scheduler hands over after dropping that lock.

use crate::proto::reason::Reason;

/// The most messages for LNet that one pass collects.
pub const BUDGET: usize = 64;

/// What came of asking for one received message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Polled {
    /// No message is waiting.
    Empty,
    /// The message needs nothing from LNet.
    Handled,
    /// The message has been collected, to be answered after the pass.
    Collected,
}

/// The steps of a pass, which the driver implements for an established connection.
pub trait Steps {
    /// Gives the session every send completion that is waiting.
    fn retire_sends(&mut self);

    /// Gives the session one received message.
    fn receive_one(&mut self) -> Result<Polled, Reason>;

    /// Posts everything that credits and the send queue allow.
    fn post_queued(&mut self) -> Result<(), Reason>;
}

/// Runs one pass. Returns `true` if the budget ran out, so that another pass is needed even without
/// a new completion.
///
/// A transfer keeps its slot until its last SEND is retired, although the peer has that answer and
/// may have sent the next request. So sends are retired first: otherwise that request might find no
/// free slot.
#[inline(always)]
pub fn run(steps: &mut impl Steps) -> Result<bool, Reason> {
    steps.retire_sends();
    let mut room = BUDGET;
    while room > 0 {
        match steps.receive_one()? {
            Polled::Empty => break,
            Polled::Handled => {}
            Polled::Collected => room = room.wrapping_sub(1),
        }
    }
    steps.post_queued()?;
    Ok(room == 0)
}
