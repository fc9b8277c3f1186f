// SPDX-License-Identifier: GPL-2.0

//! Moving a session to a new connection, as in `src/driver/net/resume.rs`.

use super::fabric::Frame;
use super::hold::{Parked, Record};
use super::node::At;
use super::seen::Seen;
use super::World;
use ko2iblnd::base::cm::Event;
use ko2iblnd::base::errno::Errno;
use ko2iblnd::proto::channel::{Renew, Tx, Unresumable};
use ko2iblnd::proto::conn::Origin;
use ko2iblnd::proto::handshake::{Agreement, Redial, Refusal};
use ko2iblnd::proto::nid::Endpoint;
use ko2iblnd::proto::reason::Reason;
use ko2iblnd::proto::resume::{Resume, Verdict};
use ko2iblnd::proto::wire::{Position, Token};

impl World {
    pub(super) fn redial(&mut self, owner: At, redial: Redial) {
        if std::mem::take(&mut self.nodes[owner.side].short_of_memory) {
            let machine = &mut self.owned_by(owner).unwrap().machine;
            return machine.handle_failed_attempt(Reason::Local("dial", Errno::ENOMEM));
        }
        let at = self.new_link(owner.side, Some(owner.link));
        self.begin(at, Origin::Redialled(redial));
        self.signal(at, Event::AddrResolved, &[]);
        self.plan_break_in_recovery();
    }

    /// Answers a request to resume. After an error the caller must reject it.
    pub(super) fn accept_resumption(
        &mut self,
        at: At,
        from: Endpoint,
        token: Token,
        theirs: Position,
    ) -> Result<(), Refusal> {
        let (now, dialler) = (self.agenda.now, &self.links[at.peer()]);
        if dialler.conn.is_none() || dialler.is_closing() {
            self.saw(Seen::OutdatedRequest);
        }
        let record = self.named(at.side, token).ok_or(Refusal::Stale)?;
        let (verdict, owner) = (
            record.machine.handle_request(from, theirs, now),
            record.owner,
        );
        self.with_peer(at.side, |peer, _| peer.wake());
        let agreement = match verdict {
            Verdict::Accept(agreement) => agreement,
            Verdict::NotYet => return Err(Refusal::NotYet),
            Verdict::Unknown => return Err(Refusal::Stale),
            Verdict::Break => {
                let other = &self.links[owner.peer()];
                let has_left = other.conn.is_none() || other.is_closing();
                assert!(has_left, "a request breaks a connection that is in use");
                self.saw(Seen::ToldOfBreak);
                self.close(owner, Reason::PeerClosed);
                return Err(Refusal::NotYet);
            }
        };
        self.begin(at, Origin::Reaccepted);
        self.create_qp(at, agreement.depth);
        let ours = self.claim(at, token, theirs).map_err(|reason| {
            self.close(at, reason);
            Refusal::Stale
        })?;
        let settings = self.nodes[at.side].settings;
        let reply = agreement.accept_resumption(ours, settings.summed);
        let reply = Frame::new(reply, settings.order);
        self.tell_peer(at, Event::Established, reply.bytes());
        Ok(())
    }

    /// Takes a held session into this connection, and rewinds it. Returns our position.
    pub(super) fn claim(
        &mut self,
        at: At,
        token: Token,
        theirs: Position,
    ) -> Result<Position, Reason> {
        let (side, now) = (self.links[at].conn().side(), self.agenda.now);
        let claimed = self.named(at.side, token).and_then(|record| {
            let ours = record.machine.claim(side, theirs.epoch)?;
            Some((ours, std::mem::replace(&mut record.owner, at)))
        });
        let (ours, old) = claimed.ok_or(Reason::Refused(Refusal::NotYet))?;
        assert!(
            self.links[old].qp.is_destroyed,
            "a session has two queue pairs"
        );
        let (books, peer) = self.books(at);
        assert!(!books.ended, "a session that has ended is resumed");
        let counts = (books.arrivals, peer.arrivals);
        assert_eq!(
            (ours.received, theirs.received),
            counts,
            "a count has changed"
        );
        let (gap, interrupted) = (books.gap, std::mem::take(&mut books.interrupted));

        let mut detached = self.links[old].conn().detach_session().unwrap();
        let local = detached.channel().agreement().local;
        assert_eq!(
            local, self.nodes[at.side].host.local,
            "resumed after a restart"
        );
        let rewound = detached.rewind(theirs, side, now, |part, what| {
            match what {
                Renew::Key => {
                    assert!(part.state().role.is_target(), "it has no key to renew");
                    self.ledger.letter(part.id).key.renew();
                }
                Renew::Data => part.posted = 0,
                Renew::Revoke => self.revoke(part),
            }
            Ok(())
        });
        Self::check_deadlines(detached.channel());
        self.links[at].conn().restore_session(detached);
        match rewound {
            _ if gap > 0 => {
                assert_eq!(rewound, Err(Unresumable::Gap(gap)), "a gap goes unnoticed");
                self.saw(Seen::Gap);
            }
            Ok(_) => interrupted.into_iter().for_each(|it| self.saw(it)),
            Err(why) => {
                assert_eq!(why, Unresumable::Repeats, "an honest position is refused");
                self.saw(Seen::Repeats);
            }
        }
        rewound.map(|_| ours).map_err(Reason::NotResumed)
    }

    /// Makes the record of a new session, or marks as open one that this end has claimed. Returns
    /// what was parked for that.
    pub(super) fn open_session(&mut self, at: At, agreement: Agreement) -> Vec<Parked> {
        if let Some(record) = self.owned_by(at) {
            let broke_at = record.machine.handle_established();
            assert!(broke_at.is_some(), "resumed after its hold has ended");
            record.end_by = [None; 2];
            let parked = std::mem::take(&mut record.parked);
            self.saw(Seen::Resumed);
            self.note_holds(at.side);
            return parked;
        }
        let side = self.links[at].conn().side();
        if let Some(token) = self.links[at].channel().unwrap().token() {
            self.sessions[at.side].push(Record {
                machine: Resume::new(token, agreement, side),
                owner: at,
                parked: Vec::new(),
                end_by: [None; 2],
            });
        }
        Vec::new()
    }

    pub(super) fn replay(&mut self, at: At, parked: Vec<Parked>) {
        for it in parked {
            match it {
                Parked::Answer(reply) => self.answer(at, reply),
                Parked::Send(item) => self.submit(at, item),
            }
        }
    }

    /// Gives what has found its connection closed to the session's new one, or parks it until there
    /// is one. Returns it if the session has ended.
    pub(super) fn pass_on(&mut self, at: At, what: Parked) -> Option<Parked> {
        let Some(record) = self.session_of(at).filter(|it| !it.machine.has_ended()) else {
            return Some(what);
        };
        let is_answer = matches!(what, Parked::Answer(_));
        if record.machine.is_open() {
            let owner = record.owner;
            if is_answer {
                self.saw(Seen::AnswerAfterResuming);
            }
            self.replay(owner, vec![what]);
        } else {
            record.parked.push(what);
            self.saw(if is_answer {
                Seen::ParkedAnswer
            } else {
                Seen::ParkedSend
            });
            self.with_peer(at.side, |peer, _| peer.wake());
        }
        None
    }
}
