# SPDX-License-Identifier: GPL-2.0
"""Values, eager messages, pulled PUTs and numbers, and each way to break their rules."""

from dataclasses import replace
from errno import EIO, EOPNOTSUPP

from bed import Skip, test, wait_for
from peer import (
    Descriptor,
    Feature,
    LnetType,
    Status,
    Type,
    Value,
    each_case,
    face,
    listing,
    own_queues_on_request,
    pattern,
)
from peer.wire import LARGEST, MAX_EAGER, NUMBERED, PAYLOAD_AT, READS_TRAILERS
from standin import EAGER_LIMIT, INLINE_LIMIT, MIB, Health, Shape

from ._peer import SIZE, Trial, accepted, dialled, hang_up

EAGER = Feature.VALUES | Feature.EAGER
# Without remote invalidation, which needs memory windows of the peer.
EVERYTHING = Feature.ALL & ~Feature.REMOTE_INVALIDATE
SOURCE = Descriptor(1, ((4096, SIZE),))


def both_sides(node, peer, **fields):
    """Yield a connection that the peer has dialled, and then one that it has accepted."""
    for connect in (lambda: dialled(peer, **fields)), (lambda: accepted(node, peer, **fields)):
        link = connect()
        yield link
        hang_up(node, link)


def carrier(node, peer, link, size):
    """Return the type of the message in which the driver sends a PUT."""
    traffic = node.send(peer.nid, "put", size)
    kind = link.serve().type
    traffic.wait().check()
    return kind


@test()
def off_switch(bed):
    """With features=0 the handshake and all that follows are the C driver's, byte for byte."""
    node, peer = face(bed, features=0)
    link = dialled(peer, features=EVERYTHING)
    assert (link.handshake.nob, link.handshake.features) == (56, None)
    assert carrier(node, peer, link, 8192) == Type.PUT_REQ
    assert not link.noops + link.signals
    hang_up(node, link)
    link = accepted(node, peer)
    assert (link.handshake.nob, link.handshake.credits) == (56, 0)

    # The parameter is live, and leaves open connections alone.
    node.tune(features=int(EAGER))
    assert carrier(node, peer, link, 8192) == Type.PUT_REQ
    hang_up(node, link)
    link = dialled(peer, features=EVERYTHING)
    assert link.handshake.features == EAGER
    assert carrier(node, peer, link, 8192) == Type.IMMEDIATE


@own_queues_on_request
def values(bed, use_srq):
    """Each direction's size is the least of both offers; unknown values and later trailers pass."""
    node, peer = face(bed, use_srq=use_srq, timeout=77, peer_credits=8)
    offers = {
        "the largest": (LARGEST, MAX_EAGER, MAX_EAGER),
        "one way": (((Value.MAX_RECEIVE, 10_000),), 4096, 10_000),
        "the other way": (((Value.MAX_SEND, 10_000),), 10_000, 4096),
        "beyond ours": (((1, 1 << 30), (2, 1 << 30)), MAX_EAGER, MAX_EAGER),
        "below the least": (((1, 1), (2, 100)), 4096, 4096),
        "unknown types": (((200, b""), *LARGEST, (99, b"x" * 40)), MAX_EAGER, MAX_EAGER),
        "none": ((), 4096, 4096),
    }

    def offer(case):
        offered, inbound, outbound = case
        for link in both_sides(node, peer, features=EAGER, values=offered, order=">"):
            stated = dict(link.audit.theirs.values)
            assert [stated[each] for each in Value] == [MAX_EAGER, MAX_EAGER, 4096, 77, 8]
            link.send(Type.NOOP, features=Feature.ALL, values=LARGEST)
            assert link.put(inbound - PAYLOAD_AT) == inbound - PAYLOAD_AT
            (shown,) = listing(node, "connections")
            assert (shown["max_inbound"], shown["max_outbound"]) == (inbound, outbound)
            assert shown["features"] == "values, eager"
            assert carrier(node, peer, link, outbound - PAYLOAD_AT) == Type.IMMEDIATE
            assert carrier(node, peer, link, outbound - PAYLOAD_AT + 1) == Type.PUT_REQ

    each_case(offers, offer)


