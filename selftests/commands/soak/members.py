# SPDX-License-Identifier: GPL-2.0
"""A pair of nodes under load, over either LNet core."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import Protocol

import lustre
import standin
from bed import Bed, BedError, Driver, Guest, parallel, wait_for
from lustre import filesystem
from lustre.exerciser import Exerciser
from lustre.network import PromptShaper, Shaper

from .files import Files
from .replays import Replays, despite_replays

EVERY_FEATURE = 511
DRIVER_TIMEOUT = 10
"""Seconds. Short, so that lost messages free their senders soon."""
RESUMING_TIMEOUT = 20
"""The same where breaks must cost nothing. A message has to outlast an outage and its queue."""
HOLD = 10
"""Seconds for which a broken connection is held."""
OPERATION_TIMEOUT = 30
"""Seconds for a PUT or GET over LNet. A MiB is slow on an emulated KASAN guest."""
RECOVERY = 180
"""Seconds that traffic may take to flow again after a fault."""


class Pair(Protocol):
    """What the faults need. Both nodes keep sending verified traffic to each other."""

    ours: Sequence[Guest]
    """The guests that run this driver."""
    links: Sequence[Shaper]
    timeout: int
    """The driver's, in seconds."""

    def cut(self, guest: Guest) -> None: ...
    def disconnect(self, guest: Guest) -> None: ...
    def net_down(self, guest: Guest) -> None: ...
    def net_up(self, guest: Guest) -> None: ...

    def load(self, guest: Guest) -> None:
        """Load the driver again, after rmmod."""

    def recover(self) -> None:
        """Wait until traffic flows both ways, and fail if any data was wrong."""

    def finish(self) -> int:
        """Stop, prove that a last exchange has no error, and return the bytes received in all."""


class OverStandin:
    """Two of ours, exchanging PUTs and GETs of random sizes and page layouts."""

    def __init__(self, bed: Bed, seed: int) -> None:
        self.ours: Sequence[Guest] = bed.guests
        self.links: Sequence[Shaper] = bed.each(PromptShaper)
        self.timeout = DRIVER_TIMEOUT
        self._nodes = standin.start(bed, timeout=DRIVER_TIMEOUT)
        self._seed = seed
        self._moved = 0
        self._traffic = [self._send(guest) for guest in bed]

    def _ends(self, guest: Guest) -> tuple[standin.Node, str]:
        return self._nodes[guest.index], self._nodes[1 - guest.index].nid

    def _send(self, guest: Guest) -> list[standin.Traffic]:
        node, peer = self._ends(guest)
        self._seed += 1
        return [
            node.send(peer, "mix", size, depth=depth, seconds=86400, seed=self._seed % 2**31)
            for size, depth in ((40 << 10, 6), (1 << 20, 2))
        ]

    def _collect(self, guest: Guest) -> None:
        for traffic in self._traffic[guest.index]:
            report = traffic.stop()
            if report.corrupt:
                raise BedError(f"{guest.name} received wrong data: {report}")
            self._moved += report.bytes

    def cut(self, guest: Guest) -> None:
        node, peer = self._ends(guest)
        with suppress(FileNotFoundError):  # There happens to be no connection.
            node.cut(peer)

    def disconnect(self, guest: Guest) -> None:
        node, peer = self._ends(guest)
        with suppress(FileNotFoundError):  # There happens to be no connection.
            node.disconnect(peer)

    def net_down(self, guest: Guest) -> None:
        self._nodes[guest.index].finish()
        self._collect(guest)

    def net_up(self, guest: Guest) -> None:
        self._nodes[guest.index].up()
        self._traffic[guest.index] = self._send(guest)

    def load(self, guest: Guest) -> None:
        node = self._nodes[guest.index]
        node.load(timeout=DRIVER_TIMEOUT, features=EVERY_FEATURE)

    def recover(self) -> None:
        for node, jobs in zip(self._nodes, self._traffic, strict=True):
            for traffic in jobs:
                traffic.progress(2, RECOVERY)
            if node.counters().corrupt:
                raise BedError(f"{node} received wrong data")

    def finish(self) -> int:
        parallel(self._collect, self.ours)
        for guest in self.ours:
            node, peer = self._ends(guest)
            node.run(peer, "mix", 1 << 20, count=10, depth=2).check()
        for node in self._nodes:
            node.unload()
        return self._moved


