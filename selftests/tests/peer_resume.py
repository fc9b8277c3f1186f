# SPDX-License-Identifier: GPL-2.0
"""Resuming a session with the scripted peer, in either role, honestly and otherwise."""

from contextlib import suppress
from dataclasses import replace

from bed import test, wait_for
from lustre.network import Shaper
from peer import (
    RESUMABLE,
    Feature,
    Journal,
    Position,
    Refused,
    Session,
    Type,
    Why,
    each_case,
    face,
    own_queues_on_request,
    pattern,
    wait_connections,
)
from peer.session import honest
from peer.wire import LARGEST, TOKEN

from ._peer import SIZE, Trial, accepted, dialled
from ._resume import KEEP, PATIENT, held_peers, wait_count, wait_held
from ._standin import counter

ROLES = {"as the initiator": True, "as the other side": False}
FEATURES = RESUMABLE | Feature.SHORT_GET


def begin(node, peer, initiator, **fields):
    """Return a new session, over which each side has sent."""
    if initiator:
        session = Session.dial(peer, FEATURES, **fields)
    else:
        traffic = node.send(peer.nid, "put", 1)
        session = Session.accept(peer, FEATURES, **fields)
        session.link.serve()
        traffic.wait().check()
    assert session.link.put(1) == 1
    return session


def end(node, session, others=0):
    """End a session for good, and wait until the driver has only the connections of `others`."""
    with suppress(FileNotFoundError):
        node.disconnect(session.peer.nid)
    session.link.transport.pump()
    session.link.close()
    wait_connections(node, others)
    while session.peer.called:
        session.peer.call().ignore()


def break_link(node, session):
    session.link.stop()
    node.cut(session.peer.nid)
    wait_held(node, session.peer.nid)


class Pending:
    """A GET and a PUT of the driver's, whose requests have arrived but have no answer."""

    def __init__(self, node, session):
        self.node, self.link = node, session.link
        nid = session.peer.nid
        self.jobs = [node.send(nid, op, SIZE, local=KEEP, patience=250) for op in ("get", "put")]
        self.requests = [self.link.take(Type.GET_REQ), self.link.take(Type.PUT_REQ)]

    @property
    def waiting(self):
        return not any(job.poll().done for job in self.jobs)

    def succeed(self):
        for request, job in zip(self.requests, self.jobs, strict=True):
            self.link.answer(request)
            job.wait().check()

    def fail(self):
        """Wait for both to fail, and return how."""
        reports = [job.wait() for job in self.jobs]
        assert [report.failed for report in reports] == [1, 1]
        assert self.node.kept(free=True)[1] == 0
        return [report.errors for report in reports]


def finish(trial):
    trial.journal.take()
    trial.finish()


def position(**changes):
    """Make a lie, from a function for each field of the position that it changes."""

    def lie(handshake):
        true = Position.of(handshake)
        fields = {name: change(getattr(true, name)) for name, change in changes.items()}
        return replace(true, **fields).into(handshake)

    return lie


def other(**fields):
    return lambda handshake: replace(handshake, **fields)


def tell(session, lie):
    """Resume with a lie that ends the session, as far as the driver goes along."""
    if session.initiator:
        try:
            session.redial(lie)
        except Refused as refused:
            assert refused.reject.why == Why.CONN_STALE
        else:
            raise AssertionError("the lie was accepted")
    else:
        while (name := session.reply(session.call(), lie)) is None:
            pass
        transport = session.peer.transport
        transport.until(lambda: transport.pending(name)[1:], "a disconnect")
        assert "received" not in {each.kind for each in transport.pending(name)}
        transport("destroy", name)


