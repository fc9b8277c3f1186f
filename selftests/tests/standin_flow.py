# SPDX-License-Identifier: GPL-2.0
"""Credits, slow consumers, deadlines, and failures of single messages."""

import json
from errno import ECONNABORTED, ECONNREFUSED

from bed import parallel, test, wait_for
from lustre.network import Shaper
from standin import MIB, Health, Shape, start

from ._standin import SMP, counter, exchange, fault_test, reset, wait_closed


@fault_test(always_both=True, **SMP)
def saturation(bed, parameters):
    """Both sides send far past their credits, from many threads: sends stall, and none fails."""
    a, b = start(bed, **parameters)
    exchange(a, b)
    stalls = {node: counter(node, "credit_stalls") for node in (a, b)}
    flood = {"count": 200, "depth": 64, "greedy": True, "workers": True}
    for report in parallel(lambda n: n[0].run(n[1].nid, "mix", 32768, **flood), ((a, b), (b, a))):
        report.check()
    for node, before in stalls.items():
        assert counter(node, "credit_stalls") > before
        assert not node.state("history")["history"]


@fault_test()
def most_fragments(bed, parameters):
    """A full queue of transfers arrives intact, each in more pieces than a descriptor holds."""
    a, b = start(bed, **parameters)
    shape = Shape(fragment=200, holes=True)
    options = {"count": 8, "depth": 8, "local": shape, "remote": shape}
    jobs = [a.send(b.nid, "put", 60_000, **options), b.send(a.nid, "get", 60_000, **options)]
    for job in jobs:
        job.wait().check()


@fault_test(always_both=True)
def slow_consumer(bed, parameters):
    """A peer whose messages are held waits; another peer does not."""
    a, b = start(bed, **parameters)
    a1, b1 = (node.up(net=1).nid for node in (a, b))
    b.policy("hold", peer=a.nid)
    job = a.send(b.nid, "put", 100, count=40, depth=40, greedy=True)
    b.wait_parked(8)
    a.run(b1, "mix", 16384, source=a1, count=30, depth=8).check()
    assert b.counters().parked == 8
    b.policy("accept")
    assert b.release() == 8
    job.wait().check()
    b.policy("delay", seconds=0.05)
    a.run(b.nid, "mix", 16384, count=30, depth=8).check()


@fault_test()
def unanswered_requests(bed, parameters):
    """Each stall ends within 1 s of its deadline, blaming the right side.

    The requests are then received after all, on a connection that has gone.
    """
    a, b = start(bed, timeout=2, **parameters)
    keep = Shape(keep=True)
    for op, health in ("get", Health.REMOTE_TIMEOUT), ("put", Health.REMOTE_DROPPED):
        a.reach(b.nid)
        b.policy("hold")
        report = a.run(b.nid, op, 50_000, local=keep)
        (outcome,) = report.outcomes
        assert outcome.health == health
        assert outcome.status == -ECONNABORTED
        assert 1.9 <= outcome.slowest <= 3
        assert not a.connections()
        b.policy("accept")
        assert b.release() == 1
        wait_for(lambda: not b.counters().owed, "the late receive to end")
    assert b.counters().failed == 2
    assert a.kept() == (2, 0)
    a.guest.wait_log("Timed out")

    a.reach(b.nid)
    b.policy("hold")
    report = a.put(b.nid, 10, ack=False, count=12, depth=12, greedy=True)
    assert report.errors == {(ECONNABORTED, Health.REMOTE_DROPPED)}
    b.policy("accept")
    b.release(drop=True)
    assert a.counters().local_faults == b.counters().local_faults == 0
    exchange(a, b)


@fault_test()
def refusals_blame_the_right_side(bed, parameters):
    """A drop rule and a refused connection give their health status; a refused header closes."""
    a, b = start(bed, **parameters)
    for health in Health.LOCAL_DROPPED, Health.REMOTE_TIMEOUT:
        a.reach(b.nid)
        a.set(fail_sends=1, health=health)
        assert [blame for _, blame in a.put(b.nid, 10).errors] == [health]

    a.reach(b.nid)
    for size in 10, 10_000:
        assert a.put(b.nid, size, dest="10.0.0.99@o2ib", patience=0.1).failed
        wait_closed(a, b)
        a.reach(b.nid)
    assert b.counters().refused == 2

    reset(a, b)
    a.tune(use_privileged_port=0)
    b.tune(require_privileged_port=1)
    assert a.put(b.nid).errors == {(ECONNREFUSED, Health.REMOTE_DROPPED)}


