// SPDX-License-Identifier: GPL-2.0

//! LNet's part: the messages, what their receivers will make of them, and how each must end.

use super::node::pick;
use fastrand::Rng;
use ko2iblnd::base::errno::Errno;
use ko2iblnd::base::frags::{Frag, RemoteKey};
use ko2iblnd::base::time::Instant;
use ko2iblnd::proto::channel::{Role, Tx, TxState};
use ko2iblnd::proto::outcome::{Failure, Health, Outcome};
use ko2iblnd::proto::wire::{LnetHeader, LnetType};

pub type LetterId = u32;

/// The key of a message's target, of which it has at most one at a time. Its last byte counts the
/// regions that the message has had, and the rest is the message's number.
#[derive(Debug, Default)]
pub struct Key {
    region: u8,
    /// Its registration has been posted, and it has not been revoked since.
    may_be_live: bool,
    /// The adapter has carried out that registration.
    is_live: bool,
}

impl Key {
    pub fn current(&self, id: LetterId) -> RemoteKey {
        RemoteKey((id << 8) | u32::from(self.region))
    }

    pub fn post(&mut self, id: LetterId) -> RemoteKey {
        let again = std::mem::replace(&mut self.may_be_live, true);
        assert!(!again, "a key in an unknown state is registered again");
        self.current(id)
    }

    pub fn register(&mut self, key: RemoteKey) {
        assert!(
            self.may_be_live && key.0 as u8 == self.region,
            "a dead region"
        );
        self.is_live = true;
    }

    pub fn admits(&self, key: RemoteKey) -> bool {
        self.is_live && key.0 as u8 == self.region
    }

    pub fn revoke(&mut self) {
        (self.may_be_live, self.is_live) = (false, false);
    }

    pub fn renew(&mut self) {
        self.revoke();
        self.region += 1;
    }
}

/// What the receiver does with a message.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fate {
    /// It moves this many bytes, perhaps none.
    Wants(u32),
    Refused,
    /// It wants everything, but a PUT's source cannot be mapped for its sink.
    Unsendable,
}

/// One LNet message, as an observer of both nodes sees it.
#[derive(Debug)]
pub struct Letter {
    pub kind: LnetType,
    /// The payload's length, or for a GET the sink's.
    pub len: u32,
    pub fate: Fate,
    pub arrived: bool,
    /// The receiver's LNet has been given it.
    pub given: bool,
    /// An adapter has acknowledged some of it, and then lost that.
    pub lost: bool,
    /// Bytes that have reached the sink, in order.
    pub written: u32,
    pub key: Key,
    /// Work requests that have yet to read the source.
    pub readers: u32,
    /// Whether the sender's item, and the receiver's, has yet to be finished.
    pub open: [bool; 2],
}

/// What a channel carries for one side of a message.
#[derive(Debug)]
pub struct Part {
    pub id: LetterId,
    /// The peer's memory that it writes or reads.
    pub target: Option<(RemoteKey, Frag)>,
    /// The bytes of its data that have been posted.
    pub posted: u32,
    /// The deadline that the channel should have for it.
    pub deadline: Instant,
    /// For a sink, whether its key has been revoked, or reported invalidated by a receive.
    pub invalidated: bool,
    /// It is a sink that reads.
    pub pulls: bool,
    state: TxState,
}

pub type Item = Box<Part>;

impl Tx for Part {
    fn state(&self) -> &TxState {
        &self.state
    }

    fn state_mut(&mut self) -> &mut TxState {
        &mut self.state
    }
}

impl Part {
    fn new(id: LetterId) -> Item {
        Box::new(Self {
            id,
            target: None,
            posted: 0,
            deadline: Instant::PAST,
            invalidated: false,
            pulls: false,
            state: TxState::new(Role::Immediate, 0),
        })
    }
}

impl Letter {
    pub fn wanted(&self) -> u32 {
        match self.fate {
            Fate::Wants(len) => len,
            Fate::Refused => 0,
            Fate::Unsendable => self.len,
        }
    }

    pub fn payload_len(&self) -> u32 {
        match self.kind {
            LnetType::Get => 0,
            _ => self.len,
        }
    }

    /// How a transfer must end if its connection lasts.
    pub fn expected(&self, role: Role, extended: bool) -> Outcome {
        let remote = |errno| Err(Failure(errno, Health::RemoteError));
        match (role, self.fate) {
            (Role::Immediate, _) => Ok(self.payload_len()),
            (_, Fate::Refused) => remote(Errno::ENODATA),
            (Role::PutSink, Fate::Unsendable) => remote(Errno::EMSGSIZE),
            (Role::GetSink, Fate::Wants(len)) if len > 0 && len < self.len && !extended => {
                Err(Failure(Errno::EIO, Health::Ok))
            }
            _ => Ok(self.wanted()),
        }
    }
}

