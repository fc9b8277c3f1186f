# SPDX-License-Identifier: GPL-2.0
"""Choosing and building the strict adapter, which takes soft-RoCE's place in a guest."""

from functools import cache
from pathlib import Path

from . import builds
from .kernels import FLAVOURS, Kernel
from .util import CACHE, TOP, host, locked, say, setting

PROFILES = ("mlx5", "mlx5_ib", "hfi1", "irdma", "bnxt_re", "qedr")
SOURCES = TOP / "selftests/strict"


def chosen() -> str | None:
    """Return the profile that the user asked for."""
    name = setting("ADAPTER", "none", ("none", *PROFILES))
    return None if name == "none" else name


def fits(kernel: Kernel) -> bool:
    """Whether the bed has the kernel's source, from which the adapter is built."""
    return kernel.name in FLAVOURS


@cache
def module(kernel: Kernel) -> Path:
    """Return an rdma_rxe.ko that is the strict adapter."""
    theirs = (kernel.build / "source").resolve() / "drivers/infiniband/sw/rxe"
    ours = [SOURCES / "Kbuild", *sorted(SOURCES.glob("*.[ch]"))]
    sources = {Path(path.name): path.read_bytes() for path in ours}
    sources |= {Path("rxe", path.name): path.read_bytes() for path in sorted(theirs.glob("*.[ch]"))}
    name = f"strict-{kernel.name}"

    def make(out: Path) -> None:
        say(f"building the strict adapter for the {kernel.name} kernel")
        tree = CACHE / "builds" / name
        with locked(name):
            builds.update_copy(tree, sources)
            builds.kbuild(kernel, tree)
            host("strip", "--strip-debug", "-o", out / "rdma_rxe.ko", tree / "rdma_rxe.ko")

    key = (sources, builds.stamp(kernel.build / "Module.symvers", kernel.image))
    return builds.product(name, key, make) / "rdma_rxe.ko"
