# SPDX-License-Identifier: GPL-2.0
"""A given number of PUTs or GETs, over either LNet core."""

from collections.abc import Sequence
from typing import Literal, NamedTuple, Protocol

from bed import Bed, BedError, parallel, wait_for
from lustre import exerciser

from .rigs import KIB, MIB, End, OverLnet, OverStandin, rig

type Kind = Literal["put", "get"]

KINDS: tuple[Kind, ...] = ("put", "get")
SIZES = {"256": 256, "4k": 4 * KIB, "16k": 16 * KIB, "32k": 32 * KIB, "64k": 64 * KIB, "1m": MIB}
DEPTH = 32
"""Operations in flight, where there are several."""
TIMEOUT = 900


class Operation(NamedTuple):
    """An acknowledged PUT, or a GET, and how many of it are in flight."""

    kind: Kind
    size: int
    depth: int = 1


# The deep ones are last, so that their further buffers add nothing to the others' counts.
OPERATIONS = {
    **{f"{kind}-{name}": Operation(kind, size) for kind in KINDS for name, size in SIZES.items()},
    **{f"put-{name}-x{DEPTH}": Operation("put", SIZES[name], DEPTH) for name in ("256", "4k")},
}


class Operations(Protocol):
    """Traffic that guest a begins and guest b answers."""

    def reserve(self, depth: int) -> None:
        """Give guest b what it needs for so many in flight, if it does not have that yet."""

    def run(self, operation: Operation, count: int) -> float:
        """Return the seconds that the slowest took."""

    def mix(self, count: int) -> None:
        """Run PUTs and GETs of all sizes, with DEPTH in flight."""

    def close(self) -> None:
        """Unload the drivers."""


class ByExerciser:
    def __init__(self, pair: OverLnet) -> None:
        self._pair = pair
        self._buffers = 4
        self._ends = parallel(
            lambda node: exerciser.Exerciser(node, self._buffers, check=False), pair.nodes
        )

    def reserve(self, depth: int) -> None:
        # A PUT is acknowledged before its buffer is posted again. LNet holds one that finds none.
        if (missing := 2 * depth - self._buffers) > 0:
            self._ends[1].post(missing)
            self._buffers += missing

    def _run(self, kind: exerciser.Kind, size: exerciser.Size, count: int, depth: int) -> float:
        client, server = self._ends
        self.reserve(depth)
        client.start(server.node.nid, kind, size, count, depth=depth)
        # Seldom, since asking costs the guest instructions too.
        wait_for(lambda: not client.report().active, "the operations", TIMEOUT, 0.5)
        if (report := client.report()).good != count:
            raise BedError(f"operations failed: {report}")
        return report.slowest_ms / 1000

    def run(self, operation: Operation, count: int) -> float:
        return self._run(operation.kind, operation.size, count, operation.depth)

    def mix(self, count: int) -> None:
        self._run("mix", (1, MIB), count, DEPTH)

    def close(self) -> None:
        parallel(exerciser.Exerciser.unload, self._ends)
        self._pair.close()


class ByStandin:
    def __init__(self, pair: OverStandin) -> None:
        self._pair = pair

    def reserve(self, depth: int) -> None:
        """The stand-in core makes a buffer for each message."""

    def run(self, operation: Operation, count: int) -> float:
        (client, server), shape = self._pair.nodes, self._pair.shape
        kind, size, depth = operation
        job = client.send(
            server.nid, kind, size, count=count, depth=depth, local=shape, remote=shape
        )
        return job.wait(TIMEOUT).check().outcomes[0].slowest

    def mix(self, count: int) -> None:
        client, server = self._pair.nodes
        client.send(server.nid, "mix", MIB, count=count, depth=DEPTH).wait(TIMEOUT).check()

    def close(self) -> None:
        self._pair.close()


def over(pair: OverLnet | OverStandin) -> Operations:
    """Return the operations of a pair that is on the net. Closing them closes the pair."""
    return ByStandin(pair) if isinstance(pair, OverStandin) else ByExerciser(pair)


def connected(bed: Bed, ends: Sequence[End]) -> Operations:
    """Load the drivers, and connect them by a little bulk traffic."""
    pair = rig(bed, ends)
    pair.up()
    operations = over(pair)
    for kind in KINDS:
        operations.run(Operation(kind, MIB), 2)
    return operations