#[derive(Debug, Default)]
pub struct Ledger {
    letters: Vec<Letter>,
    /// What this schedule's messages are drawn from.
    mix: Vec<(LnetType, u32)>,
    /// Items failed by the loss or the lack of a connection.
    pub failures: u32,
}

impl Ledger {
    pub fn choose_mix(&mut self, rng: &mut Rng) {
        use LnetType::{Ack, Get, Put};
        let all = [
            (Ack, 0),
            (Put, 20),
            (Get, 20),
            (Put, 3977),
            (Put, 32 << 10),
            (Put, 1 << 20),
            (Get, 8192),
            (Get, 1 << 20),
        ];
        self.mix = (0..rng.u8(1..6)).map(|_| pick(rng, &all)).collect();
    }

    pub fn len(&self) -> usize {
        self.letters.len()
    }

    pub fn letter(&mut self, id: LetterId) -> &mut Letter {
        &mut self.letters[id as usize]
    }

    pub fn key(&mut self, key: RemoteKey) -> &mut Key {
        &mut self.letter(key.0 >> 8).key
    }

    pub fn write_any(&mut self, rng: &mut Rng) -> Item {
        let (kind, len) = pick(rng, &self.mix);
        self.write(kind, len, rng)
    }

    pub fn write(&mut self, kind: LnetType, len: u32, rng: &mut Rng) -> Item {
        let fate = match rng.u8(..16) {
            0 => Fate::Refused,
            1 => Fate::Unsendable,
            2 => Fate::Wants(0),
            3 | 4 => Fate::Wants(len / 2),
            _ => Fate::Wants(len),
        };
        self.letters.push(Letter {
            kind,
            len,
            fate,
            arrived: false,
            given: false,
            lost: false,
            written: 0,
            key: Key::default(),
            readers: 0,
            open: [true, false],
        });
        Part::new(self.letters.len() as u32 - 1)
    }

    /// The receiver's item.
    pub fn open(&mut self, id: LetterId) -> Item {
        self.letter(id).open[1] = true;
        Part::new(id)
    }

    /// The message's number travels where the match bits would.
    pub fn header(&mut self, id: LetterId) -> [u8; 72] {
        let letter = self.letter(id);
        let mut header = [0; 72];
        header[24] = match letter.kind {
            LnetType::Ack => 0,
            LnetType::Put => 1,
            LnetType::Get => 2,
            LnetType::Reply => 3,
        };
        header[28..32].copy_from_slice(&letter.payload_len().to_le_bytes());
        header[48..52].copy_from_slice(&id.to_le_bytes());
        header[56] = 52;
        header
    }

    pub fn id_in(header: LnetHeader<'_>) -> LetterId {
        u32::from_le_bytes(header.0[48..52].try_into().unwrap())
    }

    /// Hands an item's pages back to LNet.
    #[allow(clippy::boxed_local)] // It takes the item so that nobody can go on using it.
    pub fn finish(&mut self, item: Item, role: Role, outcome: Outcome) {
        let letter = self.letter(item.id);
        let was_open = std::mem::take(&mut letter.open[usize::from(!role.is_ours())]);
        assert!(was_open, "finished twice: {letter:?}");
        if role.is_target() {
            assert!(!letter.key.may_be_live, "a finished target's key is live");
        } else {
            assert_eq!(
                letter.readers, 0,
                "the device still uses a finished transfer"
            );
        }
        // Only a sender can be misled by an adapter that loses what it acknowledged.
        if let (Ok(len), true) = (outcome, role.is_sink() || !letter.lost) {
            assert!(letter.arrived, "success without delivery: {letter:?}");
            assert!(
                role == Role::Immediate || len == letter.written,
                "{role:?} reports {len} bytes of {letter:?}"
            );
        }
    }

    /// Finishes a message that no channel has taken.
    pub fn fail_unsent(&mut self, item: Item, failure: Failure) {
        self.failures += 1;
        self.finish(item, Role::Immediate, Err(failure));
    }

    pub fn assert_all_finished(&self) {
        let open = self.letters.iter().find(|it| it.open != [false; 2]);
        assert!(open.is_none(), "never finished: {open:?}");
        let live = self.letters.iter().find(|it| it.key.may_be_live);
        assert!(live.is_none(), "a key outlives its transfer: {live:?}");
    }

    pub fn assert_all_given(&self) {
        let missing = self.letters.iter().find(|it| !it.given);
        assert!(missing.is_none(), "never given to LNet: {missing:?}");
    }
}
