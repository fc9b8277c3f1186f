// SPDX-License-Identifier: GPL-2.0

//! A channel whose peer sends anything, between honest steps by LNet and the device, and breaks.

use crate::list::List;
use crate::resume::Hold;
use arbitrary::{Result, Unstructured};
use ko2iblnd::base::errno::Errno;
use ko2iblnd::base::fifo::Fifo;
use ko2iblnd::base::queues::PostError;
use ko2iblnd::base::time::{Duration, Instant};
use ko2iblnd::proto::channel::{
    Answer, Channel, Clock, Envelope, Limits, Loss, Moved, Op, Outgoing, Received, Request,
    RxToken, Slot, Tag, Transmit, Tx, TxState,
};
use ko2iblnd::proto::handshake::{Agreement, Trailers};
use ko2iblnd::proto::nid::{Endpoint, Incarnation, Nid};
use ko2iblnd::proto::phase::Side;
use ko2iblnd::proto::resume::Verdict;
use ko2iblnd::proto::wire::{Cookie, Features, Message, Trailer, Type, Version};
use std::collections::VecDeque;

const LEN: u32 = 8;
pub const CLOCK: Clock = Clock {
    now: Instant(1),
    timeout: Duration::secs(50),
};
const OURS: Trailer = Trailer {
    features: Features::ALL,
    max_receive: 8192,
    max_send: 8192,
    port_mtu: 0,
    timeout: 0,
    peer_credits: 0,
    token: 0,
};
/// What follows the first buffer of every message.
static MORE: [u8; 12288] = [0; 12288];

#[derive(Debug)]
pub struct Item {
    /// Its index in [`Session::is_open`].
    id: usize,
    state: TxState,
    pub key_is_live: bool,
    pub written_once: bool,
}

impl Tx for Item {
    fn state(&self) -> &TxState {
        &self.state
    }

    fn state_mut(&mut self) -> &mut TxState {
        &mut self.state
    }
}

#[derive(Default)]
struct SendQueue {
    posted: VecDeque<Tag>,
    /// The cookies that the peer has been shown.
    cookies: Vec<Cookie>,
}

impl SendQueue {
    fn post(&mut self, tag: Tag) -> Result<(), PostError> {
        if self.posted.len() == 6 {
            return Err(PostError::Full);
        }
        self.posted.push_back(tag);
        Ok(())
    }
}

impl Transmit<Item> for SendQueue {
    fn send(
        &mut self,
        tag: Tag,
        _: Envelope<'_>,
        what: Outgoing,
        item: Option<&mut Item>,
    ) -> Result<(), PostError> {
        self.post(tag)?;
        match what {
            Outgoing::PutReq(cookie) => self.cookies.push(cookie),
            Outgoing::GetReq(cookie)
            | Outgoing::PutAck { cookie, .. }
            | Outgoing::PullReq(cookie) => {
                let again = std::mem::replace(&mut item.expect("a sink").key_is_live, true);
                assert!(!again, "a key in an unknown state is registered again");
                self.cookies.push(cookie);
            }
            _ => {}
        }
        Ok(())
    }

    fn rdma(&mut self, tag: Tag, item: &mut Item) -> Result<Moved, PostError> {
        self.post(tag)?;
        let again = std::mem::replace(&mut item.written_once, true);
        Ok(if again { Moved::All } else { Moved::Part })
    }

    fn invalidate(&mut self, tag: Tag, _: &mut Item) -> Result<bool, PostError> {
        self.post(tag).map(|()| true)
    }
}

pub struct Session {
    pub channel: Channel<Vec<Slot<Box<Item>>>, List<Item>>,
    /// Our side of the first connection.
    pub side: Side,
    pub hold: Hold,
    /// The SENDs that a stopped queue pair has left uncompleted.
    pub in_doubt: u32,
    queue: SendQueue,
    /// Messages that LNet holds, and whether each can take an item.
    lent: Vec<(RxToken, bool)>,
    /// For each item, whether the channel has yet to give it back.
    is_open: Vec<bool>,
}

/// Returns how often the session was resumed.
pub fn run(input: &[u8]) -> u32 {
    let mut input = Unstructured::new(input);
    let Ok(mut session) = Session::new(&mut input) else {
        return 0;
    };
    while !input.is_empty() && session.step(&mut input) == Ok(true) {
        session.settle();
    }
    assert_eq!(session.channel.check(), Ok(()));
    session
        .channel
        .for_each_bulk(|item| item.key_is_live = false);
    for item in session.channel.abort(Loss::Other).iter() {
        finish(item, &mut session.is_open);
    }
    assert!(!session.is_open.contains(&true), "an item was lost");
    session.hold.times_resumed
}

