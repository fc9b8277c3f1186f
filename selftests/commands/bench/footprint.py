# SPDX-License-Identifier: GPL-2.0
"""What connections cost in memory and time, and how deep they can be."""

import re
from dataclasses import replace

from bed import Bed, Guest, wait_for

from .rigs import End, rig
from .sampling import free_kib

TIMED = 100
TRACING = "/sys/kernel/tracing"
CM_EVENTS = f"{TRACING}/events/rdma_cma"


def _with(end: End, options: str) -> End:
    """Add options; of two with one name the later counts."""
    return replace(end, options=f"{end.options} {options}")


def _established(guest: Guest, count: int) -> list[float]:
    """Return the times of the guest's first connection event and of each connection made."""
    events = re.findall(r" (\d+\.\d+): (cm_\w+): (.*)", guest.read(f"{TRACING}/trace"))
    made = [
        time for time, name, text in events if name == "cm_event_done" and "ESTABLISHED" in text
    ]
    return [float(time) for time in (events[0][0], *made)] if len(made) >= count else []


def _trace(guest: Guest, *, on: bool) -> None:
    guest.write(f"{TRACING}/trace", "")
    for event in ("cm_id_attach", "cm_event_done"):
        guest.write(f"{CM_EVENTS}/{event}/enable", str(int(on)))


def footprint(bed: Bed, end: End) -> dict[str, float]:
    """Measure the server's memory, idle and connected, and the time that the client dials for."""
    client, server = bed
    pair = rig(bed, [_with(end, f"conns_per_peer={end.connections}")] * 2)
    # Tracing allocates its buffers when first used.
    bed.each(lambda guest: _trace(guest, on=True))
    unused = free_kib(server)
    pair.up()
    idle = free_kib(server)
    bed.each(lambda guest: _trace(guest, on=True))
    pair.connect()
    what = f"{end.connections} connections"
    times = wait_for(lambda: _established(client, end.connections), what, 300, interval=1)
    accepted = (
        len(wait_for(lambda: _established(server, end.connections), what, 300, interval=1)) - 1
    )
    connected = free_kib(server)
    bed.each(lambda guest: _trace(guest, on=False))
    pair.close()
    return {
        "idle_interface_kib": unused - idle,
        "per_connection_kib": (idle - connected) / accepted,
        "connect_100_ms": 1000 * (times[TIMED] - times[0]),
    }


def depth(bed: Bed, end: End, credits: int) -> int | None:
    """Return the depth that two nodes agree on when asked for `credits`; None if they fail."""
    pair = rig(bed, [_with(end, f"peer_credits={credits} credits=1024 timeout=10")] * 2)
    pair.up()
    reached = None
    if pair.connect():
        reached = credits
        if end.driver != "c":
            state = bed[0].read("/sys/kernel/debug/ko2iblnd/connections")
            reached = min(map(int, re.findall(r"\b(?:queue_)?depth: (\d+)", state)))
    pair.close()
    return reached
