# SPDX-License-Identifier: GPL-2.0
"""The driver as the active side of a handshake, answered by the scripted peer."""

import time
from contextlib import suppress
from errno import ECONNABORTED, ECONNREFUSED, ETIMEDOUT

from bed import test
from peer import V1, V2, Journal, Reject, Type, Why, each_case, face, neighbour, wait_connections
from peer.wire import ALL_ONES, LNET_MAGIC, nid_of
from standin import Health

REFUSED = {(ECONNREFUSED, Health.REMOTE_DROPPED)}


def forget(node):
    """Make the next attempt a first one."""
    # An idle peer is not listed, yet loses its back-off.
    with suppress(FileNotFoundError):
        node.del_peer()
    wait_connections(node, 0)


@test()
def renegotiation(bed):
    """Each reject that invites a retry gets one, changed in just the right way."""
    node, peer = face(bed, peer_credits=32)
    stamp = peer.stamp
    short_v1 = Reject(why=Why.FATAL, version=V1).encode()[:8]

    # Each round: a reject's fields, and the next request's version, depth, fragments and stamp.
    scripts = {
        "depth": [({"why": Why.MSG_QUEUE_SIZE, "depth": 8, "max_frags": 9}, (V2, 8, 257, stamp))],
        "fragments": [({"why": Why.RDMA_FRAGS, "max_frags": 256}, (V2, 32, 256, stamp))],
        "one after another": [
            ({"why": Why.MSG_QUEUE_SIZE, "depth": 16}, (V2, 16, 257, stamp)),
            ({"why": Why.RDMA_FRAGS, "max_frags": 32}, (V2, 16, 32, stamp)),
            ({"why": Why.MSG_QUEUE_SIZE, "depth": 8}, (V2, 8, 32, stamp)),
        ],
        "big endian": [({"why": Why.MSG_QUEUE_SIZE, "order": ">"}, (V2, 8, 257, stamp))],
        "LNet's magic": [({"why": Why.MSG_QUEUE_SIZE, "magic": LNET_MAGIC}, (V2, 8, 257, stamp))],
        "stale": [
            ({"why": Why.CONN_STALE, "stamp": 77}, (V2, 32, 257, 77)),
            ({"why": Why.CONN_STALE}, (V2, 32, 257, stamp)),
            ({"why": Why.CONN_STALE, "stamp": 0}, (V2, 32, 257, stamp)),
        ],
        "race": [({"why": Why.CONN_RACE}, (V2, 32, 257, stamp))] * 3,
        "incompatible": [({"why": Why.CONN_UNCOMPAT, "version": V1}, (V1, 8, 257, 0))],
        "version 1": [({"why": short_v1}, (V1, 8, 257, 0))],
    }

    def run(script):
        traffic = node.send(peer.nid, "put", 8192)
        call = peer.call()
        for reject, wanted in [(None, (V2, 32, 257, 0)), *script]:
            if reject:
                call.reject(**reject)
                call = peer.call()
            asked = call.request
            assert (asked.version, asked.depth, asked.max_frags, asked.dst_stamp) == wanted
        call.accept().serve()
        traffic.wait().check()
        forget(node)

    each_case(scripts, run)


@test()
def final_rejects(bed):
    """A reject that invites no retry fails what is waiting, blames the peer, and gets none."""
    node, peer = face(bed)
    journal = Journal(node)
    rejects = {
        "fatal": ({"why": Why.FATAL}, "rejected:"),
        "no resources": ({"why": Why.NO_RESOURCES}, "rejected:"),
        "early": ({"why": Why.EARLY}, "rejected:"),
        "service": ({"why": Why.INVALID_SRV_ID}, "rejected:"),
        "unknown reason": ({"why": 200}, "rejected:"),
        "same depth": ({"why": Why.MSG_QUEUE_SIZE, "depth": 8}, "queue depth 8"),
        "greater depth": ({"why": Why.MSG_QUEUE_SIZE, "depth": 64}, "queue depth 64"),
        "no depth": ({"why": Why.MSG_QUEUE_SIZE, "depth": 0}, "rejected:"),
        "same fragments": ({"why": Why.RDMA_FRAGS}, "fragments 257"),
        "no fragments": ({"why": Why.RDMA_FRAGS, "max_frags": 0}, "fragments 0"),
        "no data": ({"why": b""}, "not by an o2ib driver"),
        "other magic": ({"why": Why.CONN_RACE, "magic": 1}, "not by an o2ib driver"),
        "other version": ({"why": Why.CONN_RACE, "version": 0x13}, "rejected:"),
    }

    def run(case):
        reject, phrase = case
        traffic = node.send(peer.nid, "put", 1, count=3, depth=3)
        peer.call().reject(**reject)
        report = traffic.wait()
        assert (report.failed, report.errors) == (3, REFUSED)
        journal.expect("rejected", phrase)
        assert not peer.called
        forget(node)

    each_case(rejects, run)
    assert node.counters().peer_downs == len(rejects)

    # Falling back to version 1 happens once.
    traffic = node.send(peer.nid, "put", 1)
    for _ in range(2):
        peer.call().reject(Why.FATAL, version=V1)
    assert traffic.wait().errors == REFUSED


