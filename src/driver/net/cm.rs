// SPDX-License-Identifier: GPL-2.0

//! The connection manager's events in, and the calls of the handshake out, on both sides.
//!
//! Each step runs with the identifier's handler lock held.

use super::conn::{Conn, Transport};
use super::peer::Peer;
use super::queues::CqRequest;
use super::{Net, NetCpt};
use crate::base::cm::CmEvent;
use crate::base::errno::Errno;
use crate::driver::report::stats::Count;
use crate::driver::settings;
use crate::lnet::log::log;
use crate::os::alloc::BoxedSlice;
use crate::os::{self, params, reclaim, Arc, Fifo};
use crate::proto::conn::{Action, Call, Ends, Local, Origin};
use crate::proto::handshake::{Agreement, Host, Offer, Refusal};
use crate::proto::peer::EstablishResult;
use crate::proto::phase::{Phase, Side};
use crate::proto::reason::Reason;
use crate::proto::wire::{Features, Message, Trailer, MAX_HEAD, MAX_MESSAGE};
use crate::proto::{sizing, tunables};
use crate::rdma::{Buffer, CmId, ConnRequest, Handler, Locked, Qp};
use core::net::SocketAddrV4;
use core::ops::RangeInclusive;
use core::sync::atomic::Ordering::Relaxed;

/// Source ports for `use_privileged_port`, tried from the top.
const PRIVILEGED_PORTS: RangeInclusive<u16> = 1..=1023;
/// How many of them iWARP connections are spread over.
const IWARP_PORTS: u64 = 512;
/// RDMA reads under way on a connection, in each direction.
const READS: u8 = 16;

type Outcome<T = ()> = Result<T, Reason>;

fn local(step: &'static str) -> impl Fn(Errno) -> Reason {
    move |errno| Reason::Local(step, errno)
}

fn failed(call: Call) -> impl Fn(Errno) -> Reason {
    move |errno| call.failed(errno, settings::service())
}

/// Gives a private receive queue all of its buffers.
fn post_receives(transport: &mut Transport) -> Outcome {
    let Transport {
        qp, pools, sizes, ..
    } = transport;
    if qp.srq().is_some() {
        return Ok(());
    }
    (0..sizes.recv)
        .try_for_each(|_| qp.post_receive(Buffer::new(&pools.pd.dma, pools.node)?))
        .map_err(local("post receive buffers"))
}

impl Handler for Conn {
    fn event(this: &Arc<Self>, id: &Locked<'_>, event: CmEvent<'_>) {
        let ends = Ends {
            local: this.net.local,
            peer: this.peer.nid,
            service: settings::service(),
        };
        let action = this
            .state
            .lock()
            .machine
            .handle_cm(&event, &ends, os::now());
        match action {
            Some(Action::ResolveRoute) => this.close_on(this.resolve_route(id)),
            Some(Action::Connect(offer)) => this.close_on(Self::connect(this, id, offer)),
            Some(Action::Establish(agreement)) => this.close_on(this.establish(id, agreement)),
            Some(Action::Poll) => this.schedule(),
            Some(Action::Close(reason)) => this.close(reason),
            Some(Action::WakeReaper) => this.net.reaper.notice_event(),
            None => {}
        }
    }
}

