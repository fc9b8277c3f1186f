# SPDX-License-Identifier: GPL-2.0
"""What the strict_* tests share."""

from standin import MIB, Shape

# Freed memory is overwritten, so that its use shows without KASAN too.
POISON = {"cmdline": "slub_debug=P"}
PROMPT = 10
"""Seconds in which something must end that waits for no timeout."""
GATHER_ENTRIES = {"mlx5": 30, "hfi1": 32, "irdma": 13, "bnxt_re": 6, "qedr": 4}


def held_gets(node, peer, count=4, size=MIB // 16, to=None, **options):
    """Start GETs that the peer leaves unanswered, so that their sinks' keys stay live."""
    to = to or peer.nid
    node.reach(to, **options)
    parked = peer.counters().parked
    peer.policy("hold", count=count)
    job = node.send(to, "get", size, count=count, depth=count, local=Shape(keep=True), **options)
    peer.wait_parked(parked + count)
    return job
