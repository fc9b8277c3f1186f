# SPDX-License-Identifier: GPL-2.0
"""Counters and memory, read from a guest."""

import re
import time
from collections import Counter

from bed import Guest

type Sample = dict[str, float]
"""How fast each counter rose, per second."""

DRIVER_COUNTERS = ("work_requests", "doorbells", "completions", "wakeups")
MESSAGE_COUNTERS = ("messages_sent", "messages_received")

# Only builtins run, and the guest reads the clock itself: a process started on
# a saturated guest waits too long for the host's clock to be of use.
SAMPLER = r"""
snapshot() {
    local lnet= driver= stat now
    read -r -d '' stat </proc/stat
    read -r -d '' driver </sys/kernel/debug/ko2iblnd/interfaces
    read -r lnet </sys/kernel/debug/lnet/stats
    now=$EPOCHREALTIME
    taken+=("$now" "$lnet" "$stat" "$driver")
} 2>/dev/null
while read -r seconds; do
    taken=()
    snapshot; read -r -t "$seconds"; snapshot
    printf '%s\0' "${taken[@]}" $'\nend\n'
done
"""


def _counters(lnet: str, stat: str, driver: str) -> Counter[str]:
    counters: Counter[str] = Counter()
    counters["context_switches"] = int(re.findall(r"^ctxt (\d+)", stat, re.M)[0])
    if lnet:
        counters["lnet_bytes_received"] = int(lnet.split()[8])
    for name, value in re.findall(r"\b(\w+): (\d+)", driver):
        if name in DRIVER_COUNTERS + MESSAGE_COUNTERS:
            counters[name] += int(value)
    return counters


class Sampler:
    """Watches one guest's counters, when asked to."""

    def __init__(self, guest: Guest) -> None:
        self._job = guest.spawn(SAMPLER)

    def __call__(self, seconds: float) -> Sample:
        self._job.send(f"{seconds}\n")
        text = "\n".join(iter(lambda: self._job.readline(seconds + 120), "end"))
        began, *fields = text.lstrip("\0").split("\0")
        first, ended, last = _counters(*fields[:3]), fields[3], _counters(*fields[4:7])
        return {name: (last[name] - first[name]) / (float(ended) - float(began)) for name in last}


def _free_kib(guest: Guest) -> int:
    guest.write("/proc/sys/vm/drop_caches", "3")
    guest.write("/proc/sys/vm/stat_refresh", "1")
    zones = guest.read("/proc/zoneinfo")
    # MemFree leaves out the per-CPU page lists, which swing by tens of MiB.
    return 4 * sum(map(int, re.findall(r"^ +(?:pages free|count:) +(\d+)$", zones, re.M)))


def free_kib(guest: Guest) -> int:
    """Return the guest's free memory, once deferred frees have settled."""
    last = _free_kib(guest)
    for _ in range(20):
        time.sleep(0.25)
        last, before = _free_kib(guest), last
        if abs(last - before) <= 32:
            break
    return last
