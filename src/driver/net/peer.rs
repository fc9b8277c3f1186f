// SPDX-License-Identifier: GPL-2.0

//! A peer's lock and timer, and the code that carries out the actions of [`crate::proto::peer`].
//!
//! A connection is established or closed with its peer locked, so a sender never finds one that
//! is closing. Whatever calls LNet is left to `connd`, through the peer's timer.

use super::conn::Conn;
use super::sessions::Sessions;
use super::{Net, NetCpt};
use crate::base::time::{Duration, Instant};
use crate::base::timer_wheel::TimerId;
use crate::driver::report::flow::PathInfo;
use crate::driver::report::history::CloseRecord;
use crate::driver::report::stats::{Count, TrafficStats};
use crate::driver::settings;
use crate::driver::transfer::Transfer;
use crate::os::alloc::{self, BoxedSlice};
use crate::os::{self, new_spinlock, pin_data, pin_init, trace};
use crate::os::{Arc, Counted, Fifo, Gauge, Node, Queue, Result, SpinLock};
use crate::proto::nid::Nid;
use crate::proto::outcome::Failure;
use crate::proto::peer::{self, Action, Config, Member, Route, Summary};
use crate::proto::phase::{Phase, Side};
use crate::proto::reason::Reason;

pub(crate) static PEERS: Gauge = Gauge::new();

impl Member for Arc<Conn> {
    fn number(&self) -> u64 {
        self.number
    }
}

pub(super) struct State {
    pub(super) machine: peer::Peer<Queue<Arc<Conn>>, Queue<Transfer>>,
    pub(super) sessions: Sessions,
    /// `None` once the record has left the net.
    timer: Option<TimerId>,
    /// The traffic of the peer's closed connections, and the messages that failed without a
    /// connection.
    pub(super) past_traffic: TrafficStats,
    /// The path information of the peer's latest closed connection.
    pub(super) path: Option<PathInfo>,
    /// `Some` while one of the peer's connections is queued for a reaper or being reaped. Holds
    /// those that wait behind it.
    pub(super) to_reap: Option<Queue<Arc<Conn>>>,
}

#[pin_data]
pub(crate) struct Peer {
    pub(crate) nid: Nid,
    pub(crate) net_cpt: Arc<NetCpt>,
    /// The count of the peer's connections and attempts, until their `cm_id`s have been destroyed.
    pub(crate) connections: Gauge,
    #[pin]
    pub(super) state: SpinLock<State>,
    _counted: Counted,
}

impl Peer {
    /// Makes a record, which has a timer in the net until it retires. May sleep.
    pub(super) fn new(net: &Net, nid: Nid, net_cpt: &Arc<NetCpt>) -> Result<Arc<Self>> {
        let state = State {
            machine: peer::Peer::new(os::now()),
            sessions: Sessions::default(),
            timer: None,
            past_traffic: TrafficStats::default(),
            path: None,
            to_reap: None,
        };
        let this = alloc::shared(pin_init!(Self {
            nid,
            net_cpt: net_cpt.clone(),
            connections: Gauge::new(),
            state <- new_spinlock!(state, "ko2iblnd::peer"),
            _counted: PEERS.count(),
        }))?;
        let timer = net.peer_timers.insert(&this)?;
        this.state.lock().timer = Some(timer);
        this.set_timer(net);
        Ok(this)
    }

    /// Runs `event` under the peer's lock, and wakes `connd` if the state machine then needs
    /// polling.
    pub(super) fn handle<R>(&self, net: &Net, event: impl FnOnce(&mut State) -> R) -> R {
        let mut state = self.state.lock();
        let result = event(&mut state);
        if let (true, Some(timer)) = (state.machine.take_wakeup(), state.timer) {
            net.peer_timers.wake_by(timer, Instant::PAST);
            net.shared.connd.wake();
        }
        result
    }

    pub(super) fn persist(&self, net: &Net) {
        self.handle(net, |state| state.machine.persist());
    }

    /// Postpones the expiry of the record. Returns `false` if it has already retired.
    pub(super) fn touch(&self) -> bool {
        self.state.lock().machine.touch(os::now())
    }

    /// Sends or queues a message. Returns it as the error if the record has just retired or the
    /// chosen connection has just closed. May sleep.
    pub(super) fn send(
        &self,
        net: &Net,
        transfer: Node<Transfer>,
    ) -> core::result::Result<(), Node<Transfer>> {
        let is_holding = self.state.lock().machine.is_holding();
        let has_other_route = is_holding && transfer.has_other_route();
        let send = |state: &mut State| {
            if has_other_route
                && state.machine.is_holding()
                && !core::mem::replace(&mut state.sessions.has_other_route, true)
            {
                state.machine.wake();
            }
            state.machine.send(transfer, os::now)
        };
        match self.handle(net, send) {
            Route::Via(conn, transfer) => conn.send_transfer(transfer),
            Route::Queued => Ok(()),
            Route::Retired(transfer) => Err(transfer),
        }
    }

    /// The peer's connections and attempts. Any that are added while this runs may be left out. May
    /// sleep.
    pub(crate) fn conns(&self) -> Result<BoxedSlice<Option<Arc<Conn>>>> {
        let summary = self.summary();
        let mut list = BoxedSlice::new(summary.connections.saturating_add(summary.attempts))?;
        for (place, conn) in list.iter_mut().zip(self.state.lock().machine.conns()) {
            *place = Some(conn.clone());
        }
        Ok(list)
    }

