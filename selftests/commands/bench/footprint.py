# SPDX-License-Identifier: GPL-2.0
"""What connections cost in memory and time, and how deep they can be."""

import re
import time
from dataclasses import replace

from bed import Bed, BedError, Guest, wait_for

from .operations import DEPTH, over
from .rigs import End, rig
from .sampling import free_kib

TIMED = 100
LOAD = 8
"""Operations for each connection. Both drivers use a peer's connections in turn."""
TRACING = "/sys/kernel/tracing"
CM_EVENTS = f"{TRACING}/events/rdma_cma"


def _with(end: End, options: str) -> End:
    """Add options; of two with one name the later counts."""
    return replace(end, options=f"{end.options} {options}")


def _established(guest: Guest, count: int) -> list[float]:
    """Return the times of the guest's first connection event and of each connection made."""
    events = re.findall(r" (\d+\.\d+): (cm_\w+): (.*)", guest.read(f"{TRACING}/trace"))
    made = [at for at, name, text in events if name == "cm_event_done" and "ESTABLISHED" in text]
    return [float(at) for at in (events[0][0], *made)] if len(made) >= count else []


def _trace(guest: Guest, *, on: bool) -> None:
    guest.write(f"{TRACING}/trace", "")
    for event in ("cm_id_attach", "cm_event_done"):
        guest.write(f"{CM_EVENTS}/{event}/enable", str(int(on)))


def _connections(guest: Guest) -> int:
    return guest.sh("rdma resource show cm_id", 300).count(" state CONNECT ")


def footprint(bed: Bed, end: End, rest: int) -> dict[str, float]:
    """Measure the time that the client dials for, and the server's memory.

    That is taken when idle, when connected and, unless `rest` is 0, so many seconds after load.
    """
    client, server = bed
    pair = rig(bed, [_with(end, f"conns_per_peer={end.connections}")] * 2)
    # Tracing allocates its buffers when first used.
    bed.each(lambda guest: _trace(guest, on=True))
    unused = free_kib(server)
    pair.up()
    idle = free_kib(server)
    # The load's own buffers and threads are there from now on, and so count in no difference.
    operations = over(pair)
    operations.reserve(DEPTH)
    unconnected = free_kib(server)
    bed.each(lambda guest: _trace(guest, on=True))
    pair.connect()
    what = f"{end.connections} connections"
    times = wait_for(lambda: _established(client, end.connections), what, 300, interval=1)
    accepted = (
        len(wait_for(lambda: _established(server, end.connections), what, 300, interval=1)) - 1
    )
    connected = free_kib(server)
    bed.each(lambda guest: _trace(guest, on=False))
    figures = {
        "idle_interface_kib": unused - idle,
        "per_connection_kib": (unconnected - connected) / accepted,
        "connect_100_ms": 1000 * (times[TIMED] - times[0]),
    }
    if rest:
        operations.mix(LOAD * end.connections)
        time.sleep(rest)
        figures["after_load_kib"] = (unconnected - free_kib(server)) / accepted
        if (left := _connections(server)) < accepted:
            raise BedError(f"only {left} of {accepted} connections outlasted the load")
    operations.close()
    return figures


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
