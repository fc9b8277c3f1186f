// SPDX-License-Identifier: GPL-2.0

//! Whether LNet has the o2ib interfaces, the tunables and the routes that `/etc/lnet.conf` gives.

use super::routes::Route;
use super::{Facts, Finding, Severity};
use crate::lnet::LocalNi;
use anyhow::{Context, Result};
use o2ibctl::nid;
use serde::de::{Deserialize, Deserializer, MapAccess, Visitor};
use serde_norway::Value;
use std::fmt;

const CONF: &str = "etc/lnet.conf";
/// If this exists, the file is imported at boot.
const SERVICE: &str = "etc/systemd/system/multi-user.target.wants/lnet.service";
pub(super) const FILES: &[&str] = &[CONF, SERVICE];
const CHECK: &str = "lnet.conf";
const IMPORT: &str = "run lnetctl import /etc/lnet.conf and read its errors, or correct the file";

/// The file's sections. Unlike YAML, `lnetctl` allows several with the same name.
#[derive(Default)]
struct Sections(Vec<(String, Value)>);

impl<'de> Visitor<'de> for Sections {
    type Value = Self;

    fn expecting(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("sections such as net and route")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some(section) = map.next_entry()? {
            self.0.push(section);
        }
        Ok(self)
    }
}

impl<'de> Deserialize<'de> for Sections {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        from.deserialize_map(Self::default())
    }
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_sequence().into_iter().flatten()
}

impl Sections {
    fn items<'a>(&'a self, name: &'a str) -> impl Iterator<Item = &'a Value> {
        let named = self.0.iter().filter(move |(key, _)| key == name);
        named.flat_map(|(_, list)| items(list))
    }
}

/// A net's name as LNet prints it, which leaves out the number 0.
fn net_name(name: &str) -> Option<String> {
    Some(match nid::net(name.trim())? {
        (kind, 0) => kind.into(),
        (kind, number) => format!("{kind}{number}"),
    })
}

fn tunables(name: &str, wanted: &Value, ni: &LocalNi) -> Vec<Finding> {
    let Some(has) = &ni.tunables else {
        return Vec::new();
    };
    let pairs = [
        ("peer_credits", has.peer_credits),
        ("credits", has.credits),
        ("peer_timeout", has.peer_timeout),
        ("peer_buffer_credits", has.peer_buffer_credits),
    ];
    let differing = pairs.into_iter().filter_map(|(key, has)| {
        let (has, wanted) = (has?, &wanted["tunables"][key]);
        let wanted = wanted.as_i64().or_else(|| wanted.as_str()?.parse().ok())?;
        let problem = format!("{key} of {name} is {has}, but {wanted} in /{CONF}");
        let remedy = "restart LNet when the node can spare it, or correct the file";
        // A value below 1 asks for the default.
        (wanted > 0 && wanted != has).then(|| Severity::Notice.of(CHECK, problem, remedy))
    });
    differing.collect()
}

/// `routes` is `None` if LNet did not tell them.
pub(super) fn check(facts: &Facts, routes: Option<&[Route]>) -> Result<Vec<Finding>> {
    if !facts.node.exists(CONF) {
        return Ok(Vec::new());
    }
    let conf: Option<Sections> = serde_norway::from_str(&facts.node.read(CONF)?)
        .with_context(|| format!("cannot parse /{CONF}"))?;
    let conf = conf.unwrap_or_default();
    // A file that nothing imports may be left over.
    let severity = Severity::warning_if(facts.node.exists(SERVICE));
    let lacks = |what: &str| {
        let problem = format!("LNet lacks {what}, which /{CONF} has");
        severity.of(CHECK, problem, IMPORT)
    };
    let mut found = Vec::new();
    for wanted in conf.items("net") {
        let Some(net) = wanted["net type"]
            .as_str()
            .and_then(net_name)
            .filter(|it| nid::is_o2ib(it))
        else {
            continue;
        };
        let running = facts.nets().iter().find(|it| it.name == net);
        for wanted in items(&wanted["local NI(s)"]) {
            let interfaces = wanted["interfaces"].as_mapping().into_iter().flatten();
            for interface in interfaces.filter_map(|(_, name)| name.as_str()) {
                let name = format!("{net} on {interface}");
                let mut nis = running.into_iter().flat_map(|net| &net.nis);
                match nis.find(|ni| ni.interface() == Some(interface)) {
                    Some(ni) => found.extend(tunables(&name, wanted, ni)),
                    None => found.push(lacks(&name)),
                }
            }
        }
    }
    // Only the nets are compared: LNet shows a gateway by its primary NID, and the file may not.
    // One file often serves both sides of the routers, and LNet refuses a route to its own net.
    let is_local = |net: &str| facts.nets().iter().any(|own| own.name == net);
    for wanted in conf.items("route") {
        let gateway = wanted["gateway"].as_str().unwrap_or_default();
        let near = net_name(nid::net_of(gateway)).unwrap_or_default();
        let Some((net, routes)) = wanted["net"].as_str().and_then(net_name).zip(routes) else {
            continue;
        };
        if is_local(&near) && !is_local(&net) && routes.iter().all(|route| route.net != net) {
            found.push(lacks(&format!("a route to {net}")));
        }
    }
    Ok(found)
}
