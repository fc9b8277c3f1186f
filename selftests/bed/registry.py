# SPDX-License-Identifier: GPL-2.0
"""Declaring and finding tests."""

import importlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Literal

from . import adapters, kernels
from .cluster import PAIR, Topology
from .guest import FABRIC_MODULES, Hardware
from .kernels import System
from .util import TOP, BedError, Skip


@dataclass(frozen=True)
class Test:
    """A test function and the guests that it needs."""

    name: str
    function: Callable[..., None]
    arguments: tuple[object, ...]
    topology: Topology
    hardware: Hardware
    fabric: str
    adapter: str | None
    lustre: bool
    kernel: str | None
    foreign_peer: bool
    timeout: float
    spoils: bool
    on_request: bool

    def systems(self) -> list[System]:
        """Return what each guest runs, or raise Skip."""
        if not self.topology.wiring and not self.lustre:
            return []
        only = self.kernel
        if self.lustre and only == "plain" and set(kernels.lustre_trees()) == {"debug"}:
            only = None  # Slow is better than skipped.
        systems = [kernels.system(lustre=self.lustre, only=only)] * len(self.topology.wiring)
        if self.foreign_peer:
            systems[-1] = kernels.foreign_peer()
        module = FABRIC_MODULES[self.fabric]
        for system in systems:
            if not system.kernel.has_rdma_driver(module):
                owner = system.kernel.stack or f"Linux {system.kernel.release}"
                raise Skip(f"{owner} has no {module}")
        if self.adapter and systems and not adapters.fits(systems[0].kernel):
            raise Skip("the strict adapter needs the plain or the debug kernel")
        return systems

    def on(self, where: str) -> "Test | None":
        """Return a copy that runs on a profile or a kernel, unless this one is tied to its own."""
        name = f"{self.name}@{where}"
        if where not in adapters.PROFILES:
            return None if self.kernel else replace(self, name=name, kernel=where)
        free = self.fabric == "rxe" and self.topology.wiring and not self.adapter
        return replace(self, name=name, adapter=where) if free else None

    def matches(self, pattern: str) -> bool:
        """Match a glob against the whole name, the file, the function or the case."""
        whole = self.name.split(":")[0]
        names = (self.name, whole, *whole.split("."), self.name.partition(".")[2])
        return any(fnmatchcase(name, pattern) for name in names)


_tests: list[Test] = []

# The usual suite runs these again on Debian's own kernel, which takes the portable build.
ALSO_ON_STOCK = [
    f"{glob}@stock"
    for glob in (
        "build_module",
        "standin_data",
        "standin_faults",
        "observe_counts",
        "observe_trace",
    )
]
# And these on the strict adapter.
ALSO_ON_STRICT = ["standin_data@mlx5", "standin_faults@mlx5"]
# With KERNEL=plain, as in CI, it runs these again under KASAN and lockdep.
ALSO_ON_DEBUG = [
    f"{glob}@debug"
    for glob in (
        "standin_data.layouts",
        "standin_faults.net_deleted_under_load",
        "standin_faults.device_removed",
        "standin_faults.module_reloads",
        "standin_extensions.eager",
        "peer_misbehave.malformed",
        "peer_misbehave.out_of_turn",
        "strict_self.queue_events:srq",
        "strict_teardown.reset_with_live_keys",
        "strict_teardown.removal_under_rtnl",
    )
]


def test[F: Callable[..., None]](
    *,
    topology: Topology = PAIR,
    fabric: Literal["rxe", "siw"] = "rxe",
    adapter: str | None = None,
    lustre: bool = False,
    kernel: str | None = None,
    foreign_peer: bool = False,
    cpus: int = 1,
    memory: int = 1024,
    cmdline: str = "",
    profiled: bool = False,
    timeout: float = 300,
    spoils: bool = False,
    on_request: bool = False,
    cases: Mapping[str, object] | None = None,
    suffix: str = "",
) -> Callable[[F], F]:
    """Declare a test, which is called with a Bed. See Documentation/developer/testing.md."""

    def declare(function: F) -> F:
        base = f"{function.__module__.removeprefix('tests.')}.{function.__name__}"
        for case in cases or ("",):
            _tests.append(
                Test(
                    name=":".join(filter(None, (base, case, suffix))),
                    function=function,
                    arguments=(cases[case],) if cases else (),
                    topology=topology,
                    hardware=Hardware(cpus, memory, cmdline, profiled=profiled),
                    fabric=fabric,
                    adapter=adapter,
                    lustre=lustre or foreign_peer,
                    kernel=kernel,
                    foreign_peer=foreign_peer,
                    timeout=timeout,
                    spoils=spoils,
                    on_request=on_request,
                )
            )
        return function

    return declare


def _matching(pattern: str, tests: Sequence[Test]) -> list[Test]:
    """Return the tests that match.

    An "@" after the glob leaves out those that run on request. The name of a kernel or a profile
    after that gives copies that run on it.
    """
    glob, *places = pattern.split("@")
    found = [each for each in tests if each.matches(glob) and not (places and each.on_request)]
    for place in filter(None, places):
        found = [copy for each in found if (copy := each.on(place))]
    if not found:
        raise BedError(f"no test matches '{pattern}'; `selftests/run list` names them")
    return found


def find(patterns: Sequence[str]) -> list[Test]:
    """Return the tests that match any pattern; without patterns, the usual suite."""
    for path in sorted((TOP / "selftests/tests").glob("[a-z]*.py")):
        importlib.import_module(f"tests.{path.stem}")
    if patterns:
        found = [each for pattern in patterns for each in _matching(pattern, _tests)]
    else:
        usual = [each for each in _tests if not each.on_request]
        again = [] if kernels.chosen() == "stock" else [*ALSO_ON_STOCK, *ALSO_ON_STRICT]
        again += ALSO_ON_DEBUG if kernels.chosen() == "plain" else []
        found = usual + [each for pattern in again for each in _matching(pattern, usual)]
    if profile := adapters.chosen():
        found = [(each.kernel != "stock" and each.on(profile)) or each for each in found]
    return list({each.name: each for each in found}.values())
