# SPDX-License-Identifier: GPL-2.0
"""Shared receive queues: who gets one, and that no peer keeps another from a buffer."""

import time
from contextlib import nullcontext

from bed import TRIO, test, wait_for
from exhaust import exhausted
from peer import listing
from standin import attach, start
from strict import Adapter, Event, on_profiles

from ._standin import causes, counter, exchange, wait_connections
from ._strict import PROMPT

PAGE = 4096
FLOOR = 64
SHARING = ("mlx5", "mlx5_ib", "hfi1")


@on_profiles()
def by_default(bed):
    """Only adapters that are known to work share, and both sides then have a short RNR timer."""
    a, b = start(bed)
    exchange(a, b)
    shares = bed.adapter in SHARING
    for node in a, b:
        state = Adapter(node.guest).state()
        assert (state.srqs, state.slow_rnr_qps) == (shares, 0)
        assert listing(node, "connections")[0].get("rnr_timer") == (12 if shares else None)


@test(adapter="qedr")
def never_on_qedr(bed):
    """Its driver would crash, so even use_srq=1 gives private queues."""
    exchange(*start(bed, use_srq=1))
    assert not Adapter(bed[0]).state().calls["create_srq"]


@test(adapter="mlx5", cases={"srq": "create_srq", "cq": "create_cq"})
def queue_is_refused(bed, verb):
    """The first attempt connects all the same: with a private queue, or a smaller one."""
    a, b = start(bed)
    adapter = Adapter(bed[0])
    adapter.fail(verb, 1)
    a.put(b.nid, 20_000).check()
    assert (adapter.state().failed[verb], adapter.state().srqs) == (1, verb == "create_cq")


@test(adapter="bnxt_re")
def error_probes_its_users(bed):
    """An error that is reported to the queue alone has each idle connection send a NOOP."""
    a, b = start(bed, use_srq=1, features=0, conns_per_peer=3)
    a.reach(b.nid)
    wait_connections(a, 3)
    before = counter(a, "noops_sent")
    Adapter(bed[0]).event(Event.SRQ_ERR, "srq")
    wait_for(lambda: counter(a, "noops_sent") == before + 3, "the NOOPs", PROMPT)


DEAD = {"66": (1, 66, None), "no_event": (1, 66, "event"), "no_memory": (1, 66, "memory")}
"""Addresses, the connections of each, and what the server lacks."""


@test(adapter="mlx5", topology=TRIO, cases=DEAD)
@test(adapter="mlx5", topology=TRIO, cases={"1000": (8, 125, None)}, on_request=True, timeout=900)
def dead_clients(bed, case):
    """Connections that die after a message's first packet keep no buffer from another node."""
    addresses, each, lacks = case
    dying, server, healthy = (attach(bed, guest).load(ib_mtu=1024, retry_count=7) for guest in bed)
    dying.tune(resume_timeout=0)
    if lacks == "event":
        Adapter(server.guest).fail("modify_srq")
    server.up()
    healthy.up()
    healthy.reach(server.nid)
    sources = []
    for index in range(1, addresses + 1):
        dying.guest.sh(f"ip address add 10.0.1.{index}/16 dev eth0")
        sources.append(dying.up(address=f"10.0.1.{index}", conns_per_peer=each).nid)
        dying.reach(server.nid, source=sources[-1])
        wait_connections(server, 1 + index * each)
    # Let the echoes of that traffic end.
    time.sleep(2)
    adapter = Adapter(dying.guest)
    adapter.cut()
    options = {"count": each, "depth": each, "greedy": True}
    with exhausted(server.guest) if lacks == "memory" else nullcontext():
        jobs = [dying.send(server.nid, "put", 3900, source=nid, **options) for nid in sources]
        time.sleep(2 * addresses)
        with adapter.stalled():
            job = healthy.send(server.nid, "mix", 16384, count=32, depth=8)
            bed.note(f"32 messages in {job.wait(PROMPT).check().seconds:.2f} s")
            assert not any(job.poll().outcomes for job in jobs)
            adapter.flush()
    assert sum(job.wait().failed for job in jobs) == addresses * each


@test(adapter="mlx5")
def burst_at_stalled_schedulers(bed):
    """Every credit finds a buffer while no scheduler runs, and a small arrival keeps one page."""
    a, b = start(bed, conns_per_peer=40)
    a.reach(b.nid)
    wait_connections(b, 40)

    def unposted():
        return b.resources()["pinned_bytes"] - 9 * PAGE * counter(b, "shared_receives")

    quiet, served = unposted(), b.counters().puts
    b.policy("stall", seconds=8, count=1)
    count = 7 * 40
    a.put(b.nid, 100, count=count, depth=count, greedy=True, ack=False).check()
    assert b.counters().puts == served
    assert count > 4 * FLOOR
    # A page for each message and each connection's echo, and some spares.
    wait_for(lambda: unposted() - quiet <= (count + 40 + 9) * PAGE, "the arrivals to shrink", 3)
    assert b.counters().puts == served
    wait_for(lambda: b.counters().puts == served + count, "the stall to end")
    assert not causes(a)
