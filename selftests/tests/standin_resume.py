# SPDX-License-Identifier: GPL-2.0
"""Between two nodes with this driver, a broken connection fails no message."""

import time
from contextlib import suppress
from random import SystemRandom

from bed import test, wait_for
from bed.util import number
from lustre.network import Shaper
from peer import listing
from standin import Shape, start

from ._resume import (
    BULK,
    GPU,
    HOLES,
    PATIENT,
    PULLING,
    cut,
    cut_under_load,
    endless,
    finish_once,
    held_peers,
    mixed_load,
    moving,
    served,
    settle,
    wait_count,
    wait_held,
)
from ._standin import counter, exchange, fault_test, reset, wait_connections
from .standin_sweep import sweep

STEP = 10


@fault_test(always_both=True)
def cuts(bed, queues):
    """Queue pairs fail under load, at either end."""
    a, b = start(bed, **queues, **PATIENT)
    a.reach(b.nid)
    before, jobs = served(a, b), mixed_load(a, b)
    cut_under_load(a, b, jobs, 6)
    finish_once(a, b, jobs, before)
    bed.note(f"{counter(a, 'messages_resent') + counter(b, 'messages_resent')} messages resent")
    assert counter(a, "messages_resent") + counter(b, "messages_resent")


@test()
def outage(bed):
    """The link is silent for longer than the adapter retries."""
    links = [Shaper(guest) for guest in bed]
    a, b = start(bed, retry_count=2, **PATIENT)
    exchange(a, b)
    before, jobs = served(a, b), mixed_load(a, b)
    with links[0]("loss 100%"), links[1]("loss 100%"):
        wait_held(a, b.nid)
        time.sleep(1)
    returned = time.monotonic()
    moving(jobs)
    bed.note(f"traffic went on {time.monotonic() - returned:.2f} s after the link")
    finish_once(a, b, jobs, before)
    assert counter(a, "breaks_resumed") and counter(b, "breaks_resumed")


@fault_test()
def special_memory(bed, queues):
    """Pulled PUTs, GPU sinks and sinks with bounce pages go on too."""
    a, b = start(bed, **queues, **PULLING, **PATIENT)
    exchange(a, b)
    before = served(a, b)
    kinds = [
        (a, b, "put", BULK, {}),
        (b, a, "put", BULK, {"remote": HOLES}),
        (a, b, "put", BULK, {"remote": GPU}),
        (b, a, "put", BULK, {"local": GPU, "remote": GPU}),
        (a, b, "put", 3000, {"remote": GPU}),
        (b, a, "get", BULK, {"local": GPU}),
        (a, b, "get", BULK, {"local": HOLES}),
        (b, a, "put", BULK, {"local": HOLES, "remote": HOLES}),
    ]
    jobs = moving([endless(*kind, depth=1, **options) for *kind, options in kinds])
    cut_under_load(a, b, jobs, 3)
    finish_once(a, b, jobs, before)
    for node in a, b:
        assert counter(node, "pulls_sent")
        assert 0 < node.counters().gpu_maps == node.counters().gpu_unmaps


@test()
def several_connections(bed):
    """Each connection to a peer has a session of its own, and none is added or lost."""
    a, b = start(bed, conns_per_peer=3, **PATIENT)
    a.reach(b.nid)
    for node in a, b:
        wait_connections(node, 3)
    # A session can be resumed once the dialler's greeting has arrived.
    wait_for(lambda: all("resume" in x["features"] for x in listing(b, "connections")), "greetings")
    before, jobs = served(a, b), mixed_load(a, b, sizes=(BULK,))
    cut_under_load(a, b, jobs, 3, connections=3)
    finish_once(a, b, jobs, before)
    assert len(a.connections()) == len(b.connections()) == 3


