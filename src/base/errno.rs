// SPDX-License-Identifier: GPL-2.0

//! Error numbers.

use core::fmt;

/// A Linux error number, positive.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Errno(u16);

macro_rules! errnos {
    ($($name:ident = $value:literal),* $(,)?) => {
        impl Errno {
            $(pub const $name: Self = Self($value);)*
        }

        impl fmt::Display for Errno {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                match *self {
                    $(Self::$name => f.write_str(stringify!($name)),)*
                    other => write!(f, "error {}", other.status()),
                }
            }
        }
    };
}

errnos! {
    ENOENT = 2, EIO = 5, ENOMEM = 12, EACCES = 13, ENODEV = 19, EINVAL = 22, ERANGE = 34,
    ENODATA = 61, EPROTO = 71, EMSGSIZE = 90, EOPNOTSUPP = 95,
    EADDRINUSE = 98, EADDRNOTAVAIL = 99,
    ENETDOWN = 100, ENETUNREACH = 101, ECONNABORTED = 103, ECONNRESET = 104, EISCONN = 106,
    ESHUTDOWN = 108, ETIMEDOUT = 110, ECONNREFUSED = 111, EHOSTUNREACH = 113,
}

impl Errno {
    /// Converts a negative status. A value that is not an error number becomes `EPROTO`.
    pub fn from_status(status: i32) -> Self {
        match status {
            -4095..=-1 => Self(status.unsigned_abs() as u16),
            _ => Self::EPROTO,
        }
    }

    /// Splits a C result into a count or an error.
    pub fn check(status: i32) -> Result<u32, Self> {
        u32::try_from(status).map_err(|_| Self::from_status(status))
    }

    /// The negative form, for C and for the wire.
    pub fn status(self) -> i32 {
        i32::from(self.0).wrapping_neg()
    }
}
