# SPDX-License-Identifier: GPL-2.0
"""A mounted file system, with verified I/O and metadata operations going on."""

import re

from bed import BedError
from lustre import Node, filesystem
from lustre.load import Load

TIMEOUTS = "timeout=20 bulk_timeout=20"
"""Seconds. Short, so that Lustre soon repeats an RPC that a fault has lost."""


class Files:
    """`client` keeps writing files to `server` and reading them back, and renaming others."""

    def __init__(self, client: Node, server: Node, seed: int) -> None:
        self._client, self._server = client, server
        self._logs = {node.guest: node.guest.mark() for node in (client, server)}
        filesystem.serve(server)
        filesystem.mount(client, server)
        for node in (client, server):
            node.lctl(f"set_param {TIMEOUTS}")
        self._load = Load(client, ("files", "metadata"), seed)

    def failures(self) -> int:
        return len(self._load.operations("failed"))

    def _check(self) -> None:
        # Lustre repeats an RPC whose checksum is wrong, which would hide a fault of ours.
        logs = "".join(guest.dmesg(mark) for guest, mark in self._logs.items())
        wrong = [each.detail for each in self._load.operations("wrong")]
        if wrong := wrong + re.findall("(?im)^.*bad.*checksum.*", logs):
            raise BedError("the file system had wrong data:\n" + "\n".join(wrong))
        # Lustre hides every fault from the application, unless the server gives up on the client.
        if (failed := self._load.operations("failed")) and "evicted" not in logs:
            raise BedError(f"I/O failed without an eviction: {failed[0].detail}")

    def progress(self, timeout: float) -> None:
        """Wait until one more file has been verified, and one more metadata operation done."""
        try:
            self._load.completion(timeout)
        finally:
            self._check()

    def settle(self, timeout: float) -> None:
        """Wait until work that begins from now on has succeeded."""
        self._load.progress(timeout)
        self._check()

    def finish(self, timeout: float) -> str:
        """Stop, unmount, and say what was done."""
        self._load.stop(timeout)
        self._check()
        filesystem.stop(self._client, self._server)
        good = self._load.operations("good")
        sizes = [int(each.detail) for each in good if each.kind == "files"]
        return (
            f"{len(sizes)} files of {sum(sizes) >> 20} MiB read back right; "
            f"{len(good) - len(sizes)} metadata operations; "
            f"{self.failures()} lost to evictions"
        )
