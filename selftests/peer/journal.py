# SPDX-License-Identifier: GPL-2.0
"""Following the driver's history of closes and rejects, which unlike its log drops nothing."""

from typing import Any

from bed import wait_for
from standin import Node


def listing(node: Node, name: str) -> list[dict[str, Any]]:
    """Return the entries of one of the driver's debugfs files."""
    return list(node.state(name)[name] or ())


class Journal:
    def __init__(self, node: Node) -> None:
        self._node = node
        self._seen: list[dict[str, Any]] = []
        self.take()

    def take(self) -> list[dict[str, Any]]:
        """Return the entries since the last call. One that folds repeats comes once for each."""
        before, self._seen = self._seen, listing(self._node, "history")
        known = {each["first_time"]: each["count"] for each in before}
        return [
            each
            for each in self._seen
            for _ in range(each["count"] - known.get(each["first_time"], 0))
        ]

    def expect(self, cause: str, phrase: str = "") -> dict[str, Any]:
        """Wait for an entry, which must be the only new one and have this cause and phrase."""
        entries = wait_for(self.take, f"'{cause}' in the history", interval=0.02)
        if [(each["cause"], phrase in each["reason"]) for each in entries] != [(cause, True)]:
            raise AssertionError(f"expected one '{cause}' with '{phrase}', not {entries}")
        return entries[0]
