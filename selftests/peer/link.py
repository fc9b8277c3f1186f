# SPDX-License-Identifier: GPL-2.0
"""An open connection: single messages, credits, and whole transfers in either role."""

import itertools
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from standin import Shape

from .audit import Audit, require
from .transport import PERIOD, WAIT, Event, Sink, Status, Transport, pattern
from .wire import (
    LARGEST,
    NO_HANDLE,
    REQUESTS,
    SIGNALS,
    V1,
    Descriptor,
    Feature,
    LnetHeader,
    LnetType,
    Message,
    Position,
    Type,
    Values,
)

PLAIN = Shape()
_numbers = itertools.count(0x0102030405060708)


def trailer(features: int, values: Values | None = None) -> dict[str, Any]:
    """Give the fields of a message with a trailer, which by default offers the largest sizes."""
    usual = LARGEST if features & Feature.VALUES else ()
    return {"features": features, "values": usual if values is None else values}


class Link:
    """`envelope` supplies every field of a message that is not given."""

    def __init__(self, transport: Transport, name: int, envelope: Message, theirs: Message) -> None:
        self.transport = transport
        self.envelope = replace(envelope, features=None, values=())
        self.handshake = theirs
        """The other side's CONNREQ or CONNACK."""
        self.audit = Audit(envelope, theirs)
        self.credits = envelope.depth
        self.owed = 0
        self.hoard = False
        """Whether to keep the credits that are owed."""
        self.established = False
        self.closed = False
        self.inbox: list[Message] = []
        self.noops: list[Message] = []
        self.signals: list[Message] = []
        self.echoes = True
        """Whether to answer each ECHO_REQ."""
        self.number = 0
        """That of our next message."""
        self.statuses: list[int] = []
        """How each SEND, WRITE and READ has completed."""
        self.siblings = [self]
        """All connections of this peer. The other side may send a new message on any."""
        self.stopped = False
        """Whether our queue pair has been stopped, so that all that is posted is lost."""
        self._lost: list[Message] = []
        self._name = name
        self._posted = 0
        transport.hand_over(name, self._handle)

    def _handle(self, event: Event) -> None:
        if event.kind == "sent":
            self.statuses.append(event.status)
        elif event.kind == "received":
            self._receive(replace(Message.decode(event.data), invalidates=event.invalidated))
        elif event.kind == "ESTABLISHED":
            self.established = True
        elif not self.closed:
            self.closed = True
            with suppress(OSError):
                self.transport("disconnect", self._name)

    def _receive(self, message: Message) -> None:
        self.audit.received(message)
        self.credits += message.credits
        if message.type in SIGNALS:
            self.signals.append(message)
        else:
            (self.noops if message.type == Type.NOOP else self.inbox).append(message)
        if message.type == Type.ECHO_REQ and self.echoes and not (self.closed or self.stopped):
            self.send(Type.ECHO_REP, cookie=message.cookie)
        # A PUT_REQ's credit is owed once the transfer has ended.
        frees = (Type.IMMEDIATE, Type.GET_REQ, Type.PULL_REQ, Type.PUT_DONE)
        if message.type in frees or self._v1_noop(message):
            self.owed += 1

    def _v1_noop(self, message: Message) -> bool:
        return message.type == Type.NOOP and self.envelope.version == V1

    # The connection

    def establish(self) -> None:
        """Send the last packet of a handshake that we began."""
        self.transport("establish", self._name)
        self.established = True

    def greet(self, features: int, values: Values | None = None) -> None:
        """Send the dialler's trailer."""
        self.audit.ours = self.send(Type.NOOP, **trailer(features, values))

    def wait_closed(self, timeout: float = WAIT) -> None:
        """Wait for the other side to disconnect. Our queue pair can still send afterwards."""
        self.transport.until(lambda: self.closed, "a disconnect", timeout)

    def close(self) -> None:
        """Disconnect, and free the queue pair."""
        if self.established and not self.closed:
            self.transport("disconnect", self._name)
            self.wait_closed()
        self.transport("destroy", self._name)

    def stop(self) -> None:
        """Stop the queue pair without a word, and take all that had arrived."""
        if not self.stopped:
            self.flush()
            self.transport("stop", self._name)
            self.stopped = True
            self.transport.pump()

    def move(self, name: int, theirs: Position, handshake: Message) -> None:
        """Go on over another connection, after `stop`. The `handshake` had their position."""
        spent = sum(each.type in REQUESTS for each in self._lost)
        arrived = self.number - len(self._lost)
        require(theirs.received == arrived % 2**32, f"not the {arrived} that arrived", handshake)
        possible = self.credits + spent <= theirs.credits <= self.envelope.depth
        require(possible, "impossible credits", handshake)
        self.credits = theirs.credits - spent
        self.audit.resumed(self.envelope.depth - self.credits)
        self.transport("destroy", self._name)
        self._name, self._posted, self.statuses = name, 0, []
        self.established = self.closed = self.stopped = False
        self.transport.hand_over(name, self._handle)

    def repeat(self) -> int:
        """Post again what was lost, and count it. Our position has returned its credits."""
        lost, self._lost = self._lost, []
        self._transmit([replace(each, credits=0) for each in lost])
        return len(lost)

    # Single messages

    def message(self, kind: int, **fields: Any) -> Message:
        """Make the next message to `post`."""
        number = self.number if self.audit.agreed(Feature.SEQUENCE) else None
        return replace(self.envelope, type=kind, **{"number": number} | fields)

    def header(self, kind: int, shape: Shape = PLAIN, **fields: Any) -> LnetHeader:
        ends = {"src": self.envelope.src, "dst": self.envelope.dst}
        return LnetHeader(type=kind, **ends | {"match_bits": shape.bits} | fields)

    def post(self, *messages: Message | bytes) -> None:
        """Send at once, whether or not the credits allow it."""
        for message in messages:
            if isinstance(message, Message):
                self.audit.sent(message)
                self.credits -= message.type in REQUESTS or self._v1_noop(message)
                self.owed += (message.type == Type.PUT_NAK) - message.credits
        self.number += len(messages)
        if self.stopped:
            self._lost += (each for each in messages if isinstance(each, Message))
        else:
            self._transmit(messages)

    def _transmit(self, messages: Sequence[Message | bytes]) -> None:
        self._posted += len(messages)
        encoded = [each if isinstance(each, bytes) else each.encode() for each in messages]
        keys = [None if isinstance(each, bytes) else each.invalidates for each in messages]
        self.transport("send", self._name, encoded, keys)

    def send(self, kind: int, **fields: Any) -> Message:
        """Wait for a credit if the message needs one, and return with it those that are owed."""
        if kind in REQUESTS:
            spare = int(self.envelope.version == V1)
            self._until(lambda: self.credits > spare, "a credit")
        message = self.message(kind, **{"credits": 0 if self.hoard else self.owed} | fields)
        self.post(message)
        return message

    def _until(self, ready: Callable[[], object], what: str) -> None:
        def probe() -> object:
            if self.closed and not ready():
                raise AssertionError(f"disconnected while waiting for {what}")
            mark = self.envelope.depth - (1 if self.envelope.version == V1 else 4)
            if self.owed >= max(mark, 1) and not self.hoard and not ready():
                self.send(Type.NOOP)
            return ready()

        self.transport.until(probe, what)

    def take(self, *kinds: Type) -> Message:
        """Wait for the oldest message of one of these types."""

        def find() -> Message | None:
            return next((each for each in self.inbox if each.type in kinds), None)

        self._until(find, " or ".join(kind.name for kind in kinds))
        return self.inbox.pop([each.type in kinds for each in self.inbox].index(True))

    def signal(self, kind: Type, timeout: float = WAIT) -> Message:
        """Wait for the oldest ECHO_REQ, ECHO_REP or GOODBYE."""
        found = self.transport.until(
            lambda: next((each for each in self.signals if each.type == kind), None),
            kind.name,
            timeout,
        )
        self.signals.remove(found)
        return found

    def sink(self, length: int, frags: int = 1, data: bytes = b"") -> Sink:
        """Make a sink, whose key the other side can invalidate if we have said that it may."""
        sink = Sink(self.transport, length, frags, data)
        if self.audit.announced & Feature.REMOTE_INVALIDATE:
            self._posted += 1
            sink.open_window(self._name)
            if status := self.flush():
                raise AssertionError(f"binding a memory window ended with status {status}")
        return sink

    def write(self, sink: Descriptor, length: int | None = None, seed: int = 0) -> None:
        """Write the pattern into the first `length` bytes of the other side's memory."""
        left = sink.length if length is None else length
        source, _, _ = self.transport("register", left, pattern(PERIOD, seed))
        ranges = []
        for address, size in sink.frags:
            if size := min(size, left):
                ranges.append((address, size))
            left -= size
        self._posted += len(ranges)
        self.transport("write", self._name, source, sink.key, ranges)

    def read(self, source: Descriptor, length: int) -> Sink:
        """Read the first `length` bytes of the other side's memory. It ends with a `flush`."""
        sink = Sink(self.transport, length)
        ((address, _),) = source.frags
        self._posted += 1
        sink.read(self._name, source.key, address)
        return sink

    def flush(self, timeout: float = WAIT) -> int:
        """Wait for everything posted to complete, and return the first status that is not 0."""
        self.transport.until(lambda: len(self.statuses) == self._posted, "completions", timeout)
        return next(filter(None, self.statuses), Status.SUCCESS)

    # Transfers that we begin

    def small_put(self, size: int = 1, **header: Any) -> Message:
        """Make an IMMEDIATE PUT that asks for no ACK, to `post`."""
        lnet = self.header(LnetType.PUT, length=size, **header)
        return self.message(Type.IMMEDIATE, lnet=lnet, payload=pattern(size))

    def ask_put(self, size: int, shape: Shape = PLAIN, handle: bytes = NO_HANDLE) -> Message:
        """Send a PUT_REQ."""
        lnet = self.header(LnetType.PUT, shape, length=size, handle=handle)
        return self.send(Type.PUT_REQ, lnet=lnet, cookie=next(_numbers))

    def finish_put(self, ack: Message, seed: int = 0) -> None:
        """Fill the sink of a PUT_ACK, and say so."""
        self.write(ack.sink, seed=seed)
        self.send(Type.PUT_DONE, cookie=ack.dst_cookie, status=ack.sink.length)

    def put(self, size: int, shape: Shape = PLAIN, *, rdma: bool = False) -> int:
        """PUT, and return the length in the LNet ACK, which vouches for the data."""
        handle = next(_numbers).to_bytes(16)
        if rdma or size > self.audit.largest(inbound=False):
            self.ask_put(size, shape, handle)
            if (answer := self.take(Type.PUT_ACK, Type.PUT_NAK)).type == Type.PUT_ACK:
                self.finish_put(answer)
        else:
            lnet = self.header(LnetType.PUT, shape, length=size, handle=handle)
            self.send(Type.IMMEDIATE, lnet=lnet, payload=pattern(size))
        return self._acknowledged(handle, size)

    def ask_pull(
        self, source: Descriptor, shape: Shape = PLAIN, handle: bytes = NO_HANDLE
    ) -> Message:
        """Send a PULL_REQ."""
        lnet = self.header(LnetType.PUT, shape, length=source.length, handle=handle)
        return self.send(Type.PULL_REQ, lnet=lnet, cookie=next(_numbers), sink=source)

    def put_pulled(self, size: int, shape: Shape = PLAIN, frags: int = 1) -> int:
        """PUT with a PULL_REQ, and return the length in the LNet ACK."""
        handle = next(_numbers).to_bytes(16)
        source = self.sink(size, frags, pattern(size))
        self.ask_pull(source.descriptor, shape, handle)
        done = self.take(Type.PULL_DONE)
        source.check(pattern(size))
        require(done.status == self._acknowledged(handle, size), "not the ACK's length", done)
        return done.status

    def _acknowledged(self, handle: bytes, size: int) -> int:
        def carriers() -> list[Link]:
            return [x for x in self.siblings if any(m.lnet.handle == handle for m in x.inbox)]

        self._until(carriers, "an ACK")
        ack = carriers()[0].take(Type.IMMEDIATE)
        require((ack.lnet.type, ack.lnet.handle) == (LnetType.ACK, handle), "not our ACK", ack)
        require(ack.lnet.sink_length <= size, "the data arrived damaged", ack)
        return ack.lnet.sink_length

    def ask_get(self, sink: Descriptor, shape: Shape = PLAIN) -> Message:
        """Send a GET_REQ."""
        lnet = self.header(LnetType.GET, shape, sink_length=sink.length)
        return self.send(Type.GET_REQ, lnet=lnet, cookie=next(_numbers), sink=sink)

    def get(self, size: int, shape: Shape = PLAIN, frags: int = 1) -> int:
        """GET with a GET_REQ, check the sink, and return the status in GET_DONE."""
        sink = self.sink(size, frags)
        self.ask_get(sink.descriptor, shape)
        status = self.take(Type.GET_DONE).status
        sink.check(pattern(max(status, 0)))
        return status

    def get_by_reply(self, size: int, shape: Shape = PLAIN, frags: int = 1) -> int:
        """GET with an IMMEDIATE, check the REPLY, and return its length."""
        self.send(Type.IMMEDIATE, lnet=self.header(LnetType.GET, shape, sink_length=size))
        reply = self.take(Type.IMMEDIATE, Type.PUT_REQ, Type.PULL_REQ)
        require(reply.lnet.type == LnetType.REPLY, "not a REPLY", reply)
        return self._take_payload(reply, reply.lnet.length, frags)

    # Transfers that the other side begins

    def offer(self, request: Message, sink: Descriptor) -> Message:
        """Answer a PUT_REQ with a PUT_ACK."""
        return self.send(Type.PUT_ACK, cookie=request.cookie, dst_cookie=next(_numbers), sink=sink)

    def _take_payload(self, request: Message, wanted: int, frags: int) -> int:
        data = pattern(wanted, request.lnet.match_bits & 0xFF)
        if request.type == Type.IMMEDIATE:
            require(request.payload.startswith(data), "wrong payload", request)
        elif request.type == Type.PULL_REQ:
            sink = self.read(request.sink, wanted)
            require(not self.flush(), "a source that cannot be read", request)
            sink.check(data)
            self.send(Type.PULL_DONE, cookie=request.cookie, status=wanted)
        else:
            sink = self.sink(wanted, frags)
            self.offer(request, sink.descriptor)
            done = self.take(Type.PUT_DONE)
            require(done.status == wanted, f"not the {wanted} bytes asked for", done)
            sink.check(data)
        return wanted

    def _reply(self, request: Message, length: int) -> None:
        seed = request.lnet.match_bits & 0xFF
        lnet = self.header(LnetType.REPLY, length=length, handle=request.lnet.handle)
        if request.type == Type.GET_REQ:
            self.write(request.sink, length, seed)
            self.send(Type.GET_DONE, cookie=request.cookie, status=length)
        elif length <= self.audit.largest(inbound=False):
            self.send(Type.IMMEDIATE, lnet=lnet, payload=pattern(length, seed))
        else:
            self.send(Type.PUT_REQ, lnet=lnet, cookie=next(_numbers))
            self.finish_put(self.take(Type.PUT_ACK), seed)

    def answer(self, request: Message, *, limit: int | None = None, frags: int = 1) -> Message:
        """Serve a PUT or GET as LNet would, moving at most `limit` bytes."""
        lnet = request.lnet
        get = lnet.type == LnetType.GET
        length = lnet.sink_length if get else lnet.length
        length = length if limit is None else min(length, limit)
        if get:
            self._reply(request, length)
            return request
        self._take_payload(request, length, frags)
        if lnet.handle != NO_HANDLE:
            ack = self.header(LnetType.ACK, handle=lnet.handle, sink_length=length)
            self.send(Type.IMMEDIATE, lnet=ack)
        return request

    def serve(self, *, limit: int | None = None, frags: int = 1) -> Message:
        """Answer the next request, and return it."""
        return self.answer(self.take(*REQUESTS), limit=limit, frags=frags)