    /// Closes those of its present connections and attempts that are `chosen`, and says whether
    /// there were any. Needs no memory. Sleeps.
    pub(crate) fn close(&self, reason: Reason, chosen: impl Fn(&Conn) -> bool) -> bool {
        let newer = Conn::next_number();
        let next = || {
            let state = self.state.lock();
            let mut conns = state.machine.conns();
            conns
                .find(|conn| conn.number < newer && chosen(conn))
                .cloned()
        };
        let closed = core::iter::from_fn(next).inspect(|conn| {
            conn.close(reason);
            os::cond_resched();
        });
        closed.count() > 0
    }

    /// Closes everything, and fails the messages that are waiting. Sleeps.
    pub(crate) fn clear(&self, net: &Net, reason: Reason) {
        self.handle(net, |state| state.machine.begin_clear(reason));
        self.close(reason, |_| true);
        self.end_holds(net, reason);
        if let Some((messages, failure)) = self.handle(net, |state| state.machine.end_clear()) {
            self.fail_all(net, messages, failure);
        }
    }

    /// Takes the record out of the net for good. Sleeps.
    pub(super) fn retire(&self, net: &Net) {
        self.leave(net, |state| {
            state.machine.retire();
            true
        });
        self.clear(net, Reason::Shutdown);
    }

    fn leave(&self, net: &Net, retires: impl FnOnce(&mut State) -> bool) {
        let mut timer = None;
        net.forget(self, || {
            let mut state = self.state.lock();
            let leaves = retires(&mut state);
            if leaves {
                timer = state.timer.take();
            }
            leaves
        });
        drop(timer.map(|timer| net.peer_timers.remove(timer)));
    }

    fn fail_all(&self, net: &Net, mut messages: Queue<Transfer>, failure: Failure) {
        messages
            .drain()
            .for_each(|transfer| self.fail(net, transfer, failure));
    }

    /// Fails a message that was waiting. May sleep, and may call the driver.
    fn fail(&self, net: &Net, transfer: Node<Transfer>, failure: Failure) {
        self.count_failure();
        Transfer::fail(transfer, &net.ni, None, failure);
    }

    /// Counts a failed message that has no established connection to be counted on.
    pub(super) fn count_failure(&self) {
        self.state
            .lock()
            .past_traffic
            .count(Count::MessagesFailed, 1);
        self.net_cpt.counters.add(Count::MessagesFailed, 1);
    }

    fn config(net: &Net) -> Config {
        Config {
            timeout: settings::timeout(),
            conns_per_peer: net.ni.conns_per_peer().clamp(1, u16::MAX.into()) as u16,
            depth: net.max_depth(net.dev.adapter().as_deref()),
            active: net.ni.is_active(),
            last_heard: net.last_heard(),
        }
    }

    /// Does whatever is due, and sets the timer again. For `connd`.
    pub(crate) fn visit(this: &Arc<Self>, net: &Arc<Net>) {
        Self::visit_holds(this, net);
        let next = || {
            let config = Self::config(net);
            this.state.lock().machine.poll(&config, os::now())
        };
        while let Some(action) = next() {
            match action {
                Action::ReportDown(last_alive) => net.ni.peer_down(this.nid, last_alive),
                Action::Fail(messages, failure) => this.fail_all(net, messages, failure),
                Action::Expire {
                    tx,
                    failure,
                    waited,
                    last,
                } => {
                    let local = net.local.nid;
                    trace::Subject::new(local.0, this.nid.0, 0).timeout("connection", waited);
                    net.shared.history.expired(local, this.nid, waited, last);
                    this.fail(net, tx, failure);
                }
                Action::Dial(offer) => {
                    if let Err(reason) = Conn::dial(net, this, offer) {
                        this.could_not_dial(net, reason);
                    }
                }
                Action::Retire => this.leave(net, |state| state.machine.retire_if_idle(os::now())),
            }
        }
        this.set_timer(net);
    }

    fn set_timer(&self, net: &Net) {
        let config = Self::config(net);
        let state = self.state.lock();
        let times = [
            state.machine.poll_timeout(&config),
            self.next_for_holds(net, &state),
        ];
        if let (Some(timer), Some(at)) = (state.timer, times.into_iter().flatten().min()) {
            // Never set the timer in the past, or `connd` would visit the peer again at once.
            net.peer_timers
                .wake_by(timer, at.max(os::now().after(Duration(1))));
        }
    }

    fn could_not_dial(&self, net: &Net, reason: Reason) {
        net.record(CloseRecord {
            peer: self.nid,
            conn: 0,
            side: Side::Dialled,
            stage: Phase::ResolvingAddress,
            reason,
            after: Duration::default(),
            routine: !reason.is_error(),
            negotiation: false,
        });
        self.handle(net, |state| {
            state
                .machine
                .handle_dial_failure(reason, os::now(), os::random() as u32)
        });
    }

    pub(crate) fn summary(&self) -> Summary {
        self.state.lock().machine.summary(os::now())
    }

    /// The path information of the peer's latest closed connection.
    pub(crate) fn last_path(&self) -> Option<PathInfo> {
        self.state.lock().path
    }

    /// The traffic of the peer's closed connections, and the messages that failed without a
    /// connection.
    pub(crate) fn past_traffic(&self) -> TrafficStats {
        self.state.lock().past_traffic
    }
}