@own_queues_on_request
def eager(bed, use_srq):
    """A message of any size up to the limit crosses once, whole or truncated, summed or not."""
    node, peer = face(bed, use_srq=use_srq)
    for link in both_sides(node, peer, features=EVERYTHING, cksum="unsigned"):
        before = node.counters().rdma_requests
        for size in INLINE_LIMIT + 1, 8072, 8073, 16384, 32768, EAGER_LIMIT:
            assert link.put(size, Shape(offset=9, fragment=1000, holes=True)) == size
            assert link.put(size, Shape(limit=size - 5)) == size - 5
            assert link.get_by_reply(size) == size
            assert carrier(node, peer, link, size) == Type.IMMEDIATE
        assert node.counters().rdma_requests == before
        node.tune(cksum=1)


@own_queues_on_request
def pull(bed, use_srq):
    """Each side reads the other's source, all of it or less, and only until PULL_DONE."""
    node, peer = face(bed, use_srq=use_srq, features=int(Feature.ALL))
    for link in both_sides(node, peer, features=EVERYTHING):
        for size, frags in (1, 1), (50_000, 1), (50_000, 40), (MIB, 256):
            assert link.put_pulled(size, Shape(offset=3), frags) == size
        assert link.put_pulled(50_000, Shape(fragment=1000, holes=True, limit=7777), 3) == 7777
        link.ask_pull(SOURCE, Shape(unmatched=True))
        assert link.take(Type.PULL_DONE).status == 0

        assert carrier(node, peer, link, MIB) == Type.PULL_REQ
        traffic = node.send(peer.nid, "put", 50_000, ack=False)
        link.send(Type.PULL_DONE, cookie=link.take(Type.PULL_REQ).cookie, status=-EIO)
        assert traffic.wait().errors == {(EIO, Health.REMOTE_ERROR)}

    def write_early(link, request):
        link.write(request.sink, seed=1)

    def read_late(link, request):
        link.answer(request)
        wait_for(lambda: not node.resources()["transfers"], "the source to be released")
        link.read(request.sink, 100)

    def trespass(how):
        link = dialled(peer, features=EVERYTHING)
        traffic = node.send(peer.nid, "put", 50_000, ack=False)
        how(link, link.take(Type.PULL_REQ))
        assert link.flush() == Status.REMOTE_ACCESS_ERROR
        hang_up(node, link)
        assert traffic.wait().failed == (how is write_early)

    each_case({"a write to a source": write_early, "a read after the end": read_late}, trespass)


@test()
def pull_invalidates(bed):
    """The driver's PULL_DONE invalidates the source's key, if the peer allows it."""
    _, peer = face(bed, features=int(Feature.ALL))
    link = dialled(peer, features=Feature.ALL)
    try:
        source = link.sink(SIZE, data=pattern(SIZE))
    except OSError as error:
        if error.errno == EOPNOTSUPP:
            raise Skip("this soft-RoCE has no memory windows for the peer's sources") from None
        raise
    link.ask_pull(source.descriptor)
    assert link.take(Type.PULL_DONE).invalidates == source.descriptor.key


@test()
def numbers(bed):
    """Every message after the greeting has the next number, which debugfs shows."""
    node, peer = face(bed)
    for link in both_sides(node, peer, features=Feature.SEQUENCE):
        for _ in range(20):
            assert link.put(SIZE) == SIZE
        traffic = node.send(peer.nid, "put", 1)
        # The audit has checked its value, and that of all before it.
        assert link.serve().number is not None
        traffic.wait().check()
        wait_for(
            lambda x=link: listing(node, "connections")[0]["sequence_received"] == x.number,
            "the count of messages",
        )


def one(kind, **fields):
    return lambda link: link.message(kind, **fields)


def numbered(step):
    def make(link):
        link.send(Type.NOOP)
        return link.message(Type.NOOP, number=link.number + step)

    return make


def pull_req(lnet_type=LnetType.PUT, length=SIZE, source=SOURCE):
    def make(link):
        return link.message(Type.PULL_REQ, lnet=link.header(lnet_type, length=length), sink=source)

    return make


def spilled_noop(link):
    return link.message(Type.NOOP, payload=bytes(5000))


def lying_put(link):
    put = link.small_put(20_000)
    return replace(put, lnet=replace(put.lnet, length=20_001))


