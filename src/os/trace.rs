// SPDX-License-Identifier: GPL-2.0

//! The tracepoints of the system `ko2iblnd`. Any context.

use crate::bindings as c;
use crate::proto::nid::Nid;
use crate::proto::time::Span;
use crate::proto::wire::Message;

/// The connection that an event is about; number 0 stands for none.
pub(crate) struct Subject(c::o2ib_trace_id);

impl Subject {
    pub(crate) fn new(local: Nid, peer: Nid, conn: u64) -> Self {
        Self(c::o2ib_trace_id {
            local: local.0,
            peer: peer.0,
            conn,
        })
    }

    pub(crate) fn conn(&self, event: &str) {
        // SAFETY: The pointers are valid for the call, and the length is the string's.
        unsafe { c::o2ib_trace_conn(&self.0, event.as_ptr(), event.len()) };
    }

    pub(crate) fn message(&self, sent: bool, message: &Message<'_>, size: usize) {
        let kind = message.body.kind() as u8;
        // SAFETY: The pointer is valid for the call.
        unsafe { c::o2ib_trace_message(&self.0, sent, kind, message.credits, size as u32) };
    }

    pub(crate) fn credit_stall(&self, event: &str, waited: Span) {
        // SAFETY: The pointers are valid for the call, and the length is the string's.
        unsafe { c::o2ib_trace_credit_stall(&self.0, event.as_ptr(), event.len(), waited.0) };
    }

    pub(crate) fn timeout(&self, event: &str, waited: Span) {
        // SAFETY: The pointers are valid for the call, and the length is the string's.
        unsafe { c::o2ib_trace_timeout(&self.0, event.as_ptr(), event.len(), waited.0) };
    }
}
