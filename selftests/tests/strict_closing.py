# SPDX-License-Identifier: GPL-2.0
"""What a closing connection tells its senders, and how long that takes."""

import time

from bed import test, wait_for
from lustre.network import Shaper
from peer import face, listing
from standin import start
from strict import Adapter, on_profiles

from ._standin import exchange, wait_closed, wait_connections

UNACKED = {"ack": False, "greedy": True}


@on_profiles(("hfi1", "bnxt_re"))
def without_the_last_wqe_event(bed):
    """Busy connections that fail together wait for that event together, not 100 ms each."""
    count = 100
    a, b = start(bed, use_srq=1, conns_per_peer=count, resume_timeout=0)
    a.reach(b.nid)
    wait_connections(a, count)
    adapter = Adapter(bed[0])
    with adapter.stalled():
        job = a.send(b.nid, "put", 100, count=count, depth=count, **UNACKED)
        began = time.monotonic()
        adapter.flush()
        assert job.wait().failed == count
    took = time.monotonic() - began
    bed.note(f"{count} connections in {took:.1f} s")
    assert took < count * 0.1 / 2


@test(adapter="mlx5")
def part_of_a_chain_arrives(bed):
    """Of PUTs that leave with one doorbell, those that the peer has received succeed."""
    a, b = start(bed, features=0)
    a.reach(b.nid)
    before, adapter = b.counters().puts, Adapter(bed[0])
    b.policy("hold")
    job = a.send(b.nid, "put", 100, count=16, depth=16, **UNACKED)
    b.wait_parked(8)
    b.policy("accept")
    adapter.stall_after(3)
    b.release()
    wait_for(lambda: b.counters().puts == before + 11, "three more PUTs")
    time.sleep(0.5)
    adapter.flush()
    report = job.wait()
    assert (report.ok, report.failed) == (11, 5)


@test(adapter="bnxt_re")
def successes_are_polled_before_the_stop(bed):
    """PUTs that have completed succeed, on an adapter that forgets that when it is stopped."""
    a, b = start(bed, features=0)
    a.reach(b.nid)
    before = b.counters().puts
    with Adapter(bed[0]).masked():
        job = a.send(b.nid, "put", 100, count=4, depth=4, **UNACKED)
        wait_for(lambda: b.counters().puts == before + 4, "the PUTs")
        time.sleep(0.5)
        a.disconnect()
        job.wait().check()


@test(adapter="mlx5")
def arrivals_outlive_a_local_close(bed):
    """PUTs whose sender has been told of success reach LNet, though the receiver hangs up."""
    a, b = start(bed)
    a.reach(b.nid)
    # Let the receiver's watch for silence end, since that polls.
    time.sleep(3)
    before = b.counters().puts
    with Adapter(bed[1]).masked():
        a.put(b.nid, 16384, count=8, depth=8, **UNACKED).check()
        assert b.counters().puts == before
        b.disconnect()
        wait_closed(b)
    wait_for(lambda: b.counters().puts == before + 8, "the PUTs", 10)


@test(adapter="mlx5")
def arrivals_outlive_an_unfinished_handshake(bed):
    """The same if the receiver hangs up before it has seen the connection established."""
    node, peer = face(bed)
    with Adapter(bed[0]).masked():
        link = peer.dial(establish=False)
        link.post(*(link.small_put(10) for _ in range(8)))
        assert link.flush() == 0
        assert listing(node, "connections")[0]["state"] == "accepting"
        node.del_peer()
        wait_closed(node)
    wait_for(lambda: node.counters().puts == 8, "the PUTs", 10)


@on_profiles(("irdma", "qedr"))
def undrained_queue_pair(bed):
    """A queue pair whose flushes are late is destroyed only with the queue that they will reach."""
    # Every completion queue has a connection to the first peer.
    a, b = start(bed, conns_per_peer=3)
    b.guest.sh("ip address add 10.0.1.1/16 dev eth0")
    other = b.up(address="10.0.1.1").nid
    for count, peer in (3, b.nid), (6, other):
        a.reach(peer)
        wait_connections(a, count)
    adapter = Adapter(bed[0])
    adapter.withhold_flushes()
    a.disconnect(other)
    wait_for(lambda: a.resources()["connections"] == 3, "the connections to go")
    adapter.calm()
    exchange(a, b)
    assert (adapter.state().qps, adapter.state().running_qps) == (6, 3)
    a.disconnect()
    wait_closed(a)


@test(adapter="mlx5")
def few_disconnects_are_repeated(bed):
    """Requests to a dead peer would fill the 128 places that NVIDIA's stack has for a port."""
    _, peers_link = map(Shaper, bed)
    a, b = start(bed, conns_per_peer=50)
    a.reach(b.nid)
    wait_connections(b, 50)
    with peers_link("loss 100%"):
        a.disconnect()
        wait_closed(a)
        # The listener has one too. Two reapers can each take the last place.
        wait_for(lambda: a.resources()["cm_ids"] in {33, 34}, "the others to be given up", 10)
