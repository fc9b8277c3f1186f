# SPDX-License-Identifier: GPL-2.0
"""Verified traffic on real LNet, between our driver and itself and Lustre's C driver."""

import re

from bed import test
from lustre import Session, both_ways, start, verify

PAIRS = {"rust-rust": ("rust", "rust"), "rust-c": ("rust", "c")}


@test(lustre=True, cases=PAIRS, timeout=1200)
@test(
    lustre=True, cases={"rust-rust": PAIRS["rust-rust"]}, timeout=1200, fabric="siw", suffix="siw"
)
@test(lustre=True, cases={"c-c": ("c", "c")}, timeout=1200, on_request=True)
@test(foreign_peer=True, cases={"rust-c": PAIRS["rust-c"]}, timeout=1200, suffix="other-release")
def traffic(bed, drivers):
    """Pings, reads and writes of 1 KiB to 1 MiB each way, with each side dialling."""
    a, b = start(bed, drivers, shipped=True)
    # KASAN makes traffic five to ten times slower.
    each = 1 if a.guest.debug else 2
    flows = both_ways(a, b, loops=each, concurrency=each)
    for dialler, listener in ((a, b), (b, a)):
        dialler.ping(listener.nid)
        listener.ping(dialler.nid)
        with Session(dialler, listener) as session:
            moved = session.run(flows)
        assert len(dialler.dialled()) == 1
        assert not listener.dialled()
        bed.note(f"{dialler} dialled {listener}: {moved} bytes verified")
        dialler.disconnect(listener)
    for node in (a, b):
        node.unload_driver()
        assert not re.findall("LNetError.*|LustreError.*", node.guest.dmesg())


@test(
    foreign_peer=True,
    cases={"ours-deeper": (32, 8), "theirs-deeper": (8, 32)},
    suffix="other-release",
)
def unequal_settings(bed, depths):
    """Each side dials four connections, and they settle on the lesser depth."""
    options = {
        driver: f"peer_credits={depth} conns_per_peer=4"
        for driver, depth in zip(PAIRS["rust-c"], depths, strict=True)
    }
    a, b = start(bed, PAIRS["rust-c"], options)
    for dialler, listener in ((a, b), (b, a)):
        dialler.ping(listener.nid)
        assert verify(dialler, listener) > 1 << 20
        seen = a.state("connections")["connections"]
        assert [each["queue_depth"] for each in seen if each["peer"] == b.nid] == [8] * 4
        dialler.disconnect(listener)
