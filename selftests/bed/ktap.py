# SPDX-License-Identifier: GPL-2.0
"""Results in the kernel's test output format."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Outcome:
    """How one test ended: it passed unless it has a problem or a reason to be skipped."""

    name: str
    problem: str = ""
    skipped: str = ""
    seconds: float | None = None


def note(text: str) -> None:
    """Print a diagnostic."""
    for line in text.splitlines():
        print(f"# {line}", flush=True)


class Report:
    """Prints results as they come, and counts them."""

    def __init__(self, planned: int) -> None:
        self.passed = 0
        self.skipped = 0
        self.failed: list[str] = []
        print(f"KTAP version 1\n1..{planned}", flush=True)

    def add(self, outcome: Outcome) -> None:
        comment = "" if outcome.seconds is None else f" # {outcome.seconds:.1f} s"
        if outcome.problem:
            self.failed.append(outcome.name)
            note(outcome.problem)
        elif outcome.skipped:
            self.skipped += 1
            comment = f" # SKIP {outcome.skipped}"
        else:
            self.passed += 1
        number = self.passed + self.skipped + len(self.failed)
        print(
            f"{'not ok' if outcome.problem else 'ok'} {number} {outcome.name}{comment}", flush=True
        )

    def finish(self) -> int:
        """Print the totals and return an exit status."""
        for name in self.failed:
            note(f"failed: {name}")
        print(f"{self.passed} passed, {len(self.failed)} failed, {self.skipped} skipped")
        return 1 if self.failed else 0
