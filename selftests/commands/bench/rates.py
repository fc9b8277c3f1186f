# SPDX-License-Identifier: GPL-2.0
"""Rates, from rows that take turns.

A host's speed drifts by more than the drivers differ. So each row has its own pair of guests, all
run the same workload, and only one pair is awake at a time. A paused guest's clock stands still.
"""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import batched, cycle, islice
from random import Random

from bed import Bed, BedError, parallel
from bed.util import say

from .plan import Plan
from .profile import profile
from .results import Results, spread
from .rigs import MIB, WORKLOADS, End, Workload, rig
from .sampling import DRIVER_COUNTERS, MESSAGE_COUNTERS, Sample, Sampler

ROUNDS_PER_LOAD = 8
"""Then the rows change guests and load their drivers afresh, so that no luck lasts."""
WARM_UP = 0.3


def _figures(workload: Workload, rate: float, samples: Sequence[Sample]) -> dict[str, float]:
    def total(*names: str) -> float:
        return sum(each.get(name, 0) for each in samples for name in names)

    figures = {
        "rpcs_per_second": rate,
        "context_switches_per_rpc": total("context_switches") / rate,
    }
    if workload.size:
        figures["mib_per_second"] = rate * workload.size / MIB
    if messages := total(*MESSAGE_COUNTERS):
        figures["messages_per_rpc"] = (
            messages / rate / sum(MESSAGE_COUNTERS[0] in s for s in samples)
        )
        figures |= {f"{name}_per_message": total(name) / messages for name in DRIVER_COUNTERS}
    return figures


class Row:
    """A connected pair of nodes, paused between its turns."""

    def __init__(self, name: str, bed: Bed, ends: Sequence[End]) -> None:
        self.name, self.bed = name, bed
        self._samplers = bed.each(Sampler)
        self.rig = rig(bed, ends)
        self.rig.up()
        if not self.rig.connect():
            raise BedError(f"the nodes of row {name} cannot connect")
        self._tell("stop")

    def _tell(self, command: str) -> None:
        self.bed.each(lambda guest: guest.monitor(command))

    @contextmanager
    def awake(self) -> Iterator[None]:
        self._tell("cont")
        yield
        self._tell("stop")

    def start(self, workload: Workload) -> None:
        with self.awake():
            self.rig.start(workload)
            time.sleep(WARM_UP)

    def turn(self, workload: Workload, seconds: float) -> dict[str, float]:
        """Measure the running workload; for longer, if not one RPC ends in that time."""
        with self.awake():
            for stretch in (1, 4, 16):
                samples = self._watch(seconds * stretch)
                if rate := self.rig.rate(samples):
                    return _figures(workload, rate, samples)
        raise BedError(f"no traffic flowed in {workload} of row {self.name}")

    def _watch(self, seconds: float) -> list[Sample]:
        return parallel(lambda sampler: sampler(seconds), self._samplers)

    def stop(self) -> None:
        with self.awake():
            self.rig.stop()

    def close(self) -> None:
        self._tell("cont")
        self.rig.close()
        self.bed.clean()


def _race(rows: Sequence[Row], name: str, rounds: Sequence[int], plan: Plan, out: Results) -> None:
    workload = WORKLOADS[name]
    # The usual time holds too few of the largest transfers.
    seconds = plan.milliseconds / 1000 * (3 if workload.size == MIB else 1)
    for row in rows:
        row.start(workload)
    for each in rounds:
        for row in Random(each).sample(rows, len(rows)):
            out.add(out.rates[name], row.name, row.turn(workload, seconds))
    for row in rows:
        if plan.profile and rounds[-1] == plan.rounds - 1:
            with row.awake():
                out.profiles.setdefault(name, {})[row.name] = row.bed.each(profile)
        row.stop()


def measure(beds: Sequence[Bed], plan: Plan, results: Results) -> None:
    """Run the plan's workloads, with a bed for each row."""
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
        parallel(Row.close, rows)
