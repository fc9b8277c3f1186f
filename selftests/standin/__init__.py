# SPDX-License-Identifier: GPL-2.0
"""Drives the stand-in LNet core, a test fixture, in a guest of the test bed.

a, b = start(bed, timeout=10)
a.put(b.nid, 65536).check()
report = a.send(b.nid, "get", 4096, depth=32, seconds=5).wait().check()
print(report.rate, report.bandwidth)
"""

from .node import Node, Traffic, attach, start
from .records import (
    EAGER_LIMIT,
    INLINE_LIMIT,
    MIB,
    Counters,
    Event,
    Health,
    Interface,
    Outcome,
    Report,
    Shape,
    nid,
)

__all__ = [
    "EAGER_LIMIT",
    "INLINE_LIMIT",
    "MIB",
    "Counters",
    "Event",
    "Health",
    "Interface",
    "Node",
    "Outcome",
    "Report",
    "Shape",
    "Traffic",
    "attach",
    "nid",
    "start",
]
