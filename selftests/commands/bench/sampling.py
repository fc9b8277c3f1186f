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
WARM_UP = 0.3

# Only builtins run, and the guest reads the clock itself: a process started on
# a saturated guest waits too long for the host's clock to be of use.
SAMPLER = """
nap() {{ read -r -t "$1"; }}
snapshot() {{
    local lnet= driver= stat now
    read -r -d '' stat </proc/stat
    read -r -d '' driver </sys/kernel/debug/ko2iblnd/interfaces
    read -r lnet </sys/kernel/debug/lnet/stats
    now=$EPOCHREALTIME
    taken+=("$now" "$lnet" "$stat" "$driver")
}}
nap {warm_up}; snapshot; nap {seconds}; snapshot
printf '%s\\0' "${{taken[@]}}"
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


def sample(guest: Guest, seconds: float) -> Sample:
    """Watch a guest's counters for a while."""
    job = guest.spawn(SAMPLER.format(warm_up=WARM_UP, seconds=seconds))
    began, *fields = job.wait(seconds + 120).out.split("\0")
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
