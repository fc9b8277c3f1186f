# SPDX-License-Identifier: GPL-2.0
"""Runs several batches of guest tests at once. Most of a test's time is spent waiting on timers."""

import io
import multiprocessing
import sys
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection, wait
from typing import cast

from .ktap import Outcome
from .util import BedError

type Record = Callable[[Outcome], None]
type Batch = Callable[[Record], None]

# Each test's time limit is an alarm signal, so a batch needs a process and not just a thread.
_context = multiprocessing.get_context("fork")


def run(batches: Sequence[Batch], record: Record, jobs: int) -> None:
    """Run the batches in order, `jobs` at a time. A test's notes are printed with its outcome."""
    if jobs == 1:
        for batch in batches:
            batch(record)
        return
    taken = _context.Value("i", 0)

    def take() -> Batch | None:
        with taken.get_lock():
            index, taken.value = int(taken.value), taken.value + 1
        return batches[index] if index < len(batches) else None

    def work(parent: Connection) -> None:
        def relay(outcome: Outcome) -> None:
            notes, sys.stdout = cast("io.StringIO", sys.stdout), io.StringIO()
            parent.send((notes.getvalue(), outcome))

        sys.stdout = io.StringIO()
        for batch in iter(take, None):
            batch(relay)

    workers, pipes = [], []
    for _ in range(jobs):
        ours, theirs = _context.Pipe(duplex=False)
        with theirs:
            workers.append(_context.Process(target=work, args=(theirs,), daemon=True))
            workers[-1].start()
        pipes.append(ours)
    while pipes:
        for pipe in cast("list[Connection]", wait(pipes)):
            try:
                notes, outcome = pipe.recv()
            except EOFError:
                pipes.remove(pipe)
            else:
                print(notes, end="")
                record(outcome)
    for worker in workers:
        worker.join()
    if any(worker.exitcode for worker in workers):
        raise BedError("a process that ran tests has died; see above")
