# SPDX-License-Identifier: GPL-2.0
"""The scripted peer's hands: RDMA operations in a guest, on orders from the host.

Each line of input is a JSON list of a method of `Agent` and its
arguments, and is answered by one line. The agent knows nothing of o2ib: the
protocol is worked out on the host, which is many times faster than an emulated
guest. It moves its queue pairs through their states itself, so that a test can
withhold the end of a handshake, or write after a disconnect.
"""

import ctypes
import itertools
import json
import os
import select
import signal
import socket
import sys
from base64 import b64decode, b64encode
from binascii import crc32
from collections import deque
from ctypes import addressof, byref, c_int, c_void_p
from pathlib import Path

from . import verbs
from .verbs import call, create

SEND_QUEUE = 1024
PATIENT_RNR_RETRY = 7

type Event = dict[str, int | str]


def _encode(address: int, length: int) -> str:
    return b64encode(ctypes.string_at(address, length)).decode() if length else ""


class Region:
    """Registered memory."""

    def __init__(self, pd: int, data: bytes, access: int = verbs.ACCESS_LOCAL_WRITE) -> None:
        self.buffer = ctypes.create_string_buffer(data, len(data) + 1)
        self.address = addressof(self.buffer)
        self.mr = verbs.Mr.from_address(
            create("ibv_reg_mr", pd, self.address, len(self.buffer), access)
        )

    def close(self) -> None:
        call("ibv_dereg_mr", byref(self.mr))


class QueuePair:
    """A reliable connection's queues. A receive buffer is reposted as soon as it is read."""

    def __init__(self, cm_id: int, pd: int, channel: int, receives: int, slot: int) -> None:
        self.cm_id, self.pd, self.slot = cm_id, pd, slot
        context = verbs.CmId.from_address(cm_id).verbs
        self.ops = verbs.Context.from_address(context)
        self.cq = create("ibv_create_cq", context, SEND_QUEUE + receives, None, channel, 0)
        attr = verbs.QpInitAttr(
            send_cq=self.cq,
            recv_cq=self.cq,
            max_send_wr=SEND_QUEUE,
            max_recv_wr=max(receives, 1),
            max_send_sge=1,
            max_recv_sge=1,
            qp_type=verbs.QPT_RC,
        )
        self.qp = create("ibv_create_qp", pd, byref(attr))
        self.slots = Region(pd, bytes(receives * slot))
        self.posted: deque[Region | None] = deque()
        self.move_to(verbs.QPS_INIT)
        for index in range(receives):
            self.post_receive(self.slots.address + index * slot)

    def move_to(self, *states: int) -> None:
        for state in states:
            attr, mask = verbs.QpAttr(qp_state=state), c_int()
            call("rdma_init_qp_attr", self.cm_id, byref(attr), byref(mask))
            call("ibv_modify_qp", self.qp, byref(attr), mask)

    def start(self) -> None:
        # INIT again: only now does the CM know the access rights.
        self.move_to(verbs.QPS_INIT, verbs.QPS_RTR, verbs.QPS_RTS)

    def post_receive(self, address: int) -> None:
        sge = verbs.Sge(address, self.slot, self.slots.mr.lkey)
        request = verbs.RecvWr(wr_id=address, sg_list=addressof(sge), num_sge=1)
        verbs.check("post_recv", self.ops.post_recv(self.qp, byref(request), byref(c_void_p())))

    def post(self, request: verbs.SendWr, sge: verbs.Sge, to_free: Region | None = None) -> None:
        request.sg_list, request.num_sge = addressof(sge), 1 if sge.length else 0
        request.send_flags = verbs.SEND_SIGNALED
        verbs.check("post_send", self.ops.post_send(self.qp, byref(request), byref(c_void_p())))
        self.posted.append(to_free)

    def completions(self) -> list[Event]:
        events: list[Event] = []
        done = verbs.Wc()
        self.ops.req_notify_cq(self.cq, 0)
        while self.ops.poll_cq(self.cq, 1, byref(done)) > 0:
            if not done.wr_id:
                if region := self.posted.popleft():
                    region.close()
                events.append({"kind": "sent", "status": done.status})
            elif not done.status:
                events.append({"kind": "received", "data": _encode(done.wr_id, done.byte_len)})
                if done.wc_flags & verbs.WC_WITH_INV:
                    events[-1]["invalidated"] = done.invalidated_rkey
                self.post_receive(done.wr_id)
        return events

    def close(self) -> None:
        call("ibv_destroy_qp", self.qp)
        call("ibv_destroy_cq", self.cq)
        for region in filter(None, (self.slots, *self.posted)):
            region.close()


