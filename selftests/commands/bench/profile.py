# SPDX-License-Identifier: GPL-2.0
"""Where a guest's time goes."""

import re
from bisect import bisect_right
from collections import Counter
from operator import attrgetter
from typing import NamedTuple

from bed import Guest
from bed.util import host

SECONDS = 5
FUNCTIONS = 20
RECORD = "perf record --no-buildid --no-buildid-cache --no-bpf-event --synth=no -e cpu-clock -F 499"

type Profile = dict[str, dict[str, float]]
"""Per cent of the samples, by "module" and by "function"."""


class Symbol(NamedTuple):
    address: int
    function: str
    module: str


def _symbols(guest: Guest) -> list[Symbol]:
    table = guest.share / f"{guest.name}.kallsyms"
    guest.sh(f"cat /proc/kallsyms >/share/{table.name}", 300)
    lines = re.findall(r"^(\w+) [tT] (\S+)(?:\t\[(\w+)\])?$", table.read_text(), re.M)
    kernel = (Symbol(int(at, 16), name, module or "kernel") for at, name, module in lines)
    return [Symbol(0, "programs", "programs"), *sorted(kernel)]


def _shares(names: list[str]) -> dict[str, float]:
    commonest = dict(Counter(names).most_common(FUNCTIONS))
    readable = host("llvm-cxxfilt", *commonest).replace("ko2iblnd_main::", "").splitlines()
    percents = (round(100 * count / len(names), 1) for count in commonest.values())
    return dict(zip(readable, percents, strict=True))


def profile(guest: Guest) -> Profile:
    """Sample the guest's CPUs for a while."""
    data = f"{guest.name}.perf"
    guest.sh(f"{RECORD} -a -o /tmp/{data} -- sleep {SECONDS} && cp /tmp/{data} /share", 300)
    symbols = _symbols(guest)
    hits = [
        symbols[bisect_right(symbols, int(address, 16), key=attrgetter("address")) - 1]
        for address in host("perf", "script", "-F", "ip", "-i", guest.share / data).split()
    ]
    return {
        "module": _shares([hit.module for hit in hits]),
        "function": _shares([hit.function for hit in hits]),
    }
