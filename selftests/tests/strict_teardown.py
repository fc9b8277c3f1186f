# SPDX-License-Identifier: GPL-2.0
"""Teardown ends whatever a verb answers, and frees nothing that the adapter can still reach."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from bed import RAILS, parallel, test, wait_for
from standin import Node, attach, start
from strict import Adapter, Event

from ._standin import exchange, flowing, load, stop, wait_closed
from ._strict import POISON, PROMPT, held_gets

TEARDOWN = {"timeout": 60, **POISON}
PINNING = {"spoils": True, **TEARDOWN}
"""For tests after which the module may be unable to go."""


def verbs(names):
    """Make a test case of each verb."""
    return {name: name for name in names.split()}


def leaky_pair(bed, **parameters):
    """Start two nodes, the first of which may keep what its adapter will not destroy."""
    a, b = Node(bed[0]), attach(bed, bed[1])
    parallel(lambda node: node.load(**parameters).up(), (a, b))
    return a, b


def down(node):
    """Stop the node's net, and require that it is prompt and gives every message back."""
    assert node.down() < PROMPT
    counters = node.counters()
    assert not (node.interfaces() or counters.owed or counters.corrupt)


def call_handlers(adapter):
    adapter.interrupt()
    adapter.event(Event.QP_FATAL, "qp")
    adapter.event(Event.CQ_ERR, "cq")
    adapter.event(Event.SRQ_ERR, "srq")


def leave(node, adapter):
    """Remove the module, unless a queue or a domain that points to it is left; then the adapter."""
    assert not node.kept(free=True)[1]
    state = adapter.state()
    assert node.guest.run("rmmod ko2iblnd", PROMPT, check=False).ok or state.cqs or state.pds
    call_handlers(adapter)
    adapter.unplug(timeout=PROMPT)


@test(adapter="irdma", **TEARDOWN)
def reset_with_live_keys(bed):
    """An adapter that deregisters nothing any more is removed promptly; its sinks come back."""
    a, b = start(bed)
    adapter = Adapter(bed[0])
    job = held_gets(a, b)
    adapter.fail("dereg_mr")
    adapter.unplug(timeout=PROMPT)
    assert job.wait(PROMPT).failed == 4
    b.release()
    a.guest.add_rdma()
    exchange(a, b)
    assert a.kept(free=True) == (4, 0)


@test(adapter="irdma", **PINNING)
def key_that_will_not_die(bed):
    """Pages behind a key that cannot be destroyed come back once no queue pair can use it."""
    a, b = leaky_pair(bed)
    adapter = Adapter(bed[0])
    a1, b1 = (node.up(net=1).nid for node in (a, b))
    a.reach(b1, source=a1)
    job = held_gets(a, b)
    adapter.fail("dereg_mr")
    # The adapter warns if the pages are unmapped while the other connection is open.
    a.disconnect(nid=a.nid)
    adapter.wait(lambda state: state.failed["dereg_mr"], "a refusal", PROMPT)
    time.sleep(1)
    a.down(a1)
    assert job.wait(PROMPT).failed == 4
    b.release()
    down(a)
    leave(a, adapter)


@test(adapter="bnxt_re", cases={"qp": "destroy_qp"}, **PINNING)
@test(adapter="mlx5", cases={"cq": "destroy_cq"}, **PINNING)
def queue_that_will_not_die(bed, verb):
    """A queue that cannot be destroyed may go on calling its handlers; new connections work."""
    a, b = leaky_pair(bed)
    adapter = Adapter(bed[0])
    job = held_gets(a, b)
    adapter.fail(verb)
    a.disconnect()
    adapter.wait(lambda state: state.failed[verb], "a refusal", PROMPT)
    assert job.wait(PROMPT).failed == 4
    b.release()
    call_handlers(adapter)
    exchange(a, b)
    down(a)
    call_handlers(adapter)
    leave(a, adapter)


@test(adapter="mlx5", cases=verbs("modify_qp poll_cq"), **TEARDOWN)
@test(
    adapter="mlx5", cases=verbs("destroy_qp destroy_cq destroy_srq dereg_mr dealloc_pd"), **PINNING
)
def verb_always_fails(bed, verb):
    """Under load connections close and the net stops promptly, and then the adapter goes."""
    a, b = leaky_pair(bed, use_srq=int(verb == "destroy_srq"))
    adapter = Adapter(bed[0])
    held = held_gets(a, b, count=2)
    jobs = load(a, b, size=16384, depth=2)
    adapter.fail(verb)
    with suppress(FileNotFoundError):  # The failures may have closed it already.
        a.disconnect()
    down(a)
    assert adapter.state().failed[verb]
    assert held.wait(PROMPT).failed == 2
    b.release()
    stop(jobs)
    leave(a, adapter)


