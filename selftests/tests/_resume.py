# SPDX-License-Identifier: GPL-2.0
"""What the tests of resuming share."""

import random

from bed import wait_for
from peer import Feature, listing
from standin import MIB, Shape

from ._standin import counter

PATIENT = {"resume_timeout": 50}
"""Parameters with which no hold ends by itself, however busy the host is."""
PULLING = {"features": int(Feature.ALL | Feature.RESUME)}
BULK = 50_000
KEEP = Shape(keep=True)
HOLES = Shape(fragment=3000, holes=True)
GPU = Shape(gpu=True)


def held_peers(node):
    return [each["nid"] for each in listing(node, "peers") if each["state"] == "held"]


def wait_held(node, nid):
    wait_for(lambda: nid in held_peers(node), f"{node} to hold {nid}", interval=0.02)


def wait_count(node, name, least):
    wait_for(lambda: counter(node, name) >= least, f"{name} to be {least}", interval=0.02)


def endless(node, peer, op, size, **options):
    """Start verified traffic that no wait makes give up."""
    return node.send(peer.nid, op, size, **{"depth": 4, "seconds": 3600, "patience": 50} | options)


def moving(jobs, count=4):
    """Wait until each of the jobs has had so many more successes."""
    goals = [job.poll().ok + count for job in jobs]
    for job, goal in zip(jobs, goals, strict=True):
        wait_for(lambda j=job, n=goal: j.poll().ok >= n, "traffic to go on", interval=0.05)
    return jobs


def mixed_load(a, b, sizes=(6000, MIB // 8)):
    """Start traffic of every kind and size each way, and return once it flows."""
    return moving(
        [
            endless(node, peer, "mix", size, seed=size + seed)
            for seed, (node, peer) in enumerate(((a, b), (b, a)))
            for size in sizes
        ]
    )


def cut(node, peer, connections=1):
    """Fail the queue pairs at one end, and wait until both ends have resumed."""
    before = [counter(each, "breaks_resumed") for each in (node, peer)]
    node.cut(peer.nid)
    for each, was in zip((node, peer), before, strict=True):
        wait_count(each, "breaks_resumed", was + connections)


def cut_under_load(a, b, jobs, count, connections=1):
    """Cut at either end, each time after every job has moved."""
    draw = random.Random(1)
    for _ in range(count):
        cut(*draw.choice(((a, b), (b, a))), connections)
        moving(jobs)


def settle(*nodes):
    wait_for(lambda: not any(x.counters().owed for x in nodes), "messages to end", interval=0.02)


def served(*nodes):
    """Count the PUTs and GETs that have reached these nodes' LNet, once all have ended."""
    settle(*nodes)
    return sum(each.puts + each.gets for each in (node.counters() for node in nodes))


def finish_once(a, b, jobs, before):
    """Stop the jobs, and require that each operation succeeded and reached LNet once."""
    issued = sum(job.stop().check().issued for job in jobs)
    assert served(a, b) - before == issued
    for node in a, b:
        assert not counter(node, "holds_expired")
        assert not node.counters().peer_downs
        assert not node.counters().failed
