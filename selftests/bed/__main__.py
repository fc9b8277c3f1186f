# SPDX-License-Identifier: GPL-2.0
"""The command line behind selftests/run."""

import argparse
import importlib
import math
import sys
import time

from . import builds, hosttests, kernels, registry, runner
from .ktap import Report, note
from .util import BedError, number


def test(patterns: list[str]) -> int:
    start = time.monotonic()
    deadline = start + 60 * (number("MINUTES", 0, least=0) or math.inf)
    jobs = number("JOBS", 1)
    on_host = [pattern for pattern in patterns if hosttests.wanted(pattern)]
    in_guests = [pattern for pattern in patterns if pattern not in on_host]
    tests = registry.find(in_guests) if in_guests or not patterns else []
    if any(each.lustre for each in tests):
        kernels.lustre_trees()  # Refuse a wrong tree before anything slow.
    outcomes = hosttests.run(on_host if patterns else hosttests.GROUPS)
    report = Report(len(outcomes) + len(tests))
    for outcome in outcomes:
        report.add(outcome)
    runner.run(tests, report.add, deadline, jobs)
    note(f"{time.monotonic() - start:.0f} s in all")
    return report.finish()


def main() -> int:
    parser = argparse.ArgumentParser(prog="selftests/run")
    commands = ("test", "list", "clippy", "demo", "shell", "soak", "bench")
    parser.add_argument("command", choices=commands)
    parser.add_argument("patterns", nargs="*", metavar="GLOB", help="the tests to run or list")
    arguments = parser.parse_args()
    builds.prune()
    match arguments.command:
        case "test":
            return test(arguments.patterns)
        case "list":
            print("\n".join(each.name for each in registry.find(arguments.patterns)))
        case "clippy":
            hosttests.kernel_clippy()
        case command:
            importlib.import_module(f"commands.{command}").main()
    return 0


try:
    sys.exit(main())
except BedError as error:
    sys.exit(f"error: {error}")
except KeyboardInterrupt:
    sys.exit(130)
