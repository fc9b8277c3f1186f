# SPDX-License-Identifier: GPL-2.0
"""Builds and drives a module whose PUTs and GETs check every byte, and carry on after errors."""

import errno
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypedDict, Unpack

import yaml

from bed import BedError, wait_for
from lustre import fixture
from lustre.node import Node

PARAMETERS = "/sys/module/exerciser/parameters"
BULK_PORTAL = 52
"""One that the driver knows to be for bulk data. It is lnet_selftest's, which then cannot run."""
OTHER_PORTAL = 60
GET_PERCENT = {"put": 0, "mix": 50, "get": 100}

type Kind = Literal["put", "mix", "get"]
type Size = int | tuple[int, int]


class Options(TypedDict, total=False):
    depth: int
    """Operations in flight: 1."""
    shortfall: int
    """Bytes by which a GET's source is smaller than its sink: 0."""
    timeout: int
    """Seconds after which an operation is unlinked, and counted as unanswered: 60."""
    linger: int
    """Seconds after which a failed operation is unlinked, and counted as held: no wait."""
    seed: int
    ack: bool
    """Whether a PUT asks for an ACK: it does."""


@dataclass(frozen=True)
class Report:
    """What has become of the operations that a node began."""

    active: int
    good: int
    failed: int
    wrong: int
    unanswered: int
    held: int
    bytes: int
    wrong_bytes: int
    slowest_ms: int
    errors: dict[str, int]

    @property
    def lost(self) -> int:
        return self.failed + self.unanswered


class Received(NamedTuple):
    """What has become of the PUTs that were given a buffer."""

    good: int
    failed: int
    wrong: int
    bytes: int


class Exerciser:
    """The module in one node. It answers GETs, takes PUTs, and runs one job at a time."""

    def __init__(
        self, node: Node, buffers: int = 4, portal: int = BULK_PORTAL, *, check: bool = True
    ) -> None:
        """`portal` is for GETs, and must be the same on the peer."""
        self.node = node
        self._guest = node.guest
        module = fixture.module("exerciser", self._guest.system)
        self._guest.sh(f"insmod {module} get_portal={portal} check={check:d}")
        self.post(buffers)

    def __repr__(self) -> str:
        return f"<exerciser in {self.node}>"

    def unload(self) -> None:
        self._guest.sh("rmmod exerciser")

    def post(self, buffers: int) -> None:
        """Add buffers for PUTs. LNet holds a PUT while all are in use."""
        self._guest.write(f"{PARAMETERS}/target", str(buffers))

    def stall(self, seconds: float) -> None:
        """For so long, keep inside LNet each of the driver's schedulers that reports an event."""
        self._guest.write(f"{PARAMETERS}/stall_ms", str(round(seconds * 1000)))

    def pace(self, seconds: float) -> None:
        """Pause for so long after each operation, so that a job leaves the CPU partly idle."""
        self._guest.write(f"{PARAMETERS}/pause_ms", str(round(seconds * 1000)))

    def start(
        self, nid: str, kind: Kind, size: Size, count: int = 0, **options: Unpack[Options]
    ) -> None:
        """Begin `count` operations, or go on until stopped. `size` may be a range."""
        sizes = (size, size) if isinstance(size, int) else size
        fields = (
            *(nid, GET_PERCENT[kind], *sizes, options.get("depth", 1), count),
            *(options.get("shortfall", 0), options.get("timeout", 60), options.get("linger", 0)),
            *(options.get("seed", self._guest.index), int(options.get("ack", True))),
        )
        self._guest.write(f"{PARAMETERS}/job", " ".join(map(str, fields)))

    def report(self) -> Report:
        fields = yaml.safe_load(self._guest.read(f"{PARAMETERS}/job"))
        errors = {errno.errorcode.get(k, str(k)): v for k, v in fields.pop("errors").items()}
        return Report(**fields, errors=errors)

    def received(self) -> Received:
        return Received(**yaml.safe_load(self._guest.read(f"{PARAMETERS}/target")))

    def check(self) -> Report:
        """Fail if this node has been given wrong data, which no fault excuses."""
        report, received = self.report(), self.received()
        if report.wrong or received.wrong:
            raise BedError(f"{self.node} was given wrong data: {report}, {received}")
        return report

    def progress(self, count: int, timeout: float = 120) -> None:
        """Wait until `count` more operations have succeeded."""
        goal = self.check().good + count
        wait_for(lambda: self.check().good >= goal, f"traffic from {self.node}", timeout, 0.3)

    def wait(self, timeout: float = 180) -> Report:
        """Wait until the job has ended, and LNet has returned all its buffers."""
        wait_for(lambda: not self.report().active, f"the job of {self.node} to end", timeout)
        return self.report()

    def stop(self, timeout: float = 180) -> Report:
        """Begin no more operations, and wait for those in flight."""
        self._guest.write(f"{PARAMETERS}/job", "stop")
        return self.wait(timeout)

    def run(
        self, nid: str, kind: Kind, size: Size, count: int = 1, **options: Unpack[Options]
    ) -> Report:
        self.start(nid, kind, size, count, **options)
        return self.wait()

    def verify(self, other: "Exerciser", count: int = 16) -> None:
        """Exchange small and bulk data with `other`, all of which must succeed."""
        report = self.run(other.node.nid, "mix", (1, 1 << 20), count, depth=2)
        self.check()
        other.check()
        if report.good != count:
            raise BedError(f"{self.node} lost operations to {other.node}: {report}")