def bad_sum(link):
    return replace(link.small_put(20_000), cksum="unsigned").encode()[:-1] + b"\xff"


def numbered_connack(link):
    return link.message(Type.CONNACK, number=link.number)


NOT_AGREED = {
    "a number": (one(Type.NOOP, number=1), "use of sequence"),
    "PULL_REQ": (pull_req(), "use of pull"),
    "PULL_DONE": (one(Type.PULL_DONE), "use of pull"),
    "ECHO_REQ": (one(Type.ECHO_REQ), "use of echo"),
    "ECHO_REP": (one(Type.ECHO_REP), "use of echo"),
    "GOODBYE": (one(Type.GOODBYE), "use of goodbye"),
    "a large message": (lambda link: link.small_put(INLINE_LIMIT + 1), "4097 bytes, where 4096"),
}
BROKEN = {
    "a gap": (numbered(1), "number 3 came, but 2 was next"),
    "a repeat": (numbered(-1), "number 1 came, but 2 was next"),
    "no number": (one(Type.NOOP, number=None), "without its number"),
    "a numbered CONNACK": (numbered_connack, f"version {NUMBERED:#x}"),
    "a long NOOP": (spilled_noop, "claims 5048 bytes"),
    "less payload than the header says": (lying_put, "wrong type or length"),
    "a bad sum in the last page": (bad_sum, "bad checksum"),
    "a pulled GET": (pull_req(LnetType.GET), "wrong type or length"),
    "a source of another length": (pull_req(length=SIZE + 1), "wrong type or length"),
    "no source": (pull_req(source=Descriptor()), "0 fragments"),
    "a source that wraps": (pull_req(source=Descriptor(1, ((2**64 - 5, SIZE),))), "wrap round"),
    "PULL_DONE, unasked": (one(Type.PULL_DONE, cookie=7), "awaits none"),
    "ECHO_REP, unasked": (one(Type.ECHO_REP, cookie=5), "unexpected ECHO_REP"),
    "a short ECHO_REQ": (lambda link: link.message(Type.ECHO_REQ, nob=50).encode()[:50], "short"),
    "a short GOODBYE": (lambda link: link.message(Type.GOODBYE, nob=48).encode()[:48], "short"),
}


@own_queues_on_request
def violations(bed, use_srq):
    """Each broken rule costs that connection, with a reason, and a bystander nothing."""
    trial = Trial(bed, use_srq, features=int(Feature.ALL))
    node, peer = trial.node, trial.peer
    each_case(NOT_AGREED, lambda case: trial.offend(*case, features=Feature.SHORT_GET))
    each_case(BROKEN, lambda case: trial.offend(*case, features=EVERYTHING))

    def oversize(link):
        return link.small_put(10_000 - PAYLOAD_AT + 1)

    modest = {"features": EAGER, "values": ((Value.MAX_SEND, 10_000),)}
    trial.offend(oversize, "10001 bytes, where 10000", **modest)

    trailers = {
        "a value of the wrong length": {"values": ((Value.MAX_SEND, b"abc"),)},
        "a value cut short": {"payload": b"\x63\x09ab"},
        "half a heading": {"payload": b"\x63"},
    }

    def greet(fields):
        bad = one(Type.NOOP, features=Feature.VALUES, **fields)
        trial.offend(bad, "bad value in the trailer", credits=READS_TRAILERS)

    each_case(trailers, greet)

    jobs = []

    def answer_pull(kind, status):
        def make(link):
            assert link.put(1) == 1
            jobs.append(node.send(peer.nid, "put", 50_000))
            return link.message(kind, cookie=link.take(Type.PULL_REQ).cookie, status=status)

        return make

    trial.offend(answer_pull(Type.PULL_DONE, 50_001), "counts 50001", features=EVERYTHING)
    trial.offend(answer_pull(Type.PUT_NAK, 0), "awaits none", features=EVERYTHING)
    assert [job.wait().failed for job in jobs] == [1, 1]

    # These two are refused by an adapter, not by the driver.
    trial.offend(pull_req(), "", "transport_error", features=EVERYTHING)
    trial.offend(lambda x: x.small_put(EAGER_LIMIT + 1), "", "transport_error", features=EVERYTHING)
    trial.finish()
