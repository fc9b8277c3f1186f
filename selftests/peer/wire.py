# SPDX-License-Identifier: GPL-2.0
"""The o2ib wire format. The encoders check nothing, so that tests can break any rule."""

import ipaddress
import struct
from dataclasses import dataclass, replace
from enum import IntEnum, IntFlag
from typing import Literal

MAGIC = 0x0BE91B91
LNET_MAGIC = 0x45726963
V1 = 0x11
V2 = 0x12
NUMBERED = 0x5312
SERVICE = 987
MAX_MESSAGE = 4096
MAX_IMMEDIATE = 3976
MAX_EAGER = 36864
PAYLOAD_AT = MAX_MESSAGE - MAX_IMMEDIATE
MAX_PAYLOAD = 1 << 20
MAX_FRAGS = 257
ALL_ONES = (1 << 64) - 1
NO_HANDLE = b"\xff" * 16
TRAILER_TAG = b"o2ib-rs1"
READS_TRAILERS = 0x80
"""In the credit field of a CONNREQ."""
RESUMING = 0x81
"""In the credit field of a CONNREQ or CONNACK."""
TOKEN = 6
"""The type of the value that names a session. It alone has 8 bytes."""

type Order = Literal["<", ">"]
type Checksum = Literal["none", "signed", "unsigned"]

_HEADER = "IHBBIIQQQQ"
_HEADER_SIZE = 48
_REJECT = "IHBxQHHI"
_TRAILER = "8sI"
_TRAILER_SIZE = 12
_LNET = struct.Struct("<QQIIII")
_LNET_SIZE = 72
_LNET_PID = 12345


class Type(IntEnum):
    CONNREQ = 0xC0
    CONNACK = 0xC1
    NOOP = 0xD0
    IMMEDIATE = 0xD1
    PUT_REQ = 0xD2
    PUT_NAK = 0xD3
    PUT_ACK = 0xD4
    PUT_DONE = 0xD5
    GET_REQ = 0xD6
    GET_DONE = 0xD7
    PULL_REQ = 0xE0
    PULL_DONE = 0xE1
    ECHO_REQ = 0xE2
    ECHO_REP = 0xE3
    GOODBYE = 0xE4


class Why(IntEnum):
    CONN_RACE = 1
    NO_RESOURCES = 2
    FATAL = 3
    CONN_UNCOMPAT = 4
    CONN_STALE = 5
    RDMA_FRAGS = 6
    MSG_QUEUE_SIZE = 7
    INVALID_SRV_ID = 8
    EARLY = 9


class Feature(IntFlag):
    SHORT_GET = 1
    REMOTE_INVALIDATE = 2
    VALUES = 4
    EAGER = 8
    PULL = 16
    SEQUENCE = 32
    ECHO = 64
    GOODBYE = 128
    ALL = 255
    """All that a `Link` keeps up by itself."""
    RESUME = 256
    """It needs a `Session`."""


class Value(IntEnum):
    MAX_RECEIVE = 1
    MAX_SEND = 2
    PORT_MTU = 3
    TIMEOUT = 4
    PEER_CREDITS = 5


class LnetType(IntEnum):
    ACK = 0
    PUT = 1
    GET = 2
    REPLY = 3
    HELLO = 4


HANDSHAKES = (Type.CONNREQ, Type.CONNACK)
COMPLETIONS = (Type.PUT_NAK, Type.PUT_DONE, Type.GET_DONE, Type.PULL_DONE)
REQUESTS = (Type.IMMEDIATE, Type.PUT_REQ, Type.GET_REQ, Type.PULL_REQ)
DESCRIBED = (Type.PUT_ACK, Type.GET_REQ, Type.PULL_REQ)
SIGNALS = (Type.ECHO_REQ, Type.ECHO_REP, Type.GOODBYE)
NEEDS: dict[int, Feature] = {
    Type.PULL_REQ: Feature.PULL,
    Type.PULL_DONE: Feature.PULL,
    Type.ECHO_REQ: Feature.ECHO,
    Type.ECHO_REP: Feature.ECHO,
    Type.GOODBYE: Feature.GOODBYE,
}
CAUSES = [
    "requested",
    "shutdown",
    "peer_closed",
    "peer_restarted",
    "device_gone",
    "unresolved",
    "unreachable",
    "no_listener",
    "rejected",
    "refused",
    "handshake_timeout",
    "credit_timeout",
    "send_timeout",
    "answer_timeout",
    "protocol_error",
    "transport_error",
    "local_error",
    "echo_timeout",
    "negotiation",
    "peer_frozen",
    "mtu_mismatch",
]
"""What the number in a GOODBYE means."""

