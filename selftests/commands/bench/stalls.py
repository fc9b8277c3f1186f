# SPDX-License-Identifier: GPL-2.0
"""How long a mounted file system stalls after a break, and what else that costs."""

import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from random import Random

from bed import PAIR, ROUTER, Bed, BedError, Timeout, Topology, adapters
from bed.cluster import log_directory
from bed.kernels import System
from bed.util import say
from lustre.load import Work
from lustre.mounted import Mounted
from strict import Adapter

from .rigs import End

SCENES: dict[str, tuple[Topology, Sequence[Work]]] = {
    "direct-metadata": (PAIR, ("metadata",)),
    "direct-streams": (PAIR, ("reader", "writer")),
    "routed-metadata": (ROUTER, ("metadata",)),
    "routed-streams": (ROUTER, ("reader", "writer")),
}
NONE, FAILURE, OUTAGE = FAULTS = ("no fault", "failed queue pair", "silent outage")
TRIALS = {"rust": (10, 25, 5), "c": (10, 2, 1)}
"""Of each fault, in each scene. The C driver has few, since one can take until the cap."""
CAP = 60
"""Seconds. A stall that lasts so long is recorded as that, and the guests are replaced."""
OUTAGE_SECONDS = (5, 8)
PAUSE_SECONDS = (0.5, 1.5)


@dataclass
class Stalls:
    """One driver's trials in one scene."""

    seconds: dict[str, list[float]] = field(default_factory=dict)
    """By fault."""
    harm: dict[str, int] = field(default_factory=dict)
    resumed: int = 0
    """Breaks that the driver resumed."""


def adapter() -> str:
    """Return the strict adapter's profile. It fails the queue pairs of both drivers alike."""
    return adapters.chosen() or "mlx5"


@contextmanager
def _scene(system: System, end: End, scene: str) -> Iterator[Mounted]:
    """The guests are switched off afterwards, since a stalled client cannot be unmounted."""
    topology, work = SCENES[scene]
    count = len(topology.wiring)
    with Bed([system] * count, log_directory("stalls"), topology) as bed:
        bed.adapter = adapter()
        bed.start()
        mounted = Mounted(bed, [end.driver] * count, end.options)
        mounted.start(work)
        yield mounted
        if reports := [line for guest in bed for line in guest.reports()]:
            raise BedError(f"{reports[0]}\nThe consoles are in {bed.logs}")


def _trial(mounted: Mounted, fault: str, random: Random) -> float:
    """Return the time from the path's return until each thread has done a whole new operation."""
    time.sleep(random.uniform(*PAUSE_SECONDS))
    link = random.randrange(len(mounted.links))
    back = mounted.load.now()
    if fault == FAILURE:
        end = random.choice(mounted.links[link])
        Adapter(end.node.guest, end.link).flush()
    elif fault == OUTAGE:
        back = mounted.silence(link, random.uniform(*OUTAGE_SECONDS))
    try:
        return min(mounted.load.progress(CAP) - back, CAP)
    except Timeout:
        return CAP


def measure(system: System, name: str, end: End, scene: str) -> Stalls:
    random = Random(f"{name} {scene}")
    idle, failures, outages = TRIALS[name]
    faults = [FAILURE] * failures + [OUTAGE] * outages
    random.shuffle(faults)
    faults += [NONE] * idle
    stalls, harm = Stalls({fault: [] for fault in FAULTS}), Counter[str]()
    while faults:
        with _scene(system, end, scene) as mounted:
            seconds = 0.0
            while faults and seconds < CAP:
                fault = faults.pop()
                seconds = _trial(mounted, fault, random)
                stalls.seconds[fault].append(round(seconds, 2))
                if fault != NONE:
                    say(f"stall of {name}, {scene}, {fault}: {seconds:.2f} s")
            harm += mounted.harm()
            if end.driver != "c":
                # Both ends count each one.
                stalls.resumed += sum(node.total("breaks_resumed") for node in mounted.nodes) // 2
    stalls.harm = dict(harm)
    return stalls
