# SPDX-License-Identifier: GPL-2.0
"""The tracepoints, as ftrace and perf show them."""

import re

from bed import host, test
from peer import Type, face, wait_connections

TRACING = "/sys/kernel/tracing"
TIMEOUT = 2


def events(text, node, peer):
    """Return each tracepoint's lines without their first fields, which must name this pair."""
    found = {}
    for name, ends, rest in re.findall(r"ko2iblnd_(\w+): +(.*) conn=1 (.*)", text):
        assert ends == f"local={node.nid}0 peer={peer.nid}0"
        found.setdefault(name, []).append(rest.removeprefix("event="))
    return found


def waits(lines):
    pairs = (line.split(" waited_ns=") for line in lines)
    return [(event, int(nanoseconds) / 1e9) for event, nanoseconds in pairs]


@test()
def ftrace_and_perf(bed):
    """Both tell the same story of one connection: dial, bulk PUT, two stalls and a timeout."""
    node, peer = face(bed)
    guest = node.guest
    guest.write(f"{TRACING}/trace", "\n")
    guest.write(f"{TRACING}/events/ko2iblnd/enable", "1")
    options = "--no-buildid --no-buildid-cache --no-bpf-event --synth=no"
    perf = guest.spawn(
        f"perf record {options} -a -e 'ko2iblnd:*' -o /share/perf.data -- sh -c 'echo; read x'"
    )
    perf.readline()

    traffic = node.send(peer.nid, "put", 9000, ack=False)
    link = peer.call().accept()
    link.hoard = True
    link.serve()
    traffic.wait().check()
    traffic = node.send(peer.nid, "put", 10, count=8, depth=8, ack=False)
    peer.transport.until(lambda: len(link.inbox) == 7, "the credits to run out")
    link.send(Type.NOOP, credits=1)
    traffic.wait().check()
    node.tune(timeout=TIMEOUT)
    assert node.put(peer.nid, 10).failed
    wait_connections(node, 0)

    guest.write(f"{TRACING}/events/ko2iblnd/enable", "0")
    perf.send("\n")
    perf.wait()
    seen = events(guest.read(f"{TRACING}/trace"), node, peer)
    recorded = host("perf", "script", "-F", "event,trace", "-i", guest.share / "perf.data")
    assert events(recorded, node, peer) == seen

    stages = ["resolving_address", "resolving_route", "connecting", "established"]
    assert seen["conn"] == [*stages, "credit_timeout"]
    small = "dir=tx type=IMMEDIATE credits=0 size=130"
    assert seen["message"] == [
        "dir=tx type=PUT_REQ credits=0 size=128",
        "dir=rx type=PUT_ACK credits=0 size=84",
        "dir=tx type=PUT_DONE credits=0 size=60",
        *[small] * 7,
        "dir=rx type=NOOP credits=1 size=48",
        small,
    ]
    stalls = [(event, seconds > 0) for event, seconds in waits(seen["credit_stall"])]
    assert stalls == [("began", False), ("ended", True), ("began", False)]
    ((event, seconds),) = waits(seen["timeout"])
    assert event == "credits"
    assert TIMEOUT <= seconds < TIMEOUT + 1
