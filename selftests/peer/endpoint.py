# SPDX-License-Identifier: GPL-2.0
"""Dialling and listening."""

import time
from dataclasses import replace
from typing import Any, Self

from bed import Guest

from .audit import require
from .link import Link, trailer
from .transport import WAIT, Event, Transport
from .wire import (
    ALL_ONES,
    MAX_EAGER,
    MAX_MESSAGE,
    READS_TRAILERS,
    RESUMING,
    SERVICE,
    V1,
    Feature,
    Message,
    Reject,
    Type,
    Values,
    nid_of,
)

CONSUMER_REJECT = 28
STAMP = 0x0006636F18036701
FEWEST_CREDITS = 3
READ_DEPTH = 1


class Refused(Exception):
    """A connection request was rejected."""

    def __init__(self, event: Event) -> None:
        self.reason = event.status
        """The connection manager's."""
        self.reject = Reject.decode(event.data) if self.reason == CONSUMER_REJECT else None
        super().__init__(f"CM reason {self.reason}: {self.reject}")


def queues_for(hello: Message, features: int | None, receives: int | None) -> tuple[int, int, int]:
    """The receive buffers, their size and the depth of READs that the protocol promises."""
    promised = 2 * hello.depth + (0 if hello.version == V1 else 2)
    size = MAX_EAGER if (features or 0) & Feature.EAGER else MAX_MESSAGE
    reads = READ_DEPTH if (features or 0) & Feature.PULL else 0
    return promised if receives is None else receives, size, reads


class Call:
    """A connection request from the other side."""

    def __init__(self, peer: "Peer", event: Event) -> None:
        self._peer = peer
        self._name = event.request
        self.port = event.port
        self.time = time.monotonic()
        self.request = request = Message.decode(event.data)
        require(request.type == Type.CONNREQ, "not a CONNREQ", request)
        require((request.src, request.dst) == (peer.target, peer.own), "wrong NIDs", request)
        require(request.src_stamp not in (0, ALL_ONES), "a reserved incarnation", request)
        usable = request.depth >= FEWEST_CREDITS and request.max_frags
        require(usable or request.credits == RESUMING, "unusable limits", request)

    def reject(self, why: int | bytes, **fields: Any) -> None:
        """Reject with a reason and any other field of `Reject`, or with raw private data."""
        defaults = {"version": self.request.version, "stamp": self._peer.stamp}
        data = why if isinstance(why, bytes) else Reject(why=why, **defaults | fields).encode()
        try:
            self._peer.transport("reject", self._name, data)
        finally:
            self._peer.transport("destroy", self._name)

    def reply(self, ack: Message, queues: tuple[int, int, int]) -> int:
        """Accept with just this CONNACK, and return the connection's name without waiting."""
        self._peer.transport("accept", self._name, ack.encode(), queues)
        return self._name

    def ignore(self) -> None:
        """Drop a request that its sender has given up."""
        self._peer.transport("destroy", self._name)

    def accept(self, receives: int | None = None, **fields: Any) -> Link:
        """Accept with a CONNACK that agrees to everything, except for `fields`."""
        request, transport = self.request, self._peer.transport
        ack = self._peer.hello(
            type=Type.CONNACK,
            version=request.version,
            dst_stamp=request.src_stamp,
            depth=request.depth,
            max_frags=request.max_frags,
        )
        if (features := fields.get("features")) is not None:
            fields |= trailer(features, fields.get("values"))
        ack = replace(ack, **fields)
        self.reply(ack, queues_for(ack, features, receives))
        link = self._peer.link(self._name, replace(ack, credits=0, payload=b""), request)
        transport.until(lambda: link.established or link.closed, "the end of the handshake")
        return link


