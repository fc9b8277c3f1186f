// SPDX-License-Identifier: GPL-2.0

//! One channel, with the test playing its peer, LNet and the device.

mod at_once;
mod deadlines;
mod extensions;
mod flows;
mod invariants;
mod rewind;
mod timing;
mod tokens;
mod violations;

use crate::support::{
    agreement, lnet_header, outcomes, seconds, storage, with_trailers, Letter, List, A, B, FULL,
};
use ko2iblnd::base::fifo::Fifo;
use ko2iblnd::base::frags::{Frag, RemoteKey};
use ko2iblnd::base::queues::PostError;
use ko2iblnd::base::time::Duration;
use ko2iblnd::proto::channel::*;
use ko2iblnd::proto::handshake::{Agreement, Trailers};
use ko2iblnd::proto::outcome::Outcome;
use ko2iblnd::proto::wire::*;
use std::collections::VecDeque;

const LEN: u32 = 8192;
/// The cookie that the peer gives its side of every transfer.
const THEIRS: Cookie = Cookie(0x7e57);
const LIMITS: Limits = Limits {
    mark: 4,
    sends: 8,
    requests: 16,
};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Posted {
    /// With the credits that it returns.
    Send(Outgoing, u8),
    Write,
    Invalidate,
}

#[derive(Default)]
struct Device {
    posted: Vec<Posted>,
    /// The number that each message showed.
    numbers: Vec<Option<u64>>,
    /// The length of each IMMEDIATE.
    immediates: Vec<u32>,
    uncompleted: VecDeque<Tag>,
    refusal: Option<PostError>,
    /// How many writes will leave some of their source unposted.
    partial_writes: u32,
    keys_die_remotely: bool,
}

impl Device {
    fn post(&mut self, tag: Tag, what: Posted) -> Result<(), PostError> {
        if let Some(refusal) = self.refusal {
            return Err(refusal);
        }
        self.posted.push(what);
        self.uncompleted.push_back(tag);
        Ok(())
    }
}

impl Transmit<Letter> for Device {
    fn send(
        &mut self,
        tag: Tag,
        envelope: Envelope<'_>,
        what: Outgoing,
        letter: Option<&mut Letter>,
    ) -> Result<(), PostError> {
        self.post(tag, Posted::Send(what, envelope.credits))?;
        if what == Outgoing::Immediate {
            self.immediates.push(letter.unwrap().0.len);
        }
        let message = envelope.message(false, Body::Noop(None));
        let number = message.dst.stamp.0 - B.stamp.0;
        self.numbers.push(message.numbered.then_some(number));
        Ok(())
    }

    fn rdma(&mut self, tag: Tag, _: &mut Letter) -> Result<Moved, PostError> {
        self.post(tag, Posted::Write)?;
        let Some(left) = self.partial_writes.checked_sub(1) else {
            return Ok(Moved::All);
        };
        self.partial_writes = left;
        Ok(Moved::Part)
    }

    fn invalidate(&mut self, tag: Tag, _: &mut Letter) -> Result<bool, PostError> {
        if self.keys_die_remotely {
            return Ok(false);
        }
        self.post(tag, Posted::Invalidate).map(|()| true)
    }
}

struct Rig {
    channel: Channel<Vec<Slot<Box<Letter>>>, List<Letter>>,
    device: Device,
    clock: Clock,
    /// What has been taken from the channel, and the test has yet to look at.
    ended: VecDeque<Outcome>,
}

fn accept(len: u32) -> Answer<Box<Letter>> {
    Answer::Accept(Box::default(), len)
}

fn sink() -> Descriptor<'static> {
    Descriptor::single(RemoteKey(1), Frag { addr: 0, len: LEN })
}

fn ending(kind: Ending, cookie: Cookie, status: i32) -> Body<'static> {
    Body::End {
        kind,
        cookie,
        status,
    }
}

fn put_ack(source: Cookie) -> Body<'static> {
    Body::PutAck {
        source,
        cookie: THEIRS,
        sink: sink(),
    }
}

/// Our last word on one of the peer's transfers.
fn report(kind: Ending, status: i32, credits: u8) -> Posted {
    let cookie = THEIRS;
    Posted::Send(
        Outgoing::End {
            kind,
            cookie,
            status,
        },
        credits,
    )
}

fn noop(credits: u8) -> Posted {
    Posted::Send(Outgoing::Noop(None), credits)
}

impl Rig {
    /// Version 2 at depth 8, with a C peer.
    fn new() -> Self {
        Self::with(agreement(Version::V2, 8), Features::NONE)
    }

