# SPDX-License-Identifier: GPL-2.0
"""One guest that runs the driver over the fixture."""

import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, Self, TypedDict, Unpack

import yaml

from bed import Bed, Guest, Timeout, host, parallel, wait_for

from .control import Control
from .records import Counters, Event, Health, Interface, Outcome, Report, Shape

DEBUGFS = "/sys/kernel/debug/ko2iblnd"
PARAMETERS = "/sys/module/ko2iblnd/parameters"
WAIT = 120.0

type Operation = Literal["put", "get", "mix"]


class Options(TypedDict, total=False):
    """How to send."""

    source: str
    """The local NID; the first NI's by default."""
    count: int
    """Operations in all: 1, or with `seconds` as many as fit."""
    seconds: float
    depth: int
    """Operations in flight."""
    ack: bool
    """Whether a PUT waits for an ACK, which also vouches for the data. True by default."""
    local: Shape
    remote: Shape
    portal: int
    routed: bool
    vmflush: bool
    """Marked as sent in order to free memory."""
    dest: str
    """The final destination in the LNet header, if not the next hop."""
    greedy: bool
    """Ignore peer_credits."""
    workers: bool
    """Send from a pool of threads, not from the completion of the operation before."""
    seed: int
    """For "mix", which draws operations, sizes up to the one given, and layouts."""
    patience: float
    """Seconds to wait for an ACK or REPLY; the driver's timeout by default."""


def _ms(seconds: float | None) -> int | None:
    return None if seconds is None else round(seconds * 1000)


class Traffic:
    """A job that runs in the guest's kernel."""

    def __init__(self, control: Control, answer: Mapping[str, Any]) -> None:
        self._control = control
        self._job = answer["job"]
        self._report = self._decode(answer)

    @staticmethod
    def _decode(answer: Mapping[str, Any]) -> Report:
        return Report(
            **{key: answer[key] for key in ("done", "issued", "bytes", "corrupt", "length")},
            seconds=answer["us"] / 1e6,
            outcomes=tuple(
                Outcome(status, Health(health), count, least / 1e6, most / 1e6)
                for status, health, count, least, most in answer["outcomes"]
            ),
        )

    def poll(self, timeout: float = 0, *, stop: bool = False) -> Report:
        """Report at the job's end, or after `timeout`."""
        if not self._report.done:
            answer = self._control("wait", timeout, job=self._job, ms=_ms(timeout), stop=stop)
            self._report = self._decode(answer)
        return self._report

    def wait(self, timeout: float = WAIT, *, stop: bool = False) -> Report:
        """Wait for the end. Operations may have failed: see Report.check()."""
        report = self.poll(timeout, stop=stop)
        if not report.done:
            raise Timeout(f"traffic still running after {timeout:g} s: {report}")
        return report

    def stop(self, timeout: float = WAIT) -> Report:
        """Start no more operations, and wait for those in flight."""
        return self.wait(timeout, stop=True)

    def progress(self, count: int = 1, timeout: float = WAIT) -> Self:
        """Wait until `count` more operations have succeeded."""
        goal = self.poll().ok + count
        wait_for(lambda: self.poll().ok >= goal, f"{count} operations to succeed", timeout)
        return self


