// SPDX-License-Identifier: GPL-2.0

//! A connection, from the first step of its handshake until it has been taken apart.
//!
//! It owns its identifier and queue pair, and they refer back to it. Only [`Conn::reap`] breaks
//! those cycles, and every connection that is published reaches it through [`Conn::close`].

mod close;
mod connect;
mod post;
mod receive;
mod serve;

pub(super) use close::Ending;
pub(super) use receive::{Note, Rx};
pub(super) use serve::Jobs;

use super::adapter::Share;
use super::journal::Side;
use super::net::Net;
use super::peer::Peer;
use super::settings;
use super::stats::{Count, Tally};
use super::stock::Stock;
use super::transfer::Transfer;
use super::wake::Place;
use crate::os::alloc::{self, Slice};
use crate::os::{self, new_spinlock, pin_data, pin_init, trace};
use crate::os::{Arc, Counted, Gauge, IrqLock, Node, Queue, Result, SpinLock};
use crate::proto::channel::{self, Pending, Slot};
use crate::proto::handshake::{Agreement, Offer};
use crate::proto::lifecycle::Phase;
use crate::proto::reason::Reason;
use crate::proto::roster::Seat;
use crate::proto::time::{Instant, Span};
use crate::proto::wire::Version;
use crate::rdma::{CmId, Qp};
use core::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};
use serve::Turn;

pub(super) static CONNECTIONS: Gauge = Gauge::new();
static NEXT_NUMBER: AtomicU64 = AtomicU64::new(1);

type Channel = channel::Channel<Slice<Slot<Node<Transfer>>>>;

/// What the handshake starts from.
#[derive(Clone, Copy)]
enum Origin {
    Dialled(Offer),
    Accepted(Agreement),
}

/// What a connection has on the adapter.
struct Fabric {
    qp: Qp<Conn>,
    share: Option<Share>,
    stock: Arc<Stock>,
    /// Gather entries per write.
    width: u32,
    /// The path's, in bytes. iWARP has none.
    mtu: u32,
}

impl Fabric {
    fn is_iwarp(&self) -> bool {
        self.stock.pd.device().facts.iwarp
    }
}

/// What a connection has once it is established.
struct Session {
    channel: Channel,
    /// Messages beyond the channel's share of requests. LNet's own limit makes them rare.
    backlog: Queue<Transfer>,
    tally: Tally,
    /// Schedulers that are in the middle of a batch, and will pump at its end.
    corks: u32,
    /// The peer has disconnected; what it sent before is still to be handled.
    draining: bool,
    /// Nothing may be sent until the peer's first message has come.
    mute: bool,
    last_alive: Instant,
}

struct State {
    phase: Phase,
    /// When the phase began.
    since: Instant,
    id: Option<Arc<CmId<Conn>>>,
    fabric: Option<Fabric>,
    session: Option<Session>,
    /// The connection manager has completed the handshake, whatever we made of it.
    connected: bool,
    /// Why it is closing, and the phase that it was in.
    closed: Option<(Reason, Phase)>,
    seat: Option<Seat>,
    /// Its place in the reaper's queue.
    grave: Option<Place>,
}

/// An established connection, with its lock held.
struct Open<'a> {
    conn: &'a Conn,
    fabric: &'a mut Fabric,
    session: &'a mut Session,
}

impl State {
    fn open<'a>(&'a mut self, conn: &'a Conn) -> Option<Open<'a>> {
        let (fabric, session) = (self.fabric.as_mut()?, self.session.as_mut()?);
        (self.phase == Phase::Established).then_some(Open {
            conn,
            fabric,
            session,
        })
    }

    /// Moves on to `phase`, unless the connection is closing.
    fn enter(&mut self, phase: Phase) -> bool {
        let alive = self.phase != Phase::Closing;
        if alive {
            (self.phase, self.since) = (phase, os::now());
        }
        alive
    }
}

impl Open<'_> {
    fn count(&mut self, count: Count, amount: u64) {
        self.session.tally.count(count, amount);
        self.conn.peer.lane.counters.add(count, amount);
    }
}

impl Session {
    fn tally(&self, now: Instant) -> Tally {
        let mut tally = self.tally;
        tally.starved = self.channel.starved(now);
        tally
    }
}

/// How the traffic on one or more established connections stands.
#[derive(Clone, Copy, Default)]
pub(super) struct Flow {
    pub(super) depth: u16,
    pub(super) held: u64,
    pub(super) reserved: u64,
    pub(super) owed: u64,
    pub(super) queued: usize,
    pub(super) active: usize,
    /// The operation whose deadline comes first.
    pub(super) oldest: Option<Pending>,
    pub(super) tally: Tally,
}

impl Flow {
    pub(super) fn add(&mut self, other: &Self) {
        self.depth = self.depth.max(other.depth);
        self.held = self.held.saturating_add(other.held);
        self.reserved = self.reserved.saturating_add(other.reserved);
        self.owed = self.owed.saturating_add(other.owed);
        self.queued = self.queued.saturating_add(other.queued);
        self.active = self.active.saturating_add(other.active);
        self.oldest = self
            .oldest
            .into_iter()
            .chain(other.oldest)
            .min_by_key(|pending| pending.began);
        self.tally.add(&other.tally);
    }
}

