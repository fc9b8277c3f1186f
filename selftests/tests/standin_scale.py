# SPDX-License-Identifier: GPL-2.0
"""RS3: thousands of connections in one guest."""

import re
import time

from bed import wait_for
from standin import start

from ._standin import fault_test

NETS, PER_PEER = 16, 125
CONNECTIONS = NETS * PER_PEER
BUDGET_KIB = 256
"""Per connection at the default peer_credits, the soft-RoCE queue pair included."""


def free_kib(node):
    """Return free memory, counting the per-CPU page lists that MemFree leaves out."""
    node.guest.write("/proc/sys/vm/drop_caches", "3")
    listed = sum(map(int, re.findall(r"count: +(\d+)", node.guest.read("/proc/zoneinfo"))))
    return int(re.search(r"MemFree: +(\d+)", node.guest.read("/proc/meminfo"))[1]) + 4 * listed


@fault_test(kernel="plain", memory=2048, timeout=600)
def two_thousand_connections(bed, parameters):
    a, b = start(bed, up=False, **parameters)
    a.tune(use_privileged_port=0)
    pairs = [(a.up(net=n, conns_per_peer=PER_PEER).nid, b.up(net=n).nid) for n in range(NETS)]
    idle = free_kib(b)

    began = time.monotonic()
    for count, (ours, theirs) in enumerate(pairs, 1):
        a.reach(theirs, source=ours)
        wait_for(lambda n=theirs: len(b.connections(n)) == PER_PEER, f"net {count} to connect")
    bed.note(f"{CONNECTIONS} connections in {time.monotonic() - began:.1f} s")
    for ours, theirs in pairs:
        a.put(theirs, 100, source=ours, count=PER_PEER, depth=8).check()
    used = idle - free_kib(b)
    bed.note(f"{used / CONNECTIONS:.0f} KiB for each")
    assert used < BUDGET_KIB * CONNECTIONS

    began = time.monotonic()
    assert len(b.state("connections")["connections"]) == CONNECTIONS
    bed.note(f"listed in {time.monotonic() - began:.1f} s")

    began = time.monotonic()
    for ours, _ in pairs:
        a.disconnect(nid=ours)
    wait_for(lambda: not b.resources()["queue_pairs"], "the connections to close", 300)
    bed.note(f"closed in {time.monotonic() - began:.1f} s")
    wait_for(lambda: idle - free_kib(b) < used / 20, "the memory to return", interval=1)
