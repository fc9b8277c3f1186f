// SPDX-License-Identifier: GPL-2.0

//! Lines for the console and for `lctl dk`. Any context; the caller does any rate limiting.

use crate::bindings as c;
use crate::os::Text;
use core::fmt;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Level {
    Error,
    Warning,
    /// Only in the debug log, under the mask `neterror`.
    NetError,
    /// Only in the debug log, under the mask `net`.
    Net,
}

#[inline(never)]
pub(crate) fn line(level: Level, text: fmt::Arguments<'_>) {
    let level = match level {
        Level::Error => c::O2IB_LOG_ERROR,
        Level::Warning => c::O2IB_LOG_WARNING,
        Level::NetError => c::O2IB_LOG_NETERROR,
        Level::Net => c::O2IB_LOG_NET,
    };
    // SAFETY: The level is valid.
    if unsafe { c::o2ib_shim_log_enabled(level) } {
        let text = Text::<448>::new(text);
        // SAFETY: The text ends in a NUL, and is copied.
        unsafe { c::o2ib_shim_log(level, text.as_ptr()) };
    }
}

macro_rules! log {
    ($level:ident, $($text:tt)*) => {
        $crate::lnet::log::line($crate::lnet::log::Level::$level, format_args!($($text)*))
    };
}

pub(crate) use log;