type Values = tuple[tuple[int, int | bytes], ...]
LARGEST: Values = ((Value.MAX_RECEIVE, MAX_EAGER), (Value.MAX_SEND, MAX_EAGER))


def nid_of(address: str, net: int = 0) -> int:
    return 5 << 48 | net << 32 | int(ipaddress.IPv4Address(address))


def address_of(nid: int) -> str:
    return str(ipaddress.IPv4Address(nid & 0xFFFFFFFF))


def checksum(message: bytes, form: Checksum) -> int:
    """The sum of a whole message, whatever its checksum field holds."""
    if form == "none":
        return 0
    total = 0
    for byte in memoryview(message[:12] + bytes(4) + message[16:]).cast(
        "b" if form == "signed" else "B"
    ):
        total = ((total << 1 | total >> 31) + byte) & 0xFFFFFFFF
    return total or 1


def _value_format(order: Order, kind: int) -> str:
    return order + ("Q" if kind == TOKEN else "I")


def _order_of(data: bytes) -> Order:
    if data[:4] == MAGIC.to_bytes(4, "little"):
        return "<"
    if data[:4] == MAGIC.to_bytes(4, "big"):
        return ">"
    raise ValueError(f"no o2ib magic in {data[:8].hex()}")


@dataclass(frozen=True, kw_only=True)
class LnetHeader:
    """The embedded LNet header. Each type uses only some of the fields after `length`."""

    type: int
    dst: int
    src: int
    length: int = 0
    handle: bytes = NO_HANDLE
    match_bits: int = 0
    hdr_data: int = 0
    portal: int = 0
    offset: int = 0
    sink_length: int = 0

    def encode(self) -> bytes:
        common = _LNET.pack(self.dst, self.src, _LNET_PID, _LNET_PID, self.type, self.length)
        match self.type:
            case LnetType.PUT:
                rest = struct.pack(
                    "<QQII", self.match_bits, self.hdr_data, self.portal, self.offset
                )
            case LnetType.GET:
                rest = struct.pack(
                    "<QIII", self.match_bits, self.portal, self.offset, self.sink_length
                )
            case LnetType.ACK:
                rest = struct.pack("<QI", self.match_bits, self.sink_length)
            case _:
                rest = b""
        return (common + self.handle + rest).ljust(_LNET_SIZE, b"\0")

    @staticmethod
    def decode(data: bytes) -> "LnetHeader":
        dst, src, _, _, kind, length = _LNET.unpack_from(data)
        bits = hdr_data = portal = offset = sink_length = 0
        match kind:
            case LnetType.PUT:
                bits, hdr_data, portal, offset = struct.unpack_from("<QQII", data, 48)
            case LnetType.GET:
                bits, portal, offset, sink_length = struct.unpack_from("<QIII", data, 48)
            case LnetType.ACK:
                bits, sink_length = struct.unpack_from("<QI", data, 48)
        return LnetHeader(
            type=LnetType(kind),
            dst=dst,
            src=src,
            length=length,
            handle=data[32:48],
            match_bits=bits,
            hdr_data=hdr_data,
            portal=portal,
            offset=offset,
            sink_length=sink_length,
        )


@dataclass(frozen=True)
class Descriptor:
    """Remote memory: (address, length) ranges under one key."""

    key: int = 0
    frags: tuple[tuple[int, int], ...] = ()
    claimed_count: int | None = None

    @property
    def length(self) -> int:
        return sum(length for _, length in self.frags)

    def encode(self, order: Order) -> bytes:
        count = len(self.frags) if self.claimed_count is None else self.claimed_count
        return struct.pack(order + "II", self.key, count) + b"".join(
            struct.pack(order + "IQ", length, address) for address, length in self.frags
        )

    @staticmethod
    def decode(data: bytes, order: Order) -> "Descriptor":
        key, count = struct.unpack_from(order + "II", data)
        frags = (struct.unpack_from(order + "IQ", data, 8 + 12 * i) for i in range(count))
        return Descriptor(key, tuple((address, length) for length, address in frags))


