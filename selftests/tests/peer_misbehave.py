# SPDX-License-Identifier: GPL-2.0
"""A malformed or out-of-turn message closes its own connection, once, and harms nothing else."""

from dataclasses import replace

from bed import test
from peer import (
    RECEIVE_MODES,
    V1,
    Descriptor,
    LnetType,
    Sink,
    Type,
    each_case,
    own_queues_on_request,
    wait_connections,
)
from peer.wire import ALL_ONES, LNET_MAGIC, nid_of
from standin import MIB

from ._peer import SIZE, Trial

SINK = Descriptor(1, ((4096, SIZE),))


def noop(**fields):
    return lambda link: link.message(Type.NOOP, **fields)


def request(kind, lnet_type, header=None, **fields):
    def make(link):
        lnet = link.header(lnet_type, **header or {})
        return link.message(kind, **{"lnet": lnet, "sink": SINK} | fields)

    return make


def get_req(**fields):
    return request(Type.GET_REQ, LnetType.GET, {"sink_length": SIZE}, **fields)


def cut(make, length):
    """The message ends early, and says so."""
    return lambda link: replace(make(link), nob=length).encode()[:length]


def tiny_fragments(count):
    return Descriptor(1, tuple((4096 + 16 * n, 8) for n in range(count)))


MALFORMED = {
    "empty": (lambda link: b"", "short message of 0"),
    "5 bytes": (cut(noop(), 5), "short message of 5"),
    "47 bytes": (cut(noop(), 47), "short message of 47"),
    "magic": (noop(magic=0xDEADBEEF), "bad magic 0xdeadbeef"),
    "LNet's magic": (noop(magic=LNET_MAGIC), "bad magic"),
    "version": (noop(version=0x13), "version 0x13"),
    "length beyond what came": (noop(nob=49), "claims 49 bytes but 48"),
    "negative length": (noop(nob=0xFFFFFFFF), "claims"),
    "length within the header": (noop(nob=0), "short message"),
    "checksum": (noop(cksum=0x1234), "bad checksum"),
    "damaged payload": (
        lambda link: replace(link.small_put(99), cksum="signed").encode()[:-1] + b"\xff",
        "bad checksum",
    ),
    "any source": (noop(src=ALL_ONES), "wildcard"),
    "type": (lambda link: link.message(0xD8), "type 0xd8"),
    "short IMMEDIATE": (cut(lambda link: link.small_put(0), 119), "short message"),
    "short payload": (cut(lambda link: link.small_put(100), 219), "LNet header"),
    "short PUT_REQ": (cut(request(Type.PUT_REQ, LnetType.PUT), 127), "short message"),
    "short PUT_DONE": (cut(lambda link: link.message(Type.PUT_DONE), 59), "short message"),
    "short descriptor": (cut(get_req(), 147), "short message"),
    "no fragments": (get_req(sink=Descriptor()), "0 fragments"),
    "258 fragments": (get_req(sink=tiny_fragments(258)), "258 fragments"),
    "count that overflows": (get_req(sink=replace(SINK, claimed_count=0x15555556)), "fragments"),
    "range that wraps": (get_req(sink=Descriptor(1, ((ALL_ONES - 9, SIZE),))), "wrap"),
    "sum that wraps": (get_req(sink=Descriptor(1, ((0, 1 << 31),) * 2)), "exceed 1 MiB"),
    "PUT in a GET_REQ": (request(Type.GET_REQ, LnetType.PUT, {"length": SIZE}), "LNet header"),
    "GET in a PUT_REQ": (request(Type.PUT_REQ, LnetType.GET), "LNet header"),
    "ACK in a PUT_REQ": (request(Type.PUT_REQ, LnetType.ACK), "LNet header"),
    "PUT over 1 MiB": (request(Type.PUT_REQ, LnetType.PUT, {"length": MIB + 1}), "LNet"),
    "HELLO": (request(Type.IMMEDIATE, LnetType.HELLO), "LNet"),
    "for another node": (lambda link: link.small_put(dst=nid_of("10.0.0.77")), "LNet refused"),
    "routed GET_REQ": (
        request(Type.GET_REQ, LnetType.GET, {"dst": nid_of("10.9.0.1", 9), "sink_length": SIZE}),
        "LNet refused",
    ),
    "source NID": (noop(src=nid_of("10.0.0.200")), "wrong NID or incarnation"),
    "destination NID": (noop(dst=nid_of("10.0.0.77")), "wrong NID or incarnation"),
    "source stamp": (noop(src_stamp=1), "wrong NID or incarnation"),
    "destination stamp": (noop(dst_stamp=0), "wrong NID or incarnation"),
    "CONNREQ": (lambda link: link.message(Type.CONNREQ), "unexpected CONNREQ"),
    "CONNACK": (lambda link: link.message(Type.CONNACK), "unexpected CONNACK"),
    "one credit too many": (noop(credits=1), "1 credits returned while we hold 8 of 8"),
    "255 credits": (noop(credits=255), "255 credits returned"),
}


