# SPDX-License-Identifier: GPL-2.0
"""Two measures that a busy host does not disturb: instructions, and crossings of the fabric."""

from collections.abc import Sequence

from bed import Bed
from lustre.network import Shaper

from .operations import OPERATIONS, Operation, connected
from .rigs import MIB, End

DELAY = 0.1
"""Seconds that each crossing is made to take."""


def instructions(bed: Bed, ends: Sequence[End], names: Sequence[str]) -> dict[str, float]:
    """Count both guests' instructions, whole kernel included, in a long run less a short one."""
    operations = connected(bed, ends)

    def spent(operation: Operation, count: int) -> int:
        before = sum(guest.instructions() for guest in bed)
        operations.run(operation, count)
        return sum(guest.instructions() for guest in bed) - before

    def each(operation: Operation) -> float:
        few = 4 * operation.depth
        extra = max(16, min(600, 8 * MIB // operation.size)) if operation.depth == 1 else 2000
        operations.run(operation, few)
        return (spent(operation, few + extra) - spent(operation, few)) / extra

    found = {name: each(OPERATIONS[name]) for name in names}
    operations.close()
    return found


def crossings(bed: Bed, ends: Sequence[End], names: Sequence[str]) -> dict[str, float]:
    """Delay every packet, and divide an operation's time by that delay."""
    there, back = bed.each(Shaper)
    operations = connected(bed, ends)
    with there(f"delay {DELAY}s"), back(f"delay {DELAY}s"):
        found = {
            name: float(min(operations.run(operation, 1) for _ in range(2)) // DELAY)
            for name in names
            # Soft-RoCE sends 1 MiB in several windows, each of which costs a round trip.
            if (operation := OPERATIONS[name]).size < MIB and operation.depth == 1
        }
    operations.close()
    # The next row makes its own shapers.
    bed.each(lambda guest: guest.sh("tc qdisc del dev eth0 root"))
    return found
