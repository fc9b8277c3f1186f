// SPDX-License-Identifier: GPL-2.0

//! Whether an LNet interface would get the same NID if it were added again.

use super::config::Ni;
use super::host::{Command, Host};
use anyhow::{ensure, Context, Result};
use serde::Deserialize;
use std::net::IpAddr;

#[derive(Deserialize)]
struct Link {
    ifname: String,
    flags: Vec<String>,
    #[serde(default)]
    addr_info: Vec<Address>,
}

#[derive(Deserialize)]
struct Address {
    local: Option<IpAddr>,
    /// An IPv4 address has the name of its link, or of an alias such as `ib0:1`.
    label: Option<String>,
}

/// The links of this network namespace.
pub struct Links(Vec<Link>);

pub struct Attachment {
    /// Whether the interface's name alone gives the NID.
    pub is_first_address: bool,
    pub has_carrier: bool,
}

impl Links {
    pub fn read(host: &Host) -> Result<Self> {
        let text = host.run(&Command::new("ip -json address show"))?;
        let links = serde_json::from_str(&text);
        Ok(Self(links.context("cannot understand the output of ip")?))
    }

    pub fn attachment(&self, ni: &Ni) -> Result<Attachment> {
        let (nid, name) = (&ni.nid, &ni.interface);
        let wanted: Option<IpAddr> = nid.split('@').next().and_then(|it| it.parse().ok());
        let addresses = (self.0.iter())
            .flat_map(|link| link.addr_info.iter().map(move |address| (link, address)))
            .filter(|(link, address)| address.label.as_ref().unwrap_or(&link.ifname) == name);
        let (place, (link, _)) = (addresses.enumerate())
            .find(|(_, (_, address))| address.local == wanted)
            .with_context(|| {
                format!(
                    "{name} does not have the address of {nid}: it has changed, or that interface \
                     is in another network namespace"
                )
            })?;
        let has = |flag| link.flags.iter().any(|it| it == flag);
        ensure!(has("UP"), "{name} is down, so {nid} could not be put back");
        Ok(Attachment {
            is_first_address: place == 0 && wanted.is_some_and(|it| it.is_ipv4()),
            has_carrier: has("LOWER_UP"),
        })
    }
}
