# SPDX-License-Identifier: GPL-2.0
"""Drives real LNet in the guests, through Lustre's own tools."""

from .lst import Flow, Kind, Session, both_ways, verify
from .node import Counters, Node, start

__all__ = ["Counters", "Flow", "Kind", "Node", "Session", "both_ways", "start", "verify"]