@fault_test(always_both=True)
def requests_that_lnet_holds(bed, queues):
    """LNet can answer a request during a hold, or any number of breaks later."""
    link = Shaper(bed[1])
    a, b = start(bed, **queues, **PULLING, **PATIENT)
    exchange(a, b)
    kinds = [("put", 100), ("put", 20_000), ("put", BULK), ("get", 100), ("get", BULK)]
    plain = Shape()

    def park(node, peer):
        """Have LNet hold a request for each of the connection's eight credits."""
        peer.policy("hold", count=8)
        jobs = [node.send(peer.nid, *kind, patience=50) for kind in kinds]
        for local, remote in (HOLES, plain), (HOLES, HOLES), (plain, GPU):
            jobs.append(node.send(peer.nid, "put", BULK, local=local, remote=remote, patience=50))
        peer.wait_parked(8)
        return jobs

    for node, peer in (a, b), (b, a):
        for breaks in 1, 4:
            before, jobs = served(a, b), park(node, peer)
            for index in range(breaks):
                cut(*((a, b), (b, a))[index % 2])
                peer.release(1)
            peer.release()
            for job in jobs:
                job.wait()
            finish_once(a, b, jobs, before)

        before, jobs = served(a, b), park(node, peer)
        with link("loss 100%"):
            peer.cut(node.nid)
            wait_held(peer, node.nid)
            assert peer.release() == 8
        for job in jobs:
            job.wait()
        finish_once(a, b, jobs, before)


@test()
def idle(bed):
    """Nobody dials after an idle connection breaks, until either side has something to send."""
    a, b = start(bed, **PATIENT)
    a.reach(b.nid)
    for count, (node, peer) in enumerate(((a, b), (b, a)), 1):
        settle(a, b)
        a.cut(b.nid)
        wait_held(a, b.nid)
        wait_held(b, a.nid)
        time.sleep(0.5)
        assert not a.resources()["queue_pairs"] and not b.resources()["queue_pairs"]
        node.put(peer.nid, BULK).check()
        assert counter(a, "breaks_resumed") == counter(b, "breaks_resumed") == count

    # One side's hold has ended and the other's has not, so a new session begins.
    for node, peer in (a, b), (b, a):
        expired, errors = counter(peer, "holds_expired"), peer.guest.dmesg().count("gave up")
        peer.tune(resume_timeout=1)
        node.cut(peer.nid)
        wait_count(peer, "holds_expired", expired + 1)
        peer.tune(**PATIENT)
        node.put(peer.nid, BULK).check()
        assert not held_peers(a) + held_peers(b)
        assert peer.guest.dmesg().count("gave up") == errors, "an idle hold's end is no error"


@test(fabric="siw")
def not_on_iwarp(bed):
    """A completion on iWARP does not prove that a message has arrived, so nothing is held."""
    a, b = start(bed, **PATIENT)
    exchange(a, b)
    for node in a, b:
        (features,) = {each["features"] for each in listing(node, "connections")}
        assert "sequence" in features and "resume" not in features


def sweep_resume(bed, queues, share):
    link = Shaper(bed[0])
    a, b = start(bed, timeout=10, resume_timeout=3, **queues)
    jobs = []

    def prepare():
        """Lose requests, an offer and writes, on a connection that has yet to notice."""
        reset(a, b)
        a.reach(b.nid)
        a.policy("hold", count=2)
        jobs[:] = [b.send(a.nid, op, BULK, patience=1) for op in ("put", "get")]
        a.wait_parked(2)
        with link("loss 100%"):
            a.release()
            jobs.extend(a.send(b.nid, op, BULK, local=HOLES, patience=1) for op in ("put", "get"))

    def resume():
        # Unless the adapter has retried first, or a failed call has closed the connection.
        with suppress(OSError):
            a.cut(b.nid)
        assert not any(job.wait().corrupt for job in jobs)

    prepare()
    for victim, role in (a, "initiator"), (b, "other side"):
        bed.note(f"{role}: {sweep(victim, resume, prepare, share)}")
    resume()
    exchange(a, b)
    assert counter(a, "messages_resent")


@fault_test(timeout=900)
def some_calls_fail(bed, queues):
    """Every tenth allocation or verb of a resumption fails in turn. SEED= says which tenth."""
    seed = number("SEED", SystemRandom().randrange(STEP), least=0)
    bed.note(f"SEED={seed}")
    sweep_resume(bed, queues, slice(seed % STEP, None, STEP))


@fault_test(timeout=3600, on_request=True)
def every_call_fails(bed, queues):
    """Every allocation and verb of a resumption fails in turn."""
    sweep_resume(bed, queues, slice(None))
