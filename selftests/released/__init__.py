# SPDX-License-Identifier: GPL-2.0
"""What users may rely on since the release, and the ways to see whether it is still there.

interface.yaml is the record. `running` and `commands` describe a module and a
checkout in the same form, and `missing` compares.
"""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import yaml

from bed import Bed, release, test

RECORD: dict[str, Any] = yaml.safe_load(Path(__file__).with_name("interface.yaml").read_text())
CHANGED = {
    "/parameters/echo_timeout was 'uint 644 10', and is 'uint 644 0'",
    "/parameters/features was 'uint 644 239', and is 'uint 644 495'",
    "/parameters/pmr_pool_size is gone",
    "/scripts/scripts/hardware-check is gone",
}
"""What has changed since, on purpose. CHANGELOG.md gives the upgrade step for each."""


def missing(promised: object, found: object, where: str = "") -> Iterator[str]:
    """Name each promised thing that is gone or has changed. Further keys and items are fine."""
    if isinstance(promised, dict) and isinstance(found, dict):
        for key, value in promised.items():
            if key in found:
                yield from missing(value, found[key], f"{where}/{key}")
            else:
                yield f"{where}/{key} is gone"
    elif isinstance(promised, list) and isinstance(found, list):
        yield from (f"{where}/{item} is gone" for item in promised if item not in found)
    elif promised != found:
        yield f"{where} was {promised!r}, and is {found!r}"


def require_kept(found: dict[str, object]) -> None:
    """Require that these sections hold all that the record's do."""
    changes = missing({name: RECORD[name] for name in found}, found)
    if lost := [each for each in changes if each not in CHANGED]:
        raise AssertionError("\n".join([f"{release.NAME} released what is now lost:", *lost]))


def on_both_builds[F: Callable[..., None]](function: F) -> F:
    """Declare a test of today's module and of the release's, which shows that it asks no more.

    Its second argument, given the bed, returns the module to load: None for today's.
    """

    def released(bed: Bed) -> Path:
        return release.module(bed[0].system.kernel)

    test(cases={"today": lambda _: None})(function)
    return test(cases={"release": released}, timeout=release.TIMEOUT)(function)
