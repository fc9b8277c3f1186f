# SPDX-License-Identifier: GPL-2.0
"""Resuming on adapters that treat a failed queue pair worse than soft-RoCE does."""

import itertools

from bed import test, wait_for
from lustre.network import Shaper
from peer import Feature, listing
from standin import MIB, Shape, start
from strict import Adapter, on_profiles

from ._resume import (
    BULK,
    HOLES,
    KEEP,
    PATIENT,
    PULLING,
    cut,
    cut_under_load,
    endless,
    finish_once,
    moving,
    served,
    settle,
)
from ._standin import counter, exchange, fault_test, reset, stop

SCATTERED = MIB // 8
"""A source of this size is registered, unless its pages are neighbours and there is no DMA."""


def registered_load(a, b):
    kinds = (a, b, "put", SCATTERED), (a, b, "get", SCATTERED), (b, a, "mix", SCATTERED // 4)
    return moving([endless(*kind, depth=2) for kind in kinds])


def many_cuts(bed, count):
    a, b = start(bed, **PATIENT)
    a.put(b.nid, SCATTERED).check()
    assert Adapter(bed[0]).state().registrations or bed.adapter == "hfi1"
    before, jobs = served(a, b), registered_load(a, b)
    cut_under_load(a, b, jobs, count)
    finish_once(a, b, jobs, before)
    bed.note(f"{counter(a, 'messages_resent') + counter(b, 'messages_resent')} messages resent")


@on_profiles(("mlx5", "hfi1", "irdma", "qedr"))
def cuts(bed):
    """Queue pairs fail under load, with registered sources."""
    many_cuts(bed, 3)


@on_profiles(("mlx5", "mlx5_ib", "hfi1", "irdma", "qedr"), on_request=True)
def fifty_cuts(bed):
    """The same, for longer."""
    many_cuts(bed, 50)


@on_profiles(("bnxt_re",))
@on_profiles(("mlx5", "mlx5_ib", "hfi1", "irdma", "qedr"), on_request=True)
def retries_run_out(bed):
    """An outage is a break, whichever event the adapter raises for it."""
    links = [Shaper(guest) for guest in bed]
    a, b = start(bed, retry_count=2, **PATIENT)
    exchange(a, b)
    before, jobs = served(a, b), registered_load(a, b)
    with links[0]("loss 100%"), links[1]("loss 100%"):
        wait_for(lambda: not a.connections() and not b.connections(), "the break")
    finish_once(a, b, moving(jobs), before)


@test(adapter="bnxt_re")
def cuts_that_lose_receives(bed):
    """Stopping a busy queue pair can lose acknowledged messages, but corrupts or repeats none."""
    a, b = start(bed, **PATIENT)
    a.reach(b.nid)
    before = served(a, b)
    kinds = (a, b, "put"), (b, a, "put"), (a, b, "get")
    jobs = moving([endless(*kind, SCATTERED, depth=2, patience=1) for kind in kinds])
    for node, peer in (a, b), (b, a), (a, b):
        node.cut(peer.nid)
        moving(jobs)
    reports = stop(jobs)
    assert served(a, b) - before <= sum(report.issued for report in reports)
    bed.note(f"{counter(a, 'breaks_resumed')} of 3 breaks resumed")


@on_profiles(("mlx5", "hfi1"))
def flushed_keys(bed):
    """Flushed registrations and invalidations have taken effect on hfi1, and not on mlx5."""
    # Without remote invalidation, a sink invalidates its own key.
    features = int(Feature.ALL & ~Feature.REMOTE_INVALIDATE & ~Feature.PULL | Feature.RESUME)
    a, b = start(bed, features=features, **PATIENT)
    exchange(a, b)
    adapter, before = Adapter(bed[0]), served(a, b)
    b.policy("hold", count=1)
    jobs = [a.send(b.nid, "get", BULK)]
    b.wait_parked(1)
    # Without DMA, pages are scattered for certain only if they are all the same one.
    shape = Shape(unchecked=bed.adapter == "hfi1")
    adapter.zero()
    with adapter.stalled():
        b.release()
        jobs.append(b.send(a.nid, "get", SCATTERED, local=shape, remote=shape))
        jobs += b.send(a.nid, "put", BULK), a.send(b.nid, "get", BULK, local=HOLES)
        adapter.wait(lambda x: x.registrations == 3 and x.invalidations, "every key to change")
        cut(b, a)
        assert adapter.state().calls["dereg_mr"] >= 4
    for job in jobs:
        job.wait()
    finish_once(a, b, jobs, before)

    # Every region can still be used.
    a.get(b.nid, SCATTERED, count=16, depth=8).check()
    b.get(a.nid, SCATTERED, count=16, depth=8).check()


def at_each_success(bed, a, b, queue, check, kinds):
    """Run each kind of operation, with a failure at each of its successes on `queue` in turn."""
    points = 0
    for (op, size, options), guest in itertools.product(kinds, bed):
        adapter = Adapter(guest)
        for nth in itertools.count(1):
            forgotten, before = adapter.state().forgotten, served(a, b)
            adapter.fail_at(queue, nth)
            job = a.send(b.nid, op, size, **options)
            job.wait()
            settle(a, b)
            adapter.fail_at(queue, 0)
            check(job, before)
            if adapter.state().forgotten == forgotten:
                break
            points += 1
            # An idle session is resumed only now.
            a.reach(b.nid)
    bed.note(f"{points} points")
    assert points >= len(kinds)


KINDS = [("put", 10, {}), ("put", BULK, {}), ("put", BULK, {"local": HOLES}), ("get", BULK, {})]


@test(adapter="mlx5")
@on_profiles(("hfi1", "irdma", "qedr"), on_request=True)
def successes_are_flushed(bed):
    """A send, read or invalidation that has succeeded is reported as flushed, at every point."""
    a, b = start(bed, **PULLING, **PATIENT)
    exchange(a, b)
    at_each_success(bed, a, b, "send", lambda job, was: finish_once(a, b, [job], was), KINDS)


@test(adapter="mlx5")
def receives_are_flushed(bed):
    """A receive is flushed unacknowledged. Only one that has invalidated a key fails a transfer."""
    features = int(Feature.ALL & ~Feature.REMOTE_INVALIDATE | Feature.RESUME)
    a, b = start(bed, features=features, **PATIENT)
    exchange(a, b)
    at_each_success(bed, a, b, "receive", lambda job, was: finish_once(a, b, [job], was), KINDS)

    # The GET_DONE kills the sink's key, so the repeated write is refused.
    for node in a, b:
        node.tune(**PULLING)
    reset(a, b)
    a.reach(b.nid)
    settle(a, b)
    b.policy("hold", count=1)
    job = a.send(b.nid, "get", BULK, local=KEEP)
    b.wait_parked(1)
    Adapter(bed[0]).fail_at("receive", 1)
    b.release()
    assert job.wait().failed
    exchange(a, b)
    assert a.kept(free=True) == (1, 0)


@fault_test(adapter="mlx5")
def acknowledged_receives_are_flushed(bed, queues):
    """Messages that were acknowledged and then lost end the session, and fail what awaits them."""
    # Without echoes nothing polls a queue that does not interrupt.
    features = int(Feature.ALL & ~Feature.ECHO | Feature.RESUME)
    a, b = start(bed, features=features, **queues, **PATIENT)
    exchange(a, b)
    adapter, before = Adapter(bed[1]), served(a, b)
    with adapter.masked():
        job = a.send(b.nid, "get", BULK, local=KEEP)
        a.put(b.nid, 10, ack=False).check()
        adapter.flush(forget=True)
    assert job.wait().failed
    assert any("that it then lost" in each["reason"] for each in listing(a, "history"))
    assert served(a, b) == before
    exchange(a, b)
    assert a.kept(free=True) == (1, 0)


@on_profiles(("irdma",))
@on_profiles(("qedr", "mlx5"), on_request=True)
def late_flushes(bed):
    """A session resumes although its old queue pair reports no flush, and cannot be destroyed."""
    a, b = start(bed, **PATIENT)
    exchange(a, b)
    adapter, before, jobs = Adapter(bed[0]), served(a, b), registered_load(a, b)
    adapter.withhold_flushes()
    cut(b, a)
    adapter.calm()
    finish_once(a, b, moving(jobs), before)


@test(adapter="mlx5")
def verbs_fail(bed):
    """A verb that fails during a resumption costs another attempt, or at most the session."""
    a, b = start(bed, **PATIENT)
    adapter = Adapter(bed[0])
    harmless = ("destroy_qp", "create_qp", "modify_qp")
    for verb in *harmless, "dereg_mr", "map_mr_sg", "post_send":
        exchange(a, b)
        failed = adapter.state().failed[verb]
        with adapter.stalled():
            registrations = adapter.state().registrations
            jobs = [a.send(b.nid, "get", BULK, local=KEEP, patience=1)]
            jobs.append(b.send(a.nid, "get", SCATTERED))
            adapter.wait(lambda x, n=registrations: x.registrations == n + 2, "both registrations")
            adapter.fail(verb, 1)
            b.cut(a.nid)
            adapter.wait(lambda x, v=verb, n=failed: x.failed[v] > n, f"{verb} to fail")
        reports = [job.wait() for job in jobs]
        assert not any(report.corrupt for report in reports)
        assert verb not in harmless or not any(report.failed for report in reports)
    exchange(a, b)
    assert a.kept(free=True)[1] == 0
