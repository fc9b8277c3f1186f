// SPDX-License-Identifier: GPL-2.0

//! A break in a session, after which the peer sends any requests and replies, with any positions.

use crate::session::{Session, CLOCK};
use arbitrary::{Result, Unstructured};
use ko2iblnd::base::errno::Errno;
use ko2iblnd::base::time::{Duration, Instant};
use ko2iblnd::proto::channel::Renew;
use ko2iblnd::proto::conn::Stopped;
use ko2iblnd::proto::handshake::{self, Agreement, Redial, Refusal};
use ko2iblnd::proto::phase::Side;
use ko2iblnd::proto::reason::Reason;
use ko2iblnd::proto::resume::{Action, Config, Resume, Verdict};
use ko2iblnd::proto::wire::{Message, Position, Token};

const TOKEN: Token = Token(7);
const BREAK: Reason = Reason::PeerClosed;
const CONFIG: Config = Config {
    limit: Duration::secs(12),
    has_other_route: false,
    wanted: true,
    crowded: false,
    last_heard: Instant::PAST,
    incarnation: None,
};

/// The driver's record of the session.
pub struct Hold {
    machine: Resume,
    now: Instant,
    /// The epoch with which the session was last claimed.
    epoch: u16,
    pub times_resumed: u32,
}

impl Hold {
    pub fn new(agreement: Agreement, side: Side) -> Self {
        Self {
            machine: Resume::new(TOKEN, agreement, side),
            now: CLOCK.now,
            epoch: 0,
            times_resumed: 0,
        }
    }
}

/// Encodes a handshake, and overwrites some of its bytes.
fn garbled(message: Message<'_>, input: &mut Unstructured<'_>) -> Result<[u8; 56]> {
    let mut bytes = [0; 56];
    assert_eq!(message.encode(&mut bytes), Some(bytes.len()));
    while input.ratio(1, 16)? && !input.is_empty() {
        bytes[input.choose_index(bytes.len())?] = input.arbitrary()?;
    }
    Ok(bytes)
}

impl Session {
    /// The agreement as the peer has it.
    fn peers_agreement(&self) -> Agreement {
        let ours = *self.channel.agreement();
        Agreement {
            local: ours.peer,
            peer: ours.local,
            ..ours
        }
    }

    /// Usually possible, though seldom true.
    fn forge_position(&self, epoch: u16, input: &mut Unstructured<'_>) -> Result<Position> {
        if input.ratio(1, 16)? {
            return Ok(Position {
                epoch: input.arbitrary()?,
                granted: input.arbitrary()?,
                received: input.arbitrary()?,
            });
        }
        let lost = input.int_in_range(0..=self.in_doubt)? + u32::from(input.ratio(1, 16)?);
        Ok(Position {
            epoch,
            granted: input.int_in_range(0..=self.channel.agreement().depth)?,
            received: (self.channel.numbers().0 as u32).wrapping_sub(lost),
        })
    }

    /// Has the peer ask to resume, at any time. Returns the verdict and the position in the request.
    pub(crate) fn hear_request(
        &mut self,
        input: &mut Unstructured<'_>,
    ) -> Result<Option<(Verdict, Position)>> {
        let epoch = self
            .hold
            .epoch
            .wrapping_add(*input.choose(&[1, 1, 2, 0, u16::MAX])?);
        let redial = Redial {
            token: TOKEN,
            agreement: self.peers_agreement(),
            ours: self.forge_position(epoch, input)?,
            patience: Duration(0),
        };
        let bytes = garbled(redial.request(false), input)?;
        let judged = Message::decode(&bytes).ok().and_then(|request| {
            let (_, theirs) = handshake::resumption(&request).filter(|it| it.0 == TOKEN)?;
            let Hold { machine, now, .. } = &mut self.hold;
            Some((machine.handle_request(request.src, theirs, *now), theirs))
        });
        Ok(judged)
    }

