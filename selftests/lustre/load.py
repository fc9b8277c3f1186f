# SPDX-License-Identifier: GPL-2.0
"""Verified work on a mounted file system, with the time of each operation."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from bed import BedError, wait_for

from . import filesystem
from .node import Node

WORKERS = Path(__file__).with_name("workers.py")

type Work = Literal["files", "metadata", "reader", "writer"]
"""See workers.py."""


class Operation(NamedTuple):
    kind: str
    began: float
    ended: float
    outcome: str
    """One of good, failed and wrong."""
    detail: str


class Load:
    """A thread in the client for each kind of work, with one operation at a time."""

    def __init__(self, client: Node, kinds: Sequence[Work], seed: int = 0) -> None:
        self._guest, self._kinds = client.guest, kinds
        self._job = self._guest.spawn(
            f"python3 -P {WORKERS} {filesystem.MOUNT} {seed} {' '.join(kinds)}"
        )
        self._operations: list[Operation] = []
        self._parsed = 0

    def now(self) -> float:
        """Return the time by the operations' clock, rounded down to 10 ms."""
        return float(self._guest.read("/proc/uptime").split()[0])

    def _all(self) -> list[Operation]:
        if self._job.status:
            raise BedError(f"the load on the file system has died:\n{self._job.err}")
        end = self._job.stdout.rfind(b"\n") + 1
        for line in self._job.stdout[self._parsed : end].decode().splitlines():
            kind, began, ended, outcome, detail = line.split(" ", 4)
            self._operations.append(Operation(kind, float(began), float(ended), outcome, detail))
        self._parsed = end
        return self._operations

    def operations(self, outcome: Literal["good", "failed", "wrong"]) -> list[Operation]:
        return [each for each in self._all() if each.outcome == outcome]

    def _went_on(self, since: float) -> float | None:
        first: dict[str, float] = {}
        waiting = set(self._kinds)
        for each in reversed(self._all()):
            if each.began <= since:
                waiting -= {each.kind}
                if not waiting:
                    break
            elif each.outcome != "failed":
                first[each.kind] = each.ended
        return max(first.values()) if len(first) == len(self._kinds) else None

    def progress(self, timeout: float = 120) -> float:
        """Wait until each thread has begun and completed an operation, and return when that was."""
        since = self.now() + 0.01
        return wait_for(lambda: self._went_on(since), "work on the file system", timeout)

    def completion(self, timeout: float = 120) -> None:
        """Wait until each thread has succeeded once more, even with an operation under way."""
        known = len(self._all())

        def all_have() -> bool:
            done = {each.kind for each in self._all()[known:] if each.outcome != "failed"}
            return len(done) == len(self._kinds)

        wait_for(all_have, "work on the file system", timeout)

    def stop(self, timeout: float = 120) -> None:
        self._job.close_stdin()
        self._job.wait(timeout)
