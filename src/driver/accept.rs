// SPDX-License-Identifier: GPL-2.0

//! Accepting or rejecting connection requests, as [`crate::proto::admit`] decides.

use super::monitor::Address;
use super::net::{Conn, Net, Peer};
use super::report::history::CloseRecord;
use crate::base::cm::Event;
use crate::base::time::Duration;
use crate::os::{params, Arc};
use crate::proto::admit::{Asked, NetLimits, Policy, Refused};
use crate::proto::handshake::{Host, Refusal};
use crate::proto::nid::Nid;
use crate::proto::phase::{Phase, Side};
use crate::proto::reason::Reason;
use crate::rdma::{Acceptor, ConnRequest};

impl Acceptor for Address {
    fn request(this: &Arc<Self>, request: ConnRequest<'_>) {
        let Err(refused) = accept(this, &request) else {
            return;
        };
        let refusal = refused.refusal;
        if refusal == Refusal::WrongDevice {
            this.monitor.shared.monitor.wake();
        }
        let reject = refused.reject();
        request.id.reject(&reject.encode());
        if refusal == Refusal::NotYet {
            return;
        }
        if let Some(net) = refused.net.or_else(|| this.nets().next()) {
            let by_address = Nid::new(net.local.nid.net(), *request.source().ip());
            net.record(CloseRecord {
                peer: refused.peer.unwrap_or(by_address),
                conn: 0,
                side: Side::Accepted,
                stage: Phase::Accepting,
                reason: Reason::Refused(refusal),
                after: Duration::default(),
                routine: reject.why.is_routine(),
                negotiation: reject.why.is_negotiation(),
            });
        }
    }

    fn event(&self, _: Event) {
        self.monitor.shared.monitor.wake();
    }
}

fn limits(net: &Net, request: &ConnRequest<'_>) -> NetLimits {
    let adapter = net
        .dev
        .adapter()
        .filter(|adapter| request.id.is_on(&adapter.pd.open));
    NetLimits {
        host: Host {
            local: net.local,
            max_depth: net.max_depth(adapter.as_deref()),
        },
        active: net.ni.is_active(),
        same_device: adapter.is_some(),
        connections: net.connections.get(),
        handshakes: net.handshakes.get(),
    }
}

/// An error means that the request has no connection, and has yet to be rejected.
fn accept(address: &Address, request: &ConnRequest<'_>) -> Result<(), Refused<Arc<Net>>> {
    let policy = Policy {
        require_privileged_port: params::require_privileged_port() != 0,
        max_connections: params::max_connections() as usize,
        max_handshakes: params::max_handshakes() as usize,
        max_peer_connections: params::max_peer_connections() as usize,
        max_peer_handshakes: params::max_peer_handshakes() as usize,
    };
    let mut nets = address.nets().map(|net| {
        let limits = limits(&net, request);
        (net, limits)
    });
    let admitted = policy.admit(request.data, request.source().port(), &mut nets)?;
    let peer = admitted.net.find(admitted.asked.peer());
    let (connections, handshakes) = peer.as_ref().map_or((0, 0), |peer| {
        (peer.connections.get(), peer.summary().attempts)
    });
    if let Err(refusal) = policy.admit_peer(connections, handshakes) {
        return Err(admitted.refuse(refusal));
    }
    let (agreement, resumes) = match admitted.asked {
        Asked::New(agreement) => (agreement, None),
        Asked::Resume {
            peer: from,
            token,
            theirs,
        } => {
            let judge = |peer: Arc<Peer>| peer.judge_resumption(&admitted.net, from, token, theirs);
            match peer.map_or(Err(Refusal::Stale), judge) {
                Ok(agreement) => (agreement, Some((token, theirs))),
                Err(refusal) => return Err(admitted.refuse(refusal)),
            }
        }
    };
    Conn::accept(&admitted.net, request, admitted.host, agreement, resumes)
        .map_err(|errno| admitted.refuse(Refusal::NoResources(errno)))
}
