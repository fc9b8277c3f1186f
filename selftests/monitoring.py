# SPDX-License-Identifier: GPL-2.0
"""Running o2ibctl in a guest, and putting what it writes through Prometheus's own engine."""

import json
import shutil
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from bed import TOP, Guest, Result, host
from bed.util import untimed
from fleet import promtool

FILES = TOP / "monitoring"
STEP = 10
"""Seconds between the samples that Prometheus is given."""
HELD = 15
"""For how many more steps the last sample stands, so that an alert has time to fire."""
LINES = 12
"""The most lines or rows that a panel of the dashboard may have."""

type Scrape = Mapping[str, float]


@cache
def program() -> Path:
    with untimed():
        return Path(host(TOP / "scripts/build-o2ibctl").strip())


class Tool:
    """o2ibctl, installed in a guest."""

    def __init__(self, guest: Guest) -> None:
        self.guest = guest
        shutil.copy(program(), guest.share)
        guest.sh("cp /share/o2ibctl /usr/local/bin")

    def run(self, arguments: str) -> Result:
        return self.guest.run(f"o2ibctl {arguments}", check=False)

    def json(self, arguments: str) -> Any:
        return json.loads(self.run(f"{arguments} --json").out)

    def sick(self) -> dict[str, str]:
        """Map each sick peer to its kind of fault."""
        return {peer["nid"]: peer["fault"]["kind"] for peer in self.json("peers --sick")}

    def scrape(self) -> Scrape:
        return dict(self.json("metrics"))


def require(
    scrapes: Sequence[Scrape], checks: Iterable[tuple[str, Sequence[str]]], nodes: int = 1
) -> None:
    """Require that each query gives 1 for just these label sets, after like scrapes of `nodes`."""
    held = [*scrapes, *[scrapes[-1]] * HELD]
    series = [
        (on_node(name, number), [each.get(name) for each in held])
        for name in {name for each in scrapes for name in each}
        for number in range(nodes)
    ]
    end = (len(held) - 1) * STEP
    queries = [promtool.query(query, end, labels) for query, labels in checks]
    promtool.run(series, STEP, promql_expr_test=queries)


def on_node(series: str, number: int) -> str:
    name, _, labels = series.partition("{")
    return f'{name}{{instance="n{number}",{labels or "}"}'


def require_alerts(scrapes: Sequence[Scrape], *alerts: tuple[str, str], ignore: str = "") -> None:
    """Require that just these alerts fire, each for its peer. `ignore` matches any others."""
    query = f'group by (alertname, peer) (ALERTS{{alertstate="firing", alertname!~"{ignore}"}})'
    require(scrapes, [(query, [f'{{alertname="{x}", peer="{peer}"}}' for x, peer in alerts])])


def dashboard_queries() -> list[str]:
    """Return the dashboard's queries for all nodes, with Grafana's variables filled in."""
    panels = json.loads((FILES / "dashboard.json").read_text())["panels"]
    return [
        target["expr"].replace("$instance", ".*").replace("$__rate_interval", "1h")
        for panel in panels
        for target in panel["targets"]
    ]


def require_dashboard(scrapes: Sequence[Scrape]) -> int:
    """Require that each query finds something, but not a line for each node. Count them."""
    queries = dashboard_queries()
    # Any number but NaN equals itself.
    checks = [(f"count(({query}) == ({query})) <= bool {LINES}", ["{}"]) for query in queries]
    require(scrapes, checks, nodes=LINES + 1)
    return len(queries)
