# SPDX-License-Identifier: GPL-2.0
"""Resuming a connection's session after a break, on either side."""

import itertools
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any, Self

from bed import Timeout

from .audit import require
from .endpoint import Call, Peer, Refused, queues_for
from .link import Link
from .transport import WAIT
from .wire import LARGEST, RESUMING, TOKEN, V2, Feature, Message, Position, Reject, Type, Why

RESUMABLE = Feature.VALUES | Feature.SEQUENCE | Feature.GOODBYE | Feature.RESUME
"""The least that both sides must announce."""
HANDSHAKE_SIZE = 56

type Lie = Callable[[Message], Message]
"""Changes a handshake before it is sent."""

_tokens = itertools.count(0x1122334455667701)


def honest(message: Message) -> Message:
    return message


class Session:
    """Its `link` stays the same object over every connection that the session has."""

    def __init__(self, peer: Peer, link: Link, token: int, *, initiator: bool) -> None:
        self.peer = peer
        self.link = link
        self.token = token
        self.initiator = initiator
        self.epoch = 0
        """That of our latest attempt, or of the latest that we have accepted."""
        self._queues = queues_for(link.envelope, link.audit.announced, None)

    @classmethod
    def dial(cls, peer: Peer, features: int = RESUMABLE, **fields: Any) -> Self:
        """Begin a session as its initiator."""
        link = peer.dial(features=features, **fields)
        token = dict(link.handshake.values).get(TOKEN)
        require(token, "no token", link.handshake)
        assert isinstance(token, int)
        return cls(peer, link, token, initiator=True)

    @classmethod
    def accept(cls, peer: Peer, features: int = RESUMABLE, **fields: Any) -> Self:
        """Begin a session with the next caller."""
        token = next(_tokens)
        link = peer.call().accept(features=features, values=(*LARGEST, (TOKEN, token)), **fields)
        return cls(peer, link, token, initiator=False)

    def _handshake(self, kind: Type, epoch: int) -> Message:
        audit = self.link.audit
        position = Position(epoch, audit.credits, audit.count)
        return position.into(replace(self.link.envelope, type=kind))

    def request(self, epoch: int | None = None) -> Message:
        """Make a CONNREQ with our position, by default for the present epoch."""
        request = self._handshake(Type.CONNREQ, self.epoch if epoch is None else epoch)
        return replace(request, dst_stamp=self.token)

    def _check(self, message: Message, kind: Type, dst_stamp: int) -> Position:
        ours = self.link.envelope
        form = (message.type, message.version, message.credits, message.nob)
        require(form == (kind, V2, RESUMING, HANDSHAKE_SIZE), "not a resuming handshake", message)
        ends = (message.src, message.src_stamp, message.dst, message.dst_stamp)
        require(ends == (ours.dst, ours.dst_stamp, ours.src, dst_stamp), "wrong ends", message)
        return Position.of(message)

    def call(self) -> Call:
        """Wait for a request to resume, and drop any that a later one has replaced."""
        call = self.peer.call()
        while self.peer.called:
            call.ignore()
            call = self.peer.call()
        self._check(call.request, Type.CONNREQ, self.token)
        return call

    def resume(self, lie: Lie = honest) -> Position:
        """Resume in our role, send what is due, and return the driver's position."""
        if not self.initiator:
            while (theirs := self.answer(self.call(), lie)) is None:
                pass
            self.link.repeat()
            return theirs
        theirs = self.redial(lie)
        self.link.establish()
        if not self.link.repeat():
            self.link.send(Type.NOOP)
        return theirs

    # As the initiator

    def redial(self, lie: Lie = honest) -> Position:
        """Dial until no race is reported, or raise Refused. Leave the handshake unfinished."""
        self.link.stop()
        deadline = time.monotonic() + WAIT
        while time.monotonic() < deadline:
            self.epoch += 1
            name = self.peer.request(lie(self.request()), queues=self._queues)
            try:
                ack = Message.decode(self.peer.expect(name, "CONNECT_RESPONSE").data)
            except Refused as refused:
                if refused.reject is None or refused.reject.why != Why.CONN_RACE:
                    raise
                continue
            theirs = self._check(ack, Type.CONNACK, self.link.envelope.src_stamp)
            require(theirs.epoch == self.epoch, "not the request's epoch", ack)
            self.peer.transport("start", name)
            self.link.move(name, theirs, ack)
            return theirs
        raise Timeout(f"the driver reported a race for {WAIT:g} s")

    # As the other side

    def notify(self) -> Reject:
        """Tell the initiator of a break."""
        return self.peer.refusal(self.request())

    def reply(self, call: Call, lie: Lie = honest) -> int | None:
        """Accept a request. Return the connection's name, unless the driver gave up on it first."""
        ack = lie(self._handshake(Type.CONNACK, Position.of(call.request).epoch))
        with suppress(OSError):
            name = call.reply(ack, self._queues)
            kept = self.peer.transport.until(
                lambda: self.peer.transport.pending(name), "the end of the handshake"
            )
            if any(each.kind in ("ESTABLISHED", "received") for each in kept):
                return name
        call.ignore()
        return None

    def answer(self, call: Call, lie: Lie = honest) -> Position | None:
        """Accept a request, and wait for the first message. Return None if the driver gives up."""
        self.link.stop()
        transport, theirs = self.peer.transport, Position.of(call.request)
        require(theirs.epoch > self.epoch, "an epoch that is not new", call.request)
        self.epoch = theirs.epoch
        if (name := self.reply(call, lie)) is None:
            return None

        def kinds() -> set[str]:
            return {each.kind for each in transport.pending(name)} - {"ESTABLISHED"}

        if "received" not in transport.until(kinds, "the first message"):
            transport("destroy", name)
            return None
        self.link.move(name, theirs, call.request)
        return theirs
