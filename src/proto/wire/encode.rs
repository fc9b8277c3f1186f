// SPDX-License-Identifier: GPL-2.0

//! Turning a message into bytes.

use super::bytes::{sum_of, Writer};
use super::*;

impl Message<'_> {
    /// Writes all but [`Body::payload`] and gives the length, or `None` if `out` is too small.
    ///
    /// The length field and the checksum cover the payload, which the caller sends next.
    #[inline(always)]
    pub fn encode(&self, out: &mut [u8]) -> Option<usize> {
        self.encode_chain(out, core::iter::empty())
    }

    /// As [`Message::encode`], for a payload whose last [`Message::spill`] bytes are in `more`.
    #[inline(always)]
    pub fn encode_chain<'b>(
        &self,
        out: &mut [u8],
        more: impl Iterator<Item = &'b [u8]>,
    ) -> Option<usize> {
        let mut writer = Writer::new(out, HEADER_SIZE, self.order);
        writer.body(&self.body)?;
        let head = writer.at;
        let payload = self.body.payload();

        writer.at = 0;
        writer.u32(MAGIC)?;
        writer.u16(if self.numbered {
            NUMBERED
        } else {
            self.version as u16
        })?;
        writer.slice(&[self.body.kind() as u8, self.credits])?;
        let len = u32::try_from(head.checked_add(payload.len())?).ok()?;
        writer.u32(len.checked_add(self.spill)?)?;
        writer.u32(0)?;
        for end in [self.src, self.dst] {
            writer.u64(end.nid.0)?;
            writer.u64(end.stamp.0)?;
        }
        if self.summed {
            let first = out.get(..head)?.iter().chain(payload);
            let sum = sum_of(first, more, self.spill, Signedness::Unsigned);
            Writer::new(out, CHECKSUM_AT, self.order).u32(sum)?;
        }
        Some(head)
    }
}

impl Writer<'_> {
    #[inline(always)]
    pub(super) fn params(&mut self, params: &Params) -> Option<()> {
        self.u16(params.depth)?;
        self.u16(params.max_frags)?;
        self.u32(params.max_message)
    }

    #[inline(always)]
    fn trailer(&mut self, trailer: Option<Trailer>) -> Option<()> {
        if let Some(trailer) = trailer {
            self.at = trailer.encode(self.fork())?;
        }
        Some(())
    }

    #[inline(always)]
    fn cookie(&mut self, cookie: Cookie) -> Option<()> {
        self.slice(&cookie.0.to_le_bytes())
    }

    #[inline(always)]
    fn descriptor(&mut self, sink: &Descriptor<'_>) -> Option<()> {
        self.u32(sink.key.0)?;
        self.u32(sink.frags().count() as u32)?;
        sink.frags().try_for_each(|frag| {
            self.u32(frag.len)?;
            self.u64(frag.addr)
        })
    }

    #[inline(always)]
    fn body(&mut self, body: &Body<'_>) -> Option<()> {
        match body {
            Body::ConnReq(params) => self.params(params),
            Body::ConnAck(params, trailer) => {
                self.params(params)?;
                self.trailer(*trailer)
            }
            Body::Noop(trailer) => self.trailer(*trailer),
            Body::Signal(Signal::EchoReq { stamp }) => self.u64(*stamp),
            Body::Signal(Signal::EchoRep {
                stamp,
                held_micros,
                late,
            }) => {
                self.u64(*stamp)?;
                self.u32(*held_micros)?;
                self.u16(*late)
            }
            Body::Signal(Signal::Goodbye(cause)) => self.u32(*cause),
            Body::Immediate { header, .. } => self.slice(header.0),
            Body::PutReq { header, cookie } => {
                self.slice(header.0)?;
                self.cookie(*cookie)
            }
            Body::PutAck {
                source,
                cookie,
                sink,
            } => {
                self.cookie(*source)?;
                self.cookie(*cookie)?;
                self.descriptor(sink)
            }
            Body::GetReq {
                header,
                cookie,
                sink: memory,
            }
            | Body::PullReq {
                header,
                cookie,
                source: memory,
            } => {
                self.slice(header.0)?;
                self.cookie(*cookie)?;
                self.descriptor(memory)
            }
            Body::End { cookie, status, .. } => {
                self.cookie(*cookie)?;
                self.u32(*status as u32)
            }
        }
    }
}
