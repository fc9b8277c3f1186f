# SPDX-License-Identifier: GPL-2.0
"""Flow control. The scripted peer also audits the credits of every message in every test."""

import time

from bed import test, wait_for
from peer import RECEIVE_MODES, V1, Type, face, listing, neighbour, own_queues_on_request

QUIET = 0.3


def settle(link, count):
    """Require that `count` messages arrive, and no more."""
    link.transport.until(lambda: len(link.inbox) >= count, f"{count} messages")
    link.transport.idle(QUIET)
    assert len(link.inbox) == count


def consumed(node, link, count):
    """Send small PUTs that have no answer, and return the credits in the NOOPs that they cause."""
    goal, seen = node.counters().puts + count, len(link.noops)
    link.post(*[link.small_put()] * count)
    wait_for(lambda: node.counters().puts == goal, "the PUTs")
    link.transport.idle(QUIET)
    return [noop.credits for noop in link.noops[seen:]]


@own_queues_on_request
def noops(bed, use_srq):
    """Credits return at the high-water mark; a NOOP is free and is never answered."""
    node, peer = face(bed, use_srq=use_srq, peer_credits=16, peer_credits_hiw=12)
    link = peer.dial(depth=16)
    assert consumed(node, link, 11) == []
    assert consumed(node, link, 1) == [12]

    # The mark scales with a lower depth.
    shallow = peer.dial(depth=4)
    assert consumed(node, shallow, 2) == []
    assert consumed(node, shallow, 1) == [3]

    for _ in range(20):
        link.post(*[link.message(Type.NOOP)] * 2)
        assert link.flush() == 0
    assert consumed(node, link, 3) == []

    # Any message carries what is owed.
    link.ask_put(9000)
    assert link.take(Type.PUT_ACK).credits == 3


@test()
def keepalive(bed):
    """An idle connection gets a NOOP each period, and outlives a peer that says nothing."""
    _, peer = face(bed, keepalive=1, timeout=3)
    link = peer.dial()
    start = time.monotonic()
    peer.transport.until(lambda: len(link.noops) >= 4, "keepalives")
    assert time.monotonic() - start > 3.5
    assert link.put(1) == 1


@own_queues_on_request
def peer_stops_consuming(bed, use_srq):
    """Sends wait for credits in order; answers, NOOPs and other peers do not."""
    node, peer = face(bed, use_srq=use_srq)
    other = neighbour(bed, peer)
    link = peer.dial()
    link.hoard = True
    assert consumed(node, link, 1) == []
    node.put(peer.nid, 10, count=8, depth=8, ack=False).check()
    # One at a time, since the lanes of a single job race each other.
    jobs = []
    for size in (1, 2, 3, 4):
        jobs.append(node.send(peer.nid, "put", size, ack=False))
        wait_for(lambda: listing(node, "connections")[0]["sends_queued"] == len(jobs), "queueing")
    settle(link, 8)

    assert link.get(9000) == 9000
    link.ask_put(9000)
    link.finish_put(link.take(Type.PUT_ACK))
    wait_for(lambda: node.counters().puts == 2, "the bulk PUT")
    assert sum(consumed(node, link, 4)) >= 4
    assert other.dial().put(9000) == 9000

    link.send(Type.NOOP, credits=1)
    settle(link, 9)
    link.send(Type.NOOP, credits=8)
    for job in jobs:
        job.wait().check()
    settle(link, 12)
    assert [len(message.payload) for message in link.inbox[8:]] == [1, 2, 3, 4]


@test()
def reserved_credits(bed):
    """No more requests are outstanding than there are buffers for their answers."""
    node, peer = face(bed, direct_get=1, peer_credits=16)
    link = peer.dial()
    assert link.put(1) == 1
    link.send(Type.NOOP)
    gets = node.send(peer.nid, "get", 9000, count=10, depth=10, portal=4)
    settle(link, 8)
    link.send(Type.NOOP, credits=8)
    settle(link, 8)

    # A message that needs no answer overtakes.
    node.put(peer.nid, 1, ack=False).check()
    link.take(Type.IMMEDIATE)
    for _ in range(10):
        link.serve()
    gets.wait().check()


@test(cases=RECEIVE_MODES)
def lnet_stops_consuming(bed, use_srq):
    """A message that LNet holds keeps its credit, which pushes back on that peer alone."""
    node, peer = face(bed, use_srq=use_srq)
    other = neighbour(bed, peer)
    node.policy("hold", peer=peer.nid)
    link = peer.dial()
    link.post(*(link.small_put(3976, hdr_data=number) for number in range(8)))
    node.wait_parked(8)
    busy = other.dial()
    assert [busy.put(3000) for _ in range(12)] == [3000] * 12
    assert (link.credits, link.noops) == (0, [])

    node.policy("accept")
    assert node.release() == 8
    peer.transport.until(lambda: link.credits > 4, "credits")
    arrived = [each for each in node.events() if each.peer == peer.nid]
    assert [(each.data, each.intact) for each in arrived] == [(n, True) for n in range(8)]


@own_queues_on_request
def version_1(bed, use_srq):
    """A NOOP costs a credit, the mark is 7, and the last credit goes only to return some."""
    node, peer = face(bed, use_srq=use_srq, peer_credits=32)
    link = peer.dial(version=V1)
    link.hoard = True
    assert consumed(node, link, 6) == []
    assert consumed(node, link, 1) == [7]

    # Seven credits are left, of which messages may spend six.
    traffic = node.send(peer.nid, "put", 10, count=9, depth=9, ack=False)
    settle(link, 6)
    assert [each["credits_held"] for each in listing(node, "connections")] == [1]
    assert consumed(node, link, 7) == [7]
    assert link.audit.credits == 0

    # Our NOOP costs a credit too, which comes back with the first message.
    link.send(Type.NOOP, credits=8)
    traffic.wait().check()
    settle(link, 9)
    assert link.credits == 8

    link.hoard = False
    link.inbox.clear()
    assert [link.put(9000) for _ in range(10)] == [9000] * 10
