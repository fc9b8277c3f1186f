// SPDX-License-Identifier: GPL-2.0

//! A connection's lock, timer and RDMA objects, around the state machine of [`crate::proto::conn`].
//!
//! A connection owns its `cm_id` and queue pair, and they hold references back to it. Only
//! [`Conn::reap`] breaks those cycles, and every published connection reaches it through
//! [`Conn::close`].

use super::peer::Peer;
use super::Net;
use crate::base::errno::Errno;
use crate::base::queues::Queues;
use crate::base::time::Instant;
use crate::base::timer_wheel::TimerId;
use crate::driver::report::stats::{Count, Counters, TrafficStats};
use crate::driver::scheduler::{CqUser, Work};
use crate::driver::settings;
use crate::driver::transfer::{Pools, Transfer};
use crate::os::alloc::{self, BoxedSlice};
use crate::os::{self, new_spinlock, pin_data, pin_init, trace};
use crate::os::{Arc, Counted, Gauge, Node, Queue, Result, RunQueueEntry, SpinLock};
use crate::proto::channel::{Clock, Slot};
use crate::proto::conn::{self, Origin};
use crate::proto::phase::{Phase, Side};
use crate::proto::reason::Reason;
use crate::proto::wire::Trailer;
use crate::rdma::{CmId, FabricIds, Qp};
use core::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};

pub(crate) static CONNECTIONS: Gauge = Gauge::new();
static NEXT_NUMBER: AtomicU64 = AtomicU64::new(1);

type Slots = BoxedSlice<Slot<Node<Transfer>>>;
pub(super) type Machine = conn::Conn<Slots, Queue<Transfer>>;
type Session = conn::Session<Slots, Queue<Transfer>>;
pub(super) type DetachedSession = conn::DetachedSession<Slots, Queue<Transfer>>;

/// A connection's queue pair, and its other resources on the adapter.
pub(super) struct Transport {
    pub(super) qp: Qp<Conn>,
    pub(super) _cq_user: CqUser<Conn>,
    pub(super) pools: Arc<Pools>,
    pub(super) sizes: Queues,
    /// The code of the queue pair's RNR timer, if it uses an SRQ and could be queried.
    pub(super) rnr_timer: Option<u8>,
    /// The path's MTU in bytes, or 0 if that is unknown. iWARP has none.
    pub(super) mtu: u32,
    /// Empty until the connection is established.
    pub(super) ids: FabricIds,
    /// The features and message sizes that we offer with this queue pair.
    pub(super) trailer: Trailer,
    /// A copy of [`State::timer`], for the data path.
    pub(super) timer: Option<TimerId>,
    /// The number of schedulers that are giving LNet a batch of the connection's messages. Each
    /// calls `post_queued` at the end, so returning credits can wait until then.
    pub(super) batches: u32,
    pub(super) traffic: TrafficStats,
}

impl Transport {
    pub(super) fn is_iwarp(&self) -> bool {
        self.pools.pd.device().attrs.iwarp
    }
}

/// The progress of a closed connection's teardown.
#[derive(Default)]
pub(super) struct Progress {
    /// If a GOODBYE was posted, until when to wait for its completion.
    pub(super) goodbye: Option<Instant>,
    pub(super) disconnect_begun: bool,
    /// The peer is sent a disconnect request (DREQ), which the RDMA CM may have to resend.
    pub(super) awaits_answer: bool,
    /// The connection is counted in [`super::Reaper::unconfirmed`].
    pub(super) unconfirmed: bool,
    /// How many attempts to drain or destroy its queue pair and regions have failed, and when to
    /// try next.
    pub(super) failed_attempts: u8,
    pub(super) retry_at: Option<Instant>,
    /// Its session has been kept for a new connection, since the reaper last took it.
    pub(super) held: bool,
    pub(super) qp_released: bool,
}

pub(super) struct State {
    pub(super) machine: Machine,
    pub(super) id: Option<Arc<CmId<Conn>>>,
    pub(super) transport: Option<Transport>,
    pub(super) timer: Option<TimerId>,
    /// The preallocated node that queues the connection for the closer and the reapers.
    pub(super) reap_item: Option<Node<Arc<Conn>>>,
    pub(super) teardown: Progress,
}

