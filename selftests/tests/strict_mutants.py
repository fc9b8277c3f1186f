# SPDX-License-Identifier: GPL-2.0
"""The strict adapter catches mistakes, made on purpose in a copy of the driver."""

import re

from bed import builds, test, wait_for
from standin import Node

HELPERS = "bindings/helpers.h"
WRONG_DATA = "standin: wrong data"
# A message that was never synced is all zeroes, or whatever the buffer held before.
GARBAGE = "protocol error"


def without(call):
    return HELPERS, rf"\b{call}\(d, [^)]*\)", "(void)0"


MISTAKES = {
    "map": (
        [
            (HELPERS, r"return ib_dma_map_sg\(.*?\)", "return ib_dma_virt_map_sg(d, sg, n)"),
            without("ib_dma_unmap_sg"),
        ],
        r"strict adapter: \w+ing \d+ bytes at \w+, which are not mapped",
    ),
    "unmap": ([without("ib_dma_unmap_sg")], WRONG_DATA),
    "sync_for_device": ([without("ib_dma_sync_single_for_device")], GARBAGE),
    "sync_for_cpu": ([without("ib_dma_sync_single_for_cpu")], GARBAGE),
    "invalidation": (
        [
            ("src/rdma/bulk.rs", r"self\.key == Key::Live", "false"),
            ("src/rdma/send.rs", r"c::IB_WR_SEND_WITH_INV\b", "c::IB_WR_SEND"),
        ],
        r"strict adapter: pages unmapped while key \w+ is live",
    ),
}


@test(adapter="mlx5", cases=MISTAKES, on_request=True, spoils=True, timeout=1800)
def caught(bed, mistake):
    """The mistake passes unnoticed on soft-RoCE, and shows on the strict adapter."""
    edits, symptom = mistake
    module = builds.module(bed[0].system, "standin", edits=edits)

    def get():
        a, b = (Node(guest).load(module, timeout=5) for guest in bed)
        a.up()
        b.up()
        return a, b, a.get(b.nid, 100_000, patience=5)

    bed.each(lambda guest: guest.use_soft_roce())
    *nodes, report = get()
    report.check()
    for node in nodes:
        node.unload()
        assert not node.guest.reports()

    bed.start()
    for guest in bed:
        guest.allow(r"WARNING:.*\[rdma_rxe\]")
    get()
    wait_for(lambda: any(re.search(symptom, guest.dmesg()) for guest in bed), symptom, 10)
