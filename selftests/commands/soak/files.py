# SPDX-License-Identifier: GPL-2.0
"""A mounted file system, with verified I/O going on."""

import re
from pathlib import Path

from bed import BedError, wait_for
from lustre import Node, filesystem

WRITER = Path(__file__).with_name("writer.py")
TIMEOUTS = "timeout=20 bulk_timeout=20"
"""Seconds. Short, so that Lustre soon repeats an RPC that a fault has lost."""


class Files:
    """`client` keeps writing files to `server` and reading them back."""

    def __init__(self, client: Node, server: Node, seed: int) -> None:
        self._client, self._server = client, server
        self._logs = {node.guest: node.guest.mark() for node in (client, server)}
        filesystem.serve(server)
        filesystem.mount(client, server)
        for node in (client, server):
            node.lctl(f"set_param {TIMEOUTS}")
        self._writer = client.guest.spawn(f"python3 -P {WRITER} {filesystem.MOUNT} {seed}")

    def _outcomes(self, kind: str) -> list[str]:
        return re.findall(f"^{kind} (.*)\n", self._writer.out, re.M)

    def _check(self) -> int:
        """Return how many files have come back right, and fail if any has not."""
        # Lustre repeats an RPC whose checksum is wrong, which would hide a fault of ours.
        logs = "".join(guest.dmesg(mark) for guest, mark in self._logs.items())
        if wrong := self._outcomes("wrong") + re.findall("(?i).*bad.*checksum.*", logs):
            raise BedError("the file system had wrong data:\n" + "\n".join(wrong))
        # Lustre hides every fault from the application, unless the server gives up on the client.
        if (failed := self._outcomes("failed")) and "evicted" not in logs:
            raise BedError(f"I/O failed without an eviction: {failed[0]}")
        if self._writer.status:
            raise BedError(f"the writer has died:\n{self._writer.err}")
        return len(self._outcomes("good"))

    def progress(self, timeout: float) -> None:
        """Wait until one more file has been verified."""
        before = self._check()
        wait_for(lambda: self._check() > before, "file I/O", timeout, 0.5)

    def finish(self, timeout: float) -> str:
        """Stop, unmount, and say what was done."""
        self._writer.close_stdin()
        self._writer.wait(timeout)
        files, size = self._check(), sum(map(int, self._outcomes("good")))
        filesystem.stop(self._client, self._server)
        failed = len(self._outcomes("failed"))
        return f"{files} files of {size >> 20} MiB read back right; {failed} lost to evictions"
