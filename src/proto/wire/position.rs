// SPDX-License-Identifier: GPL-2.0

//! What a handshake that resumes a session carries in place of the usual fields.

use super::Params;

/// In the credit field of a CONNREQ or CONNACK: "this resumes a session".
pub const RESUMING: u8 = 0x81;

/// Names one session between two nodes. The accepting side draws it at random, and it is never 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Token(pub u64);

/// Where one side of a session stood when its queue pair stopped.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Position {
    /// The number of the attempt to resume. It only rises.
    pub epoch: u16,
    /// The credits that the other side may spend.
    pub granted: u16,
    /// The count of the session's messages that it has received, modulo 2^32.
    pub received: u32,
}

impl From<Params> for Position {
    fn from(params: Params) -> Self {
        Self {
            epoch: params.depth,
            granted: params.max_frags,
            received: params.max_message,
        }
    }
}

impl From<Position> for Params {
    fn from(position: Position) -> Self {
        Self {
            depth: position.epoch,
            max_frags: position.granted,
            max_message: position.received,
        }
    }
}
