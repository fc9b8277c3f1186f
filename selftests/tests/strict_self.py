# SPDX-License-Identifier: GPL-2.0
"""The strict adapter itself: it does what the other tests take for granted."""

import time

from bed import RAILS, test, wait_for
from standin import MIB, start
from strict import Adapter, Event

from ._standin import causes, exchange, load, refusal, stop, wait_closed
from ._strict import held_gets


@test(adapter="mlx5")
def counts(bed):
    """Verbs, objects and mappings are counted, and handlers run in a hard interrupt."""
    adapter = Adapter(bed[0])
    idle = adapter.state()
    assert not any((idle.pds, idle.cqs, idle.qps, idle.regions, idle.mappings, idle.interrupts))
    a, b = start(bed)
    a.put(b.nid, MIB).check()
    a.get(b.nid, MIB).check()
    state = adapter.state()
    assert (state.pds, state.cqs, state.qps, state.running_qps) == (1, 1, 1, 1)
    assert state.calls["create_qp"] == 1
    assert state.calls["map_sg"] == 2
    assert state.regions == state.calls["alloc_mr"] == a.resources()["regions"]
    assert state.peak_write_bytes == MIB
    assert state.mappings and state.interrupts


@test(adapter="mlx5", topology=RAILS)
def failing_verbs(bed):
    """A verb fails as often as asked, on one adapter only."""
    a, b = start(bed)
    a1, b1 = (node.up("eth1").nid for node in (a, b))
    first, second = Adapter(bed[0]), Adapter(bed[0], 1)
    first.fail("create_qp", 2)
    a.put(b1, source=a1).check()
    assert a.put(b.nid).failed
    a.reach(b.nid)
    assert (first.state().calls["create_qp"], first.state().failed["create_qp"]) == (3, 2)
    assert not any(second.state().failed.values())
    assert refusal(first.fail, "no_such_verb") == refusal(first.delay, "post_send", 1)


@test(adapter="mlx5")
def slow_verbs(bed):
    """A verb takes as long as asked, and a stuck one returns when it is let go."""
    a, b = start(bed)
    adapter = Adapter(bed[0])
    adapter.delay("create_cq", 1)
    assert a.put(b.nid).check().seconds >= 1
    with adapter.stuck("destroy_qp"):
        a.disconnect()
        adapter.wait(lambda state: state.waiting["destroy_qp"], "a stuck call")
        time.sleep(0.5)
        assert adapter.state().qps == 1
    wait_closed(a)
    assert not adapter.state().qps


@test(adapter="mlx5")
def stalls_and_masks(bed):
    """A stalled adapter receives and sends nothing; a masked one does not interrupt."""
    a, b = start(bed)
    exchange(a, b)
    adapter = Adapter(bed[0])
    for holding in adapter.stalled, adapter.masked:
        time.sleep(0.2)
        before = a.counters().puts
        with holding():
            job = b.send(a.nid, "put", 10)
            assert not job.poll(0.5).done
            assert a.counters().puts - before == (holding == adapter.stalled)
        job.wait().check()


@test(adapter="mlx5")
def failed_completions(bed):
    """Failed completions are scrambled, and the driver fails just what was in flight."""
    a, b = start(bed, use_srq=0)
    adapter = Adapter(bed[0])
    job = held_gets(a, b)
    adapter.flush()
    assert job.wait().failed == 4
    assert adapter.state().scrambled
    b.release()
    jobs = load(a, b, size=16384)
    for _ in range(5):
        adapter.flush()
        for each in jobs:
            each.progress(4)
    stop(jobs)
    assert a.kept(free=True) == (4, 0)


@test(adapter="mlx5", cases={"rq": {"use_srq": 0}, "srq": {"use_srq": 1}})
def queue_events(bed, parameters):
    """Events reach the handlers of queues: bad news closes a connection, and the rest does not."""
    a, b = start(bed, **parameters)
    adapter = Adapter(bed[0])
    exchange(a, b)
    adapter.interrupt()
    adapter.event(Event.SRQ_LIMIT_REACHED, "srq")
    for event in Event.COMM_EST, Event.SQ_DRAINED, Event.PATH_MIG:
        adapter.event(event, "qp")
    exchange(a, b)
    assert not causes(a)
    for event, to in (Event.QP_FATAL, "qp"), (Event.CQ_ERR, "cq"):
        adapter.event(event, to)
        wait_closed(a, b)
        exchange(a, b)


@test(adapter="mlx5")
def removal(bed):
    """An unplugged adapter goes, with RTNL held or not, and a new one can take its place."""
    guest = bed[0]
    for under_rtnl in False, True:
        Adapter(guest).unplug(under_rtnl=under_rtnl)
        assert not guest.sh("ls /sys/class/infiniband")
        guest.add_rdma()
    wait_for(lambda: "state ACTIVE" in guest.sh("rdma link"), "the port")
    exchange(*start(bed))