/// An established connection, with its lock held.
pub(super) struct SessionGuard<'a> {
    pub(super) conn: &'a Conn,
    pub(super) transport: &'a mut Transport,
    pub(super) session: &'a mut Session,
}

impl State {
    #[inline(always)]
    pub(super) fn session_guard<'a>(&'a mut self, conn: &'a Conn) -> Option<SessionGuard<'a>> {
        Some(SessionGuard {
            conn,
            transport: self.transport.as_mut()?,
            session: self.machine.open()?,
        })
    }

    pub(super) fn traffic(&self, now: Instant) -> TrafficStats {
        let mut traffic = self
            .transport
            .as_ref()
            .map(|it| it.traffic)
            .unwrap_or_default();
        if let Some(session) = self.machine.session() {
            traffic.starved = session.channel().starved(now);
        }
        traffic
    }
}

impl SessionGuard<'_> {
    #[inline(always)]
    pub(super) fn count(&mut self, count: Count, amount: u64) {
        self.transport.traffic.count(count, amount);
        self.conn.counters.add(count, amount);
    }

    /// Checks for a silent peer, and posts any echo or keepalive that is due.
    fn tick(&mut self, clock: Clock) -> core::result::Result<(), Reason> {
        let listening = || self.transport.qp.is_listening();
        let next = self
            .session
            .handle_tick(settings::echo_timeout(), listening, clock.now)?;
        if let (Some(timer), Some(at)) = (self.transport.timer, next) {
            self.conn.net.conns.wake_by(timer, at);
        }
        self.post_queued(clock)
    }
}

#[pin_data]
pub(crate) struct Conn {
    pub(crate) number: u64,
    pub(crate) side: Side,
    pub(super) trace: trace::Subject,
    #[pin]
    pub(super) state: SpinLock<State>,
    pub(super) run_entry: RunQueueEntry<Work<Conn>>,
    pub(super) counters: Counters,
    /// One more than the `enum ib_event_type` with which the queue pair failed, or 0.
    pub(super) fault: AtomicU32,
    /// The number of the first connection of the session that it has or had. A peer chooses tokens,
    /// and could repeat one, so only this says which session a received message belongs to.
    pub(super) session: AtomicU64,
    _counted: Counted,
    pub(crate) peer: Arc<Peer>,
    /// The last field, because the net's shutdown may finish as soon as this is dropped.
    pub(super) net: Arc<Net>,
}

impl Conn {
    /// Creates a connection with the `cm_id` that `identify` returns, and adds it to its peer and
    /// net. From then on any thread may close it. May sleep.
    pub(super) fn new(
        net: &Arc<Net>,
        peer: &Arc<Peer>,
        origin: Origin,
        identify: impl FnOnce(&Arc<Self>) -> Result<Arc<CmId<Self>>>,
    ) -> Result<(Arc<Self>, Arc<CmId<Self>>)> {
        let this = Self::unpublished(net, peer, origin)?;
        let item = || Node::with(|| this.clone());
        let (member, reap_item) = (item()?, item()?);
        let poll_item = Node::with(|| Work::Conn(this.clone()))?;
        let id = identify(&this)?;

        this.run_entry.begin(poll_item);
        let mut state = this.state.lock();
        (state.id, state.reap_item) = (Some(id.clone()), Some(reap_item));
        let phase = state.machine.phase();
        drop(state);
        net.connections.add(1);
        peer.connections.add(1);
        net.handshakes.add((phase == Phase::Accepting).into());
        this.trace.conn(phase.name());
        this.close_on(peer.handle(net, |peer| peer.machine.handle_attempt(member)));
        this.keep_timer(net.conns.insert(&this));
        Ok((this, id))
    }

    fn unpublished(net: &Arc<Net>, peer: &Arc<Peer>, origin: Origin) -> Result<Arc<Self>> {
        let state = move || State {
            machine: Machine::new(origin, os::now()),
            id: None,
            transport: None,
            timer: None,
            reap_item: None,
            teardown: Progress::default(),
        };
        let number = NEXT_NUMBER.fetch_add(1, Relaxed);
        alloc::shared(pin_init!(Self {
            trace: trace::Subject::new(net.local.nid.0, peer.nid.0, number),
            session: AtomicU64::new(number),
            number,
            side: origin.side(),
            state <- new_spinlock!(state(), "ko2iblnd::conn"),
            run_entry: RunQueueEntry::new(),
            counters: net.counters.clone(),
            fault: AtomicU32::new(0),
            _counted: CONNECTIONS.count(),
            peer: peer.clone(),
            net: net.clone(),
        }))
    }

