# SPDX-License-Identifier: GPL-2.0
"""Finding a kernel's reports in its log."""

import re
from collections.abc import Sequence

KERNEL_REPORT = re.compile(
    r"WARNING:|\bBUG:|kernel BUG|Oops|Kernel panic|KASAN|UBSAN|LBUG|ASSERTION\(|"
    r"general protection fault|blocked for more than|detected stalls?|cut here|Call Trace:|"
    r"rust_kernel: panicked|list_(add|del) corruption|new suspected memory leak|"
    r"turning off the locking correctness validator|unregister_netdevice: waiting"
)
LOCKDEP = re.compile(
    "(WARNING: (?:possible [a-zA-Z >-]*lock|inconsistent lock state|bad unlock balance)[^\n]*)"
    ".*?</TASK>",
    re.DOTALL,
)
SLEEPING = re.compile(
    "(BUG: (?:sleeping function called|Invalid wait context)[^\n]*).*?</TASK>", re.DOTALL
)
LUSTRES_SLEEP = re.compile(r" LNetPeerDiscovered\+.* ptlrpc_connect_import_locked\+", re.DOTALL)
"""2.17.0 takes a mutex there under the import's spinlock, if LNet has forgotten the server."""
LUSTRE_FRAME = re.compile(r"\[(?:libcfs|lnet\w*|obdclass|ptlrpc|lustre|osd_wbcfs)\]| kiblnd_\w+\+")
OUR_FRAME = re.compile(r" (?!kiblnd_)\S+\+0x\S+ \[ko2iblnd\]")


def lustres_locking(log: str) -> list[str]:
    """Return the first lines of lockdep's reports about Lustre or its C driver, and not ours.

    Lockdep makes one report, and is then off until the guest boots again.
    """
    return [
        report[1]
        for kind, theirs in ((LOCKDEP, LUSTRE_FRAME), (SLEEPING, LUSTRES_SLEEP))
        for report in kind.finditer(log)
        if theirs.search(report[0]) and not OUR_FRAME.search(report[0])
    ]


def first_lines(log: str, allowed: Sequence[str]) -> list[str]:
    """Return the first line of each report, but for those that match a pattern, or are Lustre's."""
    theirs = lustres_locking(log)
    found = []
    excused = False
    for line in log.splitlines():
        if not KERNEL_REPORT.search(line) or "cut here" in line:
            continue
        if own := next((first for first in theirs if first in line), None):
            # Another report may begin with the same words.
            theirs.remove(own)
            excused = True
        elif any(re.search(pattern, line) for pattern in allowed):
            excused = True
        elif "Call Trace:" not in line:
            found.append(line)
            excused = True
        elif not excused:
            found.append(line)
    return found
