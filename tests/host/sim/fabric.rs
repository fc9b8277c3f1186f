// SPDX-License-Identifier: GPL-2.0

//! A reliable connection: a bounded, ordered send queue, and a bounded set of receive buffers.

use super::agenda::{Lane, Task};
use super::lnet::{Ledger, LetterId, Part};
use super::node::{At, Books, Settings};
use super::{Seen, World};
use ko2iblnd::base::frags::{Frag, RemoteKey};
use ko2iblnd::base::queues::{PostError, Queues};
use ko2iblnd::base::time::Duration;
use ko2iblnd::proto::channel::{Envelope, Moved, Op, Outgoing, Tag, Transmit};
use ko2iblnd::proto::handshake::Agreement;
use ko2iblnd::proto::wire::{
    Body, Descriptor, Ending, Features, LnetHeader, Message, Order, Signal, Type, Version,
    MAX_EAGER, MAX_MESSAGE,
};
use std::collections::VecDeque;
use std::fmt;

/// Where every sink begins.
const SINK_BASE: u64 = 0xffff_8880_0000_0000;
/// What one write carries: sixteen pages.
const WRITE_SIZE: u32 = 64 << 10;

/// Every payload. A frame holds only its first bytes.
static PAYLOAD: [u8; MAX_EAGER] = [0xa5; MAX_EAGER];
const IN_FRAME: u32 = 40;

/// An encoded message.
pub struct Frame {
    bytes: [u8; 160],
    len: usize,
}

impl Frame {
    pub fn new(message: Message<'_>, order: Order) -> Self {
        let mut bytes = [0; 160];
        let more = [&PAYLOAD[..]].into_iter();
        let head = Message { order, ..message }
            .encode_chain(&mut bytes, more)
            .unwrap();
        let payload = message.body.payload();
        let len = head + payload.len();
        bytes[head..len].copy_from_slice(payload);
        Self { bytes, len }
    }

    pub fn bytes(&self) -> &[u8] {
        &self.bytes[..self.len]
    }

    pub fn message(&self) -> Message<'_> {
        Message::decode_chain(self.bytes(), [&PAYLOAD[..]].into_iter()).expect("an honest message")
    }
}

impl fmt::Debug for Frame {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.message().fmt(f)
    }
}

pub struct Packet {
    pub frame: Frame,
    /// A version 2 NOOP, for which no credit promises a buffer.
    pub is_free: bool,
    pub invalidates: Option<RemoteKey>,
    /// The LNet message whose header it carries.
    carries: Option<LetterId>,
}

enum Work {
    Send(Packet),
    /// A write or a read.
    Rdma(RemoteKey, Frag),
    Invalidate,
}

/// What a completion tells the driver.
#[derive(Clone, Copy)]
pub struct Sent {
    tag: Tag,
    /// The message that it was posted for, and whose memory it holds.
    owner: Option<LetterId>,
}

impl Sent {
    /// Checks that the channel, through `handle`, gives the memory back to its owner alone.
    pub fn restore(self, handle: impl FnOnce(Tag, &mut dyn FnMut(&mut Part))) {
        let mut restored = None;
        handle(self.tag, &mut |part| restored = Some(part.id));
        match restored {
            Some(_) => assert_eq!(restored, self.owner, "memory went to another message"),
            // A PUT source is out of its slot while it is being mapped.
            None => assert!(
                matches!(self.tag.op, Op::Send | Op::BareAnswer | Op::Noop),
                "{:?} has lost its message",
                self.tag
            ),
        }
    }
}

struct WorkRequest {
    sent: Sent,
    slots: u32,
    /// The message whose pages it reads, or whose key it invalidates.
    letter: Option<LetterId>,
    work: Work,
}

#[derive(Default)]
pub struct QueuePair {
    free_slots: u32,
    free_messages: u32,
    send_queue: VecDeque<WorkRequest>,
    completions: VecDeque<(Sent, u32)>,
    pub arrivals: VecDeque<Packet>,
    /// Receive buffers in use: those that a credit promised, and those with free NOOPs.
    filled: [u32; 2],
    /// Turns that the peer's device has lost for want of a buffer here.
    starved_turns: u32,
}

