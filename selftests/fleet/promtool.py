# SPDX-License-Identifier: GPL-2.0
"""Putting series through the project's rules with `promtool test rules`."""

import json
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import yaml

from bed import TOP, host

from .model import Fleet, Samples, selector

RULES = TOP / "monitoring/alerts.yml"
PREFIX = "Ko2iblnd"


@dataclass(frozen=True)
class Alert:
    """An alert as its reader gets it. The name has no prefix."""

    name: str
    severity: str
    summary: str
    description: str
    labels: Mapping[str, str] = field(default_factory=dict)


def alert_names() -> set[str]:
    groups = yaml.safe_load(RULES.read_text())["groups"]
    rules = [rule for group in groups for rule in group["rules"]]
    return {rule["alert"].removeprefix(PREFIX) for rule in rules if "alert" in rule}


def query(expression: str, seconds: int, labels: Iterable[str]) -> dict[str, Any]:
    """Return the check that a query gives 1 for just these label sets."""
    samples = [{"labels": each, "value": 1} for each in labels]
    return {"expr": expression, "eval_time": f"{seconds}s", "exp_samples": samples}


def run(series: Iterable[tuple[str, Samples]], step: int, **checks: Sequence[Any]) -> None:
    """Evaluate the rules at each sample, `step` seconds apart, and require promtool's checks."""
    inputs = [
        {"series": name, "values": " ".join("stale" if x is None else str(x) for x in samples)}
        for name, samples in series
    ]
    case = {"interval": f"{step}s", "input_series": inputs, **checks}
    with tempfile.NamedTemporaryFile("w") as file:
        # JSON is YAML, and much quicker to write.
        tests = {"rule_files": [str(RULES)], "evaluation_interval": f"{step}s", "tests": [case]}
        file.write(json.dumps(tests))
        file.flush()
        # With thousands of series it would spend most of its time collecting garbage.
        host("env", "GOGC=400", "promtool", "test", "rules", file.name)


def require_alerts(fleet: Fleet, alerts: Sequence[Alert], passing: Sequence[str] = ()) -> None:
    """Require just these alerts at the end, and that none but they and `passing` ever fired."""
    end = 60 * fleet.always[-1]
    now = [
        {
            "alertname": PREFIX + name,
            "eval_time": f"{end}s",
            "exp_alerts": [
                {
                    "exp_labels": {"severity": each.severity, **each.labels},
                    "exp_annotations": {"summary": each.summary, "description": each.description},
                }
                for each in alerts
                if each.name == name
            ],
        }
        for name in sorted(alert_names())
    ]
    # Each series of ALERTS is one notification, so an alert whose labels change counts twice.
    fired = 'count by (alertname) (last_over_time(ALERTS{alertstate="firing"}[1d]))'
    names = [*(each.name for each in alerts), *passing]
    counts = [
        {"labels": selector("", {"alertname": PREFIX + name}), "value": names.count(name)}
        for name in set(names)
    ]
    ever = {"expr": fired, "eval_time": f"{end}s", "exp_samples": counts}
    run(fleet.series(), 60, alert_rule_test=now, promql_expr_test=[ever])
