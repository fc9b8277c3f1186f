# SPDX-License-Identifier: GPL-2.0
"""Delays that the C driver rides out, and so this one must with its default settings."""

import time
from contextlib import contextmanager

from bed import test
from lustre.network import Shaper
from peer import listing
from standin import start
from strict import Adapter, on_profiles

from ._standin import SMP, causes, counter, exchange

LONG = 10
"""Seconds, which is more than echo_timeout=10 would allow."""


@contextmanager
def inside_lnet(node):
    node.policy("stall", seconds=LONG, count=1)
    yield


@contextmanager
def without_buffers(node):
    adapter = Adapter(node.guest)
    adapter.fail("post_srq_recv")
    yield
    adapter.calm()


def rides_out(a, b, trouble):
    """Require that no message fails and no connection closes. Return a's view of b meanwhile."""
    exchange(a, b)
    jobs = [x.send(y.nid, "mix", 65536, depth=8, seconds=3600) for x, y in ((a, b), (b, a))]
    jobs[0].progress(8)
    with trouble:
        time.sleep(LONG - 2)
        (peer,) = listing(a, "peers")
        time.sleep(2)
    for job in jobs:
        job.progress(8).stop().check()
    assert causes(a) == causes(b) == []
    return peer


@test(adapter="mlx5", cases={"inside_lnet": inside_lnet})
@test(
    adapter="mlx5",
    cases={
        "sending_nothing": lambda node: Adapter(node.guest).stalled(),
        "without_buffers": without_buffers,
    },
    on_request=True,
)
def silent_peer(bed, trouble):
    """A peer that says nothing is kept, and shown as silent."""
    a, b = start(bed)
    peer = rides_out(a, b, trouble(b))
    assert peer["silence_seconds"] > 0
    assert trouble is not inside_lnet or peer["echo_acknowledged"]


@test(adapter="mlx5_ib")
def outage(bed):
    """InfiniBand's retries last 13 s, and nothing gives up sooner."""
    shaper, _ = map(Shaper, bed)
    a, b = start(bed)
    peer = rides_out(a, b, shaper("loss 100%"))
    assert not peer["echo_acknowledged"]


@on_profiles(("irdma",), **SMP)
def echoes_fit_a_private_queue(bed):
    """A connection that is held up with every credit in use has buffers for repeated echoes."""
    a, b = start(bed, nscheds=2)
    a.tune(echo_timeout=4)
    exchange(a, b)
    a.policy("hold")
    answers = b.send(a.nid, "get", 8192, count=8, depth=8)
    a.wait_parked(8)
    a.policy("accept")
    b.policy("stall", seconds=LONG, count=1)
    first = a.send(b.nid, "put", 1)
    time.sleep(0.3)
    asked = counter(a, "echoes_sent")
    others = a.send(b.nid, "get", 8192, count=7, depth=7)
    a.release()
    for job in first, others, answers:
        job.wait().check()
    assert counter(a, "echoes_sent") - asked > 2
    assert causes(a) == causes(b) == []


@test(adapter="mlx5")
def slow_acceptor(bed):
    """With Lustre 2.15's timeout, a handshake outlasts InfiniBand's first resend."""
    a, b = start(bed, timeout=16)
    Adapter(bed[1]).delay("create_qp", 7)
    a.put(b.nid, 1).check()
    assert (causes(a), causes(b), counter(a, "connects")) == ([], [], 1)
