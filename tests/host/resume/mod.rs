// SPDX-License-Identifier: GPL-2.0

//! Holding a session after a break: its handshake, its limits and its state machine.

mod handshake;
mod limits;
mod machine;
