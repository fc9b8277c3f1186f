# SPDX-License-Identifier: GPL-2.0
"""A client and a server with given drivers and options, over either LNet core."""

import json
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import lustre
import standin
from bed import Bed, Driver, Guest, parallel
from lustre import filesystem
from lustre.lst import RPC_BYTES

from .sampling import Sample

KIB = 1 << 10
MIB = 1 << 20
BULK_KINDS: tuple[lustre.Kind, ...] = ("write", "read")


@dataclass(frozen=True)
class Workload:
    kind: lustre.Kind
    size: int
    concurrency: int
    files: bool = False
    """Whether it is direct I/O to a mounted file system, not lnet_selftest."""


WORKLOADS = {
    "ping-1": Workload("ping", 0, 1),
    "ping-32": Workload("ping", 0, 32),
    "write-4k": Workload("write", 4 * KIB, 32),
    "read-4k": Workload("read", 4 * KIB, 32),
    "write-64k": Workload("write", 64 * KIB, 32),
    "read-64k": Workload("read", 64 * KIB, 32),
    "write-1m": Workload("write", MIB, 8),
    "read-1m": Workload("read", MIB, 8),
    **{
        f"fs-{kind}-{size}k": Workload(kind, size * KIB, 4, files=True)
        for size in (4, 16)
        for kind in BULK_KINDS
    },
}
FIO = (
    "fio --name=bench --thread --group_reporting --output-format=json --direct=1 --size=4M "
    f"--directory={filesystem.MOUNT} --fallocate=none --time_based --ramp_time=300ms --runtime=2"
)


@dataclass(frozen=True)
class End:
    """One node's driver and its module options."""

    driver: Driver
    options: str
    connections: int = 100
    """How many its footprint is measured with."""


type Watch = Callable[[], list[Sample]]


class Rig(Protocol):
    """Guest a is the client and b the server. The drivers are loaded, with no net yet."""

    def up(self) -> None:
        """Put both on the net."""

    def connect(self) -> bool:
        """Send one small request, and say whether it was answered."""

    def prepare(self, workload: Workload) -> None:
        """Choose the workload of the next turns."""

    def measure(self, watch: Watch) -> tuple[float, list[Sample]]:
        """Run it while `watch` does; return its RPCs per second too."""

    def check(self) -> None:
        """Fail if any RPC did."""

    def close(self) -> None:
        """Unload the drivers."""


class OverLnet:
    """lnet_selftest without its data check, and with Lustre's debug log off."""

    def __init__(self, bed: Bed, ends: Sequence[End]) -> None:
        def load(guest: Guest) -> lustre.Node:
            node = lustre.Node(guest, ends[guest.index].driver)
            node.load(ends[guest.index].options)
            guest.write("/sys/module/libcfs/parameters/libcfs_debug", "0")
            return node

        self.nodes = bed.each(load)
        self._sessions = ExitStack()
        self._fio = ""
        self._mounted = False

    @cached_property
    def _session(self) -> lustre.Session:
        return self._sessions.enter_context(lustre.Session(*self.nodes))

    def up(self) -> None:
        parallel(lustre.Node.add_net, self.nodes)

    def connect(self) -> bool:
        return self.nodes[0].reaches(self.nodes[1].nid)

    def prepare(self, workload: Workload) -> None:
        client, server = self.nodes
        self._fio = ""
        if workload.files:
            self._prepare_files(workload)
            return
        self._flow = lustre.Flow(
            client, server, workload.kind, workload.size, workload.concurrency, check=False
        )
        self._session.prepare([self._flow])

    def _prepare_files(self, workload: Workload) -> None:
        client, server = self.nodes
        jobs = f"{FIO} --numjobs={workload.concurrency}"
        if not self._mounted:
            self._mounted = True
            filesystem.serve(server)
            filesystem.mount(client, server)
            self._sessions.callback(filesystem.stop, client, server)
            client.guest.sh(f"{jobs} --rw=read --create_only=1", 300)
        self._fio = f"{jobs} --rw=rand{workload.kind} --bs={workload.size}"

    def measure(self, watch: Watch) -> tuple[float, list[Sample]]:
        if self._fio:
            (job,) = json.loads(self.nodes[0].guest.sh(self._fio, 300))["jobs"]
            return job["read"]["iops"] + job["write"]["iops"], []
        self._session.resume()
        samples = watch()
        self._session.pause()
        received = samples[self._flow.sink.guest.index]["lnet_bytes_received"]
        return received / (self._flow.size + RPC_BYTES), samples

    def check(self) -> None:
        if not self._fio:
            self._session.stop()
            self._session.check()

    def close(self) -> None:
        self._sessions.close()
        if self._mounted:
            parallel(lambda node: filesystem.unload(node.guest), self.nodes)
        parallel(lustre.Node.unload_driver, self.nodes)


class OverStandin:
    """An acknowledged PUT stands for a ping or a write, and a GET for a read."""

    def __init__(self, bed: Bed, ends: Sequence[End]) -> None:
        def load(guest: Guest) -> standin.Node:
            options = ends[guest.index].options.split()
            return standin.Node(guest).load(**dict(each.split("=", 1) for each in options))

        self.nodes = bed.each(load)
        # An unchecked buffer repeats one page. With the strict adapter, the kernel's DMA debugging
        # warns when a device may write to a page that is mapped twice.
        self.shape = standin.Shape(unchecked=not bed[0].adapter)

    def up(self) -> None:
        parallel(standin.Node.up, self.nodes)

    def connect(self) -> bool:
        return self.nodes[0].put(self.nodes[1].nid).ok == 1

    def prepare(self, workload: Workload) -> None:
        self._workload = workload

    def measure(self, watch: Watch) -> tuple[float, list[Sample]]:
        (client, server), workload = self.nodes, self._workload
        traffic = client.send(
            server.nid,
            "get" if workload.kind == "read" else "put",
            workload.size,
            depth=workload.concurrency,
            seconds=3600,
            local=self.shape,
            remote=self.shape,
        )
        samples = watch()
        return traffic.stop().check().rate, samples

    def check(self) -> None:
        """Each turn has been checked already."""

    def close(self) -> None:
        parallel(standin.Node.unload, self.nodes)


def rig(bed: Bed, ends: Sequence[End]) -> OverLnet | OverStandin:
    return OverStandin(bed, ends) if ends[0].driver == "standin" else OverLnet(bed, ends)