class Node:
    """The driver and the fixture in one guest. A refused command raises OSError.

    Commands come from a task started under `prefix`, such as "nsenter --net=/run/netns/blue".
    """

    def __init__(self, guest: Guest, prefix: str = "") -> None:
        self.guest = guest
        self.control = Control(guest, prefix)
        self.nid = ""
        """The NID of the first NI that was brought up."""

    def __repr__(self) -> str:
        return f"<node {self.guest.name}>"

    # The module

    def load(self, module: Path | None = None, /, **parameters: object) -> Self:
        """Load this checkout's stand-in build, or the one in the file `module`."""
        if module:
            needed = host("modinfo", "-F", "depends", module).replace(",", " ").split()
            options = (f"{name}={value}" for name, value in parameters.items())
            if needed:
                self.guest.sh(shlex.join(["modprobe", "-a", *needed]))
            self.guest.sh(shlex.join(["insmod", str(module), *options]))
        else:
            self.guest.load("standin", **parameters)
        return self

    def finish(self) -> None:
        """Take every NI down, and require that no data was wrong and nothing is left."""
        if not self.guest.alive or "ko2iblnd " not in self.guest.read("/proc/modules"):
            return
        self.down_all()
        counters = self.counters()
        if counters.corrupt or counters.owed or counters.parked:
            raise AssertionError(f"{self}: {counters}")
        if left := {name: count for name, count in self.resources().items() if count}:
            raise AssertionError(f"{self} still holds {left}")

    def unload(self) -> None:
        """Finish, and remove the module."""
        self.finish()
        self.guest.sh("rmmod ko2iblnd")

    def parameter(self, name: str) -> str:
        """Read a module parameter."""
        return self.guest.read(f"{PARAMETERS}/{name}").strip()

    def tune(self, **parameters: object) -> None:
        """Write module parameters."""
        for name, value in parameters.items():
            self.guest.write(f"{PARAMETERS}/{name}", str(value))

    def state(self, name: str) -> Any:
        """Parse one of the driver's YAML files in debugfs."""
        return yaml.load(self.guest.read(f"{DEBUGFS}/{name}"), yaml.CSafeLoader)

    def resources(self) -> dict[str, int]:
        """Return the driver's live counts."""
        state = self.state("resources")
        return dict(state.get("resources", state))

    def cut(self, peer: str) -> None:
        """Fail the queue pairs of the connections to a peer."""
        self.guest.write(f"{DEBUGFS}/cut", peer)

    def inject(self, what: Literal["cm", "listener", "device"], event: int) -> None:
        """Deliver a made-up event through the driver's fault hook."""
        self.guest.write(f"{DEBUGFS}/inject", f"{what} {event}")

    # Interfaces

    def up(self, interface: str | None = "eth0", **settings: object) -> Interface:
        """Start an NI. Settings are net, address, cpts (a mask) and the tunables."""
        ni = Interface(**self.control("up", interface=interface, **settings))
        self.nid = self.nid or ni.nid
        return ni

    def down(self, nid: str | None = None) -> float:
        """Stop an NI, and return how many seconds that took."""
        return float(self.control("down", nid=nid)["us"] / 1e6)

    def down_all(self) -> None:
        """Stop every NI."""
        for ni in self.interfaces():
            self.down(ni.nid)

    def interfaces(self) -> list[Interface]:
        """List the NIs, oldest first."""
        return [Interface(**each) for each in self.control("nis")]

    @property
    def fatal(self) -> bool:
        """Whether the driver has marked the first NI as down."""
        return self.interfaces()[0].fatal

    def peers(self, nid: str | None = None) -> list[str]:
        """List an NI's peers, as lctl peer_list does."""
        return [peer for peer, _ in self.control("ioctl", op="peers", nid=nid)]

    def connections(self, nid: str | None = None) -> list[tuple[str, int]]:
        """List an NI's connections as NID and MTU, as lctl conn_list does."""
        return [(peer, mtu) for peer, mtu in self.control("ioctl", op="conns", nid=nid)]

    def disconnect(self, peer: str | None = None, nid: str | None = None) -> None:
        """Close the connections to one peer, or all."""
        self.control("ioctl", op="disconnect", peer=peer, nid=nid)

    def del_peer(self, peer: str | None = None, nid: str | None = None) -> None:
        """Forget one peer, or all."""
        self.control("ioctl", op="del_peer", peer=peer, nid=nid)

    # Sending

    def _send(self, to: str, op: Operation, size: int, wait: float, options: Options) -> Traffic:
        arguments: dict[str, object] = {"ack": True, **options}
        arguments["from"] = arguments.pop("source", None)
        arguments["ms"] = _ms(options.get("seconds"))
        arguments["patience_ms"] = _ms(options.get("patience"))
        arguments["local"] = options.get("local", Shape()).bits
        arguments["remote"] = options.get("remote", Shape()).bits
        arguments["seconds"] = arguments["patience"] = None
        answer = self.control("send", wait, to=to, op=op, size=size, wait_ms=_ms(wait), **arguments)
        return Traffic(self.control, answer)

    def send(self, to: str, op: Operation, size: int, **options: Unpack[Options]) -> Traffic:
        """Start traffic and return at once."""
        return self._send(to, op, size, 0, options)

    def run(self, to: str, op: Operation, size: int, **options: Unpack[Options]) -> Report:
        """Send and wait for the end."""
        return self._send(to, op, size, WAIT + options.get("seconds", 0), options).wait(0)

    def put(self, to: str, size: int = 0, **options: Unpack[Options]) -> Report:
        """PUT and wait for the end."""
        return self.run(to, "put", size, **options)

    def get(self, to: str, size: int = 0, **options: Unpack[Options]) -> Report:
        """GET and wait for the end."""
        return self.run(to, "get", size, **options)

    def reach(self, to: str, timeout: float = 60, **options: Unpack[Options]) -> None:
        """Try until a small PUT is acknowledged."""
        options.setdefault("patience", 3)
        wait_for(lambda: self.put(to, 1, **options).ok, f"{self} to reach {to}", timeout)

    # Receiving

    def policy(
        self,
        mode: Literal["accept", "delay", "hold", "drop", "refuse", "stall"],
        *,
        seconds: float | None = None,
        peer: str | None = None,
        count: int | None = None,
    ) -> None:
        """Say what happens to the next `count` PUTs and GETs from `peer`; by default all.

        With "stall" the driver's own thread sleeps for `seconds`, as it can inside LNet.
        """
        self.control("policy", mode=mode, ms=_ms(seconds), peer=peer, count=count)

    def release(self, count: int | None = None, *, drop: bool = False) -> int:
        """Receive, or drop, what is held. Return how many that was."""
        return int(self.control("release", count=count, drop=drop)["value"])

    def wait_parked(self, count: int, timeout: float = 60) -> None:
        """Wait until at least `count` receives are held."""
        wait_for(lambda: self.counters().parked >= count, f"{count} parked receives", timeout)

    # What happened

    def counters(self) -> Counters:
        """Return the fixture's totals."""
        return Counters(**self.control("counters"))

    def events(self) -> list[Event]:
        """Take the events since the last call; at most the latest 512."""
        return [
            Event(kind, nid, peer, status, Health(health), length, data, bool(intact))
            for kind, nid, peer, status, health, length, data, intact in self.control("events")
        ]

    def kept(self, *, free: bool = False) -> tuple[int, int]:
        """Return how many buffers are kept, and how many of them changed after finalisation."""
        answer = self.control("kept", free=free)
        return answer["buffers"], answer["changed"]

    def set(self, **knobs: int) -> None:
        """Set fail_sends, health, short_maps, no_replies, gpu, lnd_timeout or verbose."""
        self.control("set", **knobs)


def attach(bed: Bed, guest: Guest) -> Node:
    """Return a node that is finished when the test has passed. Nothing is loaded yet."""
    node = Node(guest)
    bed.defer(node.finish)
    return node


def start(bed: Bed, *, up: bool = True, **parameters: object) -> list[Node]:
    """Load the stand-in build in every guest, and bring up o2ib on eth0."""

    def bring_up(node: Node) -> Node:
        node.load(**parameters)
        if up:
            node.up()
        return node

    return parallel(bring_up, [attach(bed, guest) for guest in bed])
