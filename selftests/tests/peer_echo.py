# SPDX-License-Identifier: GPL-2.0
"""Echoes and goodbyes, as a scripted peer sees them."""

import time

from bed import test, wait_for
from peer import Feature, Journal, Type, each_case, face, listing, wait_connections
from peer.wire import CAUSES

from ._peer import dialled

SIGNALS = Feature.ECHO | Feature.GOODBYE


@test()
def answers(bed):
    """An echo is answered without LNet or a credit, with how long LNet has held requests."""
    node, peer = face(bed)
    link = dialled(peer, features=SIGNALS, order=">")
    node.policy("hold")
    for _ in range(link.credits):
        link.post(link.small_put())
    node.wait_parked(7)
    time.sleep(0.5)
    for stamp in 1, 2**64 - 1, 0:
        link.send(Type.ECHO_REQ, cookie=stamp)
        reply = link.signal(Type.ECHO_REP)
        assert reply.cookie == stamp
        assert stamp != 1 or reply.status > 300_000

    # An answer stands for all requests before it, so a flood needs no more buffers.
    link.post(*(link.message(Type.ECHO_REQ, cookie=stamp) for stamp in range(10, 18)))
    while link.signal(Type.ECHO_REP).cookie != 17:
        pass
    node.policy("accept")
    node.release()
    assert link.put(1) == 1
    assert not listing(node, "history")


@test()
def silence(bed):
    """With work outstanding, a peer that answers echoes is kept, and one that stops is closed."""
    node, peer = face(bed, echo_timeout=1)
    journal = Journal(node)
    link = dialled(peer, features=SIGNALS)
    traffic = node.send(peer.nid, "put", 9000)
    link.take(Type.PUT_REQ)
    peer.transport.idle(4)
    assert not link.closed
    assert 0 < listing(node, "peers")[0]["rtt_seconds"] < 1

    link.echoes = False
    link.signals.clear()
    link.send(Type.ECHO_REP, cookie=link.signal(Type.ECHO_REQ).cookie, late=7)
    wait_for(lambda: listing(node, "peers")[0]["its_late_sends"] == 7, "the count", interval=0)
    assert CAUSES[link.signal(Type.GOODBYE).status] == "peer_frozen"
    entry = journal.expect("peer_frozen", "answered no echo for 0.")
    assert "console" in entry["remedy"]
    assert traffic.wait().failed == 1


@test()
def exemptions(bed):
    """Nobody is asked on an idle connection, and echo_timeout=0 closes none."""
    node, peer = face(bed, echo_timeout=1)
    link = dialled(peer, features=SIGNALS)
    peer.transport.idle(1)
    link.signals.clear()
    link.echoes = False
    peer.transport.idle(2)
    assert (link.closed, link.signals) == (False, [])

    node.tune(echo_timeout=0)
    traffic = node.send(peer.nid, "put", 9000)
    request = link.take(Type.PUT_REQ)
    peer.transport.idle(3)
    link.answer(request)
    traffic.wait().check()


@test()
def goodbyes(bed):
    """Each side gives its cause, and a peer's number is never more than a word of ours."""
    node, peer = face(bed)
    journal = Journal(node)

    def told(case):
        code, word = case
        link = dialled(peer, features=SIGNALS)
        link.send(Type.GOODBYE, status=code, payload=b"\x1b[2J: {")
        link.wait_closed()
        entry = journal.expect("peer_closed", f"giving the cause {word}")
        assert entry["peer_cause"] == word
        link.close()

    cases = {word: (code, word) for code, word in enumerate(CAUSES)}
    each_case(cases | {"next": (len(CAUSES), "unknown"), "last": (2**32 - 1, "unknown")}, told)

    def tells(case):
        close, word = case
        wait_connections(node, 0)
        link = dialled(peer, features=SIGNALS)
        close(link)
        assert CAUSES[link.signal(Type.GOODBYE).status] == word
        wait_for(journal.take, "the close")
        link.close()

    closes = {
        "on request": (lambda _: node.disconnect(), "requested"),
        "for an error": (lambda link: link.send(Type.NOOP, cksum=1), "protocol_error"),
        "at shutdown": (lambda _: node.down(), "shutdown"),
    }
    each_case(closes, tells)
