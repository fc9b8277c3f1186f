# SPDX-License-Identifier: GPL-2.0
"""A pair of nodes under load, over either LNet core."""

import itertools
from collections.abc import Sequence
from contextlib import suppress
from typing import Protocol

import lustre
import standin
from bed import Bed, BedError, CommandError, Driver, Guest, parallel, wait_for
from bed.util import say

from .replays import Replays, despite_replays

DRIVER_TIMEOUT = 10
"""Seconds. Short, so that lost messages free their senders soon."""
RPC_TIMEOUT = 30
"""Seconds. An lst test ends at its first late RPC, and a MiB is slow on an emulated KASAN guest."""
RECOVERY = 180
"""Seconds that traffic may take to flow again after a fault."""


class Pair(Protocol):
    """What the faults need. Both nodes keep sending verified traffic to each other."""

    ours: Sequence[Guest]
    """The guests that run this driver."""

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
            for size, depth in ((8 << 10, 6), (1 << 20, 2))
        ]

    def _collect(self, guest: Guest) -> None:
        for traffic in self._traffic[guest.index]:
            report = traffic.stop()
            if report.corrupt:
                raise BedError(f"{guest.name} received wrong data: {report}")
            self._moved += report.bytes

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
        self._nodes[guest.index].load(timeout=DRIVER_TIMEOUT)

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
    """Two nodes of real LNet, running lnet_selftest with its full check."""

    def __init__(self, bed: Bed, drivers: Sequence[Driver]) -> None:
        # If discovery loses an answer, LNet holds the peer's messages for up to 1.5 times this.
        lnet = f"lnet_transaction_timeout={RPC_TIMEOUT}"
        self._nodes = lustre.start(bed, drivers, f"timeout={DRIVER_TIMEOUT}", lnet=lnet)
        self.ours: Sequence[Guest] = [node.guest for node in self._nodes if node.driver != "c"]
        self._replays = [Replays(guest) for guest in bed if guest not in self.ours]
        # A node would otherwise leave the session after 100 s without a word from the console.
        options = f"rpc_timeout={RPC_TIMEOUT} session_timeout=0"
        bed.each(lambda guest: guest.sh(f"modprobe lnet_selftest {options}"))
        self._bulk_sizes = itertools.cycle((1 << 20, 64 << 10, 1 << 20, 4 << 10))
        self._session = lustre.Session(*self._nodes)

    def _restart(self, bulk: int) -> bool:
        """Start new traffic, since an lst test ends at its first failed RPC."""
        a, b = self._nodes
        if not a.reaches(b.nid, timeout=5):
            return False
        try:
            self._session.stop()
            sizes = (1 << 10, bulk)
            self._session.start(lustre.both_ways(a, b, sizes, loops=None, concurrency=1))
        except CommandError as error:
            # lst's own commands may still meet the last of the fault.
            say(f"trying again after: {str(error)[-300:]}")
            return False
        return True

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

    def _flows(self, bulk: int) -> bool:
        """Start traffic and see it arrive. Return false if soft-RoCE cut it short on a C node."""
        replayed = self._replayed()
        wait_for(lambda: self._restart(bulk), "lst to start", RECOVERY, interval=0.5)
        size = min(8 * bulk, 1 << 20)
        goals = {node: node.counters().received_bytes + size for node in self._nodes}

        def arrived() -> bool:
            return all(node.counters().received_bytes >= goal for node, goal in goals.items())

        wait_for(lambda: arrived() or self._replayed() > replayed, "traffic", RECOVERY, 0.5)
        return arrived()

    def _verifies(self) -> bool:
        replayed = self._replayed()
        try:
            lustre.verify(self._nodes[0], self._nodes[1])
        except BedError:
            if self._replayed() == replayed or self._session.corruption():
                raise
            return False
        return True

    def recover(self) -> None:
        despite_replays(lambda: self._flows(next(self._bulk_sizes)))
        if wrong := self._session.corruption():
            raise BedError("lst received wrong data:\n" + "\n".join(wrong))

    def finish(self) -> int:
        self._session.close()
        despite_replays(self._verifies)
        for replays in self._replays:
            replays.close()
        return sum(node.counters().received_bytes for node in self._nodes)
