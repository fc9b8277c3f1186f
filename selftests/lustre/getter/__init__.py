# SPDX-License-Identifier: GPL-2.0
"""Builds and drives getter.c, which makes GETs with short replies."""

import shutil
import tempfile
from functools import cache
from pathlib import Path
from typing import NamedTuple

from bed import CACHE, TOP, host
from bed.kernels import System
from lustre.node import Node

CONTROL = "/sys/module/getter/parameters/get"


class Reply(NamedTuple):
    """How a GET ended."""

    status: int
    reported: int
    wrong: int
    """Bytes of the whole sink that differ from what the report implies."""


@cache
def _module(system: System) -> Path:
    (CACHE / "builds").mkdir(exist_ok=True)
    out = Path(tempfile.mkdtemp(prefix="getter-", dir=CACHE / "builds"))
    here = Path(__file__).parent
    for source in (here / "Kbuild", here / "getter.c", TOP / "bindings/lustre.mk"):
        shutil.copy(source, out)
    build = system.kernel.build
    llvm = ["LLVM=1"] if "CONFIG_CC_IS_CLANG=y" in (build / ".config").read_text() else []
    host("make", "-C", build, f"M={out}", f"LUSTRE={system.lustre}", *llvm)
    host("strip", "--strip-debug", out / "getter.ko")
    return out / "getter.ko"


def load(node: Node) -> None:
    """Let a node make and answer these GETs."""
    node.guest.write("/run/getter.ko", _module(node.guest.system).read_bytes())
    node.guest.sh("insmod /run/getter.ko")


def get(node: Node, source: Node, sink: int, reply: int) -> Reply:
    """GET into `sink` bytes from a source that has only `reply` to give."""
    node.guest.write(CONTROL, f"{source.nid} {sink} {reply}")
    return Reply(*map(int, node.guest.read(CONTROL).split()))
