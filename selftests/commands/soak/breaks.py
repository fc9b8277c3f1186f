# SPDX-License-Identifier: GPL-2.0
"""Breaks with no other fault, which must cost two nodes with this driver no error."""

import time
from collections import Counter
from collections.abc import Callable
from random import Random

from bed import BedError
from lustre.network import outage
from strict import Adapter

from .members import HOLD, OverLnet

CUTS = 4
OUTAGE = (5, 7)
"""Seconds: longer than the adapter retries, and well within the hold."""


def breaks_alone(pair: OverLnet, random: Random, announce: Callable[[str], None]) -> Counter[str]:
    """Deal some failed queue pairs, and then a silent outage. Count what was dealt and resumed."""
    dealt: Counter[str] = Counter()
    errors, resumed = pair.settle(), pair.total("breaks_resumed")

    def assert_free(what: str) -> None:
        if cost := pair.settle() - errors:
            raise BedError(f"{what} alone cost errors: {dict(cost)}")

    for _ in range(CUTS):
        pair.flows()
        guest = random.choice(pair.ours)
        kind = random.choice(("cut", "flush")) if guest.adapter else "cut"
        announce(f"{kind} alone in {guest.name}")
        dealt[f"{kind} alone"] += 1
        if kind == "cut":
            pair.cut(guest)
        else:
            Adapter(guest).flush()
    assert_free("failed queue pairs")
    if pair.total("breaks_resumed") == resumed:
        raise BedError("no failed queue pair was resumed")

    pair.flows()
    seconds = random.uniform(*OUTAGE)
    announce(f"outage alone for {seconds:.1f} s")
    began = time.monotonic()
    with outage(*pair.links):
        time.sleep(seconds)
    if (lasted := time.monotonic() - began) < HOLD:
        assert_free("an outage")
        dealt["outage alone"] += 1
    else:
        announce(f"busy guests stretched that outage to {lasted:.1f} s, so it may cost errors")
        dealt["outage too long to judge"] += 1
    # Both nodes count each one.
    dealt["resumed alone"] = (pair.total("breaks_resumed") - resumed) // 2
    return dealt
