# SPDX-License-Identifier: GPL-2.0
"""Transfers between the driver and the scripted peer, which checks every byte and rule."""

import json
from errno import EIO, EMSGSIZE, ENODATA, EPROTO

from bed import test, wait_for
from peer import (
    V1,
    V2,
    Descriptor,
    LnetType,
    Sink,
    Status,
    Type,
    each_case,
    face,
    own_queues_on_request,
    pattern,
    wait_connections,
)
from peer.wire import checksum
from standin import INLINE_LIMIT, MIB, Health, Shape

KEEP = Shape(keep=True)


def connect(bed, **parameters):
    """Return the driver, the peer, and a connection that both know to be open."""
    node, peer = face(bed, **parameters)
    link = peer.dial()
    assert link.put(1) == 1
    return node, peer, link


def served(node, peer, link, op, size, frags=1, limit=None, **options):
    """Have the driver send, and return its request and its report."""
    traffic = node.send(peer.nid, op, size, **options)
    return link.serve(frags=frags, limit=limit), traffic.wait()


@own_queues_on_request
def dialects(bed, use_srq):
    """Transfers work in each version, byte order and checksum form, whichever side dials."""
    node, peer = face(bed, use_srq=use_srq, direct_get=1)
    forms = {
        "big endian, signed": (V2, ">", "signed"),
        "big endian, unsigned, version 1": (V1, ">", "unsigned"),
        "little endian, signed, version 1": (V1, "<", "signed"),
        "little endian, unsigned": (V2, "<", "unsigned"),
    }

    def exchange(link):
        assert link.put(300) == 300
        assert link.put(9000) == 9000
        assert link.get(9000, frags=3) == 9000
        assert link.get(9000, Shape(unmatched=True)) == -ENODATA
        for op in ("put", "get"):
            request, report = served(node, peer, link, op, 9000, frags=3, portal=4)
            assert request.type in (Type.PUT_REQ, Type.GET_REQ)
            report.check()
        link.close()
        wait_connections(node, 0)

    def speak(form):
        version, order, cksum = form
        exchange(peer.dial(version=version, order=order, cksum=cksum))
        if version == V2:
            traffic = node.send(peer.nid, "put", 1)
            link = peer.call().accept(order=order, cksum=cksum)
            link.serve()
            traffic.wait().check()
            exchange(link)

    each_case(forms, speak)


@test()
def our_checksums(bed):
    """With cksum=1 every message is summed, its payload included; by default none is."""
    node, peer, link = connect(bed)
    assert link.handshake.cksum == served(node, peer, link, "put", 10)[0].cksum == 0
    link.close()
    wait_connections(node, 0)

    node.tune(cksum=1)
    link = peer.dial()
    assert link.put(1) == 1
    sizes = (0, 100, INLINE_LIMIT, 9000)
    layout = Shape(offset=4000)
    requests = [served(node, peer, link, "put", size, local=layout)[0] for size in sizes]
    # The peer has verified each sum that is not 0.
    assert all(request.cksum for request in requests)
    assert link.handshake.cksum == checksum(link.handshake.encode(), "unsigned")


@test()
def sizes(bed):
    """Each size is sent by the right path, and either path is taken from a peer at any size."""
    node, peer, link = connect(bed, direct_get=1)
    for size in (0, 1, INLINE_LIMIT, INLINE_LIMIT + 1, MIB):
        small = size <= INLINE_LIMIT
        for op, large in (("put", Type.PUT_REQ), ("get", Type.GET_REQ)):
            request, report = served(node, peer, link, op, size, portal=4, local=Shape(offset=7))
            assert request.type == (Type.IMMEDIATE if small else large)
            assert report.check().length == size
        assert link.put(size, Shape(offset=7)) == link.get_by_reply(size) == size
    assert link.put(1, rdma=True) == link.get(1) == 1

    # A sink with holes is still offered within the rules, however few fragments were agreed.
    narrow = peer.dial(max_frags=1)
    assert narrow.put(100_000, Shape(holes=True, fragment=700)) == 100_000

    link.send(Type.NOOP, payload=b"\xff" * 4048)
    link.post(link.small_put(5).encode() + b"trailing")
    link.audit.sent(link.small_put(5))
    assert link.put(1) == 1


@own_queues_on_request
def most_fragments(bed, use_srq):
    """A fragmented source fills a whole queue of 257-fragment sinks, in both flows at once."""
    node, peer, link = connect(bed, use_srq=use_srq)
    link.send(Type.NOOP)
    size, source = 70_000, Shape(offset=1, fragment=300, holes=True)
    traffic = node.send(peer.nid, "put", size, count=8, depth=8, ack=False, local=source)
    requests = [link.take(Type.PUT_REQ) for _ in range(8)]
    sinks = [Sink(peer.transport, size, 257) for _ in range(16)]
    get = link.header(LnetType.GET, source, sink_length=size)
    link.post(
        *(
            link.message(Type.PUT_ACK, cookie=request.cookie, dst_cookie=n, sink=sink.descriptor)
            for n, (request, sink) in enumerate(zip(requests, sinks[:8], strict=True))
        )
    )
    for n, sink in enumerate(sinks[8:]):
        link.send(Type.GET_REQ, lnet=get, cookie=n, sink=sink.descriptor)
    assert [link.take(Type.PUT_DONE, Type.GET_DONE).status for _ in sinks] == [size] * 16
    traffic.wait().check()
    seeds = [request.lnet.match_bits & 0xFF for request in requests] + [0] * 8
    for sink, seed in zip(sinks, seeds, strict=True):
        sink.check(pattern(size, seed))
    assert link.get(MIB, Shape(offset=1), frags=257) == MIB


