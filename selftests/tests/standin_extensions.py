# SPDX-License-Identifier: GPL-2.0
"""The extensions between two of our nodes, on both fabrics."""

import time
from functools import partial

from bed import parallel, test, wait_for
from lustre.network import Shaper
from peer import Feature, listing
from standin import EAGER_LIMIT, MIB, Shape, start
from strict import Adapter, on_profiles

from ._standin import (
    SMP,
    causes,
    counter,
    exchange,
    load,
    on_both_fabrics,
    reset,
    stop,
    wait_connections,
)

DELAY = 0.2
SHAPES = (Shape(), Shape(offset=4095), Shape(offset=5, fragment=1000, holes=True))


@on_both_fabrics
def eager(bed):
    """Up to the agreed size a PUT needs no RDMA, whatever its layout; GPU memory always does."""
    a, b = start(bed, use_srq=1)
    exchange(a, b)
    limit = listing(a, "connections")[0]["max_outbound"] - 120
    assert limit == EAGER_LIMIT if bed.fabric == "rxe" else limit > 16384
    before = b.counters().rdma_requests
    for size in 4096, 8072, 8073, 16384, limit:
        for shape in SHAPES:
            assert a.put(b.nid, size, local=shape, remote=shape).check().length == size
    a.put(b.nid, limit, count=100, depth=32, greedy=True).check()
    assert (b.counters().rdma_requests, counter(a, "eager_sent") > 115) == (before, True)
    a.put(b.nid, limit + 1).check()
    a.set(gpu=1)
    a.put(b.nid, 8192, local=Shape(gpu=True)).check()
    assert b.counters().rdma_requests == before + 2


@test()
def crossings(bed):
    """A PUT of 4 to 32 KiB and its ACK cross the fabric twice, and four times without features."""
    there, back = map(Shaper, bed)
    a, b = start(bed)
    for expected in 2, 4:
        exchange(a, b)
        with there(f"delay {DELAY}s"), back(f"delay {DELAY}s"):
            for size in 4096, 32768:
                (outcome,) = a.put(b.nid, size, count=2).check().outcomes
                assert round(outcome.fastest / DELAY) == expected
        a.tune(features=0)
        reset(a, b)


def _pull(bed):
    a, b = start(bed, features=int(Feature.ALL))
    exchange(a, b)
    for node, other in (a, b), (b, a):
        before = counter(node, "pulls_sent")
        for size in 40_000, MIB:
            for shape in SHAPES:
                remote = shape if size < MIB else Shape()
                assert node.put(other.nid, size, remote=remote).check().length == size
        assert node.put(other.nid, 90_000, remote=Shape(limit=5000)).check().length == 5000
        assert counter(node, "pulls_sent") == before + 7
    flood = {"count": 60, "depth": 24, "greedy": True}
    parallel(lambda n: n[0].run(n[1].nid, "mix", 200_000, **flood).check(), ((a, b), (b, a)))
    assert not causes(a)

    jobs = load(a, b)
    for node in a, b, a:
        node.disconnect()
        for job in jobs:
            job.progress(4)
    stop(jobs)


@on_both_fabrics
def pull(bed):
    """Pulled PUTs arrive intact in any sink, under load, and across disconnects."""
    _pull(bed)


@on_profiles(("mlx5", "irdma"))
def pull_strictly(bed):
    """The same where a missing map, sync or invalidation shows."""
    _pull(bed)


def dead(guest):
    return partial(Shaper(guest), "loss 100%")


def frozen(guest):
    return Adapter(guest).masked


@test(adapter="mlx5", cases={"dead": dead, "frozen": frozen})
def noticed(bed, fault):
    """With work outstanding a peer is given up within echo_timeout, if the site sets that."""
    afflicted = fault(bed[1])
    # If the adapter gave up first, a hold would add its own time.
    a, b = start(bed, resume_timeout=0)
    for limit in 5, 1:
        a.tune(echo_timeout=limit)
        exchange(a, b)
        with afflicted():
            (outcome,) = a.get(b.nid, 50_000, patience=60).outcomes
            assert outcome.status
            # The host tests hold the exact time. A busy host adds to it, but `timeout` is 50 s.
            assert outcome.slowest <= limit + 5
            # A dead adapter may also exhaust ours' retries, if those are few.
            expected = {"peer_frozen"} if fault is frozen else {"echo_timeout", "transport_error"}
            assert causes(a)[-1] in expected
            assert listing(a, "peers")[0]["down"]
            bed.note(f"{causes(a)[-1]} after {outcome.slowest:.2f} s of {limit}")
        reset(a, b)


@test()
def slow_is_not_dead(bed):
    """At echo_timeout=1, neither held messages nor starved CPUs close a connection."""
    a, b = start(bed, echo_timeout=1)
    exchange(a, b)
    b.policy("hold")
    held = a.send(b.nid, "mix", 65536, count=40, depth=40, greedy=True)
    time.sleep(3)
    (peer,) = listing(a, "peers")
    assert peer["latency_peer_seconds"] > 0.5 > peer["rtt_seconds"] > 0
    b.policy("accept")
    b.release()
    held.wait().check()

    jobs = [x.send(y.nid, "mix", 65536, depth=8, seconds=3600) for x, y in ((a, b), (b, a))]
    for node in b, a:
        node.guest.sh("for _ in {1..24}; do timeout 5 sh -c 'while :; do :; done' & done; wait")
    for job in jobs:
        job.stop().check()
    assert causes(a) == causes(b) == []


@test()
def a_stopped_node_blames_nobody(bed):
    """A node that was itself stopped for longer than echo_timeout keeps its connection."""
    a, b = start(bed)
    a.tune(echo_timeout=1)
    exchange(a, b)
    b.policy("delay", seconds=3)
    job = a.send(b.nid, "get", 50_000)
    b.wait_parked(1)
    a.guest.monitor("stop")
    time.sleep(2)
    a.guest.monitor("cont")
    job.wait().check()
    assert not causes(a)


@on_both_fabrics
def goodbye(bed):
    """Both ends of a close know its cause."""
    a, b = start(bed)
    for close, cause in (a.disconnect, "requested"), (a.down, "shutdown"):
        exchange(a, b)
        close()
        wait_connections(b, 0)
        last = wait_for(lambda: listing(b, "history"), "the close")[-1]
        assert (last["cause"], last["peer_cause"]) == ("peer_closed", cause)


@test(**SMP)
def shared_queues(bed):
    """Connections share a few queues, whose receives follow the load; one's end stops no other."""
    a, b = start(bed, up=False)
    a.up(conns_per_peer=24)
    b.up()
    a.reach(b.nid)
    wait_connections(b, 24)
    assert 1 <= counter(b, "completion_queues") <= 4
    quiet = counter(b, "shared_receives")
    assert 0 < quiet < 24 * 4

    # All that LNet holds is replaced, so the others still get through.
    other = a.up(net=1).nid, b.up(net=1).nid
    b.policy("hold", count=24 * 7)
    held = a.send(b.nid, "put", 20_000, count=24 * 7, depth=24 * 7, greedy=True)
    b.wait_parked(24 * 7)
    a.put(b.nid, 20_000, count=200, depth=16, greedy=True).check()
    job = a.send(other[1], "mix", 65536, source=other[0], depth=4, seconds=3600)
    b.release()
    held.wait().check()
    a.disconnect(nid=a.nid)
    job.progress(8).stop().check()