fn finish(item: &Item, is_open: &mut [bool]) {
    assert!(
        std::mem::take(&mut is_open[item.id]),
        "ended twice: {item:?}"
    );
    assert!(!item.key_is_live, "ended with its key: {item:?}");
    // LNet asserts that a reply is no longer than its sink.
    assert!(item.state.outcome.unwrap_or(0) <= LEN, "{item:?}");
}

impl Session {
    fn new(input: &mut Unstructured<'_>) -> Result<Self> {
        let end = |n| Endpoint {
            nid: Nid(n),
            stamp: Incarnation(n),
        };
        let depth = input.int_in_range(2..=5)?;
        let mut agreement = Agreement {
            version: *input.choose(&[Version::V2, Version::V1])?,
            depth,
            max_frags: 257,
            local: end(1),
            peer: end(2),
            trailers: Trailers::None,
        };
        let theirs = Trailer {
            features: *input.choose(&[
                Features::ALL,
                Features::ALL,
                Features(3),
                Features(0xdf),
            ])?,
            ..OURS
        };
        if agreement.version == Version::V2 {
            agreement.trailers =
                *input.choose(&[Trailers::Heard(theirs), Trailers::Asked, Trailers::None])?;
        }
        let limits = Limits {
            mark: depth / 2,
            sends: depth,
            requests: depth + 1,
        };
        let slots = (0..limits.slots(depth)).map(|_| Slot::default()).collect();
        let side = *input.choose(&[Side::Dialled, Side::Accepted])?;
        Ok(Self {
            side,
            hold: Hold::new(agreement, side),
            in_doubt: 0,
            channel: Channel::new(agreement, limits, slots, OURS, CLOCK.now),
            queue: SendQueue::default(),
            lent: Vec::new(),
            is_open: Vec::new(),
        })
    }

    fn new_item(&mut self, request: Request) -> Box<Item> {
        self.is_open.push(true);
        Box::new(Item {
            id: self.is_open.len() - 1,
            state: TxState::new(request.into(), LEN),
            key_is_live: false,
            written_once: false,
        })
    }

    /// Says whether the connection lives on.
    fn step(&mut self, input: &mut Unstructured<'_>) -> Result<bool> {
        match input.int_in_range(0..=11)? {
            0 | 1 => {
                let requests = [
                    Request::Immediate,
                    Request::Put,
                    Request::Get,
                    Request::Pull,
                ];
                let request = *input.choose(&requests)?;
                if input.ratio(1, 4)? {
                    self.channel.ask_echo();
                }
                let item = self.new_item(request);
                if let Err(item) = self.channel.send_at_once(&mut self.queue, item, CLOCK) {
                    self.channel.submit(item, CLOCK);
                }
            }
            2..=5 => self.complete(),
            6 => return self.survive_break(input),
            7 => {
                return match self.hear_request(input)? {
                    Some((Verdict::Accept(_), _)) => panic!("a session has two connections"),
                    Some((Verdict::Break, _)) => self.survive_break(input),
                    _ => Ok(true),
                }
            }
            8 | 9 if !self.lent.is_empty() => {
                let (token, bulk) = self.lent.remove(input.choose_index(self.lent.len())?);
                let answer = if bulk && input.arbitrary()? {
                    Answer::Accept(self.new_item(Request::Immediate), LEN)
                } else {
                    Answer::Decline(Err(Errno::ENODATA))
                };
                assert!(self.channel.answer(token, answer, CLOCK).is_none());
            }
            _ => return self.hear_forgery(input),
        }
        Ok(true)
    }

    /// Says whether the connection lives on.
    pub(crate) fn hear_forgery(&mut self, input: &mut Unstructured<'_>) -> Result<bool> {
        let bytes = self.forge(input)?;
        Ok(self.receive(&bytes))
    }

    /// Stops the queue pair, so that nothing that is posted completes.
    pub(crate) fn stop(&mut self) {
        for tag in self.queue.posted.drain(..) {
            self.channel.interrupted(tag, |_| {});
            self.in_doubt += u32::from(!matches!(tag.op, Op::Rdma | Op::Invalidate));
        }
    }