@test()
def partial_transfers(bed):
    """Only the needed range moves, and the true length is reported."""
    node, peer, link = connect(bed)
    for limit in (0, 1, 5000):
        assert link.get(MIB, Shape(limit=limit), frags=257) == limit
        assert link.get(20_000, Shape(limit=limit, huge=True)) == limit
        assert link.put(20_000, Shape(limit=limit, huge=True)) == limit
    assert link.put(100, Shape(limit=10)) == 10

    link.ask_put(9000, Shape(unmatched=True))
    assert link.take(Type.PUT_NAK).status == 0

    _, report = served(node, peer, link, "put", 20_000, limit=5000, remote=Shape(limit=5000))
    assert report.check().length == 5000

    traffic = node.send(peer.nid, "put", 9000, ack=False)
    link.send(Type.PUT_NAK, cookie=link.take(Type.PUT_REQ).cookie, status=0)
    traffic.wait().check()

    # A sink longer than the payload gets nothing, and the connection lives.
    traffic = node.send(peer.nid, "put", 9000, ack=False)
    sink = Sink(peer.transport, 9001)
    link.offer(link.take(Type.PUT_REQ), sink.descriptor)
    assert link.take(Type.PUT_DONE).status in (-EPROTO, -EMSGSIZE)
    sink.check(b"")
    assert traffic.wait().failed == 1
    assert link.put(1) == 1


@test()
def short_get_from_a_stranger(bed):
    """The C driver reports a short direct reply without writing it, so none is believed."""
    node, peer, link = connect(bed)
    short = {"limit": 5000, "remote": Shape(limit=5000)}
    request, report = served(node, peer, link, "get", 20_000, portal=4, **short)
    assert (request.type, report.check().length) == (Type.IMMEDIATE, 5000)

    def direct_reply_fails(portal):
        traffic = node.send(peer.nid, "get", 20_000, portal=portal)
        link.send(Type.GET_DONE, cookie=link.take(Type.GET_REQ).cookie, status=5000)
        assert traffic.wait().errors == {(EIO, Health.OK)}

    ost_bulk = 8
    direct_reply_fails(ost_bulk)
    node.tune(direct_get=0)
    request, report = served(node, peer, link, "get", 20_000, portal=ost_bulk, **short)
    assert (request.type, report.check().length) == (Type.IMMEDIATE, 5000)

    node.tune(direct_get=1)
    request, report = served(node, peer, link, "get", 20_000, portal=0, **short)
    assert (request.type, report.check().length) == (Type.IMMEDIATE, 5000)
    direct_reply_fails(4)
    assert link.put(1) == 1


@own_queues_on_request
def dead_keys(bed, use_srq):
    """However a transfer ended, a write with its key is refused and changes no page."""
    node, peer = face(bed, use_srq=use_srq, direct_get=1)

    def put_sink(link, shape=KEEP):
        link.ask_put(9000, shape)
        return link.take(Type.PUT_ACK)

    def finished_put(link, shape=KEEP):
        link.finish_put(ack := put_sink(link, shape))
        return ack.sink

    def failed_put(link):
        ack = put_sink(link)
        link.send(Type.PUT_DONE, cookie=ack.dst_cookie, status=-EIO)
        return ack.sink

    def finished_get(link):
        request, report = served(node, peer, link, "get", 9000, portal=4, local=KEEP)
        report.check()
        return request.sink

    def disconnected(link):
        sink = put_sink(link).sink
        link.close()
        return sink

    def timed_out(link):
        node.tune(timeout=2)
        sink = put_sink(link).sink
        link.wait_closed()
        node.tune(timeout=50)
        return sink

    def reused(link):
        sink = finished_put(link)
        wait_for(lambda: node.kept()[0], "the pages to be released")
        assert put_sink(link, Shape()).sink.key != sink.key
        return sink

    def write_late(ending):
        link = peer.dial()
        assert link.put(1) == 1
        sink = ending(link)
        wait_for(lambda: node.kept()[0], "the pages to be released")
        # A key is good on any connection of the adapter, so closing one is not enough.
        writer = peer.dial() if link.closed else link
        writer.write(sink, seed=1)
        assert writer.flush() == Status.REMOTE_ACCESS_ERROR
        assert node.kept(free=True) == (1, 0)
        writer.close()
        wait_connections(node, 0)

    endings = {
        "PUT": finished_put,
        "PUT with holes": lambda link: finished_put(link, Shape(keep=True, holes=True)),
        "failed PUT": failed_put,
        "GET": finished_get,
        "disconnected": disconnected,
        "timed out": timed_out,
        "region in use again": reused,
    }
    each_case(endings, write_late)


@test()
def only_sinks_are_exposed(bed):
    """A live key covers its sink and no more, and a source has no key at all."""
    node, peer, link = connect(bed)

    def rdma(kind):
        return json.loads(node.guest.sh(f"rdma -j -d resource show {kind}"))

    traffic = node.send(peer.nid, "put", 70_001)
    request = link.take(Type.PUT_REQ)
    assert link.get(60_001) == 60_001
    link.ask_put(5001, Shape(offset=100, keep=True))
    sink = link.take(Type.PUT_ACK).sink
    assert {region["mrlen"] for region in rdma("mr")} - {0} == {5001}
    assert not any("unsafe_global_rkey" in domain for domain in rdma("pd"))
    link.answer(request)
    traffic.wait().check()

    ((start, length),) = sink.frags
    for address in (start - 1, start + length):
        writer = peer.dial()
        writer.write(Descriptor(sink.key, ((address, 1),)))
        assert writer.flush() == Status.REMOTE_ACCESS_ERROR
