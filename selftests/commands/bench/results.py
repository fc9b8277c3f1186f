# SPDX-License-Identifier: GPL-2.0
"""Samples from all rounds, and their summary as text and JSON."""

import json
import math
import statistics
import textwrap
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from itertools import pairwise
from pathlib import Path
from random import Random

from lustre.mounted import HARMS

from .own import Cost
from .profile import Profile
from .sampling import DRIVER_COUNTERS
from .stalls import CAP, FAULTS, Stalls

BASELINE = "c-c"
RESAMPLES = 2000
ALLOCATIONS = "the module's own allocations"
FOOTPRINT = {
    "idle_interface_kib": "idle interface, KiB",
    "per_connection_kib": "per connection, KiB",
    "after_load_kib": "the same after load",
    "connect_100_ms": "100 connections, ms",
}
STALL_BINS = (0, 1, 2, 3, 10, CAP, math.inf)
STALL_HEADS = (
    *("trials", "least", "median", "95%", "most"),
    *("under 1", "1-2", "2-3", "3-10", f"10-{CAP}", "given up"),
)

type Series = dict[str, dict[str, list[float]]]
"""For each row, for each figure, its value in each round."""


@dataclass(frozen=True)
class Estimate:
    """A median and a range around it."""

    median: float
    low: float
    high: float

    def format(self, digits: int) -> str:
        return f"{self.median:,.{digits}f} ({self.low:,.{digits}f}-{self.high:,.{digits}f})"


def spread(values: Sequence[float]) -> Estimate:
    """Return the median and the quartiles."""
    low, median, high = statistics.quantiles(values, method="inclusive")
    return Estimate(median, low, high)


def ratio(values: Sequence[float], baseline: Sequence[float]) -> Estimate:
    """Return the median of the ratios within rounds, with its 90% bootstrap interval."""
    ratios = [value / base for value, base in zip(values, baseline, strict=False)]
    random = Random(0)
    medians = [statistics.median(random.choices(ratios, k=len(ratios))) for _ in range(RESAMPLES)]
    low, *_, high = statistics.quantiles(medians, n=20)
    return Estimate(statistics.median(ratios), low, high)


