# SPDX-License-Identifier: GPL-2.0
"""The channel to the fixture's control file."""

import json
import os
import shlex
from contextlib import suppress
from typing import Any

from bed import Guest, Job

# Starting a process is slow under emulation, so a shell stays and relays. It
# closes the file between commands, which leaves the module free to unload.
RELAY = """
while read -r line; do
    answer=$'{"errno":19}\\n'
    { echo "$line" >&3; read -r -N 131072 answer <&3; } 3<>/sys/kernel/debug/standin/ctl
    printf %s "$answer"
done
"""
TIMEOUT = 180.0


class Control:
    """Runs commands, from any number of threads, in tasks started under `prefix`."""

    def __init__(self, guest: Guest, prefix: str = "") -> None:
        self._guest = guest
        self._relay = f"exec {prefix} bash -c {shlex.quote(RELAY)}" if prefix else RELAY
        self._idle: list[Job] = []

    def _take_relay(self) -> Job:
        with suppress(IndexError):
            while not (relay := self._idle.pop()).running:
                pass
            return relay
        return self._guest.spawn(self._relay)

    def __call__(self, command: str, patience: float = 0, /, **arguments: object) -> Any:
        """Return the command's decoded answer, or raise OSError. None leaves an argument out."""
        words = (
            f"{key}={int(value) if isinstance(value, int) else value}"
            for key, value in arguments.items()
            if value is not None
        )
        line = " ".join((command, *words))
        relay = self._take_relay()
        relay.send(line + "\n")
        answer = json.loads(relay.readline(TIMEOUT + patience).replace('@o2ib0"', '@o2ib"'))
        self._idle.append(relay)
        if isinstance(answer, dict) and (error := answer.get("errno")):
            raise OSError(error, os.strerror(error), f"{self._guest.name}: {line}")
        return answer
