# SPDX-License-Identifier: GPL-2.0
"""Between two nodes with this driver, a broken connection fails no message."""

import random
import time

from bed import test, wait_for
from lustre.network import Shaper
from standin import MIB, start

from ._standin import exchange, fault_test, flowing

RESUME = {"resume_timeout": -1}


def counter(node, name):
    return sum(interface[name] for interface in node.state("interfaces")["interfaces"])


def load(a, b):
    """Start verified traffic of every kind and size each way, which no wait makes give up."""
    return flowing(
        [
            node.send(peer.nid, "mix", size, depth=4, seconds=3600, patience=50, seed=size + seed)
            for seed, (node, peer) in enumerate(((a, b), (b, a)))
            for size in (6000, MIB // 4)
        ]
    )


@fault_test(always_both=True)
def cuts(bed, queues):
    """Queue pairs fail under load, at either end and at both at once."""
    a, b = start(bed, **queues, **RESUME)
    jobs, draw = load(a, b), random.Random(1)
    for count in range(1, 21):
        node, peer = draw.choice(((a, b), (b, a)))
        before = counter(node, "breaks_resumed")
        node.cut(peer.nid)
        wait_for(lambda n=node, was=before: counter(n, "breaks_resumed") > was, f"resume {count}")
        flowing(jobs)
    for job in jobs:
        job.stop().check()
    bed.note(f"{counter(a, 'messages_resent') + counter(b, 'messages_resent')} messages resent")
    assert counter(a, "messages_resent") and counter(b, "messages_resent")
    assert not counter(a, "holds_expired") and not counter(b, "holds_expired")


@test()
def outage(bed):
    """The link is silent for longer than the adapter retries."""
    links = [Shaper(guest) for guest in bed]
    a, b = start(bed, **RESUME)
    exchange(a, b)
    jobs = load(a, b)
    with links[0]("loss 100%"), links[1]("loss 100%"):
        wait_for(lambda: a.state("peers")["peers"][0]["state"] == "held", "the hold")
        time.sleep(2)
    returned = time.monotonic()
    flowing(jobs)
    bed.note(f"traffic went on {time.monotonic() - returned:.2f} s after the link")
    for job in jobs:
        job.stop().check()
    assert counter(a, "breaks_resumed") and counter(b, "breaks_resumed")
