# SPDX-License-Identifier: GPL-2.0
"""Where a guest's time goes."""

from collections import Counter

from bed import Guest
from bed.symbols import Symbols, readable
from bed.util import host

SECONDS = 5
FUNCTIONS = 20
RECORD = "perf record --no-buildid --no-buildid-cache --no-bpf-event --synth=no -e cpu-clock -F 499"

type Profile = dict[str, dict[str, float]]
"""Per cent of the samples, by "module" and by "function"."""


def _shares(names: list[str]) -> dict[str, float]:
    commonest = dict(Counter(names).most_common(FUNCTIONS))
    percents = (round(100 * count / len(names), 1) for count in commonest.values())
    return dict(zip(readable(commonest), percents, strict=True))


def profile(guest: Guest) -> Profile:
    """Sample the guest's CPUs for a while."""
    data = f"{guest.name}.perf"
    guest.sh(f"{RECORD} -a -o /tmp/{data} -- sleep {SECONDS} && cp /tmp/{data} /share", 300)
    symbols = Symbols(guest)
    hits = [
        symbols.at(int(address, 16))
        for address in host("perf", "script", "-F", "ip", "-i", guest.share / data).split()
    ]
    return {
        "module": _shares([hit.module for hit in hits]),
        "function": _shares([hit.function for hit in hits]),
    }
