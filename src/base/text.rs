// SPDX-License-Identifier: GPL-2.0

//! Escaping text for YAML and Prometheus output, and rate limiting of log lines.

use super::time::{Duration, Instant};
use core::fmt::{self, Write};

/// A double-quoted string that is valid both as YAML and as a Prometheus label value.
///
/// Only `\\` and `\"` mean the same to both, so anything but printable ASCII becomes `?`. Names
/// escape their odd bytes before they get here.
pub struct Quoted<T>(pub T);

struct Escaper<'a, 'b>(&'a mut fmt::Formatter<'b>);

impl Write for Escaper<'_, '_> {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        text.chars().try_for_each(|c| match c {
            '"' | '\\' => write!(self.0, "\\{c}"),
            ' '..='~' => self.0.write_char(c),
            _ => self.0.write_char('?'),
        })
    }
}

impl<T: fmt::Display> fmt::Display for Quoted<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_char('"')?;
        write!(Escaper(f), "{}", self.0)?;
        f.write_char('"')
    }
}

/// Bytes from a user, shown as they are if printable ASCII and as `\xNN` if not.
pub struct Printable<'a>(pub &'a [u8]);

impl fmt::Display for Printable<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().try_for_each(|&byte| match byte {
            b' '..=b'~' => f.write_char(byte.into()),
            _ => write!(f, "\\x{byte:02x}"),
        })
    }
}

/// A rate limit for log lines, which allows a burst and then one line every few seconds.
#[derive(Clone, Copy, Debug, Default)]
pub struct RateLimit {
    /// When the full burst will be allowed again.
    refilled_at: Instant,
    skipped: u32,
}

impl RateLimit {
    const COST: Duration = Duration::secs(6);
    const BURST: Duration = Duration::secs(6 * 9);

    /// Returns `None` if a line must be suppressed. Otherwise returns how many were suppressed
    /// since the last one printed.
    pub fn admit(&mut self, now: Instant) -> Option<u32> {
        if self.refilled_at.since(now) > Self::BURST {
            self.skipped = self.skipped.saturating_add(1);
            return None;
        }
        self.refilled_at = self.refilled_at.max(now).after(Self::COST);
        Some(core::mem::take(&mut self.skipped))
    }
}
