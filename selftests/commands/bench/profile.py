# SPDX-License-Identifier: GPL-2.0
"""Where a guest's time goes."""

import re
from bisect import bisect_right
from collections import Counter

from bed import Guest
from bed.util import host

SECONDS = 5
FUNCTIONS = 20
RECORD = "perf record --no-buildid --no-buildid-cache --no-bpf-event --synth=no -e cpu-clock -F 499"

type Profile = dict[str, dict[str, float]]
"""Per cent of the samples, by "module" and by "function"."""


def profile(guest: Guest) -> Profile:
    """Sample the guest's CPUs for a while."""
    data, table = f"{guest.name}.perf", f"{guest.name}.kallsyms"
    guest.sh(f"{RECORD} -a -o /tmp/{data} -- sleep {SECONDS} && cp /tmp/{data} /share", 300)
    guest.sh(f"cat /proc/kallsyms >/share/{table}", 300)
    lines = re.findall(
        r"^(\w+) [tT] (\S+)(?:\t\[(\w+)\])?$", (guest.share / table).read_text(), re.M
    )
    symbols = sorted(
        (int(address, 16), name, module or "kernel") for address, name, module in lines
    )
    symbols.insert(0, (0, "programs", "programs"))
    addresses = host("perf", "script", "-F", "ip", "-i", guest.share / data).split()
    hits = [
        symbols[bisect_right(symbols, int(address, 16), key=lambda symbol: symbol[0]) - 1]
        for address in addresses
    ]

    def shares(column: int) -> dict[str, float]:
        counts = Counter(str(hit[column]) for hit in hits).most_common(FUNCTIONS)
        return {name: round(100 * count / len(hits), 1) for name, count in counts}

    return {"module": shares(2), "function": shares(1)}
