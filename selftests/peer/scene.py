# SPDX-License-Identifier: GPL-2.0
"""Setting the driver and the scripted peer opposite each other."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

from bed import Bed, Guest, test, wait_for
from standin import Node, attach

from .endpoint import Peer
from .transport import Transport

RECEIVE_MODES = {"own_queues": 0, "srq": 1}
"""Test cases for the parameter use_srq."""


def own_queues_on_request[F: Callable[..., None]](function: F) -> F:
    """Declare a test of both modes, the second of which the usual suite has no time for."""
    return test(cases={"srq": 1})(test(cases={"own_queues": 0}, on_request=True)(function))


def start_peer(bed: Bed, guest: Guest, target: Guest) -> Peer:
    """Start a peer in `guest`, until the test ends."""
    guest.allow_programs()
    transport = Transport(guest)
    bed.defer(transport.close)
    return Peer(guest, transport, guest.ip, target.ip)


def face(bed: Bed, module: Path | None = None, /, **parameters: object) -> tuple[Node, Peer]:
    """Run the driver, or `module`, in the first guest, and a listening peer in the second."""
    node = attach(bed, bed[0])
    peer = start_peer(bed, bed[1], bed[0])
    node.load(module, **parameters).up()
    return node, peer.listen()


def neighbour(bed: Bed, peer: Peer) -> Peer:
    """Give the peer's guest a second address, and run another listening peer there."""
    guest, address = peer.guest, peer.address + "00"
    guest.sh(f"ip address add {address}/16 dev eth0")
    bed.defer(lambda: guest.sh(f"ip address delete {address}/16 dev eth0"))
    other = Peer(guest, peer.transport, address, bed[0].ip)

    def listening() -> Peer | None:
        # The RDMA core learns of the address a little later.
        with suppress(OSError):
            return other.listen()
        return None

    return wait_for(listening, f"{address} to have a GID")


def each_case[T](cases: Mapping[str, T], check: Callable[[T], object]) -> None:
    """Run a table of cases against one loaded driver, and name the one that fails."""
    for name, case in cases.items():
        try:
            check(case)
        except Exception as error:
            error.add_note(f"in the case '{name}'")
            raise


def wait_connections(node: Node, count: int) -> None:
    """Wait until the driver has just `count` connections, those being taken apart included.

    The scripted peer confirms no disconnect, so the driver keeps those identifiers a while longer.
    """

    def held() -> tuple[int, int]:
        interfaces = node.state("interfaces")["interfaces"] or ()
        return sum(each["connections"] for each in interfaces), node.resources()["queue_pairs"]

    wait_for(lambda: held() == (count, count), f"{count} connections")
