// SPDX-License-Identifier: GPL-2.0

//! `status` when this driver cannot be examined: what LNet, the RDMA stack and the log can tell.

use super::named;
use super::status::{more, MOST};
use crate::checks::load_log;
use crate::lnet;
use crate::node::{Implementation, Node};
use crate::output::{Output, Text};
use anyhow::Result;
use o2ibctl::{names::Identity, nid};
use serde::Serialize;
use std::process::ExitCode;

const DEVICES: &str = "sys/class/infiniband";
const HEALTHY: i64 = 1000;

#[derive(Serialize)]
struct Port {
    adapter: String,
    port: String,
    state: String,
    link_layer: String,
    rate: String,
}

/// One of LNet's NIs on an o2ib net.
#[derive(Serialize)]
struct Ni {
    #[serde(skip_serializing_if = "Option::is_none")]
    nid: Option<String>,
    net: String,
    interface: Option<String>,
    state: String,
    peer_credits: Option<i64>,
    health: Option<i64>,
}

/// A peer's NI on an o2ib net.
#[derive(Serialize)]
struct PeerNi {
    nid: String,
    #[serde(flatten)]
    identity: Identity,
    down: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    health: Option<i64>,
}

#[derive(Serialize)]
struct Lnet {
    interfaces: Vec<Ni>,
    peers: usize,
    unhealthy: Vec<PeerNi>,
}

#[derive(Serialize)]
struct Status {
    error: String,
    implementation: Option<Implementation>,
    load_failure: Option<String>,
    ports: Vec<Port>,
    lnet: Option<Lnet>,
    lnet_error: Option<String>,
}

/// The files that `ports` reads.
pub(super) fn files(node: &Node) -> Vec<String> {
    let paths = |it: Port| {
        let directory = format!("{DEVICES}/{}/ports/{}", it.adapter, it.port);
        ["state", "link_layer", "rate"].map(|name| format!("{directory}/{name}"))
    };
    ports(node).into_iter().flat_map(paths).collect()
}

fn ports(node: &Node) -> Vec<Port> {
    let mut ports = Vec::new();
    for adapter in node.list(DEVICES) {
        for port in node.list(&format!("{DEVICES}/{adapter}/ports")) {
            let read = |name: &str| {
                let text = node.read(&format!("{DEVICES}/{adapter}/ports/{port}/{name}"));
                // A state begins with its number, as in "4: ACTIVE".
                let text = text.unwrap_or_else(|_| "-".into());
                text.rsplit(": ").next().unwrap_or_default().trim().into()
            };
            let [state, link_layer, rate]: [String; 3] = ["state", "link_layer", "rate"].map(read);
            ports.push(Port {
                adapter: adapter.clone(),
                port,
                state: state.to_lowercase(),
                link_layer,
                rate,
            });
        }
    }
    ports
}

fn interfaces(node: &Node, out: &Output) -> Result<Vec<Ni>> {
    let mut interfaces = Vec::new();
    for net in lnet::nets(node)?.iter().filter(|net| net.is_o2ib()) {
        interfaces.extend(net.nis.iter().map(|ni| Ni {
            nid: (!out.fold).then(|| ni.nid.clone()),
            net: net.name.clone(),
            interface: ni.interface().map(String::from),
            state: ni.status.clone(),
            peer_credits: ni.tunables.as_ref().and_then(|it| it.peer_credits),
            health: ni.health.as_ref().map(|it| it.value),
        }));
    }
    Ok(interfaces)
}

fn ask_lnet(node: &Node, out: &Output) -> Result<Lnet> {
    let interfaces = interfaces(node, out)?;
    let peers = lnet::peers_with_health(node)?.into_iter();
    let mut nis: Vec<_> = peers.flat_map(|peer| peer.nis).collect();
    nis.retain(|ni| nid::is_o2ib(nid::net_of(&ni.nid)));
    let peers = nis.len();
    nis.retain(|ni| ni.state == "down" || ni.health.as_ref().is_some_and(|it| it.value < HEALTHY));
    nis.sort_by(|one, other| nid::order(&one.nid).cmp(&nid::order(&other.nid)));
    let mut names = named::names(node, out);
    names.learn(nis.iter().map(|ni| &*ni.nid));
    let unhealthy = nis.into_iter().map(|ni| PeerNi {
        identity: names.identity(&ni.nid),
        down: ni.state == "down",
        health: ni.health.map(|it| it.value).filter(|_| !out.fold),
        nid: ni.nid,
    });
    Ok(Lnet {
        interfaces,
        peers,
        unhealthy: unhealthy.collect(),
    })
}

impl Lnet {
    fn describe(&self, text: &mut Text) {
        if self.interfaces.is_empty() {
            return text.line("LNet has no o2ib interface");
        }
        let health = |value: Option<i64>| value.map(|it| format!("health {it}"));
        for ni in self.interfaces.iter().take(MOST) {
            let name = format!("{} on {}", ni.net, ni.interface.as_deref().unwrap_or("-"));
            let credits = ni.peer_credits.map(|it| format!("{it} credits"));
            let cells = [name, ni.state.clone()].into_iter();
            text.row(cells.chain(credits).chain(health(ni.health)));
        }
        more(text, self.interfaces.len(), "--json");
        let (peers, unhealthy) = (self.peers, self.unhealthy.len());
        text.line(format!(
            "peers: {peers} known to LNet, {unhealthy} unhealthy"
        ));
        for peer in self.unhealthy.iter().take(MOST) {
            let state = if peer.down { "down" } else { "recovering" };
            let cells = [named::label(&peer.nid, &peer.identity), state.into()];
            text.row(cells.into_iter().chain(health(peer.health)));
        }
        more(text, unhealthy, "--json");
    }
}

/// `error` is why the driver cannot be examined. That still decides the exit status.
pub(super) fn status(node: &Node, error: &anyhow::Error, out: &Output) -> Result<ExitCode> {
    let lnet = ask_lnet(node, out);
    let status = Status {
        error: format!("{error:#}"),
        implementation: node.implementation(),
        load_failure: load_log::refusal(node),
        ports: ports(node),
        lnet_error: lnet.as_ref().err().map(|error| format!("{error:#}")),
        lnet: lnet.ok(),
    };
    if !out.json {
        out.error(error);
    }
    out.show(&status, |text| {
        if let Some(line) = &status.load_failure {
            text.line(format!("the last load logged: {line}"));
        }
        for it in status.ports.iter().take(MOST) {
            let name = format!("{} port {}", it.adapter, it.port);
            text.row([&name, &it.state, &it.link_layer, &it.rate]);
        }
        more(text, status.ports.len(), "--json");
        status.lnet.iter().for_each(|lnet| lnet.describe(text));
        status.lnet_error.iter().for_each(|error| text.line(error));
    })?;
    Ok(ExitCode::from(crate::UNKNOWN))
}