def _table(title: str, lines: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    rows = [
        "  ".join([line[0].ljust(widths[0]), *map(str.rjust, line[1:], widths[1:])])
        for line in lines
    ]
    return "\n".join([title, *(f"  {row}".rstrip() for row in rows), ""])


def _median(figures: dict[str, list[float]], name: str) -> str:
    return f"{statistics.median(figures[name]):.2f}" if name in figures else "-"


def _distribution(seconds: Sequence[float]) -> list[str]:
    """Return the cells under STALL_HEADS. A percentile is one of the values, by nearest rank."""
    ordered = sorted(seconds)
    ranks = [ordered[max(math.ceil(share * len(ordered)) - 1, 0)] for share in (0, 0.5, 0.95, 1)]
    return [
        str(len(ordered)),
        *(f"{each:.2f}" if each < CAP else f">{CAP}" for each in ranks),
        *(str(sum(low <= each < high for each in ordered)) for low, high in pairwise(STALL_BINS)),
    ]


@dataclass
class Results:
    setup: dict[str, object]
    rates: dict[str, Series] = field(default_factory=dict)
    """By workload."""
    footprint: Series = field(default_factory=dict)
    costs: dict[str, dict[str, dict[str, float]]] = field(default_factory=dict)
    """By measure, row and operation."""
    functions: dict[str, dict[str, dict[str, int]]] = field(default_factory=dict)
    """The module's own instructions, by row, operation and function."""
    allocators: dict[str, dict[str, dict[str, float]]] = field(default_factory=dict)
    """The module's own allocations, likewise."""
    depths: dict[str, dict[int, int | None]] = field(default_factory=dict)
    profiles: dict[str, dict[str, list[Profile]]] = field(default_factory=dict)
    """By workload and row: the client's, then the server's."""
    stalls: dict[str, dict[str, Stalls]] = field(default_factory=dict)
    """By driver and scene."""

    @staticmethod
    def add(series: Series, row: str, figures: dict[str, float]) -> None:
        for name, value in figures.items():
            series.setdefault(row, {}).setdefault(name, []).append(value)

    def add_own(self, row: str, costs: dict[str, Cost]) -> None:
        for name, cost in costs.items():
            figures = {
                "the module's own instructions": cost.instructions,
                "the client's part of them": cost.by_node[0],
                "the server's part of them": cost.by_node[1],
                "the module's own atomics": cost.atomics,
                ALLOCATIONS: cost.allocations,
            }
            for measure, value in figures.items():
                self.costs.setdefault(measure, {}).setdefault(row, {})[name] = value
        self.allocators[row] = {name: cost.allocators for name, cost in costs.items()}
        self.functions[row] = {name: cost.functions for name, cost in costs.items()}

    def ratios(self, workload: str) -> dict[str, Estimate]:
        """Return each other row's rate against C to C, if that was measured."""
        series = self.rates[workload]
        return {
            row: ratio(figures["rpcs_per_second"], series[BASELINE]["rpcs_per_second"])
            for row, figures in series.items()
            if BASELINE in series and row != BASELINE
        }

    def _rate_table(self, workload: str) -> str:
        ratios = self.ratios(workload)
        heads = ("RPC/s", "MiB/s", "against c-c", "switches/RPC", "WRs", "doorbells", "CQEs")
        lines = [["", *heads, "wake-ups"]]
        for row, figures in self.rates[workload].items():
            lines.append(
                [
                    row,
                    spread(figures["rpcs_per_second"]).format(0),
                    _median(figures, "mib_per_second"),
                    ratios[row].format(2) if row in ratios else "-",
                    _median(figures, "context_switches_per_rpc"),
                    *(_median(figures, f"{name}_per_message") for name in DRIVER_COUNTERS),
                ]
            )
        return _table(workload, lines)

    def footprint_figures(self) -> list[str]:
        """Return the names of those that were measured."""
        return [name for name in FOOTPRINT if any(name in row for row in self.footprint.values())]

    def _footprint_table(self) -> str:
        names = self.footprint_figures()
        lines = [["", *(FOOTPRINT[name] for name in names)]]
        for row, figures in self.footprint.items():
            cells = {name: spread(figures[name]) for name in names}
            lines.append([row, *(cell.format(0) for cell in cells.values())])
            against = "c-1000" if row == "rust-1000" and "c-1000" in self.footprint else "c"
            if (base := self.footprint.get(against)) and row.startswith("rust"):
                lines.append(
                    [f"  {against} over this"]
                    + [
                        f"{spread(base[name]).median / cell.median:.1f}" if cell.median > 0 else "-"
                        for name, cell in cells.items()
                    ]
                )
        return _table("footprint (the server's memory; the client's time)", lines)

    def _cost_table(self, measure: str) -> str:
        rows = self.costs[measure]
        base = rows.get(BASELINE) if measure not in ("crossings", ALLOCATIONS) else None
        digits = 3 if measure == ALLOCATIONS else 0

        def cell(row: str, name: str) -> str:
            share = f" ({rows[row][name] / base[name]:.2f})" if base and row != BASELINE else ""
            return f"{rows[row][name]:,.{digits}f}{share}"

        names = next(iter(rows.values()))
        lines = [["", *rows], *([name, *(cell(row, name) for row in rows)] for name in names)]
        return _table(f"{measure} for one GET, or one PUT and its ACK", lines)

    def _stall_tables(self) -> list[str]:
        times, harms = [["", *STALL_HEADS]], [["", *HARMS, "resumed"]]
        for name, scenes in self.stalls.items():
            for fault in FAULTS:
                by_scene = {f"  {scene}": each.seconds[fault] for scene, each in scenes.items()}
                every = [seconds for each in by_scene.values() for seconds in each]
                for row, values in {f"{name}, {fault}": every, **by_scene}.items():
                    times.append([row, *_distribution(values)])
            for scene, each in scenes.items():
                counts = [*(each.harm.get(harm, 0) for harm in HARMS), each.resumed]
                harms.append([f"{name}, {scene}", *map(str, counts)])
        title = (
            "stalls: seconds from the path's return until each thread has done a new operation\n"
            f"(a trial is given up after {CAP} s, and the C driver has fewer since they take long)"
        )
        return [_table(title, times), _table("what those trials cost, on all nodes", harms)]

    def _profile_text(self, workload: str) -> str:
        lines = [f"{workload}: per cent of each guest's time"]
        for row, profiles in self.profiles[workload].items():
            for end, profile in zip(("client", "server"), profiles, strict=True):
                lines.append(f"  {row}, {end}")
                for shares in profile.values():
                    text = ", ".join(f"{name} {share}" for name, share in shares.items())
                    lines.append(textwrap.indent(textwrap.fill(text, 120), " " * 4))
        return "\n".join([*lines, ""])

    def text(self) -> str:
        parts = [f"{key}: {value}" for key, value in self.setup.items()] + [""]
        parts += map(self._rate_table, self.rates)
        parts += map(self._cost_table, self.costs)
        parts += map(self._profile_text, self.profiles)
        if self.footprint:
            parts.append(self._footprint_table())
        if self.stalls:
            parts += self._stall_tables()
        for row, depths in self.depths.items():
            for asked, reached in depths.items():
                outcome = f"connects at depth {reached}" if reached else "cannot connect"
                parts.append(f"{row}, peer_credits={asked}: {outcome}")
        if not (self.rates or self.costs or self.footprint):
            return "\n".join(parts)
        parts.append(
            "\nMedians, with quartiles; a ratio is taken within each round and has its 90% "
            "interval.\nRows are client-server; `control` is c-c again. Context switches are "
            "both guests' together.\nWRs, doorbells, CQEs and wake-ups are per message sent or "
            "received by this driver.\nAn operation whose name ends in -x32 has 32 in flight."
        )
        return "\n".join(parts)

    def save(self, directory: Path) -> None:
        summary = {
            workload: {row: asdict(estimate) for row, estimate in self.ratios(workload).items()}
            for workload in self.rates
        }
        document = {**asdict(self), "ratios": summary}
        (directory / "bench.json").write_text(json.dumps(document, indent=1) + "\n")
        (directory / "bench.txt").write_text(self.text() + "\n")