@test()
def bad_connack(bed):
    """A bad acceptance is disconnected, never used; a modest one is obeyed."""
    node, peer = face(bed, peer_credits=16)
    journal = Journal(node)
    answers = {
        "magic": ({"magic": 7}, "bad magic"),
        "unknown version": ({"version": 0x13}, "version 0x13"),
        "other version": ({"version": V1, "depth": 8}, "version 0x11, ours is 0x12"),
        "short": ({"nob": 52}, "short message"),
        "long": ({"nob": 197}, "claims 197"),
        "checksum": ({"cksum": 5}, "bad checksum"),
        "any source": ({"src": ALL_ONES}, "wildcard"),
        "type": ({"type": Type.CONNREQ}, "unexpected CONNREQ"),
        "deeper": ({"depth": 17}, "queue depth 17"),
        "no depth": ({"depth": 0}, "queue depth 0"),
        "more fragments": ({"max_frags": 258}, "258 fragments"),
        "no fragments": ({"max_frags": 0}, "0 fragments"),
        "size": ({"max_size": 8192}, "message size 8192"),
        "our NID": ({"dst": nid_of("10.0.0.77")}, "bad CONNACK"),
        "our stamp": ({"dst_stamp": 1}, "earlier incarnation"),
        "its NID": ({"src": nid_of("10.0.0.77")}, "reached 10.0.0.77@o2ib"),
    }

    def run(case):
        fields, phrase = case
        traffic = node.send(peer.nid, "put", 1)
        link = peer.call().accept(**fields)
        link.wait_closed()
        assert traffic.wait().errors == {(ECONNABORTED, Health.REMOTE_ERROR)}
        assert link.inbox == link.noops == []
        journal.expect("protocol_error", phrase)
        link.close()
        forget(node)

    each_case(answers, run)

    # The audit holds the driver to the lower depth. Bytes after a CONNACK mean nothing.
    traffic = node.send(peer.nid, "put", 3976, count=24, depth=16)
    link = peer.call().accept(depth=4, max_frags=16, max_size=512, payload=b"\xa5" * 140)
    for _ in range(24):
        link.serve()
    traffic.wait().check()


@test()
def late_answers(bed):
    """An accept or a reject that comes after the driver gave up changes nothing."""
    node, peer = face(bed, timeout=4)
    other = neighbour(bed, peer)
    journal = Journal(node)
    jobs = [node.send(each.nid, "put", 1) for each in (peer, other)]
    calls = [peer.call(), other.call()]
    for job in jobs:
        (outcome,) = job.wait().outcomes
        assert outcome.health == Health.LOCAL_DROPPED
        assert outcome.fastest >= 5
    wait_connections(node, 0)
    assert [each["cause"] for each in journal.take()] == ["handshake_timeout"] * 2

    # The peer's own connection manager may already know that it is too late.
    with suppress(OSError):
        calls[0].accept().wait_closed()
    with suppress(OSError):
        calls[1].reject(Why.CONN_STALE)
    peer.transport.idle(0.3)
    assert (journal.take(), node.connections(), other.called) == ([], [], False)

    node.tune(timeout=50)
    traffic = node.send(peer.nid, "put", 1)
    peer.call().accept().serve()
    traffic.wait().check()


def reject_until(peer, done, why):
    """Reject every request until `done()`, and return when each came."""
    times = []
    while not done():
        peer.transport.idle(0.05)
        if peer.called:
            call = peer.call()
            times.append(call.time)
            call.reject(why)
    return times


@test()
def endless_rejects(bed):
    """Attempts are paced, memory is flat, and a send waits its full time, no more."""
    node, peer = face(bed, timeout=8)
    first = node.send(peer.nid, "put", 8192, count=4, depth=4)
    start = time.monotonic()
    times = reject_until(peer, lambda: time.monotonic() > start + 6, Why.CONN_RACE)
    second = node.send(peer.nid, "put", 8192, count=4, depth=4)
    times += reject_until(peer, lambda: first.poll().done, Why.CONN_RACE)

    # 5 s for each resolution and 20 s to connect.
    (outcome,) = first.wait().outcomes
    assert (-outcome.status, outcome.health) == (ETIMEDOUT, Health.NETWORK_TIMEOUT)
    assert 30 <= outcome.fastest <= outcome.slowest < 33
    assert 16 <= len(times) <= 66
    assert node.resources()["queue_pairs"] <= 2

    # The later sends have now waited longer than the timeout, which starts on connecting.
    link = peer.call().accept()
    for _ in range(4):
        link.serve()
    assert second.wait().check().outcomes[0].fastest > 8

    # A sender that tries again at once after each failure does not drive the pace.
    forget(node)
    traffic = node.send(peer.nid, "put", 1, seconds=3, depth=4)
    times = reject_until(peer, lambda: traffic.poll().done, Why.FATAL)
    assert traffic.wait().errors == REFUSED
    assert 2 <= len(times) <= 14
    wait_connections(node, 0)
