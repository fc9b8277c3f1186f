# SPDX-License-Identifier: GPL-2.0
"""How often each block of a guest's kernel code has run, as count_blocks.c records it."""

import struct
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from . import builds
from .util import BedError, host

SOURCE = Path(__file__).with_name("count_blocks.c")
USED = struct.Struct("Q")
BLOCK = struct.Struct("QQIIQ")


class Block(NamedTuple):
    address: int
    runs: int
    instructions: int
    atomics: int
    """Its instructions that have a lock prefix."""
    target: int
    """The address of the direct call or long jump that ends it, or 0."""


def arguments(table: Path) -> list[str]:
    """Return the arguments that make QEMU keep its counts in the file `table`."""
    compiler = ("gcc", "-O2", "-Wall", "-Werror", "-shared", "-fPIC", SOURCE, "-o")
    built = builds.product("count", SOURCE.read_bytes(), lambda out: host(*compiler, out / "so"))
    return ["-plugin", f"{built / 'so'},out={table}"]


def snapshot(table: Path) -> bytes:
    """Return the counts so far, for `between`."""
    with table.open("rb") as file:
        (used,) = USED.unpack(file.read(USED.size))
        counts = file.read(used * BLOCK.size)
        if not file.read(1):
            raise BedError(f"{table} is full; raise MAX_BLOCKS")
        return counts


def between(before: bytes, after: bytes) -> Iterator[Block]:
    """Yield the blocks that have run between two snapshots, with their runs in that time."""
    earlier = BLOCK.iter_unpack(before.ljust(len(after), b"\0"))
    for old, new in zip(earlier, BLOCK.iter_unpack(after), strict=True):
        if runs := new[1] - old[1]:
            yield Block(new[0], runs, *new[2:])
