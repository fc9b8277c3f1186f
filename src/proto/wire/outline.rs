// SPDX-License-Identifier: GPL-2.0

//! Finding the fields of a decoded message again, after its buffer has been to LNet and back.

use super::*;

const COOKIE_SIZE: usize = 8;
const REQUEST_MEMORY_AT: usize = PAYLOAD_AT + COOKIE_SIZE;
const PUT_SINK_AT: usize = HEADER_SIZE + 2 * COOKIE_SIZE;

/// What decoding found out about a message that needs an answer. It does not borrow the buffer, and
/// using it repeats neither the checksum nor the validation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outline {
    /// Its payload of `len` bytes begins at [`PAYLOAD_AT`].
    Immediate {
        len: u16,
    },
    PutReq,
    GetReq(Order),
    PutAck(Order),
    PullReq(Order),
}

impl Outline {
    /// The RDMA descriptor in the message. `bytes` is the buffer that the message was decoded from.
    pub fn descriptor(self, bytes: &[u8]) -> Option<Descriptor<'_>> {
        let (at, order) = match self {
            Self::GetReq(order) | Self::PullReq(order) => (REQUEST_MEMORY_AT, order),
            Self::PutAck(order) => (PUT_SINK_AT, order),
            Self::Immediate { .. } | Self::PutReq => return None,
        };
        Reader::new(bytes.get(at..)?, order)
            .unchecked_descriptor(Malformed::Short(bytes.len()))
            .ok()
    }
}