class Window:
    """A key to a region that a SEND can invalidate, as that of a user's region cannot be."""

    def __init__(self, queue: QueuePair, region: Region) -> None:
        self.ops = queue.ops
        self.mw = verbs.check_pointer("alloc_mw", self.ops.alloc_mw(queue.pd, verbs.MW_TYPE_2))
        # The low byte of a key is its user's to choose.
        self.key: int = verbs.Mw.from_address(self.mw).rkey ^ 1
        request = verbs.SendWr(
            opcode=verbs.WR_BIND_MW,
            bind_mw=self.mw,
            bind_rkey=self.key,
            bind_mr=addressof(region.mr),
            bind_addr=region.address,
            bind_length=len(region.buffer),
            bind_access=verbs.ACCESS_REMOTE,
        )
        queue.post(request, verbs.Sge())

    def close(self) -> None:
        verbs.check("dealloc_mw", self.ops.dealloc_mw(self.mw))


class Agent:
    """Objects are named by numbers that are never used twice."""

    def __init__(self) -> None:
        self.channel = create("rdma_create_event_channel")
        self.cm_fd = verbs.Channel.from_address(self.channel).fd
        self.fds = [self.cm_fd]
        self.pd = self.comp_channel = 0
        self.names = itertools.count(1)
        self.ids: dict[int, int] = {}
        self.name_of: dict[int, int] = {}
        self.queues: dict[int, QueuePair] = {}
        self.regions: dict[int, Region] = {}
        self.windows: dict[tuple[int, int], Window] = {}
        """By the names of their connection and their region, neither of which they may outlive."""

    def _adopt(self, cm_id: int) -> int:
        name = next(self.names)
        self.ids[name], self.name_of[cm_id] = cm_id, name
        return name

    def _conn_param(self, name: int, data: str, sizes: list[int]) -> verbs.ConnParam:
        receives, slot, reads = sizes
        queue = QueuePair(self.ids[name], self.pd, self.comp_channel, receives, slot)
        self.queues[name] = queue
        private = b64decode(data)
        return verbs.ConnParam(
            private_data=ctypes.create_string_buffer(private),
            private_data_len=len(private),
            responder_resources=reads,
            initiator_depth=reads,
            flow_control=1,
            retry_count=7,
            rnr_retry_count=PATIENT_RNR_RETRY,
            qp_num=verbs.Qp.from_address(queue.qp).qp_num,
        )

    def bind(self, address: str, port: int) -> int:
        pointer = c_void_p()
        call("rdma_create_id", self.channel, byref(pointer), None, verbs.PS_TCP)
        cm_id = pointer.value or 0
        name = self._adopt(cm_id)
        call("rdma_bind_addr", cm_id, verbs.sockaddr(address, port))
        if not self.pd:
            context = verbs.CmId.from_address(cm_id).verbs
            self.pd = create("ibv_alloc_pd", context)
            self.comp_channel = create("ibv_create_comp_channel", context)
            self.fds.append(verbs.CompChannel.from_address(self.comp_channel).fd)
        return name

    def listen(self, name: int) -> None:
        call("rdma_listen", self.ids[name], 128)

    def resolve_address(self, name: int, address: str, port: int) -> None:
        call("rdma_resolve_addr", self.ids[name], None, verbs.sockaddr(address, port), 20_000)

    def resolve_route(self, name: int) -> None:
        call("rdma_resolve_route", self.ids[name], 20_000)

    def connect(self, name: int, data: str, sizes: list[int]) -> None:
        call("rdma_connect", self.ids[name], byref(self._conn_param(name, data, sizes)))

    def start(self, name: int) -> None:
        self.queues[name].start()

    def stop(self, name: int) -> None:
        """Fail a queue pair, and tell nobody."""
        attr = verbs.QpAttr(qp_state=verbs.QPS_ERR)
        call("ibv_modify_qp", self.queues[name].qp, byref(attr), verbs.QP_STATE)

    def establish(self, name: int) -> None:
        call("rdma_establish", self.ids[name])

    def accept(self, name: int, data: str, sizes: list[int]) -> None:
        param = self._conn_param(name, data, sizes)
        self.start(name)
        call("rdma_accept", self.ids[name], byref(param))

    def reject(self, name: int, data: str) -> None:
        private = b64decode(data)
        call("rdma_reject", self.ids[name], private, len(private))

    def disconnect(self, name: int) -> None:
        call("rdma_disconnect", self.ids[name])

    def send(self, name: int, messages: list[str], keys: list[int | None]) -> None:
        """Send each message, invalidating its key if it has one."""
        for message, key in zip(map(b64decode, messages), keys, strict=True):
            region = Region(self.pd, message)
            sge = verbs.Sge(region.address, len(message), region.mr.lkey)
            opcode = verbs.WR_SEND if key is None else verbs.WR_SEND_WITH_INV
            request = verbs.SendWr(opcode=opcode, invalidate_rkey=key or 0)
            self.queues[name].post(request, sge, region)

    def write(self, name: int, source: int, key: int, ranges: list[list[int]]) -> None:
        """Write region `source`, from its start, into (address, length) ranges."""
        region = self.regions[source]
        local = region.address
        for remote, length in ranges:
            request = verbs.SendWr(opcode=verbs.WR_RDMA_WRITE, remote_addr=remote, rkey=key)
            self.queues[name].post(request, verbs.Sge(local, length, region.mr.lkey))
            local += length

    def read(self, name: int, sink: int, into: list[int], key: int, remote: int) -> None:
        """Read into an (address, length) range of region `sink`."""
        request = verbs.SendWr(opcode=verbs.WR_RDMA_READ, remote_addr=remote, rkey=key)
        self.queues[name].post(request, verbs.Sge(*into, self.regions[sink].mr.lkey))

    def register(self, length: int, tile: str) -> list[int]:
        """Make a remotely accessible region filled with `tile`: its name, address and key."""
        unit = b64decode(tile)
        data = (unit * (length // len(unit) + 1))[:length]
        access = verbs.ACCESS_LOCAL_WRITE | verbs.ACCESS_REMOTE | verbs.ACCESS_MW_BIND
        region = Region(self.pd, data, access)
        name = next(self.names)
        self.regions[name] = region
        return [name, region.address, region.mr.rkey]

    def open_window(self, name: int, region: int) -> int:
        """Post the binding of a window over a whole region, and return its key."""
        window = self.windows[name, region] = Window(self.queues[name], self.regions[region])
        return window.key

    def digest(self, name: int) -> int:
        return crc32(memoryview(self.regions[name].buffer)[:-1])

    def destroy(self, name: int) -> None:
        for owners in [owners for owners in self.windows if name in owners]:
            self.windows.pop(owners).close()
        for objects in (self.queues, self.regions):
            if name in objects:
                objects.pop(name).close()
        if cm_id := self.ids.pop(name, None):
            del self.name_of[cm_id]
            call("rdma_destroy_id", cm_id)

    def reset(self) -> None:
        for name in [*reversed(self.ids), *self.regions]:
            self.destroy(name)

    def _cm_event(self) -> Event:
        pointer = c_void_p()
        call("rdma_get_cm_event", self.channel, byref(pointer))
        raw = verbs.CmEvent.from_address(pointer.value or 0)
        event: Event = {
            "kind": verbs.text("rdma_event_str", raw.event).removeprefix("RDMA_CM_EVENT_"),
            "name": self.name_of[raw.listen_id or raw.id],
            "status": raw.status,
            "data": _encode(raw.conn.private_data, raw.conn.private_data_len),
        }
        if raw.listen_id:
            event["request"] = self._adopt(raw.id)
            event["port"] = socket.ntohs(verbs.value("rdma_get_dst_port", raw.id) & 0xFFFF)
        call("rdma_ack_cm_event", pointer)
        return event

    def _ready(self, timeout: float) -> list[Event]:
        events: list[Event] = []
        while ready := select.select(self.fds, [], [], timeout)[0]:
            timeout = 0
            if self.cm_fd in ready:
                events.append(self._cm_event())
            else:
                cq = c_void_p()
                call("ibv_get_cq_event", self.comp_channel, byref(cq), byref(c_void_p()))
                verbs.value("ibv_ack_cq_events", cq, 1)
        return events

    def _completions(self) -> list[Event]:
        return [
            event | {"name": name}
            for name, queue in self.queues.items()
            for event in queue.completions()
        ]

    def poll(self, timeout: float) -> list[Event]:
        """What has happened, after waiting up to `timeout` seconds for something to."""
        earlier = self._completions()
        cm_events = self._ready(0 if earlier else timeout)
        # Messages first: those sent before a disconnect are reported before it.
        return earlier + self._completions() + cm_events


def serve(client: int) -> None:
    agent = Agent()
    with (
        Path(f"/proc/{client}/fd/0").open() as orders,
        Path(f"/proc/{client}/fd/1").open("w") as answers,
    ):
        for line in orders:
            method, *args = json.loads(line)
            try:
                answer = {"result": getattr(agent, method)(*args)}
            except OSError as error:
                answer = {"errno": error.errno, "error": error.strerror}
            print(json.dumps(answer), file=answers, flush=True)


def main(fifo: str) -> None:
    """Fork for each process id written to `fifo`, and take over that process's input and output.

    Python is slow to start in a guest, so it does so once. Only the children
    open the RDMA device, which other tests may therefore remove.
    """
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    for line in os.fdopen(os.open(fifo, os.O_RDWR)):
        if not os.fork():
            os.dup2(os.open(f"/proc/{int(line)}/fd/2", os.O_WRONLY), sys.stderr.fileno())
            serve(int(line))
            os._exit(0)


if __name__ == "__main__":
    main(sys.argv[1])
