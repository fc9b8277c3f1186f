# SPDX-License-Identifier: GPL-2.0
"""An LNet router between nodes of every kind: C, our release, and today's driver."""

from bed import ROUTER, Skip, parallel, release, test
from lustre import Node, Session, both_ways

from ._lustre import PROMPT_ROUTER

KIB = 1 << 10
MIB = 1 << 20
KINDS = {
    "in-the-middle": ("c", "rust", "c"),
    "at-the-ends": ("rust", "c", "rust"),
    "today-to-c": ("rust", "rust", "c"),
    "today-to-release": ("rust", "rust", "release"),
    "release-in-the-middle": ("rust", "release", "c"),
}


def load(guest, kind):
    node = Node(guest, "c" if kind == "c" else "rust")
    if kind == "release":
        if not guest.system.lustre_version.startswith("2.17.0"):
            raise Skip(f"{release.NAME} is tested with Lustre 2.17.0 only")
        module = release.module(guest.system.kernel, guest.lustre)
        node.options(lnet=PROMPT_ROUTER)
        guest.sh(f"modprobe -a lnet rdma_cm && insmod {module}")
    node.load("features=255" if kind == "rust" else "", lnet=PROMPT_ROUTER)
    return node


@test(lustre=True, topology=ROUTER, cases=KINDS, timeout=release.TIMEOUT)
def router(bed, kinds):
    """Verified traffic passes between two nets, with extensions only where both have them."""
    a, middle, c = nodes = parallel(lambda pair: load(*pair), zip(bed, kinds, strict=True))
    gateways = middle.add_net("o2ib", 0), middle.add_net("o2ib1", 1)
    middle.lnetctl("set routing 1")
    a.add_net("o2ib")
    c.nid = c.add_net("o2ib1")
    a.lnetctl(f"route add --net o2ib1 --gateway {gateways[0]}")
    c.lnetctl(f"route add --net o2ib --gateway {gateways[1]}")
    a.wait_reachable(c.nid)
    c.wait_reachable(a.nid)
    with Session(a, c) as session:
        moved = session.run(both_ways(a, c, (KIB, 16 * KIB, 64 * KIB, MIB), loops=1))
    assert middle.counters().routed_bytes >= moved

    for node, kind in zip(nodes, kinds, strict=True):
        for interface in node.state("interfaces")["interfaces"] if kind == "rust" else ():
            ends = kinds[1:] if interface["nid"].endswith("o2ib1") else kinds[:2]
            used = [bool(interface[f"{name}_sent"]) for name in ("eager", "pulls")]
            assert used == [ends == ("rust", "rust")] * 2
