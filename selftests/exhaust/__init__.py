# SPDX-License-Identifier: GPL-2.0
"""A guest whose memory is all dirty, by way of a module that takes it."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from bed import Guest, Timeout, builds
from bed.kernels import Kernel

MIN_FREE = "/proc/sys/vm/min_free_kbytes"
RESERVES_KIB = 128 << 10
"""Enough for soft-RoCE's packets and the stand-in's buffers, which a real client does not need."""


def module(kernel: Kernel) -> Path:
    sources = [Path(__file__).with_name(name) for name in ("Kbuild", "exhaust.c")]

    def make(out: Path) -> None:
        for source in sources:
            shutil.copy(source, out)
        builds.kbuild(kernel, out)

    inputs = [each.read_bytes() for each in sources], builds.stamp(kernel.build / "Module.symvers")
    return builds.product("exhaust", inputs, make) / "exhaust.ko"


@contextmanager
def exhausted(guest: Guest, seconds: int = 60, *, reclaimable: bool = False) -> Iterator[None]:
    """Leave only the kernel's reserves meanwhile, which must be less than `seconds`.

    The guest may answer no command in that time. If the memory is `reclaimable`, direct reclaim
    gets it back, but kswapd does not.
    """
    usual, mark = guest.read(MIN_FREE), guest.mark()
    guest.sh(f"insmod {module(guest.system.kernel)} reclaimable={reclaimable:d}")
    guest.write(MIN_FREE, str(RESERVES_KIB))
    guest.write("/sys/module/exhaust/parameters/seconds", str(seconds))
    guest.wait_log("memory has run out", 120, mark)
    yield
    if "memory is back" in guest.dmesg(mark):
        raise Timeout(f"{guest} had memory again before the traffic ended")
    guest.monitor("inject-nmi")
    guest.sh("rmmod exhaust")
    guest.write(MIN_FREE, usual)
