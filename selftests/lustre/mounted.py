# SPDX-License-Identifier: GPL-2.0
"""A file system under load whose links can be broken, and what that has cost."""

import re
import time
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from bed import Bed, Driver, Guest

from . import filesystem, routing
from .load import Load, Work
from .network import PromptShaper, Shaper, outage
from .node import Node

HARMS = (
    *("LNet errors", "RPC timeouts", "reconnections", "evictions"),
    *("I/O errors", "wrong data", "bytes dropped"),
)
"""LNet drops a reply or a bulk transfer that comes twice, or too late. Bytes are counted because
it also drops ACKs, which have none, in healthy traffic."""


class End(NamedTuple):
    """One end of a link."""

    node: Node
    link: int
    shaper: Shaper

    @property
    def nid(self) -> str:
        segment = self.node.guest.ports[self.link].segment
        return f"{self.node.guest.address(self.link)}@o2ib{segment or ''}"


def _sum(pattern: str, text: str) -> int:
    return sum(map(int, re.findall(pattern, text, re.M)))


class Mounted:
    """The first guest mounts the last one's file system. A guest between them is a router."""

    def __init__(self, bed: Bed, drivers: Sequence[Driver], options: str = "") -> None:
        """`options` are for our driver."""
        routed = len(drivers) > 2

        def load(guest: Guest) -> list[End]:
            node = Node(guest, drivers[guest.index])
            links = range(min(bed.topology.links, len(guest.ports)))
            ends = [End(node, link, PromptShaper(guest, link)) for link in links]
            own = "" if node.driver == "c" else options
            node.load(own, lnet=routing.PROMPT_ROUTER if routed else "")
            return ends

        by_guest = bed.each(load)
        ends = [end for own in by_guest for end in own]
        self.links = list(zip(ends[::2], ends[1::2], strict=True))
        self.nodes = [own[0].node for own in by_guest]
        self.client, self.server = self.nodes[0], self.nodes[-1]
        if routed:
            routing.join(*self.nodes)
        else:
            for node in self.nodes:
                node.add_net()
        filesystem.serve(self.server)
        filesystem.mount(self.client, self.server)
        # An idle client would disconnect from the object target, and later connect again.
        self.client.lctl("set_param osc.*.idle_timeout=0")

    def start(self, kinds: Sequence[Work]) -> None:
        """Begin the load, and count harm from here on."""
        self.load = Load(self.client, kinds)
        self.load.progress()
        self._before = self._harm()

    def silence(self, link: int, seconds: float) -> float:
        """Lose every packet on a link for so long. Return a time just before it came back."""
        with outage(*(end.shaper for end in self.links[link])):
            time.sleep(seconds)
            return self.load.now()

    def _harm(self) -> Counter[str]:
        ends = (self.client, self.server)
        imports = "".join(node.lctl("get_param -n *.*.import").out for node in ends)
        evictions = self.server.lctl("get_param -n *.*.eviction_count").out
        # Lustre repeats an RPC whose checksum is wrong, which would hide a fault of ours.
        checksums = re.findall("(?i)bad.*checksum", "".join(node.guest.dmesg() for node in ends))
        counts = (
            sum(node.failed_messages() for node in self.nodes),
            _sum(r"^ +timeouts: (\d+)", imports),
            _sum(r"^ +connection_attempts: (\d+)", imports),
            _sum(r"^(\d+)", evictions),
            len(self.load.operations("failed")),
            len(self.load.operations("wrong")) + len(checksums),
            sum(node.counters().dropped_bytes for node in self.nodes),
        )
        return Counter(dict(zip(HARMS, counts, strict=True)))

    def harm(self) -> Counter[str]:
        """Count each of HARMS that has occurred under the load, on any node."""
        return self._harm() - self._before

    def stop(self) -> None:
        self.load.stop()
        filesystem.stop(self.client, self.server)
