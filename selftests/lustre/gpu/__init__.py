# SPDX-License-Identifier: GPL-2.0
"""A stand-in for nvidia-fs, whose "GPU" only DMA can reach."""

from bed import Guest, Skip
from lustre import fixture

RUN = "/sys/module/gpu/parameters/run"
MEMORY = "/sys/kernel/debug/gpu/device"
"""What the GPU holds, as a file."""


class Gpu:
    """The module in one guest."""

    def __init__(self, guest: Guest) -> None:
        if guest.system.kernel.name not in {"plain", "debug"}:
            raise Skip("the stand-in GPU needs the plain or the debug kernel")
        guest.use_soft_roce()
        self._guest = guest
        self._module = fixture.module("gpu", guest.system)

    def load(self) -> None:
        """Offer it to LNet, which must be loaded."""
        self._guest.sh(f"insmod {self._module}")

    def transfer(self, verb: str, path: str, size: int) -> int:
        """Read or write the start of a file with O_DIRECT. Return the count or a negative errno."""
        self._guest.write(RUN, f"{verb} {path} {size}", 120)
        return int(self._guest.read(RUN).split()[0])
