# SPDX-License-Identifier: GPL-2.0
"""The host's end of the agent: its orders, its events and its memory."""

import json
import shlex
import time
from base64 import b64decode, b64encode
from binascii import crc32
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Any

from bed import TOP, Guest, Timeout

from .wire import Descriptor

WAIT = 60.0
FIFO = "/run/scripted-peer"
PERIOD = 251
BLANK = b"\xfe"
"""A byte that the pattern never holds."""


class Status(IntEnum):
    """The completion statuses that tests look for."""

    SUCCESS = 0
    FLUSHED = 5
    REMOTE_INVALID_REQUEST = 9
    REMOTE_ACCESS_ERROR = 10
    RETRIES_EXCEEDED = 12


def pattern(length: int, seed: int = 0) -> bytes:
    """The data that the stand-in core sends and expects."""
    return (bytes(range(PERIOD)) * (length // PERIOD + 2))[seed % PERIOD :][:length]


@dataclass(frozen=True)
class Event:
    """A CM event, or "sent" or "received"."""

    kind: str
    status: int = 0
    data: bytes = b""
    request: int = 0
    port: int = 0
    invalidated: int | None = None


class Transport:
    """One test's session with the agent. Events arrive only while something is waited for."""

    def __init__(self, guest: Guest) -> None:
        agent = f"python3 -S -B -m guest.agent {FIFO}"
        self._job = guest.spawn(
            f"if [ ! -p {FIFO} ]; then mkfifo {FIFO}; cd {shlex.quote(str(TOP))}/selftests/peer\n"
            f"setsid -f {agent} </dev/null &>/dev/kmsg; fi\n"
            f"echo $$ >{FIFO} && exec sleep infinity"
        )
        self.handlers: dict[int, Callable[[Event], None]] = {}
        """Who takes an object's events as they come. The rest are kept for `event`."""
        self._kept: dict[int, list[Event]] = defaultdict(list)

    def __call__(self, method: str, *args: object) -> Any:
        self._job.send(json.dumps([method, *args], default=lambda b: b64encode(b).decode()) + "\n")
        answer = json.loads(self._job.readline())
        if "errno" in answer:
            raise OSError(answer["errno"], answer["error"])
        return answer["result"]

    def close(self) -> None:
        self("reset")
        self._job.close_stdin()

    def pump(self, timeout: float = 0) -> None:
        for raw in self("poll", timeout):
            name = raw.pop("name")
            event = Event(**raw | {"data": b64decode(raw.get("data", ""))})
            self.handlers.get(name, self._kept[name].append)(event)

    def until[T](self, probe: Callable[[], T | None], what: str, timeout: float = WAIT) -> T:
        """Take events until `probe` returns something true, and return that."""
        deadline = time.monotonic() + timeout
        while not (value := probe()):
            if time.monotonic() > deadline:
                raise Timeout(f"the scripted peer waited {timeout:g} s for {what}")
            self.pump(0.1)
        return value

    def idle(self, seconds: float) -> None:
        """Take events for a while."""
        deadline = time.monotonic() + seconds
        while (left := deadline - time.monotonic()) > 0:
            self.pump(left)

    def pending(self, name: int) -> list[Event]:
        return self._kept[name]

    def event(self, name: int, timeout: float = WAIT) -> Event:
        return self.until(lambda: self._kept[name], "a CM event", timeout).pop(0)

    def hand_over(self, name: int, handler: Callable[[Event], None]) -> None:
        self.handlers[name] = handler
        for event in self._kept.pop(name, ()):
            handler(event)


class Sink:
    """Memory for the driver to write to, or read `data` from, in fragments that are apart and in
    falling order."""

    GAP = 13

    def __init__(
        self, transport: Transport, length: int, frags: int = 1, data: bytes = b""
    ) -> None:
        self._transport = transport
        self._size = end = length + self.GAP * (frags + 1)
        self._ranges = []
        for index in range(frags):
            size = length // frags + (index < length % frags)
            end -= self.GAP + size
            self._ranges.append((end, size))
        tile = self._image(data) if data else BLANK
        self._name, base, key = transport("register", self._size, tile)
        self.descriptor = Descriptor(key, tuple((base + at, size) for at, size in self._ranges))

    def _image(self, data: bytes) -> bytes:
        image = bytearray(BLANK * self._size)
        for at, size in self._ranges:
            piece, data = data[:size], data[size:]
            image[at : at + len(piece)] = piece
        return bytes(image) + data

    def read(self, link: int, key: int, address: int) -> None:
        """Fill the first fragment from the other side's memory."""
        self._transport("read", link, self._name, self.descriptor.frags[0], key, address)

    def open_window(self, link: int) -> None:
        """Change the key for one that a SEND on that connection can invalidate."""
        key = self._transport("open_window", link, self._name)
        self.descriptor = replace(self.descriptor, key=key)

    def check(self, data: bytes) -> None:
        """Require that it holds `data` from its start, and that no other byte was written."""
        if self._transport("digest", self._name) != crc32(self._image(data)):
            raise AssertionError(f"the sink does not hold just the {len(data)} bytes expected")
        self._transport("destroy", self._name)