    /// Stores the connection's entry in the net's timer list, or removes that again if the
    /// connection has been closed meanwhile.
    fn keep_timer(&self, timer: Result<TimerId>) {
        let mut state = self.state.lock();
        match timer {
            Ok(timer) if state.machine.phase() != Phase::Closing => {
                state.timer = Some(timer);
                drop(state);
                self.check();
            }
            Ok(timer) => drop(self.net.conns.remove(timer)),
            Err(errno) => {
                drop(state);
                self.close(Reason::Local("list a connection", errno));
            }
        }
    }

    /// Closes the connection if something is overdue, sends a keepalive or an echo if one is due,
    /// and sets the timer.
    pub(crate) fn check(&self) {
        settings::note_periods();
        let mut state = self.state.lock();
        let has_messages = |transport: &Transport| transport.qp.has_messages();
        if state.machine.phase() == Phase::Accepting
            && state.transport.as_ref().is_some_and(has_messages)
        {
            state.machine.handle_early_message();
        }
        let clock = settings::clock();
        let next = state.machine.handle_timeout(clock, settings::keepalive());
        let checked = next.and_then(|at| {
            if let Some(timer) = state.timer {
                self.net.conns.wake_by(timer, at);
            }
            state
                .session_guard(self)
                .map_or(Ok(()), |mut guard| guard.tick(clock))
        });
        drop(state);
        self.close_on(checked);
    }

    /// Connections made from now on have this number or a higher one.
    pub(super) fn next_number() -> u64 {
        NEXT_NUMBER.load(Relaxed)
    }

    /// If the connection is established, runs `work` under its lock and then posts whatever can be
    /// sent. Closes the connection if either fails.
    pub(super) fn with_session(
        &self,
        work: impl FnOnce(&mut SessionGuard<'_>, Clock) -> core::result::Result<(), Reason>,
    ) {
        let mut state = self.state.lock();
        let Some(mut guard) = state.session_guard(self) else {
            return;
        };
        let clock = settings::clock();
        let posted = work(&mut guard, clock).and_then(|()| guard.post_queued(clock));
        drop(state);
        self.close_on(posted);
    }

    /// Sets the `timer` that checks for a silent peer.
    #[cold]
    pub(super) fn begin_watch(&self, timer: Option<TimerId>, clock: Clock) {
        let tick = settings::echo_timeout().tick();
        timer.inspect(|timer| self.net.conns.wake_by(*timer, clock.now.after(tick)));
        if tick < settings::HOUSEKEEPING_PERIOD {
            self.net.shared.connd.wake();
        }
    }

    /// Makes sure that a scheduler will process the connection. Any context.
    pub(super) fn schedule(&self) {
        if let Some(item) = self.run_entry.claim() {
            self.counters.add(Count::Wakeups, 1);
            self.peer.net_cpt.queue.push(item);
        }
    }

    /// Fails the queue pair of an established connection. Sleeps.
    pub(crate) fn cut(&self) -> Result {
        let mut state = self.state.lock();
        // Poll first: bnxt_re reports as flushed whatever it has completed and we have yet to poll.
        let is_established = state
            .session_guard(self)
            .map(|it| it.transport.qp.catch_up())
            .is_some();
        let id = state.id.clone().filter(|_| is_established);
        drop(state);
        id.ok_or(Errno::ENOENT)?.locked(|id| id.fail_qp())?;
        // An idle queue pair would have no completion to show its failure.
        self.with_session(|guard, _| {
            guard.session.probe();
            Ok(())
        });
        Ok(())
    }

    #[cfg(o2ib_faults)]
    pub(crate) fn inject(&self, code: u32) {
        let id = self.state.lock().id.clone();
        id.inspect(|id| id.inject(code));
    }
}
