// SPDX-License-Identifier: GPL-2.0

//! The names by which people know peers: host names and primary NIDs. Also finding peers by them.

use crate::hosts::{Hosts, BRIEFLY, PATIENTLY};
use crate::node::Node;
use crate::pattern::{Host, Pattern};
use crate::{lnet, nid};
use anyhow::{bail, Context, Result};
use serde::Serialize;
use std::collections::{BTreeSet, HashMap};
use std::net::Ipv4Addr;

/// What is shown of a peer beside its NID.
#[derive(Clone, Default, Serialize)]
pub struct Identity {
    pub host: Option<String>,
    pub primary_nid: Option<String>,
}

/// A pattern whose host names have been looked up.
pub struct Selector<'a> {
    pattern: &'a Pattern,
    addresses: BTreeSet<Ipv4Addr>,
}

impl Selector<'_> {
    fn has(&self, nid: &str) -> bool {
        let (address, net) = nid::split(nid);
        let is_named = nid::ipv4(nid).is_some_and(|it| self.addresses.contains(&it));
        (is_named || self.pattern.host.has_address(address)) && self.pattern.has_net(net)
    }
}

pub struct Names<'a> {
    node: &'a Node,
    hosts: Hosts,
    shows_hosts: bool,
    /// By each NID of a peer that LNet knows.
    primary: HashMap<String, String>,
}

impl<'a> Names<'a> {
    pub fn new(node: &'a Node, hosts: Hosts, shows_hosts: bool) -> Self {
        Self {
            node,
            hosts,
            shows_hosts,
            primary: HashMap::new(),
        }
    }

    /// Reads the primary NIDs. Without LNet, or in a report that lacks them, there are none.
    pub fn ask_lnet(&mut self) -> Result<()> {
        let source = match self.node.is_live() {
            true => lnet::MODULE,
            false => lnet::PEERS.0,
        };
        if !self.node.exists(source) {
            return Ok(());
        }
        for peer in lnet::peers(self.node).context("primary NIDs are not known")? {
            let nids = peer.nis.into_iter();
            (self.primary).extend(nids.map(|ni| (ni.nid, peer.primary_nid.clone())));
        }
        Ok(())
    }

    /// Finds the host names of `nids`, the earlier ones first, unless the resolver is slow.
    pub fn learn<'n>(&mut self, nids: impl Iterator<Item = &'n str>) {
        if self.shows_hosts {
            self.hosts.learn(nids.filter_map(nid::ipv4), BRIEFLY);
        }
    }

    fn host(&self, nid: &str) -> Option<&str> {
        self.hosts.name(nid::ipv4(nid)?)
    }

    pub fn identity(&self, nid: &str) -> Identity {
        Identity {
            host: self
                .host(nid)
                .filter(|_| self.shows_hosts)
                .map(String::from),
            primary_nid: self.primary.get(nid).cloned(),
        }
    }

    /// Lustre logs a peer's primary NID, so that stands for all its rails.
    pub fn matches(&self, selector: &Selector<'_>, nid: &str) -> bool {
        selector.has(nid) || self.primary.get(nid).is_some_and(|it| selector.has(it))
    }

    /// Whether `nid` is wanted. Without selectors, all are.
    pub fn selects(&self, selectors: &[Selector<'_>], nid: &str) -> bool {
        selectors.is_empty() || selectors.iter().any(|it| self.matches(it, nid))
    }

    /// The addresses whose known names match.
    fn named(&self, host: &Host) -> BTreeSet<Ipv4Addr> {
        let is_it = |name: &str| match host {
            Host::Names(names) => names.contains(name),
            Host::Wildcard(wildcard) => wildcard.is_match(name),
            _ => false,
        };
        let found = self.hosts.spellings().filter(|(name, _)| is_it(name));
        found.map(|(_, address)| address).collect()
    }

    /// Looks a pattern's host names up. `nids` are the peers from which it is to select.
    pub fn selector<'p>(&mut self, pattern: &'p Pattern, nids: &[&str]) -> Result<Selector<'p>> {
        let (text, addresses) = (&pattern.text, BTreeSet::new());
        let mut selector = Selector { pattern, addresses };
        match &pattern.host {
            Host::Names(names) => {
                selector.addresses = (self.hosts.addresses(names, PATIENTLY))
                    .with_context(|| format!("cannot look up {text}"))?;
                if nids.iter().any(|nid| self.matches(&selector, nid)) {
                    return Ok(selector);
                }
            }
            Host::Wildcard(_) => {}
            _ => return Ok(selector),
        }
        // A wildcard matches the peers' own names. So may a name that lacks their domain.
        let addresses = nids.iter().copied().filter_map(nid::ipv4);
        let is_complete = self.hosts.learn(addresses, PATIENTLY);
        if !is_complete && matches!(pattern.host, Host::Wildcard(_)) {
            bail!("cannot look up {text}: the resolver has not answered within {PATIENTLY:?}");
        }
        selector.addresses.extend(self.named(&pattern.host));
        if selector.addresses.is_empty() {
            let what = match self.node.is_live() {
                true => "a known host name",
                false => "the name of a peer in this report",
            };
            let hint = self.hint(pattern, nids);
            bail!("\"{text}\" is not a NID, an address or {what}{hint}");
        }
        Ok(selector)
    }

    /// A host's name on the fabric is often its own with a suffix, such as `-ib`.
    fn hint(&self, pattern: &Pattern, nids: &[&str]) -> String {
        let prefix = format!("{}-", nid::split(&pattern.text).0);
        let mut hosts = nids.iter().filter_map(|nid| self.host(nid));
        let like = hosts.find(|host| host.to_lowercase().starts_with(&prefix));
        like.map(|host| format!("; did you mean {host}?"))
            .unwrap_or_default()
    }

    /// Says that a selector matches none of `nids`, or gives `None` if it matches one.
    pub fn unknown(&self, selector: &Selector<'_>, nids: &[&str]) -> Option<String> {
        if nids.iter().any(|nid| self.matches(selector, nid)) {
            return None;
        }
        let address = match Vec::from_iter(&selector.addresses)[..] {
            [address] => format!(" ({address})"),
            _ => String::new(),
        };
        let (text, hint) = (&selector.pattern.text, self.hint(selector.pattern, nids));
        Some(format!("the driver knows nothing of {text}{address}{hint}"))
    }
}
