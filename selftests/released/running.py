# SPDX-License-Identifier: GPL-2.0
"""What a loaded module shows to its users."""

import re
from pathlib import Path
from typing import Any

from bed import host
from standin import Node
from standin.node import DEBUGFS, PARAMETERS

EVENTS = "/sys/kernel/tracing/events/ko2iblnd"
NAMED_LABELS = ("cause", "kind")
"""Labels whose values are the driver's words, not the site's."""


def _modes(node: Node, directory: str) -> dict[str, str]:
    lines = node.guest.sh(f"cd {directory} && stat -c '%n %a' *").splitlines()
    return dict(map(str.split, lines))


def parameters(node: Node, module: Path) -> dict[str, str]:
    """Give each parameter's type, mode and value."""
    types = dict(line.split(":") for line in host("modinfo", "-F", "parmtype", module).split())
    return {
        name: f"{types[name]} {mode} {node.parameter(name)}".strip()
        for name, mode in _modes(node, PARAMETERS).items()
    }


def _fields(value: object) -> Any:
    """Reduce parsed YAML to its keys and their types. Each list stands for all of its items."""
    if isinstance(value, list):
        return {"each": {key: kind for item in value for key, kind in _fields(item).items()}}
    if isinstance(value, dict):
        return {k if isinstance(k, str) else "number": _fields(v) for k, v in value.items()}
    return type(value).__name__


def debugfs(node: Node) -> dict[str, object]:
    """Give the fields that each YAML file has at this moment."""
    names = _modes(node, DEBUGFS).keys() - {"metrics", "cut", "inject", "peer_table", "version"}
    return {name: _fields(node.state(name)[name]) for name in names}


def metrics(node: Node) -> dict[str, object]:
    """Give each family's type, and the names of its series, their labels and the driver's words."""
    text = node.guest.read(f"{DEBUGFS}/metrics")
    families: dict[str, object] = {}
    for name, kind in re.findall(r"^# TYPE (\S+) (\S+)$", text, re.MULTILINE):
        series = re.findall(rf"^{name}(_bucket|_sum|_count|)(?:{{(.*)}})? ", text, re.MULTILINE)
        labels = {pair for _, each in series for pair in re.findall(r'(\w+)="(.*?)"', each)}
        traits = {f"{key}={word}" if key in NAMED_LABELS else key for key, word in labels}
        traits |= {suffix for suffix, _ in series if suffix}
        if series:
            families[name] = [kind, *sorted(traits)]
    return families


def tracepoints(node: Node) -> dict[str, object]:
    """Give each tracepoint's fields with their types, and the keys of the line that it prints."""
    found: dict[str, object] = {}
    for name in _modes(node, EVENTS).keys() - {"enable", "filter"}:
        layout, _, line = node.guest.read(f"{EVENTS}/{name}/format").partition("print fmt:")
        fields = re.findall(r"field:(.*) (?!common_)(\w+);\toffset", layout)
        found[name] = {
            "fields": {field: kind for kind, field in fields},
            "prints": re.findall(r"(\w+)=%", line),
        }
    return found