pub(super) struct Status {
    pub(super) phase: Phase,
    /// The time in that phase.
    pub(super) age: Span,
    pub(super) version: Option<Version>,
    pub(super) mtu: u32,
    pub(super) flow: Option<Flow>,
}

#[pin_data]
pub(crate) struct Conn {
    pub(super) number: u64,
    origin: Origin,
    #[pin]
    state: SpinLock<State>,
    #[pin]
    turn: IrqLock<Turn>,
    /// One more than the `enum ib_event_type` that broke the queue pair, or 0.
    fault: AtomicU32,
    _counted: Counted,
    pub(super) peer: Arc<Peer>,
    /// Last, because a shutdown may end once it is gone.
    pub(super) net: Arc<Net>,
}

impl Conn {
    /// Makes a connection, gives it the identifier that `identify` makes, and publishes it. From
    /// then on anyone may close it. May sleep.
    fn new(
        net: &Arc<Net>,
        peer: &Arc<Peer>,
        origin: Origin,
        identify: impl FnOnce(&Arc<Self>) -> Result<Arc<CmId<Self>>>,
    ) -> Result<(Arc<Self>, Arc<CmId<Self>>)> {
        let phase = match origin {
            Origin::Dialled(_) => Phase::ResolvingAddress,
            Origin::Accepted(_) => Phase::Accepting,
        };
        let this = alloc::shared(pin_init!(Self {
            number: NEXT_NUMBER.fetch_add(1, Relaxed),
            origin,
            state <- new_spinlock!(
                State { phase, since: os::now(), id: None, fabric: None, session: None, connected: false, closed: None, seat: None, grave: None },
                "ko2iblnd::conn"
            ),
            turn <- IrqLock::new(Turn::Retired),
            fault: AtomicU32::new(0),
            _counted: CONNECTIONS.count(),
            peer: peer.clone(),
            net: net.clone(),
        }))?;
        let place = || Node::with(|| this.clone());
        let (turn, member, grave) = (place()?, place()?, place()?);
        let id = identify(&this)?;

        this.turn.with(|idle| *idle = Turn::Idle(turn));
        let mut state = this.state.lock();
        (state.id, state.grave) = (Some(id.clone()), Some(grave));
        drop(state);
        net.connections.add(1);
        net.handshakes.add((phase == Phase::Accepting).into());
        this.subject().conn(phase.name());
        if !peer.admit(member) {
            this.close(Reason::Shutdown);
        }
        this.enrol(net.conns.insert(&this));
        Ok((this, id))
    }

    /// Takes the seat that the net has given it, or gives it up if it has been closed meanwhile.
    fn enrol(&self, seat: Result<Seat>) {
        let mut state = self.state.lock();
        match seat {
            Ok(seat) if state.phase != Phase::Closing => {
                state.seat = Some(seat);
                drop(state);
                self.check();
            }
            Ok(seat) => drop(self.net.conns.remove(seat)),
            Err(errno) => {
                drop(state);
                self.close(Reason::Local("list a connection", errno));
            }
        }
    }

    /// Connections made from now on have this number or a higher one.
    pub(super) fn next_number() -> u64 {
        NEXT_NUMBER.load(Relaxed)
    }

    pub(super) fn side(&self) -> Side {
        match self.origin {
            Origin::Dialled(_) => Side::Dialled,
            Origin::Accepted(_) => Side::Accepted,
        }
    }

    fn subject(&self) -> trace::Subject {
        trace::Subject::new(self.net.local.nid, self.peer.nid, self.number)
    }

    /// Runs `work` and posts what then can leave, if the connection is established.
    fn with_open(&self, work: impl FnOnce(&mut Open<'_>)) {
        let mut state = self.state.lock();
        let Some(mut open) = state.open(self) else {
            return;
        };
        work(&mut open);
        let pumped = open.pump(settings::clock());
        drop(state);
        self.close_on(pumped);
    }

    pub(super) fn established_mtu(&self) -> Option<u32> {
        self.state.lock().open(self).map(|open| open.fabric.mtu)
    }

    pub(super) fn status(&self) -> Status {
        let (now, state) = (os::now(), self.state.lock());
        let channel = state.session.as_ref().map(|session| &session.channel);
        let flow = state.session.as_ref().map(|session| {
            let (credits, census) = (session.channel.credits(), session.channel.census());
            Flow {
                depth: session.channel.agreement().depth,
                held: credits.held().into(),
                reserved: credits.reserved().into(),
                owed: credits.owed().into(),
                queued: census.queued.saturating_add(session.backlog.len()),
                active: census.active,
                oldest: session.channel.most_urgent(),
                tally: session.tally(now),
            }
        });
        Status {
            phase: state.phase,
            age: now.since(state.since),
            version: channel.map(|channel| channel.agreement().version),
            mtu: state.fabric.as_ref().map_or(0, |fabric| fabric.mtu),
            flow,
        }
    }

    #[cfg(o2ib_faults)]
    pub(super) fn inject(&self, code: u32) {
        let id = self.state.lock().id.clone();
        id.inspect(|id| id.inject(code));
    }
}
