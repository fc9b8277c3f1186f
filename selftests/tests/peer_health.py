# SPDX-License-Identifier: GPL-2.0
"""What LNet is told of each failure: the error, the side to blame, and whether the peer is down."""

from errno import ECONNABORTED, EHOSTUNREACH, EIO, ENODATA, ENOMEM, EPROTO

from bed import test, wait_for
from peer import (
    Descriptor,
    Journal,
    Type,
    each_case,
    face,
    own_queues_on_request,
    wait_connections,
)
from standin import Health

SIZE = 9000
TIMEOUT = 2


def starve(node, peer, link):
    """Use up the driver's credits."""
    link.hoard = True
    node.put(peer.nid, 1, count=link.audit.credits, ack=False).check()


@test()
def refusals_and_closes(bed):
    """Neither a refusal nor a close lowers this node's health."""
    node, peer = face(bed, direct_get=1)
    link = peer.dial()
    assert link.put(1) == 1

    def declined(case):
        op, kind, status, errno = case
        traffic = node.send(peer.nid, op, SIZE, portal=4)
        link.send(kind, cookie=link.take(Type.PUT_REQ, Type.GET_REQ).cookie, status=status)
        assert traffic.wait().errors == {(errno, Health.REMOTE_ERROR)}

    answers = {
        "PUT_NAK": ("put", Type.PUT_NAK, -ENOMEM, ENOMEM),
        "GET_DONE": ("get", Type.GET_DONE, -ENODATA, ENODATA),
        "no errno at all": ("get", Type.GET_DONE, -(1 << 31), EPROTO),
    }
    each_case(answers, declined)

    node.events()
    link.ask_put(SIZE)
    link.send(Type.PUT_DONE, cookie=link.take(Type.PUT_ACK).dst_cookie, status=-EIO)
    (event,) = wait_for(node.events, "the PUT to fail")
    assert (event.kind, event.status, event.health) == ("put_in", -EIO, Health.REMOTE_ERROR)

    # A clean disconnect, with one message awaiting its answer and one a credit.
    asked = node.send(peer.nid, "put", SIZE)
    link.take(Type.PUT_REQ)
    starve(node, peer, link)
    queued = node.send(peer.nid, "put", 1)
    link.close()
    assert asked.wait().errors == {(ECONNABORTED, Health.REMOTE_DROPPED)}
    assert queued.wait().errors == {(ECONNABORTED, Health.REMOTE_DROPPED)}
    wait_connections(node, 0)
    assert node.counters().peer_downs == 0

    # A write that the peer's adapter refuses.
    traffic = node.send(peer.nid, "put", SIZE)
    link = peer.call().accept()
    link.offer(link.take(Type.PUT_REQ), Descriptor(0, ((4096, SIZE),)))
    assert traffic.wait().errors == {(EIO, Health.REMOTE_DROPPED)}
    wait_for(lambda: node.counters().peer_downs == 1, "the peer to be reported down")

    # The peer is deleted while a message waits for its connection.
    traffic = node.send(peer.nid, "put", 1)
    peer.call()
    node.del_peer(peer.nid)
    assert traffic.wait().errors == {(EIO, Health.OK)}

    peer.stop_listening()
    assert node.put(peer.nid, 1).errors == {(EHOSTUNREACH, Health.REMOTE_DROPPED)}
    assert node.counters().local_faults == 0


@own_queues_on_request
def silence(bed, use_srq):
    """Each wait ends within a second of its deadline, blames the peer, and lets a PUT be resent."""
    node, peer = face(bed, use_srq=use_srq, direct_get=1)
    journal = Journal(node)

    def connected():
        link = peer.dial()
        assert link.put(1) == 1
        return link

    def deaf():
        """With no receive buffer at the peer, a send never completes."""
        link = peer.dial(receives=0)
        wait_for(node.connections, "the connection")
        return link

    def starved():
        starve(node, peer, link := connected())
        return link

    def expires(case):
        prepare, op, size, health, cause = case
        link = prepare()
        downs = node.counters().peer_downs
        node.tune(timeout=TIMEOUT)
        (outcome,) = node.run(peer.nid, op, size, portal=4).outcomes
        node.tune(timeout=50)
        assert (-outcome.status, outcome.health) == (
            EIO if prepare is deaf else ECONNABORTED,
            health,
        )
        assert TIMEOUT <= outcome.fastest < TIMEOUT + 1
        link.wait_closed()
        journal.expect(cause, "Timed out tx")
        wait_for(lambda: node.counters().peer_downs == downs + 1, "the peer to be reported down")

    waits = {
        "PUT_REQ": (connected, "put", SIZE, Health.REMOTE_DROPPED, "answer_timeout"),
        "GET_REQ": (connected, "get", SIZE, Health.REMOTE_TIMEOUT, "answer_timeout"),
        "credits": (starved, "put", 1, Health.REMOTE_DROPPED, "credit_timeout"),
        "completion": (deaf, "put", 1, Health.REMOTE_DROPPED, "send_timeout"),
    }
    each_case(waits, expires)
    assert node.counters().local_faults == 0
