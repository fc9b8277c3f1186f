# SPDX-License-Identifier: GPL-2.0
"""Running o2ibctl in a guest, and putting what it writes through Prometheus's own engine."""

import json
import shutil
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import yaml

from bed import TOP, Guest, Result, host

FILES = TOP / "monitoring"
STEP = 10
"""Seconds between the samples that Prometheus is given."""
HELD = 12
"""For how many more steps the last sample stands, so that an alert has time to fire."""

type Scrape = Mapping[str, float]


@cache
def program() -> Path:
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


def require(scrapes: Sequence[Scrape], checks: Iterable[tuple[str, Sequence[str]]]) -> None:
    """Require that each query gives 1 for just these label sets, after the scrapes."""
    held = [*scrapes, *[scrapes[-1]] * HELD]
    series = [
        {"series": name, "values": " ".join(str(each.get(name, "stale")) for each in held)}
        for name in {name for each in scrapes for name in each}
    ]
    queries = [
        {
            "expr": query,
            "eval_time": f"{(len(held) - 1) * STEP}s",
            "exp_samples": [{"labels": each, "value": 1} for each in labels],
        }
        for query, labels in checks
    ]
    case = {"interval": f"{STEP}s", "input_series": series, "promql_expr_test": queries}
    tests = {"rule_files": [f"{FILES}/alerts.yml"], "evaluation_interval": f"{STEP}s"}
    with tempfile.NamedTemporaryFile("w") as file:
        yaml.safe_dump(tests | {"tests": [case]}, file)
        file.flush()
        host("promtool", "test", "rules", file.name)


def require_alerts(scrapes: Sequence[Scrape], *alerts: tuple[str, str], ignore: str = "") -> None:
    """Require that just these alerts fire, each for its peer. `ignore` matches any others."""
    query = f'group by (alertname, peer) (ALERTS{{alertstate="firing", alertname!~"{ignore}"}})'
    require(scrapes, [(query, [f'{{alertname="{x}", peer="{peer}"}}' for x, peer in alerts])])


def require_dashboard(scrapes: Sequence[Scrape]) -> int:
    """Require that every query of the dashboard finds something, and return how many it has."""
    panels = json.loads((FILES / "dashboard.json").read_text())["panels"]
    queries = [
        target["expr"].replace("$instance", ".*").replace("$__rate_interval", "1h")
        for panel in panels
        for target in panel["targets"]
    ]
    # Any number but NaN equals itself.
    require(scrapes, [(f"group(({query}) == ({query}))", ["{}"]) for query in queries])
    return len(queries)
