// SPDX-License-Identifier: GPL-2.0

//! Whether an LNet interface would get the same NID if it were added again.

use super::config::Ni;
use super::host::{Command, Host};
use super::lnetctl::require_plain;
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

impl Links {
    pub fn read(host: &Host) -> Result<Self> {
        let text = host.run(&Command::new("ip -json address show"))?;
        let links = serde_json::from_str(&text);
        Ok(Self(links.context("cannot understand the output of ip")?))
    }

    /// An interface is added by its name, since `--nid` fails in the C driver of Lustre 2.17.0.
    pub fn check(&self, ni: &Ni, force: bool) -> Result<()> {
        let (nid, name) = (&ni.nid, &ni.interface);
        require_plain(name)?;
        let wanted: Option<IpAddr> = nid.split('@').next().and_then(|it| it.parse().ok());
        let family = |address: Option<IpAddr>| address.map(|it| it.is_ipv4());
        let addresses = (self.0.iter())
            .flat_map(|link| link.addr_info.iter().map(move |address| (link, address)))
            .filter(|(link, address)| address.label.as_ref().unwrap_or(&link.ifname) == name)
            .filter(|(_, address)| family(address.local) == family(wanted));
        let (place, (link, _)) = (addresses.enumerate())
            .find(|(_, (_, address))| address.local == wanted)
            .with_context(|| {
                format!(
                    "{name} does not have the address of {nid}: it has changed, or that interface \
                     is in another network namespace"
                )
            })?;
        ensure!(
            place == 0,
            "{nid} is not the first address of {name}, so it could not be put back"
        );
        let has = |flag| link.flags.iter().any(|it| it == flag);
        ensure!(has("UP"), "{name} is down, so {nid} could not be put back");
        ensure!(
            has("LOWER_UP") || force,
            "{name} has no link, so {nid} might not come back (--force goes on regardless)"
        );
        Ok(())
    }
}
