// SPDX-License-Identifier: GPL-2.0

//! A short C string on the stack.

use crate::bindings::ffi::c_char;
use core::fmt::{self, Write};

/// Formatted text, cut short if need be.
///
/// # Invariants
///
/// `bytes[len]` exists and is a NUL.
pub(crate) struct Text<const N: usize> {
    bytes: [u8; N],
    len: usize,
}

impl<const N: usize> Text<N> {
    const LAST: usize = N - 1;

    pub(crate) fn new(text: fmt::Arguments<'_>) -> Self {
        let mut this = Self {
            bytes: [0; N],
            len: 0,
        };
        // Running out of room is the only error.
        let _ = this.write_fmt(text);
        this
    }

    pub(crate) fn as_ptr(&self) -> *const c_char {
        self.bytes.as_ptr().cast()
    }
}

impl<const N: usize> Write for Text<N> {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        let room = self.bytes.get_mut(self.len..Self::LAST).unwrap_or_default();
        let copied = room
            .iter_mut()
            .zip(text.bytes())
            .map(|(to, from)| *to = from)
            .count();
        self.len = self.len.saturating_add(copied);
        if copied == text.len() {
            Ok(())
        } else {
            Err(fmt::Error)
        }
    }
}
