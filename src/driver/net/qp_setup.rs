// SPDX-License-Identifier: GPL-2.0

//! Creating a connection's queue pair, posting its receives, and calling `rdma_connect` or
//! `rdma_accept` with it.
//!
//! Each step runs with the `cm_id`'s handler lock held.

use super::cm::{failed, local, Outcome};
use super::conn::{Conn, Transport};
use super::NetCpt;
use crate::base::errno::Errno;
use crate::driver::scheduler::CqRequest;
use crate::driver::settings;
use crate::os::{self, params, Arc};
use crate::proto::conn::Call;
use crate::proto::phase::Side;
use crate::proto::reason::Reason;
use crate::proto::wire::{Features, Message, Trailer, MAX_HEAD, MAX_MESSAGE};
use crate::proto::{sizing, tunables};
use crate::rdma::{Locked, Qp, RecvPage, SendBuffer};
use core::sync::atomic::Ordering::Relaxed;

/// The most RDMA reads outstanding on a connection, in each direction.
pub(super) const READS: u8 = 16;

/// Fills a private receive queue with buffers. Does nothing if the queue pair uses an SRQ.
fn post_receives(transport: &mut Transport) -> Outcome {
    let Transport {
        qp, pools, sizes, ..
    } = transport;
    if qp.srq().is_some() {
        return Ok(());
    }
    (0..sizes.recv)
        .try_for_each(|_| qp.post_receive(RecvPage::new(&pools.pd, pools.node)?))
        .map_err(local("post receive buffers"))
}

impl Conn {
    /// Creates the queue pair, and sends our CONNREQ or CONNACK. Even if sending fails, the queue
    /// pair is stored for the reaper, since a CM handler must not destroy one.
    pub(super) fn handshake(
        this: &Arc<Self>,
        id: &Locked<'_>,
        depth: u16,
        reads: u8,
        message: impl FnOnce(&Transport) -> Outcome<Message<'static>>,
    ) -> Outcome {
        let (mut transport, reads) = Self::create_qp(this, id, depth, reads)?;
        let sent = post_receives(&mut transport).and_then(|()| {
            let mut bytes = [0; MAX_HEAD];
            let len = message(&transport)?.encode(&mut bytes);
            let data = len.and_then(|len| bytes.get(..len));
            let data = data.ok_or(Reason::Local("encode a handshake", Errno::EMSGSIZE))?;
            let qp = &transport.qp;
            let params = settings::conn_params(qp.srq().is_some(), reads);
            match this.side {
                Side::Dialled => id.connect(qp, params, data).map_err(failed(Call::Connect)),
                Side::Accepted => id
                    .accept(qp, params, data)
                    .map_err(local("accept a connection")),
            }
        });
        this.state.lock().transport = Some(transport);
        sent
    }

    /// Creates the queue pair. Also returns how many outstanding RDMA reads to ask for, which is at
    /// most `reads`.
    fn create_qp(
        this: &Arc<Self>,
        id: &Locked<'_>,
        depth: u16,
        reads: u8,
    ) -> Outcome<(Transport, u8)> {
        let (net, cpt) = (&this.net, this.peer.net_cpt.cpt);
        let Some(adapter) = net
            .dev
            .adapter()
            .filter(|adapter| id.is_on(&adapter.pd.open) && !adapter.pd.is_sealed())
        else {
            net.shared.monitor.wake();
            return Err(Reason::DeviceGone);
        };
        let handle = this.state.lock().id.clone().ok_or(Reason::Shutdown)?;
        let pools = adapter.pools(cpt).map_err(local("find a partition"))?;
        pools
            .reserve(sizing::regions(depth))
            .map_err(local("make memory regions"))?;
        let attrs = &adapter.device().attrs;
        let sizes = sizing::queues(depth, &net.tunables, params::wrq_sge(), &attrs.limits);
        let mut features = settings::features();
        let reads = u32::from(reads).min(attrs.max_reads) as u8;
        let reads = if features.has(Features::PULL) {
            reads
        } else {
            0
        };
        if reads == 0 {
            features = features.without(Features::PULL);
        }
        // A completion on iWARP does not prove that the message has arrived.
        if attrs.iwarp || this.peer.nid == net.local.nid {
            features = features.without(Features::RESUME);
        }
        let gives_token = features.has(Features::RESUME) && this.side == Side::Accepted;
        let max_message = settings::max_message(features);
        let wanted = CqRequest {
            pools: &pools,
            sizes,
            depth: net.tunables.depth(),
            max_message,
        };
        let (reservation, cq_user) =
            NetCpt::reserve_cq(&this.peer.net_cpt, &wanted).map_err(local("make a queue pair"))?;
        let qp = Qp::new(id, &handle, this, reservation, sizes, pools.node)
            .map_err(local("make a queue pair"))?;

        let size = |pages: u32| pages.saturating_mul(MAX_MESSAGE as u32).min(max_message);
        let trailer = Trailer {
            features,
            max_receive: size(qp.srq().map_or(1, |srq| srq.chain())),
            max_send: size(sizing::pages(max_message, u32::MAX))
                .min(SendBuffer::max_size(sizes.width) as u32),
            port_mtu: if attrs.iwarp {
                0
            } else {
                net.dev.port_mtu.load(Relaxed)
            },
            timeout: settings::timeout_seconds(),
            peer_credits: net.tunables.depth().into(),
            token: if gives_token { os::random().max(1) } else { 0 },
        };
        let forced = tunables::check_mtu(params::ib_mtu()).unwrap_or_default();
        let timer = this.state.lock().timer;
        let transport = Transport {
            mtu: id.path_mtu(&qp, forced).unwrap_or_default(),
            qp,
            _cq_user: cq_user,
            pools,
            sizes,
            rnr_timer: None,
            ids: Default::default(),
            trailer,
            timer,
            batches: 0,
            traffic: Default::default(),
        };
        Ok((transport, reads))
    }

    /// Records how the fabric's tools know this established connection. Sleeps.
    pub(super) fn record_ids(&self, id: &Locked<'_>) {
        let ids = id.fabric_ids();
        if let Some(transport) = &mut self.state.lock().transport {
            transport.ids = ids;
        }
    }

    /// Makes sure that a queue pair with an SRQ has the short RNR timer, so that a peer that finds
    /// the SRQ empty retries soon. Sleeps.
    pub(super) fn confirm_rnr_timer(&self, id: &Locked<'_>) {
        let shares = |it: &Transport| it.qp.srq().is_some() && !it.is_iwarp();
        if !self.state.lock().transport.as_ref().is_some_and(shares) {
            return;
        }
        let timer = id.confirm_short_rnr_wait();
        if let Some(transport) = &mut self.state.lock().transport {
            transport.rnr_timer = timer;
        }
    }
}
