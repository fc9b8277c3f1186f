// SPDX-License-Identifier: GPL-2.0

//! The protocol code's tests, in one program so that they link once.
//!
//! Expected values come from the protocol's definition and from messages captured between C
//! drivers, never from the code under test.

mod adapter;
mod admit;
mod channel;
mod closable_count;
mod counted;
mod credits;
mod dial;
mod folding;
mod frags;
mod handshake;
mod lifecycle;
mod linkage;
mod list;
mod names;
mod negotiated;
mod posted;
mod queue;
mod reason;
mod resume;
mod ring;
mod route;
mod shortage;
mod sim;
mod sizing;
mod srq_target;
mod support;
mod table;
mod text;
mod timer_wheel;
mod tunables;
mod wire;
mod wire_extensions;
mod wire_properties;

/// As much of the kernel's bindings as the code under [`queue`] uses.
mod bindings {
    pub use std::ffi;
}
