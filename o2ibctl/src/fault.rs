// SPDX-License-Identifier: GPL-2.0

//! What is wrong with a peer, and whether that is its doing, the fabric's or this node's.

use crate::state::{Interface, Peer, PeerState};
use o2ibctl::features::has_feature;
use serde::Serialize;
use std::collections::HashMap;

/// For how many seconds a lost connection counts.
const RECENT: f64 = 60.0;
/// A wait that no healthy node or fabric causes.
const LONG: f64 = 2.0;
/// Silence, with work outstanding, that outlasts the retries of a RoCE adapter.
const SILENT: f64 = 8.0;
/// Late sends that no passing stall of this node explains.
const LATE_SENDS: f64 = 3.0;
/// How many times the usual figure stands out, and how many peers it takes to have one.
const OUTLIER: f64 = 5.0;
pub const CROWD: usize = 3;
/// The delay that makes a peer slow, unless the site gives its own.
const SLOW: f64 = 0.025;
/// A shorter delay that also does, if it is so many times the usual one.
const SLOW_BY_FAR: (f64, f64) = (0.002, 20.0);

pub const CUT_OFF: &str = "no peer answers on this interface: check its cable, switch port, \
    VLAN or partition, and address";

/// The gravest first.
#[derive(
    Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, clap::ValueEnum, strum::Display,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Kind {
    /// Nothing answers, not even its adapter
    Dead,
    /// Its adapter answers, but not its kernel
    Frozen,
    /// It answers, but turns the connection down
    Refused,
    /// The two ports differ in MTU
    Mtu,
    /// Its connection has broken, and its messages wait for a new one
    Held,
    /// It returns no credits
    Starved,
    /// Its LNet is slow to take messages
    Busy,
    /// Every packet is late
    Slow,
    /// Some packets have to be sent again
    Lossy,
    /// Its connection was lost lately, and is back
    Unstable,
    /// Its messages wait, or fail, on this node
    Local,
}

/// Where to look.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, strum::Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Place {
    Peer,
    Fabric,
    Here,
}

#[derive(Clone, Serialize)]
pub struct Fault {
    pub kind: Kind,
    pub place: Place,
    pub remedy: String,
}

fn fault(kind: Kind, place: Place, remedy: &str) -> Option<Fault> {
    let remedy = remedy.into();
    Some(Fault {
        kind,
        place,
        remedy,
    })
}

/// A peer's least time in the fabric, and the late sends of both ends.
#[derive(Clone, Copy)]
struct Path {
    least: f64,
    late: f64,
}

impl Path {
    fn of(peer: &Peer) -> Option<Self> {
        let least = peer.latency_fabric_min_seconds?;
        let late = peer.late_sends as f64 + peer.its_late_sends as f64;
        peer.is_measured().then_some(Self { least, late })
    }

    /// The medians, or 0 if there are too few peers to tell.
    fn usual<'a>(peers: impl Iterator<Item = &'a Peer>) -> Self {
        let paths = peers.filter_map(Self::of);
        let (least, late) = paths.map(|path| (path.least, path.late)).unzip();
        let median = |mut times: Vec<f64>| {
            times.sort_by(f64::total_cmp);
            let enough = times.len() >= CROWD;
            *times
                .get(times.len() / 2)
                .filter(|_| enough)
                .unwrap_or(&0.0)
        };
        Self {
            least: median(least),
            late: median(late),
        }
    }
}

/// How many of an interface's peers have its MTU, and how many another.
#[derive(Clone, Copy, Default)]
pub struct MtuTally {
    same: usize,
    other: usize,
}

impl MtuTally {
    pub fn of<'a>(interface: &Interface, peers: impl Iterator<Item = &'a Peer>) -> Self {
        let (ours, mut tally) = (interface.port_mtu, Self::default());
        for peer in peers {
            let theirs = peer.port_mtu(interface);
            if theirs.is_some_and(|theirs| theirs != ours) || peer.mtu > Some(ours) {
                tally.other += 1;
            } else if theirs.is_some() || peer.connections > 0 {
                tally.same += 1;
            }
        }
        tally
    }

    /// Whether this node differs from over three quarters of its peers, and from at least `least`.
    pub fn is_exception(self, least: usize) -> bool {
        self.other >= least && self.other > 3 * self.same
    }
}

fn recent_loss(peer: &Peer) -> Option<&str> {
    let is_recent = peer.loss_seconds.is_some_and(|age| age < RECENT);
    peer.loss_cause.as_deref().filter(|_| is_recent)
}

/// Whether a connection has lately broken at the peer's end, and there is one again.
fn broke_there(peer: &Peer) -> bool {
    peer.connections > 0 && peer.disconnect_seconds.is_some_and(|age| age < RECENT)
}

