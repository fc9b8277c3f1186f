# SPDX-License-Identifier: GPL-2.0
"""Today's module against the released one, as during a site's rolling upgrade."""

from bed import parallel, release, test
from standin import INLINE_LIMIT, MIB, Shape, attach

from ._standin import reset


def move_everything(node, other):
    for size in 0, INLINE_LIMIT, INLINE_LIMIT + 1, 16384, MIB:
        assert node.put(other.nid, size).check().length == size
        assert node.get(other.nid, size).check().length == size

    # Only a peer whose trailer was understood is asked for this with a GET_REQ.
    before = other.counters().rdma_requests
    assert node.get(other.nid, 50_000, remote=Shape(limit=12_345)).check().length == 12_345
    assert other.counters().rdma_requests == before + 1


@test(timeout=release.TIMEOUT)
@test(timeout=release.TIMEOUT, fabric="siw", suffix="siw")
def each_side_dials(bed):
    """The two agree on a depth and on features, and move verified data, summed or not."""
    old = attach(bed, bed[1]).load(release.module(bed[1].system.kernel))
    new = attach(bed, bed[0]).load()
    old.up(peer_credits=8)
    new.up(peer_credits=16)
    pairs = (new, old), (old, new)
    for dialler, other in pairs:
        dialler.tune(cksum=1)
        other.tune(cksum=0)
        dialler.put(other.nid, 1).check()
        for pair in pairs:
            move_everything(*pair)
        flood = {"count": 40, "depth": 24, "greedy": True}
        parallel(lambda n, flood=flood: n[0].run(n[1].nid, "mix", 32768, **flood).check(), pairs)

        # One connection has carried it all.
        for node, side in (dialler, "dialled"), (other, "accepted"):
            (connection,) = node.state("connections")["connections"]
            assert (connection["side"], connection["queue_depth"]) == (side, 8)
            assert not connection["messages_failed"]
        reset(new, old)


@test(timeout=release.TIMEOUT)
def gpu_sink(bed):
    """The release puts small bulk reads inside messages. They reach a GPU all the same."""
    old = attach(bed, bed[1]).load(release.module(bed[1].system.kernel))
    new = attach(bed, bed[0]).load()
    for node in old, new:
        node.up()
    old.reach(new.nid)
    for size in 1, 4096, 32768:
        assert old.put(new.nid, size, remote=Shape(gpu=True), portal=8).check().length == size
    assert (new.counters().rdma_requests, new.counters().gpu_maps) == (0, 3)