impl QueuePair {
    pub fn size(&mut self, queues: Queues, settings: &Settings) {
        self.free_slots = queues.send.min(settings.send_slots);
        self.free_messages = queues.messages;
    }

    pub fn is_idle(&self) -> bool {
        self.filled == [0; 2] && self.send_queue.is_empty() && self.completions.is_empty()
    }

    pub fn has_nothing_to_poll(&self) -> bool {
        self.arrivals.is_empty() && self.completions.is_empty()
    }

    pub fn uncompleted(&self) -> usize {
        self.completions.len()
    }

    pub fn poll(&mut self) -> Option<Sent> {
        let (sent, slots) = self.completions.pop_front()?;
        self.free_slots += slots;
        self.free_messages += u32::from(!matches!(sent.tag.op, Op::Rdma | Op::Invalidate));
        Some(sent)
    }

    /// After this the device reads nothing more.
    pub fn destroy(&mut self, ledger: &mut Ledger) {
        for request in self.send_queue.drain(..) {
            if let Some(id) = request
                .letter
                .filter(|_| request.sent.tag.op != Op::Invalidate)
            {
                ledger.letter(id).readers -= 1;
            }
        }
    }
}

/// The driver's side of [`Transmit`], for one doorbell.
pub struct Poster<'a> {
    pub qp: &'a mut QueuePair,
    pub books: &'a mut Books,
    pub peer_books: &'a mut Books,
    pub ledger: &'a mut Ledger,
    pub agreement: Agreement,
    pub settings: &'a Settings,
    pub iwarp: bool,
    pub posted: u32,
    pub seen: Option<Seen>,
}

impl Poster<'_> {
    fn take_slots(&mut self, slots: u32) -> Result<(), PostError> {
        let Some(left) = self.qp.free_slots.checked_sub(slots) else {
            self.seen.get_or_insert(Seen::FullSendQueue);
            return Err(PostError::Full);
        };
        self.qp.free_slots = left;
        Ok(())
    }

    fn post(&mut self, sent: Sent, slots: u32, letter: Option<LetterId>, work: Work) {
        if let Some(id) = letter.filter(|_| sent.tag.op != Op::Invalidate) {
            self.ledger.letter(id).readers += 1;
        }
        self.posted += 1;
        self.qp.send_queue.push_back(WorkRequest {
            sent,
            slots,
            letter,
            work,
        });
    }

    fn register(&mut self, id: LetterId, len: u32) -> Descriptor<'static> {
        self.ledger.letter(id).key_is_live = true;
        let addr = SINK_BASE;
        Descriptor::single(RemoteKey(id), Frag { addr, len })
    }

    /// Builds a message's body, registering any sink that it describes.
    fn body<'h>(&mut self, what: Outgoing, id: LetterId, header: LnetHeader<'h>) -> Body<'h> {
        match what {
            Outgoing::Noop(trailer) => Body::Noop(trailer),
            Outgoing::Signal(signal) => Body::Signal(signal),
            Outgoing::PullReq(cookie) => Body::PullReq {
                header,
                cookie,
                source: self.register(id, header.payload_len()),
            },
            Outgoing::Immediate => {
                let payload = &PAYLOAD[..header.payload_len().min(IN_FRAME) as usize];
                Body::Immediate { header, payload }
            }
            Outgoing::PutReq(cookie) => Body::PutReq { header, cookie },
            Outgoing::GetReq(cookie) => {
                let len = self.ledger.letter(id).len;
                Body::GetReq {
                    header,
                    cookie,
                    sink: self.register(id, len),
                }
            }
            Outgoing::PutAck { source, cookie } => {
                let len = self.ledger.letter(id).wanted();
                Body::PutAck {
                    source,
                    cookie,
                    sink: self.register(id, len),
                }
            }
            Outgoing::End {
                kind,
                cookie,
                status,
            } => Body::End {
                kind,
                cookie,
                status,
            },
        }
    }
}

