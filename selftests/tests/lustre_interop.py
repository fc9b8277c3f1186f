# SPDX-License-Identifier: GPL-2.0
"""Verified traffic on real LNet, between our driver and itself and Lustre's C driver."""

import re

from bed import test
from lustre import Session, both_ways, start

PAIRS = {"rust-rust": ("rust", "rust"), "rust-c": ("rust", "c")}


@test(lustre=True, cases=PAIRS, timeout=600)
@test(lustre=True, cases={"rust-rust": PAIRS["rust-rust"]}, timeout=600, fabric="siw", suffix="siw")
@test(lustre=True, cases={"c-c": ("c", "c")}, timeout=600, on_request=True)
@test(foreign_peer=True, cases={"rust-c": PAIRS["rust-c"]}, timeout=600, suffix="other-release")
def traffic(bed, drivers):
    """Pings, reads and writes of 1 KiB to 1 MiB each way, with each side dialling."""
    a, b = start(bed, drivers, shipped=True)
    for dialler, listener in ((a, b), (b, a)):
        dialler.ping(listener.nid)
        listener.ping(dialler.nid)
        with Session(dialler, listener) as session:
            moved = session.run(both_ways(a, b))
        assert len(dialler.dialled()) == 1
        assert not listener.dialled()
        bed.note(f"{dialler} dialled {listener}: {moved} bytes verified")
        dialler.disconnect(listener)
    for node in (a, b):
        node.unload_driver()
        assert not re.findall("LNetError.*|LustreError.*", node.guest.dmesg())
