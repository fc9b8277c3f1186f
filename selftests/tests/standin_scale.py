# SPDX-License-Identifier: GPL-2.0
"""Many connections fit a memory budget, and return the memory when they close."""

import re
import time

from bed import wait_for
from standin import start

from ._standin import fault_test, wait_connections

BUDGET_KIB = 256
"""Per connection at the default peer_credits, the soft-RoCE queue pair included."""


def free_kib(node):
    """Return free memory, counting the per-CPU page lists that MemFree leaves out."""
    node.guest.write("/proc/sys/vm/drop_caches", "3")
    listed = sum(map(int, re.findall(r"count: +(\d+)", node.guest.read("/proc/zoneinfo"))))
    return int(re.search(r"MemFree: +(\d+)", node.guest.read("/proc/meminfo"))[1]) + 4 * listed


def pinned_kib(node):
    return node.resources()["pinned_bytes"] // 1024


def come_and_go(bed, nets, per_peer, in_use, parameters):
    """Open and use connections, close them, and require that `in_use` falls back."""
    total = nets * per_peer
    a, b = start(bed, up=False, use_privileged_port=0, **parameters)
    pairs = [(a.up(net=n, conns_per_peer=per_peer).nid, b.up(net=n).nid) for n in range(nets)]
    idle = in_use(b)

    began = time.monotonic()
    for ours, theirs in pairs:
        a.reach(theirs, source=ours)
        wait_connections(b, per_peer, theirs)
    bed.note(f"{total} connections in {time.monotonic() - began:.1f} s")
    for ours, theirs in pairs:
        a.put(theirs, 100, source=ours, count=per_peer, depth=8).check()
    used = in_use(b) - idle
    bed.note(f"{used / total:.0f} KiB for each")
    assert 0 < used < BUDGET_KIB * total

    began = time.monotonic()
    assert len(b.state("connections")["connections"]) == total
    bed.note(f"listed in {time.monotonic() - began:.1f} s")

    began = time.monotonic()
    for ours, _ in pairs:
        a.disconnect(nid=ours)
    wait_for(lambda: not b.resources()["queue_pairs"], "the connections to close", 300)
    bed.note(f"closed in {time.monotonic() - began:.1f} s")
    wait_for(lambda: in_use(b) - idle < used / 20, "the memory to return", interval=0.5)


@fault_test(always_both=True)
def many_connections(bed, parameters):
    """By the driver's own count of pinned memory, since KASAN holds on to what is freed."""
    come_and_go(bed, 2, 32, pinned_kib, parameters)


@fault_test(kernel="plain", memory=2048, timeout=900, on_request=True)
def two_thousand_connections(bed, parameters):
    """By the guest's free memory."""
    come_and_go(bed, 16, 125, lambda node: -free_kib(node), parameters)
