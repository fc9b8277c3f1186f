# SPDX-License-Identifier: GPL-2.0
"""What the installation tests share: running make as a user does, and scratch directories."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from bed import TOP, Bed


def scratch(bed: Bed) -> Path:
    """Return an empty directory that goes when the test has passed."""
    path = Path(tempfile.mkdtemp())
    bed.defer(lambda: shutil.rmtree(path))
    return path


def put(path: Path, text: str = "\n") -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def checkout(bed: Bed) -> Path:
    """Return a copy of the Makefile and its scripts, with nothing to compile."""
    path = scratch(bed)
    shutil.copy(TOP / "Makefile", path)
    shutil.copytree(TOP / "scripts", path / "scripts")
    return path


def make(directory: Path, *targets: str, **variables: object) -> subprocess.CompletedProcess[str]:
    """Run make without the variables of the make that started the tests."""
    return subprocess.run(
        ["make", *targets, *(f"{name}={value}" for name, value in variables.items())],
        cwd=directory,
        env={k: v for k, v in os.environ.items() if k in {"PATH", "HOME"} or "KO2IBLND" in k},
        text=True,
        capture_output=True,
        check=False,
    )


def output(done: subprocess.CompletedProcess[str]) -> str:
    """Return what a successful make printed."""
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-4000:]
    return done.stdout.strip()


def refusal(done: subprocess.CompletedProcess[str]) -> str:
    """Return the one line with which make refused."""
    lines = [line for line in (done.stdout + done.stderr).splitlines() if "make: ***" not in line]
    assert done.returncode != 0, lines
    assert len(lines) == 1, lines
    return lines[0]


def package(kind: str, directory: Path) -> Path:
    """Build the "deb" or the "rpm"."""
    return Path(output(make(TOP, kind, DIST=directory)))
