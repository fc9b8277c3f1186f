# SPDX-License-Identifier: GPL-2.0
"""Guests wired together."""

import shutil
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from . import adapters, ktap, qemu
from .guest import Guest, Hardware, Port
from .kernels import System
from .util import CACHE, parallel


@dataclass(frozen=True)
class Topology:
    """For each guest, the segment of each card; and how many cards per guest are brought up."""

    wiring: tuple[tuple[int, ...], ...]
    links: int


NO_GUESTS = Topology((), links=0)
PAIR = Topology(((0, 1), (0, 1)), links=1)
RAILS = Topology(PAIR.wiring, links=2)
TRIO = Topology(((0,), (0,), (0,)), links=1)
ROUTER = Topology(((0,), (0, 1), (1,)), links=2)
BOND = Topology(((0, 0), (0,)), links=1)


def log_directory(kind: str) -> Path:
    """Make a directory for the consoles of one run."""
    (CACHE / "runs").mkdir(parents=True, exist_ok=True)
    return Path(tempfile.mkdtemp(prefix=time.strftime(f"{kind}-%m%d-%H%M%S-"), dir=CACHE / "runs"))


class Bed:
    """A set of guests, joined only to each other. `a, b = bed` unpacks them."""

    def __init__(
        self,
        systems: Sequence[System],
        logs: Path,
        topology: Topology = PAIR,
        hardware: Hardware | None = None,
    ) -> None:
        logs.mkdir(parents=True, exist_ok=True)
        self.logs = logs
        self.topology = topology
        self.fabric = "rxe"
        self.adapter = adapters.chosen()
        """The profile of the strict adapter, if `start` is to put that in soft-RoCE's place."""
        self._sockets = Path(tempfile.mkdtemp(prefix="bed-", dir="/run"))
        self._switches: list[qemu.Process] = []
        self._deferred = ExitStack()
        self.guests = [
            Guest(index, system, hardware or Hardware(), ports, logs)
            for index, (system, ports) in enumerate(zip(systems, self._wire(), strict=True))
        ]

    def _wire(self) -> list[list[Port]]:
        wiring = self.topology.wiring
        cards = [(g, link) for g, segments in enumerate(wiring) for link in range(len(segments))]
        ports: dict[tuple[int, int], Port] = {}
        for segment in {segment for segments in wiring for segment in segments}:
            ends = [(g, link) for g, link in cards if wiring[g][link] == segment]
            cables = [self._sockets / f"{g}.{link}" for g, link in ends]
            if len(ends) > len(PAIR.wiring):
                self._switches.append(qemu.switch(cables, self.logs / "switch.qemu"))
                ports |= {e: Port(segment, c, False) for e, c in zip(ends, cables, strict=True)}
            else:
                ports |= {end: Port(segment, cables[0], end == ends[0]) for end in ends}
        return [[ports[card] for card in cards if card[0] == g] for g in range(len(wiring))]

    def __iter__(self) -> Iterator[Guest]:
        return iter(self.guests)

    def __getitem__(self, index: int) -> Guest:
        return self.guests[index]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def each[T](self, function: Callable[[Guest], T]) -> list[T]:
        """Call `function` for all guests at once."""
        return parallel(function, self.guests)

    def defer(self, function: Callable[[], object]) -> None:
        """Call `function` when the test has passed; the last deferred runs first."""
        self._deferred.callback(function)

    def note(self, text: str) -> None:
        """Print a diagnostic, such as a measurement."""
        ktap.note(text)

    def start(self, fabric: str = "rxe") -> None:
        """Boot the guests that are not running, and bring up the network."""
        self.fabric = fabric

        def start(guest: Guest) -> None:
            if not guest.alive:
                guest.kill()
                guest.power_on()
            guest.configure(fabric, self.topology.links, self.adapter)

        self.each(start)

    def clean(self) -> None:
        """Undo what a test did."""
        self._deferred.close()
        self.each(Guest.clean)

    def close(self) -> None:
        """Stop all guests. Their consoles stay."""
        for guest in self.guests:
            guest.kill()
        for switch in self._switches:
            switch.kill()
        shutil.rmtree(self._sockets, ignore_errors=True)
