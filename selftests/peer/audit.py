# SPDX-License-Identifier: GPL-2.0
"""The rules that a sender must keep, checked on every message from the driver."""

from collections import Counter

from .wire import (
    ALL_ONES,
    DESCRIBED,
    HANDSHAKES,
    MAX_FRAGS,
    MAX_MESSAGE,
    MAX_PAYLOAD,
    NEEDS,
    PAYLOAD_AT,
    REQUESTS,
    V1,
    Descriptor,
    Feature,
    LnetType,
    Message,
    Type,
    Value,
)


class Violation(AssertionError):
    """The other side broke the protocol."""


def require(condition: object, rule: str, message: Message) -> None:
    if not condition:
        raise Violation(f"{rule}: {message!r:.900}")


class Audit:
    """Follows one connection. `envelope` holds what our own messages say."""

    def __init__(self, envelope: Message, handshake: Message) -> None:
        self._envelope = envelope
        self.credits = envelope.depth
        """The most credits that the other side can hold."""
        self._owed = 0
        self._unanswered = 0
        self._open: Counter[tuple[int, int]] = Counter()
        self._sinks: dict[tuple[int, int], Descriptor] = {}
        self.ours = envelope
        self.theirs = handshake
        """The latest messages that could have had a trailer."""
        self._greeting_due = envelope.features is not None
        self.count = 0
        """The messages received."""
        self._numbers_due = False
        self._echoes: list[int] = []
        self._said_goodbye = False

    @property
    def announced(self) -> int:
        """The features that we have told the other side of."""
        return self.ours.features or 0

    def agreed(self, feature: Feature) -> bool:
        return self.announced & (self.theirs.features or 0) & feature == feature

    def largest(self, *, inbound: bool) -> int:
        """The most payload that an IMMEDIATE may have."""
        sender, receiver = (self.theirs, self.ours) if inbound else (self.ours, self.theirs)
        sizes = (
            dict(sender.values).get(Value.MAX_SEND),
            dict(receiver.values).get(Value.MAX_RECEIVE),
        )
        size = min(each if isinstance(each, int) else 0 for each in sizes)
        eager = self.agreed(Feature.VALUES | Feature.EAGER)
        return max(size * eager, MAX_MESSAGE) - PAYLOAD_AT

    def _costs_credit(self, message: Message) -> bool:
        return message.type in REQUESTS or (message.type, self._envelope.version) == (Type.NOOP, V1)

    def sent(self, message: Message) -> None:
        self.credits += message.credits
        self._owed += self._costs_credit(message)
        if message.type in (Type.PUT_REQ, Type.GET_REQ, Type.PULL_REQ):
            self._open[message.type, message.cookie] += 1
        if message.type == Type.PULL_REQ:
            self._sinks[Type.PULL_DONE, message.cookie] = message.sink
        if message.type == Type.ECHO_REQ:
            self._echoes.append(message.cookie)
        if message.type == Type.GET_REQ:
            self._sinks[Type.GET_DONE, message.cookie] = message.sink
        if message.type == Type.PUT_ACK:
            self._open[message.type, message.dst_cookie] += 1
            self._sinks[Type.PUT_DONE, message.dst_cookie] = message.sink
        answers = (Type.PUT_ACK, Type.PUT_NAK, Type.GET_DONE, Type.PULL_DONE)
        self._unanswered -= message.type in answers

    def resumed(self, owed: int) -> None:
        """Go on over a new connection, on which the other side can return `owed` credits."""
        self._owed = owed
        self._echoes.clear()

    def received(self, message: Message) -> None:
        ours = self._envelope
        require(message.type not in HANDSHAKES, "a handshake on an open connection", message)
        require(message.version == ours.version, "not the connection's version", message)
        ends = (message.src, message.src_stamp, message.dst)
        require(ends == (ours.dst, ours.dst_stamp, ours.src), "wrong ends", message)
        self._check_number(message)
        self._check_signal(message)
        self._check_trailer(message)
        self._check_credits(message)
        self._check_request(message)
        self._check_answer(message)
        self._check_invalidation(message)
        if message.type in DESCRIBED:
            require(self._is_sound(message.sink), "a descriptor that C does not survive", message)

    def _check_number(self, message: Message) -> None:
        number = (message.dst_stamp - self._envelope.src_stamp) & ALL_ONES
        if message.number is None:
            require(not number, "the wrong incarnation", message)
            require(not self._numbers_due, "no number", message)
        else:
            require(self.agreed(Feature.SEQUENCE), "a number, unasked", message)
            require(number == self.count, f"not number {self.count}", message)
            self._numbers_due = True
        self.count += 1

    def _check_signal(self, message: Message) -> None:
        require(self.agreed(NEEDS.get(message.type, Feature(0))), "a type not agreed", message)
        require(not self._said_goodbye, "a message after the goodbye", message)
        self._said_goodbye = message.type == Type.GOODBYE
        if message.type == Type.ECHO_REP:
            require(message.cookie in self._echoes, "not a stamp that awaits an echo", message)
            del self._echoes[: self._echoes.index(message.cookie) + 1]

    def _check_trailer(self, message: Message) -> None:
        due, self._greeting_due = self._greeting_due, False
        if message.features is not None:
            require(due, "a trailer that is not the answer to ours", message)
            self.theirs = message
            self._numbers_due = self.agreed(Feature.SEQUENCE)
            return
        require(not due, "the first message has no trailer", message)
        plain = message.type == Type.IMMEDIATE or not message.payload
        require(plain, "bytes after the body", message)

    def _check_invalidation(self, message: Message) -> None:
        if message.invalidates is None:
            return
        require(self.announced & Feature.REMOTE_INVALIDATE, "invalidated unasked", message)
        sink = self._sinks.get((message.type, message.cookie))
        require(sink and sink.key == message.invalidates, "not the key of its sink", message)

    def _check_credits(self, message: Message) -> None:
        self._owed -= message.credits
        require(self._owed >= 0, "returned a credit that was not spent", message)
        if not self._costs_credit(message):
            return
        self.credits -= 1
        require(self.credits >= 0, "spent a credit that it did not hold", message)
        if self._envelope.version == V1 and not self.credits:
            returns = message.type == Type.NOOP and message.credits
            require(returns, "spent version 1's last credit", message)

    def _check_request(self, message: Message) -> None:
        if message.type == Type.IMMEDIATE:
            require(len(message.payload) == message.lnet.length, "wrong payload length", message)
            require(message.lnet.length <= self.largest(inbound=True), "too large", message)
        elif message.type in REQUESTS:
            get = message.type == Type.GET_REQ
            kinds = (LnetType.GET,) if get else (LnetType.PUT, LnetType.REPLY)
            require(message.lnet.type in kinds, "the wrong LNet type for the request", message)
            self._unanswered += 1
            require(self._unanswered <= self._envelope.depth, "no reserved credit", message)

    def _check_answer(self, message: Message) -> None:
        match message.type:
            case Type.PUT_ACK | Type.PUT_NAK:
                question = Type.PUT_REQ
            case Type.PUT_DONE:
                question = Type.PUT_ACK
            case Type.GET_DONE:
                question = Type.GET_REQ
            case Type.PULL_DONE:
                question = Type.PULL_REQ
            case _:
                return
        require(self._open[question, message.cookie], "answered twice, or unasked", message)
        self._open[question, message.cookie] -= 1
        if question in (Type.GET_REQ, Type.PULL_REQ):
            limit = self._sinks[message.type, message.cookie].length
            require(message.status <= limit, "a count beyond the sink", message)

    def _is_sound(self, sink: Descriptor) -> bool:
        return (
            0 < len(sink.frags) <= min(self._envelope.max_frags, MAX_FRAGS - 1)
            and all(length for _, length in sink.frags)
            and sink.length <= MAX_PAYLOAD
        )
