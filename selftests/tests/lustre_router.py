# SPDX-License-Identifier: GPL-2.0
"""An LNet router between nodes of every kind: C, our release, and today's driver."""

from bed import ROUTER, release, test
from lustre import Session, both_ways

from ._lustre import routed

KIB = 1 << 10
MIB = 1 << 20
KINDS = {
    "in-the-middle": ("c", "rust", "c"),
    "at-the-ends": ("rust", "c", "rust"),
    "today-to-c": ("rust", "rust", "c"),
    "today-to-release": ("rust", "rust", "release"),
    "release-in-the-middle": ("rust", "release", "c"),
}


@test(lustre=True, topology=ROUTER, cases=KINDS, timeout=release.TIMEOUT)
def router(bed, kinds):
    """Verified traffic passes between two nets, with extensions only where both have them."""
    a, middle, c = nodes = routed(bed, kinds, "features=511")
    with Session(a, c) as session:
        moved = session.run(both_ways(a, c, (KIB, 16 * KIB, 64 * KIB, MIB), loops=1))
    assert middle.counters().routed_bytes >= moved

    for node, kind in zip(nodes, kinds, strict=True):
        for interface in node.state("interfaces")["interfaces"] if kind == "rust" else ():
            ends = kinds[1:] if interface["nid"].endswith("o2ib1") else kinds[:2]
            assert bool(interface["eager_sent"]) == ("c" not in ends)
            assert bool(interface["pulls_sent"]) == (ends == ("rust", "rust"))
