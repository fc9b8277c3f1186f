# SPDX-License-Identifier: GPL-2.0
"""The command channel to a guest; guest/init.c is the other end."""

import itertools
import signal
import socket
import struct
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from .util import BedError, Timeout

HEADER = struct.Struct("<III")
TIMEOUT = 120.0


@dataclass(frozen=True)
class Result:
    """How a command ended."""

    status: int
    out: str
    err: str

    @property
    def ok(self) -> bool:
        return self.status == 0


class CommandError(BedError):
    """A command ended with a status other than zero."""

    def __init__(self, what: str, result: Result) -> None:
        super().__init__(f"{what}: status {result.status}\n{result.out[-4000:]}{result.err}")
        self.result = result


class Job:
    """A command running in a guest, in a process group of its own."""

    def __init__(self, channel: "Channel", number: int, what: str) -> None:
        self.what = f"{channel.name}: {what}"
        self.stdout = bytearray()
        self.stderr = bytearray()
        self.status: int | None = None
        self._channel = channel
        self._number = number
        self._consumed = 0

    @property
    def running(self) -> bool:
        return self.status is None and not self._channel.closed

    @property
    def out(self) -> str:
        """The standard output so far."""
        return self.stdout.decode(errors="replace")

    @property
    def err(self) -> str:
        """The standard error so far."""
        return self.stderr.decode(errors="replace")

    def send(self, data: str | bytes) -> None:
        """Write to the standard input."""
        if data:
            self._channel.send("0", self._number, data.encode() if isinstance(data, str) else data)

    def close_stdin(self) -> None:
        self._channel.send("0", self._number, b"")

    def kill(self, number: int = signal.SIGKILL) -> None:
        if self.running:
            self._channel.send("k", self._number, bytes([number]))

    def readline(self, timeout: float = TIMEOUT) -> str:
        """Return the next line of output, without its newline."""
        self._until(
            lambda: self.stdout.find(b"\n", self._consumed) >= 0 or self.status is not None, timeout
        )
        end = self.stdout.find(b"\n", self._consumed)
        if end < 0:
            raise CommandError(f"{self.what}: no more output", self.wait(check=False))
        start, self._consumed = self._consumed, end + 1
        return self.stdout[start:end].decode(errors="replace")

    def wait(self, timeout: float = TIMEOUT, *, check: bool = True) -> Result:
        """Wait for the end. After a timeout the command is still running."""
        self._until(lambda: self.status is not None, timeout)
        result = Result(self.status or 0, self.out, self.err)
        if check and not result.ok:
            raise CommandError(self.what, result)
        return result

    def _until(self, ready: Callable[[], bool], timeout: float) -> None:
        channel = self._channel
        with channel.changed:
            if not channel.changed.wait_for(lambda: ready() or channel.closed, timeout):
                so_far = self.out[-2000:] + self.err[-2000:]
                raise Timeout(f"{self.what}: still running after {timeout:g} s\n{so_far}")
            if not ready():
                raise BedError(f"{self.what}: the guest died")


class Channel:
    """Runs any number of jobs at once over one socket."""

    def __init__(self, name: str, connection: socket.socket) -> None:
        self.name = name
        self.changed = threading.Condition()
        self.closed = False
        self._greeted = False
        self._socket = connection
        self._sending = threading.Lock()
        self._numbers = itertools.count(1)
        self._jobs: dict[int, Job] = {}
        threading.Thread(target=self._receive, daemon=True).start()

    def wait_ready(self, timeout: float) -> bool:
        """Wait until the guest has booted, and say whether it has."""
        with self.changed:
            self.changed.wait_for(lambda: self._greeted or self.closed, timeout)
            return self._greeted

    def start(self, kind: str, argument: bytes, what: str) -> Job:
        """Execute (x) a command, or read (r) or write (w) a file."""
        with self.changed:
            number = next(self._numbers)
            job = self._jobs[number] = Job(self, number, what)
        self.send(kind, number, argument)
        return job

    def jobs(self) -> list[Job]:
        """Return the jobs that have not ended."""
        with self.changed:
            return list(self._jobs.values())

    def send(self, kind: str, number: int, data: bytes) -> None:
        # Whoever waits for the job learns of a dead guest.
        with self._sending, suppress(OSError):
            self._socket.sendall(HEADER.pack(ord(kind), number, len(data)) + data)

    def _receive(self) -> None:
        with suppress(OSError), self._socket, self._socket.makefile("rb") as stream:
            while len(header := stream.read(HEADER.size)) == HEADER.size:
                kind, number, length = HEADER.unpack(header)
                self._deliver(chr(kind), number, stream.read(length))
        with self.changed:
            self.closed = True
            self.changed.notify_all()

    def _deliver(self, kind: str, number: int, data: bytes) -> None:
        with self.changed:
            if kind == "h":
                self._greeted = True
            elif kind == "q":
                self._jobs.pop(number).status = int.from_bytes(data, "little")
            elif kind == "1":
                self._jobs[number].stdout += data
            else:
                self._jobs[number].stderr += data
            self.changed.notify_all()
