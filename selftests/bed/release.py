# SPDX-License-Identifier: GPL-2.0
"""The module as it was released, built from the checkout's own history."""

import os
import shutil
import tempfile
from pathlib import Path

from .builds import product, stamp
from .kernels import Kernel
from .util import TOP, BedError, Skip, host, say

COMMIT = "693f88300da788bb0f187594e8a3e0ff8453853f"
NAME = COMMIT[:7]
TIMEOUT = 1800
"""Seconds for a test that may be the one to build it."""


def _git(*arguments: str | Path) -> str:
    return host("git", "-c", f"safe.directory={TOP}", *arguments, cwd=TOP)


def _require_commit() -> None:
    try:
        _git("cat-file", "-e", f"{COMMIT}^{{commit}}")
    except BedError:
        raise Skip(
            f"git finds no commit {NAME}: fetch the whole history, "
            "and in a linked worktree name the main checkout in BIND="
        ) from None


def unpack(tree: Path) -> None:
    """Put the release's sources in `tree`, or raise Skip."""
    _require_commit()
    with tempfile.NamedTemporaryFile(suffix=".tar") as archive:
        _git("archive", "--output", archive.name, COMMIT)
        shutil.unpack_archive(archive.name, tree, filter="data")


def module(kernel: Kernel, lustre: Path | None = None) -> Path:
    """Return the release's ko2iblnd.ko, for `lustre` or with its own stand-in, or raise Skip."""
    if not (kernel.build / "rust/libkernel.rmeta").exists():
        raise Skip(f"{NAME} needs rust/libkernel.rmeta, which the {kernel.name} kernel lacks")
    _require_commit()

    def make(out: Path) -> None:
        say(f"building ko2iblnd.ko ({NAME}) for the {kernel.name} kernel")
        with tempfile.TemporaryDirectory() as scratch:
            tree = Path(scratch)
            unpack(tree)
            variables = f"KDIR={kernel.build}", f"LUSTRE={lustre or ''}"
            host("make", f"-j{os.process_cpu_count()}", *variables, cwd=tree)
            host("strip", "--strip-debug", "-o", out / "ko2iblnd.ko", tree / "ko2iblnd.ko")

    inputs = [kernel.build / "Module.symvers", *([lustre / "lnet/lnet/lnet.ko"] if lustre else [])]
    key = (COMMIT, stamp(*inputs))
    return product("release-lustre" if lustre else "release", key, make) / "ko2iblnd.ko"