    /// Breaks the connection, and holds the session. Says whether it has been resumed.
    pub(crate) fn survive_break(&mut self, input: &mut Unstructured<'_>) -> Result<bool> {
        self.hold.machine.handle_close(BREAK, true, self.hold.now);
        // What had arrived is processed, but nothing is posted.
        while input.ratio(1, 8)? && !input.is_empty() {
            if !self.hear_forgery(input)? {
                return Ok(false);
            }
        }
        self.stop();
        let position = self.channel.position();
        self.hold.machine.handle_stopped(Some(Stopped {
            position,
            deadline: None,
            has_transfers: self.channel.has_transfers(),
            messages: self.channel.own_messages(),
        }));
        let Some((side, theirs)) = self.await_handshake(input)? else {
            return Ok(false);
        };
        let epoch = theirs.epoch;
        let ours = self.hold.machine.claim(side, epoch);
        assert_eq!(ours, Some(Position { epoch, ..position }));
        assert!(epoch > self.hold.epoch, "an epoch is used again");
        self.hold.epoch = epoch;
        if !self.rewind(theirs, input)? {
            return Ok(false);
        }
        // The new connection can break before it is established.
        if input.ratio(1, 8)? && !input.is_empty() {
            return self.survive_break(input);
        }
        assert!(self.hold.machine.handle_established().is_some());
        self.hold.times_resumed += 1;
        Ok(true)
    }

    /// Returns our side of the handshake that succeeds, and the peer's position, or `None` if the hold
    /// ends first.
    fn await_handshake(
        &mut self,
        input: &mut Unstructured<'_>,
    ) -> Result<Option<(Side, Position)>> {
        loop {
            if let Some((Verdict::Accept(_), theirs)) = self.hear_request(input)? {
                return Ok(Some((Side::Accepted, theirs)));
            }
            let hold = &mut self.hold;
            let due = hold
                .machine
                .poll_timeout(&CONFIG)
                .expect("a hold has a timer");
            hold.now = due.max(hold.now.after(Duration::millis(100)));
            let redial = match hold.machine.poll(&CONFIG, hold.now) {
                Some(Action::Dial(redial)) => redial,
                Some(Action::End(..)) => return Ok(None),
                None => panic!("the timer fires for nothing"),
            };
            // The peer may accept even a request that it must reject.
            let theirs = self.forge_position(redial.ours.epoch, input)?;
            let reply = garbled(
                self.peers_agreement().accept_resumption(theirs, false),
                input,
            )?;
            let reason = match redial.judge(&reply) {
                _ if input.ratio(1, 8)? => Reason::Rejected(Refusal::NotYet.reject(None)),
                Ok(theirs) if self.side == Side::Dialled => return Ok(Some((self.side, theirs))),
                Ok(theirs) => {
                    assert_eq!(self.hold.machine.claim(Side::Dialled, theirs.epoch), None);
                    Reason::Refused(Refusal::NotYet)
                }
                Err(refusal) => Reason::BadAccept(refusal),
            };
            self.hold.machine.handle_failed_attempt(reason);
        }
    }

    /// Says whether the session can go on. Renewing one transfer's memory may fail.
    fn rewind(&mut self, theirs: Position, input: &mut Unstructured<'_>) -> Result<bool> {
        let mut until_failure = input.int_in_range(0..=7u32)?;
        let rewound = self.channel.rewind(theirs, |item, what| {
            until_failure = until_failure.checked_sub(1).ok_or(Errno::EIO)?;
            match what {
                Renew::Key | Renew::Revoke => item.key_is_live = false,
                Renew::Data => item.written_once = false,
            }
            Ok(())
        });
        self.in_doubt = 0;
        match rewound {
            Ok(_) => assert_eq!(self.channel.numbers().0 as u32, theirs.received),
            Err(why) => assert!(why.to_string().is_ascii()),
        }
        Ok(rewound.is_ok())
    }
}
