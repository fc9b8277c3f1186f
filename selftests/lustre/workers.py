# SPDX-License-Identifier: GPL-2.0
"""Runs in a Lustre client until its input ends, with a thread for each kind of verified work.

Arguments: a directory, a seed and the kinds. Each operation prints a line: its kind, when it began
and ended by /proc/uptime's clock, and then "good BYTES", "failed WHY" or "wrong WHICH".
"""

import itertools
import mmap
import os
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from random import Random

PAGE = 4096
MIB = 1 << 20
SIZES = (100, PAGE, 64 << 10, MIB, 5 * MIB)
DROP_LOCKS = ("lctl", "set_param", "ldlm.namespaces.*osc*.lru_size=clear")
BLOCKS = 8

type Operation = Callable[[int], str]


def write(path: str, data: bytes, flags: int) -> None:
    with (
        open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | flags), "wb", 0) as file,
        mmap.mmap(-1, len(data)) as aligned,
    ):
        aligned.write(data)
        if file.write(aligned) != len(data):
            raise OSError("short write")
        os.fsync(file)


def read(path: str, size: int, flags: int) -> bytes:
    with (
        open(os.open(path, os.O_RDONLY | flags), "rb", 0) as file,
        mmap.mmap(-1, size + PAGE) as aligned,
    ):
        done = 0
        while done < size and (more := file.readinto(memoryview(aligned)[done:])):
            done += more
        return aligned[:done]


def files(path: str, random: Random) -> Operation:
    """Write a file of any size, buffered or direct, and read it back from the server."""

    def operation(turn: int) -> str:
        name = f"{path}{turn % 4}"
        size = random.randint(1, random.choice(SIZES))
        writing, reading = random.choices((0, os.O_DIRECT), k=2)
        if writing or reading:
            size += -size % PAGE
        data = random.randbytes(size)
        write(name, data, writing)
        # The cached pages go with their locks.
        subprocess.run(DROP_LOCKS, check=True, stdout=subprocess.DEVNULL)
        if read(name, size, reading) != data:
            return f"wrong {name}: {size} bytes, flags {writing:#o} and {reading:#o}"
        return f"good {size}"

    return operation


def _life_of_a_file(path: str, turn: int, stamp: int) -> Iterator[str]:
    old, new = f"old{turn}", f"new{turn}"
    os.mknod(f"{path}/{old}")
    yield "good 0"
    os.utime(f"{path}/{old}", (stamp, stamp))
    yield "good 0"
    os.rename(f"{path}/{old}", f"{path}/{new}")
    yield "good 0"
    names = [name for name in os.listdir(path) if name in (old, new)]
    yield "good 0" if names == [new] else f"wrong {path}: lists {names} for {new}"
    found = os.stat(f"{path}/{new}").st_mtime
    os.unlink(f"{path}/{new}")
    yield "good 0" if found == stamp else f"wrong {path}/{new}: has time {found} for {stamp}"


def metadata(path: str, random: Random) -> Operation:
    """Create, change, rename, list or remove a file, in turn. An error abandons that file."""
    os.mkdir(path)
    steps: Iterator[str] = iter(())

    def operation(turn: int) -> str:
        nonlocal steps
        while not (outcome := next(steps, None)):
            steps = _life_of_a_file(path, turn, random.getrandbits(30))
        return outcome

    return operation


class Stream:
    """A file of a few blocks of a MiB, for direct I/O. No two writes have the same bytes."""

    def __init__(self, path: str, random: Random) -> None:
        self._path = path
        self._file = os.open(path, os.O_RDWR | os.O_CREAT | os.O_DIRECT)
        self._pool = random.randbytes(2 * MIB)
        self._buffer = mmap.mmap(-1, MIB)
        self._starts: dict[int, int] = {}

    def write(self, turn: int) -> str:
        block, start = turn % BLOCKS, turn * 4099 % MIB
        self._starts.pop(block, None)
        self._buffer[:] = self._pool[start : start + MIB]
        if os.pwrite(self._file, self._buffer, block * MIB) != MIB:
            raise OSError("short write")
        self._starts[block] = start
        return f"good {MIB}"

    def read(self, turn: int) -> str:
        block = turn % BLOCKS
        if (start := self._starts.get(block)) is None:
            return self.write(turn)
        size = os.preadv(self._file, [self._buffer], block * MIB)
        if self._buffer[:size] != self._pool[start : start + MIB]:
            return f"wrong {self._path}: block {block}, of which {size} bytes were read"
        return f"good {MIB}"


def reader(path: str, random: Random) -> Operation:
    """Write a stream once, and keep reading it."""
    return Stream(path, random).read


def writer(path: str, random: Random) -> Operation:
    """Write a stream and read it back, again and again."""
    stream = Stream(path, random)
    return lambda turn: stream.read(turn) if turn // BLOCKS % 2 else stream.write(turn)


KINDS = {kind.__name__: kind for kind in (files, metadata, reader, writer)}


def work(kind: str, operation: Operation, stop: threading.Event) -> None:
    for turn in itertools.takewhile(lambda _: not stop.is_set(), itertools.count()):
        began = time.clock_gettime(time.CLOCK_BOOTTIME)
        try:
            outcome = operation(turn)
        except OSError as error:
            outcome = f"failed {error}"
        ended = time.clock_gettime(time.CLOCK_BOOTTIME)
        os.write(1, f"{kind} {began:.3f} {ended:.3f} {outcome}\n".encode())
        if outcome.startswith("failed"):
            time.sleep(1)


def die(failure: threading.ExceptHookArgs) -> None:
    traceback.print_exception(failure.exc_value)
    os._exit(1)


def main(directory: str, seed: str, *kinds: str) -> None:
    threading.excepthook = die
    stop = threading.Event()
    for kind in kinds:
        operation = KINDS[kind](f"{directory}/{kind}-{os.getpid()}", Random(f"{kind} {seed}"))
        threading.Thread(target=work, args=(kind, operation, stop)).start()
    sys.stdin.read()
    stop.set()


if __name__ == "__main__":
    main(*sys.argv[1:])
