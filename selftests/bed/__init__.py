# SPDX-License-Identifier: GPL-2.0
"""The test bed: QEMU guests joined by software RDMA. See Documentation/developer/testing.md."""

from .adapters import PROFILES
from .builds import Driver
from .channel import CommandError, Job, Result
from .cluster import BOND, NO_GUESTS, PAIR, RAILS, ROUTER, TRIO, Bed, Topology
from .guest import Guest
from .registry import test
from .util import CACHE, TOP, BedError, Skip, Timeout, host, parallel, wait_for

__all__ = [
    "BOND",
    "CACHE",
    "NO_GUESTS",
    "PAIR",
    "PROFILES",
    "RAILS",
    "ROUTER",
    "TOP",
    "TRIO",
    "Bed",
    "BedError",
    "CommandError",
    "Driver",
    "Guest",
    "Job",
    "Result",
    "Skip",
    "Timeout",
    "Topology",
    "host",
    "parallel",
    "test",
    "wait_for",
]