impl Transmit<Part> for Poster<'_> {
    fn send(
        &mut self,
        tag: Tag,
        envelope: Envelope<'_>,
        what: Outgoing,
        item: Option<&mut Part>,
    ) -> Result<(), PostError> {
        let registers = matches!(
            what,
            Outgoing::GetReq(_) | Outgoing::PutAck { .. } | Outgoing::PullReq(_)
        );
        let slots = 1 + u32::from(registers);
        self.take_slots(slots)?;
        assert!(self.qp.free_messages > 0, "no send buffer for {what:?}");
        self.qp.free_messages -= 1;

        let id = item.as_ref().map(|item| item.id);
        let header = id.map_or([0; 72], |id| self.ledger.header(id));
        let body = self.body(what, id.unwrap_or(LetterId::MAX), LnetHeader(&header));
        let kind = body.kind();
        let asks = matches!(kind, Type::PutReq | Type::GetReq | Type::PullReq);
        let is_request = asks || kind == Type::Immediate;
        let is_free = tag.op == Op::Noop && self.agreement.version == Version::V2;
        self.books.spent += u16::from(is_request || (kind == Type::Noop && !is_free));
        self.books.asked += u16::from(asks);
        if is_request {
            let oldest = self.books.unposted[usize::from(asks)].pop_front();
            assert_eq!(id, oldest, "a message overtakes another of its kind");
        }
        self.peer_books.returning += u16::from(envelope.credits);

        let is_done = matches!(what, Outgoing::End { kind, .. } if kind != Ending::PutNak);
        let invalidates = is_done && envelope.negotiated().has(Features::REMOTE_INVALIDATE);
        let mut message = envelope.message(self.settings.summed, body);
        if kind == Type::Immediate {
            message.spill = LnetHeader(&header).payload_len().saturating_sub(IN_FRAME);
        }
        let packet = Packet {
            frame: Frame::new(message, self.settings.order),
            is_free,
            invalidates: item.and_then(|item| Some(item.target.filter(|_| invalidates)?.0)),
            carries: id.filter(|_| is_request),
        };
        let reads = id.filter(|_| kind == Type::Immediate);
        self.post(Sent { tag, owner: id }, slots, reads, Work::Send(packet));
        Ok(())
    }

    fn rdma(&mut self, tag: Tag, item: &mut Part) -> Result<Moved, PostError> {
        let (key, rest) = item.target.as_mut().expect("a mapped source");
        assert!(rest.len > 0, "asked to write more than there is");
        let slots = rest.len.div_ceil(WRITE_SIZE).min(self.qp.free_slots.max(1));
        self.take_slots(slots)?;
        let len = rest.len.min(slots * WRITE_SIZE);
        let work = Work::Rdma(*key, Frag { len, ..*rest });
        let owner = Some(item.id);
        self.post(Sent { tag, owner }, slots, owner, work);
        rest.addr += u64::from(len);
        rest.len -= len;
        if rest.len == 0 {
            return Ok(Moved::All);
        }
        self.seen = Some(Seen::PartialWrite);
        Ok(Moved::Part)
    }

    fn invalidate(&mut self, tag: Tag, item: &mut Part) -> Result<bool, PostError> {
        let owner = Some(item.id);
        // Only on iWARP has a sink that reads a key of its own.
        if item.pulls {
            if self.iwarp {
                self.take_slots(1)?;
                self.post(Sent { tag, owner }, 1, None, Work::Invalidate);
            }
            return Ok(self.iwarp);
        }
        if !item.invalidated {
            self.take_slots(1)?;
            self.post(Sent { tag, owner }, 1, owner, Work::Invalidate);
        }
        Ok(!item.invalidated)
    }
}

