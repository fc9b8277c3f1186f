// SPDX-License-Identifier: GPL-2.0

//! The debugfs file `inject` of test builds, which delivers fake events.
//!
//! `cm N` goes to every connection, `listener N` to every listener and `device N` to every adapter.

use crate::base::errno::Errno;
use crate::driver::monitor::Monitor;
use crate::os::{debugfs, Arc, Result};

pub(super) struct Inject(pub(super) Arc<Monitor>);

impl debugfs::File for Inject {
    fn store(&self, text: &[u8]) -> Result {
        let words = core::str::from_utf8(text)
            .ok()
            .and_then(|text| text.trim().split_once(' '));
        let (target, code) = words
            .and_then(|(target, code)| Some((target, code.parse().ok()?)))
            .ok_or(Errno::EINVAL)?;
        match target {
            "cm" => self
                .0
                .nets()
                .for_each(|net| net.conns.iter().for_each(|conn| conn.inject(code))),
            "listener" => self.0.addresses().for_each(|address| address.inject(code)),
            "device" => self
                .0
                .client
                .devices()
                .for_each(|device| device.notice(code)),
            _ => return Err(Errno::EINVAL),
        }
        Ok(())
    }
}
