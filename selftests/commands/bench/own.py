# SPDX-License-Identifier: GPL-2.0
"""What the module itself executes and allocates, which soft-RoCE's own work would hide."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from bed import Bed, BedError, blocks
from bed.symbols import Symbol, Symbols, readable

from .operations import OPERATIONS, Operation, connected
from .rigs import MIB, End

FUNCTIONS = 25
ALLOCATOR = re.compile(r"(?<!de)(?<!mem)(?<!is_vm)alloc|k(mem|str)n?dup|get_(free|zeroed)_page")
"""The kernel's functions that allocate. A native build also frees through one of them."""
PROBE = "o2ib_get_unreserved_page"
"""Takes a page and frees it, at most once a millisecond, to learn whether memory is short."""
RUNS = 3
"""The most runs of an operation. Pools may still grow in the earlier ones."""


@dataclass(frozen=True)
class Cost:
    """What one operation takes in both nodes' modules together."""

    by_node: list[float]
    """The client's instructions, and the server's."""
    atomics: float
    functions: dict[str, int]
    """The instructions of the costliest."""
    allocators: dict[str, float]
    """The calls to the kernel's allocators, by the function that makes them."""

    @property
    def instructions(self) -> float:
        return sum(self.by_node)

    @property
    def allocations(self) -> float:
        """The calls that are made for messages, and so not the probe's."""
        return sum(calls for name, calls in self.allocators.items() if name != PROBE)


def _is_driver(symbol: Symbol, end: End) -> bool:
    """The stand-in core shares the module. Its C is all but the helpers, which begin with o2ib_."""
    if symbol.module != "ko2iblnd" or end.driver != "standin":
        return symbol.module == "ko2iblnd"
    name = symbol.function
    return not name.startswith("o2ib_shim_") and (name.startswith(("_R", "o2ib_")) or "::" in name)


def _is_allocator(symbol: Symbol) -> bool:
    return symbol.module != "ko2iblnd" and bool(ALLOCATOR.search(symbol.function))


class Meter:
    """Reads the block counts of guests whose drivers are loaded."""

    def __init__(self, bed: Bed, ends: Sequence[End]) -> None:
        self._bed, self._ends = bed, ends
        self._symbols = bed.each(Symbols)

    def since(self, before: Sequence[bytes], count: int) -> Cost:
        """Return the cost of each of the `count` operations since the snapshots `before`."""
        spent: Counter[str] = Counter()
        calls: Counter[str] = Counter()
        by_node, atomics = [], 0
        nodes = zip(before, _snapshots(self._bed), self._symbols, self._ends, strict=True)
        for old, new, names, end in nodes:
            earlier = spent.total()
            for block in blocks.between(old, new):
                if _is_driver(symbol := names.at(block.address), end):
                    spent[symbol.function] += block.runs * block.instructions
                    atomics += block.runs * block.atomics
                    if _is_allocator(names.at(block.target)):
                        calls[symbol.function] += block.runs
            by_node.append((spent.total() - earlier) / count)
        costliest = dict(spent.most_common(FUNCTIONS))
        functions = zip(readable(costliest), costliest.values(), strict=True)
        callers = zip(readable(calls), calls.values(), strict=True)
        return Cost(
            by_node,
            atomics / count,
            {name: total // count for name, total in functions},
            {name: total / count for name, total in callers},
        )


def _snapshots(bed: Bed) -> list[bytes]:
    return [blocks.snapshot(guest.block_counts) for guest in bed]


def measure(bed: Bed, ends: Sequence[End], names: Sequence[str]) -> dict[str, Cost]:
    """Count the named operations, in guests whose hardware is `profiled`."""
    unloaded = _snapshots(bed)
    operations = connected(bed, ends)
    meter = Meter(bed, ends)
    if not meter.since(unloaded, 1).allocations:
        raise BedError("the count of allocations missed even those that make a connection")

    def cost(operation: Operation) -> Cost:
        count = max(16, min(200, 4 * MIB // operation.size)) if operation.depth == 1 else 1000
        operations.run(operation, 4 * operation.depth)
        for _ in range(RUNS):
            before = _snapshots(bed)
            operations.run(operation, count)
            if not (found := meter.since(before, count)).allocations:
                break
        return found

    costs = {name: cost(OPERATIONS[name]) for name in names}
    operations.close()
    return costs
