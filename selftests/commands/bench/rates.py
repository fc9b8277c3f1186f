# SPDX-License-Identifier: GPL-2.0
"""Rates, from rows that take turns.

A host's speed drifts by more than the drivers differ. So each row has its own pair of guests, and
all run one workload within seconds of each other. The others are idle meanwhile, not paused: QEMU
drops the packets of a guest that it pauses.
"""

import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import batched, cycle, islice
from random import Random

from bed import Bed, BedError, parallel
from bed.util import say
from lustre.network import Shaper

from .plan import Plan
from .profile import Profile, profile
from .results import Results, spread
from .rigs import MIB, WORKLOADS, End, Rig, Workload, rig
from .sampling import DRIVER_COUNTERS, MESSAGE_COUNTERS, Sample, Sampler

ROUNDS_PER_LOAD = 4
"""Then the rows change guests and load their drivers afresh, so that no luck lasts."""
WARM_UP = 0.2
DELAY_STRETCH = 4
"""A delayed link is slower, so its samples and their warm-up take so many times as long."""


def _figures(workload: Workload, rate: float, samples: Sequence[Sample]) -> dict[str, float]:
    def total(*names: str) -> float:
        return sum(each.get(name, 0) for each in samples for name in names)

    if not rate:
        raise BedError(f"no traffic flowed in {workload}")
    figures = {"rpcs_per_second": rate}
    if samples:
        figures["context_switches_per_rpc"] = total("context_switches") / rate
    if workload.size:
        figures["mib_per_second"] = rate * workload.size / MIB
    if messages := total(*MESSAGE_COUNTERS):
        figures["messages_per_rpc"] = (
            messages / rate / sum(MESSAGE_COUNTERS[0] in s for s in samples)
        )
        figures |= {f"{name}_per_message": total(name) / messages for name in DRIVER_COUNTERS}
    return figures


class Row:
    """A connected pair of nodes."""

    def __init__(self, name: str, bed: Bed, ends: Sequence[End]) -> None:
        self.name, self.bed = name, bed
        self._samplers = bed.each(Sampler)
        self.rig: Rig = rig(bed, ends)
        self.rig.up()
        if not self.rig.connect():
            raise BedError(f"the nodes of row {name} cannot connect")

    def _watch(self, seconds: float, stretch: int = 1) -> list[Sample]:
        time.sleep(WARM_UP * stretch)
        return parallel(lambda sampler: sampler(seconds * stretch), self._samplers)

    def turn(self, workload: Workload, seconds: float, stretch: int) -> dict[str, float]:
        return _figures(workload, *self.rig.measure(partial(self._watch, seconds, stretch)))

    def profile(self) -> list[Profile]:
        profiles: list[Profile] = []

        def watch() -> list[Sample]:
            profiles.extend(self.bed.each(profile))
            return self._watch(WARM_UP)

        self.rig.measure(watch)
        return profiles

    def close(self) -> None:
        self.rig.close()
        self.bed.clean()


def _race(rows: Sequence[Row], name: str, rounds: Sequence[int], plan: Plan, out: Results) -> None:
    workload = WORKLOADS[name]
    # The usual time holds too few of the largest transfers.
    seconds = plan.milliseconds / 1000 * (2 if workload.size == MIB else 1)
    stretch = DELAY_STRETCH if plan.delay_ms else 1
    parallel(lambda row: row.rig.prepare(workload), rows)
    for each in rounds:
        for row in Random(each).sample(rows, len(rows)):
            out.add(out.rates[name], row.name, row.turn(workload, seconds, stretch))
    if plan.profile and not workload.files and rounds[-1] == plan.rounds - 1:
        out.profiles[name] = {row.name: row.profile() for row in rows}
    parallel(lambda row: row.rig.check(), rows)


@contextmanager
def delayed(beds: Sequence[Bed], milliseconds: int) -> Iterator[None]:
    """Delay each packet, in either direction. The guests must have no traffic yet."""
    with ExitStack() as stack:
        for guest in (guest for bed in beds for guest in bed) if milliseconds else ():
            stack.enter_context(Shaper(guest)(f"delay {milliseconds}ms"))
        yield


def measure(beds: Sequence[Bed], plan: Plan, results: Results) -> Iterator[int]:
    """Run the plan's workloads, with a bed for each row.

    Yields the number of rounds done whenever all workloads have had as many.
    """
    results.rates = {name: {row: {} for row in plan.rows} for name in plan.workloads}
    for load, rounds in enumerate(batched(range(plan.rounds), ROUNDS_PER_LOAD, strict=False)):
        seats = zip(plan.rows, islice(cycle(beds), load, None), strict=False)
        rows = parallel(lambda seat: Row(*seat, plan.rows[seat[0]]), seats)
        for name, series in results.rates.items():
            _race(rows, name, rounds, plan, results)
            medians = (
                f"{row} {spread(series[row]['rpcs_per_second']).median:.0f}" for row in series
            )
            say(f"{rounds[-1] + 1}/{plan.rounds} rounds of {name}, RPC/s: {', '.join(medians)}")
        yield rounds[-1] + 1
        parallel(Row.close, rows)