class Peer:
    """One o2ib node at `address`, which talks to the node at `target`."""

    def __init__(self, guest: Guest, transport: Transport, address: str, target: str) -> None:
        self.guest = guest
        self.transport = transport
        self.address = address
        self.nid = f"{address}@o2ib"
        self.own = nid_of(address)
        self.target = nid_of(target)
        self.stamp = STAMP
        """The incarnation. Change it to restart."""
        self._target_address = target
        self._listener = 0
        self._links: list[Link] = []

    def link(self, name: int, envelope: Message, theirs: Message) -> Link:
        """Take on a connection whose handshake is agreed."""
        link = Link(self.transport, name, envelope, theirs)
        link.siblings = self._links
        self._links.append(link)
        return link

    def hello(self, **fields: Any) -> Message:
        """Make a CONNREQ."""
        usual = Message(type=Type.CONNREQ, src=self.own, src_stamp=self.stamp, dst=self.target)
        return replace(usual, **fields)

    def expect(self, name: int, kind: str) -> Event:
        """Wait for a CM event of that kind, or raise Refused."""
        event = self.transport.event(name)
        if event.kind == "REJECTED":
            self.transport("destroy", name)
            raise Refused(event)
        if event.kind != kind:
            raise AssertionError(f"{event} instead of {kind}")
        return event

    def request(
        self, hello: Message | bytes, port: int = 0, queues: tuple[int, int, int] = (0, 0, 0)
    ) -> int:
        """Send a connection request from `port`, and return its name without waiting."""
        name: int = self.transport("bind", self.address, port)
        self.transport("resolve_address", name, self._target_address, SERVICE)
        self.expect(name, "ADDR_RESOLVED")
        self.transport("resolve_route", name)
        self.expect(name, "ROUTE_RESOLVED")
        data = hello if isinstance(hello, bytes) else hello.encode()
        self.transport("connect", name, data, queues)
        return name

    def dial(
        self,
        port: int = 0,
        *,
        establish: bool = True,
        receives: int | None = None,
        features: int | None = None,
        values: Values | None = None,
        **fields: Any,
    ) -> Link:
        """Connect with a CONNREQ that has these fields, or raise Refused.

        With `features`, ask for a trailer, and answer one with ours once established.
        """
        hello = self.hello(**{"credits": 0 if features is None else READS_TRAILERS} | fields)
        name = self.request(hello, port, queues_for(hello, features, receives))
        ack = Message.decode(self.expect(name, "CONNECT_RESPONSE").data)
        require((ack.type, ack.version) == (Type.CONNACK, hello.version), "not a CONNACK", ack)
        ends = (ack.src, ack.dst, ack.dst_stamp)
        require(ends == (hello.dst, hello.src, hello.src_stamp), "wrong ends", ack)
        require(ack.src_stamp not in (0, ALL_ONES), "a reserved incarnation", ack)
        limits = (ack.depth, ack.max_frags, ack.max_size)
        require(limits == (hello.depth, hello.max_frags, MAX_MESSAGE), "other limits", ack)
        plain = ack.features is None and not ack.payload
        require(plain or hello.credits == READS_TRAILERS, "a trailer, unasked", ack)
        self.transport("start", name)
        link = self.link(name, replace(hello, dst_stamp=ack.src_stamp, credits=0), ack)
        if establish:
            link.establish()
            if features is not None and ack.features is not None:
                link.greet(features, values)
        return link

    def refusal(self, hello: Message | bytes, port: int = 0) -> Reject:
        """Send a request that the driver must reject, and return what it said."""
        try:
            event = self.expect(self.request(hello, port), "CONNECT_RESPONSE")
        except Refused as refused:
            if refused.reject is None:
                raise
            return refused.reject
        raise AssertionError(f"accepted {hello!r}: {Message.decode(event.data)}")

    def listen(self) -> Self:
        self._listener = self.transport("bind", self.address, SERVICE)
        self.transport("listen", self._listener)
        return self

    def stop_listening(self) -> None:
        self.transport("destroy", self._listener)

    @property
    def called(self) -> bool:
        """Whether a connection request is waiting."""
        self.transport.pump()
        return bool(self.transport.pending(self._listener))

    def call(self, timeout: float = WAIT) -> Call:
        """Wait for a connection request."""
        return Call(self, self.transport.event(self._listener, timeout))
