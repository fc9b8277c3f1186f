# SPDX-License-Identifier: GPL-2.0
"""The instructions that the module itself executes, which soft-RoCE's own would hide."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from bed import Bed, blocks
from bed.symbols import Symbol, Symbols, readable

from .costs import Kind, connected
from .rigs import KIB, MIB, End

OPERATIONS: dict[str, tuple[Kind, int]] = {
    "put-256": ("put", 256),
    "put-4k": ("put", 4 * KIB),
    "put-16k": ("put", 16 * KIB),
    "get-64k": ("get", 64 * KIB),
    "put-1m": ("put", MIB),
    "get-1m": ("get", MIB),
}
FUNCTIONS = 25


@dataclass(frozen=True)
class Cost:
    """What one operation takes in both nodes' modules together."""

    instructions: float
    atomics: float
    functions: dict[str, int]
    """The instructions of the costliest."""


def _is_driver(symbol: Symbol, end: End) -> bool:
    """The stand-in core shares the module. Its C is all but the helpers, which begin with o2ib_."""
    if symbol.module != "ko2iblnd" or end.driver != "standin":
        return symbol.module == "ko2iblnd"
    name = symbol.function
    return not name.startswith("o2ib_shim_") and (name.startswith(("_R", "o2ib_")) or "::" in name)


def measure(bed: Bed, ends: Sequence[End]) -> dict[str, Cost]:
    """Count each operation, one at a time, in guests whose hardware is `profiled`."""
    operations = connected(bed, ends)
    symbols = bed.each(Symbols)

    def each(run: Callable[[], object], count: int) -> Cost:
        before = [blocks.snapshot(guest.block_counts) for guest in bed]
        run()
        after = [blocks.snapshot(guest.block_counts) for guest in bed]
        spent: Counter[str] = Counter()
        atomics = 0
        for old, new, names, end in zip(before, after, symbols, ends, strict=True):
            for block in blocks.between(old, new):
                if _is_driver(symbol := names.at(block.address), end):
                    spent[symbol.function] += block.runs * block.instructions
                    atomics += block.runs * block.atomics
        costliest = dict(spent.most_common(FUNCTIONS))
        shares = (total // count for total in costliest.values())
        functions = dict(zip(readable(costliest), shares, strict=True))
        return Cost(spent.total() / count, atomics / count, functions)

    def cost(kind: Kind, size: int) -> Cost:
        count = max(16, min(200, 4 * MIB // size))
        operations.run(kind, size, 4)
        return each(lambda: operations.run(kind, size, count), count)

    found = {name: cost(*operation) for name, operation in OPERATIONS.items()}
    operations.close()
    return found
