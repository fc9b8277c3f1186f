// SPDX-License-Identifier: GPL-2.0

//! The adapters and the path between them. Registering a key, delivering a message or each half of
//! the data, acknowledging it and completing it are separate steps, and a break can fall between
//! any two.

use super::agenda::{Lane, Task};
use super::fabric::{Packet, Work, SINK_BASE};
use super::node::At;
use super::seen::{Progress, Seen};
use super::World;
use ko2iblnd::base::frags::{Frag, RemoteKey};
use ko2iblnd::base::queues::Fault;
use ko2iblnd::base::time::Duration;
use ko2iblnd::proto::phase::Phase;
use ko2iblnd::proto::reason::Reason;
use ko2iblnd::proto::wire::{Features, Type, MAX_MESSAGE};

/// As on RoCE.
const RETRY_INTERVAL: Duration = Duration::millis(537);
const RETRIES: u8 = 6;
const RETRIES_EXCEEDED: Fault = Fault::Completion(12);
const ACCESS_ERROR: Fault = Fault::Completion(10);
const FATAL_EVENT: u32 = 1;

impl World {
    /// Whether packets from this end reach the other node.
    fn has_path(&self, at: At) -> bool {
        !self.links[at.link].cut && !self.is_out(at.side)
    }

    /// Takes the next step of the oldest work request that has not been carried out.
    pub(super) fn run_device(&mut self, at: At) {
        let is_heard = self.has_path(at) && self.links[at.peer()].qp.is_running();
        let qp = &mut self.links[at].qp;
        if !qp.is_running() {
            return;
        }
        let request = &mut qp.send_queue[qp.carried_out];
        let (begun, id) = (request.progress == Progress::Begun, request.sent.owner);
        let done = match (request.work, request.registers) {
            (_, Some(key)) if !begun => {
                self.ledger.key(key).register(key);
                false
            }
            (Work::Invalidate { has_key }, _) => {
                id.filter(|_| has_key)
                    .inspect(|id| self.ledger.letter(*id).key.revoke());
                true
            }
            _ if !is_heard => return self.stall(at, 0),
            (Work::Send, _) => {
                if !self.transmit(at) {
                    return;
                }
                true
            }
            (Work::Write(key, range) | Work::Read(key, range), _) => {
                assert_eq!(Some(key.0 >> 8), id, "the key of another message");
                let (half, reads) = (range.len / 2, matches!(request.work, Work::Read(..)));
                let (skip, len) = if begun {
                    (half, range.len - half)
                } else {
                    (0, half)
                };
                let addr = range.addr + u64::from(skip);
                if !self.access(at, key, Frag { addr, len }, reads) {
                    return;
                }
                begun
            }
        };
        let qp = &mut self.links[at].qp;
        if done {
            qp.send_queue[qp.carried_out].progress = Progress::Done;
            qp.carried_out += 1;
            self.agenda
                .soon(1 - at.side, Lane::Device, Task::Acknowledge(at));
        } else {
            qp.send_queue[qp.carried_out].progress = Progress::Begun;
            self.post_send(at, 1);
        }
    }

    /// Has the oldest work request's acknowledgement arrive, which makes its completion.
    pub(super) fn acknowledge(&mut self, at: At) {
        if !self.links[at].qp.is_running() {
            return;
        }
        // One that left before the peer's queue pair stopped can still arrive.
        let was_sent = self.links[at.peer()].qp.is_running() || self.agenda.rng.bool();
        let arrives = was_sent && self.has_path(at.peer());
        let qp = &mut self.links[at].qp;
        let request = &qp.send_queue[qp.acknowledged];
        if !(arrives || matches!(request.work, Work::Invalidate { .. })) {
            return self.stall(at, 1);
        }
        if let Some(id) = request.uses {
            self.ledger.letter(id).readers -= 1;
        }
        (qp.acknowledged, qp.retries) = (qp.acknowledged + 1, 0);
        self.agenda
            .soon(at.side, Lane::Completions, Task::Complete(at));
    }

    /// Puts off a delivery if `step` is 0, and otherwise an acknowledgement, until the next retry.
    fn stall(&mut self, at: At, step: usize) {
        let stalled = &mut self.links[at].qp.stalled;
        if *stalled == [0; 2] {
            self.agenda.after(RETRY_INTERVAL, Task::Retry(at));
        }
        stalled[step] += 1;
    }

    pub(super) fn retry(&mut self, at: At) {
        let is_final = self.links[at.link].cut || !self.links[at.peer()].qp.is_running();
        let qp = &mut self.links[at].qp;
        if !qp.is_running() {
            return;
        }
        qp.retries += u8::from(!self.retries_for_ever);
        if qp.retries == RETRIES {
            return self.fail_qp(at, RETRIES_EXCEEDED);
        }
        // The driver's own deadlines then have to notice.
        if self.retries_for_ever && is_final {
            return;
        }
        if is_final || self.is_out(at.side) || self.is_out(1 - at.side) {
            // A delivery still gets through if only the acknowledgements are lost.
            let deliveries = self.links[at].qp.stalled[0];
            if is_final || self.is_out(at.side) || deliveries == 0 {
                return self.agenda.after(RETRY_INTERVAL, Task::Retry(at));
            }
        }
        let [deliveries, acknowledgements] = std::mem::take(&mut self.links[at].qp.stalled);
        self.post_send(at, deliveries);
        for _ in 0..acknowledgements {
            self.agenda
                .soon(1 - at.side, Lane::Device, Task::Acknowledge(at));
        }
    }

