// SPDX-License-Identifier: GPL-2.0

//! What `lnet_selftest` is asked to do.

use std::fmt;

pub const KIB: u32 = 1 << 10;
pub const MIB: u32 = 1 << 20;

#[derive(Clone, Copy, PartialEq, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub enum Kind {
    Ping,
    Read,
    Write,
}

#[derive(Clone, Copy)]
pub struct Workload {
    pub kind: Kind,
    /// Bytes of bulk data in each RPC.
    pub size: u32,
    /// Where the client's buffer starts in its first page.
    pub offset: u32,
    /// RPCs in flight.
    pub concurrency: u32,
}

impl Workload {
    pub const fn ping(concurrency: u32) -> Self {
        Self::bulk(Kind::Ping, 0, concurrency)
    }

    pub const fn bulk(kind: Kind, size: u32, concurrency: u32) -> Self {
        Self {
            kind,
            size,
            offset: 0,
            concurrency,
        }
    }

    /// The end of its `lst add_test` command. With `verify`, every byte is checked.
    pub fn arguments(&self, verify: bool) -> String {
        let (kind, size, offset) = (self.kind, self.size, self.offset);
        let check = if verify { " check=full" } else { "" };
        match kind {
            Kind::Ping => "ping".into(),
            _ => format!("brw {kind} size={size} off={offset}{check}"),
        }
    }
}

impl fmt::Display for Workload {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.kind)?;
        match self.size {
            0 => {}
            size if size % MIB == 0 => write!(f, " {}M", size / MIB)?,
            size if size % KIB == 0 => write!(f, " {}K", size / KIB)?,
            size => write!(f, " {size}")?,
        }
        write!(f, " x{}", self.concurrency)
    }
}