@own_queues_on_request
def honestly(bed, use_srq):
    """What had arrived waits on under its old key, and only what was lost is sent again."""
    node, peer = face(bed, use_srq=use_srq, timeout=250, **PATIENT)

    def resume(initiator):
        session = begin(node, peer, initiator, order=">" if initiator else "<", cksum="unsigned")
        link, before = session.link, node.counters()
        resent, resumed = (counter(node, name) for name in ("messages_resent", "breaks_resumed"))
        pending = Pending(node, session)
        link.ask_put(SIZE)
        ack = link.take(Type.PUT_ACK)
        link.write(ack.sink, SIZE // 2, seed=9)

        # LNet answers these two only when the peer can no longer hear.
        node.policy("hold", count=2)
        sink = link.sink(SIZE)
        link.ask_get(sink.descriptor)
        link.ask_put(SIZE)
        node.wait_parked(2)
        link.stop()
        node.release()
        lost = [node.send(peer.nid, op, size) for op, size in (("put", 10), ("get", SIZE))]
        link.post(link.small_put(10))
        node.cut(peer.nid)
        wait_held(node, peer.nid)

        # The audit checks the number and the credit of every message from here on.
        assert session.resume().epoch == session.epoch
        pending.succeed()
        link.finish_put(ack)
        link.finish_put(link.take(Type.PUT_ACK))
        assert link.take(Type.GET_DONE).status == SIZE
        sink.check(pattern(SIZE))
        for _ in lost:
            link.serve()
        for job in lost:
            job.wait().check()

        # A second break has nothing to repeat, and every credit comes back.
        for _ in range(2 * link.envelope.depth):
            assert link.put(1) == 1
        assert counter(node, "messages_resent") == resent + 4
        break_link(node, session)
        traffic = node.send(peer.nid, "put", SIZE)
        session.resume()
        link.serve()
        traffic.wait().check()
        after = node.counters()
        assert (after.puts - before.puts, after.gets - before.gets) == (19, 1)
        assert counter(node, "messages_resent") == resent + 4
        assert counter(node, "breaks_resumed") == resumed + 2
        assert not link.inbox
        end(node, session)

    each_case(ROLES, resume)
    assert not node.counters().failed + node.counters().peer_downs


@test()
def unacknowledged(bed):
    """Messages that arrived but never completed succeed by the peer's count, and do not repeat."""
    peers_link = Shaper(bed[1])
    node, peer = face(bed, retry_count=7, **PATIENT)

    def resume(initiator):
        session = begin(node, peer, initiator)
        session.link.flush()
        with peers_link("loss 100%"):
            # Soft-RoCE sends a GET_REQ only when all before it has been acknowledged.
            pending = Pending(node, session)
            small = node.send(peer.nid, "put", 10, count=3, depth=3, ack=False)
            for _ in range(3):
                session.link.take(Type.IMMEDIATE)
            session.link.stop()
            node.cut(peer.nid)
            wait_held(node, peer.nid)
            assert not small.poll().ok
        session.resume()
        small.wait().check()
        pending.succeed()
        assert not session.link.inbox
        end(node, session)

    each_case(ROLES, resume)
    assert not counter(node, "messages_resent")


# A cut sends a NOOP, which is lost.
NEAR_LIES = {
    "one message too many": (position(received=lambda n: n + 2), "impossible count"),
    "one message too few": (position(received=lambda n: n - 1), "that it then lost"),
    "a credit more than the depth": (position(credits=lambda _: 9), "impossible count"),
}
FAR_LIES = {
    "half the range too many": (position(received=lambda n: n + 2**31), "impossible count"),
    "a count below 0": (position(received=lambda _: -1), "impossible count"),
    "a count of 0": (position(received=lambda _: 0), "that it then lost"),
    "all the credits there are": (position(credits=lambda _: 0xFFFF), "impossible count"),
}
BAD_REPLIES = {
    "the reply to an earlier request": (position(epoch=lambda n: n - 1), "bad CONNACK"),
    "the reply to a later request": (position(epoch=lambda n: n + 1), "bad CONNACK"),
    "another incarnation": (other(src_stamp=77), "bad CONNACK"),
    "a new session's reply": (other(credits=0, depth=8, max_frags=257), "bad CONNACK"),
}


@test(cases={"near": NEAR_LIES})
@test(cases={"far": FAR_LIES}, on_request=True)
def lies(bed, positions):
    """An impossible position or reply ends that session, with a reason, and its token is stale."""
    trial = Trial(bed, 1, **PATIENT)
    node, peer = trial.node, trial.peer

    def refuse(initiator, lie, phrase):
        session = begin(node, peer, initiator)
        pending, expired = Pending(node, session), counter(node, "holds_expired")
        break_link(node, session)
        trial.journal.take()
        tell(session, lie)
        pending.fail()
        wait_count(node, "holds_expired", expired + 1)
        assert any(phrase in each["reason"] for each in trial.journal.take())
        assert peer.refusal(session.request(session.epoch + 1)).why == Why.CONN_STALE
        end(node, session, others=1)

    each_case(positions, lambda case: refuse(True, *case))
    each_case(positions | BAD_REPLIES, lambda case: refuse(False, *case))
    assert not counter(node, "breaks_resumed")
    finish(trial)


@test()
def possible_lies(bed):
    """A lie that the driver cannot see through when it is told costs at most that connection."""
    trial = Trial(bed, 1, **PATIENT)
    node, peer = trial.node, trial.peer

    def too_many_credits(initiator):
        session = begin(node, peer, initiator)
        pending = Pending(node, session)
        break_link(node, session)
        session.link.hoard = True
        session.resume(position(credits=lambda _: 8))
        trial.journal.take()
        session.link.send(Type.NOOP, credits=1)
        trial.journal.expect("protocol_error", "credit")
        pending.fail()
        end(node, session, others=1)

    def no_credits(initiator):
        session = begin(node, peer, initiator)
        link = session.link
        break_link(node, session)
        traffic = node.send(peer.nid, "put", 1)
        withheld, link.audit.credits = link.audit.credits, 0
        link.hoard = True
        session.resume()
        peer.transport.idle(0.2)
        link.owed += withheld
        link.hoard = False
        link.serve()
        traffic.wait().check()
        end(node, session, others=1)

    def claims_a_lost_request(initiator):
        session = begin(node, peer, initiator)
        session.link.stop()
        traffic = node.send(peer.nid, "get", SIZE, local=KEEP, patience=250)
        break_link(node, session)
        session.link.audit.count += 1
        session.resume()
        assert session.link.put(1) == 1
        assert not session.link.inbox and not traffic.poll().done
        end(node, session, others=1)
        assert traffic.wait().failed == 1
        assert node.kept(free=True) == (1, 0)

    for check in too_many_credits, no_credits, claims_a_lost_request:
        each_case(ROLES, check)
    finish(trial)


@test()
def strangers(bed):
    """A request with another token or incarnation, or an old epoch, changes nothing."""
    trial = Trial(bed, 1, **PATIENT)
    node, peer = trial.node, trial.peer

    def knock(session):
        request = session.request(session.epoch + 1000)
        wrong = {
            "an unknown token": {"dst_stamp": session.token ^ 1},
            "no token": {"dst_stamp": 0},
            "the incarnation for a token": {"dst_stamp": session.link.envelope.dst_stamp},
            "another incarnation": {"src_stamp": 77},
            "the bystander's NID": {"src": trial.bystander.envelope.src},
            "an unknown NID": {"src": peer.own + 50},
        }

        def stale(fields):
            assert peer.refusal(replace(request, **fields)).why == Why.CONN_STALE

        each_case(wrong, stale)
        assert peer.refusal(session.request(0)).why == Why.CONN_RACE
        if session.initiator:
            assert peer.refusal(session.request()).why == Why.CONN_RACE

    def resume(initiator):
        session = begin(node, peer, initiator)
        pending = Pending(node, session)
        break_link(node, session)
        session.resume()
        knock(session)
        assert session.link.put(1) == 1
        break_link(node, session)
        knock(session)
        assert pending.waiting
        session.resume()
        pending.succeed()
        end(node, session, others=1)
        assert peer.refusal(session.request(session.epoch + 1)).why == Why.CONN_STALE

    each_case(ROLES, resume)
    assert counter(node, "breaks_resumed") >= 4
    assert not counter(node, "holds_expired")
    finish(trial)


@test()
def initiator_repeats(bed):
    """A repeated request takes nothing over; one with a new epoch does, at any stage."""
    node, peer = face(bed, **PATIENT)
    session = begin(node, peer, initiator=True)
    link, pending = session.link, Pending(node, session)

    # The driver learns of the break only from the request, and tells of it in turn.
    link.stop()
    assert peer.refusal(session.request(1)).why == Why.CONN_RACE
    call = session.call()
    assert Position.of(call.request) == Position(0, call.request.max_frags, link.number)
    call.reject(Why.CONN_RACE)

    session.redial()
    assert peer.refusal(session.request()).why == Why.CONN_RACE
    session.redial()
    link.establish()

    # It sends nothing until the first message has come.
    count, traffic = link.audit.count, node.send(peer.nid, "put", 1)
    peer.transport.idle(0.3)
    assert link.audit.count == count
    assert peer.refusal(session.request()).why == Why.CONN_RACE
    session.resume()
    link.serve()
    traffic.wait().check()
    pending.succeed()


@test()
def notice_is_accepted(bed):
    """A connection that the initiator makes of the driver's notice carries nothing."""
    node, peer = face(bed, **PATIENT)
    session = begin(node, peer, initiator=True)
    pending = Pending(node, session)
    break_link(node, session)
    tell(Session(peer, session.link, session.token, initiator=False), honest)
    assert pending.waiting and held_peers(node) == [peer.nid]
    session.resume()
    pending.succeed()
    assert counter(node, "breaks_resumed") == 1


@test()
def notices(bed):
    """The driver as initiator rejects a notice, stops and dials. Only some rejects end its hold."""
    node, peer = face(bed, **PATIENT)
    session = begin(node, peer, initiator=False)
    session.link.stop()
    assert session.notify().why == Why.CONN_RACE
    epochs = []
    for why in Why.CONN_RACE, Why.NO_RESOURCES:
        call = session.call()
        epochs.append(Position.of(call.request).epoch)
        assert session.notify().why == Why.CONN_RACE
        with suppress(OSError):
            call.reject(why)
    assert 0 < epochs[0] < epochs[1]
    session.resume()
    assert session.link.put(SIZE) == SIZE
    end(node, session)

    def reject(why):
        session = begin(node, peer, initiator=False)
        pending = Pending(node, session)
        break_link(node, session)
        while not pending.jobs[0].poll(0.1).done:
            if peer.called:
                with suppress(OSError):
                    session.call().reject(why)
        assert pending.jobs[0].poll().seconds < PATIENT["resume_timeout"]
        pending.fail()
        end(node, session)

    each_case({"stale": Why.CONN_STALE, "fatal": Why.FATAL, "nonsense": b"nonsense"}, reject)

    session = begin(node, peer, initiator=False)
    pending = Pending(node, session)
    peer.stop_listening()
    node.cut(peer.nid)
    pending.fail()
    node.guest.wait_log("gave up resuming .* no listener")


@test()
def silence(bed):
    """A peer that never dials, answers, finishes its handshake or sends costs only its session."""
    trial = Trial(bed, 1, **PATIENT)
    node, peer = trial.node, trial.peer

    def never(initiator, go_on=None):
        session = begin(node, peer, initiator)
        pending, expired = Pending(node, session), counter(node, "holds_expired")
        break_link(node, session)
        if go_on:
            go_on(session)
        node.tune(resume_timeout=1)
        pending.fail()
        node.tune(**PATIENT)
        wait_count(node, "holds_expired", expired + 1)
        end(node, session, others=1)

    each_case(ROLES, never)
    never(True, Session.redial)

    session = begin(node, peer, initiator=True)
    pending = Pending(node, session)
    session.redial()
    trial.journal.take()
    session.link.establish()
    wait_count(node, "breaks_resumed", 1)
    node.tune(timeout=1)
    pending.fail()
    node.tune(timeout=250)
    assert "answer_timeout" in {each["cause"] for each in trial.journal.take()}
    end(node, session, others=1)
    finish(trial)


@test()
def nothing_is_held(bed):
    """Unless both sides have agreed on all that resuming needs, a break fails messages at once."""
    node, peer = face(bed, **PATIENT)
    journal = Journal(node)

    def fails(link, how=None):
        session = Session(peer, link, dict(link.handshake.values).get(TOKEN, 5), initiator=True)
        pending = Pending(node, session)
        journal.take()
        (how or (lambda _: node.cut(peer.nid)))(link)
        pending.fail()
        assert len(wait_for(journal.take, "the close")) == 1
        assert not held_peers(node) and not peer.called
        assert peer.refusal(session.request(1)).why == Why.CONN_STALE
        end(node, session)

    def both_ways(features, token=((TOKEN, 5),)):
        fails(dialled(peer, features=features))
        fails(accepted(node, peer, features=features, values=(*LARGEST, *token)))

    for lacking in Feature.RESUME, Feature.SEQUENCE, Feature.GOODBYE:
        both_ways(FEATURES & ~lacking)
    for token in (), ((TOKEN, 0),):
        fails(accepted(node, peer, features=FEATURES, values=(*LARGEST, *token)))

    # A goodbye and a protocol error are no breaks.
    fails(dialled(peer, features=FEATURES), lambda link: link.send(Type.GOODBYE))
    fails(dialled(peer, features=FEATURES), lambda link: link.send(Type.NOOP, number=99))

    node.tune(resume_timeout=0)
    link = dialled(peer, features=FEATURES)
    assert not link.handshake.features & Feature.RESUME
    assert TOKEN not in dict(link.handshake.values)
    fails(link)
    both_ways(FEATURES)
    assert not counter(node, "holds_expired")
