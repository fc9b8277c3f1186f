// SPDX-License-Identifier: GPL-2.0

//! The tracepoints of the system `ko2iblnd`. Any context.

use crate::base::time::Duration;
use crate::bindings as c;

/// The connection that an event is about; number 0 stands for none.
pub(crate) struct Subject(c::o2ib_trace_id);

impl Subject {
    pub(crate) fn new(local: u64, peer: u64, conn: u64) -> Self {
        Self(c::o2ib_trace_id { local, peer, conn })
    }

    pub(crate) fn conn(&self, event: &str) {
        // SAFETY: The pointers are valid for the call, and the length is the string's.
        unsafe { c::o2ib_trace_conn(&self.0, event.as_ptr(), event.len()) };
    }

    pub(crate) fn message(&self, sent: bool, kind: u8, credits: u8, size: usize) {
        // SAFETY: The pointer is valid for the call.
        unsafe { c::o2ib_trace_message(&self.0, sent, kind, credits, size as u32) };
    }

    pub(crate) fn credit_stall(&self, event: &str, waited: Duration) {
        // SAFETY: The pointers are valid for the call, and the length is the string's.
        unsafe { c::o2ib_trace_credit_stall(&self.0, event.as_ptr(), event.len(), waited.0) };
    }

    pub(crate) fn timeout(&self, event: &str, waited: Duration) {
        // SAFETY: The pointers are valid for the call, and the length is the string's.
        unsafe { c::o2ib_trace_timeout(&self.0, event.as_ptr(), event.len(), waited.0) };
    }
}
