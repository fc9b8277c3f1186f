# SPDX-License-Identifier: GPL-2.0
"""Connects the user's terminal to a shell in each guest."""

import os
import select
import shutil
import socket
import sys
import termios
import tty
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from .cluster import Bed
from .util import TOP

SWITCH = b"\x1d"  # Ctrl-]


@contextmanager
def _raw(fd: int) -> Iterator[None]:
    saved = termios.tcgetattr(fd)
    tty.setraw(fd)
    try:
        yield
    finally:
        termios.tcsetattr(fd, termios.TCSADRAIN, saved)


def attach(bed: Bed) -> None:
    """Relay keys and output until one of the shells ends."""
    columns, rows = shutil.get_terminal_size()
    keyboard = sys.stdin.fileno()
    with ExitStack() as stack:
        lines = [stack.enter_context(socket.socket(socket.AF_UNIX)) for _ in bed]
        shells = []
        for guest, line in zip(bed, lines, strict=True):
            line.connect(str(guest.terminal))
            guest.env |= {
                "TERM": os.environ.get("TERM", "vt100"),
                "PS1": r"\h:\w# ",
                "TOP": str(TOP),
            }
            shells.append(
                guest.spawn(
                    f'cd "$TOP"; exec <>/dev/ttyS1 >&0 2>&0; stty rows {rows} cols {columns}; '
                    "exec bash --norc -i"
                )
            )
        if os.isatty(keyboard):
            stack.enter_context(_raw(keyboard))
        inputs = [keyboard]
        while all(shell.running for shell in shells):
            ready = select.select([*inputs, lines[0].fileno()], [], [], 0.2)[0]
            if lines[0].fileno() in ready:
                os.write(sys.stdout.fileno(), lines[0].recv(4096))
            if keyboard not in ready:
                continue
            keys = os.read(keyboard, 4096)
            if not keys:
                inputs, keys = [], b"exit\n"
            first, *rest = keys.split(SWITCH)
            lines[0].sendall(first)
            for part in rest:
                lines.append(lines.pop(0))
                lines[0].sendall(b"\n" + part)
