# SPDX-License-Identifier: GPL-2.0
"""The function and the module at an address of a guest's kernel."""

import re
from bisect import bisect_right
from collections.abc import Iterable
from operator import attrgetter
from typing import NamedTuple

from .guest import Guest
from .util import host


class Symbol(NamedTuple):
    address: int
    function: str
    module: str


class Symbols:
    """Those of the modules that are loaded now."""

    def __init__(self, guest: Guest) -> None:
        table = guest.share / f"{guest.name}.kallsyms"
        guest.sh(f"cat /proc/kallsyms >/share/{table.name}", 300)
        lines = re.findall(r"^(\w+) [tT] ([^\t\n]+)(?:\t\[(\w+)\])?$", table.read_text(), re.M)
        kernel = (Symbol(int(at, 16), name, module or "kernel") for at, name, module in lines)
        self._sorted = [Symbol(0, "programs", "programs"), *sorted(kernel)]

    def at(self, address: int) -> Symbol:
        return self._sorted[bisect_right(self._sorted, address, key=attrgetter("address")) - 1]


def readable(functions: Iterable[str]) -> list[str]:
    """Return Rust's paths in place of its mangled names."""
    names = list(functions)
    return host("llvm-cxxfilt", *names).replace("ko2iblnd_main::", "").splitlines() if names else []