@test(adapter="mlx5", cases={"rq": {"use_srq": 0}, "srq": {"use_srq": 1}}, **PINNING)
def dead_adapter(bed, parameters):
    """A dead adapter flushes, and refuses all else. Messages end, and its successor is used."""
    a, b = leaky_pair(bed, **parameters)
    adapter = Adapter(bed[0])
    held = held_gets(a, b, count=2)
    jobs = load(a, b, size=16384, depth=2)
    with adapter.masked():
        # A dead adapter has no running queue pair, so none may be made after the flush.
        adapter.fail("create_qp")
        adapter.flush()
        for verb in adapter.state().calls:
            if verb != "poll_cq":
                adapter.fail(verb)
    adapter.event(Event.DEVICE_FATAL)
    adapter.unplug(pause=0.5, timeout=PROMPT)
    assert held.wait(PROMPT).failed == 2
    b.release()
    a.guest.add_rdma()
    stop(flowing(jobs))
    down(a)
    assert a.kept(free=True) == (2, 0)


@test(adapter="bnxt_re", **PINNING)
def queue_pair_that_will_not_stop(bed):
    """Pages stay mapped and lent while a queue pair cannot be stopped; removal still ends."""
    a, b = leaky_pair(bed)
    adapter = Adapter(bed[0])
    job = held_gets(a, b)
    for verb in "modify_qp", "destroy_qp", "dereg_mr":
        adapter.fail(verb)
    a.disconnect()
    adapter.wait(lambda state: state.failed["destroy_qp"], "a refusal", PROMPT)
    assert not job.poll(3).outcomes
    assert adapter.state().running_qps == 1
    b.release()
    adapter.unplug(timeout=PROMPT)


@test(adapter="bnxt_re", **PINNING)
def net_goes_though_a_queue_pair_runs(bed):
    """A net can be deleted around a queue pair that never stops, once that can reach no page."""
    a, b = leaky_pair(bed)
    adapter = Adapter(bed[0])
    job = held_gets(a, b)
    with ThreadPoolExecutor() as pool:
        with adapter.stalled():
            b.send(a.nid, "get", 65536)
            adapter.wait(lambda state: state.writes, "a write")
            for verb in "modify_qp", "destroy_qp":
                adapter.fail(verb)
            a.disconnect()
            deletion = pool.submit(a.down)
            # The write's pages are the adapter's until it has carried that out.
            assert not job.poll(4).outcomes
        assert deletion.result() < 4 + PROMPT
    assert adapter.state().running_qps == 1
    assert not a.counters().owed
    assert job.wait(PROMPT).failed == 4
    b.release()
    leave(a, adapter)


@test(adapter="qedr", cases={"at_once": 0, "after_a_pause": 1}, **TEARDOWN)
def removal_under_rtnl(bed, pause):
    """An adapter's driver that holds RTNL can report its port down and then remove it."""
    a, b = start(bed, timeout=5)
    jobs = load(a, b, size=16384)
    Adapter(bed[0]).unplug(under_rtnl=True, pause=pause, timeout=PROMPT)
    a.guest.add_rdma()
    stop(flowing(jobs))


@test(
    adapter="qedr",
    topology=RAILS,
    cases=verbs("modify_qp destroy_qp destroy_cq dereg_mr"),
    **TEARDOWN,
)
def stuck_close(bed, verb):
    """While a close is stuck on one adapter, another's connections close, finish and return."""
    a, b = start(bed)
    a1, b1 = (node.up("eth1").nid for node in (a, b))
    stuck, other = Adapter(bed[0]), Adapter(bed[0], 1)
    first = held_gets(a, b)
    second = held_gets(a, b, to=b1, source=a1)
    with stuck.stuck(verb):
        a.disconnect(nid=a.nid)
        stuck.wait(lambda state: state.waiting[verb], "a stuck call", PROMPT)
        a.disconnect(nid=a1)
        assert second.wait(PROMPT).failed == 4
        other.wait(lambda state: not state.cqs, "the queues to go", PROMPT)
        a.reach(b1, PROMPT, source=a1)
        other.unplug(timeout=PROMPT)
    assert first.wait(PROMPT).failed == 4
    b.release()
    wait_closed(a)


@test(adapter="mlx5", topology=RAILS, cases=verbs("dealloc_pd query_port"), **TEARDOWN)
def stuck_adapter(bed, verb):
    """While one adapter's removal or query is stuck, another's link is still followed."""
    a, b = start(bed)
    a1, b1 = (node.up("eth1").nid for node in (a, b))
    stuck = Adapter(bed[0])
    exchange(a, b)
    a.reach(b1, source=a1)
    with stuck.stuck(verb):
        if verb == "dealloc_pd":
            removal = a.guest.spawn("echo rxe0 unplug >/sys/kernel/debug/strict/control")
        else:
            stuck.event(Event.SM_CHANGE)
        stuck.wait(lambda state: state.waiting[verb], "a stuck call", 2 * PROMPT)
        for up in False, True:
            a.guest.carrier(1, up=up)
            wait_for(lambda u=up: a.interfaces()[1].fatal != u, "the other link's news", PROMPT)
        a.reach(b1, PROMPT, source=a1)
    if verb == "dealloc_pd":
        removal.wait(PROMPT)
