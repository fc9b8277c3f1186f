# SPDX-License-Identifier: GPL-2.0
"""Two measures that a busy host does not disturb: instructions, and crossings of the fabric."""

from collections.abc import Sequence
from typing import Literal, Protocol

import lustre
import standin
from bed import Bed, BedError, parallel, wait_for
from lustre.exerciser import Exerciser

from .rigs import KIB, MIB, End, OverLnet, OverStandin

type Kind = Literal["put", "get"]

KINDS: tuple[Kind, ...] = ("put", "get")
SIZES = {"256": 256, "4k": 4 * KIB, "16k": 16 * KIB, "32k": 32 * KIB, "64k": 64 * KIB, "1m": MIB}
DELAY = 0.1
"""Seconds that each crossing is made to take."""


class Operations(Protocol):
    """Acknowledged PUTs, or GETs, one at a time from guest a to guest b."""

    def run(self, kind: Kind, size: int, count: int) -> float:
        """Return the seconds that the slowest took."""

    def close(self) -> None: ...


class ByExerciser:
    def __init__(self, bed: Bed, ends: Sequence[End]) -> None:
        self._rig = OverLnet(bed, ends)
        self._rig.up()
        nodes: list[lustre.Node] = self._rig.nodes
        self._ends = parallel(lambda node: Exerciser(node, check=False), nodes)

    def run(self, kind: Kind, size: int, count: int) -> float:
        client, server = self._ends
        client.start(server.node.nid, kind, size, count)
        # Seldom, since asking costs the guest instructions too.
        wait_for(lambda: not client.report().active, "the operations", 600, 0.5)
        if (report := client.report()).good != count:
            raise BedError(f"operations failed: {report}")
        return report.slowest_ms / 1000

    def close(self) -> None:
        parallel(Exerciser.unload, self._ends)
        self._rig.close()


class ByStandin:
    def __init__(self, bed: Bed, ends: Sequence[End]) -> None:
        self._rig = OverStandin(bed, ends)
        self._rig.up()

    def run(self, kind: Kind, size: int, count: int) -> float:
        (client, server), unchecked = self._rig.nodes, standin.Shape(unchecked=True)
        report = client.run(server.nid, kind, size, count=count, local=unchecked, remote=unchecked)
        return report.check().outcomes[0].slowest

    def close(self) -> None:
        self._rig.close()


def connected(bed: Bed, ends: Sequence[End]) -> Operations:
    operations = (ByStandin if ends[0].driver == "standin" else ByExerciser)(bed, ends)
    for kind in KINDS:
        operations.run(kind, MIB, 2)
    return operations


def instructions(bed: Bed, ends: Sequence[End]) -> dict[str, float]:
    """Count both guests' instructions, whole kernel included, in a long run less a short one."""
    operations = connected(bed, ends)

    def spent(kind: Kind, size: int, count: int) -> int:
        before = sum(guest.instructions() for guest in bed)
        operations.run(kind, size, count)
        return sum(guest.instructions() for guest in bed) - before

    def each(kind: Kind, size: int) -> float:
        extra = max(16, min(600, 8 * MIB // size))
        operations.run(kind, size, 4)
        return (spent(kind, size, 4 + extra) - spent(kind, size, 4)) / extra

    found = {f"{kind}-{name}": each(kind, size) for kind in KINDS for name, size in SIZES.items()}
    operations.close()
    return found


def crossings(bed: Bed, ends: Sequence[End]) -> dict[str, float]:
    """Delay every packet, and divide an operation's time by that delay."""
    operations = connected(bed, ends)
    bed.each(lambda guest: guest.sh(f"tc qdisc add dev eth0 root netem delay {DELAY}s"))
    # Soft-RoCE sends 1 MiB in several windows, each of which costs a round trip.
    found = {
        f"{kind}-{name}": float(min(operations.run(kind, size, 1) for _ in range(2)) // DELAY)
        for kind in KINDS
        for name, size in SIZES.items()
        if size < MIB
    }
    bed.each(lambda guest: guest.sh("tc qdisc del dev eth0 root"))
    operations.close()
    return found
