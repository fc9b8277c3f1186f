// SPDX-License-Identifier: GPL-2.0

//! The active side of the handshake: resolve the address and the route, then send the CONNREQ.
//!
//! Each step runs with the `cm_id`'s handler lock held.

use super::cm::{failed, local, Outcome};
use super::conn::{Conn, Transport};
use super::peer::Peer;
use super::qp_setup::READS;
use super::Net;
use crate::base::errno::Errno;
use crate::driver::settings;
use crate::os::{self, params, reclaim, Arc};
use crate::proto::conn::{Call, Origin};
use crate::proto::handshake::{Offer, Redial};
use crate::proto::phase::Phase;
use crate::proto::reason::Reason;
use crate::rdma::{CmId, Locked};
use core::net::SocketAddrV4;
use core::ops::RangeInclusive;

/// Source ports for `use_privileged_port`, tried from the top.
const PRIVILEGED_PORTS: RangeInclusive<u16> = 1..=1023;
/// How many of the privileged ports iWARP connections are spread over.
const IWARP_PORTS: u64 = 512;

impl Conn {
    /// Starts an outgoing attempt. An error means that none was created, so no close will follow.
    /// Sleeps.
    pub(crate) fn dial(net: &Arc<Net>, peer: &Arc<Peer>, offer: Offer) -> Outcome {
        Self::start_attempt(net, peer, Origin::Dialled(offer))
    }

    /// As [`Conn::dial`], to resume a session.
    pub(super) fn redial(net: &Arc<Net>, peer: &Arc<Peer>, redial: Redial) -> Outcome {
        Self::start_attempt(net, peer, Origin::Redialled(redial))
    }

    fn start_attempt(net: &Arc<Net>, peer: &Arc<Peer>, origin: Origin) -> Outcome {
        let iwarp = net
            .dev
            .adapter()
            .ok_or(Reason::DeviceGone)?
            .device()
            .attrs
            .iwarp;
        // Do not wait long for memory: this is connd, which also runs every connection's timers.
        let made = reclaim::unless_exhausted(|| {
            Self::new(net, peer, origin, |this| {
                CmId::new(&net.dev.namespace, this)
            })
        });
        let (this, id) = made.map_err(local("make a connection"))?;
        let resolving = id.locked(|id| reclaim::with_reserves(|| this.resolve_address(id, iwarp)));
        this.close_on(resolving.map_err(failed(Call::ResolveAddress)));
        Ok(())
    }

    fn resolve_address(&self, id: &Locked<'_>, iwarp: bool) -> os::Result {
        if self.state.lock().machine.phase() == Phase::Closing {
            return Ok(());
        }
        if let Ok(tos) = self.net.tunables.tos.try_into() {
            id.set_service_type(tos);
        }
        let to = SocketAddrV4::new(self.peer.nid.addr(), settings::service());
        let from = |port| {
            id.resolve_address(
                SocketAddrV4::new(self.net.dev.addr, port),
                to,
                settings::resolve_timeout(),
            )
        };
        if params::use_privileged_port() == 0 {
            return from(0);
        }
        id.reuse_address()?;
        // On InfiniBand and RoCE all connections can share one source port. On iWARP, TCP needs
        // different ports to tell them apart.
        let skip = if iwarp { self.number % IWARP_PORTS } else { 0 };
        let ports = PRIVILEGED_PORTS
            .rev()
            .skip(skip as usize)
            .filter(|port| *port != to.port());
        ports
            .map(from)
            .find(|bound| *bound != Err(Errno::EADDRINUSE))
            .unwrap_or(Err(Errno::EADDRINUSE))
    }

    pub(super) fn resolve_route(&self, id: &Locked<'_>) -> Outcome {
        self.began(Phase::ResolvingRoute);
        id.resolve_route(settings::resolve_timeout())
            .map_err(failed(Call::ResolveRoute))
    }

    pub(super) fn connect(this: &Arc<Self>, id: &Locked<'_>, offer: Offer) -> Outcome {
        this.began(Phase::Connecting);
        let (local, peer) = (this.net.local, this.peer.nid);
        let request = |it: &Transport| {
            Ok(offer.request(local, peer, it.trailer.features, settings::summed()))
        };
        Self::handshake(this, id, offer.depth, READS, request)
    }

    pub(super) fn reconnect(this: &Arc<Self>, id: &Locked<'_>, redial: Redial) -> Outcome {
        this.began(Phase::Connecting);
        let request = |_: &Transport| Ok(redial.request(settings::summed()));
        Self::handshake(this, id, redial.agreement.depth, READS, request)
    }
}
