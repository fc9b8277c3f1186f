// SPDX-License-Identifier: GPL-2.0

//! An LNet network interface (`Net`), and the entry point for sends.
//!
//! A net, its peers and their connections own each other, so `peer.rs` and `conn.rs` import each other.

mod accept;
mod close;
mod cm;
mod completion;
mod conn;
mod connect;
mod destroy;
mod disconnect;
mod hold;
mod loopback;
mod peer;
mod peer_hash;
mod qp_setup;
mod reaper;
mod resume;
mod rx;
mod sessions;
mod status;
mod tx;

pub(crate) use conn::{Conn, CONNECTIONS};
pub(crate) use peer::{Peer, PEERS};
pub(crate) use reaper::{Reaper, ReaperRef};
pub(crate) use rx::Rx;

use crate::base::interface::Name;
use crate::base::time::Instant;
use crate::driver::dev::{Adapter, Dev};
use crate::driver::report::history::{CloseRecord, History};
use crate::driver::report::stats::{Count, Counters};
use crate::driver::transfer::{self, Transfer};
use crate::driver::{scheduler, settings};
use crate::lnet::log::log;
use crate::lnet::{Ni, Outbound};
use crate::os::alloc::{self, BoxedSlice};
use crate::os::{self, pin_data, pin_init, Arc, Broadcast, Gauge, Node, Result, Timers, Wakeup};
use crate::proto::nid::{Endpoint, Incarnation, Nid};
use crate::proto::outcome::Failure;
use crate::proto::reason::Reason;
use crate::proto::sizing;
use crate::proto::tunables::Tunables;
use core::sync::atomic::AtomicBool;
use core::sync::atomic::Ordering::{Relaxed, SeqCst};
use peer_hash::PeerHash;

pub(crate) type NetCpt = scheduler::NetCpt<Conn>;

/// What all nets share: the wake-ups of the module's threads, and the history of closes. The send
/// path does not use it.
#[pin_data]
pub(crate) struct Shared {
    /// Wakes the thread that runs timers and dials.
    pub(crate) connd: Arc<Wakeup>,
    /// Wakes the threads that follow links and adapters.
    pub(crate) monitor: Arc<Broadcast>,
    #[pin]
    pub(crate) history: History,
}

impl Shared {
    pub(crate) fn new() -> Result<Arc<Self>> {
        let (connd, monitor) = (Wakeup::new()?, Broadcast::new()?);
        let history = History::new()?;
        alloc::shared(pin_init!(Self {
            connd,
            monitor,
            history <- history,
        }))
    }
}

/// A new net's handles on the threads that work for it.
pub(crate) struct Workers {
    /// The net's CPU partitions. Never empty.
    pub(crate) cpts: BoxedSlice<Arc<NetCpt>>,
    pub(crate) counters: Counters,
    pub(crate) reaper: ReaperRef,
}

#[pin_data]
pub(crate) struct Net {
    pub(crate) local: Endpoint,
    pub(crate) interface: Name,
    pub(crate) tunables: Tunables,
    /// The net's CPU partitions. Never empty.
    pub(crate) cpts: BoxedSlice<Arc<NetCpt>>,
    peers: PeerHash,
    /// The peers that are in `peers`, each with its timer.
    #[pin]
    pub(crate) peer_timers: Timers<Peer>,
    /// Connections and attempts that have not begun to close.
    #[pin]
    pub(crate) conns: Timers<Conn>,
    /// The count of `conns`, plus closed connections that have yet to be destroyed.
    pub(crate) connections: Gauge,
    /// Requests that we have accepted, and that are not yet established.
    pub(crate) handshakes: Gauge,
    pub(crate) counters: Counters,
    down: AtomicBool,
    /// The net is shutting down, so no peer may be added.
    closing: AtomicBool,
    pub(crate) dev: Arc<Dev>,
    shared: Arc<Shared>,
    reaper: ReaperRef,
    /// The last field, because the module can be unloaded as soon as this is dropped.
    pub(crate) ni: Ni,
}

impl Net {
    pub(crate) fn new(
        shared: &Arc<Shared>,
        dev: &Arc<Dev>,
        ni: Ni,
        nid: Nid,
        interface: Name,
        tunables: Tunables,
        workers: Workers,
    ) -> Result<Arc<Self>> {
        let Workers {
            cpts,
            counters,
            reaper,
        } = workers;
        let peers = PeerHash::new()?;
        alloc::shared(pin_init!(Self {
            local: Endpoint { nid, stamp: Incarnation::from_seed(os::wall_clock_micros()) },
            interface,
            tunables,
            cpts,
            peers,
            peer_timers <- Timers::new(),
            conns <- Timers::new(),
            connections: Gauge::new(),
            handshakes: Gauge::new(),
            counters,
            down: AtomicBool::new(false),
            closing: AtomicBool::new(false),
            dev: dev.clone(),
            shared: shared.clone(),
            reaper,
            ni,
        }))
    }

