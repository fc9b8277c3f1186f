// SPDX-License-Identifier: GPL-2.0

//! Plain types and arithmetic that every layer may use. They know neither the kernel nor the wire.

#![forbid(unsafe_code)]
#![deny(clippy::arithmetic_side_effects, clippy::indexing_slicing)]

pub mod adapter;
pub mod closable_count;
pub mod cm;
pub mod errno;
pub mod fifo;
pub mod folding;
pub mod frags;
pub mod interface;
pub mod linkage;
pub mod posted;
pub mod queues;
pub mod ring;
pub mod shortage;
pub mod srq_target;
pub mod table;
pub mod text;
pub mod time;
pub mod timer_wheel;

/// Tells the compiler that the branch which calls this is seldom taken.
#[cold]
pub fn unlikely() {}
