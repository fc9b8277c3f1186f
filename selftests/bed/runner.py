# SPDX-License-Identifier: GPL-2.0
"""Runs guest tests, booting as few guests as it can."""

import time
import traceback
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import batched
from pathlib import Path

from . import adapters, builds, jobs, qemu
from .cluster import Bed, log_directory
from .guest import FABRIC_MODULES, Guest, Hardware
from .kernels import System
from .ktap import Outcome, note
from .registry import Test
from .reports import KERNEL_REPORT, lustres_locking
from .util import BedError, Skip, Timeout, parallel, say, setting, time_limit

CONSOLE_LINES = 40
BATCH = 40
"""The most tests that share a boot, when several jobs are to share the work."""


def _describe(error: Exception) -> str:
    """Format an error without the bed's own frames, and with an assertion's variables."""
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if Path(frame.filename).parent != Path(__file__).parent and "/usr/" not in frame.filename
    ]
    text = "".join(traceback.format_list(frames) + traceback.format_exception_only(error))
    if isinstance(error, AssertionError):
        *_, (innermost, _line) = traceback.walk_tb(error.__traceback__)
        text += "".join(f"  {k} = {v!r:.300}\n" for k, v in innermost.f_locals.items())
    return text


def console_excerpt(guest: Guest) -> str:
    """Return the first kernel report, or else the end of the log."""
    lines = guest.dmesg().splitlines()
    reports = (index for index, line in enumerate(lines) if KERNEL_REPORT.search(line))
    first = next(reports, max(len(lines) - CONSOLE_LINES // 2, 0))
    shown = "".join(f"  {line}\n" for line in lines[first : first + CONSOLE_LINES])
    return f"console of {guest.name} ({guest.console}):\n{shown}"


def _verdict(bed: Bed, error: Exception | None) -> str:
    """Return what went wrong, if anything did, with what the consoles show."""
    problem = _describe(error) if error else ""
    for guest in bed:
        problem += "".join(f"kernel report in {guest.name}: {x}\n" for x in guest.reports()[:5])
    if problem:
        problem += "".join(map(console_excerpt, bed))
    if isinstance(error, Timeout):
        bed.each(Guest.dump_state)
        problem += "The console files end with the blocked tasks.\n"
    return problem


@contextmanager
def sessions(
    kind: str, system: System, hardware: Hardware | None, count: int
) -> Iterator[list[Bed]]:
    """Boot pairs of guests for a command other than a test, and judge them as a test's."""
    how = f"{system.kernel.name} kernel, {qemu.accelerator(system.kernel)}"
    if profile := adapters.chosen():
        if not adapters.fits(system.kernel):
            raise BedError("ADAPTER= needs the plain or the debug kernel")
        how += f", strict adapter {profile}"
    say(f"booting {2 * count} guests: {how}")
    with ExitStack() as stack:
        beds = [
            stack.enter_context(Bed([system] * 2, log_directory(kind), hardware=hardware))
            for _ in range(count)
        ]
        try:
            for bed in beds:
                bed.start(setting("FABRIC", "rxe", FABRIC_MODULES))
            yield beds
            parallel(Bed.clean, beds)
        except Exception as error:
            others = "".join(_verdict(bed, None) for bed in beds[1:])
            raise BedError(_verdict(beds[0], error) + others) from error
        if problem := "".join(_verdict(bed, None) for bed in beds):
            raise BedError(problem)


@contextmanager
def session(kind: str, system: System, hardware: Hardware | None = None) -> Iterator[Bed]:
    """Boot one pair."""
    with sessions(kind, system, hardware, 1) as (bed,):
        yield bed


def _attempt(test: Test, bed: Bed) -> Outcome:
    """Run a test and clean up after it."""
    start = time.monotonic()
    skipped = ""
    try:
        try:
            with time_limit(test.timeout):
                test.function(bed, *test.arguments)
        except Skip as reason:
            skipped = str(reason) or "no reason given"
        if not test.spoils:
            bed.clean()
    except Exception as error:
        problem = _verdict(bed, error)
    else:
        problem = _verdict(bed, None)
    return Outcome(test.name, problem, skipped, time.monotonic() - start)


def _order(test: Test) -> tuple[object, ...]:
    return test.spoils, test.fabric, test.adapter or "", test.topology.links


type Group = list[tuple[Test, list[System]]]


def run(tests: Sequence[Test], record: jobs.Record, deadline: float, at_once: int) -> None:
    """Run the tests. None begins after `deadline`, on the monotonic clock."""
    groups: dict[object, Group] = {}
    for test in tests:
        try:
            systems = test.systems()
        except Skip as reason:
            record(Outcome(test.name, skipped=str(reason) or "no reason given"))
            continue
        key = (tuple(system.kernel for system in systems), test.topology.wiring, test.hardware)
        groups.setdefault(key, []).append((test, systems))
    logs = log_directory("test")
    batches: list[tuple[tuple[Test, list[System]], ...]] = []
    for group in groups.values():
        # Changing the network takes time, and a spoiled bed needs a boot.
        group.sort(key=lambda each: _order(each[0]))
        batches += batched(group, BATCH if at_once > 1 else len(group), strict=False)

    def run_batch(index: int, record: jobs.Record) -> None:
        Runner(record, deadline, logs / str(index + 1)).run(batches[index])

    jobs.run([partial(run_batch, index) for index in range(len(batches))], record, at_once)


class Runner:
    """Runs tests that have the same hardware, each in the guests of the one before if it can."""

    def __init__(self, record: jobs.Record, deadline: float, logs: Path) -> None:
        self._record = record
        self._deadline = deadline
        self._logs = logs
        self._bed: Bed | None = None
        self._boots = 0

    def run(self, group: Iterable[tuple[Test, list[System]]]) -> None:
        try:
            for test, systems in group:
                self._one(test, systems)
        finally:
            self._discard()

    def _discard(self) -> None:
        if self._bed:
            self._bed.close()
        self._bed = None

    def _prepare(self, test: Test, systems: list[System]) -> Bed:
        for system in systems[: -1 if test.foreign_peer else None]:
            # Compiling must not count against the test's time.
            builds.module(system, "rust" if test.lustre else "standin")
            if test.adapter:
                adapters.module(system.kernel)
        leaves_strict = self._bed and self._bed.adapter and not test.adapter
        if leaves_strict and systems[0].kernel.name == "debug":
            # Lockdep remembers a removal under RTNL. Other drivers take those locks the other way.
            self._discard()
        start = time.monotonic()
        booting = not self._bed
        if not self._bed:
            self._boots += 1
            self._bed = Bed(systems, self._logs / str(self._boots), test.topology, test.hardware)
        bed = self._bed
        bed.topology = test.topology
        bed.adapter = test.adapter
        for guest, system in zip(bed, systems, strict=True):
            guest.system = system
        bed.start(test.fabric)
        if booting and systems:
            names = ", ".join(system.kernel.name for system in systems)
            how = qemu.accelerator(systems[0].kernel)
            note(f"booted {names} ({how}) in {time.monotonic() - start:.0f} s")
        bed.each(lambda guest: guest.write("/dev/kmsg", f"test {test.name}\n"))
        return bed

    def _one(self, test: Test, systems: list[System]) -> None:
        if time.monotonic() > self._deadline:
            self._record(Outcome(test.name, "not run: MINUTES= has run out"))
            return
        try:
            outcome = _attempt(test, self._prepare(test, systems))
        except BedError as error:
            outcome = Outcome(test.name, _verdict(self._bed, error) if self._bed else str(error))
        unchecked = [guest.name for guest in self._bed or () if lustres_locking(guest.dmesg())]
        for name in unchecked:
            note(f"lockdep reported Lustre's own locking in {name}, and was then off")
        self._record(outcome)
        if outcome.problem or test.spoils or unchecked:
            self._discard()
        for guest in self._bed or ():
            guest.next_test()
