# SPDX-License-Identifier: GPL-2.0
"""A peer that gives two sessions the same token cannot mix up their messages."""

from bed import test
from peer import RESUMABLE, face, wait_connections
from peer.wire import LARGEST, TOKEN

from ._peer import SIZE


@test(cases={"on": -1, "off": 0})
def repeated(bed, resume_timeout):
    """LNet answers a request of a closed connection, after another has been given its token."""
    node, peer = face(bed, resume_timeout=resume_timeout)

    def connect():
        traffic = node.send(peer.nid, "put", 1)
        link = peer.call().accept(features=RESUMABLE, values=(*LARGEST, (TOKEN, 7)))
        link.serve()
        traffic.wait().check()
        return link

    first = connect()
    node.policy("hold", count=1)
    first.ask_put(SIZE)
    node.wait_parked(1)
    node.disconnect(peer.nid)
    first.wait_closed()
    first.close()
    wait_connections(node, 0)

    second = connect()
    node.release()
    assert second.put(SIZE, rdma=True) == SIZE
    assert not second.inbox