impl Conn {
    /// Starts an attempt. An error means that there is none, so no close will follow. Sleeps.
    pub(crate) fn dial(net: &Arc<Net>, peer: &Arc<Peer>, offer: Offer) -> Outcome {
        let iwarp = net
            .dev
            .adapter()
            .ok_or(Reason::DeviceGone)?
            .device()
            .attrs
            .iwarp;
        // Every connection's timers would wait with this thread.
        let made = reclaim::unless_exhausted(|| {
            Self::new(net, peer, Origin::Dialled(offer), |this| {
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
        // On InfiniBand and RoCE all connections can share one port. TCP tells them apart by it.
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

    /// Traces the phase that the machine has entered, and starts its timer.
    fn began(&self, phase: Phase) {
        self.subject().conn(phase.name());
        self.check();
    }

    fn resolve_route(&self, id: &Locked<'_>) -> Outcome {
        self.began(Phase::ResolvingRoute);
        id.resolve_route(settings::resolve_timeout())
            .map_err(failed(Call::ResolveRoute))
    }

    fn connect(this: &Arc<Self>, id: &Locked<'_>, offer: Offer) -> Outcome {
        this.began(Phase::Connecting);
        let (local, peer) = (this.net.local, this.peer.nid);
        let request =
            |ours: &Trailer| offer.request(local, peer, ours.features, settings::summed());
        Self::handshake(this, id, offer.depth, READS, request)
    }

    /// Takes on a request. After an error the caller must reject it. Sleeps.
    pub(crate) fn accept(
        net: &Arc<Net>,
        request: &ConnRequest<'_>,
        host: Host,
        agreement: Agreement,
    ) -> os::Result {
        let peer = loop {
            let peer = net.peer(agreement.peer.nid)?;
            if peer.touch() {
                break peer;
            }
        };
        // The reaper waits for this handler, so it, not we, will drop the identifier last.
        let (this, _) = Self::new(net, &peer, Origin::Accepted(agreement), |this| {
            request.adopt(this)
        })?;
        if let Err(reason) = Self::answer_request(&this, request, agreement) {
            let refusal = Refusal::NoResources(reason.failure().0);
            request
                .id
                .reject(&refusal.reject(Some((agreement.version, host))).encode());
            this.close(reason);
        }
        Ok(())
    }

    fn answer_request(
        this: &Arc<Self>,
        request: &ConnRequest<'_>,
        agreement: Agreement,
    ) -> Outcome {
        if let Some(reason) = this.state.lock().machine.reason() {
            return Err(reason);
        }
        let reply = |ours: &Trailer| agreement.accept(ours, settings::summed());
        Self::handshake(
            this,
            request.id,
            agreement.depth,
            request.reads.min(READS),
            reply,
        )
    }

    /// Makes the queue pair, and sends our CONNREQ or CONNACK. Whatever comes of that, the queue pair
    /// is left for the reaper, since no handler may destroy one.
    fn handshake(
        this: &Arc<Self>,
        id: &Locked<'_>,
        depth: u16,
        reads: u8,
        message: impl FnOnce(&Trailer) -> Message<'static>,
    ) -> Outcome {
        let (mut transport, reads) = Self::create_qp(this, id, depth, reads)?;
        let sent = post_receives(&mut transport).and_then(|()| {
            let mut bytes = [0; MAX_HEAD];
            let len = message(&transport.trailer).encode(&mut bytes);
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

    /// Also says how many of `reads` to ask for.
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
            // The first entry is for the head.
            max_send: size(sizing::pages(max_message, sizes.width.saturating_sub(1))),
            port_mtu: if attrs.iwarp {
                0
            } else {
                net.dev.port_mtu.load(Relaxed)
            },
            timeout: settings::timeout_seconds(),
            peer_credits: net.tunables.depth().into(),
        };
        let forced = tunables::check_mtu(params::ib_mtu()).unwrap_or_default();
        let transport = Transport {
            mtu: id.path_mtu(&qp, forced).unwrap_or_default(),
            qp,
            _cq_user: cq_user,
            pools,
            sizes,
            rnr_timer: None,
            trailer,
        };
        Ok((transport, reads))
    }

    /// Senders that find a shared receive queue empty must try again soon. Sleeps.
    fn confirm_rnr_timer(&self, id: &Locked<'_>) {
        let shares = |it: &Transport| it.qp.srq().is_some() && !it.is_iwarp();
        if !self.state.lock().transport.as_ref().is_some_and(shares) {
            return;
        }
        let timer = id.confirm_short_rnr_wait();
        if let Some(transport) = &mut self.state.lock().transport {
            transport.rnr_timer = timer;
        }
    }

    pub(super) fn prepare_session(&self, agreement: Agreement) -> Outcome {
        let limits = sizing::limits(agreement.depth, &self.net.tunables);
        let slots =
            BoxedSlice::new(limits.slots(agreement.depth)).map_err(local("make a connection"))?;
        let mut state = self.state.lock();
        let transport = state.transport.as_ref();
        let ours = Local {
            limits,
            trailer: transport.map(|it| it.trailer).unwrap_or_default(),
            iwarp: transport.is_some_and(Transport::is_iwarp),
        };
        state.machine.prepare(agreement, ours, slots, os::now());
        Ok(())
    }

    fn establish(&self, id: &Locked<'_>, agreement: Agreement) -> Outcome {
        self.confirm_rnr_timer(id);
        self.prepare_session(agreement)?;
        let net = &self.net;
        let mut waiting = loop {
            let result = self.peer.handle(net, |peer| {
                let conn = &mut self.state.lock().machine;
                peer.machine.establish(self.number, conn, os::now())
            });
            match result {
                EstablishResult::CloseFirst(other, reason) => other.close(reason),
                EstablishResult::TooLate => return Ok(()),
                EstablishResult::Broken(invariant) => return Err(Reason::Broken(invariant)),
                EstablishResult::Dispatch(waiting) => break waiting,
            }
            os::cond_resched();
        };
        net.handshakes.sub((self.side == Side::Accepted).into());
        self.peer.net_cpt.counters.add(Count::Connects, 1);
        if agreement.depth < net.tunables.depth() {
            log!(
                Net,
                "{}: queue depth reduced to {} with {}",
                net.local.nid,
                agreement.depth,
                self.peer.nid
            );
        }
        self.began(Phase::Established);
        self.schedule();
        for transfer in waiting.drain() {
            net.dispatch(self.peer.nid, transfer);
        }
        Ok(())
    }
}