@fault_test()
def registration_failures(bed, parameters):
    """A failed registration fails only its transfer; the pool stays usable and does not grow."""
    a, b = start(bed, **parameters)
    exchange(a, b)
    regions = [node.resources()["regions"] for node in (a, b)]
    for knob in "short_maps", "no_replies":
        a.set(**{knob: 10})
        assert a.get(b.nid, 20_000, count=10).failed == 10
    b.set(short_maps=10)
    report = a.put(b.nid, 50_000, count=10)
    assert (report.failed, {blame for _, blame in report.errors}) == (10, {Health.REMOTE_ERROR})
    assert [node.resources()["regions"] for node in (a, b)] == regions
    assert a.put(b.nid, MIB + 1, ack=False).failed

    # Registered, then abandoned while still waiting for a credit.
    a.reach(b.nid)
    b.policy("hold")
    job = a.send(b.nid, "get", 20_000, count=16, depth=16, greedy=True)
    b.wait_parked(8)
    a.disconnect()
    assert job.wait().failed == 16
    b.policy("accept")
    b.release()
    a.reach(b.nid)
    a.get(b.nid, 20_000, count=32, depth=16, greedy=True).check()


@fault_test()
def slow_connect(bed, parameters):
    """Sends outwait a handshake that takes longer than the timeout."""
    a, b = start(bed, **parameters)
    a.reach(b.nid)
    reset(a, b)
    a.tune(timeout=2)
    b.guest.monitor("stop")
    job = a.send(b.nid, "put", 100, count=4, depth=4, patience=30)
    assert not job.poll(2.5).outcomes
    a.tune(timeout=50)
    b.guest.monitor("cont")
    job.wait().check()


@fault_test()
def bad_network(bed, parameters):
    """Loss, delay, reordering and duplicates fail no operation, and leave the data intact."""
    there, back = map(Shaper, bed)
    # Reordered like this, a message of many packets can need more than the usual five retries.
    a, b = start(bed, retry_count=7, **parameters)
    a.reach(b.nid)
    with there("delay 2ms 1ms reorder 10% loss 1%"), back("delay 1ms duplicate 1%"):

        def lost_some():
            a.run(b.nid, "mix", 65536, count=20, depth=4, patience=60).check()
            return json.loads(a.guest.sh("tc -j -s qdisc show dev eth0"))[0]["drops"]

        wait_for(lost_some, "a packet to be lost")
    assert not a.state("history")["history"]


@fault_test()
def unequal_mtus(bed, parameters):
    """If the dialler's MTU is too large for the other's link, small data passes and bulk fails."""
    a, b = start(bed, **parameters)
    b.guest.sh("ip link set eth0 mtu 1500")
    a.put(b.nid, 100).check()
    assert a.connections() == [(b.nid, 4096)]
    b.tune(timeout=10)
    assert b.put(a.nid, 100_000).failed == 1
    wait_closed(a, b)
    (end,) = b.state("history")["history"]
    assert (end["cause"], "4096" in end["reason"], "MTU" in end["remedy"]) == (
        "mtu_mismatch",
        True,
        True,
    )
    assert not a.counters().puts
    b.tune(timeout=50)
    b.guest.sh("ip link set eth0 mtu 9000")
    reset(a, b)
    exchange(a, b)


@test()
def retransmissions(bed):
    """A lost packet fails nothing, even with registrations queued behind it."""
    link = Shaper(bed[0])
    a, b = start(bed)
    a.reach(b.nid)
    with link("loss 5% seed 1"):
        a.get(b.nid, 8192, count=80, depth=8, patience=60).check()
    assert not a.state("history")["history"]
