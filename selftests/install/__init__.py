# SPDX-License-Identifier: GPL-2.0
"""What the installation tests share: running make as a user does, and scratch directories."""

import os
import shutil
import subprocess
import tempfile
from collections.abc import Mapping
from pathlib import Path

from bed import TOP, Bed, host


def scratch(bed: Bed) -> Path:
    """Return an empty directory that goes when the test has passed."""
    path = Path(tempfile.mkdtemp())
    bed.defer(lambda: shutil.rmtree(path))
    return path


def put(path: Path, text: str = "\n") -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def fake_module(
    path: Path, release: str, imports: Mapping[str, int] | None = None, **fields: str
) -> None:
    """Make an object that modinfo and depmod take for a module, with these symbol versions."""
    vermagic = f"{release} SMP{' modversions' if imports else ''}"
    info = "".join(f"{k}={v}\\0" for k, v in {"vermagic": vermagic, **fields}.items())
    source = f'const char info[] __attribute__((section(".modinfo"))) = "{info}";'
    if imports:
        rows = ",".join(f'{{{crc}, "{name}"}}' for name, crc in imports.items())
        source += "struct { long crc; char name[56]; } versions[] "
        source += f'__attribute__((section("__versions"))) = {{{rows}}};'
    path.parent.mkdir(parents=True, exist_ok=True)
    subprocess.run(["gcc", "-g", "-c", "-xc", "-o", path, "-"], input=source, text=True, check=True)


def checkout(bed: Bed) -> Path:
    """Return a copy of the Makefile and its scripts, with nothing to compile."""
    path = scratch(bed)
    for name in "Makefile", "Cargo.toml":
        shutil.copy(TOP / name, path)
    shutil.copytree(TOP / "scripts", path / "scripts")
    return path


def make(directory: Path, *targets: str, **variables: object) -> subprocess.CompletedProcess[str]:
    """Run make without the variables of the make that started the tests."""
    return subprocess.run(
        ["make", *targets, *(f"{name}={value}" for name, value in variables.items())],
        cwd=directory,
        env={
            k: v
            for k, v in os.environ.items()
            if k in {"PATH", "HOME", "CARGO_HOME"} or "KO2IBLND" in k
        },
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


def kmod_package(kind: str, directory: Path, module: Path) -> Path:
    """Build the binary "deb" or "rpm" of a module."""
    return Path(host(TOP / "packaging/build-kmod", kind, directory, module).strip())