    fn with(agreement: Agreement, ours: impl Into<Trailer>) -> Self {
        let slots = storage(LIMITS.slots(agreement.depth));
        let (now, timeout) = (seconds(0), Duration::secs(50));
        Self {
            channel: Channel::new(agreement, LIMITS, slots, ours.into(), now),
            device: Device::default(),
            clock: Clock { now, timeout },
            ended: VecDeque::new(),
        }
    }

    /// A dialler that has agreed on these `features`, and whose greeting has completed.
    fn agreed(features: Features) -> Self {
        let theirs = Trailer { features, ..FULL };
        let mut rig = Self::with(with_trailers(Trailers::Heard(theirs)), FULL);
        rig.drain();
        rig
    }

    fn submit(&mut self, request: Request) {
        self.channel.submit(Letter::new(request, LEN), self.clock);
    }

    /// Gives what was newly posted. Like the driver, it asks first whether anything is queued.
    fn post_queued(&mut self) -> Vec<Posted> {
        if self.channel.has_queued() {
            self.channel
                .post_queued(&mut self.device, self.clock)
                .unwrap();
        }
        std::mem::take(&mut self.device.posted)
    }

    fn complete(&mut self) {
        while let Some(tag) = self.device.uncompleted.pop_front() {
            self.channel.completed(tag, self.clock, |_| {});
        }
    }

    fn finished(&mut self) -> Option<Outcome> {
        let announced = self.channel.has_finished();
        let taken = outcomes(self.channel.take_finished());
        assert_eq!(announced, !taken.is_empty());
        self.ended.extend(taken);
        self.ended.pop_front()
    }

    /// Credits held, reserved and owed.
    fn credits(&self) -> (u16, u16, u16) {
        let credits = self.channel.credits();
        (credits.held(), credits.reserved(), credits.owed())
    }

    fn hear(&mut self, credits: u8, body: Body<'_>) -> Result<Received<Box<Letter>>, Violation> {
        let mut message = self.channel.agreement().message(credits, false, body);
        (message.src, message.dst) = (B, A);
        self.channel.receive(&message, self.clock.now)
    }

    fn hear_request(&mut self, request: Request) -> Result<RxToken, Violation> {
        let bytes = lnet_header(if request == Request::Get { 2 } else { 1 }, 0);
        let (header, cookie, sink, payload) = (LnetHeader(&bytes), THEIRS, sink(), &[][..]);
        let body = match request {
            Request::Immediate => Body::Immediate { header, payload },
            Request::Put => Body::PutReq { header, cookie },
            Request::Pull => Body::PullReq {
                header,
                cookie,
                source: sink,
            },
            Request::Get => Body::GetReq {
                header,
                cookie,
                sink,
            },
        };
        match self.hear(0, body)? {
            Received::Request(token) => Ok(token),
            other => panic!("{other:?}"),
        }
    }

    /// Has the peer make a request, and LNet answer it at once.
    fn serve(&mut self, request: Request, answer: Answer<Box<Letter>>) {
        let token = self.hear_request(request).unwrap();
        assert!(self.channel.answer(token, answer, self.clock).is_none());
    }

    /// Has the peer accept a PUT, and maps the source for its sink.
    fn hear_put_ack(&mut self, source: Cookie, answer: Answer<Box<Letter>>) {
        let Ok(Received::Acked(token, letter)) = self.hear(0, put_ack(source)) else {
            panic!("PUT_ACK was not taken");
        };
        let answer = match answer {
            Answer::Accept(_, len) => Answer::Accept(letter, len),
            declined => declined,
        };
        assert!(self.channel.answer(token, answer, self.clock).is_none());
    }

    /// Begins a transfer that awaits the peer, with its SEND uncompleted, and gives our cookie.
    fn begin(&mut self, role: Role) -> Cookie {
        match role {
            Role::PutSource => self.submit(Request::Put),
            Role::GetSink => self.submit(Request::Get),
            Role::PullSource => self.submit(Request::Pull),
            _ => self.serve(Request::Put, accept(LEN)),
        }
        match (role, &self.post_queued()[..]) {
            (Role::PutSource, &[Posted::Send(Outgoing::PutReq(cookie), _)])
            | (Role::PullSource, &[Posted::Send(Outgoing::PullReq(cookie), _)])
            | (Role::GetSink, &[Posted::Send(Outgoing::GetReq(cookie), _)])
            | (
                Role::PutSink,
                &[Posted::Send(
                    Outgoing::PutAck {
                        source: THEIRS,
                        cookie,
                    },
                    _,
                )],
            ) => cookie,
            other => panic!("{other:?}"),
        }
    }

    /// Posts and completes until nothing more is posted, and gives what finished first.
    fn drain(&mut self) -> Option<Outcome> {
        self.complete();
        while !self.post_queued().is_empty() {
            self.complete();
        }
        self.finished()
    }
}
