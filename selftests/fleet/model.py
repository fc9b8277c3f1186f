# SPDX-License-Identifier: GPL-2.0
"""A fleet of clients and servers, and the series that its nodes give minute by minute."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate

FAULTS = [
    *("dead", "frozen", "refused", "mtu", "held", "starved"),
    *("busy", "slow", "lossy", "unstable", "local"),
]
"""As o2ibctl orders them, the gravest first."""
WORST = 5
"""How many sick peers a node names."""

type Minutes = Sequence[int]
type Samples = Sequence[float | None]
"""One for each minute. None is a series that is absent."""


@dataclass(eq=False)
class Node:
    """A node, with the minutes in which each thing is true of it."""

    name: str
    nids: list[str]
    role: str
    peers: int
    on_c: Minutes = ()
    """It runs Lustre's C driver."""
    off: Minutes = ()
    """It cannot be scraped."""
    no_file: Minutes = ()
    """node_exporter finds no file of o2ibctl's."""
    timer_stops: int | None = None
    link_down: Minutes = ()
    target_labels: dict[str, str] = field(default_factory=dict)
    systemd_collector: bool = False
    """node_exporter says that the timer is active."""
    faults: dict[int, list[tuple[str, Sequence[str]]]] = field(default_factory=dict)
    counted: dict[tuple[str, str], Counter[int]] = field(default_factory=dict)

    def finds(self, fault: str, nids: Sequence[str], minutes: Minutes) -> None:
        for minute in minutes:
            self.faults.setdefault(minute, []).append((fault, nids))

    def counts(self, counter: str, amount: int, minutes: Minutes, cause: str = "") -> None:
        """Raise a counter of its first interface in each of these minutes."""
        rises = self.counted.setdefault((counter, cause), Counter())
        rises.update(dict.fromkeys(minutes, amount))


def nids(nodes: Iterable[Node]) -> list[str]:
    return [nid for node in nodes for nid in node.nids]


def selector(name: str, labels: dict[str, str]) -> str:
    pairs = ",".join(f'{key}="{value}"' for key, value in labels.items() if value)
    return f"{name}{{{pairs}}}"


class Fleet:
    """Every node is healthy and runs this driver, until a test says otherwise."""

    def __init__(self, clients: int, servers: int, rails: int, minutes: int) -> None:
        self.always = range(minutes + 1)
        self.clients = [
            Node(f"c{n:04}", [f"10.1.{n // 250}.{n % 250 + 1}@o2ib"], "", rails * servers)
            for n in range(clients)
        ]
        self.servers = [
            Node(
                f"s{n:02}",
                [f"10.0.{rail}.{n + 1}@o2ib" for rail in range(rails)],
                "server",
                clients,
            )
            for n in range(servers)
        ]
        self.nodes = self.clients + self.servers

    def since(self, minute: int) -> Minutes:
        return self.always[minute:]

    def series(self) -> Iterator[tuple[str, Samples]]:
        """Yield the series that the rules read.

        To save time, a count is left out if it stays 0 and the rules only look at whether it is.
        """
        for node in self.nodes:
            target = {"job": "node", "instance": node.name, **node.target_labels}
            for name, labels, samples in self._scraped(node):
                if any(sample is not None for sample in samples):
                    yield selector(name, target | labels), samples

    def _scraped(self, node: Node) -> Iterator[tuple[str, dict[str, str], Samples]]:
        yield "up", {}, [int(minute not in node.off) for minute in self.always]
        if node.systemd_collector:
            unit = {"name": "o2ibctl-metrics.timer", "state": "active"}
            yield "node_systemd_unit_state", unit, [1 for _ in self.always]
        last = self.always[-1] if node.timer_stops is None else node.timer_stops
        # The minute in which the file that each scrape finds was written.
        written = [
            None if minute in node.off or minute in node.no_file else min(minute, last)
            for minute in self.always
        ]
        for name, labels, samples in self._with_any_driver(node):
            yield (
                f"ko2iblnd_{name}",
                labels,
                [None if at is None else samples[at] for at in written],
            )
        written = [None if at in node.on_c else at for at in written]
        for name, labels, samples in (*self._interfaces(node), *self._diagnosis(node)):
            yield (
                f"ko2iblnd_{name}",
                labels,
                [None if at is None else samples[at] for at in written],
            )

    def _with_any_driver(self, node: Node) -> Iterator[tuple[str, dict[str, str], Samples]]:
        yield "loaded", {}, [int(minute not in node.on_c) for minute in self.always]
        yield "read_timestamp_seconds", {}, [60 * minute for minute in self.always]
        for nid in node.nids if node.role else ():
            yield "server_info", {"nid": nid, "role": node.role}, [1 for _ in self.always]

    def _interfaces(self, node: Node) -> Iterator[tuple[str, dict[str, str], Samples]]:
        peers = [node.peers for _ in self.always]
        for rail, nid in enumerate(node.nids):
            labels = {"nid": nid, "interface": f"ib{rail}"}
            yield "up", labels, [int(bool(rail) or at not in node.link_down) for at in self.always]
            yield "peers", labels | {"state": "connected"}, peers
            yield "connections", labels, peers
        labels = {"nid": node.nids[0], "interface": "ib0"}
        zeros = {(name, ""): Counter[int]() for name in ("breaks_resumed", "holds_expired")}
        for (name, cause), rises in (zeros | node.counted if node.counted else {}).items():
            totals = list(accumulate(rises[minute] for minute in self.always))
            yield f"{name}_total", labels | {"cause": cause}, totals

    def _diagnosis(self, node: Node) -> Iterator[tuple[str, dict[str, str], Samples]]:
        sick: dict[str, Counter[int]] = {}
        named: dict[tuple[str, str], set[int]] = {}
        for minute, found in node.faults.items():
            worst = []
            for fault, peers in sorted(found, key=lambda each: FAULTS.index(each[0])):
                sick.setdefault(fault, Counter())[minute] += len(peers) * len(node.nids)
                worst += [(fault, peer) for peer in peers[:WORST]]
            for each in worst[:WORST]:
                named.setdefault(each, set()).add(minute)
        for fault, counts in sick.items():
            yield "sick_peers", {"fault": fault}, [counts[minute] for minute in self.always]
        for (fault, peer), minutes in named.items():
            place = "here" if fault == "local" else "peer"
            labels = {"nid": node.nids[0], "peer": peer, "fault": fault, "place": place}
            yield "peer_fault", labels, [1 if at in minutes else None for at in self.always]
