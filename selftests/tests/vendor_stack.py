# SPDX-License-Identifier: GPL-2.0
"""Where a vendor's RDMA stack, given as OFED=, differs from the kernel's."""

import time

from bed import Bed, Skip, test, wait_for
from lustre.network import Shaper
from standin import Node, start

from ._standin import causes, exchange, reset, wait_closed, wait_connections

RESEND = 15
"""NVIDIA's connection manager waits longer than this to repeat a message; the kernel's, 5 s."""


def start_on_the_stack(bed: Bed, **parameters: int) -> list[Node]:
    if not bed[0].system.kernel.stack:
        raise Skip("needs a vendor's RDMA stack (OFED=)")
    nodes = start(bed, **parameters)
    for guest in bed:
        assert "O" in guest.read("/sys/module/rdma_cm/taint")
    return nodes


@test()
def rnr_timer(bed: Bed) -> None:
    """Both sides have the short timer, though NVIDIA's stack sets it anew when it accepts."""
    a, b = start_on_the_stack(bed, use_srq=1)
    a.reach(b.nid)
    exchange(a, b)
    for node, side in (a, "dialled"), (b, "accepted"):
        (connection,) = node.state("connections")["connections"]
        assert (connection["side"], connection["rnr_timer"]) == (side, 12)


@test(cases={"request": 0, "reply": 1})
def handshake_message_is_lost(bed: Bed, loser: int) -> None:
    """The first attempt lasts until the message is repeated, so no send fails."""
    link = Shaper(bed[loser])
    a, b = start_on_the_stack(bed)
    # With the neighbours known, the first packet lost is the connection manager's.
    a.reach(b.nid)
    reset(a, b)
    before = causes(a), causes(b)
    with link("loss 100%"):
        job = a.send(b.nid, "put", 100, patience=60)
        time.sleep(2)
    seconds = job.wait().check().seconds
    bed.note(f"sent after {seconds:.1f} s")
    assert seconds > RESEND
    assert (causes(a), causes(b)) == before
    exchange(a, b)


@test(cases={"dialler": 0, "acceptor": 1})
def disconnect_request_is_lost(bed: Bed, closer: int) -> None:
    """Whichever side closes keeps its identifier until the repeat has reached the other."""
    link = Shaper(bed[closer])
    a, b = nodes = start_on_the_stack(bed)
    a.reach(b.nid)
    near, far = nodes[closer], nodes[1 - closer]
    wait_connections(b, 1)
    # An echo would find the queue pair gone before the request came.
    time.sleep(3)
    began = time.monotonic()
    with link("loss 100%"):
        near.disconnect()
        wait_closed(near)
    wait_for(lambda: not far.connections(), "the peer to let go", 40)
    seconds = time.monotonic() - began
    bed.note(f"closed after {seconds:.1f} s")
    assert seconds > RESEND
    assert causes(far) == ["peer_closed"]
    exchange(a, b)