impl World {
    /// Carries out the oldest work request.
    pub(super) fn run_device(&mut self, at: At) {
        if self.links[at].is_closing() {
            return;
        }
        if self.links[at.link].cut || self.links[at.peer()].is_closing() {
            // Otherwise the driver's own deadline has to notice.
            if self.agenda.rng.u8(..4) == 0 {
                self.agenda
                    .after(Duration::secs(4), Task::RetriesExceeded(at));
            }
            return;
        }
        if !self.claim_buffer(at) {
            self.links[at.peer()].qp.starved_turns += 1;
            return self.saw(Seen::NoopOverrun);
        }
        let qp = &mut self.links[at].qp;
        let request = qp.send_queue.pop_front().unwrap();
        qp.completions.push_back((request.sent, request.slots));
        self.agenda
            .soon(at.side, Lane::Completions, Task::Complete(at));

        match (request.work, request.letter) {
            (Work::Send(packet), reads) => {
                if let Some(id) = reads {
                    self.ledger.letter(id).readers -= 1;
                }
                self.arrive(at.peer(), packet);
            }
            (Work::Rdma(key, range), id) => {
                assert_eq!(Some(key.0), id, "the key of another message");
                let letter = self.ledger.letter(key.0);
                assert!(letter.key_is_live, "a write or a read with a dead key");
                assert_eq!(range.addr, SINK_BASE + u64::from(letter.written));
                letter.written += range.len;
                letter.readers -= 1;
            }
            (Work::Invalidate, Some(id)) => self.ledger.letter(id).key_is_live = false,
            (Work::Invalidate, None) => {}
        }
    }

    /// Gives the device its last moments before a disconnect, which may not be enough.
    pub(super) fn flush(&mut self, at: At) {
        let requests = self.links[at].qp.send_queue.len();
        (0..requests.min(self.agenda.rng.usize(..8))).for_each(|_| self.run_device(at));
    }

    /// Takes the peer's buffer for the oldest work request, if that is a SEND.
    ///
    /// The protocol limits NOOPs by their completions rather than by the peer's reposts, so more
    /// than two unread NOOPs are the one excuse for a wait.
    fn claim_buffer(&mut self, at: At) -> bool {
        let end = &mut self.links[at];
        let Work::Send(Packet { is_free, .. }) = end.qp.send_queue[0].work else {
            return true;
        };
        let promised = 2 * u32::from(end.agreement().depth);
        let qp = &mut self.links[at.peer()].qp;
        let mut filled = qp.filled;
        filled[usize::from(is_free)] += 1;
        assert!(filled[0] <= promised, "a message lacks a posted buffer");
        let fits = filled[0] + filled[1] <= promised + 2;
        if fits {
            qp.filled = filled;
        }
        fits
    }

    fn arrive(&mut self, at: At, packet: Packet) {
        if let Some(id) = packet.carries {
            let again = std::mem::replace(&mut self.ledger.letter(id).arrived, true);
            assert!(!again, "message {id} was delivered twice");
        }
        if let Some(key) = packet.invalidates {
            let offered = self.nodes[at.side].settings.trailer().features;
            assert!(offered.has(Features::REMOTE_INVALIDATE), "never offered");
            self.ledger.letter(key.0).key_is_live = false;
            self.saw(Seen::RemoteInvalidation);
        }
        let message = packet.frame.message();
        let size = packet.frame.len + message.spill as usize;
        let room = self.nodes[at.side].settings.trailer().max_receive as usize;
        assert!(
            size <= room.max(MAX_MESSAGE),
            "a message overflows its buffer"
        );
        for (happened, seen) in [
            (size > MAX_MESSAGE, Seen::Eager),
            (message.numbered, Seen::Numbered),
            (message.body.kind() == Type::PullDone, Seen::Pull),
            (
                matches!(message.body, Body::Signal(Signal::EchoRep { .. })),
                Seen::Echo,
            ),
        ] {
            if happened {
                self.saw(seen);
            }
        }
        self.links[at].qp.arrivals.push_back(packet);
        if self.links[at].is_established() {
            self.agenda.soon(at.side, Lane::Receives, Task::Receive(at));
        } else {
            self.saw(Seen::EarlyMessage);
        }
    }

    pub(super) fn repost(&mut self, at: At, was_free: bool) {
        let qp = &mut self.links[at].qp;
        qp.filled[usize::from(was_free)] -= 1;
        let turns = std::mem::take(&mut qp.starved_turns);
        self.post_send(at.peer(), turns);
    }

    pub(super) fn post_send(&mut self, at: At, requests: u32) {
        for _ in 0..requests {
            self.agenda.soon(at.side, Lane::Device, Task::Device(at));
        }
    }
}
