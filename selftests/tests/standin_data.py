# SPDX-License-Identifier: GPL-2.0
"""Data arrives intact, by the right path, whatever its size and layout."""

from errno import EIO, EMSGSIZE, ENODATA

from bed import test, wait_for
from standin import EAGER_LIMIT, INLINE_LIMIT, MIB, Health, Shape, start
from strict import on_profiles

from ._standin import causes, counter, counting_calls, exchange, on_both_fabrics

LAYOUTS = {
    "one byte into the page": (Shape(offset=1), 70_000),
    "last byte of the page": (Shape(offset=4095), 8194),
    "a hole in every page": (Shape(fragment=4079, holes=True), 70_000),
    "tiny adjacent fragments": (Shape(fragment=7), 9000),
    "tiny fragments with holes": (Shape(offset=5, fragment=13, holes=True), 9000),
    "single bytes, inline": (Shape(fragment=1, holes=True), 600),
    "two pages, inline": (Shape(offset=4000), INLINE_LIMIT),
}


@on_both_fabrics
def sizes(bed):
    """Sizes around the inline limit and a page arrive by the right path, ACKed or not."""
    a, b = start(bed, max_eager=0)
    for size in 0, 1, 256, INLINE_LIMIT, INLINE_LIMIT + 1, 4096, 4097, 65536, MIB:
        before = b.counters()
        assert a.put(b.nid, size).check().length == size
        assert a.get(b.nid, size).check().length == size
        assert b.counters().rdma_requests - before.rdma_requests == 2 * (size > INLINE_LIMIT)
    for size in 0, 100, 30_000:
        goal = a.counters().puts + 1
        b.put(a.nid, size, ack=False).check()
        wait_for(lambda n=goal: a.counters().puts == n, "the PUT to arrive")
    assert a.counters().bytes == 30_100


@on_both_fabrics
def layouts(bed):
    """Data arrives intact with offsets, holes or tiny fragments in the source, the sink or both."""
    a, b = start(bed)
    for guest in bed:
        # DMA debugging takes two fragments in one cache line for one buffer mapped twice.
        guest.allow(r"WARNING:.* add_dma_entry\+")
    for shape, size in LAYOUTS.values():
        for ends in {"local": shape}, {"remote": shape}, {"local": shape, "remote": shape}:
            assert a.put(b.nid, size, **ends).check().length == size
            assert a.get(b.nid, size, **ends).check().length == size
    widest = Shape(offset=2048)
    a.put(b.nid, MIB, local=widest, remote=widest).check()
    assert not b.counters().failed


@on_both_fabrics
def reused_sources(bed):
    """A source that is overwritten as soon as it is finalised still arrives intact."""
    a, b = start(bed)
    a.put(b.nid, MIB, count=4, ack=False, local=Shape(keep=True)).check()
    wait_for(lambda: b.counters().puts == 4, "the PUTs to arrive")
    assert not b.counters().corrupt
    assert a.kept(free=True) == (4, 0)


@on_both_fabrics
def partial_transfers(bed):
    """A range in a huge descriptor, a truncated PUT and a short reply move just what is due."""
    a, b = start(bed)
    huge = Shape(offset=777, huge=True)
    for size in 100, 10_000:
        a.put(b.nid, size, local=huge, remote=huge).check()
        a.get(b.nid, size, remote=huge).check()
    for size, limit in (1000, 0), (1000, 10), (50_000, 0), (50_000, 1), (50_000, 12_345):
        short = Shape(limit=limit)
        assert a.put(b.nid, size, remote=short).check().length == limit
        assert a.get(b.nid, size, remote=short, routed=True).check().length == limit
        for sink in Shape(), Shape(fragment=1000, holes=True):
            assert a.get(b.nid, size, remote=short, local=sink).check().length == limit


@on_both_fabrics
def unwanted_messages(bed):
    """Unmatched and dropped requests end properly, and give their credits back."""
    a, b = start(bed)
    nowhere = Shape(unmatched=True)
    exchange(a, b)
    for size in 10, 10_000:
        a.put(b.nid, size, remote=nowhere, ack=False, count=20, depth=4).check()
    report = a.get(b.nid, 10_000, remote=nowhere, count=10, depth=10)
    assert (report.failed, report.errors) == (10, {(ENODATA, Health.REMOTE_ERROR)})
    assert b.counters().dropped == 50
    exchange(a, b)
    assert len(a.connections()) == 1


@test()
def routed_get(bed):
    """A GET bound for a router travels as a small message, and its reply as a PUT."""
    a, b = start(bed)
    a.reach(b.nid)
    a.get(b.nid, 100_000, routed=True).check()
    assert (a.counters().rdma_requests, b.counters().rdma_requests) == (1, 0)


