# SPDX-License-Identifier: GPL-2.0
"""Results in the kernel's test output format."""


class Report:
    """Prints results as they come, and counts them."""

    def __init__(self, planned: int) -> None:
        self.passed = 0
        self.skipped = 0
        self.failed: list[str] = []
        print(f"KTAP version 1\n1..{planned}", flush=True)

    def note(self, text: str) -> None:
        for line in text.splitlines():
            print(f"# {line}", flush=True)

    def _line(self, verdict: str, name: str, comment: str) -> None:
        number = self.passed + self.skipped + len(self.failed)
        print(f"{verdict} {number} {name}{' # ' if comment else ''}{comment}", flush=True)

    def result(self, name: str, problem: str = "", seconds: float | None = None) -> None:
        """Record a pass or, if there is a problem, a failure."""
        if problem:
            self.failed.append(name)
            self.note(problem)
        else:
            self.passed += 1
        self._line("not ok" if problem else "ok", name, f"{seconds:.1f} s" if seconds else "")

    def skip(self, name: str, reason: str) -> None:
        self.skipped += 1
        self._line("ok", name, f"SKIP {reason}")

    def finish(self) -> int:
        """Print the totals and return an exit status."""
        for name in self.failed:
            self.note(f"failed: {name}")
        print(f"{self.passed} passed, {len(self.failed)} failed, {self.skipped} skipped")
        return 1 if self.failed else 0
