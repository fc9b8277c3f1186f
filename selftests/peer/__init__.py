# SPDX-License-Identifier: GPL-2.0
"""A scripted o2ib peer, over real rdma_cm and verbs, that shares no code with the driver.

node, peer = face(bed)           # the driver in guest a, the peer in guest b
link = peer.dial(order=">")      # any field of the CONNREQ can be set
link.put(65536)                  # a whole, checked transfer
link.send(Type.NOOP, credits=9)  # or one message, right or wrong
link.wait_closed()

It passes for a C driver unless it is given features: `peer.dial(features=...)`,
or `peer.call().accept(features=...)`. A `Session` can be broken and resumed.

Everything that the driver sends is checked against the protocol's rules.
"""

from .endpoint import Call, Peer, Refused
from .journal import Journal, listing
from .link import Link
from .scene import (
    RECEIVE_MODES,
    each_case,
    face,
    neighbour,
    own_queues_on_request,
    start_peer,
    wait_connections,
)
from .session import RESUMABLE, Session
from .transport import Sink, Status, pattern
from .wire import (
    V1,
    V2,
    Descriptor,
    Feature,
    LnetType,
    Message,
    Position,
    Reject,
    Type,
    Value,
    Why,
)

__all__ = [
    "RECEIVE_MODES",
    "RESUMABLE",
    "V1",
    "V2",
    "Call",
    "Descriptor",
    "Feature",
    "Journal",
    "Link",
    "LnetType",
    "Message",
    "Peer",
    "Position",
    "Refused",
    "Reject",
    "Session",
    "Sink",
    "Status",
    "Type",
    "Value",
    "Why",
    "each_case",
    "face",
    "listing",
    "neighbour",
    "own_queues_on_request",
    "pattern",
    "start_peer",
    "wait_connections",
]
