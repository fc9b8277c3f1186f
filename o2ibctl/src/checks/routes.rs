// SPDX-License-Identifier: GPL-2.0

//! LNet's routes. One that is down is a notice, since the router or the far net may be at fault.

use super::{some_of, Finding, Severity};
use crate::lnet;
use crate::node::{Node, Query};
use anyhow::Result;
use serde::Deserialize;
use std::collections::BTreeSet;

pub(super) const ROUTES: Query = Query("commands/lnetctl-route", "lnetctl route show -v");

#[derive(Deserialize)]
pub(super) struct Route {
    /// The net that it leads to.
    pub(super) net: String,
    gateway: String,
    #[serde(default)]
    state: String,
}

pub(super) fn read(node: &Node) -> Result<Vec<Route>> {
    lnet::ask(node, ROUTES, "route")
}

pub(super) fn check(routes: &[Route]) -> Vec<Finding> {
    let nets: BTreeSet<_> = routes.iter().map(|route| &route.net).collect();
    let findings = nets.into_iter().filter_map(|net| {
        let (down, up): (Vec<_>, Vec<_>) = (routes.iter())
            .filter(|route| route.net == *net)
            .partition(|route| route.state == "down");
        let gateways = some_of(&down.iter().map(|route| &*route.gateway).collect());
        let problem = match up.is_empty() {
            true => format!("every route to {net} is down: {gateways}"),
            false => format!("some routes to {net} are down: {gateways}"),
        };
        let remedy = "check that those routers are up and forward, and their links to that net";
        (!down.is_empty()).then(|| Severity::Notice.of("routes", problem, remedy))
    });
    findings.collect()
}