/// A connection takes the dialler's MTU, so it fails only if that is more than a port now has.
/// If the smaller port has dialled since such a failure, the new connection works, but the next
/// from the other side will fail again. The driver cannot name the cause if the peer's port shrank
/// during the lost connection, since only a handshake tells of that.
///
/// The place is the node that differs from the others. Of only two, it is the one with less.
fn mtu(peer: &Peer, interface: &Interface, tally: MtuTally) -> Option<Fault> {
    let (ours, theirs) = (interface.port_mtu, peer.port_mtu(interface).unwrap_or(0));
    let largest = match recent_loss(peer) {
        _ if ours == theirs => peer.mtu,
        Some("mtu_mismatch") => peer.mtu.max(Some(ours.max(theirs))),
        Some("transport_error") => peer.mtu.max(peer.closed_mtu),
        _ if broke_there(peer) => peer.mtu.max(peer.closed_mtu),
        _ => peer.mtu,
    };
    let exceeds = |port: u64| port > 0 && largest.is_some_and(|path| path > port);
    let remedy = "give both ports, and every switch between them, the same MTU";
    let is_here = tally.is_exception(if exceeds(ours) { 1 } else { CROWD });
    let place = if is_here { Place::Here } else { Place::Peer };
    fault(Kind::Mtu, place, remedy).filter(|_| exceeds(ours) || exceeds(theirs))
}

fn lost(peer: &Peer) -> Option<Fault> {
    let silent = peer.silence_seconds.is_some_and(|seconds| seconds > 0.0);
    if recent_loss(peer) == Some("peer_frozen") && (peer.down || silent) {
        return fault(Kind::Frozen, Place::Peer, peer.loss_remedy.as_deref()?);
    }
    let (kind, place) = match peer.last_cause.as_deref().filter(|_| peer.down)? {
        "no_listener" | "rejected" | "refused" | "protocol_error" => (Kind::Refused, Place::Peer),
        "credit_timeout" => (Kind::Starved, Place::Peer),
        "answer_timeout" => (Kind::Busy, Place::Peer),
        "local_error" => (Kind::Local, Place::Here),
        _ => (Kind::Dead, Place::Peer),
    };
    let remedy = peer.last_remedy.as_deref();
    fault(kind, place, remedy.unwrap_or("see both nodes' logs"))
}

/// A peer that is still connected or held, but has answered no echo for a long time.
fn silent(peer: &Peer) -> Option<Fault> {
    let is_silent = peer.silence_seconds.is_some_and(|time| time >= SILENT);
    if !is_silent || (peer.connections == 0 && peer.state != PeerState::Held) {
        return None;
    }
    if peer.echo_acknowledged? {
        let remedy = "its adapter answers but its driver does not: check its console, its load, and its link for congestion";
        return fault(Kind::Frozen, Place::Peer, remedy);
    }
    let remedy =
        "nothing reaches it: check that it is up, and its link for an outage or congestion";
    fault(Kind::Dead, Place::Peer, remedy)
}

/// Faults above a working fabric. A peer that has just gone silent is not judged yet.
fn stalled(peer: &Peer) -> Option<Fault> {
    let waits_for = peer.oldest_waits_for.as_deref();
    let waits_for = waits_for.filter(|_| peer.oldest_seconds >= LONG);
    let lags = peer.is_measured() && peer.latency_peer_seconds.is_some_and(|time| time >= LONG);
    match waits_for {
        _ if peer.silence_seconds.is_some_and(|time| time >= 1.0) => None,
        Some("credits") => {
            let remedy = "its LNet takes no messages: check its load, or its router buffers";
            fault(Kind::Starved, Place::Peer, remedy)
        }
        Some("send_queue") => {
            let remedy = "the send queue is full: check this node's load, and concurrent_sends";
            fault(Kind::Local, Place::Here, remedy)
        }
        _ if lags || waits_for == Some("answer") => {
            let remedy = "its LNet is slow to take messages: check its load and its services";
            fault(Kind::Busy, Place::Peer, remedy)
        }
        _ => None,
    }
}

fn delayed(peer: &Peer, usual: Path, slow: f64) -> Option<Fault> {
    let Path { least, late } = Path::of(peer)?;
    let (floor, factor) = SLOW_BY_FAR;
    // A SEND waits for the bulk data before it, which takes milliseconds on a port that is full.
    let is_by_far = usual.least > 0.0 && least >= floor.max(factor * usual.least);
    let is_by_far = is_by_far && slow == 0.0 && !peer.is_sending_bulk();
    let slow = if slow == 0.0 { SLOW } else { slow };
    if least >= slow && usual.least >= slow && least < OUTLIER * usual.least {
        let remedy = "most peers are as slow: check this node's load, link and switch port";
        return fault(Kind::Slow, Place::Here, remedy);
    }
    if is_by_far || least >= slow.max(OUTLIER * usual.least) {
        let remedy = "check its link and the switches on the way for congestion or a low rate";
        return fault(Kind::Slow, Place::Fabric, remedy);
    }
    let remedy = "check its cable and the error counters on the way; on RoCE, flow control";
    let stands_out = late >= LATE_SENDS.max(OUTLIER * usual.late);
    fault(Kind::Lossy, Place::Fabric, remedy).filter(|_| stands_out)
}

