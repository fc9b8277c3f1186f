# SPDX-License-Identifier: GPL-2.0
"""The results as a picture."""

import os
import sys
from pathlib import Path
from typing import Any

from bed import CACHE

from .results import Estimate, Results, spread

FOOTPRINT = {
    "idle_interface_kib": "Idle interface, KiB",
    "per_connection_kib": "Memory per connection, KiB",
    "after_load_kib": "The same after load, KiB",
    "connect_100_ms": "100 connections, ms",
}


def _bars(axes: Any, places: list[float], values: list[Estimate], **style: object) -> Any:
    below = [max(value.median - value.low, 0) for value in values]
    above = [max(value.high - value.median, 0) for value in values]
    return axes.bar(places, [value.median for value in values], yerr=[below, above], **style)


def _rates(axes: Any, results: Results) -> None:
    groups = {workload: results.ratios(workload) for workload in results.rates}
    if all(groups.values()):
        axes.axhline(1, color="black", linewidth=0.8)
        axes.set_title("Rate against C to C (median, 90% interval)")
    else:
        groups = {
            workload: {row: spread(figures["rpcs_per_second"]) for row, figures in series.items()}
            for workload, series in results.rates.items()
        }
        axes.set(title="RPC/s (median, quartiles)", yscale="log")
    rows = list(next(iter(groups.values())))
    width = 0.8 / len(rows)
    for index, row in enumerate(rows):
        places = [place - 0.4 + width * (index + 0.5) for place in range(len(groups))]
        _bars(axes, places, [group[row] for group in groups.values()], width=width, label=row)
    axes.set_xticks(range(len(groups)), list(groups))
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)


def draw(results: Results, path: Path) -> None:
    sys.path.append(str(CACHE / "python/plot"))
    os.environ["MPLCONFIGDIR"] = str(CACHE / "python/plot-settings")
    from matplotlib.figure import Figure

    footprint = results.footprint_figures()
    layout = [["rates"] * max(len(footprint), 1)] if results.rates else []
    layout += [footprint] if footprint else []
    figure = Figure(figsize=(11, 3.5 * len(layout)), layout="constrained")
    figure.suptitle(str(results.setup["guests"]))
    for name, axes in figure.subplot_mosaic(layout).items():
        if name == "rates":
            _rates(axes, results)
            continue
        values = [spread(figures[name]) for figures in results.footprint.values()]
        places = [float(place) for place in range(len(values))]
        axes.bar_label(_bars(axes, places, values, color="grey"), fmt="{:,.0f}")
        axes.set_xticks(places, list(results.footprint))
        axes.set_title(FOOTPRINT[name])
        axes.margins(y=0.15)
    figure.savefig(path, dpi=100)
