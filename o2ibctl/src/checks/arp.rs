// SPDX-License-Identifier: GPL-2.0

//! With two ports on one subnet, Linux answers ARP for either on both, and peers reach the wrong one.

use super::rails::Rail;
use super::{Finding, Severity};
use crate::node::{Node, Query};
use anyhow::Result;
use ipnet::Ipv4Net;
use serde::Deserialize;
use std::net::Ipv4Addr;

const SETTINGS: &str = "proc/sys/net/ipv4/conf";
/// Each setting, with the values that will do, best first. The greater of the interface's and `all`'s counts.
const WANTED: [(&str, &[u64]); 3] = [
    ("arp_ignore", &[1, 2]),
    ("arp_announce", &[2]),
    ("rp_filter", &[2, 0]),
];

#[derive(Deserialize)]
pub(super) struct Link {
    pub(super) ifname: String,
    addr_info: Vec<Address>,
}

#[derive(Deserialize)]
struct Address {
    local: Ipv4Addr,
    prefixlen: u8,
}

pub(super) fn links(node: &Node) -> Result<Vec<Link>> {
    Ok(serde_json::from_str(&node.ask(Query::ADDRESSES)?)?)
}

impl Link {
    pub(super) fn address(&self) -> Option<Ipv4Addr> {
        Some(self.addr_info.first()?.local)
    }

    fn is_on_subnet_of(&self, other: &Ipv4Addr) -> bool {
        let subnet = |own: &Address| Ipv4Net::new(own.local, own.prefixlen).ok();
        let mut subnets = self.addr_info.iter().filter_map(subnet);
        subnets.any(|subnet| subnet.contains(other))
    }

    fn wrong_settings<'a>(&'a self, node: &'a Node) -> impl Iterator<Item = String> + 'a {
        WANTED.into_iter().filter_map(move |(name, allowed)| {
            let of = |scope: &str| node.number(&format!("{SETTINGS}/{scope}/{name}"));
            let value = of("all").max(of(&self.ifname))?;
            // In a key for sysctl, a slash stands for the dot of a VLAN's name.
            let scope = self.ifname.replace('.', "/");
            let best = allowed.first()?;
            (!allowed.contains(&value)).then(|| format!("net.ipv4.conf.{scope}.{name}={best}"))
        })
    }
}

pub(super) fn files(node: &Node) -> Vec<String> {
    let of = |scope: String| WANTED.map(|(name, _)| format!("{SETTINGS}/{scope}/{name}"));
    node.list(SETTINGS).into_iter().flat_map(of).collect()
}

pub(super) fn check(node: &Node, rails: &[Rail]) -> Result<Vec<Finding>> {
    let links = links(node)?;
    let findings = rails.iter().filter_map(|rail| {
        let address = rail.address?;
        let sharing = links.iter().filter(|link| link.is_on_subnet_of(&address));
        let names: Vec<_> = sharing.clone().map(|link| link.ifname.as_str()).collect();
        let settings: Vec<_> = sharing.flat_map(|link| link.wrong_settings(node)).collect();
        let problem = format!(
            "{} share a subnet, so the wrong one may answer",
            names.join(" and ")
        );
        let remedy = format!(
            "set {} with sysctl, and route by source",
            settings.join(" ")
        );
        let is_wrong = names.len() > 1 && !settings.is_empty();
        is_wrong.then(|| Severity::Warning.of("arp", problem, &remedy))
    });
    Ok(findings.collect())
}