@dataclass(frozen=True, kw_only=True)
class Message:
    """Any message. `nob` and `cksum` are computed unless given."""

    type: int
    order: Order = "<"
    magic: int = MAGIC
    version: int = V2
    credits: int = 0
    nob: int | None = None
    cksum: int | Checksum = "none"
    src: int = 0
    src_stamp: int = 0
    dst: int = 0
    dst_stamp: int = 0

    depth: int = 8
    max_frags: int = MAX_FRAGS
    max_size: int = MAX_MESSAGE
    lnet: LnetHeader = LnetHeader(type=LnetType.ACK, dst=0, src=0)
    payload: bytes = b""
    cookie: int = 0
    dst_cookie: int = 0
    status: int = 0
    """Also the cause in a GOODBYE, and the microseconds in an ECHO_REP, whose stamp is `cookie`."""
    late: int = 0
    sink: Descriptor = Descriptor()
    """In a PULL_REQ, the source."""
    features: int | None = None
    """The bits of a trailer, which goes between the body and `payload`."""
    values: Values = ()
    number: int | None = None
    """What is added to `dst_stamp`. `decode` cannot know it, and gives 0 for any."""
    invalidates: int | None = None
    """The receiver's key that the SEND invalidates. It is no part of the bytes."""

    def _body(self) -> bytes:
        cookie = struct.pack("<Q", self.cookie)
        match self.type:
            case Type.CONNREQ | Type.CONNACK:
                return struct.pack(self.order + "HHI", self.depth, self.max_frags, self.max_size)
            case Type.IMMEDIATE:
                return self.lnet.encode()
            case Type.PUT_REQ:
                return self.lnet.encode() + cookie
            case Type.GET_REQ | Type.PULL_REQ:
                return self.lnet.encode() + cookie + self.sink.encode(self.order)
            case Type.PUT_ACK:
                return cookie + struct.pack("<Q", self.dst_cookie) + self.sink.encode(self.order)
            case kind if kind in COMPLETIONS:
                return cookie + struct.pack(self.order + "i", self.status)
            case Type.ECHO_REQ:
                return struct.pack(self.order + "Q", self.cookie)
            case Type.ECHO_REP:
                return struct.pack(self.order + "QIH", self.cookie, self.status, self.late)
            case Type.GOODBYE:
                return struct.pack(self.order + "I", self.status)
        return b""

    def _trailer(self) -> bytes:
        if self.features is None:
            return b""
        trailer = struct.pack(self.order + _TRAILER, TRAILER_TAG, self.features)
        for kind, value in self.values:
            form = _value_format(self.order, kind)
            data = value if isinstance(value, bytes) else struct.pack(form, value)
            trailer += bytes((kind, len(data))) + data
        return trailer

    def encode(self) -> bytes:
        body = self._body() + self._trailer() + self.payload
        nob = _HEADER_SIZE + len(body) if self.nob is None else self.nob

        def pack(cksum: int) -> bytes:
            version = self.version if self.number is None else NUMBERED
            start = (self.magic, version, self.type, self.credits, nob, cksum)
            stamp = (self.dst_stamp + (self.number or 0)) & ALL_ONES
            ends = (self.src, self.src_stamp, self.dst, stamp)
            return struct.pack(self.order + _HEADER, *start, *ends) + body

        if isinstance(self.cksum, int):
            return pack(self.cksum)
        return pack(checksum(pack(0)[:nob], self.cksum))

    @staticmethod
    def decode(data: bytes) -> "Message":
        """Raises ValueError or struct.error for what a receiver must refuse."""
        order = _order_of(data)
        _, version, kind, returned, nob, cksum, src, src_stamp, dst, dst_stamp = struct.unpack_from(
            order + _HEADER, data
        )
        if version not in (V1, V2, NUMBERED) or not _HEADER_SIZE <= nob <= len(data):
            raise ValueError(f"version {version:#x}, {nob} of {len(data)} bytes")
        data = data[:nob]
        if cksum and cksum not in (checksum(data, "unsigned"), checksum(data, "signed")):
            raise ValueError(f"wrong checksum {cksum:#x}")

        body = data[_HEADER_SIZE:]
        blank = Message(type=kind)
        depth, max_frags, max_size = blank.depth, blank.max_frags, blank.max_size
        lnet, sink, cookie, dst_cookie, status = blank.lnet, blank.sink, 0, 0, 0
        if kind in HANDSHAKES:
            depth, max_frags, max_size = struct.unpack_from(order + "HHI", body)
            body = body[8:]
        if kind in REQUESTS:
            lnet, body = LnetHeader.decode(body[:_LNET_SIZE]), body[_LNET_SIZE:]
        if kind in (Type.PUT_REQ, *DESCRIBED, *COMPLETIONS):
            (cookie,), body = struct.unpack_from("<Q", body), body[8:]
        if kind == Type.PUT_ACK:
            (dst_cookie,), body = struct.unpack_from("<Q", body), body[8:]
        if kind in DESCRIBED:
            sink = Descriptor.decode(body, order)
            body = body[8 + 12 * len(sink.frags) :]
        if kind in COMPLETIONS:
            (status,), body = struct.unpack_from(order + "i", body), body[4:]
        if kind in (Type.ECHO_REQ, Type.ECHO_REP):
            (cookie,), body = struct.unpack_from(order + "Q", body), body[8:]
        if kind in (Type.ECHO_REP, Type.GOODBYE):
            (status,), body = struct.unpack_from(order + "I", body), body[4:]
        late = 0
        if kind == Type.ECHO_REP:
            (late,), body = struct.unpack_from(order + "H", body), body[2:]
        features, values = None, []
        if kind in (Type.CONNACK, Type.NOOP) and body.startswith(TRAILER_TAG):
            (_, features), body = struct.unpack_from(order + _TRAILER, body), body[_TRAILER_SIZE:]
            while features & Feature.VALUES and body:
                name, length = struct.unpack_from("BB", body)
                (value,) = struct.unpack(_value_format(order, name), body[2 : 2 + length])
                values.append((name, value))
                body = body[2 + length :]
        return Message(
            type=Type(kind),
            order=order,
            version=V2 if version == NUMBERED else version,
            number=0 if version == NUMBERED else None,
            credits=returned,
            nob=nob,
            cksum=cksum,
            src=src,
            src_stamp=src_stamp,
            dst=dst,
            dst_stamp=dst_stamp,
            depth=depth,
            max_frags=max_frags,
            max_size=max_size,
            lnet=lnet,
            payload=body,
            cookie=cookie,
            dst_cookie=dst_cookie,
            status=status,
            late=late,
            sink=sink,
            features=features,
            values=tuple(values),
        )


