// SPDX-License-Identifier: GPL-2.0

//! Per-interface settings: how they inherit from the module's parameters, and their limits.

use crate::base::errno::Errno;
use core::fmt;

/// Marks an unset common tunable.
const UNSET: i32 = -1;

/// What `lnetctl net show -v` prints, in LNet's own types.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tunables {
    pub peer_timeout: i32,
    pub peer_credits: i32,
    pub peer_buffer_credits: i32,
    pub credits: i32,
    pub peercredits_hiw: u32,
    pub map_on_demand: u32,
    pub concurrent_sends: u32,
    pub fmr_pool_size: u32,
    pub fmr_flush_trigger: u32,
    pub fmr_cache: u32,
    pub timeout: u32,
    pub conns_per_peer: u16,
    pub ntx: u16,
    pub tos: i16,
}

/// The `lnd tunables` keys that can be set.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Key {
    PeercreditsHiw,
    ConcurrentSends,
    FmrPoolSize,
    FmrFlushTrigger,
    FmrCache,
    Ntx,
    ConnsPerPeer,
    Tos,
}

/// A setting that cannot be used.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BadValue {
    pub name: &'static str,
    pub value: i64,
    pub allowed: &'static str,
    /// The name and value of another setting on which the allowed range depends.
    pub given: Option<(&'static str, i64)>,
    pub errno: Errno,
}

impl fmt::Display for BadValue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "invalid {}={}: expected {}",
            self.name, self.value, self.allowed
        )?;
        self.given
            .map_or(Ok(()), |(name, value)| write!(f, ", with {name}={value}"))
    }
}

fn invalid<T>(name: &'static str, value: i64, allowed: &'static str) -> Result<T, BadValue> {
    Err(BadValue {
        name,
        value,
        allowed,
        given: None,
        errno: Errno::EINVAL,
    })
}

fn out_of_range(name: &'static str, value: i64, allowed: &'static str) -> BadValue {
    BadValue {
        name,
        value,
        allowed,
        given: None,
        errno: Errno::ERANGE,
    }
}

pub fn check_tos(tos: i64) -> Result<i16, BadValue> {
    match tos {
        -1..=255 => Ok(tos as i16),
        _ => Err(out_of_range("tos", tos, "-1 to 255")),
    }
}

/// Gives the path MTU in bytes that `ib_mtu` forces, if any.
pub fn check_mtu(ib_mtu: i32) -> Result<Option<u32>, BadValue> {
    match ib_mtu {
        0 => Ok(None),
        256 | 512 | 1024 | 2048 | 4096 => Ok(Some(ib_mtu as u32)),
        _ => invalid("ib_mtu", ib_mtu.into(), "0, 256, 512, 1024, 2048 or 4096"),
    }
}

/// The timeout of an operation in seconds: the module parameter if it is positive, or else LNet's
/// LND timeout.
pub fn timeout(parameter: i32, lnet: impl FnOnce() -> i32) -> u32 {
    let seconds = if parameter > 0 { parameter } else { lnet() };
    seconds.max(1).unsigned_abs()
}

fn inherit<T: PartialEq>(value: &mut T, unset: T, default: T) {
    if *value == unset {
        *value = default;
    }
}

impl Tunables {
    /// The queue depth that `peer_credits` asks for.
    pub fn depth(&self) -> u16 {
        self.peer_credits.clamp(1, 255) as u16
    }

    /// Resolves the common tunables, and resets the rest to `module`'s unclamped values so that
    /// they can still be derived from a `peer_credits` that is given later.
    pub fn with_defaults(mut self, module: &Self) -> Self {
        self.resolve_common(module);
        let Self {
            peer_timeout,
            peer_credits,
            peer_buffer_credits,
            credits,
            ..
        } = self;
        Self {
            peer_timeout,
            peer_credits,
            peer_buffer_credits,
            credits,
            ..*module
        }
    }

    fn resolve_common(&mut self, module: &Self) {
        inherit(&mut self.peer_timeout, UNSET, module.peer_timeout);
        inherit(&mut self.credits, UNSET, module.credits);
        inherit(&mut self.peer_credits, UNSET, module.peer_credits);
        inherit(
            &mut self.peer_buffer_credits,
            UNSET,
            module.peer_buffer_credits,
        );
        self.peer_credits = self.peer_credits.clamp(8, 255).min(self.credits);
    }

    /// Fills unset values from `module`, and clamps. The result is what will be in force.
    pub fn resolve(mut self, module: &Self) -> Result<Self, BadValue> {
        self.resolve_common(module);
        if self.credits < 1 {
            return invalid("credits", self.credits.into(), "1 or more");
        }
        let depth = u32::from(self.depth());

        inherit(&mut self.peercredits_hiw, 0, module.peercredits_hiw);
        self.peercredits_hiw = self
            .peercredits_hiw
            .max(depth / 2)
            .min(depth.saturating_sub(1));
        inherit(&mut self.concurrent_sends, 0, module.concurrent_sends);
        inherit(&mut self.concurrent_sends, 0, depth);
        self.concurrent_sends = self
            .concurrent_sends
            .max(depth / 2)
            .min(depth.saturating_mul(2));

        inherit(&mut self.map_on_demand, u32::MAX, module.map_on_demand);
        inherit(&mut self.map_on_demand, 0, 1);
        inherit(&mut self.fmr_pool_size, 0, module.fmr_pool_size);
        inherit(&mut self.fmr_flush_trigger, 0, module.fmr_flush_trigger);
        inherit(&mut self.fmr_cache, 0, module.fmr_cache);
        inherit(&mut self.ntx, 0, module.ntx);
        inherit(&mut self.conns_per_peer, 0, module.conns_per_peer.max(1));
        if self.tos < 0 {
            self.tos = module.tos;
        }
        check_tos(self.tos.into())?;
        self.timeout = module.timeout;

        if self.fmr_pool_size < u32::from(self.ntx / 4) {
            return Err(BadValue {
                name: "fmr_pool_size",
                value: self.fmr_pool_size.into(),
                allowed: "at least ntx / 4",
                given: Some(("ntx", self.ntx.into())),
                errno: Errno::EINVAL,
            });
        }
        Ok(self)
    }

    /// Stores one value from netlink.
    pub fn set(&mut self, key: Key, value: i64) -> Result<(), BadValue> {
        let word =
            |name| u32::try_from(value).map_err(|_| out_of_range(name, value, "0 to 4294967295"));
        match key {
            Key::PeercreditsHiw => self.peercredits_hiw = word("peercredits_hiw")?,
            Key::ConcurrentSends => self.concurrent_sends = word("concurrent_sends")?,
            Key::FmrPoolSize => self.fmr_pool_size = word("fmr_pool_size")?,
            Key::FmrFlushTrigger => self.fmr_flush_trigger = word("fmr_flush_trigger")?,
            Key::FmrCache => self.fmr_cache = word("fmr_cache")?,
            Key::Ntx => {
                self.ntx = value
                    .try_into()
                    .map_err(|_| out_of_range("ntx", value, "0 to 65535"))?
            }
            Key::ConnsPerPeer => match value {
                0..=127 => self.conns_per_peer = value as u16,
                _ => return Err(out_of_range("conns_per_peer", value, "0 to 127")),
            },
            // The lnetctl of Lustre 2.16 sends -1 without its sign.
            Key::Tos if value == i64::from(u32::MAX) => self.tos = -1,
            Key::Tos => self.tos = check_tos(value.max(-1))?,
        }
        Ok(())
    }
}
