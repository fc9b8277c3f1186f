// SPDX-License-Identifier: GPL-2.0

//! A queue pair, with its bounded, ordered send queue, and what the driver posts to it.

use super::books::Books;
use super::lnet::{Ledger, LetterId, Part};
use super::node::Settings;
use super::seen::{self, Progress, Seen};
use ko2iblnd::base::frags::{Frag, RemoteKey};
use ko2iblnd::base::queues::{Fault, PostError, Queues};
use ko2iblnd::base::time::Instant;
use ko2iblnd::proto::channel::{Envelope, Moved, Op, Outgoing, Tag, Transmit};
use ko2iblnd::proto::handshake::Agreement;
use ko2iblnd::proto::wire::{
    Body, Descriptor, Ending, Features, LnetHeader, Message, Order, Type, Version, MAX_EAGER,
    MAX_MESSAGE, PAYLOAD_AT,
};
use std::collections::VecDeque;
use std::fmt;

/// Where every sink begins.
pub const SINK_BASE: u64 = 0xffff_8880_0000_0000;
/// What one write carries: sixteen pages.
const WRITE_SIZE: u32 = 64 << 10;

/// Every payload. A frame holds only its first bytes.
static PAYLOAD: [u8; MAX_EAGER] = [0xa5; MAX_EAGER];
const IN_FRAME: u32 = 40;

/// An encoded message.
#[derive(Clone)]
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
    pub kind: Type,
    pub credits: u8,
    /// A version 2 NOOP, for which no credit promises a buffer.
    pub is_free: bool,
    pub invalidates: Option<RemoteKey>,
    /// The LNet message whose header it carries.
    pub carries: Option<LetterId>,
}

#[derive(Clone, Copy)]
pub enum Work {
    Send,
    Write(RemoteKey, Frag),
    Read(RemoteKey, Frag),
    /// Unless it `has_key`, the key is one that the peer never sees.
    Invalidate {
        has_key: bool,
    },
}

/// What a completion tells the driver.
#[derive(Clone, Copy)]
pub struct Sent {
    tag: Tag,
    /// The message that it was posted for, and whose memory it holds.
    pub owner: Option<LetterId>,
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

pub struct WorkRequest {
    pub sent: Sent,
    slots: u32,
    pub name: &'static str,
    pub work: Work,
    /// A SEND's message, until it has arrived.
    pub packet: Option<Packet>,
    /// The key to register first.
    pub registers: Option<RemoteKey>,
    /// The message whose pages the adapter may use until the acknowledgement.
    pub uses: Option<LetterId>,
    pub progress: Progress,
}

#[derive(Default)]
pub struct QueuePair {
    /// The queue depth that it was created for. Until then it is 0.
    pub depth: u16,
    free_slots: u32,
    free_messages: u32,
    /// Every work request whose completion has yet to be polled. So many of the oldest have been
    /// carried out, and so many of those acknowledged.
    pub send_queue: VecDeque<WorkRequest>,
    pub carried_out: usize,
    pub acknowledged: usize,
    /// The deliveries and the acknowledgements that wait for the next retry.
    pub stalled: [u32; 2],
    pub retries: u8,
    pub arrivals: VecDeque<Packet>,
    /// Receive buffers in use: those that a credit promised, and those with free NOOPs.
    pub filled: [u32; 2],
    /// Turns that the peer's device has lost for want of a buffer here.
    pub starved_turns: u32,
    /// The adapter will acknowledge and lose the next messages and writes, and then fail.
    pub is_losing: bool,
    pub is_stopped: bool,
    pub is_destroyed: bool,
    /// The error that a pass will find after the arrivals.
    pub fault: Option<Fault>,
}

impl QueuePair {
    pub fn create(&mut self, depth: u16, queues: Queues, settings: &Settings) {
        self.depth = depth;
        self.free_slots = queues.send.min(settings.send_slots);
        self.free_messages = queues.messages;
    }

    pub fn is_running(&self) -> bool {
        self.depth > 0 && !self.is_stopped
    }

    pub fn is_idle(&self) -> bool {
        self.filled == [0; 2] && self.send_queue.is_empty()
    }

    pub fn has_nothing_to_poll(&self) -> bool {
        self.arrivals.is_empty() && self.acknowledged == 0
    }

