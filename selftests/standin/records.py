# SPDX-License-Identifier: GPL-2.0
"""What the fixture is told, and what it answers."""

from dataclasses import dataclass
from enum import IntEnum
from typing import Self

MIB = 1 << 20
INLINE_LIMIT = 3976
EAGER_LIMIT = 36744


def nid(address: str, net: int = 0) -> str:
    """Spell a NID as LNet does."""
    return f"{address}@o2ib{net or ''}"


class Health(IntEnum):
    """Whom the driver blames for a failure."""

    OK = 0
    LOCAL_INTERRUPT = 1
    LOCAL_DROPPED = 2
    LOCAL_ABORTED = 3
    LOCAL_NO_ROUTE = 4
    LOCAL_ERROR = 5
    LOCAL_TIMEOUT = 6
    REMOTE_ERROR = 7
    REMOTE_DROPPED = 8
    REMOTE_TIMEOUT = 9
    NETWORK_TIMEOUT = 10


@dataclass(frozen=True)
class Shape:
    """The layout of a buffer. standin.h describes each field."""

    offset: int = 0
    fragment: int = 0
    limit: int | None = None
    holes: bool = False
    huge: bool = False
    gpu: bool = False
    keep: bool = False
    unchecked: bool = False
    unmatched: bool = False

    @property
    def bits(self) -> int:
        """The shape as match bits, with a seed of 0."""
        flags = (self.holes, self.huge, self.gpu, self.keep, self.unchecked, self.unmatched)
        limit = 0 if self.limit is None else self.limit + 1
        sizes = self.offset << 8 | self.fragment << 20 | limit << 32
        return sizes | sum(flag << bit for bit, flag in enumerate(flags, 56))


@dataclass(frozen=True)
class Outcome:
    """The operations that ended alike, and their least and greatest time in seconds.

    The status is 0 or a negative errno. The fixture itself gives -ETIME when a
    request went out and no ACK or REPLY followed.
    """

    status: int
    health: Health
    count: int
    fastest: float
    slowest: float


@dataclass(frozen=True)
class Report:
    """A job so far. `length` is what its latest successful operation moved."""

    done: bool
    issued: int
    bytes: int
    corrupt: int
    length: int
    seconds: float
    outcomes: tuple[Outcome, ...]

    @property
    def ok(self) -> int:
        """How many operations succeeded."""
        return sum(each.count for each in self.outcomes if not each.status)

    @property
    def failed(self) -> int:
        """How many operations failed."""
        return sum(each.count for each in self.outcomes if each.status)

    @property
    def errors(self) -> set[tuple[int, Health]]:
        """Each kind of failure, as a positive errno and a health status."""
        return {(-each.status, each.health) for each in self.outcomes if each.status}

    @property
    def rate(self) -> float:
        """Successful operations per second."""
        return self.ok / self.seconds

    @property
    def bandwidth(self) -> float:
        """MiB per second."""
        return self.bytes / MIB / self.seconds

    def check(self) -> Self:
        """Require that something was sent, and that all of it arrived intact."""
        if self.corrupt or not self.done or not 0 < self.ok == self.issued:
            raise AssertionError(f"traffic failed: {self}")
        return self


@dataclass(frozen=True)
class Interface:
    """An NI, with the tunables that the driver settled on."""

    nid: str
    interface: str
    fatal: bool
    fatal_changes: int
    tunables: dict[str, int]


@dataclass(frozen=True)
class Counters:
    """Totals since the module was loaded. The first four count what peers asked of this node."""

    puts: int
    gets: int
    bytes: int
    failed: int
    corrupt: int
    dropped: int
    refused: int
    parked: int
    """Receives delayed or held now."""
    owed: int
    """Messages that the driver has yet to finalise."""
    rdma_requests: int
    """PUT_REQs and GET_REQs received."""
    gpu_maps: int
    gpu_unmaps: int
    peer_downs: int
    local_faults: int
    """Failures for which LNet would lower this node's health."""


@dataclass(frozen=True)
class Event:
    """A finalised message, or a peer-down notice.

    `kind` is put_out, put_in, get_out, reply_out, reply_in, ack_out, ack_in or
    peer_down. `data` is a PUT's hdr_data, or when a peer was last alive.
    """

    kind: str
    nid: str
    peer: str
    status: int
    health: Health
    length: int
    data: int
    intact: bool
