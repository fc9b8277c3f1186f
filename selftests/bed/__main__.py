# SPDX-License-Identifier: GPL-2.0
"""The command line behind selftests/run."""

import argparse
import sys

from . import builds, registry
from .ktap import Report
from .runner import Runner
from .util import BedError


def main() -> int:
    parser = argparse.ArgumentParser(prog="selftests/run")
    parser.add_argument("command", choices=("test", "list"))
    parser.add_argument("patterns", nargs="*", metavar="GLOB")
    arguments = parser.parse_args()
    builds.prune()
    tests = registry.find(arguments.patterns)
    if arguments.command == "list":
        print("\n".join(test.name for test in tests))
        return 0
    report = Report(len(tests))
    Runner(report).run(tests)
    return report.finish()


try:
    sys.exit(main())
except BedError as error:
    sys.exit(f"error: {error}")
except KeyboardInterrupt:
    sys.exit(130)
