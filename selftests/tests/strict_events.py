# SPDX-License-Identifier: GPL-2.0
"""Events out of order, slow set-up, and a shared receive queue under pressure."""

import time

from bed import test, wait_for
from peer import Type, face, neighbour
from standin import start
from strict import Adapter, Event

from ._standin import causes, exchange
from ._strict import PROMPT


@test(adapter="mlx5")
def port_events_out_of_order(bed):
    """An interface follows what its port says when asked, whichever event came last."""
    a, b = start(bed)
    adapter = Adapter(bed[0])

    def settles(fatal):
        time.sleep(1)
        wait_for(lambda: a.fatal == fatal, f"fatal={fatal}", PROMPT)

    for event in Event.PORT_ACTIVE, Event.PORT_ERR:
        adapter.event(event)
    settles(False)
    adapter.port(active=False)
    for event in Event.PORT_ERR, Event.PORT_ACTIVE:
        adapter.event(event)
    settles(True)
    adapter.port(active=True)
    for event in Event.PORT_ACTIVE, Event.PORT_ERR:
        adapter.event(event)
    settles(False)
    exchange(a, b)


@test(adapter="mlx5")
def failed_port_query(bed):
    """A query that fails says nothing about the port, and is repeated."""
    (a, _), adapter = start(bed), Adapter(bed[0])
    changes = a.interfaces()[0].fatal_changes
    adapter.fail("query_port", 3)
    # A real event would have the RDMA core ask first.
    a.inject("device", Event.LID_CHANGE)
    adapter.wait(lambda state: state.failed["query_port"] == 3, "the queries", PROMPT)
    time.sleep(0.5)
    assert a.interfaces()[0].fatal_changes == changes


@test(adapter="mlx5")
def slow_creation(bed):
    """Attempts that queue behind each other's slow queue pairs do not time out resolving."""
    a, b = start(bed, up=False)
    nets = [(a.up(net=net).nid, b.up(net=net).nid) for net in range(10)]
    Adapter(bed[0]).delay("create_qp", 0.8)
    jobs = [a.send(to, "put", 1, source=source) for source, to in nets]
    for job in jobs:
        job.wait().check()
    assert not causes(a)


@test(adapter="mlx5")
def closed_connections_stop_receiving(bed):
    """A closed connection takes no more shared buffers, however long it waits to be destroyed."""
    a, b = start(bed, up=False, use_srq=1)
    nets = [(a.up(net=net).nid, b.up(net=net).nid) for net in range(3)]
    for source, to in nets:
        a.reach(to, source=source)
    adapter = Adapter(bed[0])
    with adapter.stuck("destroy_qp"):
        a.disconnect(nid=nets[0][0])
        adapter.wait(lambda state: state.waiting["destroy_qp"], "a stuck call")
        a.disconnect(nid=nets[1][0])
        adapter.wait(lambda state: state.running_qps == 1, "the queue pair to stop", PROMPT)
        a.put(nets[2][1], 20_000, source=nets[2][0]).check()


@test(adapter="mlx5")
def noop_flood(bed):
    """NOOPs that overrun the shared queue are the sender's fault, and cost no other peer."""
    node, peer = face(bed, use_srq=1)
    bystander = neighbour(bed, peer).dial()
    flooder = peer.dial()
    assert (bystander.put(1), flooder.put(1)) == (1, 1)
    job = node.send(peer.nid, "put", 9000)
    flooder.take(Type.PUT_REQ)
    with Adapter(bed[0]).masked():
        flooder.post(*[flooder.message(Type.NOOP, credits=0)] * 200)
        time.sleep(3)
    assert bystander.put(9000) == 9000
    assert job.wait(PROMPT).failed
    assert causes(node) == ["protocol_error"]
    assert not node.counters().local_faults
    assert not bystander.closed and not node.fatal


@test(adapter="mlx5", cases={"queue": "srq", "queue_pair": "qp"})
def failed_shared_queue(bed, told):
    """A shared receive queue that has failed gets no new user, wherever that is reported."""
    a, b = start(bed)
    exchange(a, b)
    adapter = Adapter(bed[0])
    made = adapter.state().calls["create_srq"]
    adapter.event(Event.SRQ_ERR, told)
    a.disconnect()
    exchange(b, a)
    assert adapter.state().calls["create_srq"] > made
