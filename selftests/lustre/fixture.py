# SPDX-License-Identifier: GPL-2.0
"""Building the test modules that use LNet."""

import shutil
from functools import cache
from pathlib import Path

from bed import TOP, builds, host
from bed.kernels import System


@cache
def module(name: str, system: System) -> Path:
    """Return the module in the folder `name`, for a kernel and its Lustre."""
    folder = Path(__file__).with_name(name)
    sources = [folder / "Kbuild", *sorted(folder.glob("*.[ch]")), TOP / "bindings/lustre.mk"]
    build = system.kernel.build

    def make(out: Path) -> None:
        for source in sources:
            shutil.copy(source, out)
        builds.kbuild(system.kernel, out, f"LUSTRE={system.lustre}")
        host("strip", "--strip-debug", out / f"{name}.ko")

    against = builds.stamp(build / "Module.symvers", Path(f"{system.lustre}/lnet/lnet/lnet.ko"))
    inputs = ([source.read_bytes() for source in sources], against)
    return builds.product(name, inputs, make) / f"{name}.ko"
