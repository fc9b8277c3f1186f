# SPDX-License-Identifier: GPL-2.0
"""Locations, errors and small helpers shared by the test bed."""

import fcntl
import fnmatch
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

TOP = Path(__file__).resolve().parents[2]
CACHE = Path(os.environ.get("KO2IBLND_CACHE", Path.home() / ".cache/ko2iblnd"))


class BedError(Exception):
    """The test bed could not do what was asked."""


class Timeout(BedError):
    """Something took longer than it was allowed."""


class Skip(Exception):
    """Raised, with the reason, by a test that cannot run here."""


def say(text: str) -> None:
    """Report progress."""
    print(f"==> {text}", file=sys.stderr, flush=True)


def setting(name: str, default: str, allowed: Iterable[str] = ()) -> str:
    """Return a variable given to make."""
    value = os.environ.get(name) or default
    if allowed and value not in allowed:
        raise BedError(f"{name} is '{value}'; it must be one of: {', '.join(allowed)}")
    return value


def number(name: str, default: int, least: int = 1) -> int:
    """Return a variable given to make that must be a whole number."""
    value = setting(name, str(default))
    if not value.isdecimal() or int(value) < least:
        raise BedError(f"{name} is '{value}'; it must be a whole number, at least {least}")
    return int(value)


def choices(name: str, allowed: Iterable[str]) -> list[str]:
    """Return those of `allowed` that the globs in a variable select: all if unset, or "none"."""
    globs = [glob for glob in setting(name, "*").replace(",", " ").split() if glob != "none"]
    for glob in globs:
        if not fnmatch.filter(allowed, glob):
            raise BedError(f"{name} has '{glob}'; the choices are: {', '.join(allowed)}, none")
    return [each for each in allowed if any(fnmatch.fnmatchcase(each, glob) for glob in globs)]


def host(*command: str | Path, cwd: Path | None = None) -> str:
    """Run a command in the build root and return its output."""
    env = {k: v for k, v in os.environ.items() if k not in _MAKE_VARIABLES}
    done = subprocess.run(command, cwd=cwd, env=env, text=True, capture_output=True, check=False)
    if done.returncode:
        words = " ".join(map(str, command))
        raise BedError(f"{words} failed:\n{done.stdout[-2000:]}{done.stderr[-8000:]}")
    return done.stdout


# What the `make` that started us would otherwise pass on to a module build.
_MAKE_VARIABLES = {"MAKEFLAGS", "MFLAGS", "MAKELEVEL", "LUSTRE", "OFED", "FAULTS", "KDIR"}


@contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    """Raise Timeout in the main thread after `seconds`."""

    def expire(*_: object) -> None:
        raise Timeout(f"the test took more than {seconds:g} s")

    signal.signal(signal.SIGALRM, expire)
    signal.setitimer(signal.ITIMER_REAL, seconds, 5)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


@contextmanager
def untimed() -> Iterator[None]:
    """Pause the test's time limit for a build, whose time depends on the cache."""
    left, interval = signal.setitimer(signal.ITIMER_REAL, 0)
    try:
        yield
    finally:
        if left:
            signal.setitimer(signal.ITIMER_REAL, left, interval)


@contextmanager
def locked(name: str) -> Iterator[None]:
    """Exclude other users of the cache from the thing called `name`."""
    (CACHE / "locks").mkdir(parents=True, exist_ok=True)
    with (CACHE / "locks" / name).open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


def wait_for[T](
    probe: Callable[[], T | None], what: str = "", timeout: float = 60, interval: float = 0.1
) -> T:
    """Call `probe` until it returns something true, and return that."""
    deadline = time.monotonic() + timeout
    while not (value := probe()):
        if time.monotonic() > deadline:
            raise Timeout(f"waited {timeout:g} s for {what or 'a condition'}")
        time.sleep(interval)
    return value


def parallel[T, R](function: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """Apply `function` to all items at once."""
    pool = ThreadPoolExecutor(16)
    try:
        return list(pool.map(function, items))
    finally:
        pool.shutdown(wait=False)
