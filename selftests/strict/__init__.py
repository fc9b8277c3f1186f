# SPDX-License-Identifier: GPL-2.0
"""Drives the strict adapter in a guest. See Documentation/developer/strict-adapter.md.

adapter = Adapter(bed[0])
adapter.fail("destroy_qp", 1)
node.disconnect()
adapter.wait(lambda state: state.failed["destroy_qp"], "the verb to fail")
"""

from .adapter import ALWAYS, Adapter, Event, State
from .scene import on_profiles

__all__ = ["ALWAYS", "Adapter", "Event", "State", "on_profiles"]