/// A peer that answers is resumed at once, unless neither side has anything to send.
fn held(peer: &Peer) -> Option<Fault> {
    let is_long = peer.held_seconds? >= LONG && peer.connections == 0;
    let is_unanswered = peer.attempts > 0 || peer.silence_seconds.is_some_and(|time| time > 0.0);
    if is_long && is_unanswered {
        let remedy =
            "its messages are held, but it does not answer: check that it is up, and its link";
        return fault(Kind::Dead, Place::Peer, remedy);
    }
    let remedy =
        "its connection broke, and messages wait for a new one: if this recurs, check its link";
    fault(Kind::Held, Place::Fabric, remedy)
}

fn unstable(peer: &Peer) -> Option<Fault> {
    // Unless the session was resumed, failed messages tell of the break.
    let resumes = has_feature(peer.features.as_deref(), "resume");
    if resumes && recent_loss(peer).is_none() && broke_there(peer) {
        let remedy = "the connection broke at its end: see its log, and check the link";
        return fault(Kind::Unstable, Place::Fabric, remedy);
    }
    let place = match recent_loss(peer)? {
        "peer_frozen" | "credit_timeout" | "answer_timeout" | "protocol_error" => Place::Peer,
        "local_error" => Place::Here,
        _ => Place::Fabric,
    };
    let remedy = peer
        .loss_remedy
        .as_deref()
        .unwrap_or("see both nodes' logs");
    fault(Kind::Unstable, place, remedy)
}

/// Whether a peer has lately shown that packets pass between it and this node.
fn answers(peer: &Peer) -> bool {
    match peer.fault.as_ref().map(|fault| fault.kind) {
        Some(Kind::Dead) => false,
        Some(Kind::Frozen | Kind::Refused | Kind::Starved | Kind::Busy) => true,
        _ => {
            let is_silent = peer.silence_seconds.is_some_and(|time| time >= LONG);
            let is_heard = peer.latency_age_seconds.is_some_and(|age| age < RECENT);
            peer.connections > 0 && is_heard && !is_silent
        }
    }
}

/// Counts the nodes to which some NIDs belong, if LNet can tell.
pub type CountNodes<'a> = &'a dyn Fn(&[&str]) -> Option<usize>;

/// If several nodes are dead and none answers, it is more likely that this one is cut off.
fn place_silence(peers: &mut [&mut Peer], count_nodes: CountNodes<'_>) {
    let is_dead = |fault: &Fault| fault.kind == Kind::Dead;
    let (dead, others): (Vec<&Peer>, Vec<&Peer>) = (peers.iter().map(|peer| &**peer))
        .partition(|peer| peer.fault.as_ref().is_some_and(is_dead));
    let connected = others.iter().filter(|peer| peer.connections > 0).count();
    if dead.len() <= connected.max(1) || others.into_iter().any(answers) {
        return;
    }
    let nids: Vec<_> = dead.iter().map(|peer| &*peer.nid).collect();
    // One server can have several NIDs.
    if !count_nodes(&nids).map_or(nids.len() >= CROWD, |nodes| nodes > 1) {
        return;
    }
    for peer in peers {
        if peer.fault.as_ref().is_some_and(is_dead) {
            peer.fault = fault(Kind::Dead, Place::Here, CUT_OFF);
        }
    }
}

/// Gives each peer its fault, if it has one. `slow` is the least delay that counts, or 0 for the
/// default rules.
pub fn diagnose(peers: &mut [Peer], interfaces: &[Interface], slow: f64, nodes: CountNodes<'_>) {
    let mut nets: HashMap<_, Vec<_>> = HashMap::new();
    for peer in peers {
        nets.entry(peer.local.clone()).or_default().push(peer);
    }
    for interface in interfaces {
        let mut peers = nets.remove(&interface.nid).unwrap_or_default();
        let usual = Path::usual(peers.iter().map(|peer| &**peer));
        let tally = MtuTally::of(interface, peers.iter().map(|peer| &**peer));
        for peer in &mut peers {
            let in_trouble = peer.down || recent_loss(peer).is_some();
            peer.fault = if !interface.is_up() {
                fault(Kind::Local, Place::Here, "this node's interface is down")
            } else {
                mtu(peer, interface, tally)
                    .filter(|_| in_trouble || peer.connections > 0)
                    .or_else(|| lost(peer))
                    .or_else(|| silent(peer))
                    .or_else(|| stalled(peer))
                    .or_else(|| delayed(peer, usual, slow))
                    .or_else(|| held(peer))
                    .or_else(|| unstable(peer))
            };
        }
        place_silence(&mut peers, nodes);
    }
}