@on_both_fabrics
def checksums(bed):
    """Summed messages are accepted, from scattered pages too, and if only one side sums."""
    a, b = start(bed, cksum=1)
    exchange(a, b)
    scattered = Shape(offset=4000, fragment=50, holes=True)
    a.put(b.nid, INLINE_LIMIT, local=scattered).check()
    b.tune(cksum=0)
    a.run(b.nid, "mix", 8192, count=40, depth=4).check()


@test()
def gpu_memory(bed):
    """GPU buffers go by RDMA however small, through LNet's mapping calls."""
    a, b = start(bed)
    gpu = Shape(gpu=True)
    a.reach(b.nid)
    for size in 1, 50_000:
        a.put(b.nid, size, local=gpu, remote=gpu).check()
        a.get(b.nid, size, local=gpu, remote=gpu).check()
    assert b.counters().rdma_requests == 4
    for node in a, b:
        wait_for(lambda n=node: n.counters().gpu_unmaps == 4, "every mapping to be undone")
        assert node.counters().gpu_maps == 4

    # The CPU cannot reach it, so a sink with holes cannot be bounced.
    holes = Shape(gpu=True, fragment=3000, holes=True)
    assert a.get(b.nid, 9000, local=holes).errors == {(EMSGSIZE, Health.OK)}

    a.set(gpu=0)
    a.put(b.nid, 10_000, local=gpu).check()
    a.get(b.nid, 10_000, local=gpu).check()
    a.set(gpu=-EIO)
    assert a.get(b.nid, 10_000, local=gpu).failed == 1
    assert a.put(b.nid, 10_000, local=gpu).failed == 1
    assert (a.counters().gpu_maps, a.counters().gpu_unmaps) == (4, 4)
    assert a.control("ioctl", op="dev_prio", value=3)["value"] == 103
    exchange(a, b)


GPU_SIZES = (1, INLINE_LIMIT, INLINE_LIMIT + 1, 8192, EAGER_LIMIT)
OST_BULK_PORTAL = 8


@on_both_fabrics
@on_profiles(("hfi1", "qedr"))
def gpu_sink_of_a_host_source(bed):
    """The adapter writes a GPU sink, even with bytes that came inside a message."""
    a, b = start(bed, use_srq=1)
    exchange(a, b)
    before = b.counters().rdma_requests
    for size in GPU_SIZES:
        a.put(b.nid, size, remote=Shape(gpu=True), portal=OST_BULK_PORTAL).check()
    assert b.counters().rdma_requests - before == len(GPU_SIZES)
    assert b.peers() == [a.nid]

    for size in GPU_SIZES:
        for shape in Shape(gpu=True), Shape(gpu=True, offset=4095):
            assert a.put(b.nid, size, remote=shape).check().length == size
            assert b.get(a.nid, size, local=shape, routed=True).check().length == size
    assert a.put(b.nid, 3000, remote=Shape(gpu=True, limit=100)).check().length == 100
    a.put(b.nid, 3000, remote=Shape(gpu=True), count=100, depth=50, greedy=True).check()
    assert sorted(b.peers()) == [a.nid, b.nid]
    assert not causes(b)


@test()
def gpu_sink_out_of_reach(bed):
    """If the adapter cannot write such bytes, the message fails and the log says why."""
    a, b = start(bed)
    a.reach(b.nid)
    b.set(gpu=-EIO)
    a.put(b.nid, 100, remote=Shape(gpu=True), ack=False).check()
    b.guest.wait_log("cannot deliver 100 bytes to GPU memory")
    wait_for(lambda: b.counters().failed == 1, "the message to fail")
    assert (b.counters().puts, b.counters().local_faults) == (1, 0)


@test()
def busy_poll(bed):
    """Only with busy_poll does a scheduler poll an empty queue again; it still goes to sleep."""
    a, b = start(bed, busy_poll=1000)

    def spins():
        """Count, at the least, the polls that found nothing and did not lead to arming the queue.

        An emulated round trip outlasts any busy_poll, so the wake-ups would show no difference.
        """
        before = counter(a, "completions")
        with counting_calls(a, "rxe_poll_cq", "rxe_req_notify_cq") as calls:
            a.put(b.nid, 1, count=30).check()
        completions = counter(a, "completions") - before
        return calls["rxe_poll_cq"] - calls["rxe_req_notify_cq"] - completions

    a.run(b.nid, "mix", 16384, count=60, depth=2).check()
    wait_for(lambda: spins() > 30, "more than one idle poll for each PUT")
    states = "ps -e -o state=,comm= | grep kiblnd_sd"
    wait_for(lambda: "R " not in a.guest.sh(states), "the schedulers to sleep")
    a.tune(busy_poll=0)
    assert spins() <= 0
    exchange(a, b)