    fn complete(&mut self) {
        if let Some(tag) = self.queue.posted.pop_front() {
            let mut invalidates = tag.op == Op::Invalidate;
            self.channel.completed(tag, CLOCK, |item| {
                item.key_is_live &= !std::mem::take(&mut invalidates);
            });
            assert!(!invalidates, "an invalidation has no transfer");
        }
    }

    /// A plausible message of any type, with some of its bytes then overwritten.
    fn forge(&self, input: &mut Unstructured<'_>) -> Result<[u8; 160]> {
        let mut bytes = [0; 160];
        let mut put = |at: usize, field: &[u8]| bytes[at..][..field.len()].copy_from_slice(field);
        let code = match input.int_in_range(0..=12)? {
            plain @ ..8 => 0xd0 + plain,
            extension => 0xe0 + extension - 8,
        };
        let credits = *input.choose(&[0, 0, 0, 0, 1, 1, 2, 255])?;
        put(0, &[0x91, 0x1b, 0xe9, 0x0b, 0x12, 0, code, credits, 160]);
        for (at, value) in [(16, 2), (24, 2), (32, 1), (40, 1)] {
            put(at, &[value]);
        }
        if self.channel.negotiated().has(Features::SEQUENCE) && !input.ratio(1, 32)? {
            put(5, &[0x53]);
            put(40, &(1 + self.channel.numbers().1).to_le_bytes());
        }
        let descriptor = [0, 0, 0, 0, 1, 0, 0, 0, LEN as u8];
        match code {
            0xd0 => put(48, b"o2ib-rs1\xff\0\0\0\x02\x04\0\x20"),
            0xd1 => put(8, &input.choose(&[160u32, 160, 8192, 8193])?.to_le_bytes()),
            0xd2 => put(72, &[1]),
            0xe0 => {
                put(72, &[1, 0, 0, 0, LEN as u8]);
                put(128, &descriptor);
            }
            0xe2..=0xe4 => put(48, &self.channel.last_asked().0.to_le_bytes()),
            0xd6 => {
                put(72, &[2]);
                put(128, &descriptor);
            }
            _ => {
                let cookie = input.choose(&self.queue.cookies).map_or(0, |it| it.0);
                put(48, &cookie.to_le_bytes());
                put(56, &input.choose(&[8, 8, 0, 4, 9, -5i32])?.to_le_bytes());
                put(64, &descriptor);
            }
        }
        while input.ratio(1, 8)? && !input.is_empty() {
            put(input.int_in_range(0..=159)?, &[input.arbitrary()?]);
        }
        Ok(bytes)
    }

    fn receive(&mut self, bytes: &[u8]) -> bool {
        let Ok(message) = Message::decode_chain(bytes, MORE.chunks(4096)) else {
            return false;
        };
        match self.channel.receive(&message, CLOCK.now) {
            Ok(Received::Handled) => {}
            Ok(Received::Request(token)) => {
                let bulk = message.body.kind() != Type::Immediate;
                self.lent.push((token, bulk));
            }
            Ok(Received::Acked(token, item)) => {
                let answer = Answer::Accept(item, LEN);
                assert!(self.channel.answer(token, answer, CLOCK).is_none());
            }
            Ok(Received::Goodbye(_)) => return false,
            Err(violation) => {
                assert!(violation.to_string().is_ascii());
                return false;
            }
        }
        true
    }

    fn settle(&mut self) {
        if self.channel.has_queued() {
            let posted = self.channel.post_queued(&mut self.queue, CLOCK);
            assert!(posted.is_ok(), "a peer has broken an invariant: {posted:?}");
        }
        for finished in self.channel.take_finished().iter() {
            finish(finished, &mut self.is_open);
        }
        let (credits, depth) = (self.channel.credits(), self.channel.agreement().depth);
        assert!(credits.held() <= depth && credits.reserved() <= depth);
        assert!(usize::from(credits.owed()) + self.lent.len() <= depth.into());
    }
}

/// `FUZZ_SESSIONS=N` sets how many are run.
#[test]
fn a_channel_survives_random_sessions_with_a_dishonest_peer() {
    let sessions = std::env::var("FUZZ_SESSIONS").map_or(100_000, |it| it.parse().unwrap());
    let mut rng = fastrand::Rng::with_seed(0);
    let mut resumed = 0;
    for _ in 0..sessions {
        let mut input = [0; 512];
        rng.fill(&mut input);
        resumed += run(&input);
    }
    assert!(
        resumed > sessions / 10,
        "only {resumed} breaks were survived"
    );
}