@own_queues_on_request
def malformed(bed, use_srq):
    """A bad length, type, sum, descriptor, address or credit count closes its connection."""
    trial = Trial(bed, use_srq)
    node, peer = trial.node, trial.peer

    # Before the rate limit sets in, an offence is exactly one line on the console.
    mark = node.guest.mark()
    trial.offend(noop(cksum=1), "bad checksum")
    line = node.guest.wait_log("protocol error: bad checksum", since=mark)
    assert node.nid in line
    assert peer.nid in line
    wait_connections(node, 1)
    assert [each for each in node.guest.dmesg(mark).splitlines() if "ko2iblnd" in each] == [line]

    each_case(MALFORMED, lambda case: trial.offend(*case))
    trial.offend(get_req(sink=tiny_fragments(258)), "258 fragments", order=">")

    # The adapter stops a message that is larger than a buffer.
    # A shared receive has room for it.
    cause = "protocol_error" if use_srq else "transport_error"
    trial.offend(noop(payload=bytes(4049)), "", cause=cause)
    assert node.counters().puts == node.counters().gets == 0
    trial.finish()


@own_queues_on_request
def out_of_turn(bed, use_srq):
    """An answer with an unknown, foreign, spent or wrong-kind cookie finishes no transfer."""
    trial = Trial(bed, use_srq)
    node, peer = trial.node, trial.peer
    jobs = []

    def ours(link, op):
        """Have the driver start a transfer, which must fail, and return its request."""
        assert link.put(1) == 1
        jobs.append(node.send(peer.nid, op, SIZE, portal=4, ack=False))
        return link.take(Type.PUT_REQ, Type.GET_REQ)

    def offered(link):
        link.ask_put(SIZE)
        return link.take(Type.PUT_ACK)

    def finished(link):
        link.finish_put(ack := offered(link))
        return ack.dst_cookie

    def acknowledged(link):
        assert link.put(1) == 1
        traffic = node.send(peer.nid, "put", SIZE, ack=False)
        cookie = link.serve().cookie
        traffic.wait().check()
        return cookie

    def answer(kind, cookie, status=SIZE):
        return lambda link: link.message(kind, cookie=cookie(link), status=status, sink=SINK)

    cookies = {
        "0": lambda link: 0,
        "all ones": lambda link: ALL_ONES,
        "another connection's sink": lambda link: trial.their_ack.dst_cookie,
        "another connection's source": lambda link: trial.their_request.cookie,
        "a source": lambda link: ours(link, "put").cookie,
        "a GET": lambda link: ours(link, "get").cookie,
        "a sink": lambda link: offered(link).dst_cookie,
        "a sink, one bit off": lambda link: offered(link).dst_cookie ^ 1 << 40,
        "a finished sink": finished,
        "a finished source": acknowledged,
    }
    wrong = {
        Type.PUT_ACK: ("0", "another connection's source", "a GET", "a sink", "a finished source"),
        Type.PUT_NAK: ("all ones", "a GET", "a sink", "a finished source"),
        Type.PUT_DONE: (
            "another connection's sink",
            "a source",
            "a GET",
            "a sink, one bit off",
            "a finished sink",
        ),
        Type.GET_DONE: ("0", "a source", "a sink"),
    }
    cases = {
        f"{kind.name} for {name}": (answer(kind, cookies[name]), f"{kind.name} with cookie")
        for kind, names in wrong.items()
        for name in names
    }
    cases["GET_DONE beyond the sink"] = (
        answer(Type.GET_DONE, cookies["a GET"], SIZE + 1),
        "counts",
    )
    cases["PUT_DONE short of the sink"] = (answer(Type.PUT_DONE, cookies["a sink"], 1), "counts")
    each_case(cases, lambda case: trial.offend(*case))

    assert [job.wait().failed for job in jobs] == [1] * len(jobs)
    trial.finish()


@test(cases=RECEIVE_MODES)
def overrun(bed, use_srq):
    """Spending a credit that it lacks, or giving a bad key, costs the peer its connection."""
    trial = Trial(bed, use_srq)
    node, peer = trial.node, trial.peer

    def ninth(make):
        def offence(link):
            node.policy("hold", peer=peer.nid)
            link.post(*[make(link)] * 8)
            node.wait_parked(8)
            return make(link)

        return offence

    def held(case):
        make, dialect = case
        trial.offend(ninth(make), "without a credit", **dialect)
        # LNet comes for the messages after their connection has gone.
        node.policy("accept")
        assert node.release() == 8

    put_req = request(Type.PUT_REQ, LnetType.PUT, {"length": SIZE})
    kinds = {
        "IMMEDIATE": (lambda link: link.small_put(), {}),
        "IMMEDIATE, version 1": (lambda link: link.small_put(), {"version": V1}),
        "PUT_REQ": (put_req, {}),
        "GET_REQ": (get_req(), {}),
    }
    each_case(kinds, held)

    def ninth_open_put(link):
        link.post(*[put_req(link)] * 8)
        for _ in range(8):
            link.take(Type.PUT_ACK)
        return put_req(link)

    trial.offend(ninth_open_put, "without a credit")

    def returned_twice(link):
        assert link.put(1) == 1
        link.send(Type.NOOP, credits=1)
        return link.message(Type.NOOP, credits=1)

    trial.offend(returned_twice, "credits returned")

    # The peer's adapter refuses the driver's write.
    sink = Sink(peer.transport, SIZE)
    stale = replace(sink.descriptor, key=sink.descriptor.key ^ 1)
    trial.offend(get_req(sink=stale), "refused access", cause="transport_error")
    sink.check(b"")
    trial.finish()