    /// Takes the oldest completion.
    pub fn poll(&mut self) -> WorkRequest {
        (self.acknowledged, self.carried_out) = (self.acknowledged - 1, self.carried_out - 1);
        let request = self.send_queue.pop_front().unwrap();
        self.free_slots += request.slots;
        self.free_messages += u32::from(matches!(request.work, Work::Send));
        request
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
    /// The deadline for anything that starts now.
    pub deadline: Instant,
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

    fn post(&mut self, request: WorkRequest) {
        if let Some(id) = request.uses {
            self.ledger.letter(id).readers += 1;
        }
        self.posted += 1;
        self.qp.send_queue.push_back(request);
    }

    fn register(&mut self, id: LetterId, len: u32) -> Descriptor<'static> {
        let (key, addr) = (self.ledger.letter(id).key.post(id), SINK_BASE);
        Descriptor::single(key, Frag { addr, len })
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

impl WorkRequest {
    fn new(name: &'static str, work: Work, tag: Tag, owner: Option<LetterId>) -> Self {
        Self {
            sent: Sent { tag, owner },
            slots: 1,
            name,
            work,
            packet: None,
            registers: None,
            uses: None,
            progress: Progress::Posted,
        }
    }
}

impl Transmit<Part> for Poster<'_> {
    fn send(
        &mut self,
        tag: Tag,
        envelope: Envelope<'_>,
        what: Outgoing,
        mut item: Option<&mut Part>,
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
        let is_request = body.header().is_some();
        let is_done = matches!(what, Outgoing::End { kind, .. } if kind != Ending::PutNak);
        let invalidates = is_done && envelope.negotiated().has(Features::REMOTE_INVALIDATE);
        let mut message = envelope.message(self.settings.summed, body);
        if let (Type::Immediate, Some(item)) = (kind, &mut item) {
            let len = LnetHeader(&header).payload_len();
            message.spill = len.saturating_sub(IN_FRAME);
            // The C driver would send it by RDMA, and restart its timeout, once.
            if len as usize > MAX_MESSAGE - PAYLOAD_AT {
                match item.posted {
                    0 => item.deadline = self.deadline,
                    _ => self.seen = Some(Seen::EagerResent),
                }
            }
            item.posted = len;
        }
        let packet = Packet {
            frame: Frame::new(message, self.settings.order),
            kind,
            credits: envelope.credits,
            is_free: tag.op == Op::Noop && self.agreement.version == Version::V2,
            invalidates: item.and_then(|item| Some(item.target.filter(|_| invalidates)?.0)),
            carries: id.filter(|_| is_request),
        };
        self.books.posted(self.peer_books, &packet);
        let name = match what {
            Outgoing::End { status: ..=0, .. } if is_done => seen::BARE_DONE,
            _ => kind.name(),
        };
        let registers = id.filter(|_| registers);
        let registers = registers.map(|id| self.ledger.letter(id).key.current(id));
        self.post(WorkRequest {
            slots,
            packet: Some(packet),
            registers,
            uses: id.filter(|_| kind == Type::Immediate),
            ..WorkRequest::new(name, Work::Send, tag, id)
        });
        Ok(())
    }

    fn rdma(&mut self, tag: Tag, item: &mut Part) -> Result<Moved, PostError> {
        let (key, whole) = item.target.expect("a mapped source");
        let rest = whole.len - item.posted;
        assert!(rest > 0, "asked to write more than there is");
        let slots = rest.div_ceil(WRITE_SIZE).min(self.qp.free_slots.max(1));
        self.take_slots(slots)?;
        let range = Frag {
            addr: whole.addr + u64::from(item.posted),
            len: rest.min(slots * WRITE_SIZE),
        };
        let (name, work) = match item.pulls {
            true => (seen::READS, Work::Read(key, range)),
            false => (seen::WRITES, Work::Write(key, range)),
        };
        self.post(WorkRequest {
            slots,
            uses: Some(item.id),
            ..WorkRequest::new(name, work, tag, Some(item.id))
        });
        item.posted += range.len;
        if item.posted == whole.len {
            return Ok(Moved::All);
        }
        self.seen = Some(Seen::PartialWrite);
        Ok(Moved::Part)
    }

    fn invalidate(&mut self, tag: Tag, item: &mut Part) -> Result<bool, PostError> {
        // Only on iWARP has a sink that reads a key of its own.
        if item.invalidated || (item.pulls && !self.iwarp) {
            return Ok(false);
        }
        self.take_slots(1)?;
        let work = Work::Invalidate {
            has_key: !item.pulls,
        };
        self.post(WorkRequest::new(
            seen::INVALIDATION,
            work,
            tag,
            Some(item.id),
        ));
        Ok(true)
    }
}