    /// The queue depth that we offer, and the most that we accept.
    pub(crate) fn max_depth(&self, adapter: Option<&Adapter>) -> u16 {
        adapter.map_or(self.tunables.depth(), |adapter| {
            sizing::max_depth(&self.tunables, &adapter.device().attrs.limits)
        })
    }

    pub(crate) fn is_down(&self) -> bool {
        self.down.load(SeqCst)
    }

    /// Tells LNet whether to use the interface. An error says why not. Sleeps.
    pub(crate) fn set_link(&self, link: core::result::Result<(), &str>) {
        if self.down.swap(link.is_err(), SeqCst) == link.is_err() {
            return;
        }
        self.ni.set_fatal(link.is_err());
        let (nid, interface) = (self.local.nid, self.interface);
        match link {
            Ok(()) => log!(Warning, "{nid} on {interface} is up again"),
            Err(why) => log!(Warning, "{nid} on {interface} is down: {why}"),
        }
    }

    fn last_heard(&self) -> Instant {
        let times = self
            .cpts
            .iter()
            .map(|net_cpt| net_cpt.last_heard.load(Relaxed));
        Instant(times.max().unwrap_or_default())
    }

    fn is_closing(&self) -> bool {
        self.closing.load(SeqCst)
    }

    /// Counts a close or a reject, and passes it to the history and the log.
    pub(crate) fn record(&self, record: CloseRecord) {
        self.counters.add_close(record.cause_index());
        self.shared.history.record(self.local.nid, record);
    }

    /// Allocates a transfer for a message, or fails the message. May sleep, and may call the driver.
    #[cold]
    fn new_transfer(&self, outbound: Outbound<'_>) -> Option<Node<Transfer>> {
        match Transfer::new(outbound.vmflush) {
            Ok(mut transfer) => {
                transfer.load(outbound);
                return Some(transfer);
            }
            Err(errno) => transfer::fail(outbound, &self.ni, Failure::blameless(errno)),
        }
        None
    }

    /// Sends a message on one of the peer's connections, or queues it until there is one. May
    /// sleep.
    pub(crate) fn dispatch(&self, target: Nid, mut transfer: Node<Transfer>) {
        // The message comes back only if the peer has just retired or the connection has just
        // closed. The next look-up will not find those again.
        loop {
            let unsent = match self.peer(target) {
                Ok(peer) => peer.send(self, transfer),
                Err(errno) => {
                    self.counters.add(Count::MessagesFailed, 1);
                    return Transfer::fail(transfer, &self.ni, None, Failure::blameless(errno));
                }
            };
            match unsent {
                Ok(()) => return,
                Err(unsent) => transfer = unsent,
            }
        }
    }

    /// Starts connecting to those `persistent_peers` that are on this net. It skips our own NID, so
    /// that all nodes can use one list.
    pub(crate) fn keep_persistent_peers(&self) -> Result {
        let ours = self.local.nid;
        let mut wanted = settings::persistent_peers()
            .flatten()
            .filter(|nid| nid.net() == ours.net() && *nid != ours);
        wanted.try_for_each(|nid| self.peer(nid).map(|peer| peer.persist(self)))
    }

    /// Ends every hold once LNet has begun to delete the interface. It makes no call until it has
    /// every message back, so `connd` must ask. Sleeps.
    pub(crate) fn end_holds_if_deleted(&self) {
        if !self.ni.is_active() {
            for peer in self.peer_timers.iter() {
                peer.end_holds(self, Reason::Shutdown);
                os::cond_resched();
            }
        }
    }

    /// Refuses new peers, closes every connection and fails whatever is waiting. Sleeps.
    pub(crate) fn close(&self) {
        self.closing.store(true, SeqCst);
        self.peers.synchronize();
        self.peer_timers.iter().for_each(|peer| peer.retire(self));
        self.reaper.wake();
    }
}

/// The way to a message's next hop.
pub(crate) enum Route {
    Conn(Arc<Conn>),
    /// There is no established connection to this NID.
    Unconnected(Arc<Net>, Nid),
}

impl Route {
    #[inline(always)]
    pub(crate) fn new(net: &Arc<Net>, target: Nid) -> Self {
        let conn = net
            .peers
            .with(target, |peer| peer.state.lock().machine.next_conn());
        conn.map_or_else(|| Self::Unconnected(net.clone(), target), Self::Conn)
    }

    /// May sleep, and may call the driver.
    #[inline(always)]
    pub(crate) fn send(self, outbound: Outbound<'_>) {
        match self {
            Self::Conn(conn) => conn.send(outbound),
            Self::Unconnected(net, target) => {
                if let Some(transfer) = net.new_transfer(outbound) {
                    net.dispatch(target, transfer);
                }
            }
        }
    }
}