class OverLnet:
    """Two nodes of real LNet, exchanging PUTs and GETs. The first mounts the second's files."""

    def __init__(self, bed: Bed, drivers: Sequence[Driver], seed: int) -> None:
        self._bed = bed
        # If discovery loses an answer, LNet holds the peer's messages for up to 1.5 times this.
        lnet = f"lnet_transaction_timeout={OPERATION_TIMEOUT}"
        self.links: Sequence[Shaper] = bed.each(PromptShaper)
        self.resumes = "c" not in drivers
        self.timeout = RESUMING_TIMEOUT if self.resumes else DRIVER_TIMEOUT
        both = f"timeout={self.timeout}"
        ours = f"{both} features={EVERY_FEATURE} resume_timeout={HOLD}"
        options = {x: both if x == "c" else ours for x in drivers}
        a, b = self._nodes = lustre.start(bed, drivers, options, lnet=lnet)
        self.ours: Sequence[Guest] = [node.guest for node in self._nodes if node.driver != "c"]
        self._replays = [Replays(guest) for guest in bed if guest not in self.ours]
        self._files = Files(a, b, seed) if filesystem.can_serve(b.guest) else None
        if not self._files:
            bed.note("This Lustre has no servers with the wbcfs back end: no file system is used.")
        self._ends = [Exerciser(node, buffers=2) for node in self._nodes]
        self._seed = 2 * seed
        self._outcomes = [Counter[str]() for _ in bed]
        self._send()

    def _send(self) -> None:
        for end, peer in zip(self._ends, reversed(self._nodes), strict=True):
            own = self._seed % 2**32
            self._seed += 1
            end.start(peer.nid, "mix", (1, 1 << 20), depth=6, timeout=OPERATION_TIMEOUT, seed=own)

    def _collect(self) -> None:
        parallel(lambda end: end.stop(RECOVERY), self._ends)
        for end, outcomes in zip(self._ends, self._outcomes, strict=True):
            report = end.check()
            outcomes.update(good=report.good, lost=report.lost)

    def settle(self) -> Counter[str]:
        """Wait until the faults so far can cause no more errors, and count those at each layer."""
        self.flows()
        self._collect()
        if self._files:
            self._files.settle(RECOVERY)
        wait_for(lambda: not any(node.is_holding() for node in self._nodes), "the holds to end")
        errors = self._errors()
        self._send()
        return errors

    def _errors(self) -> Counter[str]:
        return Counter(
            {
                "messages failed by the driver": self.total("messages_failed"),
                "holds expired": self.total("holds_expired"),
                "errors in LNet": sum(node.failed_messages() for node in self._nodes),
                "PUTs and GETs lost": sum(outcomes["lost"] for outcomes in self._outcomes),
                "file operations failed": self._files.failures() if self._files else 0,
            }
        )

    def total(self, counter: str) -> int:
        return sum(node.total(counter) for node in self._nodes)

    def cut(self, guest: Guest) -> None:
        with suppress(FileNotFoundError):  # There happens to be no connection.
            self._nodes[guest.index].cut(self._nodes[1 - guest.index].nid)

    def disconnect(self, guest: Guest) -> None:
        peer = self._nodes[1 - guest.index].nid
        # This fails if there happens to be no connection.
        self._nodes[guest.index].lctl(f"--net o2ib disconnect {peer}", check=False)

    def net_down(self, guest: Guest) -> None:
        node = self._nodes[guest.index]
        node.lnetctl("net del --net o2ib")
        state = node.state("resources")
        if any(state.get("resources", state).values()):
            raise BedError(f"{node} has no net, but still holds {state}")

    def net_up(self, guest: Guest) -> None:
        self._nodes[guest.index].add_net()

    def load(self, guest: Guest) -> None:
        guest.sh("modprobe ko2iblnd")

    def _replayed(self) -> int:
        return sum(replays.count() for replays in self._replays)

    def _verifies(self) -> bool:
        """Exchange data without an error. Return false if soft-RoCE spoiled that on a C node."""
        replayed = self._replayed()
        a, b = self._ends
        try:
            a.verify(b)
            b.verify(a)
        except BedError:
            parallel(Exerciser.check, self._ends)
            if self._replayed() == replayed:
                raise
            return False
        return True

    def flows(self) -> None:
        """Wait until PUTs and GETs succeed both ways."""
        parallel(lambda end: end.progress(4, RECOVERY), self._ends)

    def recover(self) -> None:
        self.flows()
        if self._files:
            self._files.progress(RECOVERY)

    def finish(self) -> int:
        self._collect()
        for node, outcomes in zip(self._nodes, self._outcomes, strict=True):
            self._bed.note(f"{node}: {outcomes['good']} good operations, {outcomes['lost']} lost")
        if self._files:
            self._bed.note(self._files.finish(RECOVERY))
        despite_replays(self._verifies)
        for replays in self._replays:
            replays.close()
        return sum(node.counters().received_bytes for node in self._nodes)
