// SPDX-License-Identifier: GPL-2.0

//! A peer with its host name and primary NID, as `status`, `peers`, `top` and `why` show it.

use crate::output::Output;
use crate::state::Peer;
use o2ibctl::hosts::Hosts;
use o2ibctl::names::{Identity, Names};
use o2ibctl::node::Node;
use serde::Serialize;
use serde_json::{json, Value};

/// A slow resolver names different peers on each node, so folded output has no host names.
pub fn names<'a>(node: &'a Node, out: &Output) -> Names<'a> {
    let mut names = Names::new(node, Hosts::of(node), !out.numeric && !out.fold);
    if let Err(error) = names.ask_lnet() {
        out.warn(&format!("{error:#}"));
    }
    names
}

#[derive(Serialize)]
pub struct Named<'a> {
    #[serde(flatten)]
    pub peer: &'a Peer,
    #[serde(flatten)]
    pub identity: Identity,
}

impl<'a> Named<'a> {
    /// Looks up the names of `peers`, the earlier ones first.
    pub fn all(names: &mut Names<'_>, peers: impl IntoIterator<Item = &'a Peer>) -> Vec<Self> {
        let peers = Vec::from_iter(peers);
        names.learn(peers.iter().map(|peer| &*peer.nid));
        let named = |peer: &'a Peer| Self {
            peer,
            identity: names.identity(&peer.nid),
        };
        peers.into_iter().map(named).collect()
    }

    /// The JSON for `--fold`: only what like nodes agree on.
    pub fn folded(&self) -> Value {
        json!({ "nid": self.peer.nid, "state": self.peer.state, "fault": self.peer.fault })
    }
}

/// A NID for a line of text, with its host's name and another primary NID if it has them.
pub fn label(nid: &str, identity: &Identity) -> String {
    let primary = identity.primary_nid.as_ref().filter(|it| *it != nid);
    let primary = primary.map(|it| format!("primary {it}"));
    match Vec::from_iter(identity.host.iter().cloned().chain(primary)).join(", ") {
        others if others.is_empty() => nid.into(),
        others => format!("{nid} ({others})"),
    }
}
