# SPDX-License-Identifier: GPL-2.0
"""The feature trailer: who sends one and when, and what each feature changes."""

from errno import EIO, EOPNOTSUPP

from bed import Skip, wait_for
from peer import V1, Feature, Status, Type, Why, each_case, face, pattern
from peer.wire import READS_TRAILERS, TRAILER_TAG
from released import on_both_builds
from standin import Health, Shape

from ._peer import accepted, dialled, hang_up

BOTH = Feature.SHORT_GET | Feature.REMOTE_INVALIDATE
UNKNOWN = 1 << 31
SIZE, SHORT = 20_000, 5000
OST_BULK = 8


def trusts_short_gets(node, peer, link):
    """Say whether the driver asks directly, and require that it treats a short reply to match."""
    traffic = node.send(peer.nid, "get", SIZE, portal=4, remote=Shape(limit=SHORT))
    direct = link.serve(limit=SHORT).type == Type.GET_REQ
    assert traffic.wait().check().length == SHORT

    traffic = node.send(peer.nid, "get", SIZE, portal=OST_BULK, remote=Shape(limit=SHORT))
    assert link.serve(limit=SHORT).type == Type.GET_REQ
    assert traffic.wait().errors == (set() if direct else {(EIO, Health.OK)})
    return direct


@on_both_builds
def acceptor_announces(bed, build):
    """The CONNACK has a trailer if the CONNREQ's credit field is exactly 0x80, and only then."""
    node, peer = face(bed, build(bed))
    for field in 0, 1, READS_TRAILERS | 2, READS_TRAILERS:
        link = dialled(peer, credits=field)
        if field == READS_TRAILERS:
            assert link.handshake.features & BOTH == BOTH
        else:
            assert (link.handshake.nob, link.handshake.features) == (56, None)
        assert not link.noops
        hang_up(node, link)


@on_both_builds
def dialler_announces(bed, build):
    """A version 2 CONNREQ asks for a trailer, and only a trailer gets one back, first of all."""
    node, peer = face(bed, build(bed), cksum=1)
    link = accepted(node, peer)
    assert (link.handshake.nob, link.handshake.credits) == (56, READS_TRAILERS)
    assert not link.noops
    hang_up(node, link)

    # The audit requires that it is the first message.
    link = accepted(node, peer, features=Feature.SHORT_GET)
    (greeting,) = link.noops
    assert greeting.features & BOTH == BOTH
    assert greeting.cksum
    hang_up(node, link)

    traffic = node.send(peer.nid, "put", 1)
    peer.call().reject(Why.FATAL, version=V1)
    link = peer.call().accept()
    assert (link.handshake.version, link.handshake.credits) == (V1, 0)
    link.serve()
    traffic.wait().check()


@on_both_builds
def short_get(bed, build):
    """Only a whole, tagged trailer with SHORT_GET earns direct GETs and trust in short replies."""
    node, peer = face(bed, build(bed))
    bit = Feature.SHORT_GET.to_bytes(4, "little")
    trailers = {
        "announced": ({"features": Feature.SHORT_GET}, True),
        "big endian": ({"features": Feature.SHORT_GET, "order": ">"}, True),
        "an unknown bit too": ({"features": Feature.SHORT_GET | UNKNOWN}, True),
        "bytes after it": ({"features": Feature.SHORT_GET, "payload": b"\xa5" * 20}, True),
        "an unknown bit only": ({"features": UNKNOWN}, False),
        "another tag": ({"payload": b"o2ib-rs?" + bit}, False),
        "cut short": ({"payload": TRAILER_TAG + bit[:3]}, False),
    }

    def announce(case):
        fields, trusted = case
        link = accepted(node, peer, **fields)
        assert trusts_short_gets(node, peer, link) == trusted
        hang_up(node, link)

        link = peer.dial(credits=READS_TRAILERS)
        link.send(Type.NOOP, **fields)
        assert link.put(1) == 1
        assert trusts_short_gets(node, peer, link) == trusted
        hang_up(node, link)

    each_case(trailers, announce)

    # A dialler that did not ask for trailers is not believed to send one.
    link = peer.dial()
    link.send(Type.NOOP, features=BOTH)
    assert link.put(1) == 1
    assert not trusts_short_gets(node, peer, link)


@on_both_builds
def driver_invalidates(bed, build):
    """PUT_DONE and GET_DONE invalidate their sink's key if the peer allows it, and only then."""
    node, peer = face(bed, build(bed))

    def sink_on(link):
        try:
            return link.sink(SIZE)
        except OSError as error:
            if error.errno == EOPNOTSUPP:
                raise Skip("this soft-RoCE has no memory windows for the peer's sinks") from None
            raise

    def transfer(link, allowed):
        sink = sink_on(link)
        link.ask_get(sink.descriptor)
        assert link.take(Type.GET_DONE).invalidates == (sink.descriptor.key if allowed else None)
        sink.check(pattern(SIZE))

        sink = sink_on(link)
        traffic = node.send(peer.nid, "put", SIZE, ack=False)
        request = link.take(Type.PUT_REQ)
        link.offer(request, sink.descriptor)
        assert link.take(Type.PUT_DONE).invalidates == (sink.descriptor.key if allowed else None)
        sink.check(pattern(SIZE, request.lnet.match_bits & 0xFF))
        traffic.wait().check()
        hang_up(node, link)

    for features, allowed in (Feature.SHORT_GET, False), (Feature.REMOTE_INVALIDATE, True):
        transfer(dialled(peer, features=features), allowed)
        transfer(accepted(node, peer, features=features), allowed)


@on_both_builds
def peer_invalidates(bed, build):
    """A sink's key is dead when its pages return, whichever key the peer's DONE invalidated."""
    node, peer = face(bed, build(bed))

    def finish(link, ack, key):
        link.write(ack.sink)
        link.send(Type.PUT_DONE, cookie=ack.dst_cookie, status=SIZE, invalidates=key)

    def put_sink(link, shape):
        link.ask_put(SIZE, shape)
        return link.take(Type.PUT_ACK)

    def own_key(link):
        ack = put_sink(link, Shape(keep=True))
        finish(link, ack, ack.sink.key)
        return ack.sink

    def another_key(link):
        ack, other = put_sink(link, Shape(keep=True)), put_sink(link, Shape())
        finish(link, ack, other.sink.key)
        return ack.sink

    def get(link):
        traffic = node.send(peer.nid, "get", SIZE, local=Shape(keep=True))
        request = link.take(Type.GET_REQ)
        link.write(request.sink, seed=request.lnet.match_bits & 0xFF)
        link.send(Type.GET_DONE, cookie=request.cookie, status=SIZE, invalidates=request.sink.key)
        traffic.wait().check()
        return request.sink

    def write_late(ending):
        link = dialled(peer, features=BOTH)
        sink = ending(link)
        wait_for(lambda: node.kept()[0], "the pages to be released")
        assert link.put(SIZE) == SIZE
        link.write(sink, seed=1)
        assert link.flush() == Status.REMOTE_ACCESS_ERROR
        assert node.kept(free=True) == (1, 0)
        hang_up(node, link)

    each_case({"PUT": own_key, "GET": get, "another sink's key": another_key}, write_late)