    /// Moves a queue pair to the error state. The driver learns of that later.
    pub(super) fn fail_qp(&mut self, at: At, fault: Fault) {
        self.links[at.link].injured = true;
        self.links[at].qp.is_stopped = true;
        self.agenda
            .soon(at.side, Lane::Completions, Task::QpFault(at, fault));
    }

    pub(super) fn show_fault(&mut self, at: At, fault: Fault) {
        if self.links[at].is_established() {
            self.links[at].qp.fault = Some(fault);
            self.schedule(at);
        } else {
            self.close(at, Reason::QueueError(FATAL_EVENT));
        }
    }

    /// Whether this end's adapter loses what it is now acknowledging. It fails soon after.
    fn loses(&mut self, at: At) -> bool {
        let is_losing = self.links[at].qp.is_losing;
        if is_losing {
            self.agenda
                .soon(at.side, Lane::Completions, Task::AdapterFails(at));
        }
        is_losing
    }

    /// Writes to or reads from the peer's memory. Returns `false` if that fails the queue pair.
    fn access(&mut self, at: At, key: RemoteKey, range: Frag, reads: bool) -> bool {
        if !self.ledger.key(key).admits(key) {
            // A lost DONE can have invalidated it.
            let letter = self.ledger.letter(key.0 >> 8);
            assert!(letter.lost, "a write or a read with a dead key");
            self.fail_qp(at, ACCESS_ERROR);
            return false;
        }
        let lost = !reads && self.loses(at.peer());
        let letter = self.ledger.letter(key.0 >> 8);
        assert!(
            letter.open == [true; 2] || letter.lost,
            "LNet has the pages back"
        );
        letter.lost |= lost;
        if !lost {
            let offset = (range.addr - SINK_BASE) as u32;
            assert!(offset <= letter.written, "the data has a hole");
            letter.written = letter.written.max(offset + range.len);
        }
        true
    }

    /// Delivers the next SEND. Returns `false` if it has to wait for a buffer.
    ///
    /// Each queue pair has its own receive buffers. The protocol limits NOOPs by their completions
    /// rather than by the peer's reposts, so more than two unread NOOPs are the one excuse for a wait.
    fn transmit(&mut self, at: At) -> bool {
        let qp = &self.links[at].qp;
        let (next, promised) = (qp.carried_out, 2 * u32::from(qp.depth));
        let is_free = qp.send_queue[next].packet.as_ref().unwrap().is_free;
        let theirs = &mut self.links[at.peer()].qp;
        let mut filled = theirs.filled;
        filled[usize::from(is_free)] += 1;
        assert!(filled[0] <= promised, "a message lacks a posted buffer");
        if filled[0] + filled[1] > promised + 2 {
            theirs.starved_turns += 1;
            self.saw(Seen::NoopOverrun);
            return false;
        }
        let lost = self.loses(at.peer());
        let request = &mut self.links[at].qp.send_queue[next];
        let packet = request.packet.as_ref().unwrap();
        if let Some(key) = packet.invalidates {
            self.ledger.key(key).revoke();
        }
        if lost {
            let id = request.sent.owner;
            id.inspect(|id| self.ledger.letter(*id).lost = true);
        } else {
            let packet = request.packet.take().unwrap();
            self.links[at.peer()].qp.filled = filled;
            self.arrive(at.peer(), packet);
        }
        true
    }

    fn arrive(&mut self, at: At, packet: Packet) {
        self.books(at).0.arrivals += 1;
        if let Some(id) = packet.carries {
            let again = std::mem::replace(&mut self.ledger.letter(id).arrived, true);
            assert!(!again, "a message was delivered twice");
        }
        let offered = self.nodes[at.side].settings.trailer();
        if packet.invalidates.is_some() {
            let may = offered.features.has(Features::REMOTE_INVALIDATE);
            assert!(may, "never offered");
        }
        let message = packet.frame.message();
        let size = packet.frame.bytes().len() + message.spill as usize;
        assert!(
            size <= (offered.max_receive as usize).max(MAX_MESSAGE),
            "a message overflows its buffer"
        );
        let phase = self.links[at].phase();
        for (happened, seen) in [
            (packet.invalidates.is_some(), Seen::RemoteInvalidation),
            (size > MAX_MESSAGE, Seen::Eager),
            (message.numbered, Seen::Numbered),
            (packet.kind == Type::PullDone, Seen::Pull),
            (packet.kind == Type::EchoRep, Seen::Echo),
            (phase == Some(Phase::Accepting), Seen::EarlyMessage),
        ] {
            if happened {
                self.saw(seen);
            }
        }
        // A trailer is the one thing that a node which offers resuming sends differently.
        if packet.kind != Type::Noop {
            self.record((packet.frame.bytes(), at.side));
        }
        self.links[at].qp.arrivals.push_back(packet);
        match phase {
            Some(Phase::Established) => {
                self.agenda.soon(at.side, Lane::Receives, Task::Receive(at))
            }
            Some(Phase::Accepting) => self.notify_established(at),
            _ => {}
        }
    }

    pub(super) fn repost(&mut self, at: At, was_free: bool) {
        self.links[at].qp.filled[usize::from(was_free)] -= 1;
        self.wake_sender(at);
    }

    /// Has the peer's adapter try again with what has been waiting for one of this end's buffers.
    pub(super) fn wake_sender(&mut self, at: At) {
        let turns = std::mem::take(&mut self.links[at].qp.starved_turns);
        self.post_send(at.peer(), turns);
    }

    pub(super) fn post_send(&mut self, at: At, requests: u32) {
        for _ in 0..requests {
            self.agenda.soon(at.side, Lane::Device, Task::Device(at));
        }
    }
}
