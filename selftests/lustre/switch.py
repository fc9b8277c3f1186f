# SPDX-License-Identifier: GPL-2.0
"""`o2ibctl switch` on a node, and the load under which it is tested."""

import json
import re
import time
from typing import Any

import monitoring
from bed import Driver, builds, wait_for

from . import filesystem
from .exerciser import Exerciser
from .node import Node

LOG = "/var/log/o2ibctl-switch.log"
CONFIGURED = 1 << 3
# Counts the rounds in which a file, partly written and wholly read past the cache, was right.
WORK = f"""
set -e
for ((round = 1; ; round++)); do
    head -c 2M /dev/urandom >/run/data
    dd if=/run/data of={filesystem.MOUNT}/file bs=1M count=1 conv=fsync status=none
    dd if=/run/data of={filesystem.MOUNT}/file bs=16k skip=64 seek=64 oflag=direct status=none
    dd if={filesystem.MOUNT}/file bs=1M iflag=direct status=none | cmp - /run/data
    echo $round >/run/round.new && mv /run/round.new /run/round
    [ ! -e /run/enough ] || break
done
"""


class Files:
    """A client that writes a file and reads it back, over and over. No call may fail."""

    def __init__(self, client: Node, server: Node) -> None:
        self._client, self._server = client, server
        filesystem.mount(client, server)
        client.guest.sh("rm -f /run/enough && echo 0 >/run/round")
        self._job = client.guest.spawn(WORK)
        self.progress()

    def progress(self) -> float:
        """Wait for a whole round to begin and end, and return how long that took."""
        began, goal = time.monotonic(), self._round() + 2
        wait_for(lambda: self._round() >= goal, "the file system", 400, 0.5)
        return time.monotonic() - began

    def _round(self) -> int:
        assert self._job.running, self._job.err
        return int(self._client.guest.read("/run/round"))

    def stop(self) -> None:
        self._client.guest.write("/run/enough", "")
        self._job.wait(300)
        assert "evict" not in (self._client.guest.dmesg() + self._server.guest.dmesg()).lower()
        filesystem.stop(self._client, self._server)


class Messages:
    """Verified PUTs and GETs, where no node can serve a file system. Some may fail."""

    def __init__(self, client: Node, server: Node) -> None:
        self._client, self._server = Exerciser(client), Exerciser(server)
        self._client.start(server.nid, "mix", (1, 1 << 20), depth=2, timeout=10)
        self.progress()

    def progress(self) -> float:
        began = time.monotonic()
        self._client.progress(8, 400)
        return time.monotonic() - began

    def stop(self) -> None:
        self._client.stop()
        for each in self._client, self._server:
            each.check()
            each.unload()


def load(client: Node, server: Node) -> Files | Messages:
    if not filesystem.can_serve(server.guest):
        return Messages(client, server)
    filesystem.serve(server)
    return Files(client, server)


def settings(node: Node) -> dict[str, Any]:
    """Return all that a switch must keep. This shares no code with o2ibctl."""

    def listed(what: str, verbosity: str) -> list[dict[str, Any]]:
        return (node.show(f"{what} show {verbosity}") or {}).get(what) or []

    def without(entry: dict[str, Any], *keys: str) -> dict[str, Any]:
        return {key: value for key, value in entry.items() if key not in keys}

    nis = [ni for net in listed("net", "-v") for ni in net["local NI(s)"]]
    peers = [peer for peer in listed("peer", "-v 3") if peer["peer state"] & CONFIGURED]
    parameters = node.guest.sh("cd /sys/module/ko2iblnd/parameters && grep '' *").splitlines()
    return {
        "nis": [without(ni, "statistics", "status") for ni in nis],
        "routes": sorted(str(without(each, "state", "type")) for each in listed("route", "-v")),
        "peers": {
            peer["primary nid"]: (peer["Multi-Rail"], sorted(ni["nid"] for ni in peer["peer ni"]))
            for peer in peers
        },
        "routing": re.findall(r"(?:nbuffers|enable): \d+", node.lnetctl("routing show").out),
        "udsp": node.lnetctl("udsp show").out,
        "parameters": dict(line.split(":", 1) for line in parameters),
    }


class Switch:
    """o2ibctl on a node that is configured. Unless both are installed, it is given the modules."""

    def __init__(self, node: Node, *, installed: bool = False) -> None:
        self.node = node
        monitoring.Tool(node.guest)
        node.guest.env["PATH"] += ":/usr/local/bin"
        self.modules = {
            driver: builds.modules_directory(node.guest.system, driver) / "extra/ko2iblnd.ko"
            for driver in (() if installed else ("rust", "c"))
        }
        self.before = settings(node)

    @property
    def other(self) -> Driver:
        return "c" if self.node.driver == "rust" else "rust"

    def command(self, arguments: str = "") -> str:
        """Return the command that changes to the other driver."""
        files = " ".join(f"--{driver} {path}" for driver, path in self.modules.items())
        return f"o2ibctl switch {self.other} {files} {arguments}"

    def run(self, arguments: str = "", prefix: str = "", status: int = 0) -> Any:
        """Run that, require this exit status and the same settings, and return the report."""
        guest = self.node.guest
        if guest.adapter:  # A strict adapter must forgive the C driver.
            guest.write("/sys/module/rdma_rxe/parameters/lenient", "1")
        done = guest.run(f"{prefix}{self.command(arguments)} --json", 600, check=False)
        assert done.status == status, (done, guest.read(LOG)[-4000:])
        report = json.loads(done.out)
        if report.get("outcome") == "switched":
            self.node.driver = self.other
        self.check()
        return report

    def check(self) -> None:
        """Require the driver that the node should have, and the settings with which it began."""
        self.node.prove_driver()
        now = settings(self.node)
        # Each driver has parameters that the other lacks.
        now["parameters"] = self.before["parameters"] | {
            k: v for k, v in now["parameters"].items() if k in self.before["parameters"]
        }
        for key, value in now.items():
            assert value == self.before[key], (key, self.before[key], value)

    def under(self, work: Files | Messages, prefix: str = "", arguments: str = "") -> str:
        """Switch, wait for the work to go on, and describe the times."""
        began = time.monotonic()
        down = self.run(arguments, prefix)["down_seconds"]
        work.progress()
        took = time.monotonic() - began
        log = self.node.guest.read(LOG).rpartition("switching from")[2]
        deleting = sum(map(float, re.findall(r"net del .*\n.*ok after (\S+)", log)))
        return (
            f"to {self.node.driver}: net down {down:.2f} s, of which {deleting:.2f} s in net del; "
            f"work went on within {took:.0f} s"
        )
