// SPDX-License-Identifier: GPL-2.0

//! Choosing the IP interface that a new network runs on.

use core::fmt;
use core::net::Ipv4Addr;

/// An interface's name or address label: up to 15 arbitrary bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Name([u8; 16]);

impl Name {
    /// Takes `bytes` up to any NUL, or gives `None` if that is too long to be a name.
    pub fn new(bytes: &[u8]) -> Option<Self> {
        let bytes = bytes.split(|byte| *byte == 0).next()?;
        let mut name = [0; 16];
        name.get_mut(..15)?
            .get_mut(..bytes.len())?
            .copy_from_slice(bytes);
        Some(Self(name))
    }

    pub fn as_bytes(&self) -> &[u8] {
        self.0.split(|byte| *byte == 0).next().unwrap_or_default()
    }

    /// The name and at least one NUL.
    pub fn terminated(&self) -> &[u8; 16] {
        &self.0
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        super::text::Printable(self.as_bytes()).fmt(f)
    }
}

/// One IPv4 address of a network device, or a device that has none.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Interface {
    /// The address's label, such as `ib0` or `ib0:1`.
    pub name: Name,
    pub addr: Option<Ipv4Addr>,
    /// Switched on by the administrator.
    pub enabled: bool,
    /// Operationally up, with a carrier.
    pub running: bool,
    pub bond: bool,
    /// The device's MTU. That of a VLAN can be less than its port's.
    pub mtu: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Missing {
    Interface,
    /// No interface has the requested address.
    Owner(Ipv4Addr),
    Address,
    Disabled,
}

impl fmt::Display for Missing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Interface => f.write_str("no such interface"),
            Self::Owner(addr) => write!(f, "no interface has the address {addr}"),
            Self::Address => f.write_str("the interface has no IPv4 address"),
            Self::Disabled => f.write_str("the interface is down"),
        }
    }
}

/// A search for the requested interface, which is given the candidates one at a time.
#[derive(Clone, Copy, Debug)]
pub struct Search {
    name: Option<Name>,
    addr: Option<Ipv4Addr>,
    best: Result<(Interface, Ipv4Addr), Missing>,
}

impl Search {
    /// Searches for the first interface that matches both `name` and `addr`, where they are given.
    /// If neither is given, nothing matches.
    pub fn new(name: Option<Name>, addr: Option<Ipv4Addr>) -> Self {
        Self {
            name,
            addr,
            best: Err(addr.map_or(Missing::Interface, Missing::Owner)),
        }
    }

    pub fn consider(&mut self, candidate: Interface) {
        let wanted = match (self.name, self.addr) {
            (Some(name), None) => name == candidate.name,
            (name, Some(addr)) => {
                candidate.addr == Some(addr) && name.unwrap_or(candidate.name) == candidate.name
            }
            (None, None) => false,
        };
        if wanted && self.best.is_err() {
            self.best = match candidate.addr {
                None => Err(Missing::Address),
                Some(_) if !candidate.enabled => Err(Missing::Disabled),
                Some(addr) => Ok((candidate, addr)),
            };
        }
    }

    pub fn finish(self) -> Result<(Interface, Ipv4Addr), Missing> {
        self.best
    }
}
