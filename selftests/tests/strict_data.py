# SPDX-License-Identifier: GPL-2.0
"""The data path, with the limits and the DMA of real adapters."""

import time

from bed import test, wait_for
from lustre.network import Shaper
from standin import MIB, Shape, start
from strict import Adapter, on_profiles

from ._standin import SMP, causes
from ._strict import GATHER_ENTRIES, PROMPT

HOLES = Shape(offset=100, fragment=3000, holes=True)


@on_profiles()
def transfers(bed):
    """Data arrives intact by the path that hardware takes, with pages scattered or merged."""
    a, b = start(bed)
    adapters = [Adapter(guest) for guest in bed]
    for layout in "scattered", "merged":
        for adapter in adapters:
            adapter.layout(layout)
        a.put(b.nid, MIB, local=Shape(offset=2048), remote=Shape(offset=1)).check()
        a.get(b.nid, 70_000, local=HOLES, remote=HOLES).check()
        a.run(b.nid, "mix", MIB // 4, count=40, depth=8).check()
    for adapter in adapters:
        state = adapter.state()
        assert state.unsignalled_writes
        # Soft-RoCE gets an invalidation before each registration.
        assert state.invalidations < state.registrations
    assert not causes(a) + causes(b)


@on_profiles(("mlx5", "qedr"))
def gather_limit(bed):
    """However wide `wrq_sge` asks for, a write is no wider than the adapter allows."""
    a, b = start(bed, wrq_sge=64)
    a.put(b.nid, MIB, local=Shape(fragment=2048, holes=True)).check()
    assert Adapter(bed[0]).state().writes >= 512 / GATHER_ENTRIES[bed.adapter]


@on_profiles(("mlx5", "hfi1"))
def retransmissions(bed):
    """Lost packets fail nothing, with registrations and unsignalled writes queued behind them."""
    link = Shaper(bed[0])
    a, b = start(bed, max_eager=0)
    a.reach(b.nid)
    with link("loss 5% seed 1"):
        a.get(b.nid, 8192, count=80, depth=8, patience=60).check()
        a.put(b.nid, 8192, count=20, depth=8, patience=60).check()
    assert Adapter(bed[0]).state().replays_skipped
    assert not causes(a)


@test(adapter="mlx5")
def gap_regions(bed):
    """With `use_fastreg_gaps` a sink with holes needs no bounce buffer, so a GPU's will do."""
    a, b = start(bed, use_fastreg_gaps=1)
    sink = Shape(offset=100, fragment=3000, holes=True, gpu=True)
    a.get(b.nid, 70_000, local=sink).check()
    # They are slower, so no other sink gets one.
    a.get(b.nid, 70_000, count=8, depth=4).check()
    b.put(a.nid, 70_000, count=8, depth=4).check()
    assert Adapter(bed[0]).state().gap_maps == 1
    a.run(b.nid, "mix", MIB // 4, count=40, depth=8).check()


@test(adapter="mlx5", **SMP)
def bulk_is_shared(bed):
    """While one scheduler readies a single large sink, another serves the same connection."""
    a, b = start(bed, use_fastreg_gaps=1)
    b.reach(a.nid)
    adapter = Adapter(bed[0])
    puts = a.counters().puts
    # The first sink with holes has to make its region.
    with adapter.stuck("alloc_mr"):
        bulk = b.send(a.nid, "put", MIB // 2, remote=Shape(fragment=4000, holes=True))
        adapter.wait(lambda state: state.waiting["alloc_mr"], "a stuck call")
        b.put(a.nid, 1, ack=False).check()
        wait_for(lambda: a.counters().puts > puts, "the small PUT", PROMPT)
    bulk.wait().check()


@test(adapter="hfi1")
def invalidations_hold_up_no_send(bed):
    """The completion that an invalidation needs is asked of a SEND behind it, if there is one."""
    # As with a C peer, each node invalidates its own keys.
    a, b = start(bed, features=0, direct_get=1)
    a.reach(b.nid)
    adapter = Adapter(bed[0])
    b.policy("hold")
    job = a.send(b.nid, "get", 8192, count=200, depth=32, greedy=True)
    b.wait_parked(4)
    # The answers, and the credits that the other requests wait for, are then seen together.
    with adapter.masked():
        b.policy("accept")
        b.release()
        time.sleep(1)
    job.wait().check()
    state = adapter.state()
    assert (state.invalidations, state.fenced_sends) == (200, 0)


@test(adapter="hfi1")
def scattered_source_is_one_write(bed):
    """A MiB of scattered pages leaves in one write. Omni-Path's TID RDMA needs 256 KiB."""
    a, b = start(bed)
    a.put(b.nid, MIB, local=Shape(unchecked=True), remote=Shape(unchecked=True)).check()
    assert Adapter(bed[0]).state().writes == 1


@test(adapter="mlx5")
def bounced_by_swiotlb(bed):
    """A sink that ends inside a page is filled, though swiotlb moves its last piece off a page."""
    a, b = start(bed)
    for guest in bed:
        Adapter(guest).layout("swiotlb")
    for size in 5000, 4096, 70_000, MIB - 1:
        a.get(b.nid, size).check()
        a.put(b.nid, size, remote=Shape(offset=1)).check()


@on_profiles()
def bytes_in_flight(bed):
    """At depth 8 a connection has all of eight scattered 1 MiB transfers posted at once."""
    a, b = start(bed)
    b.reach(a.nid)
    adapter = Adapter(bed[0])
    # Without DMA, pages are scattered for certain only if they are all the same one.
    shape = Shape(unchecked=bed.adapter == "hfi1")
    with adapter.stalled():
        job = b.send(a.nid, "get", MIB, count=8, depth=8, local=shape, remote=shape)
        wait_for(lambda: a.counters().rdma_requests == 8, "the requests")
        deadline = time.monotonic() + 5
        while (peak := adapter.state().peak_write_bytes) < 8 * MIB and time.monotonic() < deadline:
            time.sleep(0.1)
    job.wait().check()
    assert peak == 8 * MIB


@test(adapter="mlx5", cases={"one_partition": "0", "eight_partitions": ":".join("0" * 8)})
def steady_regions(bed, partitions):
    """Once traffic has begun no region is made or destroyed, by a burst or by a pause."""
    a, b = start(bed, up=False, standin_cpts=partitions)
    for node in a, b:
        node.up(peer_credits=128)

    def burst():
        """Have 128 sinks registered at once: half the least pool of the C driver."""
        b.policy("hold", count=128)
        job = a.send(b.nid, "get", 8192, count=128, depth=128)
        b.wait_parked(128)
        b.release()
        job.wait().check()

    burst()
    adapter = Adapter(bed[0])
    adapter.zero()
    burst()
    # Idle memory is looked for every 10 s, and freed the second time that it is found.
    time.sleep(22 if partitions == "0" else 0)
    burst()
    calls = adapter.state().calls
    assert (calls["alloc_mr"], calls["dereg_mr"]) == (0, 0)


@test(adapter="bnxt_re")
def request_identifiers(bed):
    """No request has an identifier of 32 bits, one of which bnxt_re keeps for itself."""
    a, b = start(bed, timeout=3)
    adapter = Adapter(bed[0])
    # A count would take too long to reach the real one.
    adapter.lose(5)
    for _ in range(12):
        a.put(b.nid, 1, ack=False).check()
    assert not adapter.state().lost
