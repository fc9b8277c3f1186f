# SPDX-License-Identifier: GPL-2.0
"""One strict adapter: its faults, its events and what it has counted."""

import json
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from enum import IntEnum
from typing import Literal

from bed import BedError, Guest, wait_for

DEBUGFS = "/sys/kernel/debug/strict"
ALWAYS = 2**31 - 1


class Event(IntEnum):
    """Values of enum ib_event_type."""

    CQ_ERR = 0
    QP_FATAL = 1
    QP_REQ_ERR = 2
    QP_ACCESS_ERR = 3
    COMM_EST = 4
    SQ_DRAINED = 5
    PATH_MIG = 6
    PATH_MIG_ERR = 7
    DEVICE_FATAL = 8
    PORT_ACTIVE = 9
    PORT_ERR = 10
    LID_CHANGE = 11
    PKEY_CHANGE = 12
    SM_CHANGE = 13
    SRQ_ERR = 14
    SRQ_LIMIT_REACHED = 15
    QP_LAST_WQE_REACHED = 16
    CLIENT_REREGISTER = 17
    GID_CHANGE = 18


@dataclass(frozen=True)
class State:
    """What the driver has done since the test began or `zero`, and what it holds now."""

    calls: dict[str, int]
    failed: dict[str, int]
    waiting: dict[str, int]
    """Calls that are being delayed now."""
    registrations: int
    gap_maps: int
    """Uses of a region that allows gaps."""
    invalidations: int
    fenced_sends: int
    """SENDs posted right behind a signalled invalidation, at which hfi1 holds the queue."""
    stalls: int
    """Times that `stall_after` has taken effect."""
    writes: int
    unsignalled_writes: int
    peak_write_bytes: int
    """The most that one queue pair has had posted, and not yet seen complete."""
    replays_skipped: int
    """Registrations and invalidations that a retransmission passed over."""
    interrupts: int
    scrambled: int
    lost: int
    forgotten: int
    """Successes that were polled as flushes, or dropped."""
    qps: int
    running_qps: int
    """Those that can still receive."""
    slow_rnr_qps: int
    """Those with a shared receive queue whose RNR timer is 655 ms."""
    srqs: int
    cqs: int
    pds: int
    regions: int
    mappings: int


class Adapter:
    """The adapter on eth<link>. Its faults end with the test."""

    def __init__(self, guest: Guest, link: int = 0) -> None:
        if not guest.adapter:
            raise BedError("the test was not declared with adapter=")
        self.guest = guest
        self.name = f"rxe{link}"

    def __repr__(self) -> str:
        return f"<{self.guest.adapter} adapter {self.name} in {self.guest.name}>"

    def _command(self, *words: object, timeout: float = 60) -> None:
        self.guest.write(f"{DEBUGFS}/control", " ".join(map(str, (self.name, *words))), timeout)

    # Counts

    def state(self) -> State:
        state = json.loads(self.guest.read(f"{DEBUGFS}/state"))[self.name]
        verbs = state.pop("verbs")
        calls, failed, waiting = ({verb: row[i] for verb, row in verbs.items()} for i in range(3))
        return State(calls, failed, waiting, **state)

    def wait(self, probe: Callable[[State], object], what: str, timeout: float = 60) -> None:
        """Wait until `probe` finds something true of the state."""
        wait_for(lambda: probe(self.state()), f"{what} on {self}", timeout)

    def zero(self) -> None:
        self._command("zero")

    # Verbs

    def fail(self, verb: str, count: int = ALWAYS) -> None:
        """Fail the next `count` calls with EIO, and without effect."""
        self._command("fail", verb, count)

    def delay(self, verb: str, seconds: float) -> None:
        """Delay every call of a verb that may sleep. A new delay ends the calls that wait."""
        self._command("delay", verb, round(seconds * 1000))

    @contextmanager
    def stuck(self, verb: str) -> Iterator[None]:
        """Let no call of a verb return meanwhile."""
        self.delay(verb, 3600)
        yield
        self.delay(verb, 0)

    @contextmanager
    def stalled(self) -> Iterator[None]:
        """Carry out no send request meanwhile. The adapter still receives and acknowledges."""
        self._command("set", "stalled", 1)
        yield
        self._command("set", "stalled", 0)

    def stall_after(self, sends: int) -> None:
        """Let so many more SENDs leave, and then stall until `calm`."""
        self._command("set", "sends_left", sends)
        self._command("set", "stalled", 0)

    def cut(self) -> None:
        """From now on, the present queue pairs send only the first packet of each message."""
        self._command("cut")

    def fail_at(self, queue: Literal["send", "receive"], nth: int) -> None:
        """Fail a queue pair at the `nth` success from now, which is reported as flushed; 0 cancels.

        Such a send has arrived. Such a receive has invalidated any key, but is not acknowledged.
        """
        self._command("fail_at", queue, nth)

    def withhold_flushes(self) -> None:
        """Report no failed request until `calm`, as if those completions were very late."""
        self._command("set", "late_flushes", 1)

    @contextmanager
    def masked(self) -> Iterator[None]:
        """Hold back the interrupts of the completion queues meanwhile."""
        self._command("set", "masked", 1)
        yield
        self._command("set", "masked", 0)

    def lose(self, identifier: int) -> None:
        """Discard the completions of sends with this identifier, in place of the profile's."""
        self._command("set", "lost_id", identifier)

    def layout(self, layout: Literal["scattered", "merged", "swiotlb"]) -> None:
        """Choose how scatter lists are given DMA addresses from now on."""
        self._command("layout", layout)

    def calm(self) -> None:
        """End all of the above."""
        self._command("calm")

    # Events

    def event(self, event: Event, to: Literal["device", "qp", "cq", "srq"] = "device") -> None:
        """Report an event, for the device or for each of the driver's queues of one kind."""
        self._command("event", to, int(event))

    def interrupt(self) -> None:
        """Call the handler of every completion queue, armed or not."""
        self._command("interrupt")

    def flush(self, *, forget: bool = False) -> None:
        """Fail every queue pair, without an event. With `forget`, flush unpolled successes too."""
        self._command("flush", "forget" if forget else "keep")

    def port(self, *, active: bool) -> None:
        """Change what a query of the port answers, without an event. Packets still pass."""
        self._command("set", "active", int(active))

    def unplug(self, *, under_rtnl: bool = False, pause: float = 0, timeout: float = 60) -> float:
        """Report the port down, pause, and remove the adapter. Return how long removal took."""
        began = time.monotonic()
        how = "rtnl" if under_rtnl else "unlocked"
        self._command("unplug", how, round(pause * 1000), timeout=pause + timeout)
        return time.monotonic() - began - pause
