# SPDX-License-Identifier: GPL-2.0
"""Traffic from lnet_selftest: verified runs and background load."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Self

from bed import BedError, CommandError, Job, parallel, wait_for

from .node import Node

type Kind = Literal["ping", "read", "write"]

RPC_BYTES = 160
"""The size of each request and reply, beside the bulk data."""
SIZES = (1 << 10, 4 << 10, 64 << 10, 1 << 20)


@dataclass(frozen=True)
class Flow:
    """One lst test: `client` sends RPCs to `server`."""

    client: Node
    server: Node
    kind: Kind
    size: int = 0
    concurrency: int = 1
    loops: int | None = None
    """RPCs for each unit of concurrency; None to go on until stopped."""
    check: bool = True

    def arguments(self) -> str:
        loop = f"--loop {self.loops}" if self.loops else ""
        check = "check=full" if self.check else ""
        what = "ping" if self.kind == "ping" else f"brw {self.kind} size={self.size} {check}"
        ends = f"--from {self.client.guest.name} --to {self.server.guest.name}"
        return f"{loop} --concurrency {self.concurrency} {ends} {what}"

    @property
    def sink(self) -> Node:
        """The node that receives the bulk data."""
        return self.client if self.kind == "read" else self.server

    @property
    def bytes(self) -> int:
        """The least that the sink receives, if the flow has an end."""
        return (self.size + RPC_BYTES) * self.concurrency * (self.loops or 0)


class Session:
    """An lst session among `nodes`, the first being its console. Use it in `with`."""

    def __init__(self, *nodes: Node) -> None:
        self.nodes = nodes
        self._batch = 0
        self._running = False
        self._pausing: Job | None = None
        parallel(lambda node: node.guest.sh("modprobe lnet_selftest"), nodes)
        for node in nodes:
            # The fortified memcpy warns about lnet_selftest 2.15's flexible array.
            node.guest.allow(r"WARNING:.*brw_test\.c:\d+ brw_client_prep_rpc")
        groups = [f"add_group {node.guest.name} {node.nid}" for node in nodes]
        self._lst("new_session --force --timeout 100000 bed", *groups)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        if not error:
            self.close()

    def close(self) -> None:
        """End the session. lnet_selftest 2.17.0 deadlocks if that finds a batch running."""
        self.stop()
        self._lst("end_session")

    def _lst(self, *commands: str) -> str:
        script = " && ".join(f"lst {command} 2>&1" for command in commands)
        return self.nodes[0].guest.sh(f"export LST_SESSION=1; {script}", timeout=300)

    def prepare(self, flows: Sequence[Flow]) -> None:
        """Make a new batch of flows."""
        self._batch += 1
        batch = f"b{self._batch}"
        tests = [f"add_test --batch {batch} {flow.arguments()}" for flow in flows]
        self._lst(f"add_batch {batch}", *tests)

    def resume(self) -> None:
        """Start the batch, which may have run before."""
        if self._pausing:
            self._pausing.wait(300)
        self._running, self._pausing = True, None
        self._lst(f"run b{self._batch}")

    def pause(self) -> None:
        """Stop the batch without waiting for the RPCs in flight, which takes lst a second."""
        stop = f"LST_SESSION=1 stdbuf -oL lst stop b{self._batch}"
        self._running, self._pausing = False, self.nodes[0].guest.spawn(stop)
        self._pausing.readline(300)

    def start(self, flows: Sequence[Flow]) -> None:
        """Start all flows at once, as a new batch."""
        self.prepare(flows)
        self.resume()

    def wait(self, timeout: float = 240) -> None:
        """Wait for the batch to end."""
        # The query waits behind the batch's bulk, under KASAN for longer than its usual 5 s.
        query = f"query --timeout 60 b{self._batch}"
        wait_for(lambda: "is stopped" in self._lst(query), "the lst batch to end", timeout, 0.5)
        self._running = False

    def stop(self) -> None:
        """Stop the batch, and wait for the RPCs in flight to finish."""
        if self._pausing:
            self._pausing.wait(300)
        if self._running:
            # The console sends no stop to a node that it has given up on, until that answers.
            wait_for(self._all_answer, "lst's nodes to answer", 180, 0.5)
            self._lst(f"stop b{self._batch}")
            self._running = False

    def _all_answer(self) -> bool:
        try:
            self._lst(f"query b{self._batch}")
        except CommandError:
            return False
        return True

    def errors(self) -> list[str]:
        """Return lst's complaints in this session: failed RPCs and wrong data alike."""
        names = " ".join(node.guest.name for node in self.nodes)
        text = self._lst(f"show_error --session {names}")
        clean = len(re.findall(r"^Total 0 error nodes", text, re.M)) == len(self.nodes)
        return [] if clean else text.splitlines()

    def corruption(self) -> list[str]:
        """Return the log lines about wrong data. Unlike failed RPCs, no fault excuses them."""
        pattern = re.compile(r".*(?:Bad data in page|is corrupted|Bad magic|Bad seq).*")
        return [line for node in self.nodes for line in pattern.findall(node.guest.dmesg())]

    def check(self) -> None:
        """Fail if anything has gone wrong in this session."""
        if problems := self.corruption() + self.errors():
            raise BedError("lst reports errors:\n" + "\n".join(problems))

    def run(self, flows: Sequence[Flow], timeout: float = 240) -> int:
        """Run flows to their ends, check that all data came and was right, and count it."""
        due: Counter[Node] = Counter()
        for flow in flows:
            due[flow.sink] += flow.bytes
        before = {node: node.counters().received_bytes for node in due}
        self.start(flows)
        self.wait(timeout)
        self.check()
        for node, wanted in due.items():
            if (got := node.counters().received_bytes - before[node]) < wanted:
                raise BedError(f"{node} received {got} bytes of {wanted}")
        return due.total()

    def progress(self, node: Node, size: int, timeout: float = 120) -> None:
        """Wait until `node` has received `size` more bytes."""
        goal = node.counters().received_bytes + size
        wait_for(lambda: node.counters().received_bytes >= goal, "traffic", timeout, 0.3)


def both_ways(
    a: Node, b: Node, sizes: Sequence[int] = SIZES, loops: int | None = 2, concurrency: int = 2
) -> list[Flow]:
    """Return pings, and reads and writes of each size, from each node to the other."""
    work: list[tuple[Kind, int]] = [("ping", 0)]
    work += [("read", size) for size in sizes] + [("write", size) for size in sizes]
    return [
        Flow(client, server, kind, size, concurrency, loops)
        for client, server in ((a, b), (b, a))
        for kind, size in work
    ]


def verify(a: Node, b: Node, sizes: Sequence[int] = (1 << 10, 1 << 20)) -> int:
    """Move and check a little small and bulk data each way; return the byte count."""
    kinds: tuple[Kind, ...] = ("read", "write")
    with Session(a, b) as session:
        return session.run([Flow(a, b, kind, size, 2, 2) for size in sizes for kind in kinds])
