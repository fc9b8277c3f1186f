// SPDX-License-Identifier: GPL-2.0

//! Which RDMA port each of LNet's o2ib interfaces is on, with either driver or with none.

use super::arp;
use crate::lnet::Net;
use crate::node::Node;
use crate::state::State;
use o2ibctl::nid;
use std::fmt;
use std::net::Ipv4Addr;

const DEVICES: &str = "sys/class/infiniband";
pub(super) const NETDEVS: &str = "sys/class/net";
/// Has a file for each GID of a RoCE port, which names that GID's network interface.
const GID_NETDEVS: &str = "gid_attrs/ndevs";
const FIRST_GID: &str = "gids/0";

#[derive(Clone, PartialEq)]
pub(super) struct Port {
    pub(super) adapter: String,
    pub(super) number: u64,
}

impl fmt::Display for Port {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{} port {}", self.adapter, self.number)
    }
}

/// The one line that a file of sysfs holds.
pub(super) fn attribute(node: &Node, path: &str) -> Option<String> {
    Some(node.read(path).ok()?.trim().to_owned())
}

impl Port {
    pub(super) fn path(&self, name: &str) -> String {
        format!("{DEVICES}/{}/ports/{}/{name}", self.adapter, self.number)
    }

    pub(super) fn adapter_path(&self, name: &str) -> String {
        format!("{DEVICES}/{}/{name}", self.adapter)
    }

    fn link_layer_is(&self, node: &Node, name: &str) -> bool {
        attribute(node, &self.path("link_layer")).is_some_and(|layer| layer == name)
    }

    pub(super) fn is_infiniband(&self, node: &Node) -> bool {
        self.link_layer_is(node, "InfiniBand")
    }

    /// The Ethernet interface that the port belongs to, below any VLAN.
    pub(super) fn ethernet(&self, node: &Node) -> Option<String> {
        let first = || attribute(node, &self.path(&format!("{GID_NETDEVS}/0")));
        self.link_layer_is(node, "Ethernet").then(first)?
    }

    /// Its logical state, such as `DOWN` or `INIT`, if that is known and is not `ACTIVE`.
    pub(super) fn inactive_state(&self, node: &Node) -> Option<String> {
        let line = attribute(node, &self.path("state"))?;
        let (_, state) = line.split_once(": ")?;
        (!state.starts_with("ACTIVE")).then(|| state.to_owned())
    }

    fn gid_netdev_files(&self, node: &Node) -> Vec<String> {
        let directory = self.path(GID_NETDEVS);
        let names = node.list(&directory).into_iter();
        names.map(|name| format!("{directory}/{name}")).collect()
    }

    fn carries(&self, node: &Node, netdev: &str) -> bool {
        if !self.is_infiniband(node) {
            let mut files = self.gid_netdev_files(node).into_iter();
            return files.any(|file| attribute(node, &file).is_some_and(|name| name == netdev));
        }
        // The hardware address of an IPoIB interface, a partition's too, ends in the port's GID.
        let digits = |path: &str| Some(attribute(node, path)?.replace(':', ""));
        let address = digits(&format!("{NETDEVS}/{netdev}/address"));
        let pair = address.zip(digits(&self.path(FIRST_GID)));
        pair.is_some_and(|(address, gid)| gid.get(16..).is_some_and(|guid| address.ends_with(guid)))
    }
}

/// Every port of every RDMA device.
pub(super) fn ports(node: &Node) -> Vec<Port> {
    let mut ports = Vec::new();
    for adapter in node.list(DEVICES) {
        let numbers = node.list(&format!("{DEVICES}/{adapter}/ports"));
        let numbers = numbers.iter().filter_map(|number| number.parse().ok());
        ports.extend(numbers.map(|number| Port {
            adapter: adapter.clone(),
            number,
        }));
    }
    ports
}

pub(super) fn files(node: &Node) -> Vec<String> {
    let mut files = Vec::new();
    for port in ports(node) {
        files.extend(["link_layer", "state", FIRST_GID].map(|name| port.path(name)));
        files.extend(port.gid_netdev_files(node));
    }
    for netdev in node.list(NETDEVS) {
        files.extend(["address", "operstate"].map(|name| format!("{NETDEVS}/{netdev}/{name}")));
    }
    files
}

/// A network interface that LNet uses for o2ib, or could use.
pub(super) struct Rail {
    /// `None` if LNet does not use it.
    pub(super) nid: Option<String>,
    pub(super) netdev: String,
    pub(super) address: Option<Ipv4Addr>,
    pub(super) port: Option<Port>,
}

impl Rail {
    fn new(nid: &str, netdev: &str, port: Option<Port>) -> Self {
        Self {
            nid: Some(nid.into()),
            netdev: netdev.into(),
            address: nid::ipv4(nid),
            port,
        }
    }

    pub(super) fn net(&self) -> Option<&str> {
        Some(nid::net_of(self.nid.as_ref()?))
    }
}

/// The interfaces of this driver, or else those of LNet. A node without any has as its rails the
/// active ports that have an IP address.
pub(super) fn find(node: &Node, state: Option<&State>, nets: &[Net]) -> Vec<Rail> {
    let ports = ports(node);
    let port_of = |netdev: &str| {
        let carrying = ports.iter().filter(|port| port.carries(node, netdev));
        // Every port of a bond can have its GIDs.
        let best = carrying.min_by_key(|port| port.inactive_state(node).is_some());
        best.cloned()
    };
    let mut rails = Vec::new();
    if let Some(state) = state {
        for it in &state.interfaces {
            let port = it.adapter.clone().zip(it.port);
            let port = port.map(|(adapter, number)| Port { adapter, number });
            rails.push(Rail::new(&it.nid, &it.interface, port));
        }
    } else {
        for ni in nets.iter().flat_map(|net| &net.nis) {
            let label = ni.interface().unwrap_or_default();
            // LNet can be given an alias, such as ib0:1.
            let netdev = label.split(':').next().unwrap_or_default();
            rails.push(Rail::new(&ni.nid, netdev, port_of(netdev)));
        }
    }
    if rails.is_empty() {
        for link in arp::links(node).unwrap_or_default() {
            let port = port_of(&link.ifname).filter(|port| port.inactive_state(node).is_none());
            rails.extend(port.map(|port| Rail {
                nid: None,
                address: link.address(),
                netdev: link.ifname,
                port: Some(port),
            }));
        }
    }
    rails
}

/// The rails' ports, each once.
pub(super) fn ports_of(rails: &[Rail]) -> Vec<&Port> {
    let mut ports = Vec::new();
    for port in rails.iter().filter_map(|rail| rail.port.as_ref()) {
        if !ports.contains(&port) {
            ports.push(port);
        }
    }
    ports
}
