// SPDX-License-Identifier: GPL-2.0

//! Whether LNet has o2ib interfaces, and whether they and their adapters work.

use super::rails::{self, attribute, NETDEVS};
use super::{Facts, Finding, Severity};
use crate::node::Node;
use crate::state::{self, Adapter, State};
use anyhow::Result;

fn error(problem: String, remedy: &str) -> Finding {
    Severity::Error.of("port", problem, remedy)
}

fn no_interface() -> Finding {
    let remedy = "start LNet, or add the net with lnetctl";
    error("LNet has no o2ib interface".into(), remedy)
}

fn down(name: &str) -> Finding {
    let remedy = "the log says which part; check ip link, rdma link, the cable and switch";
    error(format!("{name} is down"), remedy)
}

fn with_this_driver(node: &Node, state: &State) -> Result<Vec<Finding>> {
    let mut found = Vec::from_iter(state.interfaces.is_empty().then(no_interface));
    for interface in &state.interfaces {
        let name = interface.name();
        found.extend((!interface.is_up()).then(|| down(&name)));
        if interface.broken_invariants > 0 {
            let problem = format!("the driver has noticed a bug of its own on {name}");
            let remedy = "run o2ibctl report, and send that in";
            found.push(Severity::Error.of("driver", problem, remedy));
        }
    }
    let adapters: Vec<Adapter> = state::list(node, "adapters")?;
    for adapter in adapters.iter().filter(|adapter| adapter.failed) {
        let problem = format!("the adapter {} has failed", adapter.name);
        found.push(error(problem, "reset it, or reboot"));
    }
    Ok(found)
}

/// The `status` of an NI is no evidence: a router also sets it to `down` when it hears no peer.
fn with_the_c_driver(facts: &Facts) -> Vec<Finding> {
    let node = facts.node;
    if let Err(why) = &facts.nets {
        // Until `lnetctl lnet configure`, it answers with ENETDOWN.
        let why = format!("{why:#}");
        if why.contains("Network is down") || why.contains("LNet stack down") {
            return vec![no_interface()];
        }
        let remedy = "be root, and check that lnetctl net show works";
        return vec![Severity::Unknown.of("port", format!("not checked: {why}"), remedy)];
    }
    let nis = || facts.nets().iter().flat_map(|net| &net.nis);
    let mut found = Vec::from_iter(nis().next().is_none().then(no_interface));
    for (ni, rail) in nis().zip(&facts.rails) {
        let is_fatal = (ni.health.as_ref()).is_some_and(|health| health.fatal_error != 0);
        let link = attribute(node, &format!("{NETDEVS}/{}/operstate", rail.netdev));
        let lacks_link = matches!(link.as_deref(), Some("down" | "lowerlayerdown"));
        let is_inactive = (rail.port.as_ref()).is_some_and(|it| it.inactive_state(node).is_some());
        if is_fatal || lacks_link || is_inactive {
            let net = rail.net().unwrap_or_default();
            found.push(down(&format!("{net} on {}", rail.netdev)));
        }
    }
    found
}

/// What would keep either driver from starting a net.
fn without_a_driver(facts: &Facts) -> Vec<Finding> {
    let ports = rails::ports(facts.node);
    let states: Option<Vec<_>> = (ports.iter())
        .map(|port| Some(format!("{port} is {}", port.inactive_state(facts.node)?)))
        .collect();
    Vec::from_iter(states.map(|states| match states.is_empty() {
        true => error(
            "this node has no RDMA device".into(),
            "load the adapter's driver, and check lspci and the kernel's log",
        ),
        false => error(
            format!("no RDMA port is active: {}", states.join(", ")),
            "check the cable and the switch; a port in state INIT has no subnet manager",
        ),
    }))
}

pub(super) fn check(facts: &Facts) -> Result<Vec<Finding>> {
    match &facts.state {
        Some(state) => with_this_driver(facts.node, state),
        None if facts.node.implementation().is_some() => Ok(with_the_c_driver(facts)),
        None => Ok(without_a_driver(facts)),
    }
}
