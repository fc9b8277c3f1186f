# SPDX-License-Identifier: GPL-2.0
"""Notice when soft-RoCE fails a C node's connection of its own accord.

When it retransmits, it repeats the registrations and invalidations in the send queue. That fails
the queue pair, and the driver is told only that its requests were flushed. A busy host is enough
to cause a retransmission. This driver holds its registrations back; the C driver does not.
"""

from collections.abc import Callable

from bed import BedError, Guest
from bed.util import say

TRACING = "/sys/kernel/tracing"
EVENTS = f"{TRACING}/events/replays"
FUNCTIONS = ("rxe_reg_fast_mr", "rxe_invalidate_mr")
NOT_READY = "/sys/class/infiniband/*/ports/1/hw_counters/rcvd_rnr_err"
ATTEMPTS = 8


class Replays:
    def __init__(self, guest: Guest) -> None:
        self._guest = guest
        probes = (f"r:replays/{name} {name} status=$retval:s32\n" for name in FUNCTIONS)
        guest.write(f"{TRACING}/kprobe_events", "".join(probes))
        guest.write(f"{TRACING}/trace", "")
        guest.write(f"{EVENTS}/filter", "status != 0")
        guest.write(f"{EVENTS}/enable", "1")

    def count(self) -> int:
        """Return how many of the guest's registrations and invalidations have failed."""
        failed = self._guest.read(f"{TRACING}/trace").count(" status=-")
        # That also causes a retransmission, and would be this driver's fault.
        if failed and int(self._guest.sh(f"cat {NOT_READY}")):
            raise BedError(f"{self._guest.name} found its peer without a receive buffer")
        return failed

    def close(self) -> None:
        self._guest.write(f"{EVENTS}/enable", "0")
        self._guest.write(f"{TRACING}/kprobe_events", "")


def despite_replays(attempt: Callable[[], bool]) -> None:
    """Repeat `attempt`, which returns false if a replay spoiled it, until it returns true."""
    for _ in range(ATTEMPTS):
        if attempt():
            return
        say("trying again after soft-RoCE repeated a registration on the C node")
    raise BedError(f"soft-RoCE failed the C node's connection {ATTEMPTS} times in a row")