@dataclass(frozen=True)
class Position:
    """What a handshake that resumes has in place of the three connection parameters."""

    epoch: int
    credits: int
    received: int

    @staticmethod
    def of(handshake: Message) -> "Position":
        return Position(handshake.depth, handshake.max_frags, handshake.max_size)

    def into(self, handshake: Message) -> Message:
        return replace(
            handshake,
            credits=RESUMING,
            depth=self.epoch,
            max_frags=self.credits,
            max_size=self.received % 2**32,
        )


@dataclass(frozen=True, kw_only=True)
class Reject:
    """The private data of a rejection."""

    why: int
    order: Order = "<"
    magic: int = MAGIC
    version: int = V2
    stamp: int = 0
    depth: int = 8
    max_frags: int = MAX_FRAGS
    max_size: int = MAX_MESSAGE

    def encode(self) -> bytes:
        limits = (self.depth, self.max_frags, self.max_size)
        return struct.pack(
            self.order + _REJECT, self.magic, self.version, self.why, self.stamp, *limits
        )

    @staticmethod
    def decode(data: bytes) -> "Reject":
        order = _order_of(data)
        _, version, why, stamp, depth, frags, size = struct.unpack_from(order + _REJECT, data)
        return Reject(
            why=Why(why),
            order=order,
            version=version,
            stamp=stamp,
            depth=depth,
            max_frags=frags,
            max_size=size,
        )
