# SPDX-License-Identifier: GPL-2.0
"""A client whose memory is all dirty, and so has none until the driver has moved its data."""

import errno
import time

from bed import Skip, test, wait_for
from exhaust import exhausted
from standin import MIB, Health, Shape, start

from ._standin import causes

KIB = 1 << 10
REFUSED = {(errno.ENOMEM, Health.REMOTE_ERROR)}


def served(node):
    counters = node.counters()
    return counters.puts + counters.gets


@test(cases={"srq": 1, "rq": 0})
def writeback_after_idling(bed, use_srq):
    """With its idle buffers freed, a node still sends, answers, and is read from and written to."""
    client, server = start(bed, use_srq=use_srq)
    client.reach(server.nid)
    # Idle memory is looked for every 10 s, and freed the second time that it is found.
    time.sleep(22)
    before = served(server)
    server.policy("hold", count=4)
    own = client.send(server.nid, "mix", 128 * KIB, count=64, depth=4, patience=120)
    server.wait_parked(4)
    with exhausted(client.guest):
        server.release()
        for size in 2 * KIB, 32 * KIB, MIB:
            server.get(client.nid, size, count=8, depth=8).check()
            server.put(client.nid, size, count=4, depth=4).check()
        wait_for(lambda: served(server) == before + 64, "the client's own messages")
    own.wait().check()
    assert not causes(client)


@test(cases={"burst": "accept", "held": "delay"})
def shared_queue_cannot_grow(bed, policy):
    """The only scheduler does not wait for more receive buffers, when a burst comes or is held."""
    client, server = start(bed, up=False, use_srq=1, conns_per_peer=4)
    for node in client, server:
        node.up(peer_credits=32)
    server.put(client.nid, 1, count=8).check()
    client.policy(policy, seconds=0.2)
    with exhausted(client.guest):
        server.put(client.nid, 1, count=512, depth=128, greedy=True).check()
        server.get(client.nid, MIB).check()
    assert not causes(client)


@test()
def beyond_the_reserve(bed):
    """Bounce pages, and messages beyond 512, are refused, and hold up none that are under way."""
    client, server = start(bed)
    client.reach(server.nid)
    server.policy("hold", count=600)
    own = client.send(server.nid, "put", 1, count=600, depth=600, greedy=True, ack=False)
    server.wait_parked(1)
    with exhausted(client.guest):
        refused = server.get(client.nid, MIB, count=4, depth=4)
        # Not always all four: the kernel may free a page while they wait.
        assert refused.errors == REFUSED
        server.policy("accept")
        server.release()
        wait_for(lambda: served(server) > 600, "the client's own messages")
        server.get(client.nid, MIB, count=4, depth=4).check()
        refused = server.put(client.nid, MIB // 2, remote=Shape(fragment=4000, holes=True))
        assert refused.errors == REFUSED
    own.wait().check()
    assert not causes(client)
    assert not client.counters().local_faults


@test(cases={"ordinary": False, "vmflush": True})
def marked_by_reclaim(bed, vmflush):
    """Beyond 512 messages, those that LNet says are to free memory are still sent."""
    # Messages that end in a batch leave only one idle descriptor, so the next have to allocate.
    client, server = start(bed, ntx=1)
    client.reach(server.nid)
    before = served(server)
    server.policy("hold", count=8)
    options = {"greedy": True, "ack": False, "patience": 120, "vmflush": vmflush}
    own = client.send(server.nid, "put", 1, count=1100, depth=1000, workers=True, **options)
    server.wait_parked(1)
    with exhausted(client.guest):
        server.policy("accept")
        server.release()
        wait_for(lambda: served(server) >= before + 1000, "the first thousand")
    errors = own.wait().errors
    assert errors == (set() if vmflush else {(errno.ENOMEM, Health.OK)})


@test()
def dialling_waits_for_nothing(bed):
    """The thread that runs every timer gives up an attempt for which there is no memory."""
    client, server = start(bed)
    client.reach(server.nid)
    stranger = client.send("10.0.0.99@o2ib", "put", 1, seconds=3600)
    with exhausted(client.guest):
        client.guest.wait_log("cannot make a connection")
        server.get(client.nid, MIB).check()
    assert not stranger.stop().ok


@test(kernel="plain")
def only_direct_reclaim_helps(bed):
    """With the page cache full and kswapd behind, no message of a busy node fails."""
    if not (bed[0].system.kernel.build / "source/mm/shrinker.c").exists():
        raise Skip("needs the plain or the debug kernel")
    client, server = start(bed)
    client.reach(server.nid)
    before = served(server)
    server.policy("hold", count=8)
    options = {"greedy": True, "ack": False, "patience": 120}
    own = client.send(server.nid, "put", 1, count=2000, depth=1000, **options)
    server.wait_parked(1)
    with exhausted(client.guest, reclaimable=True):
        server.policy("accept")
        server.release()
        server.put(client.nid, MIB // 2, remote=Shape(fragment=4000, holes=True), count=8).check()
        wait_for(lambda: served(server) == before + 2000, "every message", 30)
    own.wait().check()
